"""How the chief changes `checkpoints/`. A kill between any two operations loses nothing.

In a bucket a save is written in place, and its manifest, uploaded last, commits it. A second save
of a step lies beside the first, as `state.2/` and `record.2.json`. An interrupted one is deleted,
and one that is set aside is copied, which needs a path without `*`, `?` or `[`. While a step's
files are swapped, readers do not see it, and after a kill there the next start finishes the swap.
"""

import abc
import os
from contextlib import suppress
from itertools import count

from etils import epath

from jaxhooks.checkpointing.folders import DELETING, CheckpointFolders, is_ours, step_of
from jaxhooks.checkpointing.foreign_marks import refuse_plain_orbax
from jaxhooks.checkpointing.manifest import (
    FIRST_NAMES,
    MANIFEST,
    SECOND_NAMES,
    Manifest,
    PartNames,
)
from jaxhooks.errors import DamagedCheckpointError
from jaxhooks.workdir import files
from jaxhooks.workdir.disks import DRAFT

_MOST_TORN = 3  # or a job that is killed in each save would fill the disk
_DISCARD_TRIES = 5
_TORN_NOTE = b"A save of this step was cut short. What it had written is deleted.\n"


def commits_for(workdir: epath.Path) -> "Commits":
    can_rename = files.system_of(workdir).can_rename_folders
    return RenamingCommits(workdir) if can_rename else InPlaceCommits(workdir)


class Commits(CheckpointFolders, abc.ABC):
    @abc.abstractmethod
    def begin_save(self, step: int) -> PartNames:
        """Clears the way. Returns the names that the save is to write in `save_folder`."""

    @abc.abstractmethod
    def save_folder(self, step: int) -> epath.Path: ...

    @abc.abstractmethod
    def commit(self, manifest: Manifest) -> None:
        """Makes a save durable, and puts it in the place of any other of its step."""

    @abc.abstractmethod
    def discard_save(self, step: int) -> None:
        """Frees the space of a save that will not be completed."""

    @abc.abstractmethod
    def _settle(self, step: int) -> epath.Path | None:
        """Deals with a save that has no staged manifest. If it is torn, says where it went."""

    @abc.abstractmethod
    def _begin_to_delete(self, folder: epath.Path) -> None: ...

    def delete(self, step: int) -> None:
        """Deletes a checkpoint, but no file that somebody else put in its folder."""
        folder = self.folder(step)
        if os.path.islink(folder):  # to another job's checkpoint
            return
        self._begin_to_delete(folder)
        names = {name.partition("/")[0] for name in files.sizes(folder)}
        for name in [*(name for name in names if is_ours(name.removesuffix(DRAFT))), DELETING]:
            files.remove(folder / name)
        if not files.sizes(folder):
            files.remove(folder)

    def set_aside(self, folder: epath.Path, step: int, why: str) -> epath.Path:
        refuse_plain_orbax(folder)
        place = self._free_place(step, why)
        files.move_folder(folder, place)
        return place

    def recover(self) -> dict[int, epath.Path]:
        """Finishes what a killed trainer began. Returns where each torn save was set aside."""
        for step in self.steps():
            if files.exists(self.folder(step) / DELETING):
                self.delete(step)
        torn = {}
        for step in self.steps(".saving"):
            try:
                self._promote(Manifest.read(self.staging(step)))
            except DamagedCheckpointError:
                place = self._settle(step)
                if place:
                    torn[step] = place
        older = {name for name in self.set_aside_names() if ".torn" in name}
        older -= {place.name for place in torn.values()}
        for name in sorted(older, key=step_of, reverse=True)[max(0, _MOST_TORN - len(torn)) :]:
            files.remove(self.root / name)
        return torn

    def _promote(self, manifest: Manifest) -> None:
        """Moves a complete staged save over its step's files. It can be done again."""
        staging = self.staging(manifest.step)
        folder = self.folder(manifest.step)
        files.remove(folder / MANIFEST)
        self._remove_unlisted(manifest)
        for name in files.sizes(staging).keys() - {MANIFEST}:
            files.move_file(staging / name, folder / name)
        files.sync(folder, with_contents=True)
        files.move_file(staging / MANIFEST, folder / MANIFEST)
        files.sync(folder)
        files.remove(staging)

    def _remove_unlisted(self, manifest: Manifest) -> None:
        folder = self.folder(manifest.step)
        unlisted = set(filter(is_ours, files.sizes(folder))) - {MANIFEST, *manifest.files}
        # The other save's parts go as wholes, which in a bucket is far quicker.
        parts = {name.partition("/")[0] for name in unlisted} - {*manifest.names}
        for name in parts | {name for name in unlisted if name.partition("/")[0] not in parts}:
            files.remove(folder / name)

    def _free_place(self, step: int, why: str) -> epath.Path:
        names = (f"{step}.{why}" + (f"-{n}" if n > 1 else "") for n in count(1))
        return next(self.root / name for name in names if not files.exists(self.root / name))


class RenamingCommits(Commits):
    """A save is written in `12.saving/`, and complete once that holds its manifest."""

    def begin_save(self, step: int) -> PartNames:
        refuse_plain_orbax(self.folder(step))
        files.remove(self.staging(step))
        return FIRST_NAMES

    def save_folder(self, step: int) -> epath.Path:
        return self.staging(step)

    def commit(self, manifest: Manifest) -> None:
        staging = self.staging(manifest.step)
        files.sync(staging, with_contents=True)
        manifest.write(staging)
        files.sync(staging)
        self._promote(manifest)

    def discard_save(self, step: int) -> None:
        """After one array has failed, Orbax gives no way to wait for the writes of the others."""
        if files.exists(self.staging(step) / MANIFEST):
            return
        for _ in range(_DISCARD_TRIES):
            with suppress(OSError):  # a late write has put a file into a folder that was emptied
                files.remove(self.staging(step))
                return

    def _settle(self, step: int) -> epath.Path | None:
        if files.sizes(self.staging(step)):
            return self.set_aside(self.staging(step), step, "torn")
        files.remove(self.staging(step))
        return None

    def _begin_to_delete(self, folder: epath.Path) -> None:
        with suppress(FileNotFoundError):  # a rename, which works on a full disk
            files.move_file(folder / MANIFEST, folder / DELETING)

    def _promote(self, manifest: Manifest) -> None:
        staging = self.staging(manifest.step)
        folder = self.folder(manifest.step)
        if os.path.islink(folder) or os.path.isfile(folder):  # somebody else's
            self.set_aside(folder, manifest.step, "abandoned")
        if files.exists(folder):
            super()._promote(manifest)
        else:
            files.move_folder(staging, folder)
        files.sync(self.root)
        files.sync(self.root.parent)


class InPlaceCommits(Commits):
    """Commits that move nothing, for buckets, which cannot rename and may be unable to copy.

    A save is written in `12/`, under the names that its manifest does not use, and the new manifest
    commits it. Meanwhile `12.saving/` holds one file, named as the new record is.
    """

    def begin_save(self, step: int) -> PartNames:
        old = self._manifest_of(step)
        names = SECOND_NAMES if old and old.names == FIRST_NAMES else FIRST_NAMES
        files.write(self.staging(step) / names.record, b"{}")
        files.remove(self.folder(step) / names.state)
        return names

    def save_folder(self, step: int) -> epath.Path:
        return self.folder(step)

    def commit(self, manifest: Manifest) -> None:
        manifest.write(self.folder(manifest.step))
        self._remove_unlisted(manifest)
        files.remove(self.staging(manifest.step))

    def discard_save(self, step: int) -> None:
        manifest = self._manifest_of(step)
        if manifest:
            self._remove_unlisted(manifest)
        else:
            self.delete(step)
        files.remove(self.staging(step))

    def _settle(self, step: int) -> epath.Path | None:
        begun = files.sizes(self.staging(step))
        manifest = self._manifest_of(step)
        is_torn = not (manifest and begun.keys() == {manifest.names.record})
        place = self._free_place(step, "torn") if is_torn else None
        if place:
            files.write(place / "note.txt", _TORN_NOTE)
        self.discard_save(step)
        return place

    def _begin_to_delete(self, folder: epath.Path) -> None:
        files.write(folder / DELETING, b"{}")
        files.remove(folder / MANIFEST)

    def _manifest_of(self, step: int) -> Manifest | None:
        with suppress(DamagedCheckpointError):
            return Manifest.read(self.folder(step))
        return None
