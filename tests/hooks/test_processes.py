import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from etils import epath

import jaxhooks as jh
from jaxhooks.cli import status
from jaxhooks.workdir import files
from jaxhooks.workdir.goodput import read_goodput
from tests import probe
from tests.cluster.processes import note, run_cluster
from tests.hooks.tracking import Curves, wait_until
from tests.storage.servers import run_with_bucket

pytestmark = pytest.mark.slow


def run(*arguments):
    command = [sys.executable, "-m", "tests.hooks.endings", *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)


def test_the_watchdog_can_end_a_process_that_hangs():
    ended = run("hang")
    assert ended.returncode == 124
    assert "WatchdogHook ends the process" in ended.stderr and "in batches" in ended.stderr


def test_a_native_crash_prints_python_stacks():
    ended = run("crash")
    assert ended.returncode == -signal.SIGSEGV
    assert "Segmentation fault" in ended.stderr and "in faulty_library" in ended.stderr


def test_status_shows_the_work_that_a_sigkill_lost(tmp_path):
    assert run("kill", tmp_path).returncode == -signal.SIGKILL
    clock = probe.Ticker(1)
    probe.train(steps=20, workdir=tmp_path, hooks=[clock], clock=clock)
    shown = json.loads(CliRunner().invoke(status.command, [str(tmp_path), "--json"]).output)
    seconds = shown["goodput"]["seconds"]
    assert (seconds["stepping"], seconds["lost"], sum(seconds.values())) == (20, 7, 27)


def train_while_the_chief_is_held_up(folder):
    """Until the other process's watchdog has said what that one is waiting for."""
    jh.initialize()

    def hold_up(ctx):
        if ctx.is_chief:
            wait_until(lambda: "at step 2 on process 1: serving" in (folder / "1.err").read_text())

    clock, curves = probe.Ticker(1), Curves()
    hooks = [
        clock,
        jh.CallbackHook(hold_up, first_step=2, every_steps=100),
        jh.StepCounterHook(at_end=True),
        jh.WatchdogHook(time_limit=0.2, pause_time_limit=0.2),
    ]
    settings = {"steps_per_run": 1, "workdir": folder / "job", "writers": [curves]}
    probe.train(steps=4, mesh=jh.make_mesh(), hooks=hooks, clock=clock, **settings)
    note(examples=curves["examples/sec"])


def test_each_process_watches_itself_and_the_chief_alone_keeps_records(tmp_path):
    outcomes = run_cluster(train_while_the_chief_is_held_up, tmp_path)
    assert [(outcome.status, outcome.notes["examples"]) for outcome in outcomes] == [
        (0, {"4": 2 * probe.ROWS}),
        (0, {}),
    ]
    (start,) = tmp_path.glob("job/provenance/start-*")
    assert json.loads(start.read_text())["devices"]["processes"] == 2
    assert read_goodput(epath.Path(tmp_path / "job")).seconds["stepping"] == 4


def start_twice_in_a_bucket():
    workdir = epath.Path("gs://bucket/job")
    for steps in (3, 5):
        clock = probe.Ticker(1)
        hooks = [clock, jh.GlobalStepWaiterHook(steps - 3, workdir)]
        probe.train(steps=steps, workdir=workdir, hooks=hooks, clock=clock)
    goodput = read_goodput(workdir)
    return goodput.starts, goodput.seconds["stepping"], sorted(files.sizes(workdir / "provenance"))


def test_goodput_and_provenance_are_kept_in_a_bucket(tmp_path):
    starts, stepping, names = run_with_bucket(start_twice_in_a_bucket, tmp_path)
    assert (starts, stepping) == (2, 5)
    assert names[:2] == ["start-0001.json", "start-0002.json"] and names[2].endswith(".mlir")
