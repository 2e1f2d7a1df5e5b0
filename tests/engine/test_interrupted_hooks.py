"""A signal gets its save at once, whatever a hook is doing."""

import signal
import threading

import pytest

import jaxhooks as jh
from tests import probe
from tests.summaries import readers


def sigterm():
    signal.raise_signal(signal.SIGTERM)


def count(state, batch):
    return {"loss": -state["count"]}


@pytest.fixture
def never():
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize("how", ["long", "stalled"])
@pytest.mark.parametrize("step", [10, 20], ids=["on the way", "at the end"])
def test_an_evaluation_gives_way_and_runs_again_on_the_resume(tmp_path, never, how, step):
    def troubled(done):
        yield probe.batch(1)
        if stopper.best_step == (step - 10 or None):
            sigterm()
            while not never.wait(None if how == "stalled" else 0):
                yield probe.batch(1)

    def train(batches):
        hooks = [jh.EvalHook(count, batches, every_steps=10), stopper, later]
        return probe.train(steps=20, workdir=tmp_path, hooks=hooks)

    stopper, later = jh.EarlyStoppingHook(), probe.Pauser(every_steps=10)
    with pytest.raises(SystemExit):
        train(troubled)
    assert jh.latest_checkpoint(tmp_path) == step
    assert step not in later.steps

    assert train(probe.batches(1)).metrics["eval/loss"] == -20
    assert later.hashes[step] == probe.hash_after(step)
    assert readers.steps(tmp_path / "logs/eval") == [10, 20]
    assert jh.best_checkpoint(tmp_path) == 20


class Slow(jh.Hook):
    schedule = jh.Schedule(every_steps=10)

    def __init__(self, work):
        self.work, self.calls = work, []

    def at_pause(self, ctx):
        self.calls.append(ctx.step)
        self.work(ctx)

    def get_state(self):
        return self.calls

    def set_state(self, saved):
        self.calls = saved


def test_any_hook_that_outlasts_the_grace_is_called_again_as_it_was(tmp_path, never, monkeypatch):
    monkeypatch.setattr("jaxhooks.engine.signals.GRACE_SECS", 0.01)
    stalling = Slow(lambda ctx: ctx.step == 20 and (sigterm(), never.wait()))
    with pytest.raises(SystemExit):
        probe.train(workdir=tmp_path, hooks=[stalling])
    assert jh.latest_checkpoint(tmp_path) == 20
    assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL

    probe.train(steps=30, workdir=tmp_path, hooks=[hook := Slow(lambda ctx: None)])
    assert hook.calls == [10, 20, 30]


def test_a_hook_that_has_replaced_the_state_is_left_to_finish(tmp_path, never, monkeypatch):
    def work(ctx):
        ctx.replace_state(ctx.state | {"count": 1000})
        sigterm()
        never.wait(0.3)

    monkeypatch.setattr("jaxhooks.engine.signals.GRACE_SECS", 0.01)
    with pytest.raises(SystemExit):
        probe.train(workdir=tmp_path, hooks=[Slow(work)])
    probe.train(steps=10, workdir=tmp_path, hooks=[Slow(lambda ctx: pytest.fail("called again"))])
    assert jh.restore(tmp_path)["count"] == 1000


def test_under_slurm_a_programs_own_handler_of_sigusr1_is_left_to_it(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    seen, warn = [], jh.CallbackHook(lambda _: signal.raise_signal(signal.SIGUSR1), every_steps=2)
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(True))
    try:
        assert (probe.train(steps=4, hooks=[warn]).stop_reason, seen) == ("steps", [True, True])
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_in_a_job_that_saves_nothing_a_hook_is_left_to_finish(never, monkeypatch):
    monkeypatch.setattr("jaxhooks.engine.signals.GRACE_SECS", 0.01)
    done = []
    with pytest.raises(SystemExit):
        probe.train(hooks=[Slow(lambda ctx: (sigterm(), never.wait(0.3), done.append(ctx.step)))])
    assert done == [10]


@pytest.mark.parametrize("saves", [True, False])
def test_slurm_requeues_one_task_of_an_array_if_it_can_resume(tmp_path, monkeypatch, caplog, saves):
    (script := tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >"$0.said"')
    script.chmod(0o755)
    ids = {"SLURM_JOB_ID": "70", "SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "3"}
    for name, value in (ids | {"PATH": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    warn = jh.CallbackHook(lambda _: signal.raise_signal(signal.SIGUSR1), every_steps=2)
    with pytest.raises(SystemExit):
        probe.train(workdir=tmp_path / "job" if saves else None, hooks=[warn])
    assert [path.read_text() for path in tmp_path.glob("*.said")] == ["requeue 70_3\n"] * saves
    assert ("is not requeued" in caplog.text) != saves
