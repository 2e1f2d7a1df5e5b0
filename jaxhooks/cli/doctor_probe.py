"""The doctor's experiments. They can crash or hang, so each gets a process and a time limit."""

import collections
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
    if not files.is_remote(workdir):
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
