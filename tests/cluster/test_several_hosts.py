"""Whole jobs in two real processes. Only process 1 fails, asks or is signalled."""

import re
import shutil
import signal
import socket

import pytest

import jaxhooks as jh
from tests.cluster import jobs
from tests.cluster.processes import run_cluster
from tests.devices import model

pytestmark = pytest.mark.slow


def after(steps):
    return jobs.hash_of(range(1, steps + 1))


def finished(reason, step):
    return {"reason": reason, "step": step, "hash": after(step), "saved": step}


def saved_hash(workdir):
    return int(jh.restore(workdir)["hash"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hosts")


@pytest.fixture(scope="module")
def outcomes(folder, mesh_of):
    model.train(steps=3, workdir=folder / "begun_alone", mesh=mesh_of(1))
    outcomes = run_cluster(jobs.run_cases, folder, devices=2)
    assert [outcome.status for outcome in outcomes] == [0, 0]
    return outcomes


@pytest.fixture(scope="module")
def alike(outcomes):
    """The result of a case, which must be the same in both processes."""

    def result(name):
        first, second = (outcome.notes[name] for outcome in outcomes)
        assert first == second
        return first

    return result


@pytest.fixture(scope="module")
def losses(mesh_of):
    history = jh.HistoryHook(every_steps=1)
    model.train(steps=8, mesh=mesh_of(1), hooks=[history])
    return dict(zip(history.steps, history.metrics["loss"], strict=True))


def test_the_shortest_data_ends_the_job_for_all(alike, outcomes):
    assert alike("uneven_data") == finished("data", 10)
    assert "The batches of process 0 end at step 10" in outcomes[0].stderr


def test_batches_of_different_shapes_are_refused_after_saving(alike):
    assert "The processes have different batches for step 6" in alike("uneven_shapes")["error"]
    assert alike("uneven_shapes")["saved"] == 5


@pytest.mark.parametrize("setting", ["steps", "seed", "hooks", "workdir"])
def test_settings_that_differ_between_processes_are_refused(alike, setting):
    assert alike(f"unlike {setting}").startswith(f"ValueError: Process 0 has {setting}=")


def test_loaders_that_stall_at_different_times_stay_in_step(alike):
    assert alike("slow_data")["hash"] == after(30)


def test_the_chiefs_clock_decides_when_to_save(alike):
    assert alike("skewed_clock") == finished("steps", 24) | {"saves": [0, 8, 16, 24]}


def test_one_processs_requests_apply_to_all(alike):
    assert alike("requests") == finished("bored", 9) | {"saves": [0, 6, 9]}


@pytest.mark.parametrize("where", ["data", "begin", "feed", "after_run", "before_save", "end"])
def test_a_failure_on_one_process_raises_on_both_after_a_save(outcomes, folder, where):
    chief, failed = (outcome.notes[f"failure {where}"] for outcome in outcomes)
    assert failed["error"] == "OSError: only here"
    assert chief["error"] == "PeerError: Process 1 failed with OSError: only here"
    if where == "begin":
        assert chief["saved"] is None
    else:
        assert chief["saved"] >= 4
        assert saved_hash(folder / f"failure {where}") == after(chief["saved"])


@pytest.mark.parametrize("where", ["data", "after_run", "after_save"])
def test_sigterm_to_one_process_saves_on_both_and_the_resumed_job_is_equal(alike, where):
    stopped, resumed = alike(f"sigterm {where}")
    assert stopped["error"] == "SystemExit: 143"
    assert resumed == finished("steps", stopped["saved"] + 5)


def test_ctrl_c_on_one_process_saves_and_interrupts_both(alike):
    assert alike("ctrl_c") == {"error": "KeyboardInterrupt: Stopped at step 6.", "saved": 6}


def test_each_process_resumes_its_own_iterator(alike):
    assert alike("iterators") == [finished("steps", 70), finished("steps", 75)]


def test_iterator_states_are_not_handed_to_another_number_of_processes(outcomes, folder):
    with pytest.raises(ValueError, match="iterator states of 2 processes"):
        jh.train(jobs.step, jobs.start(), jobs.Counter(), workdir=folder / "iterators", steps=80)


def test_a_nan_in_one_processs_rows_is_traced_on_both(alike):
    assert "At step 7 the metric 'loss' is nan" in alike("nan raise")["error"]
    assert "log(-1) gave NaN at [2]" in alike("nan raise")["error"]


def test_both_processes_recover_alike_from_a_nan(alike):
    assert alike("nan stop") == finished("nan", 6)
    assert alike("nan skip")["hash"] == jobs.hash_of([1, 2, 3, 4, 5, 6, 8, 9, 10])
    assert alike("nan rollback")["hash"] == jobs.hash_of([1, 2, 3, 4, *range(8, 14)])


def test_a_loop_of_ones_own_takes_each_processs_share(alike):
    assert alike("own_loop") == after(5)


def test_evaluation_averages_over_both_processes(alike):
    assert alike("evaluation") == pytest.approx(6.0)


@pytest.mark.parametrize(
    ("rows", "shards"),
    [("split", [[0, 2], [1, 2]]), ("shared", [[0, 1], [0, 1]]), ("scattered", [[0, 2], [1, 2]])],
)
def test_two_processes_train_as_one_device_does(outcomes, losses, rows, shards):
    for outcome, shard in zip(outcomes, shards, strict=True):
        assert outcome.notes[f"rows {rows}"] == {"shard": shard, "loss": pytest.approx(losses[6])}


def test_a_job_resumes_on_more_and_on_fewer_processes(alike, folder, losses, mesh_of, tmp_path):
    assert alike("begun_alone") == pytest.approx(losses[6])
    shutil.copytree(folder / "rows split", tmp_path / "run")
    result = model.train(steps=8, workdir=tmp_path / "run", mesh=mesh_of(1))
    assert result.metrics["loss"] == pytest.approx(losses[8])


def test_a_mesh_with_unequal_shares_is_refused(alike):
    assert "cannot take equal, separate shares" in alike("uneven_mesh")


def test_an_uncaught_failure_exits_non_zero_on_both(tmp_path):
    chief, failed = run_cluster(jobs.raise_on_process_1, tmp_path)
    assert (chief.status, failed.status) == (1, 1)
    assert 'raise OSError("only here")' in failed.stderr
    assert "Process 1 failed with OSError: only here" in chief.stderr
    assert "could not stop together" not in chief.stderr + failed.stderr
    assert saved_hash(tmp_path / "run") == after(6)


def test_sigterm_at_any_moment_exits_with_143_on_both(tmp_path):
    outcomes = run_cluster(jobs.terminate_process_1, tmp_path)
    assert [outcome.status for outcome in outcomes] == [143, 143]
    step = jh.latest_checkpoint(tmp_path / "run")
    assert step >= 6
    assert saved_hash(tmp_path / "run") == after(step)


def test_a_second_ctrl_c_on_one_process_ends_both_with_checkpoints_valid(tmp_path):
    outcomes = run_cluster(jobs.interrupt_process_1_twice, tmp_path)
    assert all(outcome.status != 0 for outcome in outcomes)
    assert jh.latest_checkpoint(tmp_path / "run") == 8
    assert saved_hash(tmp_path / "run") == after(8)


def test_a_step_that_raises_on_one_process_takes_all_back_to_the_step_before(outcomes, folder):
    for outcome in outcomes:
        said, saved, failed = outcome.notes["raising"]
        assert "ZeroDivisionError" in said
        assert "Step 7 raised this. Training went back to step 6." in said
        assert (saved, failed) == (6, 7)
    assert saved_hash(folder / "raising") == after(6)


def test_no_process_gets_what_a_failed_callback_has_made_up(outcomes):
    for outcome in outcomes:
        *said, losses = outcome.notes["made_up"]
        assert [text.count("batch 7") for text in said] == [1, 1, 1]
        assert losses == 2


def test_a_value_past_32_bits_on_one_process_stops_all_before_its_step(outcomes):
    for outcome in outcomes:
        trained, evaluated, predicted, results = outcome.notes["too_wide"]
        for said in (trained["error"], evaluated, predicted):
            assert "batch['id'] holds the uint64 value" in said
        assert (trained["saved"], results) == (6, 12)


@pytest.mark.parametrize("process", "01")
def test_a_save_that_fails_once_on_one_process_changes_nothing(alike, process):
    assert alike(f"failed_save {process}") == alike("nan rollback")


def test_a_signal_on_one_process_ends_the_evaluation_of_all_and_saves(alike):
    assert alike("interrupted_evaluation") == {"error": "SystemExit: 143", "saved": 6}


def test_a_host_that_keeps_the_others_waiting_is_named(outcomes):
    assert outcomes[0].notes["straggler"][-1]["hosts/slowest"] == 1
    assert f"Process 1 on {socket.gethostname()} kept the others waiting" in outcomes[0].stderr


def test_a_device_whose_replica_differs_is_named_and_that_state_is_not_saved(alike):
    said, saved = alike("faulty_device")
    assert "checkpoint of step 8 " in said
    assert re.search(
        r"state\['w'\] is replicated, but has other values on device \d+ \(process 1 ", said
    )
    assert ") than on the rest" in said
    assert saved == 4


def test_slurms_warning_saves_and_then_the_chief_requeues(outcomes):
    ending = {"error": f"SystemExit: {128 + signal.SIGUSR1}", "saved": 6}
    chiefs, others = (outcome.notes["slurms_warning"] for outcome in outcomes)
    assert (chiefs, others) == (ending | {"said": ["requeue 77 0 6\n"]}, ending | {"said": []})
