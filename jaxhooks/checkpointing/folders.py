"""The `checkpoints/` folder, as its readers see it.

12/            committed, once it holds its manifest
12.saving/     a save of that step is under way
12.damaged/    set aside, as are 12.torn/ and 12.abandoned/
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from etils import epath

from jaxhooks.checkpointing.foreign_marks import PlainOrbaxError, refuse_foreign_workdir
from jaxhooks.checkpointing.manifest import FIRST_NAMES, MANIFEST, SECOND_NAMES, Manifest, record_in
from jaxhooks.errors import CheckpointChanging, CheckpointError, DamagedCheckpointError
from jaxhooks.workdir import files
from jaxhooks.workdir.lock import last_start

T = TypeVar("T")

_STEP = "0|[1-9][0-9]*"
DELETING = "deleting.json"  # the manifest's name while the other files go


class CheckpointFolders:
    def __init__(self, workdir: epath.Path) -> None:
        self.root = workdir / "checkpoints"

    def folder(self, step: int) -> epath.Path:
        return self.root / str(step)

    def staging(self, step: int) -> epath.Path:
        return self.root / f"{step}.saving"

    def steps(self, suffix: str = "") -> list[int]:
        """The steps of the folders with that suffix, oldest first, whatever is in them.

        Raises if there are none because the workdir is another kind of folder.
        """
        found = (re.fullmatch(f"({_STEP})(.*)", name) for name in files.subfolders(self.root))
        steps = sorted(int(match[1]) for match in found if match and match[2] == suffix)
        if not steps and not suffix:
            refuse_mistaken_workdir(self.root.parent)
        return steps

    def complete(self, steps: Sequence[int]) -> Iterator[Manifest]:
        """The manifests of those of the steps whose checkpoints have all their files."""
        for step in steps:
            with suppress(DamagedCheckpointError):
                yield Manifest.read_complete(self.folder(step))

    def newest_record(self, steps: Sequence[int]) -> dict[str, Any]:
        """The record of the last of the steps that has a complete checkpoint, or an empty one."""
        for manifest in self.complete(steps[::-1]):
            with suppress(DamagedCheckpointError):  # a trainer may have deleted it meanwhile
                return record_in(self.folder(manifest.step), manifest)
        return {}

    def broken_links(self) -> dict[int, str]:
        """The target of each checkpoint's link that leads nowhere, by step."""
        names = files.broken_links(self.root).items()
        return {int(name): target for name, target in names if re.fullmatch(_STEP, name)}

    def set_aside_names(self) -> list[str]:
        pattern = r"[0-9]+\.(damaged|torn|abandoned)(-[0-9]+)?"
        return sorted(name for name in files.subfolders(self.root) if re.fullmatch(pattern, name))

    def read_beside_trainer(self, step: int, read: Callable[[Manifest], T]) -> T:
        """What `read` makes of a complete checkpoint. A trainer's changes never pass for damage."""
        folder = self.folder(step)

        def attempt() -> T:
            try:
                return read(Manifest.read_complete(folder))
            except PlainOrbaxError:
                raise
            except Exception:
                # Each sign is looked for before the one that follows it in time.
                if (
                    files.exists(self.staging(step))
                    or files.exists(folder / DELETING)
                    or self._is_deleted(step)
                ):
                    raise CheckpointChanging from None
                raise

        with suppress(Exception):  # a save may have replaced this step in the meantime
            return attempt()
        return attempt()

    def _is_deleted(self, step: int) -> bool:
        """Whether none of its files is left. Retention cannot explain that of the newest step."""
        is_empty = not any(map(is_ours, files.sizes(self.folder(step))))
        return is_empty and self.steps()[-1:] != [step]


def refuse_mistaken_workdir(path: epath.Path) -> None:
    """Raises if `path` is a folder of Orbax's or Flax's, or a part of a job's workdir."""
    refuse_part_of_workdir(path)
    refuse_foreign_workdir(path)


def refuse_part_of_workdir(path: epath.Path) -> None:
    """Raises if `path` is a job's `checkpoints/`, one of its steps, or a folder in that."""
    for root in (path, path.parent, path.parent.parent):
        if root.name != "checkpoints":
            continue
        below = path.relative_to(root).parts
        names = filter(re.compile(_STEP).fullmatch, below[:1] or files.subfolders(root))
        if any(files.exists(root / name / MANIFEST) for name in names) and not last_start(path):
            step = f" To read that checkpoint, add step={below[0]}." if below else ""
            raise CheckpointError(
                f"{path} is no workdir, but a part of one. Give {root.parent} in its place.{step}"
            )


def is_ours(name: str) -> bool:
    """Whether that file below a step's folder belongs to a checkpoint."""
    return name.partition("/")[0] in (MANIFEST, *FIRST_NAMES, *SECOND_NAMES)


def step_of(folder_name: str) -> int:
    return int(folder_name.partition(".")[0])
