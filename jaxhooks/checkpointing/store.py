"""A trainer's checkpoints: saving, keeping and resuming."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

import jax
from etils import epath

from jaxhooks.checkpointing.commits import commits_for
from jaxhooks.checkpointing.loading import check_leaves, match_leaves, read_leaves
from jaxhooks.checkpointing.manifest import Manifest, read_record
from jaxhooks.checkpointing.shared_reads import SharedReads
from jaxhooks.checkpointing.thinning import Thinner
from jaxhooks.cluster.peers import Peers
from jaxhooks.errors import CheckpointError, DamagedCheckpointError, WorkdirLostError, summary_of
from jaxhooks.exact_json import Json
from jaxhooks.log import logger
from jaxhooks.notices import notice
from jaxhooks.trees import PyTree, Skeleton, with_weak_type
from jaxhooks.workdir import files
from jaxhooks.workdir.lock import WorkdirLock

if TYPE_CHECKING:
    from jaxhooks.checkpointing.saving import Save

T = TypeVar("T")
RecordCheck = Callable[[Json], None]
_FINE, _DAMAGED, _UNAVAILABLE, _FAILED = range(4)
# Storage is not the cause of these. Its clients raise errors of any other class.
_LASTING_ERRORS = CheckpointError, MemoryError, jax.errors.JaxRuntimeError, Warning
# One more than a save adds, so that a backlog shrinks and yet holds up no later save for long.
_THINNED_A_SAVE = 2


class StorageError(CheckpointError):
    """The checkpoints could not be reached. A later try may succeed."""


@dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint as a retention sees it: its step, and that step's scalar metrics."""

    step: int
    metrics: Mapping[str, float]
    is_recovery: bool = field(default=False, repr=False)  # a hook's retention sees none that is
    is_thinned: bool = field(default=False, repr=False)  # it has only some members


Retention = Callable[[Sequence[CheckpointInfo]], Collection[int]]
"""Given the checkpoints, oldest first, the steps to keep. The newest is kept in any case."""

# Given the checkpoints, the steps that are to stay for some members only, and those members.
Thinning = Callable[[Sequence[CheckpointInfo]], Mapping[int, Collection[int]]]


@dataclass(frozen=True)
class Restored:
    step: int
    leaves: list[jax.Array]  # the traced ones, in the order of `Skeleton.split`
    record: Json
    is_recovery: bool


# Saves that `cancel` left running, which the next job in that folder must outwait.
_cancelled: WeakValueDictionary[epath.Path, Save] = WeakValueDictionary()


class CheckpointStore:
    """The checkpoints in one workdir. All processes call each method in step."""

    def __init__(
        self, workdir: epath.Path, lock: WorkdirLock | None = None, *, has_members: bool = False
    ) -> None:
        self._folders = commits_for(workdir)
        self._thinner = Thinner(self._folders) if has_members else None
        self._too_damaged_to_thin: set[int] = set()
        self._lock = lock or WorkdirLock(None)
        self._save: Save | None = None
        self._known: dict[int, CheckpointInfo] = {}
        self._left_by_save: list[CheckpointInfo] | None = None

    def save(
        self,
        step: int,
        state: PyTree,
        record: Json,
        *,
        metrics: Mapping[str, float],
        keep: Retention | None,
        thin: Thinning | None = None,
        is_recovery: bool = False,
    ) -> None:
        """Starts a save, after the one before it. On return the state may be donated.

        Once it is durable, later steps (which a rollback left) are set aside, and earlier ones
        that `keep` does not name are deleted. Then those that `thin` names are thinned.
        """
        from jaxhooks.checkpointing.saving import Save

        self.wait()
        tidy = functools.partial(self._tidy, step, keep, thin)
        self._save = Save(
            self._folders, step, state, record, metrics, tidy, self._lock, is_recovery=is_recovery
        )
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
        """Waits for the save that is under way, and raises if it has failed."""
        save = self.join()
        if save and save.error is not None:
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
            _cancelled[self._folders.root] = self._save
            self._save = None

    def clear(self) -> None:
        """Deletes all checkpoints. If the chief cannot, it raises on every process."""
        with closing(Peers()) as peers:
            _together(peers, lambda: files.remove(self._folders.root) if peers.is_chief else None)

    def resume(
        self,
        like: PyTree,
        at_most: int | None = None,
        check: RecordCheck = lambda record: None,
        wait_to_retry: Callable[[StorageError], bool] | None = None,
        *,
        only_regular: bool = False,
    ) -> Restored | None:
        """The newest good checkpoint, placed as `like` says. None if there never was one.

        Damaged ones that are newer are set aside, once a good one is in hand.

        Args:
            at_most: the latest step that will do, for a running job that goes back.
            check: gets a checkpoint's record before its leaves are compared with `like`.
            wait_to_retry: called whenever storage fails on any process. It returns False to give
                up. Without it, the first such failure is raised as it is.
            only_regular: passes over recovery saves.
        """
        self.wait()
        self._left_by_save = None  # it may set some aside
        with closing(Peers()) as peers:
            while True:
                try:
                    return self._resume(peers, like, at_most, check, only_regular)
                except StorageError as error:
                    if wait_to_retry is None:
                        raise error.__cause__ or error from None
                    if not all(peers.exchange(wait_to_retry(error))):
                        raise StorageError(
                            f"Could not read the checkpoints in {self._folders.root}. They are "
                            f"left as they were. The cause: {error}"
                        ) from error.__cause__

    def _resume(
        self,
        peers: Peers,
        like: PyTree,
        at_most: int | None,
        check: RecordCheck,
        only_regular: bool,
    ) -> Restored | None:
        recover = functools.partial(
            self._recover, is_running=at_most is not None, only_regular=only_regular
        )
        found = _together(peers, recover if peers.is_chief else list)
        steps, gone, earlier = peers.exchange(found)[0]
        damage: dict[int, str] = {}
        for step in reversed(steps):
            if at_most is not None and step > at_most:
                continue
            try:
                restored = self._load_or_confirm_damage(peers, step, like, check)
            except DamagedCheckpointError as error:
                damage[step] = str(error)
            else:
                mine = damage if peers.is_chief else {}
                _together(peers, functools.partial(self._set_aside, mine, instead=step))
                if at_most is None:
                    self._tell_of_gone(gone, after=step)
                return restored
        if not (steps or earlier or gone):
            return None
        limit = "" if at_most is None else f" up to step {at_most}"
        lines = [
            f"{self._folders.root} holds no readable checkpoint{limit}.",
            *(f"  {step} is damaged: {why}" for step, why in damage.items()),
            *(f"  {step} {how}" for step, how in gone),
            *(f"  {name} was set aside before" for name in earlier),
            "Put a good copy there. To start again from step 0, use a new workdir, or delete all "
            "of this one, with its curves.",
        ]
        raise CheckpointError("\n".join(lines))

    def _recover(self, *, is_running: bool, only_regular: bool) -> list[Any]:
        """The steps that are there, those that should be and are not, and what was set aside."""
        self._lock.require()
        for step, place in self._folders.recover().items():
            notice(
                "checkpoint-incomplete",
                f"The save of step {step} was cut short, so that checkpoint is incomplete. "
                f"It is set aside as {place}, which you may delete.",
                on_every_process=True,
            )
        steps = self._folders.steps()
        gone = {}
        newest = self._lock.newest_checkpoint
        if newest is not None and newest not in steps:
            # A workdir that is away lists nothing, so look again once it is known to be there.
            self._lock.require()
            if is_running:
                self._require_folder()
            steps = self._folders.steps()
        if newest is not None and newest not in steps:
            gone[newest] = "was saved, and has been deleted or moved since"
        for step, target in self._folders.broken_links().items():
            gone[step] = f"is a link to {target}, which is gone"
        earlier = [name for name in self._folders.set_aside_names() if ".torn" not in name]
        if only_regular and steps:
            passed = {each.step for each in self.listed(steps[-1]) if each.is_recovery}
            steps = [step for step in steps if step not in passed]
        return [steps, sorted(gone.items()), earlier]

    def _require_folder(self) -> None:
        self._lock.require()
        if not files.exists(self._folders.root):
            raise FileNotFoundError(f"{self._folders.root} was moved, or is no longer mounted")

    def _tell_of_gone(self, gone: Sequence[tuple[int, str]], after: int) -> None:
        for step, how in gone:
            if step > after:
                folder = self._folders.folder(step)
                notice(
                    "checkpoint-missing",
                    f"The checkpoint {folder} {how}. Resuming from step {after}.",
                )

    def _load_or_confirm_damage(
        self, peers: Peers, step: int, like: PyTree, check: RecordCheck
    ) -> Restored:
        """Files that are away for a moment look like damage, so damage must be seen twice."""
        with suppress(DamagedCheckpointError):
            return self._load(peers, step, like, check)
        _together(peers, self._require_folder)
        try:
            return self._load(peers, step, like, check)
        except DamagedCheckpointError:
            _together(peers, self._require_folder)
            raise

    def _load(self, peers: Peers, step: int, like: PyTree, check: RecordCheck) -> Restored:
        folder = self._folders.folder(step)
        specs = Skeleton.split(like)[1]

        # The chief alone looks at every file. No process reads arrays before it is content.
        read = Manifest.read_complete if peers.is_chief else Manifest.read
        manifest = _together(peers, lambda: read(folder))
        check(record := _together(peers, lambda: read_record(folder, manifest.names.record)))
        numbers = match_leaves(manifest, like)
        wanted = dict(zip(numbers, specs, strict=True))
        shared = SharedReads(manifest, wanted)
        shardings = {n: spec.sharding for n, spec in wanted.items() if n not in shared.readers}
        leaves = _together(peers, lambda: read_leaves(folder, manifest, shardings))
        if shared.readers:
            _together(peers, lambda: shared.read(folder))
            leaves |= shared.exchange()
        _together(peers, lambda: check_leaves(manifest, leaves))
        typed = [
            with_weak_type(leaf := leaves.pop(number), spec.weak_type and leaf.dtype == spec.dtype)
            for number, spec in zip(numbers, specs, strict=True)
        ]
        return Restored(step, typed, record, manifest.is_recovery)

    def _set_aside(self, damage: Mapping[int, str], instead: int) -> None:
        for step, why in damage.items():
            place = self._folders.set_aside(self._folders.folder(step), step, "damaged")
            notice(
                "checkpoint-damaged",
                f"The checkpoint of step {step} is damaged: {why}. It is set aside as {place}. "
                f"Resuming from step {instead}.",
                on_every_process=True,
            )

    def listed(self, at_most: int) -> list[CheckpointInfo]:
        """The checkpoints up to that step whose manifests can be read. Not during a save."""
        steps = [step for step in self._folders.steps() if step <= at_most]
        for step in set(steps) - self._known.keys():
            with suppress(CheckpointError, OSError):
                manifest = Manifest.read(self._folders.folder(step))
                self._known[step] = CheckpointInfo(step, manifest.metrics, manifest.is_recovery)
        found = {step: self._known[step] for step in steps if step in self._known}
        for step, manifest in self._thinner.manifests().items() if self._thinner else ():
            if step <= at_most and step not in found:
                found[step] = CheckpointInfo(step, manifest.metrics, is_thinned=True)
        return [found[step] for step in sorted(found)]

    def known_before(self, step: int) -> list[CheckpointInfo]:
        """As `listed`, but as the last save has left them, so that storage is not asked again."""
        known = self.listed(step - 1) if self._left_by_save is None else self._left_by_save
        return [each for each in known if each.step < step]

    def _clear_steps_after(self, newest: int) -> None:
        later = [step for step in self._folders.steps() if step > newest]
        known = self.listed(later[-1]) if later else []
        recoveries = {each.step for each in known if each.is_recovery}
        for step in later:
            if step in recoveries:
                self._folders.delete(step)
            else:
                place = self._folders.set_aside(self._folders.folder(step), step, "abandoned")
                logger.info("Training went back to before step %d, which is now %s.", step, place)

    def _tidy(self, newest: int, keep: Retention | None, thin: Thinning | None) -> None:
        self._left_by_save = None
        self._clear_steps_after(newest)
        if self._thinner:
            with _noticing_failure("tidy the thinned checkpoints"):
                self._thinner.tidy(newest)
        self._known = {step: info for step, info in self._known.items() if step < newest}
        # What cannot be read is not ours to delete.
        present = [] if keep is None else self.listed(newest)
        if keep is None or not present:
            return
        kept = {*keep(present), newest}
        left = [info for info in present if info.step in kept]
        for info in present:
            if info.step not in kept:
                with _noticing_failure(f"delete the checkpoint of step {info.step}"):
                    self._delete(info)
        members = thin(present) if thin else {}
        if members:
            self._thin([info for info in left if info.step in members], members)
            with suppress(Exception):  # the next save lists them again
                self._left_by_save = [info for info in self.listed(newest) if info.step in kept]
        else:
            self._left_by_save = left

    def _delete(self, info: CheckpointInfo) -> None:
        if self._thinner:
            self._thinner.keep_members(info.step, ())
        if not info.is_thinned:
            del self._known[info.step]
            self._folders.delete(info.step)

    def _thin(
        self, checkpoints: Sequence[CheckpointInfo], members: Mapping[int, Collection[int]]
    ) -> None:
        assert self._thinner is not None
        whole = []
        for info in checkpoints:
            step = info.step
            if info.is_thinned:
                with _noticing_failure(f"delete members from the checkpoint of step {step}"):
                    self._thinner.keep_members(step, members[step])
            elif not (
                step in self._too_damaged_to_thin or os.path.islink(self._folders.folder(step))
            ):
                whole.append(step)
        for step in whole[:_THINNED_A_SAVE]:
            with _noticing_failure(f"thin the checkpoint of step {step}, so it stays whole"):
                self._lock.require()
                try:
                    self._thinner.copy_members(step, members[step])
                except DamagedCheckpointError:
                    self._too_damaged_to_thin.add(step)
                    raise
                self._lock.require()
                del self._known[step]
                self._folders.delete(step)


@contextmanager
def _noticing_failure(task: str) -> Iterator[None]:
    """Turns an error into a notice, for work that follows a save which is itself done."""
    try:
        yield
    except Exception as error:
        notice("delete-failed", f"Could not {task}: {error}", on_every_process=True)


def _together(peers: Peers, action: Callable[[], T]) -> T:
    """Runs `action`. If it finds damage or fails on any process, it does so on all."""

    def raise_if_worse_elsewhere(mine: int) -> None:
        outcomes = peers.exchange(mine)
        worst = max(outcomes)
        where = outcomes.index(max(outcomes))
        if mine < worst == _DAMAGED:
            raise DamagedCheckpointError(f"process {where} read other bytes than were saved")
        if mine < worst == _UNAVAILABLE:
            raise StorageError(f"storage has failed on process {where}")
        if mine < worst:
            raise CheckpointError(f"Process {where} could not read the checkpoints: see its error.")

    try:
        result = action()
    except _LASTING_ERRORS as error:
        raise_if_worse_elsewhere(_DAMAGED if isinstance(error, DamagedCheckpointError) else _FAILED)
        raise
    except Exception as error:
        raise_if_worse_elsewhere(_UNAVAILABLE)
        raise StorageError(summary_of(error)) from error
    raise_if_worse_elsewhere(_FINE)
    return result
