"""Saves that the system really refuses, in a process of their own."""

import pytest

from tests import probe
from tests.checkpointing import scripts
from tests.cluster.processes import run_cluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    (outcome,) = run_cluster(scripts.full_disk, tmp_path_factory.mktemp("full"), processes=1)
    assert outcome.status == 0
    return outcome.notes


@pytest.mark.parametrize(
    ("case", "failed", "left"),
    [("second", 4, [0]), ("last", 10, [0, 4, 8]), ("keep one", 8, [4])],
)
def test_a_failed_save_raises_names_its_step_and_spares_the_older_ones(notes, case, failed, left):
    assert f"Could not save the checkpoint of step {failed} " in notes[case]["error"]
    assert "File too large" in notes[case]["error"]
    assert notes[case]["steps"] == left
    assert notes[case]["is discarded"]
    assert notes[case]["hash once there is room"] == probe.hash_after(12)


def test_a_failed_save_ends_a_job_that_would_never_save_again(notes):
    assert "Could not save the checkpoint of step 4 " in notes["endless"]["error"]
