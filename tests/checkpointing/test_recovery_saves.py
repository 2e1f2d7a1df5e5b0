"""The saves that the default schedule makes between its checkpoints."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

import jaxhooks as jh
from jaxhooks.checkpointing import arrays
from jaxhooks.cli import main
from tests import probe
from tests.cluster.processes import ROOT


class Time(jh.Hook):
    """A clock on which a step takes `step_secs`, and a save keeps training waiting `save_secs`.

    Each save is committed before the next step counts, so that none is put off for the last.
    """

    def __init__(self, step_secs=1.0, save_secs=0.0):
        self.step_secs, self.save_secs = step_secs, save_secs
        self.now, self.saves, self.committed = 0.0, [], []

    def __call__(self):
        return self.now

    def after_run(self, ctx, run):
        self.now += len(run.steps) * self.step_secs
        save = ctx._job.checkpointer._store.in_flight
        assert save is None or save.done.wait(60)

    def before_save(self, ctx):
        self.saves.append(ctx.step)
        self.now += self.save_secs


class AfterSave(jh.Hook):
    def __init__(self):
        self.steps = []

    def after_save(self, ctx):
        self.steps.append(ctx.step)


class Kill(jh.Hook):
    """Copies the workdir as a kill at that step would leave it."""

    def __init__(self, step, copy):
        self.schedule, self.copy = jh.Schedule(every_steps=10**9, first_step=step), copy

    def at_pause(self, ctx):
        shutil.copytree(ctx.workdir, self.copy)


def train(workdir, steps, *hooks, time=None, **settings):
    time = time or Time()
    settings |= {"clock": time, "steps_per_run": 1, "hooks": [time, *hooks]}
    return probe.train(steps=steps, workdir=workdir, **settings), time


def test_a_kill_under_default_hooks_costs_seconds_and_changes_no_bit(tmp_path):
    _, time = train(tmp_path / "job", 50, Kill(45, tmp_path / "killed"))
    gaps = np.diff(time.saves[:-1])
    assert len(gaps) >= 3 and gaps.min() >= 10 and gaps.max() <= 15
    assert jh.checkpoints(tmp_path / "job") == [0, *time.saves[-3:]]

    assert jh.latest_checkpoint(tmp_path / "killed") >= 30
    recorder = probe.Recorder()
    result, _ = train(tmp_path / "killed", 50, recorder)
    assert recorder.steps[0] > 30
    assert result.state["hash"] == probe.hash_after(50)
    assert result.history["loss"].steps.tolist() == [50]


def test_training_waits_at_most_a_hundredth_of_the_time(tmp_path):
    _, time = train(tmp_path, 50, time=Time(step_secs=10, save_secs=1.5))
    assert len(time.saves) >= 4
    assert np.diff(time.saves[:-1]).min() * 10 >= 100 * 1.5
    _, time = train(tmp_path, 64, time=Time(step_secs=10, save_secs=1.5))
    assert time.saves == [64]


@pytest.mark.parametrize("schedule", [{"every_secs": 600}, {"every_steps": 100}, {"at_end": True}])
def test_a_saver_with_another_schedule_makes_none_and_keeps_none(schedule, tmp_path):
    train(tmp_path, 25)
    assert len(jh.checkpoints(tmp_path)) == 4
    _, time = train(tmp_path, 50, jh.CheckpointSaverHook(**schedule))
    assert time.saves == [50]
    assert jh.checkpoints(tmp_path) == [0, 25, 50]


def test_auto_does_not_mix_with_another_interval():
    assert jh.CheckpointSaverHook(keep=2).schedule == jh.Schedule(every_secs=600)
    with pytest.raises(ValueError, match="every_secs='auto' is a whole schedule"):
        jh.CheckpointSaverHook(every_secs="auto", every_steps=10)


def test_retention_after_save_the_best_and_an_evaluator_pass_over_them(tmp_path):
    seen, after = set(), AfterSave()

    class Rule(jh.Hook):
        def begin(self, ctx):
            ctx.keep_checkpoints(lambda saved: seen.update(each.step for each in saved) or ())

    saver = jh.CheckpointSaverHook(every_secs="auto", keep=3, keep_best="loss", best="min")
    _, time = train(tmp_path, 25, Rule(), after, saver, time=Time(step_secs=30))
    regular, recoveries = after.steps, sorted({*time.saves} - {*after.steps})
    assert len(regular) == 3 and len(recoveries) > 2
    assert seen == {*regular}
    assert jh.checkpoints(tmp_path) == sorted([*regular, *recoveries[-2:]])
    assert jh.best_checkpoint(tmp_path, "loss") == regular[1]

    def count(state, batch):
        return {"count": state["count"] + 0.0 * batch["id"].sum()}

    assert [*jh.evaluate_checkpoints(count, None, probe.batches(1), tmp_path)] == regular


def test_a_job_that_is_killed_every_few_minutes_still_makes_regular_saves(tmp_path):
    after = AfterSave()
    for start in range(3):
        kill = Kill(10 * start + 11, tmp_path / str(start + 1))
        train(tmp_path / str(start), 10 * start + 12, after, kill, time=Time(step_secs=30))
    assert {*after.steps} - {0, 12, 22, 32}


def test_a_job_that_ends_where_it_resumed_from_a_recovery_save_makes_that_regular(tmp_path):
    train(tmp_path / "job", 16, Kill(15, tmp_path / "killed"))
    step, after = jh.latest_checkpoint(tmp_path / "killed"), AfterSave()
    train(tmp_path / "killed", step, after)
    assert after.steps == [step] != [0]


def test_a_rollback_goes_to_a_regular_checkpoint_and_leaves_no_recovery_save_aside(tmp_path):
    def step(state, batch):
        state, metrics = probe.step(state, batch)
        return state, {"loss": jnp.where(metrics["loss"] == 30, jnp.nan, 1.0)}

    guard = jh.NanTensorHook(action="rollback")
    result, time = train(tmp_path, 33, guard, step_fn=step)
    assert time.saves[1] < 30
    assert result.state["hash"] == probe.hash_of(range(31, 64))
    assert not list(tmp_path.glob("checkpoints/*.abandoned"))


def test_a_nan_is_traced_from_a_recovery_save(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxhooks.engine.timeline.SMALL_STATE_BYTES", 0)

    def step(state, batch):
        state, metrics = probe.step(state, batch)
        return state, {"loss": jnp.log(jnp.abs(metrics["loss"] - 40))}

    with pytest.raises(jh.NanLossDuringTrainingError) as caught:
        train(tmp_path, 50, step_fn=step)
    assert (caught.value.origin.step, caught.value.origin.operation) == (40, "log")
    assert 25 < jh.latest_checkpoint(tmp_path) < 40


def test_recovery_saves_that_fail_do_not_end_the_job(tmp_path, monkeypatch, caplog):
    time, finish = Time(step_secs=10), arrays.ArrayWrite.finish

    def fail_between(write):
        finish(write)
        if 0 < time.saves[-1] < 20:
            raise OSError("no room")

    monkeypatch.setattr(arrays.ArrayWrite, "finish", fail_between)
    monkeypatch.setattr("jaxhooks.checkpointing.outage.MOST_PATIENCE_SECS", 30)
    result, _ = train(tmp_path, 20, time=time)
    assert len(time.saves) > 4 and result.state["hash"] == probe.hash_after(20)
    assert caplog.text.count("It was a recovery save, and the job goes on.") == 1
    assert jh.checkpoints(tmp_path) == [0, 20]


def test_the_recovery_save_at_which_the_program_changed_stays(tmp_path):
    train(tmp_path / "job", 16, Kill(15, tmp_path / "killed"))
    changed_at = jh.latest_checkpoint(tmp_path / "killed")

    def other(state, batch):
        return probe.step(state | {"w": state["w"] * 3}, batch)

    train(tmp_path / "killed", 60, step_fn=other)
    assert changed_at in jh.checkpoints(tmp_path / "killed")


def test_a_stored_recovery_save_resumes_and_is_known_as_one(tmp_path):
    workdir = shutil.copytree(ROOT / "tests/fixtures/recovery-1", tmp_path / "job")
    report = CliRunner().invoke(main, ["status", str(workdir), "--verify", "--json"]).stdout
    rows = [
        (row["step"], row["health"], row["detail"]) for row in json.loads(report)["checkpoints"]
    ]
    assert rows == [(0, "verified", ""), (12, "verified", "a recovery save")]
    result, _ = train(workdir, 20, jh.CheckpointSaverHook(at_end=True), default_hooks=False)
    assert result.state["hash"] == probe.hash_after(20)
    assert jh.checkpoints(workdir) == [0, 20]
