"""Starts Python with the real compiler for a TPU or a GPU. libtpu gets no network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.processes import ROOT

# Apart from the other packages, or every test's JAX would load them.
FOLDERS = {
    "tpu": Path(os.environ.get("JAXHOOKS_TEST_LIBTPU") or Path(sys.prefix, "libtpu")),
    "gpu": Path(sys.prefix, "cuda"),
}
UNSHARE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def python(platform, *arguments):
    folder, isolation = FOLDERS[platform], UNSHARE if platform == "tpu" else []
    if platform == "tpu" and not folder.is_dir():
        pytest.skip(f"libtpu is not in {folder}; `make test-all` installs it where it can")
    assert folder.is_dir(), f"the GPU compiler is not in {folder}; `make test-all` installs it"
    if isolation and (not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode):
        pytest.skip("needs Linux network namespaces, and the commands unshare and ip")
    return subprocess.run(
        [*isolation, sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(folder), "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
