"""The actions "stop", "skip" and "rollback"."""

import statistics
import tempfile

import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxhooks as jh
from jaxhooks.hooks.spike_detector import SpikeDetector
from jaxhooks.summaries.json_lines import last_metrics
from jaxhooks.workdir.paths import resolve_path
from tests import probe
from tests.debug.nan import jobs
from tests.debug.nan.jobs import batches, hash_after

pytestmark = pytest.mark.gpu

WAYS = ["1 a run", "3 a run", "16 a run", "generator", "Loop"]


@pytest.fixture(params=WAYS)
def run(request, mesh_of):
    """Each way of running a job must give the same result."""

    def run(data, *hooks, **settings):
        if request.param == "Loop":
            return jobs.loop(data, *hooks, mesh=mesh_of(1), **settings)
        if request.param == "generator":
            return jobs.train(iter(data), *hooks, **settings)
        return jobs.train(data, *hooks, steps_per_run=int(request.param.split()[0]), **settings)

    return run


def count_in_the_log(workdir, name):
    return last_metrics(resolve_path(workdir))[f"nan/{name}"].value


def saver(keep=5):
    return jh.CheckpointSaverHook(every_steps=4, keep=keep)


@pytest.mark.parametrize("harm", ["loss", "state"])
def test_stop_gives_the_state_before_the_first_bad_step(run, harm, caplog):
    guard = jh.NanTensorHook(action="stop")
    result = run(batches(20, **{harm: [7]}), guard)
    assert (result.step, result.stop_reason, guard.stops) == (6, "nan", 1)
    assert result.state["hash"] == hash_after(6)
    assert np.isfinite(result.state["w"]).all()
    assert "began at step 7" in caplog.text
    assert "Stopping with the state of step 6." in caplog.text


def test_stop_saves_the_last_good_state_and_a_resume_stops_there_again(tmp_path):
    for stops in (1, 2):
        guard = jh.NanTensorHook(action="stop", time_limit=0)
        result = jobs.train(batches(20, state=[7]), guard, saver(), workdir=tmp_path)
        assert (result.step, jh.latest_checkpoint(tmp_path)) == (6, 6)
        assert result.metrics["loss"] == pytest.approx(np.log(2))
        assert guard.stops == count_in_the_log(tmp_path, "stops") == stops
    assert jobs.train(batches(9), saver(), workdir=tmp_path).state["hash"] == hash_after(9)


@pytest.mark.parametrize(("harm", "step"), [("loss", 1), ("state", 1), ("state", 9)])
def test_stop_at_the_first_and_the_last_step(harm, step):
    result = jobs.train(batches(9, **{harm: [step]}), jh.NanTensorHook(action="stop"), steps=9)
    assert (result.step, result.stop_reason) == (step - 1, "nan")
    assert result.state["hash"] == hash_after(step - 1)


def test_skip_drops_the_bad_updates_and_goes_on(run, caplog):
    guard = jh.NanTensorHook(action="skip", max_skips=2)
    result = run(batches(12, loss=[3, 4, 12], state=[6, 7]), guard)
    assert (result.step, guard.skips) == (12, 5)
    assert result.state["hash"] == hash_after(12, but=[3, 4, 6, 7, 12])
    assert "Skipped the update of step 6, which was not finite (3 so far)." in caplog.text


def test_too_many_skips_in_a_row_raise_with_the_origin(run):
    with pytest.raises(jh.NanLossDuringTrainingError, match="3 updates in a row") as caught:
        run(batches(20, loss=[2, 6, 7], state=[8, 9]), jh.NanTensorHook(action="skip", max_skips=2))
    error = caught.value
    assert (error.step, error.origin.step, error.origin.source) == (8, 8, jobs.STATE_LINE)


def test_skips_are_counted_across_a_resume(tmp_path):
    data, guard = batches(20, loss=[2, 7, 8, 9]), jh.NanTensorHook(action="skip", max_skips=2)
    jobs.train(data, guard, saver(), workdir=tmp_path, steps=8)
    assert count_in_the_log(tmp_path, "skips") == 3
    with pytest.raises(jh.NanLossDuringTrainingError, match="At step 9 3 updates in a row"):
        jobs.train(data, guard, saver(), workdir=tmp_path)
    jobs.train(batches(3), guard)
    assert guard.skips == 0


def test_rollback_returns_to_a_checkpoint_and_goes_on_past_the_bad_batches(run, tmp_path, caplog):
    guard = jh.NanTensorHook(action="rollback")
    data = batches(40, loss=[7], state=[13])
    result = run(data, guard, saver(keep=1), workdir=tmp_path, steps=12)
    # Batch 7 goes back to step 4, and batch 14 (after 13) to step 8. Step 12 is batch 18.
    assert result.state["hash"] == hash_after(18, but=[5, 6, 7, 12, 13, 14])
    assert guard.rollbacks == count_in_the_log(tmp_path, "rollbacks") == 2
    assert "At step 7 the metric 'loss' is nan. Rolled back to step 4" in caplog.text
    assert jh.restore(tmp_path)["hash"] == result.state["hash"]


def test_a_spike_rolls_back_even_if_a_nan_or_a_save_comes_next(run, tmp_path, caplog):
    guard = jh.NanTensorHook(action="rollback")
    spikes = jh.SpikeHook(action="rollback", time_limit=0)
    result = run(batches(18, spike=[7, 16], loss=[8]), guard, spikes, saver(), workdir=tmp_path)
    assert result.state["hash"] == hash_after(18, but=[5, 6, 7, 8, 13, 14, 15, 16])
    assert (result.step, guard.rollbacks) == (10, 1)
    assert "At step 7 the metric 'loss' spiked to 69.0776 from a median of 0.693147." in caplog.text


def test_rollbacks_are_bounded_across_a_resume(tmp_path):
    def train(**settings):
        guard = jh.NanTensorHook(action="rollback", max_rollbacks=2)
        data = batches(40, loss=[6, 13, 19])
        return jobs.train(data, guard, saver(), workdir=tmp_path, **settings)

    assert train(steps=9).state["hash"] == hash_after(11, but=[5, 6])
    with pytest.raises(jh.NanLossDuringTrainingError, match="max_rollbacks=2 is used") as caught:
        train()
    assert caught.value.origin.source == jobs.LOSS_LINE
    assert jh.debug.load_failed_step(tmp_path).state["hash"] == hash_after(18, but=[5, 6, 12, 13])


def test_a_job_that_dies_just_after_a_rollback_resumes_past_the_bad_batch(tmp_path):
    class Crash(jh.Hook):
        def after_save(self, ctx):
            if guard.rollbacks:
                raise OSError("crash")

    guard, data = jh.NanTensorHook(action="rollback"), batches(12, loss=[7])
    with pytest.raises(OSError, match="crash"):
        jobs.train(data, guard, Crash(), saver(keep=1), workdir=tmp_path)
    assert jh.latest_checkpoint(tmp_path) == 4
    result = jobs.train(data, jh.NanTensorHook(), saver(keep=1), workdir=tmp_path)
    assert result.state["hash"] == hash_after(12, but=[5, 6, 7])


def test_rollback_with_no_workdir_saves_to_a_temporary_one(tmp_path, monkeypatch):
    class TenMinutesPass(jh.Hook):
        schedule = jh.Schedule(every_steps=100, first_step=3)

        def at_pause(self, ctx):
            clock.time += 601

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    guard, clock = jh.NanTensorHook(action="rollback"), probe.Clock()
    with pytest.warns(UserWarning, match=f"NanTensorHook writes files.*{tmp_path}"):
        result = jobs.train(
            batches(12, loss=[2, 11]), guard, TenMinutesPass(), clock=clock, steps_per_run=1
        )
    # The first goes back to the start, and the second to the save that those minutes caused.
    assert guard.rollbacks == 2
    assert 4 <= result.step <= 7
    assert result.state["hash"] == hash_after(12, but=[1, 2, *range(result.step + 2, 12)])


def test_rollback_without_checkpoints_says_so(tmp_path):
    guard, data = jh.NanTensorHook(action="rollback"), batches(9, loss=[3])
    with pytest.raises(jh.NanLossDuringTrainingError, match="there is no checkpoint") as caught:
        jobs.train(data, guard, workdir=tmp_path)
    assert caught.value.origin.step == 3


@given(st.lists(st.integers(-20, 60), min_size=1, max_size=120), st.integers(0, 119))
def test_a_spike_is_judged_by_the_median_of_the_fifty_losses_before_it(losses, cut):
    def median_before(i):
        return statistics.median_high(losses[max(0, i - 50) : i]) if i >= 5 else 0

    cut %= len(losses)
    medians = {i: median_before(i) for i in range(cut, len(losses))}
    spikes = [(i - cut, m) for i, m in medians.items() if m and losses[i] > m + 2 * abs(m)]
    detector = SpikeDetector(3)
    detector.start_from(losses[:cut][-50:])
    steps = np.arange(len(losses) - cut)
    run = jh.Run(steps, {"loss": np.array(losses[cut:], float)}, steps, steps, 0, 0.0)
    assert [(rise.step, rise.median) for rise in detector.find(run, "loss")] == spikes
