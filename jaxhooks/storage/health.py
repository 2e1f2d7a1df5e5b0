"""The condition of each folder in `checkpoints/`, found without changing any."""

from dataclasses import dataclass, field

from etils import epath

from jaxhooks.storage import files
from jaxhooks.storage.errors import CheckpointChanging, CheckpointError, DamagedCheckpointError
from jaxhooks.storage.loading import in_groups, load_checked
from jaxhooks.storage.manifest import Manifest
from jaxhooks.storage.shelf import Shelf, step_of

_ELEMENTS_AT_ONCE = 2**26


@dataclass(frozen=True)
class Finding:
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


def examine(workdir: epath.Path, verify: bool) -> list[Finding]:
    """A finding for each folder, by step. With `verify` all arrays are read, a few at a time."""
    shelf = Shelf(workdir)
    found = [_examine(shelf, step, verify) for step in shelf.steps()]
    others = {shelf.staging(step).name: "unfinished" for step in shelf.steps(".saving")}
    others |= dict.fromkeys(shelf.set_aside_names(), "set aside")
    for name, health in others.items():
        found.append(Finding(name, step_of(name), health, _size(shelf.root / name)))
    return sorted(filter(None, found), key=lambda finding: (finding.step, finding.folder))


def _examine(shelf: Shelf, step: int, verify: bool) -> Finding | None:
    folder = shelf.folder(step)
    try:
        manifest = shelf.read_beside_trainer(step, lambda m: _verify(folder, m) if verify else m)
    except CheckpointError as error:
        health = "damaged" if isinstance(error, DamagedCheckpointError) else "unreadable"
        return Finding(folder.name, step, health, _size(folder), detail=str(error))
    except CheckpointChanging:
        return None
    size = sum(file.size for file in manifest.files.values())
    health = "verified" if verify else "complete"
    return Finding(folder.name, step, health, size, metrics=manifest.metrics)


def _verify(folder: epath.Path, manifest: Manifest) -> Manifest:
    for group in in_groups(manifest, range(len(manifest.leaves)), _ELEMENTS_AT_ONCE):
        load_checked(folder, manifest, dict.fromkeys(group))
    return manifest


def _size(folder: epath.Path) -> int:
    return sum(files.sizes(folder).values())
