"""How the chief's saving thread makes and changes thinned checkpoints. It uses no device.

A member's file is durable before a manifest lists it, and is deleted only after none does. So a
kill leaves at worst some files that are not listed, and the next save deletes those.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from etils import epath

from jaxhooks.checkpointing.commits import Commits
from jaxhooks.checkpointing.loading import in_groups, require_checksums
from jaxhooks.checkpointing.manifest import MANIFEST, Manifest, SavedFile, record_in
from jaxhooks.checkpointing.thinned import ThinnedFolders, file_of, members_in
from jaxhooks.errors import CheckpointError
from jaxhooks.log import logger
from jaxhooks.population.members import MEDIAN, population_in, split_curve_name
from jaxhooks.workdir import files

T = TypeVar("T")
R = TypeVar("R")

_ELEMENTS_AT_ONCE = 2**24
_FILES_AT_ONCE = 16


class Thinner:
    """The thinned checkpoints of a running job."""

    def __init__(self, whole: Commits) -> None:
        self._whole = whole
        self._folders = ThinnedFolders(whole.root)
        self._manifests: dict[int, Manifest] = {}

    def manifests(self) -> dict[int, Manifest]:
        """Those that can be read, by step."""
        self._refresh()
        return dict(self._manifests)

    def tidy(self, newest: int) -> None:
        """Clears away what a kill has left, and the steps that the save of `newest` has undone."""
        for step, names in self._refresh().items():
            folder = self._folders.folder(step)
            if step > newest and MANIFEST in names:
                self._manifests.pop(step, None)
                place = self._whole.set_aside(folder, step, "abandoned")
                logger.info("Training went back to before step %d, which is now %s.", step, place)
            elif step == newest or MANIFEST not in names:
                self._delete(step, names)
            elif step in self._manifests:
                _remove(folder, {*names} - {MANIFEST, *self._manifests[step].files})

    def copy_members(self, step: int, members: Collection[int]) -> None:
        """Durably stores those members' states from the whole checkpoint, which it checks."""
        source = self._whole.folder(step)
        whole = Manifest.read_complete(source)
        population = population_in(record_in(source, whole))
        assert population is not None
        rows = _read_rows(source, whole, {*members} - population.failed_at.keys())
        if not rows:
            return
        folder = self._folders.folder(step)

        def write(member: int) -> tuple[str, SavedFile]:
            content = b"".join(rows[member])
            files.write(folder / file_of(member), content)
            return file_of(member), SavedFile(len(content), hashlib.sha256(content).hexdigest())

        listed = dict(_for_each(write, sorted(rows)))
        files.sync(folder)
        leaves = [replace(leaf, shape=leaf.shape[1:], checksum="") for leaf in whole.leaves]
        self._commit(_only(replace(whole, leaves=leaves, files=listed), rows))
        files.sync(self._folders.root)
        files.sync(self._whole.root)

    def keep_members(self, step: int, members: Collection[int]) -> None:
        """Deletes the states of all other members from a thinned checkpoint, if there is one."""
        old = self._manifests.get(step)
        if old is None:
            return
        staying = {*members_in(old)}.intersection(members)
        if not staying:
            self._delete(step, old.files)
        elif len(staying) < len(old.files):
            new = _only(old, staying)
            self._commit(new)
            _remove(self._folders.folder(step), old.files.keys() - new.files.keys())

    def _refresh(self) -> dict[int, dict[str, int]]:
        """Reads the manifests that are not known yet, and returns the listing of all files."""
        listing = self._folders.listing()
        steps = [step for step, names in listing.items() if MANIFEST in names]
        self._manifests = {step: self._manifests[step] for step in steps if step in self._manifests}
        for step in {*steps} - self._manifests.keys():
            with suppress(CheckpointError, OSError):
                manifest = self._folders.manifest(step)
                if manifest:
                    self._manifests[step] = manifest
        return listing

    def _commit(self, manifest: Manifest) -> None:
        folder = self._folders.folder(manifest.step)
        self._manifests.pop(manifest.step, None)  # a write that raises may have gone through
        manifest.write(folder)
        files.sync(folder)
        self._manifests[manifest.step] = manifest

    def _delete(self, step: int, names: Iterable[str]) -> None:
        folder = self._folders.folder(step)
        self._manifests.pop(step, None)
        files.remove(folder / MANIFEST)
        _remove(folder, {*names} - {MANIFEST})
        if not files.sizes(folder):
            files.remove(folder)


def _read_rows(
    folder: epath.Path, manifest: Manifest, members: Collection[int]
) -> dict[int, list[bytes]]:
    """The bytes of each member's leaves. All rows are read, since a checksum covers them all."""
    from jaxhooks.checkpointing.array_reads import read_arrays

    rows: dict[int, list[bytes]] = {member: [] for member in members}
    for group in in_groups(manifest, range(len(manifest.leaves)), _ELEMENTS_AT_ONCE):
        arrays = read_arrays(folder / manifest.names.state, manifest, dict.fromkeys(group))
        require_checksums(manifest, arrays)
        for member in members:
            rows[member] += [array[member, ...].tobytes() for array in arrays.values()]
    return rows


def _only(manifest: Manifest, members: Collection[int]) -> Manifest:
    """The manifest without the files and the metrics of the other members."""
    owners = {None, MEDIAN, *map(str, members)}
    metrics = {
        name: value
        for name, value in manifest.metrics.items()
        if split_curve_name(name)[1] in owners
    }
    listed = {name: manifest.files[name] for name in map(file_of, sorted(members))}
    return replace(manifest, metrics=metrics, files=listed)


def _remove(folder: epath.Path, names: Collection[str]) -> None:
    _for_each(lambda name: files.remove(folder / name), names)


def _for_each(action: Callable[[T], R], items: Collection[T]) -> list[R]:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return list(pool.map(action, items))
