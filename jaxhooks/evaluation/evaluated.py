"""Which checkpoints a separate evaluator has dealt with: `logs/<name>/evaluated.json`."""

import hashlib
import json

from etils import epath

from jaxhooks.checkpointing.folders import CheckpointFolders
from jaxhooks.checkpointing.manifest import Manifest
from jaxhooks.errors import DamagedCheckpointError
from jaxhooks.workdir import files

_FORMAT = 1


class Evaluated:
    """A checkpoint is known by its step and a digest of its state: a step can be trained anew."""

    def __init__(self, workdir: epath.Path, name: str) -> None:
        self._folders = CheckpointFolders(workdir)
        self._path = workdir / "logs" / name / "evaluated.json"
        self._digests = self._read()
        self._seen: set[str] = set()

    def take_new(self) -> list[tuple[int, str]]:
        """The step and digest of each checkpoint after the last one done, oldest first.

        A save is given out only once, even if nobody could read it.
        """
        found = []
        for step in reversed(self._folders.steps()):
            try:
                manifest = Manifest.read(self._folders.folder(step))
            except DamagedCheckpointError:  # or half written, or half deleted
                continue
            digest = _digest([leaf.checksum for leaf in manifest.leaves])
            if self._digests.get(step) == digest:
                break
            save = _digest([str(step), *manifest.files])  # Orbax names its files at random
            if save not in self._seen:
                self._seen.add(save)
                found.append((step, digest))
        return found[::-1]

    def reaches(self, step: int) -> bool:
        """Whether the log may hold scores of `step` or later ones."""
        return max(self._digests, default=-1) >= step

    def record(self, step: int, digest: str | None) -> None:
        """Notes `step` as done, or with None as being written. Later steps are forgotten."""
        self._digests = {s: d for s, d in self._digests.items() if s < step} | {step: digest}
        content = {"format": _FORMAT, "checkpoints": self._digests}
        files.write(self._path, json.dumps(content).encode())

    def _read(self) -> dict[int, str | None]:
        try:
            content = json.loads(files.read(self._path))
            if content["format"] <= _FORMAT:
                return {int(step): digest for step, digest in content["checkpoints"].items()}
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise RuntimeError(
                f"{self._path} is damaged. Delete its folder to evaluate all checkpoints again."
            ) from None
        raise RuntimeError(
            f"{self._path} has format {content['format']}, but this jaxhooks reads up to format "
            f"{_FORMAT}. Upgrade jaxhooks."
        )


def _digest(words: list[str]) -> str:
    return hashlib.sha256(" ".join(words).encode()).hexdigest()
