"""All that a job decides about its checkpoints: saves and their retries, retention, and reads.

All processes make the same calls, and learn together how each save went. A failed one is tried
again at a pause, and not by the saving thread, since all must start a save together.
"""

import enum
import functools
import importlib
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import jax
from etils import epath

from jaxhooks.checkpointing import recovery
from jaxhooks.checkpointing.bests import Bests, scalars_of
from jaxhooks.checkpointing.outage import Outage, ReadRetries
from jaxhooks.checkpointing.retention import Kept, Pruning, Retentions, Rule
from jaxhooks.checkpointing.store import (
    CheckpointInfo,
    CheckpointStore,
    RecordCheck,
    StorageError,
)
from jaxhooks.devices.transfers import copy_to_devices
from jaxhooks.engine.control import Control
from jaxhooks.engine.stepper import Stepper
from jaxhooks.errors import CheckpointError, ReplayError, RetentionError
from jaxhooks.goal import Directions
from jaxhooks.notices import notice
from jaxhooks.population.members import population_in, require_same
from jaxhooks.programs.hyperparameters import Hyperparameters
from jaxhooks.programs.snapshots import Record, Snapshot, no_leaves
from jaxhooks.protocol.requests import AttentionRequest, SaveRequest
from jaxhooks.protocol.views import Stopwatch
from jaxhooks.trees import Leaves, spec_of
from jaxhooks.workdir.lock import WorkdirLock

# Gives the snapshot to save, whose leaves are only lent, or None if the state is not fit for that.
MakeSnapshot = Callable[[], Snapshot | None]


class SaveOutcome(enum.IntEnum):
    """How a save ended. The job takes the worst outcome of any process."""

    SAVED = enum.auto()
    FAILED = enum.auto()
    HOPELESS = enum.auto()


class Checkpointer:
    """A job's checkpoints. Without a workdir it finds none.

    Attributes:
        has_unsaved_work: something has changed since the last regular checkpoint.
        is_saving_for_recovery: the save that is being started, or the last, is a recovery save.
        newest: the step that was last saved or resumed from.
        protected: steps whose checkpoints stay, whatever the retentions say.
    """

    def __init__(
        self,
        workdir: epath.Path | None,
        lock: WorkdirLock,
        stepper: Stepper,
        hyperparameters: Hyperparameters,
        *,
        control: Control,
        stopwatch: Stopwatch,
        may_roll_back: bool,
    ) -> None:
        settings = stepper.blueprint.settings
        self.has_unsaved_work = True
        self.is_saving_for_recovery = False
        self.newest = -1
        self.protected: Collection[int] = ()
        self.bests = Bests(len(settings.members or ()))
        self._workdir = workdir
        self._lock = lock
        self._store = None
        if workdir is not None:
            self._store = CheckpointStore(workdir, lock, has_members=bool(settings.members))
        self._retentions = Retentions(workdir, lock)
        self._stepper = stepper
        self._signature = stepper.blueprint.saved_signature
        self._members = settings.members or ()
        self._hyperparameters = hyperparameters
        self._control = control
        self._stopwatch = stopwatch
        self._clock = settings.clock
        self._began = time.monotonic()

        self._recovery: recovery.RecoveryTimer | None = None
        self._earlier_wait: float | None = None  # for a save of the last start
        self._may_roll_back = may_roll_back
        self._rollback_target: int | None = None
        self._in_flight: Snapshot | None = None  # without its leaves
        self._failed: Snapshot | None = None  # what the last save did not store, if the host has it
        self._outage: Outage | None = None  # from a failed save until a good one
        self._error: BaseException = CheckpointError("another process failed to write its part")
        self._is_last_try = False
        self._are_bests_in_doubt = False  # until they are read again, after the next good save

    @property
    def saves_at_ends(self) -> bool:
        """With no retention, only what is asked for is saved, and all of it is kept."""
        return bool(self._retentions)

    def add_retention(self, retention: Rule) -> None:
        self._retentions.add(retention)

    def add_recovery_saves(self) -> None:
        assert self._workdir is not None
        self._recovery = recovery.RecoveryTimer(
            self._workdir, self._signature.specs, self._earlier_wait
        )

    def protect(self, steps: Collection[int]) -> None:
        self.protected = steps

    def mark_unsaved(self) -> None:
        self.has_unsaved_work = True

    # Saving

    def prepare(self) -> None:
        """Imports Orbax, which the first save would otherwise make training wait for."""
        importlib.import_module("jaxhooks.checkpointing.saving")

    def request_what_is_due(self) -> None:
        """Asks for a pause if there is news of a save, or it is time for one. It never waits."""
        control, stepper = self._control, self._stepper
        if self.needs_attention:
            control.request(AttentionRequest())
        elif self._recovery and stepper.has_trained and control.is_chief and not self._outage:
            save = self._store and self._store.in_flight
            is_free = stepper.runner.step != self.newest and (not save or save.done.is_set())
            if is_free and self._recovery.rings(control.now):
                control.request(SaveRequest(is_target=False, is_regular=False))

    def save(self, make_snapshot: MakeSnapshot, *, is_stopping: bool, is_regular: bool) -> bool:
        """Starts to save what `make_snapshot` gives, and returns whether it has.

        A checkpoint that has failed goes first, since a rollback may need it.
        """
        self.prepare()
        self.wait_for_save_in_flight()
        if self._outage and not is_regular:  # the retries come first
            return False
        while self._failed and self._outage:
            self._start_again()
            self.wait_for_save_in_flight()
            if not (is_stopping and self._failed) or self._wait_for_storage():
                break
        return self._save_new(make_snapshot, is_regular=is_regular)

    def wait_until_saved(self, make_snapshot: MakeSnapshot) -> None:
        """Returns when the last save is committed, or has failed for good."""
        self.wait_for_save_in_flight()
        while self._outage:
            self._retry(make_snapshot, is_last=self._wait_for_storage())
            self.wait_for_save_in_flight()

    def retry_if_due(self, make_snapshot: MakeSnapshot) -> None:
        """Tries a failed save again if it is time to, in a job that trains on."""
        if self._outage is None:
            return
        is_due = self._control.is_so_anywhere("the time to save again", self.needs_attention)
        if is_due and self._in_flight is None:
            self._retry(make_snapshot, is_last=self._agree_on_last_try())

    @property
    def needs_attention(self) -> bool:
        """Whether there is news of a save, or it is time to try one again. It never waits."""
        if self._lock.is_lost:
            return True
        if save := self._store and self._store.in_flight:
            return bool(save.error or (self._outage and save.done.is_set()))
        return bool(self._outage and self._outage.is_due)

    def wait_for_save_in_flight(self) -> None:
        """Waits for the save in flight. Afterwards all processes know how it went."""
        control = self._control
        with self._stopwatch("saving", "waiting for a checkpoint to be committed"):
            outcome = self._wait()
        least, most = control.agree("the outcome of a save", outcome, bool(self._failed))
        with control.failing_on_error(may_save=False):
            self._record_outcome(most[0], all_hold_a_copy=bool(least[1]))
        if most[0] == SaveOutcome.HOPELESS:
            control.agree("a save that is given up")

    def wait_for_last(self) -> None:
        """For a job that can no longer agree on anything. Raises if its last save has failed."""
        outcome = self._wait()
        if outcome == SaveOutcome.FAILED and not self.is_saving_for_recovery:
            outcome = SaveOutcome.HOPELESS
        self._record_outcome(outcome, all_hold_a_copy=False)
        if self._outage:
            self._give_up()

    def close(self) -> None:
        self._failed = None
        if self._store is not None:
            self._store.cancel()

    def with_directions(self, record: Record) -> Record:
        directions = self.bests.directions
        return record | {"best": dict(directions.kept), "directions": dict(directions.sure)}

    def _retry(self, make_snapshot: MakeSnapshot, *, is_last: bool) -> None:
        """Saves the same step if the host still has it, but the last try is for the newest."""
        needs_new = not self._failed or (is_last and self.has_unsaved_work)
        if not (needs_new and self._save_new(make_snapshot)):
            self._start_again()

    def _save_new(self, make_snapshot: MakeSnapshot, *, is_regular: bool = True) -> bool:
        control = self._control
        began = control.now
        self.is_saving_for_recovery = not is_regular
        snapshot = make_snapshot()
        if snapshot is None:
            return False
        step = snapshot.step
        if is_regular:
            self._note_regular_save(snapshot)
        self.newest = step
        target = None if self._rollback_target == step else self._rollback_target
        record = self.with_directions(snapshot.record) | {"rollback_to": target}
        if self._recovery:
            record["save_wait"] = self._recovery.wait_secs
        metrics = dict(snapshot.metrics)
        snapshot = replace(snapshot, metrics=metrics, record=record, is_recovery=not is_regular)
        with self._stopwatch("saving", f"saving step {step}"):
            with control.failing_on_error(may_save=False):
                self._start(snapshot)
            control.agree("the start of a save")
        if self._recovery:
            self._recovery.note_save(began, control.now)
        return control.decision.may_save

    def _note_regular_save(self, snapshot: Snapshot) -> None:
        step = snapshot.step
        if self._outage and self.newest != step:
            self._are_bests_in_doubt = True  # it may have been the best
            given_up = f"The checkpoint of step {self.newest} is given up for that of step {step}."
            notice("save-failed", given_up)
        self.bests.enter(_scalars(snapshot))
        if self._is_rollback_target():
            self._rollback_target = step
        self.has_unsaved_work = False

    def _is_rollback_target(self) -> bool:
        """A save that an interruption has forced becomes the target only if there is no other."""
        asked, target = self._control.decision.save, self._rollback_target
        has_none = target is None or (self._outage and target == self.newest)
        if has_none or not self._may_roll_back or self._stepper.stop_reason in ("steps", "data"):
            return True
        return asked is not None and asked.is_target

    def _start_again(self) -> None:
        """Starts to save what has failed. If the host no longer has that, the job fails."""
        control = self._control
        with self._stopwatch("saving", "saving again"), control.failing_on_error(may_save=False):
            if self._failed is None:
                self._give_up()
            else:
                self._start(self._failed)
        control.agree("another try of a save")

    def _start(self, snapshot: Snapshot) -> None:
        """On return the snapshot's leaves have left the devices, and may be donated."""
        assert self._store is not None
        state, scalars = self._signature.skeleton.fill(snapshot.load()), _scalars(snapshot)
        pruning = self._pruning(CheckpointInfo(snapshot.step, scalars, snapshot.is_recovery))
        self._is_last_try = bool(self._outage and self._outage.is_over)
        self._failed = None
        try:
            self._store.save(
                snapshot.step,
                state,
                snapshot.record,
                metrics=scalars,
                keep=pruning,
                thin=pruning.thinning if pruning else None,
                is_recovery=snapshot.is_recovery,
            )
        finally:  # a second Ctrl-C may come while the leaves leave the devices
            self._in_flight = replace(snapshot, load=no_leaves) if self._store.in_flight else None

    def _wait(self) -> SaveOutcome:
        """The outcome of the save in flight, on this process."""
        save = self._store.join() if self._store and self._in_flight else None
        if save is None or self._in_flight is None or save.error is None:
            return SaveOutcome.SAVED
        self._error, copy = save.error, save.copy
        self._failed = None if copy is None else replace(self._in_flight, load=lambda: copy)
        is_hopeless = self._is_last_try or not save.may_succeed_later
        return SaveOutcome.HOPELESS if is_hopeless else SaveOutcome.FAILED

    def _record_outcome(self, outcome: int, *, all_hold_a_copy: bool) -> None:
        """Takes the job's outcome of the save in flight, and raises if that is hopeless."""
        if self._store is None or self._in_flight is None:
            return
        step = self._in_flight.step
        is_recovery = self._in_flight.is_recovery
        self._in_flight = None
        if not all_hold_a_copy:
            self._failed = None
        if outcome == SaveOutcome.SAVED:
            if self._outage:
                text = f"Storage works again: the checkpoint of step {step} is saved."
                notice("save-failed", text)
            if self._are_bests_in_doubt:
                self.recall_bests(step)
            self._outage = None
        elif is_recovery and outcome == SaveOutcome.FAILED:  # the next one is its retry
            failure = self._store.failure(step, self._error)
            text = f"{failure}\nIt was a recovery save, and the job goes on."
            notice("save-failed", text, once=True, about="recovery saves")
        elif self._outage:
            self._outage.go_on(self._error)
        else:
            self._outage = self._begin_outage(step, self._error)
            if outcome == SaveOutcome.FAILED:
                failure, secs = self._store.failure(step, self._error), self._outage.patience
                notice(
                    "save-failed", f"{failure}\nThe job goes on, and tries again for {secs:.0f} s."
                )
        if outcome == SaveOutcome.HOPELESS:
            self._give_up()

    def _wait_for_storage(self) -> bool:
        """Waits until it is time for the next try, and returns whether that is the last."""
        assert self._outage is not None
        with self._stopwatch("saving", "waiting for storage to work again"):
            self._outage.sleep_until_due()
        return self._agree_on_last_try()

    def _agree_on_last_try(self) -> bool:
        is_over = self._outage is not None and self._outage.is_over
        return self._control.is_so_anywhere("the last try of a save", is_over)

    def _begin_outage(self, step: int, error: BaseException) -> Outage:
        return Outage(step, error, time.monotonic() - self._began, self._clock)

    def _give_up(self) -> None:
        assert self._store and self._outage
        outage = self._outage
        self._outage = None
        self._failed = None
        raise self._store.failure(outage.step, outage.error)

    # Which stay

    def is_new_best(self, scalars: Mapping[str, float]) -> bool:
        return self.saves_at_ends and self.bests.enter(scalars)

    def recall_bests(self, step: int) -> None:
        """Only the chief's metrics are saved, so only it judges them."""
        if self._retentions.honours_earlier_starts:
            self.bests.follow_earlier_goals()
        if not (self.bests and self._store and self._control.is_chief):
            return
        try:
            self._lock.require()
            self.bests.start_from(_regular(self._store.listed(step)))
            self._are_bests_in_doubt = False
        except Exception:  # with nothing to beat, the job saves too much and loses nothing
            self.bests.start_from([])
            self._are_bests_in_doubt = True
        if self._failed and self._failed.step <= step and not self._failed.is_recovery:
            self.bests.enter(_scalars(self._failed))

    def _pruning(self, new: CheckpointInfo) -> Pruning | None:
        """What to delete once `new` is durable. Hooks choose now, and not on the saving thread."""
        assert self._store is not None
        if not self._control.is_chief:
            return None
        try:
            known = [*self._store.known_before(new.step), new]
            surplus = self._surplus_recovery_saves(known)
            if new.is_recovery:
                return Pruning(doomed=surplus)
            checkpoints = _regular(known)
            needed = {*map(Kept, self.protected), *self.bests.among(checkpoints)}
            if self._rollback_target is not None:
                needed |= self.bests.after_rollback(checkpoints, self._rollback_target)
            pruning = self._retentions.choose(checkpoints, self.bests.by_rule(checkpoints), needed)
            return replace(pruning, doomed={*pruning.doomed, *surplus})
        except RetentionError as error:
            return Pruning(error=error)
        except Exception:  # storage is failing, which the save will find too
            return None

    def _surplus_recovery_saves(self, known: Sequence[CheckpointInfo]) -> set[int]:
        """A job that makes none keeps none of an earlier start's."""
        steps = [each.step for each in known if each.is_recovery]
        kept = steps[-recovery.KEPT :] if self._recovery else []
        return {*steps} - {*kept, *self.protected}

    # Reading

    def resume(self, before_read: RecordCheck) -> Snapshot | None:
        snapshot = self._load(at_most=None, before_read=before_read)
        if snapshot is not None:
            target = snapshot.record["rollback_to"]
            self.has_unsaved_work = snapshot.is_recovery
            self.newest = snapshot.step
            self._earlier_wait = snapshot.record["save_wait"]
            self._rollback_target = snapshot.step if target is None else target
            self.bests.inherit(Directions.of(snapshot.record))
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
                self.bests.inherit(Directions.of(snapshot.record).for_fork())
                return snapshot

    def read_for_rollback(self, before: int) -> Snapshot:
        """The newest checkpoint before that step that is regular, and no interruption's."""
        snapshot, target = None, self._rollback_target
        if target is not None:
            try:
                snapshot = self._load(at_most=min(target, before - 1), only_regular=True)
            except StorageError:
                raise
            except CheckpointError:
                pass  # a later one is better than none
        snapshot = snapshot or self._load(at_most=before - 1)
        if snapshot is None:
            raise ReplayError("there is no checkpoint to roll back to")
        self._rollback_target = snapshot.step
        self.recall_bests(snapshot.step)
        return snapshot

    def leaves_at(self, step: int) -> Leaves:
        """Those of exactly that checkpoint, for a replay."""
        try:
            found = self._load(at_most=step)
        except StorageError as error:
            raise ReplayError(f"the checkpoint of step {step} cannot be read") from error
        if found is None or found.step != step:
            raise ReplayError(f"the checkpoint of step {step} is gone")
        return found.load()

    def _load(
        self,
        at_most: int | None,
        *,
        only_regular: bool = False,
        before_read: RecordCheck = lambda record: None,
    ) -> Snapshot | None:
        """The newest good one, which may be one that has failed and that the host still has."""
        held = self._failed
        if held and held.is_recovery and only_regular:
            held = None
        if held and at_most is not None and held.step <= at_most:
            specs = [spec_of(leaf, leaf.sharding) for leaf in held.load()]
            leaves = copy_to_devices(held.load(), specs)
            return replace(held, load=lambda: leaves, metrics=dict(held.metrics))
        if self._store is None:
            return None

        def check(record: Record) -> None:
            saved = population_in(record)
            require_same(saved.given if saved else (), self._members, str(self._workdir))
            before_read(record)

        like = self._signature.skeleton.fill(self._signature.specs)
        retries = self._retries(f"the checkpoints in {self._workdir}")
        found = self._store.resume(like, at_most, check, retries.wait, only_regular=only_regular)
        if found is None:
            return None
        snapshot = Snapshot.of_checkpoint(found.step, found.leaves, found.record)
        # It may be of a start with other hyperparameters.
        leaves = self._hyperparameters.applied_to(found.leaves, snapshot.record)
        return replace(snapshot, load=lambda: leaves, is_recovery=found.is_recovery)

    def _retries(self, what: str) -> ReadRetries:
        return ReadRetries(what, functools.partial(self._begin_outage, self.newest))


def _regular(checkpoints: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
    return [each for each in checkpoints if not each.is_recovery]


def _scalars(snapshot: Snapshot) -> dict[str, float]:
    """The metrics by which retention judges it."""
    return scalars_of(snapshot.metrics, population_in(snapshot.record), snapshot.step)
