import atexit
import gc
import os
import shutil
import signal
import tempfile

# Set before JAX starts, and inherited by the processes that tests start. They keep libtpu and
# Google's and Amazon's clients from asking a cloud metadata address, and trackers from reporting.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    CLOUDSDK_CORE_CHECK_GCE_METADATA="false",
    GCSFS_NO_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="true",
    MPLBACKEND="agg",
)
# A number of CPU devices, or "accelerator" for those that JAX finds.
DEVICES = os.environ.get("JAXHOOKS_TEST_DEVICES", "8")
if DEVICES == "accelerator":
    # Workers and the processes that tests start share the card. Results are compared bit for bit,
    # and with NumPy's.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true"
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
else:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.pop("JAXHOOKS_WORKDIR", None)
# The workers, and the processes that tests start, share a compilation cache that begins empty.
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="jaxhooks-tests-")
    atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)

import jax
import numpy as np
import pytest
from hypothesis import settings

from jaxhooks import notices
from tests import skips

if DEVICES != "accelerator":
    jax.config.update("jax_num_cpu_devices", int(DEVICES))

# A shell starts background commands with Ctrl-C ignored, and the tests that send it would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.pluginmanager.register(skips)
    if DEVICES == "accelerator" and jax.default_backend() == "cpu":
        raise pytest.UsageError(
            f"JAX {jax.__version__} finds only a CPU. Use a Python that has jax[cuda13] or "
            "jax[cuda12], and unset JAX_PLATFORMS. `make rehearse-gpu` runs these tests on a CPU."
        )


def pytest_report_header():
    return f"JAX {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}"


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return 0 if jax.default_backend() == "tpu" else None  # which serves one process at a time


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all the libraries that tests import


def _require_devices(count):
    if jax.device_count() < count:
        skips.skip_as_not_applying(f"needs {count} devices")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("devices"):
        _require_devices(*mark.args)


@pytest.fixture(autouse=True)
def _notices_of_this_test():
    """Outside a job, a notice that is given once would otherwise go to the first test alone."""
    with notices.of_job():
        yield


def _mesh_of(count):
    _require_devices(count)
    return jax.sharding.Mesh(np.array(jax.devices()[:count]), ("data",))


@pytest.fixture(scope="session")
def mesh_of():
    """Makes a one-axis mesh over the first devices."""
    return _mesh_of


@pytest.fixture(params=[1, 8], ids=["1 device", "8 devices"])
def mesh(request):
    return _mesh_of(request.param)


@pytest.fixture
def impatient(monkeypatch):
    """Has a job give up on failing storage at its second try."""
    monkeypatch.setattr("jaxhooks.checkpointing.outage.MOST_PATIENCE_SECS", 0)


@pytest.fixture
def compilations():
    """A list that grows by the name of each program that XLA compiles."""
    names = []

    def note(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name", ""))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)
