"""Turns what users give as a workdir into an absolute path."""

import importlib.util
import os
import re

from etils import epath

PathLike = str | os.PathLike[str]

_VARIABLE = "JAXHOOKS_WORKDIR"


def resolve_workdir(workdir: PathLike | None) -> epath.Path | None:
    """The workdir that the argument or JAXHOOKS_WORKDIR names, or None if neither does."""
    given = None if workdir is None else resolve_path(workdir)
    if _VARIABLE not in os.environ:
        return given
    inherited = resolve_path(os.environ[_VARIABLE], _VARIABLE)
    if given is None:
        return inherited
    if os.path.realpath(given) != os.path.realpath(inherited):
        raise ValueError(
            f"workdir is {str(given)!r}, but {_VARIABLE} is {str(inherited)!r}. "
            "Give only one of them, or make them agree."
        )
    return given


def resolve_path(path: PathLike, name: str = "workdir") -> epath.Path:
    """`path` made absolute, so that a later change of directory cannot move it."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a path or a string, but is {path!r}.")
    if not text.strip():
        raise ValueError(f"{name} is empty ({text!r}). Name a folder, such as 'runs/a'.")
    if re.match(r"gs://[^/]", text):
        if importlib.util.find_spec("gcsfs") is None:
            raise ImportError(
                f"{name} is {text!r}, and gs:// needs the gcs extra. "
                'In the jaxhooks folder, run: pip install ".[gcs]"'
            )
        return epath.Path(text)
    if re.match(r"gs:/|\w+://", text):
        raise ValueError(
            f"{name} must be a local folder or gs://BUCKET/FOLDER, but is {text!r}. "
            "Give a gs:// address as a string: pathlib drops one of its slashes."
        )
    absolute = os.path.abspath(os.path.expanduser(text))
    if "://" in str(epath.Path(absolute)):
        raise ValueError(
            f"{name} is the local folder {absolute!r}, which Orbax would take for "
            f"{epath.Path(absolute)}. Give the folder through a symbolic link of another name."
        )
    if os.path.isfile(absolute):
        raise NotADirectoryError(
            f"{name} must be a folder, but {absolute!r} is a file. Name another, or move the file."
        )
    return epath.Path(absolute)
