"""A mean over batches is the mean over all that they count."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import jaxhooks as jh
from tests.means import ONE_COUNT, SEVERAL_COUNTS, masked, masked_rows

MEANS = ONE_COUNT | SEVERAL_COUNTS | {"each task": lambda x, m: (x * m).sum(0) / m.sum(0)}


def all_means(scale, batch):
    return {name: mean(scale * batch["x"], batch["mask"]) for name, mean in MEANS.items()}


def cut(batch, ends):
    return [{name: x[a:b] for name, x in batch.items()} for a, b in itertools.pairwise(ends)]


def assert_scores(found, wanted):
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], 1e-5, 1e-6, err_msg=name)


@pytest.mark.slow
@pytest.mark.gpu
@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_batches_of_any_rows_give_the_value_of_one_batch(seed, mesh_of):
    whole = masked_rows(seed)
    scores = jh.evaluate(all_means, 2.0, cut(whole, [0, 1, 2, 5, 8]), mesh=mesh_of(1))
    assert_scores(scores, jax.jit(all_means)(2.0, whole))


@pytest.mark.devices(8)
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_so_do_batches_that_the_devices_cannot_share(kind):
    def means(_, batch):
        names = "masked", "two masks", "tasks", "remat"
        return {name: MEANS[name](batch["x"], batch["mask"]) for name in names}

    whole, mesh = masked_rows(0, rows=11), jax.make_mesh((8,), ("data",), axis_types=(kind,))
    assert_scores(jh.evaluate(means, None, cut(whole, [0, 8, 11]), mesh=mesh), means(None, whole))


def test_each_member_has_its_own_count():
    def above(threshold, x):
        return {"mean": masked(x, x > threshold)}

    hook = jh.EvalHook(above, [np.array([1.0, 9.0]), np.array([3.0, 5.0])], at_end=True)
    members = jh.grid(threshold=[0.0, 4.0])
    result = jh.train(
        lambda t, _: (1 * t, {"loss": t}), lambda threshold: threshold, None,
        steps=1, members=members, hooks=[hook],
    )  # fmt: skip
    assert [member.metrics["eval/mean"] for member in result.members] == [4.5, 7]


def test_a_plain_mean_counts_its_elements_and_a_batch_may_bring_its_count():
    def means(_, batch):
        return {"plain": batch["x"].mean(), "given": batch["x"].sum() / batch["n"]}

    batches = [{"x": np.full((1, 2), 10.0), "n": 2}, {"x": np.zeros((1, 8)), "n": 8}]
    assert jh.evaluate(means, None, batches) == {"plain": 2, "given": 2}


def test_what_is_no_mean_over_the_batch_is_weighted_by_rows():
    def others(_, x):
        return {"ratio": x.mean() / x.max(), "scaled": (x / x.max()).sum() / len(x)}

    batches = [np.array([4.0, 0, 0]), np.array([9.0])]
    assert_scores(jh.evaluate(others, None, batches), {"ratio": 0.5, "scaled": 0.5})


def test_a_function_of_one_masked_mean_and_a_stack_of_means_are_weighted_by_their_counts():
    def means(_, x):
        mean = masked(x, x > 0)
        both = jnp.stack([mean, x.mean(), x.max()])
        return {"root": jnp.sqrt(mean), "percent": jnp.round(100 * mean, 2), "both": both}

    scores = jh.evaluate(means, None, [np.array([4.0, 0, 0]), np.array([9.0])])
    assert_scores(scores, {"root": 2.5, "percent": 650, "both": [6.5, 3.25, 5.25]})


def test_each_class_has_its_own_count():
    def means(_, batch):
        x, classes = batch
        one_hot, counts = jax.nn.one_hot(classes, 2), jnp.bincount(classes, length=2)
        return {
            "segments": jax.ops.segment_sum(x, classes, 2) / counts,
            "guarded": jnp.where(counts, jnp.bincount(classes, x, length=2) / counts.clip(1), 0),
            "product": x @ one_hot / one_hot.sum(0),
        }

    batches = [(np.full(2, 1.0), np.array([0, 0])), (np.full(2, 4.0), np.array([0, 1]))]
    wanted = dict.fromkeys(["segments", "guarded", "product"], (2, 4))
    assert_scores(jh.evaluate(means, None, batches), wanted)


def test_a_last_row_that_is_squeezed_keeps_its_weight():
    def mean(_, batch):
        return {"mean": masked(*map(jnp.squeeze, batch))}

    batches = [(np.ones(2), np.full(2, 5.0)), (np.full(1, 4.0), np.full(1, 10.0))]
    assert jh.evaluate(mean, None, batches) == {"mean": 2.5}


def test_a_mean_that_counts_nothing_is_what_the_function_makes_of_that():
    def means(_, x):
        return {name: MEANS[name](x, x > 0) for name in ("masked", "maximum")}

    assert_scores(jh.evaluate(means, None, [np.zeros(2)] * 2), {"masked": np.nan, "maximum": 0})


def test_terms_may_differ_between_shapes():
    def loss(_, x):
        return {"loss": x.mean() + (x**2).mean() if len(x) > 1 else x.mean()}

    assert jh.evaluate(loss, None, [np.full(3, 2.0), np.full(1, 2.0)]) == {"loss": 5}


UNLIKE = [{"table": np.ones(2), "x": np.zeros(9)}, {"table": np.ones(2), "x": np.full(1, 10.0)}]


def mean_of_x(_, batch):
    return {"mean": batch["x"].mean(), "n": len(batch["x"])}


def test_arrays_with_unlike_rows_need_a_weight_and_a_hook_says_so_before_step_1():
    words = r"\['table'\] and batch\['x'\] have 2 and 9 in one batch, and 2 and 1.*weight="
    with pytest.raises(ValueError, match=words):
        jh.evaluate(mean_of_x, None, UNLIKE)
    steps = []
    hooks = [jh.EvalHook(mean_of_x, UNLIKE, at_end=True)]
    hooks.append(jh.CallbackHook(steps.append, every_steps=1))
    with pytest.raises(ValueError, match=words):
        jh.train(lambda w, _: (w + 1, {"loss": w}), 0.0, None, steps=2, hooks=hooks)
    assert not steps


def test_unlike_rows_pass_where_the_weights_are_not_in_doubt():
    def mean(batches, fn=mean_of_x, **options):
        return jh.evaluate(fn, None, batches, **options)["mean"]

    assert mean(UNLIKE, weight="n") == mean(UNLIKE, batch_sharding={"table": jax.P()}) == 1
    assert mean(UNLIKE, lambda _, b: {"mean": masked(b["x"], b["x"] >= 0)}) == 1
    assert mean(UNLIKE[1:] * 2) == mean(UNLIKE, reduce="sum") == 10
