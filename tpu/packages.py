"""What the set-up script needs to give a worker the same jaxhooks, JAX and Python as here."""

import base64
import contextlib
import hashlib
import importlib.metadata
import importlib.util
import io
import re
import sys
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

from .shell import LaunchError

# Pinned so that a job resumes, on machines set up days later, with the numerics it began with.
_PINNED = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint")


def toolkit() -> dict[str, bytes]:
    pins = []
    for name in _PINNED:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version(name)
            if re.fullmatch(r"[\d.]+", version):  # a build of the user's own cannot be fetched
                pins.append(f"{name}=={version}\n")
    return {
        "constraints.txt": "".join(pins).encode(),
        "python-version": f"{sys.version_info.major}.{sys.version_info.minor}\n".encode(),
        **_wheel(),
    }


def archive(files: Mapping[str, bytes], executable: Collection[str] = ()) -> bytes:
    """A zip whose bytes depend on nothing but its arguments."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, content in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = (0o100755 if name in executable else 0o100644) << 16
            zipped.writestr(member, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _wheel() -> dict[str, bytes]:
    """The installed jaxhooks as a wheel again: no package index has it."""
    spec = importlib.util.find_spec("jaxhooks")
    installed = next(iter(importlib.metadata.distributions(name="jaxhooks")), None)
    if spec is None or spec.origin is None or installed is None:
        raise LaunchError("jaxhooks is not installed here. Install it, or give --no-setup.")
    packages = {"jaxhooks": Path(spec.origin).parent, "jaxhooks_tpu": Path(__file__).parent}
    files = {
        f"{package}/{path.relative_to(folder).as_posix()}": path.read_bytes()
        for package, folder in packages.items()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    info = f"jaxhooks-{installed.version}.dist-info"
    metadata = installed.read_text("METADATA") or installed.read_text("PKG-INFO") or ""
    files[f"{info}/METADATA"] = metadata.encode()
    files[f"{info}/entry_points.txt"] = (installed.read_text("entry_points.txt") or "").encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = [f"{name},sha256={_checksum(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    return {f"jaxhooks-{installed.version}-py3-none-any.whl": archive(files)}


def _checksum(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
