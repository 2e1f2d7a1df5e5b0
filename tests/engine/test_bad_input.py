"""Mistakes are refused before step 1, by name and with the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxhooks as jh
from tests import probe

LOSS = {"loss": 0.0}


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda s, b: s, TypeError, r"must return \(state, metrics\), but returned dict"),
        (lambda s, b: None, TypeError, "but returned NoneType"),
        (lambda s, b: (s, LOSS, 1), TypeError, "but returned tuple of 3"),
        (lambda s, b: (s, s["w"][0]), TypeError, "metrics must be a dict, but are one array"),
        (lambda s, b: (s, {"loss": "low"}), TypeError, "The metric 'loss' is 'low'"),
        (lambda s, b: (s, {"a/b": 1, "a": {"b": 2}}), ValueError, "Two metrics are named 'a/b'"),
        (lambda s, b: (s | {"w": s["w"][:2]}, LOSS), TypeError, r"'w'\]: was float32\[4\], is .*2"),
        (lambda s, b: (s | {"hash": 0.5}, LOSS), TypeError, r"'hash'\]: was uint32\[\], is float"),
        (lambda s, b: (s | {"new": 1}, LOSS), TypeError, r"state\['new'\]: was added"),
        (lambda s, b: ({"w": s["w"]}, LOSS), TypeError, r"state\['hash'\]: was removed"),
        (lambda s, b: (s | {"w": [s["w"]]}, LOSS), TypeError, r"'w'\]: was .*, is a list"),
        (
            lambda s, b: (s | {"on": False}, LOSS),
            TypeError,
            "was the static value True, is .*False",
        ),
        (lambda s, b: (s | {"on": s["count"] > 0}, LOSS), TypeError, r"value True, is bool\[\]"),
        (lambda s, b: (jax.lax.pmean(s["w"], "i"), LOSS), ValueError, "pmap axis.*remove pmean"),
        (lambda s, b, key: (s, LOSS), TypeError, "gets key= if the job has a seed"),
    ],
)
def test_a_wrong_step_is_refused_and_leaves_no_checkpoint(step, error, message, tmp_path):
    with pytest.raises(error, match=message):
        probe.train(step_fn=step, state=probe.state() | {"on": True}, steps=3, workdir=tmp_path)
    assert jh.latest_checkpoint(tmp_path) is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"steps": 0}, ValueError, "steps must be a whole number of at least 1, but is 0"),
        ({"steps": -1}, ValueError, "but is -1"),
        ({"steps": 1e4}, ValueError, "but is 10000.0. Write 10000"),
        ({"steps_per_run": 2.5}, ValueError, "steps_per_run must be a whole number"),
        ({"steps_per_run": "fast"}, ValueError, "must be 'auto' or a whole number"),
        ({"seed": "1"}, TypeError, "seed must be a whole number"),
        ({"seed": 1}, TypeError, r"called with \(state, batch, key=\.\.\.\)"),
        ({"seed": 1, "constants": {"key": 1}}, ValueError, "would get key= twice"),
        ({"constants": [1]}, TypeError, "constants must be a dict"),
        ({"mesh": 4}, TypeError, "mesh must be a jax.sharding.Mesh"),
        ({"hooks": jh.Hook()}, TypeError, r"Write hooks=\[\.\.\.\]"),
        ({"hooks": [jh.NanTensorHook]}, TypeError, r"hooks\[0\].*Call the class"),
        ({"hooks": [print]}, TypeError, "Wrap a function in CallbackHook"),
        ({"hooks": [jh.Hook()] * 2}, ValueError, "List it once"),
        ({"data": lambda: [1]}, TypeError, r"takes \(\), but it is called with the number of"),
        ({"state": lambda key: 0}, TypeError, r"takes \(key\), but it is called with no arg"),
        ({"state": {"tokens": 2**40}}, ValueError, r"state\['tokens'\] holds .*use floats"),
        ({"data": {"id": np.ones(8)}}, TypeError, r"of type dict.*jh\.epochs"),
        ({"data": lambda done: probe.batch(1)}, TypeError, r"batches\(0\) returned .* dict"),
        ({"data": [{"id": ["a", "b"]}]}, TypeError, r"batch\['id'\]\[0\] is of type str"),
    ],
)
def test_a_wrong_argument_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        probe.train(**{"steps": 1} | arguments)


def test_a_deleted_array_in_the_state_is_named():
    state = probe.state() | {"w": jnp.zeros(4)}
    state["w"].delete()
    with pytest.raises(ValueError, match=r"state\['w'\] was deleted"):
        probe.train(state=state, steps=1)


@pytest.mark.parametrize(
    "make", [jh.Schedule, jh.LoggingTensorHook, jh.SummarySaverHook, jh.CheckpointSaverHook]
)
@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"every_steps": 1, "every_secs": 1}, "Both every_steps=1 and every_secs=1"),
        ({"every_steps": 0}, "every_steps must be a whole number of at least 1, but is 0"),
        ({"every_steps": -5}, "but is -5"),
        ({"every_steps": 1.5}, "but is 1.5"),
        ({"every_secs": 0}, "every_secs must be a positive number of seconds, but is 0"),
        ({"every_secs": float("nan")}, "but is nan"),
        ({"every_secs": 1, "first_step": 3}, "first_step=3 has no every_steps"),
    ],
)
def test_a_wrong_schedule_is_refused(make, schedule, message):
    with pytest.raises(ValueError, match=message):
        make(**schedule)


@pytest.mark.parametrize("make", [jh.Schedule, jh.LoggingTensorHook, jh.SummarySaverHook])
def test_an_empty_schedule_is_refused(make):
    with pytest.raises(ValueError, match="Neither every_steps nor every_secs"):
        make()


@pytest.mark.parametrize(
    "arguments", [{}, {"num_steps": 1, "last_step": 1}, {"num_steps": 0}, {"last_step": 2.5}]
)
def test_stop_at_step_needs_one_whole_number(arguments):
    with pytest.raises(ValueError, match=r"num_steps|last_step"):
        jh.StopAtStepHook(**arguments)


@pytest.mark.parametrize(
    "hook",
    [
        jh.LoggingTensorHook(["los"], every_steps=1000),
        jh.SummarySaverHook("los", every_steps=1000),
        jh.HistoryHook("los"),
        jh.NanTensorHook(["los"]),
    ],
)
def test_an_unknown_metric_is_refused_before_step_1_with_the_known_ones(hook, tmp_path):
    recorder = probe.Recorder()
    with pytest.raises(ValueError, match="asks for the metric 'los', but the metrics are: 'loss'"):
        probe.train(steps=5, workdir=tmp_path, hooks=[recorder, hook])
    assert recorder.steps == []


def test_hook_state_that_cannot_be_saved_is_refused():
    class Keeper(jh.Hook):
        def get_state(self):
            return {"file": object()}

    with pytest.raises(TypeError, match=r"Keeper\.get_state\(\)\['file'\]"):
        probe.train(steps=1, hooks=[Keeper()])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s, b: (s, LOSS), "returns its state unchanged"),
        (lambda s, b: (probe.step(s, b)[0], {}), "loss"),
    ],
)
def test_a_doubtful_step_warns_once_and_trains(step, message):
    with pytest.warns(UserWarning, match=message) as caught:
        result = probe.train([probe.batch(1), probe.batch(2, rows=4)], step_fn=step)
    assert (len(caught), result.step) == (1, 2)
