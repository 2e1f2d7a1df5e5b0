"""What the doctor learns from files, and from experiments that each get a process of their own."""

import collections
import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_GOOGLE_PCI_VENDOR = "0x1ae0"
_PACKAGES = r"jax|jaxlib|libtpu(-nightly)?|jax-cuda\d+-(plugin|pjrt)"
_ANSWER = "\njaxhooks doctor found: "
# libtpu and Google's storage clients ask a cloud metadata address unless told not to.
_NO_METADATA = {
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",  # google-auth can run gcloud
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}


@dataclass(frozen=True)
class Machine:
    versions: Mapping[str, str]  # of JAX and its plug-ins
    jax_requires: list[str]
    env: Mapping[str, str]
    has_gpu: bool
    tpu_files: list[Path]
    tpu_users: dict[int, str]  # the command line of each process that has a TPU open
    locked_out: list[Path]  # what libtpu must write, and this user may not


def inspect_machine(root: Path = Path("/")) -> Machine:
    import importlib.metadata  # here, since every command would wait for it

    packages: dict[str, importlib.metadata.Distribution] = {}
    for package in importlib.metadata.distributions():
        name = (package.name or "").lower().replace("_", "-")
        if re.fullmatch(_PACKAGES, name):
            packages.setdefault(name, package)  # the first on the path is the one imported
    tpu_files = _tpu_files(root)
    needed = [*tpu_files, root / "tmp/libtpu_lockfile", root / "tmp/tpu_logs"] if tpu_files else []
    return Machine(
        versions={name: packages[name].version for name in sorted(packages)},
        jax_requires=(packages["jax"].requires or []) if "jax" in packages else [],
        env=dict(os.environ),
        has_gpu=(root / "dev/nvidiactl").exists(),
        tpu_files=tpu_files,
        tpu_users=_users_of(tpu_files, root) if tpu_files else {},
        locked_out=[path for path in needed if path.exists() and not os.access(path, os.W_OK)],
    )


def _tpu_files(root: Path) -> list[Path]:
    # Other hardware has such files too, and every Google VM has some Google device.
    vendors = {path.read_text().strip() for path in root.glob("sys/bus/pci/devices/*/vendor")}
    files = [*root.glob("dev/accel[0-9]*"), *root.glob("dev/vfio/[0-9]*")]
    return sorted(files) if _GOOGLE_PCI_VENDOR in vendors else []


def _users_of(files: list[Path], root: Path) -> dict[int, str]:
    wanted, users = set(map(str, files)), {}
    for process in (root / "proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            if any(os.path.realpath(link) in wanted for link in (process / "fd").iterdir()):
                words = (process / "cmdline").read_text(errors="replace").split("\0")
                users[int(process.name)] = " ".join(words).strip()
    return users


@dataclass(frozen=True)
class Probe:
    found: dict[str, Any] = field(default_factory=dict)
    failure: str = ""
    timed_out: bool = False
    stderr: str = ""  # its last lines


def probe(name: str, *arguments: str | None, has_tpu: bool, timeout: float) -> Probe:
    """What the experiment `name` found, or how it failed."""
    code = f"import {__name__} as probes; probes.answer()"
    # Looking must not take memory from a job that is training on the GPU.
    env = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        child = subprocess.run(
            [sys.executable, "-c", code, name, json.dumps(arguments)],
            env=env if has_tpu else {**env, **_NO_METADATA},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as late:
        failure = f"no answer within {timeout} s"
        return Probe(failure=failure, timed_out=True, stderr=_last_lines(late.stderr or b""))
    _, answered, answer = child.stdout.decode(errors="replace").rpartition(_ANSWER)
    if answered:
        return Probe(**json.loads(answer.partition("\n")[0]), stderr=_last_lines(child.stderr))
    killer = {-number: number.name for number in signal.Signals}.get(child.returncode)
    failure = f"it died of {killer}" if killer else f"it exited with status {child.returncode}"
    return Probe(failure=failure, stderr=_last_lines(child.stderr))


def answer() -> None:
    """The child's side of `probe`."""
    experiments: dict[str, Any] = {"devices": _devices, "workdir": _workdir}
    try:
        result: dict[str, Any] = {"found": experiments[sys.argv[1]](*json.loads(sys.argv[2]))}
    except Exception as error:
        result = {"failure": f"{type(error).__name__}: {error}"}
    print(_ANSWER + json.dumps(result), flush=True)
    if "failure" in result:
        os._exit(1)  # an orderly exit would wait for the other hosts


def _devices() -> dict[str, Any]:
    import jax

    from jaxhooks.cluster.joining import initialize

    initialize()
    # A driver that is too old still lists its devices, and fails only when used.
    (jax.device_put(1.0, jax.local_devices()[0]) + 1).block_until_ready()
    return {
        "platform": jax.default_backend(),
        "kinds": collections.Counter(device.device_kind for device in jax.devices()),
        "local": jax.local_device_count(),
        "hosts": jax.process_count(),
    }


def _workdir(given: str | None) -> dict[str, Any]:
    from jaxhooks.workdir import files
    from jaxhooks.workdir.paths import resolve_workdir

    try:
        workdir = resolve_workdir(given)
    except (ValueError, ImportError, OSError) as error:
        return {"refusal": str(error)}
    assert workdir is not None
    if files.system_of(workdir).can_rename_folders:
        return {"path": str(workdir), **_try_disk(Path(workdir))}
    trial = workdir / f".doctor-{secrets.token_hex(4)}"
    try:
        files.write(trial, b"trial")
        files.read(trial)
        files.remove(trial)
    except Exception as error:
        return {"path": str(workdir), "error": f"{type(error).__name__}: {error}".splitlines()[0]}
    return {"path": str(workdir)}


def _try_disk(workdir: Path) -> dict[str, Any]:
    """Writes in the nearest folders that exist, so that nothing is left behind."""
    for folder in (workdir / "checkpoints", workdir / "logs", workdir):
        nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
        try:
            with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
                file.write(b"trial")
        except OSError as error:
            return {"error": f"{error.strerror}: {nearest}"}
    return {"free": shutil.disk_usage(nearest).free}


def _last_lines(stderr: bytes) -> str:
    return "\n".join(stderr.decode(errors="replace").strip().splitlines()[-8:])
