"""Turns what users give as a workdir into an absolute path."""

import os
import re

from etils import epath

from jaxhooks import extras
from jaxhooks.workdir.buckets import BUCKETS
from jaxhooks.workdir.mounts import gcsfuse_address

PathLike = str | os.PathLike[str]

_VARIABLE = "JAXHOOKS_WORKDIR"
# Orbax takes a backslash for a slash, and writes elsewhere. TensorStore refuses the others.
_UNFIT = {
    r"\\": "a backslash",
    "[\0\ud800-\udfff]": "a byte that is not text",
    r"\.__lock(/|$)": "a name that ends in .__lock",
}


def resolve_workdir(workdir: PathLike | None) -> epath.Path | None:
    """The workdir that the argument or JAXHOOKS_WORKDIR names, or None if neither does."""
    given = None if workdir is None else _fit_for_checkpoints(workdir, "workdir")
    if _VARIABLE not in os.environ:
        return given
    inherited = _fit_for_checkpoints(os.environ[_VARIABLE], _VARIABLE)
    if given is None:
        return inherited
    if os.path.realpath(given) != os.path.realpath(inherited):
        raise ValueError(
            f"workdir is {str(given)!r}, but {_VARIABLE} is {str(inherited)!r}. "
            "Give only one of them, or make them agree."
        )
    return given


def _fit_for_checkpoints(path: PathLike, name: str) -> epath.Path:
    resolved = resolve_path(path, name)
    for pattern, what in _UNFIT.items():
        if re.search(pattern, str(resolved)):
            raise ValueError(
                f"{name} is {str(resolved)!r}, and Orbax cannot save under a path with {what}. "
                "Use another folder, or reach this one through a symbolic link."
            )
    if "://" not in str(resolved) and (address := gcsfuse_address(resolved)):
        raise ValueError(
            f"{name} is {str(resolved)!r}, in a gcsfuse mount, which may be unable to rename a "
            "folder and cannot keep out a second trainer. Give the bucket's own address, "
            f"{address!r}. If the mount has --only-dir, add that folder."
        )
    return resolved


def resolve_path(path: PathLike, name: str = "workdir") -> epath.Path:
    """Resolves a folder's path as `resolve_file` does, and refuses that of a file."""
    resolved = resolve_file(path, name)
    if "://" not in str(resolved) and os.path.isfile(resolved):
        raise NotADirectoryError(
            f"{name} must be a folder, but {str(resolved)!r} is a file. Name another, or move the "
            "file."
        )
    return resolved


def resolve_file(path: PathLike, name: str) -> epath.Path:
    """Makes `path` absolute, so that a later change of directory cannot move it."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a path or a string, but is {path!r}.")
    if not text.strip():
        raise ValueError(f"{name} is empty ({text!r}). Name a folder, such as 'runs/a'.")
    address = re.match(r"(\w+)://[^/]", text)
    if address and (bucket := BUCKETS.get(address[1])):
        extras.require(bucket.package, bucket.extra, f"{name} is {text!r}, and {address[1]}://")
        return epath.Path(text)
    if re.match(r"(gs|s3):/|\w+://", text):
        raise ValueError(
            f"{name} must be a local folder or gs://BUCKET/FOLDER or s3://BUCKET/FOLDER, but is "
            f"{text!r}. Give an address as a string: pathlib drops one of its slashes."
        )
    absolute = os.path.abspath(os.path.expanduser(text))
    if "://" in str(epath.Path(absolute)):
        raise ValueError(
            f"{name} is the local folder {absolute!r}, which Orbax would take for "
            f"{epath.Path(absolute)}. Give the folder through a symbolic link of another name."
        )
    return epath.Path(absolute)
