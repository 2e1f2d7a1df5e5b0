import re
import signal
import subprocess
import sys

import pytest

from jaxhooks.cluster.peers import Peers
from tests.cluster import peers as scripts
from tests.cluster.processes import ROOT, run_cluster


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    outcomes = run_cluster(scripts.talk, tmp_path_factory.mktemp("talk"), processes=3)
    assert [outcome.status for outcome in outcomes] == [0, 0, 0]
    return outcomes


def test_a_lone_process_hears_itself_and_prints_nothing(capsys):
    peers, message = Peers(), object()
    assert (peers.index, peers.count, peers.exchange(message)) == (0, 1, [message])
    peers.report_failure(ValueError("raised by the caller next"))
    peers.failure_agreed()
    peers.close()
    assert capsys.readouterr().err == ""


def test_every_process_gets_all_messages_in_process_order(talk):
    expected = [[{"from": i, "text": "é/,]" * n} for i in range(3)] for n in range(12)]
    for index, outcome in enumerate(talk):
        assert (outcome.notes["index"], outcome.notes["count"]) == (index, 3)
        assert outcome.notes["shard"] == [index, 3]
        assert outcome.notes["rounds"] == expected


def test_a_slow_process_is_waited_for_in_a_nested_job(talk):
    assert [outcome.notes["inner"] for outcome in talk] == [[0, 1, 2]] * 3


def test_the_store_does_not_grow_and_is_empty_afterwards(talk):
    for outcome in talk:
        assert (
            outcome.notes["keys"] <= 15
        )  # five a round, and a fast process may have begun another
        assert outcome.notes["left_over"] == {}


def test_a_workdir_that_one_process_cannot_see_is_refused_on_all(talk):
    for outcome in talk:
        assert "Process 2 does not see the files that process 0" in outcome.notes["unshared"]
        assert outcome.notes["markers"] == []


def test_a_settled_failure_is_printed_once_and_ends_nobody(talk):
    assert talk[2].stderr.count("Process 2 failed:\nValueError: agreed") == 1
    assert [outcome.notes["alarms"] for outcome in talk] == [[]] * 3


def test_waiting_for_a_process_that_left_raises_with_its_reason(talk):
    for outcome in (talk[0], talk[2]):
        assert "left the job while process" in outcome.notes["abandoned"]
        assert "failed with KeyError: 'gave up'" in outcome.notes["abandoned"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "text"),
    [
        (scripts.fail_while_the_other_is_stuck, "ValueError: a bad batch"),
        (scripts.fail_outside_a_job, "ValueError: between two jobs"),
    ],
)
def test_a_failure_ends_a_process_that_is_stuck_in_a_collective(script, text, tmp_path):
    stuck, failed = run_cluster(script, tmp_path)
    assert stuck.status != 0
    assert failed.status != 0
    assert text in failed.stderr
    assert "could not stop together" in stuck.stderr + failed.stderr
    assert "ends process 1" not in stuck.stderr and "ends process 0" not in failed.stderr


@pytest.mark.slow
def test_a_killed_process_ends_the_other_before_jax_would(tmp_path):
    chief, killed = run_cluster(scripts.kill_process_1, tmp_path)
    assert (chief.status, killed.status) == (1, -signal.SIGKILL)
    assert "Process 1 died or stopped answering" in chief.stderr


@pytest.mark.slow
def test_a_killed_chief_ends_the_other(tmp_path):
    killed, other = run_cluster(scripts.kill_process_0, tmp_path)
    assert killed.status == -signal.SIGKILL
    assert other.status != 0


def test_a_long_wait_leaves_one_call_with_the_store_which_the_answer_ends(talk):
    assert max(outcome.notes["held_calls"] for outcome in talk) == 1


@pytest.mark.heavy
def test_what_leaves_process_0_grows_linearly_and_stays_within_a_megabyte_a_run():
    options = ["--runs=5", "--wait-secs=1", "--no-polls"]
    command = [sys.executable, "-m", "benchmarks.agreement", *options]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    quarter, whole = map(int, re.findall(r"(\d+) kB a run", shown))
    assert whole <= min(1000, 4.5 * quarter)
