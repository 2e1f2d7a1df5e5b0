"""One suite for every kind of bucket."""

import shutil

import pytest

from tests import probe
from tests.cluster import jobs
from tests.storage import cases
from tests.storage.servers import run_with_bucket

FLAT = pytest.param("flat", marks=pytest.mark.slow)


def slowly(*kinds):
    """The tests of one kind go to one worker, which starts its server once."""
    return [pytest.param(k, marks=[pytest.mark.heavy, pytest.mark.xdist_group(k)]) for k in kinds]


def run(function, kind, tmp_path_factory):
    if kind == "s3" and not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    return run_with_bucket(function, tmp_path_factory.mktemp("home"), kind)


@pytest.fixture(scope="module", params=[FLAT, *slowly("hierarchical", "zonal", "s3")])
def notes(request, tmp_path_factory):
    return run(cases.basic_cases, request.param, tmp_path_factory)


# A zonal bucket is a hierarchical one that cannot copy, so here it stands for both.
@pytest.fixture(scope="module", params=slowly("flat", "zonal", "s3"))
def slow(request, tmp_path_factory):
    return run(cases.slow_cases, request.param, tmp_path_factory)


def test_a_job_saves_prunes_and_resumes_and_copies_nothing(notes):
    assert notes["resumed"] == {"hash": probe.hash_after(12), "folders": ["10", "12"], "copies": []}


def test_a_step_is_saved_again_beside_its_first_copy_which_then_goes(notes):
    second, first = (
        ["manifest.json", "record.2.json", "state.2"],
        ["manifest.json", "record.json", "state"],
    )
    found = [[98, second], [99, first]]
    assert notes["replaced"] == {"found": found, "folders": ["10", "12"], "copies": []}


def test_a_released_job_resumes_from_the_second_save_of_a_step(notes):
    assert notes["released"] == {"hash": probe.hash_after(8), "folders": ["8"], "count": 98 + 3}


def test_a_save_cut_short_is_not_listed_and_is_set_aside_without_a_copy(notes):
    assert notes["torn"]["latest"] == 12
    assert "The save of step 14 was cut short" in notes["torn"]["warning"]
    assert (notes["torn"]["folders"], notes["torn"]["copies"]) == (["12", "14", "14.torn"], [])


def test_a_damaged_object_sends_the_job_to_the_checkpoint_before(notes):
    assert "step 14 is damaged" in notes["damaged"]["warning"]
    assert notes["damaged"]["hash"] == probe.hash_after(14)
    assert notes["damaged"]["folders"] == ["12", "14", "14.damaged", "14.torn"]


def test_a_failed_upload_raises_and_names_the_step(notes):
    assert "Could not save the checkpoint of step 16 " in notes["refused"]["error"]
    assert notes["refused"]["folders"] == notes["damaged"]["folders"]


def test_status_reads_a_bucket(notes):
    status = notes["status"]
    assert (status["running"], status["last_start"]["reason"]) == (False, "error")
    assert status["checkpoints"][0]["health"] == "verified"
    assert status["metrics"]["train"]["loss"] == {"step": 16, "value": 16}


def test_jobs_in_a_bucket_are_read_forked_and_compared(notes):
    assert notes["compared"] == {
        "losses": [[1, 2, 3, 4, 8, 9, 10, 11, 12, 13], [12, 13, 14, 15]],
        "checkpoints": [8, 12],
        "jobs": [[{"rate": 0.25}, -12], [{"rate": 0.5}, -8]],
    }


def test_an_export_is_written_to_a_bucket_and_never_replaced(notes):
    assert notes["exported"] == {"result": [2.0, 4.0], "asset": '"""Jobs i'}


def test_a_second_trainer_is_refused_and_the_first_goes_on(notes):
    (refusal, is_live), outcome = notes["second_trainer"].pop("said"), notes["second_trainer"]
    assert "Another trainer is running in the workdir" in refusal
    assert (is_live, outcome) == (True, {"hash": probe.hash_after(4), "then live": False})


def test_of_trainers_that_all_find_no_lease_one_gets_it(notes):
    assert notes["race"] == 1


def test_a_checkpoint_stays_whole_wherever_a_save_is_cut(slow):
    outcome = slow["cut_at_every_request"]
    assert outcome["cuts"] > 3
    assert outcome["hash"] == probe.hash_after(outcome["steps"])
    assert sum(name.endswith(".torn") for name in outcome["folders"]) <= 3


def test_throttling_and_lost_answers_fail_no_save(slow):
    assert slow["throttled"] == {"hash": probe.hash_after(8), "folders": ["6", "8"]}


def test_a_job_outlasts_an_outage(slow):
    assert slow["outage"] == probe.hash_after(8)


def test_a_restart_waits_out_the_lease_of_a_trainer_that_was_killed_in_a_save(slow):
    assert "The save of step 6 was cut short" in slow["killed"].pop("warning")
    folders = ["6", "6.torn", "8"]
    assert slow["killed"] == {"was live": True, "hash": probe.hash_after(8), "folders": folders}


def test_two_processes_save_their_shares_resume_and_roll_back(slow):
    outcomes, folders = slow["two_processes"]
    numbers = [*range(1, 9), *range(11, 15)]
    ending = {"reason": "steps", "step": 12, "hash": jobs.hash_of(numbers), "saved": 12}
    assert (outcomes, folders) == ([[0, ending]] * 2, ["12", "8"])


def test_checkpoints_of_other_programs_are_forked_from_a_bucket(slow):
    assert slow["adopted"] == [[5, 5]] * 3


def test_a_job_in_a_bucket_is_steered_and_stopped(slow):
    found, expected = slow["steered"]
    assert found == expected


def test_a_populations_best_checkpoints_are_thinned_in_a_bucket(slow):
    assert slow["thinned"] == {"whole": [13, 14, 16], "files": 2 * 12}
