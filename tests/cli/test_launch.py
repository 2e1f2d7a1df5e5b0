import json
import re
import signal
import subprocess
import sys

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
