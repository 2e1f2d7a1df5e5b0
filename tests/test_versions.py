"""A job does not depend on those parts of other libraries that break between their versions."""

import subprocess
import sys

import pytest
from etils import epath
from orbax.checkpoint._src.serialization import tensorstore_utils

import jaxhooks as jh
from jaxhooks.checkpointing import arrays
from tests.cluster.processes import ROOT

UNTOUCHED = """
import sys
import flax.linen
from orbax.checkpoint._src.serialization import tensorstore_utils
from tests import probe

original = tensorstore_utils.build_kvstore_tspec
for steps in (2, 4):
    probe.train(steps=steps, workdir=sys.argv[1])
assert tensorstore_utils.build_kvstore_tspec is original
assert "flax.nnx" not in sys.modules
"""


@pytest.mark.slow
def test_a_linen_job_on_a_disk_neither_imports_nnx_nor_patches_orbax(tmp_path):
    done = subprocess.run([sys.executable, "-c", UNTOUCHED, tmp_path], cwd=ROOT)
    assert done.returncode == 0


def test_an_orbax_that_cannot_be_taught_s3_is_named(monkeypatch):
    monkeypatch.delattr(tensorstore_utils, "build_kvstore_tspec")
    arrays._teach_orbax_s3.cache_clear()
    with pytest.raises(jh.CheckpointError, match=r"cannot reach S3 with Orbax .* pip install"):
        arrays.open_in_bucket(epath.Path("s3://bucket/run"))
