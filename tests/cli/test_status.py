import json
import re
import shutil

import jax.numpy as jnp
import pytest
from click.testing import CliRunner
from etils import epath

import jaxhooks as jh
from jaxhooks.cli import main
from jaxhooks.workdir.lock import WorkdirLock
from tests import probe
from tests.checkpointing.stored import flip, largest_file, save, truncate


def status(workdir, *options):
    return CliRunner().invoke(main, ["status", str(workdir), *options], catch_exceptions=False)


def report(workdir, *options):
    return json.loads(status(workdir, "--json", *options).stdout, parse_constant=pytest.fail)


def health(workdir, *options):
    return {row["folder"]: row["health"] for row in report(workdir, *options)["checkpoints"]}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A finished job's workdir, and the status that it had at step 6."""
    workdir, meanwhile = tmp_path_factory.mktemp("job"), []
    hooks = [
        jh.CallbackHook(lambda ctx: meanwhile.append(status(workdir, "--verify")), every_steps=6),
        jh.CheckpointSaverHook(every_steps=4, keep=2),
        jh.SummarySaverHook(every_steps=2),
        jh.GoodputHook(every_steps=5),
    ]
    probe.train(steps=10, workdir=workdir, hooks=hooks)
    return workdir, meanwhile[0]


def test_status_shows_the_stop_the_checkpoints_and_the_last_metrics(job):
    output = status(job[0]).output
    assert re.search(r"Stopped at step 10 at .*: it reached its last step\.", output)
    assert re.search(
        r"Checkpoints\n  8  +[\d.]+ ?kB  complete\n  10 +[\d.]+ ?kB  complete\n", output
    )
    assert re.search(r"loss +10  step 10", output)
    assert re.search(r"Goodput: \d+% over 1 start\n  stepping +[\d.]+ s  taking steps", output)
    assert "goodput/" not in output
    as_json = report(job[0])
    assert 0 < as_json["goodput"]["fraction"] < 1
    assert (as_json["running"], as_json["latest_checkpoint"]) == (False, 10)
    assert as_json["last_start"]["reason"] == "steps"
    assert as_json["metrics"]["train"]["loss"] == {"step": 10, "value": 10}


def test_status_works_beside_a_running_trainer(job):
    assert job[1].exit_code == 0
    assert "Running, from step 0 at " in job[1].output
    assert re.search(r"  0 +\S+ ?kB  verified", job[1].output)


def test_only_verify_finds_a_flipped_bit_in_bulk_data_and_nothing_is_moved(job, tmp_path):
    workdir = shutil.copytree(job[0], tmp_path / "copy")
    save(workdir, 12, {"w": jnp.ones(2**19)}, metrics={"loss": float("nan")})
    flip(largest_file(workdir, 12))
    truncate(largest_file(workdir, 8))
    (workdir / "checkpoints/14.saving").mkdir()
    (workdir / "checkpoints/4.torn").mkdir()
    rest = {"4.torn": "set aside", "8": "damaged", "14.saving": "unfinished"}
    assert health(workdir, "--verify") == rest | {"10": "verified", "12": "damaged"}
    assert health(workdir) == rest | {"10": "complete", "12": "complete"}
    verified = status(workdir, "--verify")
    assert verified.exit_code == 1
    assert "damaged: w fails its checksum" in verified.output


def test_status_tells_a_kill_from_an_error_and_prints_its_text_harmlessly(tmp_path):
    lock = WorkdirLock(epath.Path(tmp_path))
    assert "Starting." in status(tmp_path).output
    lock.record_start(3)
    lock.close()
    assert re.search("Started from step 3 at .*, and was killed", status(tmp_path).output)
    lock.record_stop(5, "error", "ValueError: \x1b]0;title\a")
    assert "it raised an error.\n  ValueError: \\x1b]0;title\\x07" in status(tmp_path).output


@pytest.mark.parametrize(("name", "message"), [("", "No job has run in"), ("a", "does not exist")])
def test_a_folder_that_is_no_workdir_gets_one_line(tmp_path, name, message):
    outcome = status(tmp_path / name)
    assert outcome.exit_code == 1
    assert message in outcome.output
    assert len(outcome.output.splitlines()) == 1
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["", "run/logs"])
def test_a_folder_next_to_a_workdir_points_to_it(tmp_path, name):
    probe.train(steps=1, workdir=tmp_path / "run")
    assert f"Give the workdir of a job, such as {tmp_path}/run." in status(tmp_path / name).output
