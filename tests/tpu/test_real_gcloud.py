"""The launcher with the real gcloud, against the mock API, where only loopback can be reached."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jaxhooks_tpu
import pytest
from jaxhooks_tpu.shell import Shell

from .. import probe
from .mock_cloud import MockCloud
from .workers import wait_for

pytestmark = pytest.mark.heavy

ISOLATED = "JAXHOOKS_TEST_HAS_ONLY_LOOPBACK"
UNSHARE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
T = "t --zone moon-1 --project lab"


def with_only_loopback(test):
    """Runs `test` in a pytest of its own, in a network namespace with no way out."""

    def outside(request):
        if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
            pytest.skip("needs Linux network namespaces, and the commands unshare and ip")
        assert shutil.which("gcloud"), "gcloud is not on PATH; `make test-all` installs it"
        pytest_ = [sys.executable, "-m", "pytest", "--tb=short", "-m", "heavy", request.node.nodeid]
        env = {**os.environ, ISOLATED: "1"}
        done = subprocess.run([*UNSHARE, *pytest_], cwd=request.config.rootpath, env=env)
        assert done.returncode == 0

    return test if ISOLATED in os.environ else outside


@pytest.fixture
def real_cloud(site, monkeypatch):
    """A mock cloud that the real gcloud talks to."""
    assert ISOLATED in os.environ, "gcloud may run only in tests marked @with_only_loopback"
    cloud = MockCloud(site)
    (site.root / "laptop home").mkdir()
    with cloud.serving() as url:
        settings = {
            "CONFIG": str(site.root / "gcloud"),
            "API_ENDPOINT_OVERRIDES_TPU": f"{url}/",
            "API_ENDPOINT_OVERRIDES_COMPUTE": f"{url}/compute/v1/",
            "AUTH_DISABLE_CREDENTIALS": "true",
            "CORE_CHECK_GCE_METADATA": "false",
            "CORE_DISABLE_USAGE_REPORTING": "true",
            "COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"CLOUDSDK_{name}", value)
        monkeypatch.setenv("HOME", str(site.root / "laptop home"))  # gcloud makes an ssh key there
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        site.gcloud = lambda argv: Shell().run(argv, timeout=300)
        yield cloud


@with_only_loopback
def test_create_run_stop_and_delete_on_a_slice_of_two_workers(site, real_cloud):
    real_cloud.workers_a_slice = 2
    site.launch(f"create {T} --type v6e-16 --gcloud-flag=--network=lab-net")
    node = real_cloud.resources["t"]["tpu"]["nodeSpec"][0]["node"]
    assert (node["acceleratorType"], node["runtimeVersion"]) == ("v6e-16", "v2-alpha-tpuv6e")
    assert node["networkConfig"]["network"] == "lab-net"

    output = site.launch(f"run {T} --no-setup -- bash job.sh")
    assert "Adding your ssh key" in output and "Started on 2 workers" in output
    for host in real_cloud.hosts("t"):
        host.ready()
    assert "t/0, t/1: was stopped, and exited with status 143" in site.launch(f"stop {T}")
    site.launch(f"delete {T}")
    assert real_cloud.changes == [("create", "t"), ("delete", "t")]


@with_only_loopback
def test_a_job_that_loses_one_of_two_slices_ends_as_an_uninterrupted_one(site, real_cloud):
    shutil.copy(Path(__file__).with_name("training_job.py"), site.project / "train.py")
    shutil.copy(probe.__file__, site.project)
    shared = site.root / "a $hared 'bucket'"
    shared.mkdir()
    # This stands for the set-up, and for the metadata that tells a TPU VM its place.
    (site.root / "setup.sh").write_text(f"""cat > ~/.jaxhooks/env.sh <<END
export PATH="{Path(sys.executable).parent}:$PATH" JAX_PLATFORMS=cpu
export JAX_NUM_PROCESSES=2 JAX_PROCESS_ID=$(cat ~/slice)
export JAX_COORDINATOR_ADDRESS=127.0.0.1:8476 JAX_COORDINATOR_BIND_ADDRESS=127.0.0.1:8476
END""")

    def preempt_at_step_10():
        (first,), (second,) = real_cloud.hosts("t-0"), real_cloud.hosts("t-1")
        wait_for(lambda: (shared / "holding").exists() or not second.live_groups(), "step 10")
        second.signal(signal.SIGTERM)
        (shared / "go").touch()
        first.ended(), second.ended()
        real_cloud.preempt("t-1")

    def finish():
        for host in real_cloud.all_hosts():
            host.ended()

    options = "--type v5e-4 --slices 2 --spot --delete-when-done --setup ../setup.sh"
    line = f"supervise {T} {options} -- python train.py"
    output = site.launch(line, str(shared), meanwhile=[preempt_at_step_10, finish])

    assert "gcloud gave no ssh command" not in output
    assert "The slice t-1 is PREEMPTED. Restart 1 of 10." in output
    assert real_cloud.changes == [("create", "t"), ("delete", "t")] * 2
    fresh, resumed = map(int, re.findall(r"\[t-0/0\] begins at step (\d+)", output))
    assert fresh == 0 and 10 <= resumed < 100
    whole = probe.train(steps=100).state
    expected = json.dumps([int(whole["hash"]), whole["w"].tolist()])
    assert re.findall(r"\] result (.*)", output) == [expected] * 2


def test_the_set_up_script_passes_shellcheck():
    subprocess.run(["shellcheck", Path(jaxhooks_tpu.__file__).with_name("setup.sh")], check=True)
