import json
import signal
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from jaxhooks.cli import status
from tests import probe


def run(*arguments):
    command = [sys.executable, "-m", "tests.monitor.endings", *map(str, arguments)]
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
