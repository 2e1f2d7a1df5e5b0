"""What is unsaved, which checkpoints are kept, and which one a rollback returns to."""

import enum
import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import jax
from etils import epath

from jaxhooks.checkpointing.retention import Retentions
from jaxhooks.checkpointing.store import CheckpointInfo, CheckpointStore, Retention, StorageError
from jaxhooks.devices.transfers import copy_to_devices
from jaxhooks.engine.bests import Bests
from jaxhooks.engine.blueprint import Blueprint
from jaxhooks.engine.description import Description
from jaxhooks.engine.outage import Outage, ReadRetries
from jaxhooks.engine.records import Record, Snapshot
from jaxhooks.errors import CheckpointError, ReplayError
from jaxhooks.exact_json import Json
from jaxhooks.goal import Directions
from jaxhooks.log import logger
from jaxhooks.members import population_in, require_same
from jaxhooks.programs.hyperparameters import Hyperparameters
from jaxhooks.trees import Leaves, spec_of
from jaxhooks.workdir.lock import WorkdirLock


class SaveOutcome(enum.IntEnum):
    """Of a save. The worst of any process's is that of all."""

    SAVED = enum.auto()
    FAILED = enum.auto()
    HOPELESS = enum.auto()


class Checkpointer:
    """A job's checkpoints. Without a workdir it finds none.

    Attributes:
        is_behind: something has changed since the last checkpoint.
        outage: there is one from a failed save until a good one.
        unsaved: what the last save failed to store, if the host still has it.
        newest: the step that was last saved or resumed from.
    """

    def __init__(
        self,
        workdir: epath.Path | None,
        lock: WorkdirLock,
        blueprint: Blueprint,
        hyperparameters: Hyperparameters,
        *,
        may_roll_back: bool,
    ) -> None:
        self.is_behind, self.newest = True, -1
        signature, clock = blueprint.saved_signature, blueprint.settings.clock
        self._workdir, self._members = workdir, blueprint.settings.members or ()
        self.bests = Bests(len(self._members))
        self.outage: Outage | None = None
        self.unsaved: Snapshot | None = None
        self._store = None if workdir is None else CheckpointStore(workdir, lock)
        self._lock, self._clock, self._began = lock, clock, time.monotonic()
        self._skeleton, self._specs = signature.skeleton, signature.specs
        self._retentions = Retentions(workdir, lock)
        self._hyperparameters = hyperparameters
        self._may_roll_back = may_roll_back
        self._target: int | None = None
        self._saving: Snapshot | None = None  # without its leaves
        self._is_last_try = False
        self._are_bests_in_doubt = False  # until they are read again, after the next good save
        self._error: BaseException = CheckpointError("another process failed to write its part")

    @property
    def saves_at_ends(self) -> bool:
        """With no retention, only what is asked for is saved, and all of it is kept."""
        return bool(self._retentions)

    def add_retention(self, retention: Retention) -> None:
        self._retentions.add(retention)

    def fall_behind(self) -> None:
        self.is_behind = True

    # Loading

    def resume(self) -> Snapshot | None:
        if (snapshot := self._load(None)) is not None:
            self.is_behind, self.newest, record = False, snapshot.step, snapshot.record
            self._target = snapshot.step if record.rollback_to is None else record.rollback_to
            self.bests.inherit(Directions.of(vars(record)))
        return snapshot

    def read_parent(self, read: Callable[[], Snapshot]) -> Snapshot:
        """What `read` gives of the job to be forked, once storage lets it.

        A path that is not found may be misspelt, and several processes could not agree to retry.
        """
        retries = self._retries("the job that start_from names")
        while True:
            try:
                snapshot = read()
            except OSError as error:
                may_pass = jax.process_count() == 1 and not isinstance(error, FileNotFoundError)
                if not (may_pass and retries.wait(error)):
                    raise
            else:
                self.bests.inherit(Directions.of(vars(snapshot.record)).for_fork())
                return snapshot

    def roll_back(self, before: int) -> Snapshot:
        """The newest checkpoint before that step that no interruption has caused."""
        snapshot = None
        if self._target is not None and self._target < min(self.newest, before):
            try:
                snapshot = self._load(self._target)
            except StorageError:
                raise
            except CheckpointError:
                pass  # a later one is better than none
        if (snapshot := snapshot or self._load(before - 1)) is None:
            raise ReplayError("there is no checkpoint to roll back to")
        self._target = snapshot.step
        self.recall_bests(snapshot.step)
        return snapshot

    def reload(self, step: int) -> Leaves:
        """The leaves of exactly that checkpoint, for a replay."""
        try:
            found = self._load(step)
        except StorageError as error:
            raise ReplayError(f"the checkpoint of step {step} cannot be read") from error
        if found is None or found.step != step:
            raise ReplayError(f"the checkpoint of step {step} is gone")
        return found.leaves

    def is_new_best(self, scalars: Mapping[str, float]) -> bool:
        return self.saves_at_ends and self.bests.enter(scalars)

    def recall_bests(self, step: int) -> None:
        """Only the chief's metrics are saved, so only it judges them."""
        if self._retentions.honours_earlier_starts:
            self.bests.follow_earlier_goals()
        if not (self.bests and self._store and jax.process_index() == 0):
            return
        try:
            self._lock.require()
            self.bests.start_from(self._store.listed(step))
            self._are_bests_in_doubt = False
        except Exception:  # with nothing to beat, the job saves too much and loses nothing
            self.bests.start_from([])
            self._are_bests_in_doubt = True
        if self.unsaved and self.unsaved.step <= step:
            self.bests.enter(self.unsaved.scalars)

    def _load(self, at_most: int | None) -> Snapshot | None:
        """The newest good one."""
        if (held := self.unsaved) and at_most is not None and held.step <= at_most:
            specs = [spec_of(leaf, leaf.sharding) for leaf in held.leaves]
            leaves = copy_to_devices(held.leaves, specs)
            return replace(held, leaves=leaves, metrics=dict(held.metrics))
        if self._store is None:
            return None
        like = self._skeleton.fill(self._specs)
        retries = self._retries(f"the checkpoints in {self._workdir}")
        found = self._store.resume(like, at_most, self._check_members, retries.wait)
        if found is None:
            return None
        record = Record(**found.record)  # which may be of a start with other hyperparameters
        leaves = self._hyperparameters.applied_to(found.leaves, vars(record))
        return Snapshot.of(found.step, leaves, record)

    def _retries(self, what: str) -> ReadRetries:
        return ReadRetries(what, functools.partial(self._begin_outage, self.newest))

    def _begin_outage(self, step: int, error: BaseException) -> Outage:
        return Outage(step, error, time.monotonic() - self._began, self._clock)

    def _check_members(self, record: Json) -> None:
        saved = population_in(record)
        require_same(saved.configs if saved else (), self._members, str(self._workdir))

    # Saving

    def save(self, snapshot: Snapshot, *, is_target: bool) -> None:
        """Starts a save. On return the leaves may be donated."""
        if self.outage and self.newest != snapshot.step:
            self._are_bests_in_doubt = True  # it may have been the best
            self._tell(
                "The checkpoint of step %d is given up for that of step %d.",
                self.newest,
                snapshot.step,
            )
        self.bests.enter(snapshot.scalars)
        has_none = self._target is None or (self.outage and self._target == self.newest)
        if is_target or has_none or not self._may_roll_back:
            self._target = snapshot.step
        self.is_behind, self.newest = False, snapshot.step
        target = None if self._target == snapshot.step else self._target
        record = replace(self.with_directions(snapshot.record), rollback_to=target)
        self._start(replace(snapshot, metrics=dict(snapshot.metrics), record=record))

    def with_directions(self, record: Record) -> Record:
        directions = self.bests.directions
        return replace(record, best=dict(directions.kept), directions=dict(directions.sure))

    def save_again(self) -> None:
        """Starts to save what is `unsaved`. If there is nothing, it gives up and raises."""
        if self.unsaved is None:
            self._give_up()
        else:
            self._start(self.unsaved)

    @property
    def is_saving(self) -> bool:
        """Whether a save has begun that is not concluded."""
        return self._saving is not None

    @property
    def needs_attention(self) -> bool:
        """Whether there is news of a save, or it is time to try one again. It never waits."""
        if save := self._store and self._store.in_flight:
            return self._lock.is_lost or bool(save.error or (self.outage and save.done.is_set()))
        return self._lock.is_lost or bool(self.outage and self.outage.is_due)

    def wait(self) -> SaveOutcome:
        """For the save in flight. What all processes make of it goes to `conclude`."""
        save = self._store.join() if self._store and self._saving else None
        if save is None or self._saving is None or save.error is None:
            return SaveOutcome.SAVED
        self._error = save.error
        self.unsaved = None if save.copy is None else replace(self._saving, leaves=save.copy)
        is_hopeless = self._is_last_try or not save.may_succeed_later
        return SaveOutcome.HOPELESS if is_hopeless else SaveOutcome.FAILED

    def conclude(self, outcome: int, *, all_hold: bool) -> None:
        """Raises if it is hopeless. `all_hold`: every process has what is `unsaved`."""
        if self._store is None or self._saving is None:
            return
        step, self._saving = self._saving.step, None
        self.unsaved = self.unsaved if all_hold else None
        if outcome == SaveOutcome.SAVED:
            if self.outage:
                self._tell("Storage works again: the checkpoint of step %d is saved.", step)
            if self._are_bests_in_doubt:
                self.recall_bests(step)
            self.outage = None
        elif self.outage:
            self.outage.go_on(self._error)
        else:
            self.outage = self._begin_outage(step, self._error)
            if outcome == SaveOutcome.FAILED:
                failure, secs = self._store.failure(step, self._error), self.outage.patience
                self._tell("%s\nThe job goes on, and tries again for %.0f s.", failure, secs)
        if outcome == SaveOutcome.HOPELESS:
            self._give_up()

    def wait_for_last(self) -> None:
        """For a job that can no longer agree on anything. Raises if its last save has failed."""
        is_saved = self.wait() is SaveOutcome.SAVED
        self.conclude(SaveOutcome.SAVED if is_saved else SaveOutcome.HOPELESS, all_hold=False)
        if self.outage:
            self._give_up()

    def close(self) -> None:
        self.unsaved = None
        if self._store is not None:
            self._store.cancel()

    def _start(self, snapshot: Snapshot) -> None:
        assert self._store is not None
        state, record = self._skeleton.fill(snapshot.leaves), vars(snapshot.record)
        job = Description.from_json(snapshot.record.job)
        keep = functools.partial(self._keep, self._target, job.changed_at if job else [])
        self._is_last_try, self.unsaved = bool(self.outage and self.outage.is_over), None
        try:
            self._store.save(snapshot.step, state, record, metrics=snapshot.scalars, keep=keep)
        finally:  # a second Ctrl-C may come while the leaves leave the devices
            self._saving = replace(snapshot, leaves=[]) if self._store.in_flight else None

    def _give_up(self) -> None:
        assert self._store and self.outage
        outage, self.outage, self.unsaved = self.outage, None, None
        raise self._store.failure(outage.step, outage.error)

    def _keep(
        self, target: int | None, changed_at: Sequence[int], checkpoints: Sequence[CheckpointInfo]
    ) -> Collection[int]:
        kept = self._retentions.choose(checkpoints, self.bests.by_rule(checkpoints))
        kept.update(changed_at)
        # All that would count after a rollback stays too.
        earlier = [each for each in checkpoints if target is not None and each.step <= target]
        kept.update(each.step for each in earlier[-1:])
        return kept | self.bests.among(checkpoints) | self.bests.among(earlier)

    def _tell(self, message: str, *arguments: object) -> None:
        if jax.process_index() == 0:
            logger.warning(message, *arguments)
