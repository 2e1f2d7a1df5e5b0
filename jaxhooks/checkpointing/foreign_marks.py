"""Tells the checkpoints that Orbax or Flax wrote for another program from jaxhooks's own."""

import re

from etils import epath

from jaxhooks.errors import CheckpointError
from jaxhooks.workdir import files
from jaxhooks.workdir.lock import has_started

STEP_NOTES = "_CHECKPOINT_METADATA"
TREE_NOTES = "_METADATA"
COMMIT_FILE = "commit_success.txt"
DEFAULT_ITEM = "default"  # that of a CheckpointManager which was given no names
# Orbax writes some of these at the top of a checkpoint. jaxhooks has them only below `state/`.
_MARKS = {STEP_NOTES, TREE_NOTES, COMMIT_FILE, "manifest.ocdbt"}
_MANAGERS_STEP = re.compile(r"(.+_)?[0-9]+")
STEP_WORD = r".*(?:step|ckpt|checkpoint)[-_]?"
_FLAX_STEP = re.compile(rf"{STEP_WORD}[0-9]+(\.msgpack)?")
_MSGPACK_MAPS = {bytes([first]) for first in (*range(0x81, 0x90), 0xDE, 0xDF)}


class PlainOrbaxError(CheckpointError):
    """A checkpoint is another program's. It is not damaged, so nothing may be done to it."""


def refuse_plain_orbax(step_folder: epath.Path) -> None:
    """Raises if Orbax has written a folder that has the name of one of a job's steps."""
    if is_orbax_checkpoint(step_folder):
        raise _refusal(step_folder, step_folder)


def refuse_foreign_workdir(workdir: epath.Path) -> None:
    """Raises if `workdir` is an Orbax checkpoint, or Orbax or Flax has saved steps in it.

    Where a job has started, it may have written such checkpoints itself.
    """
    if has_started(workdir):
        return
    if _has_marks(workdir):
        raise _refusal(workdir, workdir)
    for folder in (workdir, workdir / "checkpoints"):
        if found := _managers_step_in(folder):
            raise _refusal(found, folder)
        if found := _flax_step_in(folder):
            raise CheckpointError(f"{found} is a checkpoint of Flax's, {_advice(folder)}")


def _flax_step_in(folder: epath.Path) -> epath.Path | None:
    paths = [folder / name for name in files.file_names(folder) if _FLAX_STEP.fullmatch(name)]
    readable = filter(files.exists, paths)  # a link may lead nowhere
    return next(filter(may_be_msgpack, readable), None)


def may_be_msgpack(path: epath.Path) -> bool:
    system = files.system_of(path)
    if not system.reads_are_cheap:
        return True
    with system.open(path) as file:
        return file.read(1) in _MSGPACK_MAPS


def _managers_step_in(folder: epath.Path) -> epath.Path | None:
    names = sorted(filter(_MANAGERS_STEP.fullmatch, files.subfolders(folder)))
    return next(filter(is_orbax_checkpoint, (folder / name for name in names)), None)


def is_orbax_checkpoint(folder: epath.Path) -> bool:
    return _has_marks(folder) or _has_marks(folder / DEFAULT_ITEM)


def _has_marks(folder: epath.Path) -> bool:
    try:
        return not _MARKS.isdisjoint(files.file_names(folder))
    except NotADirectoryError:
        return False


def _refusal(folder: epath.Path, source: epath.Path) -> PlainOrbaxError:
    return PlainOrbaxError(f"{folder} is a plain Orbax checkpoint, {_advice(source)}")


def _advice(source: epath.Path) -> str:
    """`source` is what the user would read: the checkpoint, or the folder of steps around it."""
    return (
        f"and no part of a job's workdir. Read it with jh.restore({str(source)!r}). To train on "
        f"from it, give the job a new workdir and start_from=jh.Fork({str(source)!r})."
    )
