"""A trainer's checkpoints: saving, keeping and resuming."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import jax
from etils import epath

from jaxhooks.checkpointing.agreement import from_chief, is_chief, together
from jaxhooks.checkpointing.folders import CheckpointFolders
from jaxhooks.checkpointing.loading import check_leaves, match_leaves, read_leaves
from jaxhooks.checkpointing.manifest import RECORD, Manifest, read_part
from jaxhooks.errors import CheckpointError, DamagedCheckpointError
from jaxhooks.log import logger
from jaxhooks.trees import Skeleton, with_weak_type

if TYPE_CHECKING:
    from jaxhooks.checkpointing.saving import Save


@dataclass(frozen=True)
class CheckpointInfo:
    step: int
    metrics: dict[str, float]


Retention = Callable[[Sequence[CheckpointInfo]], Collection[int]]
"""Given the checkpoints, oldest first, the steps to keep. The newest is kept in any case."""


@dataclass(frozen=True)
class Restored:
    step: int
    leaves: list[jax.Array]  # the traced ones, in the order of `Skeleton.split`
    record: Any


# Saves that `close(wait=False)` left running, which the next job in that folder must outwait.
_cancelled: WeakValueDictionary[epath.Path, Save] = WeakValueDictionary()


class CheckpointStore:
    """The checkpoints in one workdir. All processes call each method in step."""

    def __init__(self, workdir: epath.Path) -> None:
        self._folders = CheckpointFolders(workdir)
        self._save: Save | None = None
        self._known: dict[int, CheckpointInfo] = {}

    def save(
        self,
        step: int,
        state: Any,
        record: Any,
        *,
        metrics: Mapping[str, float],
        keep: Retention | None,
    ) -> None:
        """Starts a save, after the one before it. On return the state may be donated.

        Once it is durable, later steps (which a rollback left) are set aside, and earlier ones
        that `keep` does not name are deleted.
        """
        from jaxhooks.checkpointing.saving import Save

        self.wait()
        self._save = Save(
            self._folders, step, state, record, metrics, lambda: self._tidy(step, keep)
        )
        self._save.start()
        self._save.left_devices.wait()
        self.check()

    def check(self) -> None:
        """Raises, once, if a save has failed. It never waits for a healthy one."""
        if self._save is not None and self._save.error is not None:
            self.wait()

    def wait(self) -> None:
        """Returns when the last save is committed and durable. Raises, once, if it failed."""
        save = self._save or _cancelled.pop(self._folders.root, None)
        if save is None:
            return
        save.done.wait()  # an interrupted `join` would mark the thread as ended
        save.join()
        self._save = None
        if save.error is not None and not save.cancelled:
            raise CheckpointError(
                f"Could not save the checkpoint of step {save.step} in {self._folders.root}. "
                f"Earlier checkpoints are intact. The cause: {save.error}"
            ) from save.error

    def close(self, wait: bool = True) -> None:
        """Finishes the save in flight, or with `wait=False` gives it up and returns at once."""
        if wait:
            self.wait()
        elif self._save is not None:
            self._save.cancelled = True
            _cancelled[self._folders.root], self._save = self._save, None

    def resume(self, like: Any, at_most: int | None = None) -> Restored | None:
        """The newest good checkpoint, placed as `like` says. None if there never was one.

        Damaged ones that are newer are set aside, once a good one is in hand.
        """
        self.wait()
        steps = from_chief(together(lambda: self._recover() if is_chief() else []))
        damage: dict[int, str] = {}
        for step in reversed(steps):
            if at_most is not None and step > at_most:
                continue
            try:
                restored = self._load(step, like)
            except DamagedCheckpointError as error:
                damage[step] = str(error)
            else:
                together(lambda: self._set_aside(damage, instead=step))  # noqa: B023
                return restored
        earlier = [name for name in self._folders.set_aside_names() if ".torn" not in name]
        if not steps and not earlier:
            return None
        limit = "" if at_most is None else f" up to step {at_most}"
        lines = [
            f"{self._folders.root} holds no readable checkpoint{limit}.",
            *(f"  {step} is damaged: {why}" for step, why in damage.items()),
            *(f"  {name} was set aside before" for name in earlier),
            "Put a good copy there. To start again from step 0, use a new workdir or move "
            "that folder away.",
        ]
        raise CheckpointError("\n".join(lines))

    def _recover(self) -> list[int]:
        for step, place in self._folders.recover().items():
            warnings.warn(
                f"The save of step {step} was cut short, so that checkpoint is incomplete. "
                f"It is set aside as {place}, which you may delete.",
                stacklevel=2,
            )
        return self._folders.steps()

    def _load(self, step: int, like: Any) -> Restored:
        folder, specs = self._folders.folder(step), Skeleton.split(like)[1]

        # The chief alone looks at every file. No process reads arrays before it is content.
        read = Manifest.read_complete if is_chief() else Manifest.read
        manifest = together(lambda: read(folder))
        numbers = match_leaves(manifest, like)
        shardings = {number: spec.sharding for number, spec in zip(numbers, specs, strict=True)}
        record = together(lambda: json.loads(read_part(folder, RECORD)))
        leaves = together(lambda: read_leaves(folder, manifest, shardings))
        together(lambda: check_leaves(manifest, leaves))
        typed = [
            with_weak_type(leaves.pop(number), spec.weak_type)
            for number, spec in zip(numbers, specs, strict=True)
        ]
        return Restored(step, typed, record)

    def _set_aside(self, damage: Mapping[int, str], instead: int) -> None:
        for step, why in damage.items() if is_chief() else ():
            place = self._folders.set_aside(self._folders.folder(step), step, "damaged")
            warnings.warn(
                f"The checkpoint of step {step} is damaged: {why}. It is set aside as {place}. "
                f"Resuming from step {instead}.",
                stacklevel=2,
            )

    def _tidy(self, newest: int, keep: Retention | None) -> None:
        self._known.pop(newest, None)
        steps = self._folders.steps()
        for step in steps:
            if step > newest:
                place = self._folders.set_aside(self._folders.folder(step), step, "abandoned")
                logger.info("Training went back to before step %d, which is now %s.", step, place)
            elif keep is not None and step not in self._known:
                # What cannot be read is not ours to delete.
                with suppress(CheckpointError, OSError):
                    manifest = Manifest.read(self._folders.folder(step))
                    self._known[step] = CheckpointInfo(step, manifest.metrics)
        if keep is not None:
            present = [
                self._known[step] for step in steps if step <= newest and step in self._known
            ]
            for step in sorted({info.step for info in present} - {*keep(present), newest}):
                del self._known[step]
                try:
                    self._folders.delete(step)
                except Exception as error:  # the save itself is done
                    logger.warning("Could not delete the checkpoint of step %d: %s", step, error)
