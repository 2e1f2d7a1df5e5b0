"""Finds a checkpoint that Orbax or Flax wrote for another program, and the step in its name."""

import os
import re
from typing import NamedTuple

from etils import epath

from jaxhooks.checkpointing.folders import refuse_part_of_workdir
from jaxhooks.checkpointing.foreign_marks import (
    COMMIT_FILE,
    STEP_NOTES,
    STEP_WORD,
    is_orbax_checkpoint,
    may_be_msgpack,
)
from jaxhooks.errors import CheckpointError
from jaxhooks.escaping import some_of
from jaxhooks.workdir import documents, files
from jaxhooks.workdir.lock import last_start

# Among others of its kind any prefix will do. By itself, `resnet_50` is not the name of a step.
_AMONG_STEPS = re.compile(rf"(.+_|{STEP_WORD}|)([0-9]+)(?:\.msgpack)?")
_BY_ITSELF = re.compile(rf"({STEP_WORD}|)([0-9]+)(?:\.msgpack)?")
_TEMPORARY = (".orbax-checkpoint-tmp", ".partial_save")


class ForeignCheckpoint(NamedTuple):
    """A folder of Orbax's, or a file of Flax's.

    Attributes:
        step: the one that its name gives, if it does.
        is_one_of_many: it was picked from a folder of steps, and not named itself.
    """

    path: epath.Path
    step: int | None
    is_one_of_many: bool


def foreign_checkpoint(path: epath.Path, step: int | None) -> ForeignCheckpoint | None:
    """The checkpoint that `path` is, or else the one of `step` or the newest that it holds.

    None if it is a job's workdir, or has nothing of Orbax's or Flax's.
    """
    if files.exists(path / "checkpoints"):
        return None
    if is_file(path):
        return ForeignCheckpoint(path, _step_in_name(path), is_one_of_many=False)
    if last_start(path) is not None:
        return None
    refuse_part_of_workdir(path)
    if is_orbax_checkpoint(path):
        is_item = is_orbax_checkpoint(path.parent)
        whole = path.parent if is_item else path
        if not _is_finished(whole):
            raise CheckpointError(
                f"Orbax has not finished writing {whole}. Wait for it, or give an earlier step."
            )
        return ForeignCheckpoint(path, _step_in_name(whole), is_one_of_many=False)
    return _one_step_in(path, step)


def is_file(path: epath.Path) -> bool:
    if "://" not in str(path):
        return os.path.isfile(path)
    return files.exists(path) and files.size(path) > 0  # a bucket's folders have no size


def _one_step_in(folder: epath.Path, step: int | None) -> ForeignCheckpoint | None:
    subfolders = set(files.subfolders(folder))
    prefixes = set()
    steps = {}
    for name in sorted([*subfolders, *files.file_names(folder)]):
        match = _AMONG_STEPS.fullmatch(name)
        is_checkpoint = is_orbax_checkpoint if name in subfolders else may_be_msgpack
        if match and is_checkpoint(folder / name):
            prefixes.add(match[1])
            steps[int(match[2])] = folder / name
    if not steps and not any(map(_is_temporary, subfolders)):
        return None
    if len(prefixes) > 1:
        raise ValueError(
            f"{folder} holds checkpoints whose names begin with {some_of(sorted(prefixes))}. Give "
            "the path of the one that you mean."
        )

    finished = (
        number
        for number in sorted(steps, reverse=True)
        if steps[number].name not in subfolders or _is_finished(steps[number])
    )
    others = []
    for number in finished:
        if step in (None, number):
            counts_epochs = "epoch" in steps[number].name.lower()
            named = None if counts_epochs else number
            return ForeignCheckpoint(steps[number], named, is_one_of_many=True)
        others.append(number)
    which = "" if step is None else f" of step {step}"
    hint = f"It has the steps {sorted(others)}." if others else "Wait for a save to end."
    raise FileNotFoundError(f"{folder} has no finished checkpoint{which}. {hint}")


def _step_in_name(path: epath.Path) -> int | None:
    match = _BY_ITSELF.fullmatch(path.name)
    return int(match[2]) if match else None


def _is_temporary(name: str) -> bool:
    return any(suffix in name for suffix in _TEMPORARY)


def _is_finished(folder: epath.Path) -> bool:
    """On a disk Orbax renames a finished folder. In a bucket it adds a file to it."""
    if _is_temporary(folder.name):
        return False
    names = files.file_names(folder)
    if COMMIT_FILE in names:
        return True
    if STEP_NOTES not in names:
        return files.system_of(folder).can_rename_folders
    try:  # the folder may have been copied from the other kind of storage
        notes = documents.parse(documents.read_content(folder / STEP_NOTES))
    except documents.DamagedDocument:
        return False
    return isinstance(notes, dict) and notes.get("commit_timestamp_nsecs") is not None
