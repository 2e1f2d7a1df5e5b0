import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhooks as jh
from tests import probe
from tests.steps.linear import assert_close, descend, loss_and_grads, loss_fn, problem

SGD = optax.sgd(0.1)


class Recorder(jh.Writer):
    def __init__(self):
        self.written = {}

    def scalars(self, step, values):
        for name, value in values.items():
            self.written.setdefault(name, {})[step] = value

    histograms = scalars


def test_scheduled_steps_write_their_gradients_and_training_is_unchanged(mesh, tmp_path):
    params, _ = problem()
    batches = [problem(seed=seed)[1] for seed in range(7)]
    job = jh.make_step(loss_fn, SGD, micro_batches=2), jh.make_state(params, SGD), batches
    recorder = Recorder()
    watched = jh.train(
        *job,
        mesh=mesh,
        hooks=[jh.GradientHook(every_steps=3)],
        writers=[recorder],
        workdir=tmp_path,
        default_hooks=False,
    )
    jax.tree.map(np.testing.assert_array_equal, watched.state, jh.train(*job, mesh=mesh).state)

    norms, histograms = recorder.written["norm/grads/w"], recorder.written["histogram/grads/w"]
    assert list(norms) == list(histograms) == [3, 6]
    for step, batch in enumerate(batches, 1):
        _, grads = loss_and_grads(params, batch)
        params = descend(params, grads, 0.1)
        if step in norms:
            assert_close(norms[step], np.linalg.norm(grads["w"]))
            assert_close(recorder.written["norm/grads/b"][step], abs(grads["b"]))
            counts, edges = np.histogram(grads["w"], len(histograms[step].counts))
            assert_close((histograms[step].counts, histograms[step].edges), (counts, edges))


def test_a_parameter_with_no_gradient_is_noted_once_unless_frozen(tmp_path):
    params, batch = problem()
    state = jh.make_state(params | {"idle": jnp.ones(3), "fixed": 1.0}, SGD, frozen="fixed")
    hooks = [jh.GradientHook(every_steps=1)]
    with pytest.warns(UserWarning, match=r"all zeros at step 1: grads/idle\. ") as caught:
        probe.train(
            [batch] * 3,
            step_fn=jh.make_step(loss_fn, SGD),
            state=state,
            hooks=hooks,
            workdir=tmp_path,
            default_hooks=False,
        )
    assert len([warning for warning in caught if warning.category is UserWarning]) == 1


def test_a_step_of_your_own_taps_its_gradients(tmp_path):
    def step(z, batch):
        return -z, {"size": jnp.abs(jh.debug.tap("grads", z * batch["id"].max()))}

    recorder = Recorder()
    hooks = [jh.GradientHook(every_steps=2)]
    state = np.complex64(3 + 4j)
    probe.train(
        step_fn=step,
        state=state,
        steps=4,
        hooks=hooks,
        writers=[recorder],
        workdir=tmp_path,
        default_hooks=False,
    )
    assert recorder.written["norm/grads"] == pytest.approx({2: 10, 4: 20})


def test_mistakes_are_named_before_the_first_step(tmp_path):
    with pytest.raises(ValueError, match="finds no gradients in the step"):
        probe.train(steps=1, workdir=tmp_path, hooks=[jh.GradientHook(every_steps=1000)])
    with pytest.raises(ValueError, match="cannot take at_end=True"):
        jh.GradientHook(at_end=True)
