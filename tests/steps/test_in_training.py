"""Built steps and states under `train`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

import jaxhooks as jh
from jaxhooks.trees import slash_name
from tests import probe
from tests.steps.linear import assert_close, descend, loss_and_grads, loss_fn, problem
from tests.steps.test_models import DECAYED, NnxNet, X, nnx_loss


@pytest.mark.slow
def test_an_interrupted_nnx_job_equals_an_uninterrupted_one(tmp_path):
    def train(steps, workdir):
        def build():
            return jh.make_state(NnxNet(nnx.Rngs(0)), DECAYED, frozen="norm/bias")

        result = probe.train([X] * 5, step_fn=step, state=build, steps=steps, workdir=workdir)
        return jax.tree.leaves((result.state.opt_state, nnx.state(result.state.model, numbers)))

    step, numbers = jh.make_step(nnx_loss, DECAYED), nnx.Not(nnx.RngKey)
    train(2, tmp_path)
    jax.tree.map(np.testing.assert_array_equal, train(5, tmp_path), train(5, None))


@pytest.mark.slow
def test_equinox_keeps_its_settings_and_gets_a_new_key_each_step():
    def loss_fn(model, x, key):
        return jnp.mean(model(x[0], key=key) ** 2), {"draw": jax.random.uniform(key)}

    model = eqx.nn.Sequential([eqx.nn.Dropout(0.5), eqx.nn.MLP(4, 1, 4, 1, key=jax.random.key(0))])
    history = jh.HistoryHook(every_steps=1)
    job = {"step_fn": jh.make_step(loss_fn, DECAYED), "state": jh.make_state(model, DECAYED)}
    result = probe.train([X] * 3, **job, seed=0, hooks=[history])
    assert result.state.model[0].p == 0.5
    assert len(set(history.metrics["draw"])) == 3
    with pytest.raises(TypeError, match="Pass seed=0 to train"):
        probe.train([X], **job)


@pytest.mark.devices(8)
def test_one_sharding_rule_covers_a_parameter_and_its_optimizer_state():
    params, batch = problem()
    optimizer = optax.sgd(0.1, momentum=0.9)
    step = jh.make_step(loss_fn, optimizer, micro_batches=2)
    rules = [("/w$", PartitionSpec("data"))]
    state = jh.train(step, lambda: jh.make_state(params, optimizer), [batch], sharding=rules).state
    leaves = jax.tree.leaves_with_path(state)
    split = [slash_name(path) for path, leaf in leaves if not leaf.is_fully_replicated]
    assert split == ["params/w", "opt_state/0/trace/w"]
    assert_close(state.params, descend(params, loss_and_grads(params, batch)[1], 0.1))


def test_a_new_job_starts_from_the_parameters_of_an_old_one(tmp_path):
    params, batch = problem()
    step, state = jh.make_step(loss_fn, DECAYED), jh.make_state(params, DECAYED)
    trained = probe.train([batch], step_fn=step, state=state, workdir=tmp_path).state
    restored = jh.restore(tmp_path, like={"params": params})
    assert_close(state.replace(**restored).params, trained.params, 0)
