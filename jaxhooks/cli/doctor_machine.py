"""What the doctor can learn from files alone, without starting JAX."""

import contextlib
import importlib.metadata
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_GOOGLE_PCI_VENDOR = "0x1ae0"
_PACKAGES = r"jax|jaxlib|libtpu(-nightly)?|jax-cuda\d+-(plugin|pjrt)"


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
