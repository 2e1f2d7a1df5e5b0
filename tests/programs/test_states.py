"""Every form of state trains as it is."""

import types

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxhooks as jh
from tests import probe

X = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
DATA = jh.epochs((X, X @ np.array([[1.0], [-2.0], [0.5]], np.float32)), 16)


def squared_error(predict, batch):
    return ((predict(batch[0]) - batch[1]) ** 2).mean()


def test_a_linen_train_state(mesh):
    model = nn.Dense(1)
    params = model.init(jax.random.key(0), X)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1))

    def step(state, batch):
        loss_fn = lambda p: squared_error(lambda x: state.apply_fn(p, x), batch)  # noqa: E731
        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        return state.apply_gradients(grads=grads), {"loss": loss}

    result = jh.train(step, state, DATA, steps=100, mesh=mesh)
    assert result.state.step == 100
    assert np.allclose(result.state.params["params"]["kernel"].ravel(), [1, -2, 0.5], atol=1e-3)


def test_an_nnx_model_and_optimizer_mutated_in_place(mesh):
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    before = np.array(model.kernel[...])

    def step(state, batch):
        model, optimizer = state
        loss, grads = nnx.value_and_grad(squared_error)(model, batch)
        optimizer.update(model, grads)
        return state, {"loss": loss}

    result = jh.train(step, (model, optimizer), DATA, steps=100, mesh=mesh)
    assert np.allclose(result.state[0].kernel[...].ravel(), [1, -2, 0.5], atol=1e-3)
    assert np.array_equal(model.kernel[...], before)


def test_an_equinox_model_which_is_callable_and_holds_functions(mesh):
    def step(model, batch):
        loss_fn = lambda model: squared_error(jax.vmap(model), batch)  # noqa: E731
        loss, grads = eqx.filter_value_and_grad(loss_fn)(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.05 * g, grads)), {"loss": loss}

    model = eqx.nn.MLP(3, 1, 16, 1, key=jax.random.key(0))
    result = jh.train(step, model, DATA, steps=300, mesh=mesh)
    assert result.metrics["loss"] < 0.05
    assert result.state.activation is model.activation


def test_the_callers_arrays_stay_usable_even_if_given_twice(mesh):
    weights, host = jnp.ones(4), np.ones(1024, np.float32)

    def step(state, batch):
        return jax.tree.map(lambda x: x + 1, state), {"loss": 0.0}

    state = {"p": weights, "ema": weights, "host": host}
    result = probe.train(None, step_fn=step, state=state, steps=3, mesh=mesh)
    assert {float(leaf[0]) for leaf in result.state.values()} == {4.0}
    assert weights[0] == host[0] == 1


def test_a_builder_runs_under_the_mesh_and_is_not_executed_on_resume(mesh_of, tmp_path):
    executed = []

    def build():
        jax.debug.callback(lambda: executed.append(1))
        w = jax.lax.with_sharding_constraint(jnp.zeros(8), jax.P("data"))
        return {"w": w, "name": "mine", "count": 0}

    def step(state, batch):
        return state | {"w": state["w"] + 1, "count": state["count"] + 1}, {"loss": 0.0}

    for steps in (2, 4):
        result = jh.train(step, build, None, steps=steps, workdir=tmp_path, mesh=mesh_of(4))
        assert result.state["w"].sharding.spec == jax.P("data")
        assert (result.state["count"], result.state["name"], len(executed)) == (steps, "mine", 1)


def test_python_numbers_promote_as_they_do_in_jit_also_after_a_resume(tmp_path):
    def step(state, batch):
        return {"w": state["w"] * state["decay"], "decay": state["decay"]}, {"loss": 0.0}

    state = {"w": jnp.full(2, 64, jnp.bfloat16), "decay": 0.5}
    for steps in (2, 4):
        result = probe.train(None, step_fn=step, state=state, steps=steps, workdir=tmp_path)
    assert (result.state["w"].dtype, result.state["w"][0]) == (jnp.bfloat16, 4)


def test_each_step_has_its_own_key_from_the_seed_and_the_step(mesh):
    def draws(seed, k):
        history = jh.HistoryHook()
        step = lambda state, _, key: (state + 1, {"loss": jax.random.uniform(key)})  # noqa: E731
        jh.train(step, 0, None, steps=6, seed=seed, steps_per_run=k, hooks=[history], mesh=mesh)
        return history.metrics["loss"]

    keys = [jax.random.fold_in(jax.random.key(0), step) for step in range(1, 7)]
    assert draws(0, 4) == draws(0, 1) == [float(jax.random.uniform(key)) for key in keys]
    assert not set(draws(1, 4)) & set(draws(0, 4))


def test_constants_are_neither_copied_nor_donated_nor_saved(tmp_path):
    base, seen = jnp.arange(4.0), []

    def step(state, batch, base):
        return {"w": state["w"] + base["f"](base["w"])}, {"loss": 0.0}

    result = probe.train(
        None,
        step_fn=step,
        state={"w": jnp.zeros(4)},
        steps=2,
        constants={"base": {"w": base, "f": jnp.square}},
        workdir=tmp_path,
        hooks=[jh.CallbackHook(lambda ctx: seen.append(ctx.constants["base"]["w"]), every_steps=2)],
    )
    assert result.state["w"].tolist() == [0, 2, 8, 18]
    assert seen[0].unsafe_buffer_pointer() == base.unsafe_buffer_pointer()
    assert list(jh.restore(tmp_path)) == ["w"]


def test_metrics_of_any_dtype_shape_and_nesting(mesh):
    def step(state, batch):
        ids = batch["id"]
        nested = {"half": ids.max().astype(jnp.bfloat16), "deep": {"flag": ids.max() > 1}}
        return state + 1, {"loss": 1.5, "ids": ids.reshape(2, 4), "none": jnp.zeros(0), "a": nested}

    metrics = probe.train(step_fn=step, state=0, steps=2, mesh=mesh).metrics
    assert (metrics["loss"], metrics["a/half"], metrics["a/deep/flag"]) == (1.5, 2, True)
    assert (metrics["ids"].tolist(), metrics["none"].shape) == ([[2] * 4] * 2, (0,))


def test_a_mesh_with_explicit_axes_is_used_as_it_is():
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Explicit,))

    def step(state, batch):
        state, metrics = probe.step(state, batch)
        return state, metrics | {"ids": batch["id"]}

    result = probe.train(step_fn=step, steps=5, mesh=mesh)
    assert result.state["hash"].sharding.mesh == mesh
    assert (result.state["hash"], result.metrics["ids"].tolist()) == (probe.hash_after(5), [5] * 8)


def test_the_default_mesh_splits_batches_over_all_devices():
    shardings = []

    def step(state, batch):
        jax.debug.inspect_array_sharding(batch["id"], callback=shardings.append)
        return probe.step(state, batch)

    jh.train(step, probe.state(), probe.batches(2))
    assert shardings[-1].shard_shape((8,)) == (8 // jax.device_count(),)


def test_a_job_runs_under_another_mesh_of_the_callers(tmp_path):
    hooks = [jh.HistogramHook(every_steps=2)]
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("other",))):
        for steps in (2, 4):
            result = probe.train(steps=steps, workdir=tmp_path, hooks=hooks)
    assert result.state["hash"] == probe.hash_after(4)


def test_an_object_that_is_no_pytree_cannot_be_trained_silently():
    def step(state, batch):
        state[0].w += state[1]
        return (state[0], state[1] + 1), {"loss": 0.0}

    with pytest.raises(TypeError, match=r"state\[0\]: a SimpleNamespace is no pytree"):
        probe.train(step_fn=step, state=(types.SimpleNamespace(w=jnp.ones(2)), 0), steps=1)
