"""`evaluate` against values computed with NumPy."""

import collections
import gc
import itertools
import math
import threading
import tracemalloc
import weakref

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings, strategies as st
from jax.experimental import io_callback
from jax.sharding import NamedSharding, PartitionSpec

import jaxhooks as jh
from jaxhooks.programs import reuse
from tests import probe
from tests.summaries import readers

X = np.random.default_rng(0).normal(3, 2, (103, 8)).astype(np.float32)
STATE = {"w": np.linspace(-1, 1, 8, dtype=np.float32)}


def eval_fn(state, batch):
    y = batch @ state["w"]
    return {"loss": (y**2).mean(), "by": {"column": batch.mean(0)}, "positive": (y > 0).mean()}


def mean(state, batch):
    return {"x": batch.mean()}


def assert_exact(scores, x=X):
    y = x.astype(np.float64) @ STATE["w"]
    assert scores["loss"] == pytest.approx((y**2).mean(), rel=1e-5)
    assert scores["positive"] == pytest.approx((y > 0).mean(), rel=1e-5)
    np.testing.assert_allclose(scores["by/column"], x.mean(0), rtol=1e-5)


def cut(x, size):
    return [x[start : start + size] for start in range(0, len(x), size)]


def test_means_are_weighted_by_rows_and_exact_with_a_short_last_batch(mesh):
    scores = jh.evaluate(eval_fn, STATE, cut(X, 16), mesh=mesh)
    assert_exact(scores)
    assert type(scores["loss"]) is float
    assert scores["by/column"].dtype == np.float64


@settings(max_examples=10)
@given(st.lists(st.sampled_from([0, 3, 8, 13]), min_size=1, max_size=7).filter(any))
def test_any_sequence_of_batch_sizes_is_exact(sizes):
    x = X[: sum(sizes)]
    assert_exact(jh.evaluate(eval_fn, STATE, np.split(x, np.cumsum(sizes)[:-1])), x)


@pytest.mark.devices(8)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_eval_fn_sees_each_batch_whole_and_no_padding(kind):
    make = {
        "auto": lambda: jh.make_mesh(model=2),
        "explicit": lambda: jax.make_mesh((8,), ("data",)),
    }

    def whole(state, batch):
        x = batch["x"]
        draws = jax.vmap(jax.random.uniform)(batch["keys"])
        return {"std": x.std(), "least": x.min() * batch["scale"], "draw": draws.mean()}

    keys = jax.random.split(jax.random.key(0), 13)
    batch = {"x": jnp.arange(1.0, 14), "scale": 2.0, "keys": keys}
    expected = {
        "std": math.sqrt(14),
        "least": 2,
        "draw": float(jax.vmap(jax.random.uniform)(keys).mean()),
    }
    assert jh.evaluate(whole, None, [batch], mesh=make[kind]()) == pytest.approx(expected, 1e-5)


def test_the_devices_share_the_work_of_a_batch_that_they_cannot_share_equally():
    def flops(rows):
        heavy = lambda w, x: {"y": jnp.tanh(x @ w).mean()}  # noqa: E731
        jh.evaluate(heavy, np.ones((256, 256), np.float32), [np.ones((rows, 256), np.float32)])
        return list(reuse._Known.current().programs.values())[-1].compiled.cost_analysis()["flops"]

    assert flops(127) < 1.5 * flops(128)


@pytest.mark.parametrize("size", [16, 13, 200])
def test_epochs_gives_every_row(size):
    assert_exact(jh.evaluate(eval_fn, STATE, jh.epochs(X, size, epochs=1)))


@pytest.mark.slow
def test_every_form_of_batches_works(mesh_of):
    Batch = collections.namedtuple("Batch", "x")

    def reusing():
        buffer = np.empty((1, 8), np.float32)
        for buffer[0] in X:
            yield buffer

    for batches in (
        reusing(),
        lambda done: iter(cut(X, 16)),
        grain.MapDataset.source(X).batch(16),
        [jnp.asarray(batch) for batch in cut(X, 16)],
    ):
        assert_exact(jh.evaluate(eval_fn, STATE, batches, mesh=mesh_of(1)))
    assert_exact(jh.evaluate(lambda s, b: eval_fn(s, b.x), STATE, map(Batch, cut(X, 64))))
    assert jh.evaluate(lambda s, b: {"s": s}, 2.0, None, steps=3, reduce="sum") == {"s": 6}


def test_steps_limits_what_is_read(mesh_of):
    source = iter(cut(X, 16))
    assert_exact(jh.evaluate(eval_fn, STATE, source, steps=2, mesh=mesh_of(1)), X[:32])
    np.testing.assert_array_equal(next(source), X[32:48])


def test_a_convolution_which_goes_step_by_step_is_exact(mesh):
    def blurred(kernel, x):
        return {"x": jax.vmap(lambda row: jnp.convolve(row, kernel, "valid"))(x).mean()}

    scores = jh.evaluate(blurred, np.ones(2, np.float32), cut(np.tile(X, (7, 1)), 8), mesh=mesh)
    assert scores["x"] == pytest.approx((X[:, 1:] + X[:, :-1]).mean(), rel=1e-5)


def test_sums_are_kept_in_float64(mesh_of):
    def count(state, batch):
        return {"half": jnp.bfloat16(1), "float": batch[0], "int": jnp.int32(2**31 - 1)}

    batches = [np.float32([2**30])] + [np.float32([1])] * 3000
    scores = jh.evaluate(count, None, batches, reduce="sum", mesh=mesh_of(1))
    assert scores == {"half": 3001, "float": 2**30 + 3000, "int": 3001 * (2**31 - 1)}


def test_reduce_gives_sums_extremes_and_ratios():
    def tokens(state, batch):
        real = batch > 2
        nll = jnp.where(real, batch, 0).sum()
        return {"nll": nll, "tokens": real.sum(), "top": batch.max(), "low": batch.min(0)}

    def perplexity(sums):
        return np.exp(sums["nll"] / sums["tokens"])

    def scores(reduce):
        return jh.evaluate(tokens, None, cut(X, 16), reduce=reduce)

    expected = pytest.approx(math.exp(X[X > 2].mean()), rel=1e-5)
    each = scores({"tokens": "sum", "top": "max", "low": "min", "perplexity": perplexity})
    assert (each["perplexity"], each["tokens"], each["top"]) == (expected, (X > 2).sum(), X.max())
    np.testing.assert_array_equal(each["low"], X.min(0))
    by_rows = sum(len(x) * x[x > 2].sum() for x in cut(X, 16)) / len(X)
    assert each["nll"] == pytest.approx(by_rows, rel=1e-5)
    assert scores(lambda sums: {"perplexity": perplexity(sums)}) == {"perplexity": expected}
    assert scores({"nll": perplexity})["nll"] == expected


def test_a_nan_is_a_result(mesh_of):
    batches = [np.float32([1]), np.float32([np.inf]), np.float32([-np.inf])]
    assert math.isnan(jh.evaluate(mean, None, batches, mesh=mesh_of(1))["x"])


def test_the_default_mesh_is_the_states_and_the_state_stays_usable(mesh_of):
    def devices(state, batch, *, offset):
        return {"devices": jax.sharding.get_abstract_mesh().size, "w": state.sum() + offset}

    state = jax.device_put(np.ones(4), NamedSharding(mesh_of(2), PartitionSpec("data")))
    assert jh.evaluate(devices, state, [X], constants={"offset": 1}) == {"devices": 2, "w": 5}
    assert jh.evaluate(devices, np.ones(4), [X], constants={"offset": 2}) == {"devices": 8, "w": 6}
    assert state.sum() == 4


def test_an_nnx_model_that_eval_fn_changes_is_unharmed(mesh_of):
    model = nnx.Sequential(nnx.BatchNorm(8, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))

    def meddling(model, batch):
        twin = nnx.clone(model)
        model(batch)
        model.eval()
        twin.eval()
        return {"x": twin(batch).mean()}

    scores = jh.evaluate(meddling, model, cut(X[:96], 16), mesh=mesh_of(1))
    assert scores["x"] == pytest.approx(X[:96].mean(), rel=1e-4)
    assert not model.layers[1].deterministic
    assert not model.layers[0].mean[...].any()


def test_a_second_call_compiles_nothing_and_keeps_no_state_alive(mesh, compilations):
    state = jax.device_put(STATE, NamedSharding(mesh, PartitionSpec()))
    jh.evaluate(lambda s, b: {"y": (b @ s["w"]).std()}, state, cut(X, 16))
    array = weakref.ref(state.pop("w"))
    compilations.clear()
    jh.evaluate(lambda s, b: {"y": (b @ s["w"]).std()}, STATE, cut(X, 16), mesh=mesh)
    assert compilations == []
    gc.collect()
    assert array() is None


def test_a_change_to_what_eval_fn_closes_over_is_seen(mesh_of):
    def closing(state, batch):
        inner = jax.jit(lambda x: x * table)
        nested = jax.lax.cond(batch[0] > 0, inner, inner, batch)
        return {name: (batch * scale * weights + nested).sum()}

    def score():
        return jh.evaluate(closing, None, [np.ones(2, np.float32)], mesh=mesh_of(1))

    name, scale, weights, table = "a", 1.0, np.ones(2, np.float32), jnp.zeros(2)
    assert score() == {"a": 2}
    scale = 2.0
    assert score() == {"a": 4}
    weights[1] = 2
    assert score() == {"a": 6}
    table = jnp.ones(2)
    assert score() == {"a": 8}
    name = "b"
    assert score() == {"b": 8}


def test_programs_are_told_apart_by_wiring_and_parameters_and_not_by_derivative_rules(
    mesh_of, compilations
):
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, g: (g,))

    def score(fn):
        def scoring(state, x):
            return {"y": fn(same(jax.nn.relu(x)), state).sum()}

        return jh.evaluate(scoring, np.float32([1]), [np.float32([3])], mesh=mesh_of(1))["y"]

    fns = [lambda a, b: a - b, lambda a, b: b - a, lambda a, b: a**2, lambda a, b: a**3]
    assert list(map(score, fns)) == [2, -2, 9, 27]
    compilations.clear()
    assert list(map(score, fns)) == [2, -2, 9, 27]
    assert compilations == []


@pytest.mark.parametrize("callback", [jax.debug.callback, lambda f, x: io_callback(f, None, x)])
def test_a_second_call_calls_its_own_callback(mesh_of, callback):
    def calls():
        seen = []

        def noting(state, batch):
            callback(lambda x: seen.append(x), batch)
            return {"x": 0}

        jh.evaluate(noting, None, [X], mesh=mesh_of(1))
        jax.effects_barrier()
        return len(seen)

    assert [calls(), calls()] == [1, 1]


@pytest.mark.devices(8)
def test_a_sharded_model_is_exact_on_a_short_batch():
    def nll(table, tokens):
        logits = table[tokens[:, :-1]] @ table.T
        return {
            "nll": -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], 2).mean()
        }

    table, tokens = X[:16] / 4, np.random.default_rng(0).integers(0, 16, (21, 5))
    split = NamedSharding(jh.make_mesh(model=2), PartitionSpec("data", "model"))
    scores = jh.evaluate(nll, jax.device_put(table, split), cut(tokens, 16))
    assert scores["nll"] == pytest.approx(float(jax.jit(nll)(table, tokens)["nll"]), rel=1e-5)


def test_memory_does_not_grow_with_the_data(mesh_of):
    held = []

    def source():
        batch = np.ones((1024, 512), np.float32)  # 2 MB
        for _ in range(150):
            held.append(sum(array.nbytes for array in jax.live_arrays()))
            yield batch

    assert jh.evaluate(mean, None, source(), mesh=mesh_of(1)) == {"x": 1}
    assert max(held) - held[0] < 100 << 20


def test_there_is_no_implicit_transfer(mesh):
    with jax.transfer_guard("disallow"):
        assert_exact(jh.evaluate(eval_fn, STATE, cut(X, 16), mesh=mesh))


def test_an_error_in_the_source_is_itself_and_leaves_no_thread(mesh_of):
    def failing():
        yield X
        raise OSError("the disk is gone")

    threads = set(threading.enumerate())
    with pytest.raises(OSError, match="the disk is gone"):
        jh.evaluate(mean, None, failing(), mesh=mesh_of(1))
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    "batches",
    [
        jh.epochs(X, 8),
        itertools.repeat(X),
        itertools.cycle([X]),
        grain.MapDataset.source(X).batch(8).repeat(),
        grain.MapDataset.source(X).repeat().batch(8),
    ],
    ids=type,
)
def test_an_endless_source_needs_steps(batches):
    with pytest.raises(ValueError, match=r"never ends.*Give steps=.*epochs=1"):
        jh.evaluate(mean, None, batches)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": []}, "`batches` is empty, so there is nothing to evaluate"),
        ({"batches": [X[:0]]}, "is empty"),
        ({"batches": jh.epochs(X[:0], 8), "steps": 1}, "is empty"),
        ({"batches": {"x": X}}, "batches is of type dict.*jh.epochs"),
        ({"batches": [{"x": X, "y": ["a"]}]}, r"batch\['y'\]"),
        ({"steps": 0}, "steps must be a whole number of at least 1, but is 0"),
        ({"mesh": 8}, "mesh must be a jax.sharding.Mesh.*but is 8"),
        ({"constants": [1]}, "constants must be a dict"),
        ({"reduce": "avg"}, "reduce, unless it is a function, must be one of 'mean'.*'avg'"),
        ({"reduce": {"x": 3}}, r"reduce\['x'\].*but is 3"),
        ({"reduce": {"y": "sum"}}, r"names the metric 'y', but eval_fn returns \['x'\]"),
        ({"reduce": lambda sums: 1.0}, "reduce returned 1.0, but must return a dict"),
        ({"reduce": {"y": lambda sums: None}}, "reduce gives 'y' as None"),
        ({"eval_fn": None}, "eval_fn must be a function"),
        ({"eval_fn": lambda s, b: b.mean()}, "must be a dict, but are one array"),
        ({"eval_fn": lambda s, b: (s, {"x": 1})}, "only a dict of metrics.*a tuple of 2"),
        ({"eval_fn": lambda s, b: {}}, "returned no metrics"),
        ({"eval_fn": lambda s, b: {"z": 1j * b.sum()}}, "'z' is complex"),
        ({"eval_fn": lambda s, b: {"x": b[:, 0]}}, r"\(64,\).*\(39,\).*jh.predict"),
    ],
)
def test_bad_arguments_are_refused(mesh_of, arguments, message):
    given = {"eval_fn": mean, "state": None, "batches": cut(X, 64), "mesh": mesh_of(1)}
    with pytest.raises((TypeError, ValueError), match=message):
        jh.evaluate(**given | arguments)


def test_means_are_weighted_by_the_metric_that_weight_names(mesh):
    def masked(state, batch):
        real = batch > 4
        return {"x": jnp.where(real, batch, 0).sum() / real.sum(), "tokens": real.sum()}

    batches = [*cut(X, 48), np.zeros_like(X[:48])]  # the mean of the last is NaN
    scores = jh.evaluate(masked, None, batches, weight="tokens", mesh=mesh)
    assert scores == {"x": pytest.approx(X[X > 4].mean(), rel=1e-5), "tokens": (X > 4).sum()}


@pytest.mark.filterwarnings("error")
def test_no_weight_gives_nan_with_a_notice_and_a_negative_one_an_error(mesh_of, caplog):
    def evaluate(*counts):
        def masked(state, batch):
            return {"x": 1.0, "tokens": batch[0]}

        batches = [np.int32([count]) for count in counts]
        return jh.evaluate(masked, None, batches, weight="tokens", mesh=mesh_of(1))

    assert math.isnan(evaluate(0, 0)["x"])
    assert caplog.text.count("The weight 'tokens' adds up to 0 over") == 1
    with pytest.raises(ValueError, match="The weight 'tokens' is -1 for a batch"):
        evaluate(2, -1)


@settings(max_examples=20)
@given(st.data(), st.sampled_from([np.int64, np.uint64]))
def test_whole_numbers_are_reduced_exactly_however_large(mesh_of, data, dtype):
    def counts(state, batch):
        return {"sum": batch[0], "max": batch[0], "both": jnp.stack([batch[0], batch[0] // 2])}

    limits = np.iinfo(dtype)
    near = st.sampled_from([0, 2**53 + 1, limits.min, limits.max])
    values = data.draw(st.lists(near | st.integers(limits.min, limits.max), min_size=1))
    reduce = {"sum": "sum", "max": "max", "both": "sum", "again": lambda sums: sums["sum"]}
    with jax.enable_x64(True):
        batches = [np.array([value], dtype) for value in values]
        scores = jh.evaluate(counts, None, batches, reduce=reduce, mesh=mesh_of(1))
    assert (scores["sum"], scores["again"], scores["max"]) == (
        sum(values),
        sum(values),
        max(values),
    )
    assert scores["both"].tolist() == [sum(values), sum(value // 2 for value in values)]
    assert type(scores["sum"]) is (float if abs(sum(values)) <= 2**53 else int)


def test_memory_does_not_grow_with_large_metrics(mesh_of):
    def large(state, batch):
        return {"seen": jnp.full(1 << 19, batch[0] > 0)}

    tracemalloc.start()
    try:
        scores = jh.evaluate(large, None, [np.ones(1, np.float32)] * 200, mesh=mesh_of(1))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (scores["seen"] == 1).all()
    assert peak < 100 << 20  # all of them in float64 are 800 MB


def test_an_array_score_is_logged_value_by_value(tmp_path):
    hook = jh.EvalHook(lambda _, batch: {"x": batch.mean(0)}, [X[:, :2]], at_end=True)
    probe.train(steps=1, hooks=[hook], workdir=tmp_path)
    assert readers.steps(tmp_path / "logs/eval", "x/1") == [1]
