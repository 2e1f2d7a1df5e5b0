"""What is sent to the workers, and what sets them up."""

import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import jaxhooks_tpu
import pytest
import yaml
from jaxhooks_tpu import bundle
from jaxhooks_tpu.shell import LaunchError

TPU = Path(jaxhooks_tpu.__file__).parent


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def sent(folder):
    names = zipfile.ZipFile(io.BytesIO(bundle.pack(folder, ["true"], {}, None).data)).namelist()
    return [name.removeprefix("code/") for name in names if name.startswith("code/")]


def test_in_a_repository_all_that_git_does_not_ignore_is_sent(tmp_path):
    write(tmp_path, "gone.py", "é b.py", "data/big", "lib/inner.py", ".config", "data/train.py")
    (tmp_path / ".gitignore").write_text("data/\n")
    for command in ("init", "add gone.py", "init lib"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "gone.py").unlink()
    assert sent(tmp_path) == [".config", ".gitignore", "lib/inner.py", "é b.py"]
    assert sent(tmp_path / "data") == ["big", "train.py"]


def test_elsewhere_hidden_files_venvs_and_a_rehearsals_output_stay_behind(tmp_path):
    write(tmp_path, "train.py", "checkpoints/load.py", ".env", "env/pyvenv.cfg", "env/bin/python")
    write(tmp_path, "a/__pycache__/b.pyc", "runs/a/checkpoints/8/state/d", "runs/a/trainer.lock")
    write(tmp_path, "runs/a/logs/train/metrics.jsonl", "runs/a/last_start.json", "runs/notes.txt")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert sent(tmp_path) == ["checkpoints/load.py", "runs/notes.txt", "train.py"]


def test_the_digest_follows_the_content_and_not_the_time(tmp_path):
    def digest(command=("a",), env=()):
        return bundle.pack(tmp_path, command, dict(env), None).digest

    write(tmp_path, "train.py")
    first = digest()
    os.utime(tmp_path / "train.py", (0, 0))
    assert digest() == first
    others = {digest(command=["b"]), digest(env={"A": "1"})}
    (tmp_path / "train.py").write_text("changed")
    assert len({first, digest(), *others}) == 4


def test_a_folder_full_of_data_is_refused_by_its_largest_files(tmp_path):
    write(tmp_path, "train.py", "images.npy")
    os.truncate(tmp_path / "images.npy", 300_000_000)
    with pytest.raises(LaunchError, match=r"holds 300 MB .* largest files are images\.npy"):
        sent(tmp_path)


def test_the_set_up_installs_this_jaxhooks_and_this_jax_in_one_resolution(site, a):
    # Stand-ins, since the real ones would fetch a gigabyte and change this machine.
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    uv = f"""echo "$*" >> ~/uv.log; cd ~/.jaxhooks; mkdir -p venv/bin
    echo 'echo Python {version}.0' > venv/bin/python; chmod +x venv/bin/python"""
    for name, script in {"uv": uv, "sudo": ""}.items():
        (site.root / "bin" / name).write_text(f"#!/bin/sh\n{script}")
        (site.root / "bin" / name).chmod(0o755)
    write(site.project, "requirements.txt")
    show = "command -v python; echo $JAX_COMPILATION_CACHE_DIR"
    root = a.home / ".jaxhooks"
    for option, cache in [("", ""), ("--compile-cache gs://b/c", "gs://b/c")]:
        site.launch(f"run ssh:a {option} -- sh -c", show)
        a.ended()
        assert site.launch("logs ssh:a") == f"[a] {root}/venv/bin/python\n[a] {cache}\n"

    venv, install, again = (a.home / "uv.log").read_text().splitlines()
    (wheel,) = (root / "kit").glob("*.whl")
    assert f"--python {version} " in venv and install == again
    assert all(part in install for part in (" jax[", f"{wheel}[gcs]", " requirements.txt"))
    assert f"jax=={jax.__version__}\n" in (root / "kit" / "constraints.txt").read_text()
    # The wheel has the packages and the commands, with nothing else of jaxhooks on the path.
    code = (
        "import importlib.metadata as m, jaxhooks_tpu as t; print(t.__file__, "
        "*sorted(e.name for e in m.distribution('jaxhooks').entry_points))"
    )
    env = {"PYTHONPATH": str(wheel)}
    done = subprocess.run([sys.executable, "-Sc", code], env=env, capture_output=True, text=True)
    assert done.stdout == f"{wheel}/jaxhooks_tpu/__init__.py jaxhooks jaxhooks-tpu\n"


def test_the_manifest_has_the_schema_of_a_jobset():
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

    manifest = yaml.safe_load((TPU / "jobset.yaml").read_text())
    pod = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    assert "hostNetwork" not in pod  # it would bypass Workload Identity
    # The models refuse a wrong type or a missing field, and drop a field that they do not know.
    assert JobsetV1alpha2JobSet.from_dict(manifest).to_dict() == manifest


def test_the_manifest_is_consistent():
    jobset = yaml.safe_load((TPU / "jobset.yaml").read_text())["spec"]
    job = jobset["replicatedJobs"][0]["template"]["spec"]
    pod = job["template"]["spec"]
    (container,) = pod["containers"]
    x, y = map(int, pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"].split("x"))
    hosts = x * y // container["resources"]["limits"]["google.com/tpu"]
    assert job["parallelism"] == job["completions"] == hosts
    assert (job["backoffLimit"], pod["restartPolicy"]) == (0, "Never")  # podFailurePolicy needs it
    codes = job["podFailurePolicy"]["rules"][1]["onExitCodes"]
    assert (codes["containerName"], codes["values"]) == (container["name"], [143])


@pytest.mark.parametrize(
    "program", ["my dir/run.sh", "test dir/run.sh", "made later/run.sh", "x.py"]
)
def test_a_path_with_a_space_and_a_script_on_the_set_ups_path_are_run(site, a, program):
    for name in ("my dir/run.sh", "test dir/run.sh", "x.py"):
        write(site.project, name)
        (site.project / name).write_text("#!/bin/sh\necho ran")
        (site.project / name).chmod(0o755)
    (setup := site.root / "mine.sh").write_text(
        """cp -r "my dir" "made later"; echo "export PATH=$PWD:\\$PATH" > ~/.jaxhooks/env.sh"""
    )
    site.launch(f"run ssh:a --setup {setup} --", program)
    a.ended()
    assert site.launch("logs ssh:a") == "[a] ran\n"


def test_a_bare_script_is_refused_only_where_nothing_can_put_it_on_the_path(tmp_path):
    write(tmp_path, "x.py")
    with pytest.raises(LaunchError, match=r"not on the workers' PATH.*TARGET -- python x\.py"):
        bundle.pack(tmp_path, ["x.py"], {}, bundle.SETUP)
    for env, setup in [({}, None), ({"PATH": "."}, bundle.SETUP)]:
        assert bundle.pack(tmp_path, ["x.py"], env, setup).command == ["x.py"]


KEY = '{"type": "service_account", "private_key": "made up"}'


def git(folder, *words):
    subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize("in_a_repository", [True, False])
def test_credentials_stay_behind_and_are_listed(site, a, in_a_repository):
    harmless = ["secrets.py", "tokenizer.json", "cert.pem", "env.yaml"]
    write(site.project, ".env", "conf/.env.local", "conf/secrets.yaml", *harmless)
    (site.project / "lab-1f3a.json").write_text(KEY)
    (site.project / "secrets.py").write_text(f"EXAMPLE = {KEY}")
    (site.project / "deploy").write_text("-----BEGIN OPENSSH PRIVATE KEY-----\nmade up")
    if in_a_repository:
        git(site.project, "init")
    listed = (
        "Not sending '.env', 'conf/.env.local', 'conf/secrets.yaml', 'deploy', 'lab-1f3a.json',"
    )
    for option in ("--dry-run", ""):
        assert listed in site.launch(f"run ssh:a --no-setup {option} -- true")
    a.ended()
    assert {*os.listdir(a.home / ".jaxhooks" / "code")} == {*harmless, "job.sh"}


def test_credentials_that_are_tracked_or_named_are_sent(tmp_path):
    write(tmp_path, "conf/.env", ".env.example", ".netrc")
    for name in ("a.json", "b.json", "c.json", "d.json"):
        (tmp_path / name).write_text(KEY)
    git(tmp_path, "init")
    git(tmp_path, "add", "conf/.env")
    command = ["bash", "-c", "train --key=./a.json"]
    packed = bundle.pack(tmp_path, command, {"KEY": "b.json"}, None, {"w": {"KEY": "c.json"}})
    assert packed.withheld == (".netrc", "d.json")
    assert packed.file_count == 5


def test_a_commands_secrets_reach_the_job_and_no_record_or_output(site, a):
    (a.home / ".jaxhooks").mkdir(mode=0o755)
    script = 'echo "$1" > got; echo "db://me:$1@db"'
    job = ("--no-setup -- sh -c", script, "--token", "made0up")
    printed = site.launch(f"run ssh:a --dry-run {job[0]}", *job[1:])
    printed += site.launch(f"run ssh:a {job[0]}", *job[1:])
    a.ended()
    printed += site.launch("status ssh:a") + site.launch("logs ssh:a")
    assert "--token '<redacted>'" in printed and "[a] db://me:<redacted>@db" in printed
    (record,) = (a.home / ".jaxhooks").glob("jobs/*/*/started.json")
    assert "made0up" not in printed + record.read_text()
    assert (a.home / ".jaxhooks" / "code" / "got").read_text() == "made0up\n"
    assert (a.home / ".jaxhooks").stat().st_mode & 0o777 == 0o700
