"""Every interface finds the same mesh."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jaxhooks as jh

pytestmark = pytest.mark.devices(8)

W = np.arange(16, dtype="f4").reshape(4, 4)
X = np.arange(32, dtype="f4").reshape(8, 4)
TRAINED = W + (X @ W).mean()


def step(w, x, **_):
    return w + (x @ w).mean(), {"loss": 0.0}


def mesh_with(kind=AxisType.Auto, **axes):
    return jax.make_mesh((*axes.values(),), (*axes,), axis_types=(kind,) * len(axes))


def split(mesh, array=W):
    return jax.device_put(array, NamedSharding(mesh, P(None, "model")))


@contextlib.contextmanager
def with_statement(mesh):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), mesh:
        yield


@pytest.mark.parametrize(
    ("way", "kind"),
    [
        ("state", AxisType.Auto),
        ("state", AxisType.Explicit),
        (jax.set_mesh, AxisType.Explicit),
        (with_statement, AxisType.Auto),
    ],
)
def test_every_interface_takes_the_states_mesh_or_the_ambient_one(way, kind, tmp_path):
    mesh, seen = mesh_with(kind, data=2, model=2), set()
    state, ambient = (split(mesh), contextlib.nullcontext()) if way == "state" else (W, way(mesh))

    def scores(w, x):
        seen.add(jax.sharding.get_abstract_mesh())
        return x @ w

    def eval_fn(w, x):
        return {"mean": scores(w, x).mean()}

    expected = pytest.approx((X[:3] @ TRAINED).mean())
    with ambient:
        hooks = [jh.EvalHook(eval_fn, [X[:3]], name="hook", every_steps=1)]
        result = jh.train(step, state, [X], workdir=tmp_path, hooks=hooks)
        with jh.Loop(step, state) as loop:
            loop.advance(X)
        for trained in (result.state, loop.state, jh.restore(tmp_path, result.state)):
            assert trained.sharding.mesh == mesh
            assert trained.sharding.is_fully_replicated == (way != "state")
            np.testing.assert_allclose(trained, TRAINED)
        assert result.metrics["hook/mean"] == expected
        assert jh.evaluate_checkpoints(eval_fn, state, [X[:3]], tmp_path)[1]["mean"] == expected
        assert jh.evaluate(eval_fn, state, [X[:3]])["mean"] == (X[:3] @ W).mean()
        np.testing.assert_array_equal([*jh.predict(scores, state, [X[:3]])], X[:3] @ W)
    assert seen == {mesh.abstract_mesh}


@pytest.mark.parametrize("ambient", [jax.set_mesh, with_statement])
def test_a_builder_runs_on_the_ambient_mesh(ambient, tmp_path):
    def build():
        return jax.lax.with_sharding_constraint(jnp.asarray(W), P(None, "model"))

    with ambient(mesh := jh.make_mesh(model=2)):
        state = jh.train(step, build, [X], workdir=tmp_path).state
        assert state.sharding == jh.restore(tmp_path, build).sharding == split(mesh).sharding
        members = jh.train(step, lambda: W, [X], members=[{}, {}]).state
        assert members.sharding.mesh == mesh


def test_the_argument_goes_before_the_shardings_the_arrays_and_the_ambient_mesh():
    given, named, held, ambient = (mesh_with(data=n, model=2) for n in (1, 2, 4, 3))

    def mesh_of(state=W, **job):
        with jh.Loop(step, state, **job) as loop:
            return loop.state.sharding.mesh

    whole = NamedSharding(named, P())
    with jax.set_mesh(ambient):
        assert mesh_of(split(held), sharding=whole, mesh=given) == given
        assert mesh_of(split(held), sharding=[(".*", whole)]) == named
        assert mesh_of(split(held), batch_sharding=whole) == named
        assert mesh_of(constants={"base": split(held)}) == held
        assert mesh_of(jax.device_put(W, jax.devices()[5])) == ambient
    assert mesh_of(jax.device_put(W, jax.devices()[5])) == jh.make_mesh()


def test_of_a_states_two_meshes_the_one_that_splits_it_counts():
    mesh = mesh_with(data=2, model=2)
    state = {"a": jax.device_put(W, NamedSharding(jh.make_mesh(), P())), "b": split(mesh)}
    result = jh.train(lambda s, x: ({**s, "b": s["a"] + s["b"]}, {"loss": 0}), state, [X])
    assert result.state["b"].sharding == state["b"].sharding
    np.testing.assert_array_equal(result.state["b"], 2 * W)


def test_a_results_state_stays_on_its_mesh_and_a_fork_is_on_that_of_its_own_state():
    mesh = mesh_with(AxisType.Explicit, data=2, model=2)
    first = jh.train(step, split(mesh), [X])
    again, fork = jh.train(step, first.state, [X]), jh.train(step, W, [X, X], start_from=first)
    assert again.state.sharding == first.state.sharding
    assert fork.state.sharding.mesh == jh.make_mesh()
    np.testing.assert_allclose(again.state, fork.state)


@pytest.mark.parametrize(("axis", "rows"), [("batch", 4), ("fsdp", 4), ("x", 8)])
def test_a_mesh_needs_no_axis_named_data(axis, rows):
    state = split(mesh_with(AxisType.Explicit, **{axis: 2, "model": 2}))

    def counting(w, x):
        assert jax.typeof(x).sharding.shard_shape(x.shape) == (rows, 4)
        return step(w, x)

    np.testing.assert_allclose(jh.train(counting, state, jh.epochs(X, 8, 1)).state, TRAINED)
    results = jh.predict(lambda w, x: x @ w, state, jh.epochs(X[:3], 8, 1, shuffle=False))
    np.testing.assert_array_equal([*results], X[:3] @ W)


@pytest.mark.parametrize("axes", [{"data": 2, "fsdp": 4}, {"fsdp": 4}])
def test_fsdp_splits_over_an_axis_of_that_name(axes):
    state = jh.train(step, W, [X], mesh=mesh_with(**axes), sharding="fsdp").state
    assert state.sharding.spec == P("fsdp", None)
    np.testing.assert_allclose(state, TRAINED)


def test_fsdp_works_on_an_explicit_mesh_that_it_was_not_given():
    with jax.set_mesh(mesh_with(AxisType.Explicit, data=2, model=2)):
        state = jh.train(step, W[:, :1] @ np.ones((1, 8), "f4"), [X], sharding="fsdp").state
    assert state.sharding == NamedSharding(mesh_with(data=2, model=2), P(None, "data"))
    np.testing.assert_allclose(state[:, 0], W[:, 0] + (X @ W[:, 0]).mean())


def test_a_step_that_explicit_axes_refuse_is_told_of_a_mesh_that_works():
    def looking_up(w, rows):
        return w + w[rows].mean(), {"loss": 0.0}

    state = split(mesh_with(AxisType.Explicit, data=4, model=2))
    rows = np.arange(4)
    with pytest.raises(Exception, match=r"state or the constants.*mesh=jh.make_mesh\(model=2\)"):
        jh.train(looking_up, state, [rows])
    trained = jh.train(looking_up, state, [rows], mesh=jh.make_mesh(model=2)).state
    np.testing.assert_allclose(trained, W + W.mean())
