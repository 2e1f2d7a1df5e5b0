"""Workdirs that a released version wrote. Never change the fixtures to make these pass."""

import shutil

import pytest

from tests import probe
from tests.cluster.processes import ROOT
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
