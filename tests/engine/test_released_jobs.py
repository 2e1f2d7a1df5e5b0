"""Workdirs that a released version wrote. Never change the fixtures to make these pass."""

import shutil

import pytest

import jaxhooks as jh
from tests import probe
from tests.cluster.processes import ROOT
from tests.debug.past.jobs import one_device
from tests.engine import released_jobs


@pytest.mark.parametrize(
    ("job", "step", "reason", "released_hash"),
    [
        (released_jobs.epochs_with_early_stopping, 20, "early_stopping", 16552718),
        (released_jobs.grain_with_rollbacks, 30, "steps", 3115009167),
    ],
)
def test_a_released_job_resumes_to_the_bits_of_an_uninterrupted_one(
    job, step, reason, released_hash, tmp_path, caplog
):
    workdir = shutil.copytree(ROOT / "tests/fixtures/jobs-1" / job.__name__, tmp_path / "resumed")
    resumed, whole = job(workdir, 30), job(tmp_path / "whole", 30)
    assert "Resuming from step 12" in caplog.text
    assert (resumed.step, resumed.stop_reason) == (step, reason)
    assert int(resumed.state["hash"]) == released_hash
    probe.assert_same_bits(resumed.state, whole.state)


def copy_of(job, tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/jobs-2" / job.__name__, tmp_path / "resumed")


def curve(workdir, **which):
    losses = jh.history(workdir, **which)["loss"]
    return dict(zip(losses.steps.tolist(), losses.values.tolist(), strict=True))


@pytest.mark.parametrize(
    ("job", "seed", "bad", "batch_of_step", "released_hash"),
    [
        (
            released_jobs.rolled_back,
            1,
            [7, 14],
            [1, 2, 3, 4, 8, 9, 10, 11, 15, 16, 17, 18],
            3843594375,
        ),
        (released_jobs.forked, 2, [], range(1, 13), 3298472318),
    ],
    ids=["rollback", "fork"],
)
def test_a_released_job_that_changed_course_replays_and_resumes(
    job, seed, bad, batch_of_step, released_hash, tmp_path, caplog
):
    workdir = copy_of(job, tmp_path)
    batch_of_step = dict(enumerate(batch_of_step, start=1))

    def assert_replays(step):
        given = {"workdir": workdir, "seed": seed, "mesh": one_device(), "at": step}
        batches = released_jobs.marked_batches(bad)
        past = jh.debug.replay(released_jobs.noisy_step, probe.state(), batches, **given)
        assert past.verified
        assert int(past.state["count"]) == step - 1
        assert int(past.batch["id"][0]) == batch_of_step[step]

    assert_replays(4)
    assert_replays(6)

    resumed = job(workdir, 12)
    assert "Resuming from step 8" in caplog.text
    assert int(resumed.state["hash"]) == released_hash
    logged = curve(workdir)
    assert all(logged[step] == batch_of_step[step] for step in range(4, 13))

    shutil.rmtree(workdir / "checkpoints/8")  # so that this replay crosses the resume
    assert_replays(10)


def test_a_released_population_resumes_with_its_failed_member(tmp_path, caplog):
    workdir = copy_of(released_jobs.population, tmp_path)
    resumed = released_jobs.population(workdir, 12)
    assert "Resuming from step 5" in caplog.text
    assert [member.failed_at for member in resumed.members] == [None, 3, 7]
    assert resumed.members[1].origin.operation == "select_n"
    assert resumed.state["hash"][0] == probe.hash_after(12)
    assert curve(workdir, member=0) == {step: step - 0.5 for step in range(2, 13, 2)}


def test_a_copy_of_a_released_bucket_resumes_from_the_second_save_of_a_step(tmp_path):
    workdir = copy_of(released_jobs.saved_twice_in_a_bucket, tmp_path)
    assert (workdir / "checkpoints/5/state.2").exists()
    resumed = released_jobs.saved_twice_in_a_bucket(workdir, 12)
    assert resumed.state["count"] == 98 + 7
    assert resumed.state["hash"] == probe.hash_after(12)
    assert probe.saved_steps(workdir) == [12]


def test_a_steered_population_keeps_its_lineages_and_its_planned_change(tmp_path):
    workdir = shutil.copytree(ROOT / "tests/fixtures/steered-1", tmp_path / "resumed")
    result = released_jobs.steered_members(workdir, 1002)
    gains = [[2] * 4 + [5] * 998, [2] * 1002, [3] * 1000 + [7] * 2]
    assert result.state.tolist() == list(map(probe.hash_of, gains))
    assert result.members[0].lineage == (jh.Change(4, 0, 1, {"gain": 5}),)
