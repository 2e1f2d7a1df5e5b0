"""Thinned checkpoints, as their readers see them. Each has the states of only some members.

checkpoints/thinned/12/
  member_3.bin     the bytes of that member's leaves, one after another
  manifest.json    commits the files that it lists, and has their digests

The manifest has one member's shapes, and no metrics of the members that are left out. There is no
record, whose size also grows with the population. A whole checkpoint of the same step counts first.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from etils import epath

from jaxhooks.checkpointing.manifest import MANIFEST, Manifest, read_part
from jaxhooks.errors import DamagedCheckpointError
from jaxhooks.workdir import files

THINNED = "thinned"
_OUR_FILE = re.compile(r"(0|[1-9][0-9]*)/((?:manifest\.json|member_[0-9]+\.bin)(?:\.draft)?)")


class ThinnedFolders:
    def __init__(self, checkpoints: epath.Path) -> None:
        self.root = checkpoints / THINNED

    def folder(self, step: int) -> epath.Path:
        return self.root / str(step)

    def listing(self) -> dict[int, dict[str, int]]:
        """By step, oldest first, the size of each file, whether or not it is committed."""
        found = defaultdict[int, dict[str, int]](dict)
        for path, size in files.sizes(self.root).items():
            match = _OUR_FILE.fullmatch(path)
            if match:
                found[int(match[1])][match[2]] = size
        return dict(sorted(found.items()))

    def manifest(self, step: int) -> Manifest | None:
        """The manifest of that step, or None if it has none. Raises if it is damaged."""
        folder = self.folder(step)
        if not files.exists(folder / MANIFEST):
            return None
        try:
            manifest = Manifest.read(folder)
        except DamagedCheckpointError:
            if files.exists(folder / MANIFEST):
                raise
            return None  # a trainer has just deleted it
        if manifest.step != step:
            raise DamagedCheckpointError(f"it holds step {manifest.step}")
        return manifest

    def with_member(self, member: int) -> Iterator[Manifest]:
        """The manifests of those that have all of that member's file."""
        name = file_of(member)
        for step, sizes in self.listing().items():
            with suppress(DamagedCheckpointError):
                manifest = self.manifest(step) if name in sizes else None
                if manifest and name in manifest.files and manifest.files[name].size == sizes[name]:
                    yield manifest

    def check(self, step: int, *, reads_states: bool) -> Manifest | None:
        """As `manifest`, but also raises if a member's file is damaged."""
        while True:
            manifest = self.manifest(step)
            try:
                if manifest:
                    _check_files(self.folder(step), manifest, reads_states=reads_states)
                return manifest
            except DamagedCheckpointError:
                if self.manifest(step) == manifest:  # or else a trainer has dropped a member
                    raise


def is_thinned(folder: epath.Path) -> bool:
    """Whether a checkpoint's folder is that of a thinned one."""
    return bool(folder.parent.name == THINNED)


def file_of(member: int) -> str:
    return f"member_{member}.bin"


def members_in(manifest: Manifest) -> list[int]:
    return sorted(int(name.removeprefix("member_").removesuffix(".bin")) for name in manifest.files)


def read_member(folder: epath.Path, manifest: Manifest, member: int) -> bytes:
    """Raises unless that member's bytes are those that were stored."""
    name = file_of(member)
    content = read_part(folder, name)
    if hashlib.sha256(content).hexdigest() != manifest.files[name].sha256:
        raise DamagedCheckpointError(f"{name} has changed")
    return content


def _check_files(folder: epath.Path, manifest: Manifest, *, reads_states: bool) -> None:
    manifest.check_sizes(files.sizes(folder))
    for member in members_in(manifest) if reads_states else ():
        read_member(folder, manifest, member)
