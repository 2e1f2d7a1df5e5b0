import numpy as np
import pytest

import jaxhooks as jh
from tests import probe
from tests.checkpointing import scripts
from tests.cluster.processes import run_cluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two processes")
    outcomes = run_cluster(scripts.two_processes, folder, devices=2)
    assert [outcome.status for outcome in outcomes] == [0, 0]
    return folder, [outcome.notes for outcome in outcomes]


def test_on_every_process_a_finished_save_is_committed(job):
    assert [notes["committed"] for notes in job[1]] == [1, 1]


@pytest.mark.parametrize(("fault", "culprit"), [("peer", 1), ("chief", 0), ("at once", 0)])
def test_a_write_that_fails_on_one_process_raises_on_both(job, fault, culprit):
    errors = [notes[fault] for notes in job[1]]
    assert all("Could not save the checkpoint of step 2" in error for error in errors)
    assert "File too large" in errors[culprit]
    assert "another process failed to write its part" in errors[1 - culprit]


def test_damage_to_one_processs_share_sends_both_to_the_same_older_step(job):
    chief, peer = job[1]
    assert chief["resumed"] == peer["resumed"] == 1
    assert chief["same"] == peer["same"] == [True, True]
    assert "step 3 is damaged: w fails its checksum" in chief["warnings"][0]
    assert chief["folders"] == ["1", "3.damaged"]


def test_one_process_reads_what_two_saved(job):
    np.testing.assert_array_equal(jh.restore(job[0])["w"], np.arange(2**20) + 1)


def test_four_processes_share_a_read_and_all_load_or_all_compile(tmp_path):
    outcomes = run_cluster(scripts.restarts_of_four, tmp_path, processes=4, devices=2)
    assert [outcome.status for outcome in outcomes] == [0] * 4
    expected = {"compiled_with_all": 0, "compiled_with_one_lost": 1, "hash": probe.hash_after(6)}
    for outcome, shared in zip(outcomes, [2, 1, 1, 1], strict=True):
        assert outcome.notes == expected | {"leaves_read": len(probe.state()) + shared}
