"""The condition of each folder in `checkpoints/`, found without changing any."""

from dataclasses import dataclass, field

from etils import epath

from jaxhooks.checkpointing.folders import CheckpointFolders, step_of
from jaxhooks.checkpointing.loading import in_groups, load_checked
from jaxhooks.checkpointing.manifest import Manifest
from jaxhooks.errors import CheckpointChanging, CheckpointError, DamagedCheckpointError
from jaxhooks.workdir import files

_ELEMENTS_AT_ONCE = 2**26


@dataclass(frozen=True)
class FolderHealth:
    """One folder.

    `health` is "complete" (every file is there), "verified" (and the checksums hold), "damaged",
    "unreadable" (a newer format), "unfinished" (being saved, or cut short) or "set aside".
    """

    folder: str
    step: int
    health: str
    bytes: int
    detail: str = ""
    metrics: dict[str, float] = field(default_factory=dict)


def examine(workdir: epath.Path, verify: bool) -> list[FolderHealth]:
    """A finding for each folder, by step. With `verify` all arrays are read, a few at a time."""
    folders = CheckpointFolders(workdir)
    found = [_examine(folders, step, verify) for step in folders.steps()]
    others = {folders.staging(step).name: "unfinished" for step in folders.steps(".saving")}
    others |= dict.fromkeys(folders.set_aside_names(), "set aside")
    for name, health in others.items():
        found.append(FolderHealth(name, step_of(name), health, _size(folders.root / name)))
    return sorted(filter(None, found), key=lambda finding: (finding.step, finding.folder))


def _examine(folders: CheckpointFolders, step: int, verify: bool) -> FolderHealth | None:
    folder = folders.folder(step)
    try:
        manifest = folders.read_beside_trainer(step, lambda m: _verify(folder, m) if verify else m)
    except CheckpointError as error:
        health = "damaged" if isinstance(error, DamagedCheckpointError) else "unreadable"
        return FolderHealth(folder.name, step, health, _size(folder), detail=str(error))
    except CheckpointChanging:
        return None
    size = sum(file.size for file in manifest.files.values())
    health = "verified" if verify else "complete"
    return FolderHealth(folder.name, step, health, size, metrics=manifest.metrics)


def _verify(folder: epath.Path, manifest: Manifest) -> Manifest:
    for group in in_groups(manifest, range(len(manifest.leaves)), _ELEMENTS_AT_ONCE):
        load_checked(folder, manifest, dict.fromkeys(group))
    return manifest


def _size(folder: epath.Path) -> int:
    return sum(files.sizes(folder).values())
