import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests import probe
from tests.cluster.processes import ROOT


def launch(code, *arguments, options=(), grace=60):
    main = f"from jaxhooks.cli import launch, main; launch.GRACE_SECS = {grace}; main()"
    command = ["launch", *options, "--", sys.executable, "-c", code, *arguments]
    return subprocess.Popen(
        [sys.executable, "-c", main, *command],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_the_processes_join_and_their_output_is_prefixed():
    code = (
        "import jax, jaxhooks as jh, json, sys; jh.initialize(); "
        "print('seen', json.dumps([jax.process_index(), jax.device_count(), sys.argv[1:]])); "
        "print('bar 1\\rbar 2', end='', file=sys.stderr)"
    )
    arguments = ["a b", "$HOME", "'", "-n"]
    launcher = launch(code, *arguments, options=["-n", "2", "--devices", "3"])
    out, err = launcher.communicate()
    assert launcher.returncode == 0, err
    for index in range(2):
        assert f"[{index}] seen {json.dumps([index, 6, arguments])}" in out.splitlines()
        assert f"[{index}] bar 2" in err.splitlines()


JOB_IN_A_FOLDER_OF_ITS_OWN = """
import hashlib, os, sys, jax, jaxhooks as jh
from tests import probe

class Hash(jh.Hook):
    def on_compile(self, ctx, program):
        self.program = program

index = int(os.environ["JAX_PROCESS_ID"])
jax.distributed.initialize(None, 2, index, cluster_detection_method="deactivate")
split = jax.NamedSharding(jh.make_mesh(), jax.P("data"))
job = (
    'jh.restore(sys.argv[1], like={"w": jax.ShapeDtypeStruct([4], "float32", sharding=split)}); '
    "result = probe.train(steps=3, mesh=None, workdir=sys.argv[2], hooks=[seen := Hash()])"
)
exec(compile("\\n" * index + job, f"home{index}/train.py", "exec"))
print("did", result.step, hashlib.sha1(seen.program.compiled.as_text().encode()).hexdigest())
"""


@pytest.mark.slow
def test_processes_with_the_code_in_different_places_run_one_program(tmp_path):
    probe.train(steps=1, workdir=tmp_path / "earlier")
    launcher = launch(JOB_IN_A_FOLDER_OF_ITS_OWN, tmp_path / "earlier", tmp_path / "new")
    try:
        out, err = launcher.communicate(timeout=200)
    finally:
        launcher.terminate()
    first, second = re.findall(r"did (\d+) (\w+)", out)
    assert first == second and first[0] == "3", err


def test_the_first_failure_is_the_status_and_ends_a_process_that_hangs():
    code = "import os, time; exit(7) if os.environ['JAX_PROCESS_ID'] == '1' else time.sleep(900)"
    launcher = launch(code, grace=0.2)
    _, err = launcher.communicate()
    assert launcher.returncode == 7
    assert "Process 1 exited with status 7." in err
    assert "Killing process 0" in err


def test_a_signal_reaches_every_process():
    launcher = launch("import time; print('ready'); time.sleep(900)")
    assert sorted(launcher.stdout.readline() for _ in range(2)) == ["[0] ready\n", "[1] ready\n"]
    launcher.send_signal(signal.SIGTERM)
    _, err = launcher.communicate()
    assert launcher.returncode == 128 + signal.SIGTERM
    assert err.count("was ended by signal 15") == 2


def test_a_hang_up_is_ignored_under_nohup():
    command = ["nohup", sys.executable, "-m", "jaxhooks", "launch", "-n", "1", "--"]
    command += ["sh", "-c", "kill -HUP $PPID; sleep 0.3"]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0


def test_a_command_that_does_not_exist_is_named():
    command = [sys.executable, "-m", "jaxhooks", "launch", "--", "train.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Cannot run 'train.py': No such file or directory" in done.stderr


@pytest.fixture
def launch_on_gpus(tmp_path):
    """Launches `env` beside a stand-in for nvidia-smi, and gives each process's variables."""

    def run(installed, *options, **variables):
        listing = "".join(f"GPU {n}: NVIDIA H100 (UUID: GPU-{n})\n" for n in range(installed))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'")
        (tmp_path / "nvidia-smi").chmod(0o700)
        main = (
            "import sys; sys.modules['jax'] = None; "  # which would take the GPUs' memory
            "from jaxhooks.cli import main; main()"
        )
        done = subprocess.run(
            [sys.executable, "-c", main, "launch", "--gpus", *options, "--", "env"],
            cwd=ROOT,
            env={"PATH": f"{tmp_path}{os.pathsep}{os.defpath}", **variables},
            capture_output=True,
            text=True,
        )
        given = {}
        for _, name, value in sorted(re.findall(r"\[(\d)\] (\w+)=(.*)", done.stdout)):
            given.setdefault(name, []).append(value)
        return done, given

    return run


def test_each_process_gets_its_own_gpus_from_those_that_are_visible(launch_on_gpus):
    _, given = launch_on_gpus(4, "-n", "2", JAX_PLATFORMS="cpu", JAX_LOCAL_DEVICE_IDS="3")
    assert given["CUDA_VISIBLE_DEVICES"] == ["0,1", "2,3"]
    assert given["JAX_LOCAL_DEVICE_IDS"] == ["0,1", "0,1"]
    assert given["JAX_PLATFORMS"] == ["cuda,cpu", "cuda,cpu"]
    assert not given.keys() & {"XLA_CLIENT_MEM_FRACTION", "NCCL_HOSTID"}
    _, given = launch_on_gpus(4, "-n", "2", CUDA_VISIBLE_DEVICES="3, GPU-1,-1,0")
    assert given["CUDA_VISIBLE_DEVICES"] == ["3", "GPU-1"]


@pytest.mark.parametrize(
    ("variables", "fraction"), [({}, 0.375), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, 0.25)]
)
def test_processes_that_share_a_gpu_divide_its_memory(
    launch_on_gpus, monkeypatch, variables, fraction
):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    _, given = launch_on_gpus(2, "-n", "4", **variables)
    assert given["CUDA_VISIBLE_DEVICES"] == ["0", "0", "1", "1"]
    assert len(set(given["NCCL_HOSTID"])) == 4
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.setenv(name, given[name][3])
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == fraction


@pytest.mark.parametrize(
    ("installed", "options", "variables", "message"),
    [
        (0, [], {"CUDA_VISIBLE_DEVICES": "0"}, "`nvidia-smi -L` lists none"),
        (2, [], {"CUDA_VISIBLE_DEVICES": "-1"}, "CUDA_VISIBLE_DEVICES='-1' hides them all"),
        (3, ["-n", "2"], {}, "2 processes cannot share 3 GPUs equally"),
        (2, ["-n", "3"], {}, "3 processes cannot share 2 GPUs equally"),
        (2, ["--devices", "1"], {}, "--devices counts CPU devices"),
        (1, [], {"XLA_CLIENT_MEM_FRACTION": "half"}, "must be a number such as 0.75"),
    ],
)
def test_gpus_that_cannot_be_shared_start_nothing(
    launch_on_gpus, installed, options, variables, message
):
    done, given = launch_on_gpus(installed, *options, **variables)
    assert done.returncode and not given
    assert message in done.stderr
