"""`evaluate` and `predict` on batches whose rows the devices cannot share equally."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jaxhooks as jh

pytestmark = pytest.mark.devices(8)

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
X = np.float32([[0, 1], [0, 4], [9, 1]])


def centred(_, x):
    return x - x.mean(0)


def check(fn, state, batch, expected, **job):
    np.testing.assert_allclose([*jh.predict(fn, state, [batch], **job)], expected, atol=1e-5)
    scores = jh.evaluate(lambda s, b: {"y": (fn(s, b) ** 2).mean()}, state, [batch], **job)
    assert scores["y"] == pytest.approx((expected**2).mean())


@pytest.mark.parametrize(
    ("kinds", "spec"),
    [
        ((AUTO, AUTO), None),
        ((AUTO, AUTO), P("data", "model")),
        ((EXPLICIT, EXPLICIT), P("data", "model")),
        ((AUTO, EXPLICIT), P(("data", "model"))),
    ],
)
def test_a_function_that_mixes_rows_sees_no_padding(kinds, spec):
    mesh = jax.make_mesh((2, 2), ("data", "model"), kinds)
    check(centred, None, X, centred(None, X), mesh=mesh, batch_sharding=spec)


def test_the_rows_are_those_that_batch_sharding_splits(mesh_of):
    def fn(_, batch):
        return centred(None, batch["x"].T) * batch["whole"].sum()

    job = {"mesh": mesh_of(2), "batch_sharding": {"x": P(None, "data"), "whole": P()}}
    check(fn, None, {"whole": np.ones(5), "x": X.T}, 5 * centred(None, X), **job)
    counts = []

    class Counting(jh.Hook):
        def after_run(self, ctx, run):
            counts.append(run.examples)

    batches = [{"whole": np.ones(5), "x": np.ones((3, 4))}] * 2
    jh.train(lambda state, _: (state + 1, {"loss": 0}), 0, batches, hooks=[Counting()], **job)
    assert sum(counts) == 8


def test_a_model_may_name_the_explicit_axis_of_its_rows():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (EXPLICIT, EXPLICIT))
    table = jax.device_put(X[[0, 1, 2, 2]], NamedSharding(mesh, P("data", "model")))

    def fn(state, batch):
        assert batch["keys"].shape == (3,)
        return centred(None, state["table"].at[batch["ids"]].get(out_sharding=P("data", "model")))

    batch = {"ids": np.arange(3), "keys": jax.random.split(jax.random.key(0), 3)}
    check(fn, {"table": table, "key": jax.random.key(0)}, batch, centred(None, X))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_shard_map_predicts_any_number_of_rows_unless_it_mixes_them(kind):
    mesh = jax.make_mesh((2,), ("data",), (kind,))

    def predicted(fn, x):
        mapped = jax.shard_map(fn, in_specs=P("data"), out_specs=P("data"))
        return [*jh.predict(lambda _, x: mapped(x), None, [x], mesh=mesh)]

    np.testing.assert_array_equal(predicted(lambda x: 2 * x, X), 2 * X)
    with pytest.raises(ValueError, match=r"batch of 3 rows.*mixes rows"):
        predicted(lambda x: x - jax.lax.pmean(x.mean(), "data"), np.float32([0, 9, 0]))
