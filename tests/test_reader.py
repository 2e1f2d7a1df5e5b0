"""A workdir can be read without JAX."""

import json
import subprocess
import sys

import pytest

import jaxhooks as jh

READ = """
import json, sys
from click.testing import CliRunner
import jaxhooks as jh
from jaxhooks.cli import main
from jaxhooks.reader import WorkdirReader

def command(*words):
    return json.loads(CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False).stdout)

workdir = sys.argv[1]
reader = WorkdirReader(workdir)
found = {
    "loss": jh.history(workdir, member=1)["loss"].values[-1],
    "status": command("status", workdir)["latest_checkpoint"],
    "groups": len(command("compare", workdir, "--over", "rate")["groups"]),
    "compare": [job["member"] for job in command("compare", workdir)["jobs"]],
    "record": reader.record == reader.record_at(3) != {},
    "loaded": [name for name in ("jax", "jaxlib", "tqdm") if name in sys.modules],
}
print(json.dumps(found))
"""


@pytest.mark.slow
def test_history_status_and_compare_load_no_jax(tmp_path):
    def step(x, batch, member):
        return member["rate"] * x, {"loss": x}

    members = jh.grid(rate=[0.5, 0.25])
    hooks = [jh.SummarySaverHook(every_steps=1)]
    jh.train(step, lambda: 1.0, None, steps=3, members=members, workdir=tmp_path, hooks=hooks)
    output = subprocess.check_output([sys.executable, "-c", READ, tmp_path], text=True)
    expected = {"loss": 0.25**2, "status": 3, "compare": [1, 0], "record": True, "loaded": []}
    assert json.loads(output) == expected | {"groups": 1}
