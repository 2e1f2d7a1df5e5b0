import json
import subprocess
import sys
from pathlib import Path

import pytest

import jaxhooks as jh
from tests import probe
from tests.debug.nan import jobs
from tests.debug.nan.jobs import hash_after

pytestmark = pytest.mark.slow


def test_two_processes_agree_on_every_action_and_on_the_origin(tmp_path):
    launch = [sys.executable, "-m", "jaxhooks", "launch", "-n", "2", "--devices", "2", "--"]
    script = [sys.executable, "-m", "tests.debug.nan.two_processes", tmp_path]
    subprocess.run([*launch, *script], cwd=Path(__file__).parents[3], check=True, timeout=500)
    first, second = (json.loads((tmp_path / f"{n}.json").read_text()) for n in (0, 1))
    assert first == second
    assert "ran out of time" in (tmp_path / "late" / "nan" / "report.txt").read_text()
    assert "could not be kept" in (tmp_path / "linked" / "nan" / "report.txt").read_text()
    assert first == {
        "has loaded the search": False,
        "late": [5, hash_after(5)],
        "stop": [5, hash_after(5)],
        "skip": [12, hash_after(12, but=[6])],
        "rollback": [10, hash_after(12, but=[5, 6])],
        "raise": [7, 6, jobs.STATE_LINE, []],
        "linked": [7, 6, jobs.STATE_LINE, []],
        "batch": [6, 6, None, [probe.ROWS + 2]],
    }
    assert jh.debug.load_failed_step(tmp_path / "raise").batch["gap"].tolist() == [1] * 8 + [0] * 8
