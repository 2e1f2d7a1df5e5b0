"""A workdir that the first release wrote. Never change the fixture to make these pass."""

import json
import shutil

import jax.numpy as jnp
import pytest
from click.testing import CliRunner

import jaxhooks as jh
from jaxhooks.cli import main
from jaxhooks.trees import Skeleton
from tests import probe
from tests.checkpointing import format_1
from tests.checkpointing.stored import bits
from tests.cluster.processes import ROOT


@pytest.fixture
def workdir(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/workdir-1", tmp_path / "workdir")


def status(workdir):
    return json.loads(
        CliRunner().invoke(main, ["status", str(workdir), "--verify", "--json"]).stdout
    )


def test_a_format_1_workdir_resumes(workdir):
    keeper = format_1.Keeper()
    result = format_1.train(workdir, 10, format_1.Loader(next_number=1000), keeper)
    assert int(result.state["probe"]["hash"]) == probe.hash_after(10)
    assert repr(keeper.kept) == repr(format_1.keepsakes())
    assert keeper.paused_at == [9]
    # The mean of steps 6 to 10, of which 6 and 7 were in the saved window.
    assert status(workdir)["metrics"]["train"]["loss"] == {"step": 10, "value": 8}


def test_a_format_1_workdir_is_read_without_its_program(workdir):
    skeleton, leaves = Skeleton.split(format_1.state()["odd"])
    assert bits(jh.restore(workdir)["odd"]) == bits(skeleton.fill(map(jnp.asarray, leaves)))
    report = status(workdir)
    assert [(row["step"], row["health"]) for row in report["checkpoints"]] == [(7, "verified")]
    assert (report["last_start"]["last_step"], report["last_start"]["reason"]) == (7, "steps")
