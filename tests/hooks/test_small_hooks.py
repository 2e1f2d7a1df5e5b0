"""FinalOpsHook, FeedFnHook, GlobalStepWaiterHook, the progress bar, and the calls around a save."""

import io
import itertools
import os
import re
import signal
import threading

import numpy as np
import pytest

import jaxhooks as jh
from tests import probe
from tests.hooks.tracking import wait_until


def test_final_ops_see_the_last_state_after_its_save_and_keep_their_value(tmp_path):
    hook = jh.FinalOpsHook(lambda ctx: (int(ctx.state["hash"]), jh.latest_checkpoint(ctx.workdir)))
    probe.train(steps=5, hooks=[hook], workdir=tmp_path)
    assert hook.value == (probe.hash_after(5), 5)

    with pytest.raises(ZeroDivisionError):
        probe.train(steps=5, hooks=[hook, jh.CallbackHook(lambda ctx: 1 / 0, every_steps=2)])
    assert hook.value is None


def scaled(total, batch, rate):
    return total + rate, {"loss": rate}


@pytest.mark.parametrize("steps_per_run", [1, 4])
def test_each_step_gets_what_is_fed_for_it_also_after_a_resume(steps_per_run, tmp_path):
    for first, last in ((1, 5), (6, 11)):
        history = jh.HistoryHook(every_steps=1)
        hooks = [jh.FeedFnHook(lambda step: {"rate": np.float32(step)}), history]
        settings = {"steps": last, "steps_per_run": steps_per_run, "workdir": tmp_path}
        result = probe.train(step_fn=scaled, state=np.float32(0), hooks=hooks, **settings)
        assert list(history.metrics["loss"])[first - last - 1 :] == list(range(first, last + 1))
    assert result.state == sum(range(12))


@pytest.mark.parametrize("fuse", [True, False])
def test_a_feed_may_reuse_its_buffer_and_is_checked_at_every_step(fuse):
    buffer, seen = np.zeros(2, np.float32), []

    def feed(step):
        buffer[:] = step
        return {"value": buffer if step < 6 else buffer[:1]}

    def step(count, batch, value):
        return count + 1, {"loss": value[1]}

    class Seen(jh.Hook):
        def after_run(self, ctx, run):
            seen.extend(run.metrics["loss"].tolist())

    hooks = [jh.FeedFnHook(feed), Seen()]
    with pytest.raises(TypeError, match=r"float32\[1\].* for step 6, but fed .*float32\[2\]"):
        probe.train(step_fn=step, state=0, hooks=hooks, steps_per_run=4, fuse=fuse)
    assert seen[:4] == [1, 2, 3, 4]


def test_a_feed_that_is_no_dict_is_refused():
    with pytest.raises(TypeError, match=r"FeedFnHook feeds 0\.1, but must feed a dict"):
        probe.train(steps=1, hooks=[jh.FeedFnHook(lambda step: 0.1)])


@pytest.mark.parametrize("hook", [jh.FinalOpsHook, jh.FeedFnHook])
def test_what_is_no_function_is_refused(hook):
    with pytest.raises(TypeError, match=r"fn must be a function, but is \{\}"):
        hook({})


class AroundSaves(jh.Hook):
    def __init__(self):
        self.calls, self.saves = [], 0

    def before_save(self, ctx):
        self.saves += 1
        self.calls.append(("before", ctx.step, jh.latest_checkpoint(ctx.workdir)))

    def after_save(self, ctx):
        assert ctx.state["hash"] == jh.restore(ctx.workdir)["hash"]
        self.calls.append(("after", ctx.step, jh.latest_checkpoint(ctx.workdir)))

    def get_state(self):
        return self.saves

    def set_state(self, saved):
        self.saves = saved


def test_before_save_is_in_the_checkpoint_and_after_save_finds_it_committed(tmp_path):
    first, second = AroundSaves(), AroundSaves()
    probe.train(steps=3, workdir=tmp_path, hooks=[first])
    assert first.calls == [("before", 0, None), ("after", 0, 0), ("before", 3, 0), ("after", 3, 3)]
    probe.train(steps=3, workdir=tmp_path, hooks=[second])
    assert (second.saves, second.calls) == (2, [])


def test_a_save_that_fails_has_no_after_save(tmp_path, impatient):
    hook = AroundSaves()
    block = jh.CallbackHook(lambda ctx: (tmp_path / "checkpoints").touch(), every_steps=2)
    save = jh.CallbackHook(lambda ctx: ctx.request_save(), every_steps=2)
    hook.before_save = lambda ctx: hook.calls.append("before")
    with pytest.raises(jh.CheckpointError, match="step 2"):
        probe.train(steps=3, workdir=tmp_path, hooks=[block, save, hook], default_hooks=False)
    assert hook.calls == ["before"]


def test_training_waits_until_the_other_job_has_saved_the_step(tmp_path, caplog):
    other, seen = tmp_path / "other", []
    note = jh.CallbackHook(lambda ctx: seen.append(jh.latest_checkpoint(other)), every_steps=1)
    hooks = [jh.GlobalStepWaiterHook(4, other, time_limit=None), note]
    waiter = threading.Thread(target=lambda: probe.train(steps=1, hooks=hooks), daemon=True)
    waiter.start()
    wait_until(lambda: f"Waiting for step 4 in {other}." in caplog.messages)
    probe.train(steps=3, workdir=other)
    assert not seen
    probe.train(steps=5, workdir=other)
    waiter.join(120)
    assert seen == [5]

    hooks = [jh.GlobalStepWaiterHook(6, other, time_limit=60)]
    with pytest.raises(TimeoutError, match=r"waited 60 s for step 6 in .* only reached step 5"):
        probe.train(steps=1, hooks=hooks, clock=itertools.count(step=30).__next__)


def test_the_wait_for_a_job_that_never_starts_ends_at_the_time_limit(tmp_path):
    hooks = [jh.GlobalStepWaiterHook(1, tmp_path / "typo")]
    with pytest.raises(TimeoutError, match=r"3600 s for step 1 in .*typo, which has no checkpoint"):
        probe.train(steps=1, hooks=hooks, clock=itertools.count(step=3600).__next__)
    assert not (tmp_path / "typo").exists()


def test_ctrl_c_ends_the_wait(tmp_path, caplog):
    def interrupt():
        wait_until(lambda: "Waiting for step" in caplog.text)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt, match="Stopped at step 0"):
        probe.train(steps=1, hooks=[jh.GlobalStepWaiterHook(1, tmp_path)])


def test_step_0_needs_no_wait_and_a_job_cannot_wait_for_itself(tmp_path):
    assert probe.train(steps=1, hooks=[jh.GlobalStepWaiterHook(0, tmp_path)]).step == 1
    with pytest.raises(ValueError, match="this job's own workdir"):
        probe.train(steps=1, workdir=tmp_path, hooks=[jh.GlobalStepWaiterHook(1, tmp_path)])
    with pytest.raises(
        ValueError, match="time_limit must be a positive number of seconds, but is 0"
    ):
        jh.GlobalStepWaiterHook(1, tmp_path, time_limit=0)


def test_the_progress_bar_shows_where_it_ends_and_no_stray_comma(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    probe.train(steps=5, hooks=[jh.ProgressBarHook()])
    assert re.search(r"\rstep 5/5 \|[#█]+\| \w[^\r]*\n$", terminal.getvalue())
