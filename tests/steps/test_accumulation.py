import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxhooks as jh
from tests.means import ONE_COUNT, SEVERAL_COUNTS, masked, masked_rows
from tests.steps.linear import assert_close, descend, errors, loss_and_grads, loss_fn, problem

SGD = optax.sgd(0.1)


@pytest.mark.parametrize("micro_batches", [2, 16])
def test_accumulation_equals_the_large_batch(micro_batches):
    def with_metrics(params, batch):
        error = errors(params, batch)
        metrics = {"mean": error.mean(), "over": (error > 0).sum(), "far": (error > 2).any()}
        return loss_fn(params, batch), metrics

    params, batch = problem()
    step = jax.jit(jh.make_step(with_metrics, SGD, micro_batches=micro_batches))
    state, metrics = step(jh.make_state(params, SGD), batch)
    loss, grads = loss_and_grads(params, batch)
    assert_close(state.params, descend(params, grads, 0.1))
    assert_close(metrics, {"loss": loss, **with_metrics(params, batch)[1]})


def masked_loss(params, batch):
    error, count = errors(params, batch), batch["mask"].sum()
    loss, bias = ((x * batch["mask"]).sum() / count for x in (error**2, error))
    return loss, {"count": count, "bias": bias}


masked_step = jax.jit(jh.make_step(masked_loss, SGD, micro_batches=4, weight="count"))


@given(st.lists(st.booleans(), min_size=16, max_size=16).filter(any))
@example([True] + [False] * 15)
def test_a_weight_makes_any_mask_exact(mask):
    params, batch = problem()
    state, metrics = masked_step(jh.make_state(params, SGD), batch | {"mask": np.array(mask)})
    kept = {name: rows[mask] for name, rows in batch.items()}
    loss, grads = loss_and_grads(params, kept)
    assert_close(state.params, descend(params, grads, 0.1))
    assert_close(metrics, {"loss": loss, "count": sum(mask), "bias": errors(params, kept).mean()})


def guarded_loss(params, batch):
    count = batch["mask"].sum()
    loss = (errors(params, batch) ** 2 * batch["mask"]).sum() / jnp.maximum(count, 1)
    return loss + (params["w"] ** 2).sum(), {"count": count}


@pytest.mark.parametrize("loss", [masked_loss, guarded_loss])
def test_masked_parts_give_what_one_part_gives_even_if_all_are_masked(loss):
    params, batch = problem()
    optimizer = optax.chain(optax.add_decayed_weights(0.1), SGD)
    whole, parts = (
        jax.jit(jh.make_step(loss, optimizer, micro_batches=n, weight="count")) for n in (1, 4)
    )
    for unmasked in ([], [0], [3], [1, 3]):
        masked = batch | {"mask": np.isin(np.arange(16) % 4, unmasked)}
        state = jh.make_state(params, optimizer)
        assert_close(parts(state, masked), whole(state, masked))


@pytest.mark.slow
def test_a_batch_without_a_label_stops_the_job_as_it_does_with_one_part():
    params, batch = problem()
    batches = [batch | {"mask": np.arange(16) < count} for count in (5, 0, 5)]
    step = jh.make_step(masked_loss, SGD, micro_batches=2, weight="count")
    with pytest.raises(jh.NanLossDuringTrainingError, match=r"(?s)step 2.*/ count.*div"):
        jh.train(step, jh.make_state(params, SGD), batches)


def one_update(mean, batch, **options):
    def loss(w, batch):
        x = (w * batch["x"] - 1) ** 2
        metrics = {"rows": x.mean(), "all": {n: f(x, batch["mask"]) for n, f in others.items()}}
        return mean(x, batch["mask"]) + 0.1 * (w**2).sum(), metrics

    others = options.pop("metrics", {})
    step = jax.jit(jh.make_step(loss, SGD, **options))
    state, metrics = step(jh.make_state(np.ones(3, "f4"), SGD), batch)
    return state.params, metrics


@pytest.mark.parametrize("name", ONE_COUNT)
def test_a_masked_mean_needs_no_weight(name):
    mean, batch = ONE_COUNT[name], masked_rows(0)
    assert_close(one_update(mean, batch, micro_batches=4), one_update(mean, batch))


def test_each_metric_is_weighted_by_its_own_count_also_with_one_row_a_part():
    options = {"metrics": SEVERAL_COUNTS | {"of rows": ONE_COUNT["of rows"]}}
    parts = one_update(masked, masked_rows(1), micro_batches=8, **options)
    assert_close(parts, one_update(masked, masked_rows(1), **options))


@pytest.mark.parametrize(
    ("mean", "why"),
    [
        *((mean, "different counts") for mean in SEVERAL_COUNTS.values()),
        (lambda x, m: jnp.sqrt(masked(x, m)), "not linear"),
        (lambda x, m: jax.lax.map(lambda s: masked(s * x, m), np.ones(4)).sum(), "inside a loop"),
        (lambda x, m: x.sum() / np.sqrt(len(x)), "neither as a sum nor as a mean"),
        (lambda x, m: (x * m).sum() / (x.sum() + m.sum()), "depends on the parameters"),
    ],
)
def test_a_loss_that_no_weights_make_exact_asks_for_one(mean, why):
    with pytest.raises(ValueError, match=f"{why}.*weight='tokens'"):
        one_update(mean, masked_rows(0), micro_batches=2)
    one_update(mean, masked_rows(0), micro_batches=2, weight="rows")


def time_first(x, mask):
    return ((x * mask).T.sum(0) / mask.T.sum(0)).mean()


SUMS_AND_MEANS = {
    "sum": lambda x, m: x.sum(),
    "over the size of a part": lambda x, m: x[:, 0].sum() / 4,
    "and a mean": lambda x, m: (jax.jit(jnp.sum)(x * m) - x.mean()) / 2,
    "in a loop": lambda x, m: jax.lax.scan(lambda sum_, row: (sum_ + row.sum(), None), 0.0, x)[0],
    "divided first": lambda x, m: (x / len(x)).sum(),
    "by constant shares": lambda x, m: (np.full(len(x), 1 / len(x)) @ x).sum(),
    "inside a power": lambda x, m: ((x / np.sqrt(len(x))) ** 2.0).sum(),
    "times a power": lambda x, m: x.sum() * jnp.power(len(x), -1.0),
    "of complex powers": lambda x, m: abs((x + 1j) ** 2.0).sum(),
    "less a logarithm": lambda x, m: jnp.exp(jnp.tanh(x) - np.log(len(x))).sum(),
    "less a traced logarithm": lambda x, m: jnp.exp(-(jnp.tanh(x) + jnp.log(len(x)))).sum(),
    "less a fixed number": lambda x, m: jnp.exp(jnp.tanh(x) - 2.0).sum(),
    "over ones": lambda x, m: x.sum() / jnp.maximum(jnp.ones_like(x).sum(), 1),
    "over a shape": lambda x, m: x.sum() / jnp.array(x.shape).prod(),
    "in Python": lambda x, m: sum(row.sum() for row in x) / len(x),
    "running": lambda x, m: jax.lax.fori_loop(
        0, len(x), lambda i, c: c + (x[i, 0] - c) / (i + 1), 0.0
    ),
    "masked in each row": lambda x, m: sum(map(masked, x, m | (x >= 0))) / len(x),
    "masked with time first": lambda x, m: time_first(
        jnp.c_[x, x[:, 0]], jnp.c_[m, m[:, 0] | True]
    ),
}


@pytest.mark.parametrize("name", SUMS_AND_MEANS)
def test_a_sum_over_the_rows_is_added_up_and_a_mean_is_not(name):
    loss, batch = SUMS_AND_MEANS[name], masked_rows(0)
    assert_close(one_update(loss, batch, micro_batches=2), one_update(loss, batch))


@pytest.mark.parametrize("micro_batches", [2, 8])
def test_a_batch_may_bring_the_number_that_its_sum_is_divided_by(micro_batches):
    def loss(w, batch):
        prior = (w**2).sum() * len(batch["x"]) / 100
        return ((batch["x"] @ w + w[0]) ** 2).sum() / batch["n"] + prior

    w, batch = np.ones(3, "f4"), masked_rows(0) | {"n": np.float32(20)}
    step = jax.jit(jh.make_step(loss, SGD, micro_batches=micro_batches))
    state, metrics = step(jh.make_state(w, SGD), batch)
    assert_close(state.params, w - 0.1 * jax.grad(loss)(w, batch))
    assert_close(metrics["loss"], loss(w, batch))


def for_four_rows(x, mask):
    if len(x) != 4:
        raise RuntimeError("It was built for four rows.")
    return x.sum() / 4


def stratified(x, mask):
    times = (jnp.tanh(x[:, 0]) + jnp.arange(len(x))) / len(x)
    return times.mean()


def by_uneven_shares(x, mask):
    weights = np.linspace(1, 2, len(x))
    return (weights / weights.sum() * x[:, 0]).sum()


@pytest.mark.parametrize(
    "mean",
    [for_four_rows, stratified, by_uneven_shares, lambda x, m: x.reshape(4, -1).sum(1).mean()],
)
def test_a_mean_that_is_written_for_one_part_is_averaged(mean):
    batch = masked_rows(0)
    losses = [mean((batch["x"][i::2] - 1) ** 2, None) for i in range(2)]
    assert_close(one_update(mean, batch, micro_batches=2)[1]["loss"], np.mean(losses) + 0.3)


def test_a_custom_gradient_in_bfloat16_is_accumulated():
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, grad: (-grad,))
    step = jh.make_step(
        lambda w, x: reverse(x @ w).mean(), SGD, micro_batches=2, compute_dtype=jnp.bfloat16
    )
    state, _ = jax.jit(step)(jh.make_state(np.ones(3, "f4"), SGD), np.ones((4, 3), "f4"))
    assert_close(state.params, np.full(3, 1.1))


def test_the_root_of_a_plain_mean_is_averaged():
    batch = masked_rows(0)
    _, metrics = one_update(lambda x, m: jnp.sqrt(x.mean()), batch, micro_batches=2)
    roots = [np.sqrt(((batch["x"][i::2] - 1) ** 2).mean()) for i in range(2)]
    assert_close(metrics["loss"], np.mean(roots) + 0.3)


@pytest.mark.devices(8)
def test_a_masked_mean_in_a_shard_map_asks_for_a_weight_and_other_bodies_do_not():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))
    mapped = jax.shard_map(mesh=mesh, in_specs=PartitionSpec("data"), out_specs=PartitionSpec())
    total = mapped(lambda x: jax.lax.psum(x.sum(), "data"))
    plain = mapped(lambda x, m: jax.lax.pmean((x * m).mean(), "data"))
    inside = mapped(
        lambda x, m: jax.lax.psum((x * m).sum(), "data") / jax.lax.psum(m.sum(), "data")
    )

    batch = masked_rows(0)
    for loss in (plain, lambda x, m: total(x), lambda x, m: total(x * m) / total(1 * m)):
        assert_close(one_update(loss, batch, micro_batches=2), one_update(loss, batch))
    with pytest.raises(ValueError, match=r"shard_map.*weight='tokens'"):
        one_update(inside, batch, micro_batches=2)


def test_a_mask_that_the_model_chooses_is_a_count_too():
    def confident(x, m):
        return masked(x, x > 0.5)

    batch = masked_rows(2)
    assert_close(one_update(confident, batch, micro_batches=2), one_update(confident, batch))


@pytest.mark.parametrize("wrap", [lambda step: step, jax.jit])
def test_micro_batches_follow_batch_sharding(wrap, mesh):
    def loss(w, batch):  # time comes first, and all parts need the whole table
        steps = jnp.diff(batch["x"], axis=0) * batch["table"].sum() * batch["scale"]
        return ((w * steps - 1) ** 2).mean()

    x = np.random.default_rng(0).normal(size=(6, 16)).astype("f4")
    batch = {"x": x, "table": np.array([0.25, 0.75], "f4"), "scale": np.float32(2)}
    sharding = {"x": PartitionSpec(None, "data"), "table": PartitionSpec()}
    step, state = wrap(jh.make_step(loss, SGD, micro_batches=2)), jh.make_state(1.0, SGD)
    result = jh.train(step, state, [batch], mesh=mesh, batch_sharding=sharding)
    assert_close(result.state.params, 1 - 0.1 * jax.grad(loss)(1.0, batch))
    with pytest.raises(ValueError, match=r"float32\[2\] and .* float32\[6,16\]. Give jax.P"):
        step(state, batch)


def test_each_micro_batch_has_its_own_key():
    def noise(params, batch, key):
        return params, {"draws": jax.nn.one_hot(batch[0], 4) * jax.random.uniform(key)}

    step = jax.jit(jh.make_step(noise, SGD, micro_batches=4))
    state = jh.make_state(1.0, SGD)
    draws = [step(state, np.arange(4), key=jax.random.key(i))[1]["draws"] for i in range(2)]
    assert len(np.unique(draws)) == 8


def test_bfloat16_gradients_are_summed_in_float32():
    optimizer = optax.sgd(1.0)
    step = jax.jit(jh.make_step(lambda w, x: (w * x).mean(), optimizer, micro_batches=1024))
    state, _ = step(jh.make_state(jnp.bfloat16(0), optimizer), jnp.ones(1024, jnp.bfloat16))
    assert (state.params, state.params.dtype) == (-1, jnp.bfloat16)


@pytest.mark.devices(8)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_rows_stay_on_their_devices(axis_type):
    mesh = jax.make_mesh((8,), ("data",), axis_types=(axis_type,))
    params, batch = problem(rows=64)
    with jax.set_mesh(mesh):
        placed = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data")))
        state = jh.make_state(params, SGD)
        program = (
            jax.jit(jh.make_step(loss_fn, SGD, micro_batches=4)).lower(state, placed).compile()
        )
        state, _ = program(state, placed)
    assert_close(state.params, descend(params, loss_and_grads(params, batch)[1], 0.1))
    text = program.as_text()
    assert "all-reduce" in text
    assert not any(move in text for move in ("all-gather", "all-to-all", "collective-permute"))


def test_accumulation_saves_memory():
    def deep(w, x):
        for _ in range(8):
            x = jnp.tanh(x @ w)
        return x.mean()

    def scratch(micro_batches):
        step = jax.jit(jh.make_step(deep, SGD, micro_batches=micro_batches))
        program = step.lower(jh.make_state(np.eye(16), SGD), np.ones((4096, 16))).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert scratch(16) < scratch(1) / 3


@pytest.mark.devices(8)
def test_the_sum_of_the_gradients_is_sharded_as_the_parameters():
    step = jax.jit(jh.make_step(lambda w, x: jnp.tanh(x @ w).mean(), SGD, micro_batches=4))
    with jax.set_mesh(jh.make_mesh(data=8)):
        w, x = jax.device_put((np.ones((128, 96)), np.ones((1024, 128))), PartitionSpec("data"))
        text = step.lower(jh.make_state(w, SGD), x).compile().as_text()
    (loop,) = (line for line in text.splitlines() if " while(" in line)
    assert "f32[16,96]" in loop
    assert loop.count("f32[128,96]") <= 1  # the gathered weights
