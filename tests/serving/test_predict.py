import itertools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings, strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxhooks as jh
from tests.cluster.processes import run_cluster
from tests.serving import two_hosts

W = np.arange(8, dtype="f4").reshape(4, 2)
X = np.arange(160, dtype="f4").reshape(40, 4)


def linear(w, x):
    return x @ w


@settings(max_examples=15)
@given(st.lists(st.integers(0, 10), max_size=4))
def test_every_example_comes_once_and_in_order(sizes):
    batches = [X[start:end] for start, end in itertools.pairwise(np.cumsum([0, *sizes]))]
    results = list(jh.predict(linear, W, batches))
    np.testing.assert_array_equal(np.reshape(results, (-1, 2)), X[: sum(sizes)] @ W)


def test_epochs_gives_its_left_over_rows_too():
    results = jh.predict(linear, W, jh.epochs(X, 12, epochs=1, shuffle=False))
    np.testing.assert_array_equal(list(results), X @ W)


def test_dicts_come_as_one_dict_for_each_example(mesh):
    def fn(w, batch):
        return {"y": batch["x"] @ w * batch["scale"], "more": {"id": batch["id"]}}

    batches = [
        {"x": X[ids], "id": jnp.asarray(ids), "scale": 2} for ids in np.split(np.arange(11), [8])
    ]
    results = list(jh.predict(fn, W, batches, mesh=mesh))
    assert [result["more"]["id"] for result in results] == list(range(11))
    assert type(results[10]["y"]) is np.ndarray
    np.testing.assert_array_equal(results[10]["y"], X[10] @ W * 2)


def test_it_is_lazy_allows_reused_buffers_and_closes_its_source(mesh):
    seen = []

    def endless(_):
        buffer = np.zeros((8, 4))
        try:
            for number in itertools.count():
                seen.append(number)
                buffer[:] = number
                yield buffer
        finally:
            seen.append("closed")

    class Batches:
        __iter__ = endless

    results = jh.predict(lambda _, x: x, None, Batches(), mesh=mesh)
    assert not seen
    kept = list(itertools.islice(results, 24))
    assert jax.sharding.get_abstract_mesh().empty
    results.close()
    assert [row[0] for row in kept] == [0] * 8 + [1] * 8 + [2] * 8
    assert seen == [0, 1, 2, 3, "closed"]


@pytest.mark.devices(8)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_long_stream_of_tiny_batches_keeps_its_order_and_is_read_a_bounded_way_ahead(axis_type):
    sizes, results = [3] * 200 + [4] * 40 + [1] + [4] * 70, []

    def batches():
        for start, end in itertools.pairwise(np.cumsum([0, *sizes])):
            assert start - len(results) <= 64 * 4
            yield {"id": np.arange(start, end), "scale": 2}

    mesh = jax.make_mesh((2,), ("data",), axis_types=(axis_type,))
    for result in jh.predict(lambda _, b: (b["id"] * b["scale"],), None, batches(), mesh=mesh):
        results.append(result)
    assert results == [(2 * number,) for number in range(sum(sizes))]


@pytest.mark.parametrize("good", [1, 170])
def test_a_failing_source_first_gives_the_results_of_its_good_batches(good):
    def batches():
        yield from [X[:8]] * good
        raise OSError("unreadable")

    results = []
    with pytest.raises(OSError, match="unreadable"):
        results.extend(jh.predict(linear, W, batches()))
    np.testing.assert_array_equal(results, np.tile(X[:8] @ W, (good, 1)))


def test_models_run_as_they_are_and_are_left_unchanged():
    def fn(models, x):
        models["nnx"].eval()
        return jax.vmap(models["eqx"])(models["nnx"](x))

    models = {
        "nnx": nnx.Dropout(0.5, rngs=nnx.Rngs(0)),
        "eqx": eqx.nn.MLP(4, 2, 3, 1, key=jax.random.key(0)),
    }
    results = list(jh.predict(fn, models, [X[:3]]))
    np.testing.assert_allclose(results, jax.vmap(models["eqx"])(X[:3]), rtol=1e-5)
    assert not models["nnx"].deterministic


@pytest.mark.devices(8)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_state_is_used_on_its_mesh(axis_type):
    mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=(axis_type,) * 2)
    w = jax.device_put(W, NamedSharding(mesh, PartitionSpec(None, "model")))
    traced = []

    def fn(w, x):
        traced.append(dict(jax.sharding.get_abstract_mesh().shape))
        return x @ w

    np.testing.assert_array_equal(list(jh.predict(fn, w, [X[:8], X[8:15]])), X[:15] @ W)
    assert traced == [{"data": 4, "model": 2}] * 2


def test_a_second_call_compiles_nothing_but_sees_what_the_function_closes_over(caplog):
    def fn(_, x):
        return {name: x * scale}

    def first_result():
        caplog.clear()
        with jax.log_compiles():
            result = next(jh.predict(fn, None, [np.ones(8)]))
        return result, "Compiling jit(run_step)" in caplog.text

    name, scale = "a", np.full(8, 2.0)
    assert first_result() == ({"a": 2}, True)
    assert first_result() == ({"a": 2}, False)
    scale = np.full(8, 3.0)
    assert first_result() == ({"a": 3}, True)
    name = "b"
    assert first_result() == ({"b": 3}, False)


@pytest.mark.parametrize(
    ("fn", "batches", "message"),
    [
        (
            lambda w, x: {"m": x.mean()},
            [X],
            "result['m'] is float32[], but must have a row for each",
        ),
        (lambda w, x: None, [X], "fn's result is None"),
        (lambda w, x: jax.random.split(jax.random.key(0), len(x)), [X], "result is a key"),
        (lambda w, b: b, [(X, X[:2])], "result[1] is float32[2,4], but must have 40 rows, as"),
        (lambda w, x: x[:2], [X], "for each of the batch's 40 examples"),
        (lambda w, x: w, [1.0], "must hold an array with a row for each example"),
        (linear, {"x": X}, "batches is of type dict"),
        (linear, None, "batches is None"),
        (W, [X], "fn must be a function"),
    ],
)
def test_mistakes_are_named(fn, batches, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        list(jh.predict(fn, W, batches))


@pytest.mark.slow
def test_two_processes_predict_uneven_shares_and_export_a_state_split_between_them(tmp_path):
    outcomes = run_cluster(two_hosts.main, tmp_path, devices=2)
    assert [outcome.status for outcome in outcomes] == [0, 0]
    assert outcomes[0].notes["results"] == (X[:9] @ W).tolist()
    assert outcomes[1].notes["results"] == (X[9:12] @ W).tolist()
    assert [outcome.notes["signs"] for outcome in outcomes] == [12, 4]
    assert [outcome.notes["lopsided"] for outcome in outcomes] == [outcomes[0].notes["results"], []]
    assert [outcome.notes["centred"] for outcome in outcomes] == [[-3, -3], [6]]
    assert [outcome.notes["total"] for outcome in outcomes] == [X[:4].sum()] * 2
    assert [outcome.notes["alone"] for outcome in outcomes] == [X[:2].mean(), X[2:4].mean()]
    np.testing.assert_array_equal(jh.load_export(tmp_path / "model")(X), X @ W)


def test_large_results_of_tiny_batches_are_not_held_many_at_a_time(mesh_of):
    def large(state, x):
        return jnp.broadcast_to(x, (1, 1 << 18))  # 1 MB

    results = jh.predict(large, None, [np.ones((1, 1), np.float32)] * 200, mesh=mesh_of(1))
    held = [sum(array.nbytes for array in jax.live_arrays()) for _ in results]
    assert len(held) == 200 and max(held) - min(held) < 4 << 20
