"""A trainer's checkpoints: saving, keeping and resuming."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

import jax
from etils import epath

from jaxhooks.checkpointing.commits import commits_for
from jaxhooks.checkpointing.loading import check_leaves, match_leaves, read_leaves
from jaxhooks.checkpointing.manifest import Manifest, read_record
from jaxhooks.cluster.peers import Peers
from jaxhooks.errors import (
    CheckpointError,
    DamagedCheckpointError,
    RetentionError,
    WorkdirLostError,
    summary_of,
)
from jaxhooks.exact_json import Json
from jaxhooks.log import logger, warn
from jaxhooks.trees import PyTree, Skeleton, with_weak_type
from jaxhooks.workdir import files
from jaxhooks.workdir.lock import WorkdirLock

if TYPE_CHECKING:
    from jaxhooks.checkpointing.saving import Save

T = TypeVar("T")
RecordCheck = Callable[[Json], None]
_FINE, _DAMAGED, _FAILED = range(3)


@dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint as a retention sees it: its step, and that step's scalar metrics."""

    step: int
    metrics: Mapping[str, float]


Retention = Callable[[Sequence[CheckpointInfo]], Collection[int]]
"""Given the checkpoints, oldest first, the steps to keep. The newest is kept in any case."""


@dataclass(frozen=True)
class Restored:
    step: int
    leaves: list[jax.Array]  # the traced ones, in the order of `Skeleton.split`
    record: Json


# Saves that `cancel` left running, which the next job in that folder must outwait.
_cancelled: WeakValueDictionary[epath.Path, Save] = WeakValueDictionary()


class CheckpointStore:
    """The checkpoints in one workdir. All processes call each method in step."""

    def __init__(self, workdir: epath.Path, lock: WorkdirLock | None = None) -> None:
        self._folders, self._lock = commits_for(workdir), lock or WorkdirLock(None)
        self._save: Save | None = None
        self._known: dict[int, CheckpointInfo] = {}

    def save(
        self,
        step: int,
        state: PyTree,
        record: Json,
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
        tidy = functools.partial(self._tidy, step, keep)
        self._save = Save(self._folders, step, state, record, metrics, tidy, self._lock)
        self._save.start()
        self._save.left_devices.wait()

    @property
    def in_flight(self) -> Save | None:
        """The save that has not been waited for, though it may have ended."""
        return self._save

    def join(self) -> Save | None:
        """The last save, once, when it is committed and durable or has failed."""
        save = self._save or _cancelled.pop(self._folders.root, None)
        if save is not None:
            save.done.wait()  # an interrupted `join` would mark the thread as ended
            save.join()
            self._save = None
        return None if save is None or save.cancelled.is_set() else save

    def wait(self) -> None:
        """As `join`. Raises if that save has failed."""
        if (save := self.join()) and save.error is not None:
            raise self.failure(save.step, save.error)

    def failure(self, step: int, cause: BaseException) -> BaseException:
        if isinstance(cause, WorkdirLostError):
            return cause
        error = CheckpointError(
            f"Could not save the checkpoint of step {step} in {self._folders.root}. "
            f"Earlier checkpoints are intact. The cause: {cause}"
        )
        error.__cause__ = cause
        return error

    def cancel(self) -> None:
        """Gives up the save in flight, and returns at once."""
        if self._save is not None:
            self._save.cancelled.set()
            _cancelled[self._folders.root], self._save = self._save, None

    def clear(self) -> None:
        """Deletes all checkpoints. If the chief cannot, it raises on every process."""
        with closing(Peers()) as peers:
            _together(peers, lambda: files.remove(self._folders.root) if peers.is_chief else None)

    def resume(
        self, like: PyTree, at_most: int | None = None, check: RecordCheck = lambda record: None
    ) -> Restored | None:
        """The newest good checkpoint, placed as `like` says. None if there never was one.

        Damaged ones that are newer are set aside, once a good one is in hand. `check` gets its
        record before its leaves are compared with `like`.
        """
        self.wait()
        with closing(Peers()) as peers:
            return self._resume(peers, like, at_most, check)

    def _resume(
        self, peers: Peers, like: PyTree, at_most: int | None, check: RecordCheck
    ) -> Restored | None:
        found = _together(peers, self._recover if peers.is_chief else list)
        steps, gone, has_folder = peers.exchange(found)[0]
        damage: dict[int, str] = {}
        for step in reversed(steps):
            if at_most is not None and step > at_most:
                continue
            try:
                restored = self._load(peers, step, like, check)
            except DamagedCheckpointError as error:
                damage[step] = str(error)
            else:
                mine = damage if peers.is_chief else {}
                _together(peers, functools.partial(self._set_aside, mine, instead=step))
                if at_most is None:
                    self._tell_of_gone(gone, after=step)
                return restored
        earlier = [name for name in self._folders.set_aside_names() if ".torn" not in name]
        if not (steps or earlier or (gone and has_folder)):
            self._tell_of_gone(gone, after=-1)
            return None
        limit = "" if at_most is None else f" up to step {at_most}"
        lines = [
            f"{self._folders.root} holds no readable checkpoint{limit}.",
            *(f"  {step} is damaged: {why}" for step, why in damage.items()),
            *(f"  {step} {how}" for step, how in gone),
            *(f"  {name} was set aside before" for name in earlier),
            "Put a good copy there. To start again from step 0, use a new workdir or move "
            "that folder away.",
        ]
        raise CheckpointError("\n".join(lines))

    def _recover(self) -> list[Any]:
        """The steps that are there, those that should be, and whether `checkpoints/` is."""
        for step, place in self._folders.recover().items():
            warn(
                f"The save of step {step} was cut short, so that checkpoint is incomplete. "
                f"It is set aside as {place}, which you may delete."
            )
        steps, gone = self._folders.steps(), {}
        if (newest := self._lock.newest_checkpoint) is not None and newest not in steps:
            gone[newest] = "was saved, and has been deleted or moved since"
        for step, target in self._folders.broken_links().items():
            gone[step] = f"is a link to {target}, which is gone"
        return [steps, sorted(gone.items()), files.exists(self._folders.root)]

    def _tell_of_gone(self, gone: Sequence[tuple[int, str]], after: int) -> None:
        for step, how in gone if jax.process_index() == 0 else ():
            if step > after:
                instead = "Starting afresh." if after < 0 else f"Resuming from step {after}."
                logger.warning("The checkpoint %s %s. %s", self._folders.folder(step), how, instead)

    def _load(self, peers: Peers, step: int, like: PyTree, check: RecordCheck) -> Restored:
        folder, specs = self._folders.folder(step), Skeleton.split(like)[1]

        # The chief alone looks at every file. No process reads arrays before it is content.
        read = Manifest.read_complete if peers.is_chief else Manifest.read
        manifest = _together(peers, lambda: read(folder))
        check(record := _together(peers, lambda: read_record(folder, manifest.names.record)))
        numbers = match_leaves(manifest, like)
        shardings = {number: spec.sharding for number, spec in zip(numbers, specs, strict=True)}
        leaves = _together(peers, lambda: read_leaves(folder, manifest, shardings))
        _together(peers, lambda: check_leaves(manifest, leaves))
        typed = [
            with_weak_type(leaf := leaves.pop(number), spec.weak_type and leaf.dtype == spec.dtype)
            for number, spec in zip(numbers, specs, strict=True)
        ]
        return Restored(step, typed, record)

    def _set_aside(self, damage: Mapping[int, str], instead: int) -> None:
        for step, why in damage.items():
            place = self._folders.set_aside(self._folders.folder(step), step, "damaged")
            warn(
                f"The checkpoint of step {step} is damaged: {why}. It is set aside as {place}. "
                f"Resuming from step {instead}."
            )

    def listed(self, at_most: int) -> list[CheckpointInfo]:
        """The checkpoints up to that step whose manifests can be read. Not during a save."""
        steps = [step for step in self._folders.steps() if step <= at_most]
        for step in set(steps) - self._known.keys():
            with suppress(CheckpointError, OSError):
                manifest = Manifest.read(self._folders.folder(step))
                self._known[step] = CheckpointInfo(step, manifest.metrics)
        return [self._known[step] for step in steps if step in self._known]

    def _tidy(self, newest: int, keep: Retention | None) -> None:
        self._known = {step: info for step, info in self._known.items() if step < newest}
        for step in self._folders.steps():
            if step > newest:
                place = self._folders.set_aside(self._folders.folder(step), step, "abandoned")
                logger.info("Training went back to before step %d, which is now %s.", step, place)
        if keep is not None:
            present = self.listed(newest)  # what cannot be read is not ours to delete
            try:
                kept = {*keep(present), newest}
            except Exception as error:
                raise RetentionError(
                    f"choosing which to keep raised {summary_of(error)}"
                ) from error
            for step in sorted({info.step for info in present} - kept):
                del self._known[step]
                try:
                    self._folders.delete(step)
                except Exception as error:  # the save itself is done
                    logger.warning("Could not delete the checkpoint of step %d: %s", step, error)


def _together(peers: Peers, action: Callable[[], T]) -> T:
    """Runs `action`. If it finds damage or fails on any process, it does so on all."""

    def raise_if_worse_elsewhere(mine: int) -> None:
        outcomes = peers.exchange(mine)
        worst, where = max(outcomes), outcomes.index(max(outcomes))
        if mine < worst == _DAMAGED:
            raise DamagedCheckpointError(f"process {where} read other bytes than were saved")
        if mine < worst:
            raise CheckpointError(f"Process {where} could not read the checkpoints: see its error.")

    try:
        result = action()
    except Exception as error:
        raise_if_worse_elsewhere(_DAMAGED if isinstance(error, DamagedCheckpointError) else _FAILED)
        raise
    raise_if_worse_elsewhere(_FINE)
    return result
