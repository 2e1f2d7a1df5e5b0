"""A gs:// workdir, against an emulator on loopback."""

import pytest

from tests import probe
from tests.bucket import run_with_bucket
from tests.checkpointing import bucket_job


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    return run_with_bucket(bucket_job.all_cases, tmp_path_factory.mktemp("home"))


def test_a_job_saves_prunes_and_resumes_in_a_bucket(notes):
    assert notes["resumed"] == {"hash": probe.hash_after(12), "folders": ["10", "12"]}


def test_a_step_is_saved_twice_without_leaving_the_first_copy(notes):
    assert notes["replaced"] == {"count": 99, "stray files": [], "folders": ["10", "12"]}


def test_a_damaged_object_sends_the_job_to_the_checkpoint_before(notes):
    assert "step 12 is damaged" in notes["damaged"]["warning"]
    assert notes["damaged"]["hash"] == probe.hash_after(12)
    assert notes["damaged"]["folders"] == ["10", "12", "12.damaged"]


def test_a_failed_upload_raises_and_names_the_step(notes):
    assert "Could not save the checkpoint of step 14 " in notes["refused"]["error"]
    assert notes["refused"]["folders"] == ["10", "12", "12.damaged"]


def test_a_save_cut_short_is_not_listed_and_is_set_aside(notes):
    assert notes["torn"]["latest"] == 12
    assert "The save of step 14 was cut short" in notes["torn"]["warning"]
    assert notes["torn"]["folders"] == ["12", "12.damaged", "14", "14.torn"]


def test_status_reads_a_bucket(notes):
    status = notes["status"]
    assert (status["running"], status["last_start"]["reason"]) == (None, "steps")
    assert status["checkpoints"][0]["health"] == "verified"
    assert status["metrics"]["train"]["loss"] == {"step": 14, "value": 14}


def test_an_export_is_written_to_a_bucket_and_never_replaced(notes):
    assert notes["exported"] == {"result": [2.0, 4.0], "asset": '"""Jobs i'}
