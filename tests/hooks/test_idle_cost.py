import threading

import jax
import pytest

import jaxhooks as jh
from benchmarks.idle_hooks import idle_hooks
from jaxhooks.data import stream
from jaxhooks.engine.trainer import Trainer
from jaxhooks.programs.runner import Runner
from tests import probe


class Witness(jh.Hook):
    def on_compile(self, ctx, program):
        self.program = program


def work_of(hooks, steps_per_run, workdir):
    """The program, and each dispatch, wait and pause in order."""
    events, witness = [], Witness()

    def noted(name, function):
        def call(*arguments):
            events.append(name)
            return function(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.stages.Compiled, "__call__", noted("run", jax.stages.Compiled.__call__))
        patch.setattr(stream, "_FILL_SECS", 600)  # a busy machine must not split a block
        patch.setattr(Runner, "collect", noted("wait", Runner.collect))
        patch.setattr(Trainer, "_pause", noted("pause", Trainer._pause))
        probe.train(
            None,
            step_fn=lambda w, batch: (w + jh.debug.tap("grads", w + 1), {"loss": w}),
            state=jax.numpy.float32(0),
            steps=24,
            steps_per_run=steps_per_run,
            workdir=workdir,
            hooks=[witness, *hooks],
            clock=probe.Clock(),
        )
    return witness.program.lowered.as_text(), events


@pytest.mark.parametrize("steps_per_run", [1, 4])
def test_hooks_that_are_not_due_change_no_program_dispatch_or_wait(steps_per_run, tmp_path, caplog):
    before = set(threading.enumerate())
    program, events = work_of([], steps_per_run, tmp_path / "defaults")
    runs = 24 // steps_per_run
    assert events.count("run") >= runs == events.count("wait")
    assert events.count("pause") == 2  # the first save and the stop
    assert work_of(idle_hooks(tmp_path), steps_per_run, tmp_path / "all") == (program, events)
    assert [record for record in caplog.records if record.levelname != "INFO"] == []
    assert not [t for t in set(threading.enumerate()) - before if t.name.startswith("jaxhooks")]
