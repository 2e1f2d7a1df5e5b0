"""Where a job is, and how it gets to an earlier step.

A replay loads a snapshot and runs forward with the job's own programs, so it gets the same bits. On
its way it applies the journal's events. No hook sees its steps.
"""

import contextlib
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxhooks.data.blocks import Block
from jaxhooks.devices.finite import FiniteCheck
from jaxhooks.devices.host_copy import kept_on_host
from jaxhooks.devices.transfers import copy_to_devices
from jaxhooks.engine.control import Control
from jaxhooks.engine.hook_set import HookSet
from jaxhooks.engine.journal import (
    ChangedMembers,
    Event,
    Journal,
    SetHookStates,
    SetValues,
    SkippedBatches,
)
from jaxhooks.engine.stepper import Stepper
from jaxhooks.errors import ReplayError
from jaxhooks.population.status import Status
from jaxhooks.programs.runner import FinishedRun
from jaxhooks.programs.snapshots import Snapshot, no_leaves
from jaxhooks.programs.tracing import StepCall, StepSignature
from jaxhooks.trees import Leaves, bytes_a_device

SMALL_STATE_BYTES = 32 << 20  # on a device
KEPT_BATCH_BYTES = 256 << 20  # of a source that cannot be read again
_BATCH_OVERHEAD_BYTES = 1024

# Copies are spaced at a hundred times a cautious guess of their cost.
_SECS_A_LEAF = 100 * 200e-6
_SECS_A_BYTE = 100 / 1e9
_LEAST_SECS = 1.0

_EARLIER_SNAPSHOTS = 2  # one of them may be replaced before the pause that a hook has asked for
_COMPARED_RUNS = 3  # a difference lasts, so the runs just before a halt show it
_NOT_REPRODUCIBLE = "training is not reproducible"


def bytes_of_copies(signature: StepSignature, *, looks_back: bool) -> int:
    """The most that a job's snapshots take of each device's memory."""
    nbytes = bytes_a_device(signature.specs)
    copies = 2 + looks_back * (_EARLIER_SNAPSHOTS + 1)
    return copies * nbytes if nbytes <= SMALL_STATE_BYTES else 0


class Timeline:
    """Keeps snapshots of good states and the batches since them, within a budget.

    Attributes:
        step, metrics: the last step that hooks have been told of. The runner may be ahead of it.
        delivered: the run that ends there.
        halted_at: the step of each halt so far. A replay's device stands still there too.
        may_replay: whether anything may need a replay, and so snapshots.
    """

    def __init__(
        self,
        stepper: Stepper,
        status: Status,
        hooks: HookSet,
        control: Control,
        *,
        may_replay: bool,
        looks_back: bool,
    ) -> None:
        self.step = 0
        self.metrics: dict[str, Any] = {}
        self.delivered: FinishedRun | None = None
        self.halted_at: list[int] = []
        self.may_replay = False
        self.journal = Journal()
        self.recent_runs: deque[FinishedRun] = deque(maxlen=_COMPARED_RUNS)
        self.stepper = stepper
        self._runner = stepper.runner
        self._batches = stepper.batches
        self._status = status
        self._hooks = hooks
        self._control = control

        specs = stepper.runner.signature.specs
        nbytes = bytes_a_device(specs)
        self._is_small = nbytes <= SMALL_STATE_BYTES
        self._takes_copies = self._is_small
        self._copy_secs = max(_LEAST_SECS, len(specs) * _SECS_A_LEAF + nbytes * _SECS_A_BYTE)
        self._next_copy: float | None = None
        self._good: Snapshot | None = None
        self._owes_snapshot = False  # after a change of members, which no replay here passes
        self._earlier: deque[Snapshot] = deque(maxlen=looks_back * _EARLIER_SNAPSHOTS)
        # A copy counts only once its step is delivered without a halt, and it proves finite.
        self._candidate: tuple[Snapshot, FiniteCheck] | None = None
        if may_replay:
            self.allow_replays()

    def start_from(self, snapshot: Snapshot) -> None:
        """Has training go on from there, as after a resume, a fork or a rollback."""
        self._good = None
        self._earlier.clear()
        self.stepper.load(snapshot)
        self.step = snapshot.step
        self.metrics = snapshot.metrics

    def set_visible_step(self, step: int, metrics: dict[str, Any]) -> None:
        """Makes that the step which hooks see. The runner stays where it is."""
        self.step = step
        self.metrics = metrics

    def forget_runs(self) -> None:
        """After a halt, the next run need not follow the last."""
        self.delivered = None
        self.recent_runs.clear()

    # Changes of course

    def apply_and_record(self, event: Event) -> None:
        """Changes the job's course where the runner is, and writes that to the journal."""
        self.apply(event)
        forgotten = self.journal.add(event)
        oldest = next(iter(self._earlier), self._good)
        is_lost = forgotten is not None and oldest is not None and oldest.step <= forgotten
        if isinstance(event, SetValues) and not is_lost:
            self._next_copy = -math.inf
        else:  # a replay within the job could not take these back
            self.forget_snapshots()
            self._owes_snapshot |= isinstance(event, ChangedMembers)

    def apply(self, event: Event) -> None:
        """Does what an event says, in a job or in its replay."""
        match event:
            case SkippedBatches(_, batches):
                self.stepper.skip_to(batches)
            case SetValues(_, values):
                self._runner.set_values(values)
            case ChangedMembers(_, changes):
                self._status.change(changes, self.metrics)
            case SetHookStates(_, states):
                self._hooks.set_states(states)

    # Snapshots

    def allow_replays(self) -> None:
        self.may_replay = True
        self._batches.remember_batches()

    def set_replay_start(self, load: Callable[[], Leaves]) -> None:
        """The state is good now, and `load` can make it again."""
        self._make_newest_good(self.snapshot(load, self.metrics))
        self._candidate = None

    def set_replay_start_on_host(self) -> None:
        """The state is good now. The devices may have no room for a copy."""
        self._good = None  # frees the last one first
        self.set_replay_start(kept_on_host(self._runner.leaves))

    def pin(self) -> int:
        """As `set_replay_start_on_host`, and no copy takes its place.

        Returns for how many steps the batches since then are sure to be at hand.
        """
        self.allow_replays()
        self._takes_copies = False
        self.set_replay_start_on_host()
        if self._batches.is_seekable:
            return sys.maxsize
        nbytes = max((layout.nbytes for layout in self._runner.programs.ready), default=0)
        return max(1, KEPT_BATCH_BYTES // (nbytes + _BATCH_OVERHEAD_BYTES))

    def forget_snapshots(self) -> None:
        """The state is no longer what a replay from an earlier one would give."""
        self._good = None
        self._earlier.clear()
        self.drop_candidate()
        self._next_copy = -math.inf

    def drop_candidate(self) -> None:
        """A step has failed, perhaps before the newest copy was made."""
        self._candidate = None

    def before_run(self, now: float) -> None:
        """Copies a small state, if it is time to."""
        if self._owes_snapshot and self.may_replay:
            self.set_replay_start_on_host()
            self._next_copy = now + self._copy_secs
        if not (self.may_replay and self._takes_copies) or self._candidate:
            return
        if self._next_copy is None:
            self._next_copy = now + self._copy_secs
        if now >= self._next_copy or (self._kept_bytes(self._good) or 0) > KEPT_BATCH_BYTES // 3:
            specs = self._runner.signature.specs
            copy = copy_to_devices(self._runner.leaves, specs)
            snapshot = self.snapshot(lambda: copy_to_devices(copy, specs), self.metrics)
            self._candidate = snapshot, self._runner.check_finite(copy)
            self._next_copy = now + self._copy_secs

    def mark_delivered(self, run: FinishedRun) -> None:
        """No step before `run` has halted, so what came before those can go."""
        self.recent_runs.append(run)
        if self._candidate:
            self.confirm(run.first - 1)
        keep_from = run.first - 1 + self._batches.position - self._runner.step
        for snapshot in (*self._earlier, self._good):
            kept = self._kept_bytes(snapshot)
            if kept is not None and kept <= KEPT_BATCH_BYTES:
                assert snapshot and snapshot.position
                keep_from = min(keep_from, snapshot.position.batches)
        self._batches.drop_before(keep_from)
        self.delivered = run
        self.set_visible_step(run.last, run.metrics_at(run.last))

    def confirm(self, step: int) -> None:
        """No step up to `step`, whose metrics it has, has halted or raised."""
        if not self._candidate or self._candidate[0].step > step:
            return
        snapshot, check = self._candidate
        self._candidate = None
        if snapshot.step == step:  # it was made before its step's metrics were read
            snapshot = replace(snapshot, metrics=self.metrics)
        if not check.non_finite():
            self._make_newest_good(snapshot)

    def snapshot(self, load: Callable[[], Leaves], metrics: dict[str, Any]) -> Snapshot:
        """Of where the runner and the batches are, for a replay."""
        changes = self.journal.of_kind(SetValues)
        return Snapshot(
            self._runner.step,
            load,
            dict(metrics),
            self._batches.resume_point(),
            bytes_used=self._batches.bytes_used,
            last_change=changes[-1] if changes else None,
        )

    def _make_newest_good(self, snapshot: Snapshot) -> None:
        if self._good and self._good.step < snapshot.step:
            self._earlier.append(self._good)
        self._good = snapshot
        self._owes_snapshot = False

    def _kept_bytes(self, snapshot: Snapshot | None) -> int | None:
        """The size of the batches since then. None if they need not be kept, or are gone."""
        batches, position = self._batches, snapshot and snapshot.position
        if batches.is_seekable or not (self.may_replay and snapshot and position):
            return None
        if not batches.holds(position):
            return None
        count = batches.position - position.batches
        return batches.bytes_used - snapshot.bytes_used + count * _BATCH_OVERHEAD_BYTES

    # Replays

    def replay(
        self,
        steps: range,
        time_limit: float | None = None,
        *,
        member: int | None = None,
        is_optional: bool = True,
    ) -> "Replay":
        """One that can take those `steps`, or if no snapshot is so early, the last of them."""
        self._control.agree("the start of a replay")  # and so on the time
        batches = self._batches
        snapshots = [each for each in (*self._earlier, self._good) if each]
        at_hand = [s for s in snapshots if batches.is_seekable or self._kept_bytes(s) is not None]
        snapshots = [each for each in at_hand or snapshots if each.step < steps[-1]]
        if not snapshots:
            raise ReplayError(
                "a hook has changed the state, or what it feeds, since the last checkpoint"
            )
        early_enough = [each for each in snapshots if each.step < steps[0]]
        return Replay(
            self,
            self._control,
            early_enough[-1] if early_enough else snapshots[0],
            last_step=steps[-1],
            time_limit=time_limit or math.inf,
            member=member,
            is_optional=is_optional,
        )

    @contextlib.contextmanager
    def visit(self) -> Iterator[None]:
        """After the block, which may replay, the runner and the batches are where they were."""
        position = self._batches.resume_point()
        try:
            with self._runner.set_aside(on_host=not self._is_small):
                yield
        finally:
            self._batches.seek(position)


class Replay:
    """Takes all processes through earlier steps together, up to `last_step`.

    Attributes:
        metrics: those of the step that it has reached.
        mismatch: the first thing that was seen to differ from the first time, in words.

    Args:
        member: the only one whose state and metrics matter, in a population.
        is_optional: it gives way to a signal or a failure, since no save depends on it.
    """

    def __init__(
        self,
        timeline: Timeline,
        control: Control,
        start: Snapshot,
        *,
        last_step: int,
        time_limit: float,
        member: int | None,
        is_optional: bool,
    ) -> None:
        self.metrics: dict[str, Any] = {}
        self.mismatch = ""
        self._timeline = timeline
        self._stepper = timeline.stepper
        self._runner = timeline.stepper.runner
        self._batches = timeline.stepper.batches
        self._control = control
        self._start = start
        self._has_started = False
        self._last_step = last_step
        self._halts = {*timeline.halted_at, last_step}
        self._changes = {event.step: event for event in timeline.journal.of_kind(SetValues)}
        self._first_runs = tuple(timeline.recent_runs)
        self._began = control.now
        self._time_limit = time_limit
        self._member = member
        self._is_optional = is_optional

    @property
    def first_step(self) -> int:
        """The first that it can take."""
        return self._start.step + 1

    def seek(self, step: int) -> None:
        """Leaves the runner with the state after that step, and the batches after its own."""
        runner = self._runner
        if not self._has_started or runner.step > step:
            self._stepper.load(self._start)
            self.metrics = dict(self._start.metrics)
            self._has_started = True
            self._follow_journal()
        while runner.step < step:
            block, ready = self._agree_on_batches()
            stop = min([step, *(at for at in (*self._halts, *self._changes) if at > runner.step)])
            most = min(runner.programs.ready[block.layout].most_steps, self._stepper.pace.length)
            trouble = self._take_steps(block, min(ready, stop - runner.step, most))
            if self._control.is_so_anywhere("a replayed error", trouble is not None):
                raise ReplayError(trouble or "replayed, a step raises on another process")
            self._follow_journal()

    def bisect(self, is_bad: Callable[[], bool]) -> int:
        """Seeks the last step before `last_step` after which the state is not bad, and returns it.

        It looks in long strides and then step by step. It starts anew from the end of each good
        stride, so a bad state costs only its own stride again.
        """
        good, bad = self._start.step, self._last_step
        for stride in (math.isqrt(bad - good), 1):
            while good + stride < bad:
                self.seek(good + stride)
                if is_bad():
                    bad = good + stride
                    continue
                good += stride
                if stride > 1:
                    self.start_here()
        return good

    def next_call(self) -> StepCall:
        return self._stepper.next_call(self._agree_on_batches()[0])

    def start_here(self) -> None:
        """No earlier step will be sought."""
        self._start = self._timeline.snapshot(no_leaves, self.metrics)  # frees the last copy
        self._start = replace(
            self._start,
            load=kept_on_host(self._runner.leaves),
            last_change=self._changes.get(self._runner.step),
        )

    def is_non_finite(self) -> bool:
        members = None if self._member is None else [self._member]
        return bool(self._runner.check_finite(members=members).non_finite())

    def note(self, difference: str) -> None:
        self.mismatch = self.mismatch or f"{_NOT_REPRODUCIBLE}: the second time, {difference}"

    def _follow_journal(self) -> None:
        event = self._changes.get(self._runner.step)
        if event is not None:
            self._timeline.apply(event.since(self._start.last_change))

    def _agree_on_batches(self) -> tuple[Block, int]:
        control = self._control
        while True:
            block, ready = self._offer()
            ready = control.agree("the batches of a replay", ready).low[0]
            if self._is_optional and (control.decision.failure or control.decision.signal):
                raise ReplayError("the job was told to stop")
            if ready < 0:
                raise ReplayError(f"{_NOT_REPRODUCIBLE}: `batches` gave others the second time")
            if control.now - self._began > self._time_limit:
                raise ReplayError(f"replaying took longer than the {self._time_limit:g} s allowed")
            if block and not block.is_intact():
                raise ReplayError("a batch was donated or deleted after its step")
            if block and ready:
                return block, ready

    def _offer(self) -> tuple[Block | None, int]:
        """The next block and its ready batches, or -1 if they are not those of the first time."""
        left = self._last_step - self._runner.step
        block, ready, has_ended = self._batches.offer(left)
        if has_ended or (block and block.layout not in self._runner.programs.ready):
            return block, -1
        if block and self._batches.are_others(block, min(ready, left)):
            if self._is_optional:
                return block, -1
            self.note("`batches` gave others")  # but training needs a state to go on from
        return block, ready

    def _take_steps(self, block: Block, count: int) -> str | None:
        """Returns what one of them raised, in words, if one did."""
        runner, batches = self._runner, self._batches
        if self._stepper.dispatch(block, count) is None:
            raise ReplayError("a hook failed to feed a step again")
        runner.end_run()
        try:
            run = runner.collect()
        except Exception as error:
            if not runner.can_go_on_after(error):
                raise
            return f"{_NOT_REPRODUCIBLE}: replayed, it raises {type(error).__name__}: {error}"
        if run.halted_by:
            if run.last not in self._halts:
                raise ReplayError(f"{_NOT_REPRODUCIBLE}: replayed, it halts at step {run.last}")
            runner.load(runner.leaves, runner.step)  # goes on, as it did then
        self.metrics = run.metrics_at(run.last)
        for first_run in self._first_runs:
            if difference := _first_difference(first_run, run, self._member):
                self.note(difference)
        if batches.is_seekable:
            batches.drop_before(batches.position - 1)
        return None


def _first_difference(old: FinishedRun, new: FinishedRun, member: int | None) -> str | None:
    """In words, among the metrics of the steps that both runs have."""
    first, last = max(old.first, new.first), min(old.last, new.last)
    differences = []
    for name in old.metrics.keys() & new.metrics.keys() if first <= last else ():
        was = old.metrics[name][first - old.first : last + 1 - old.first]
        now = new.metrics[name][first - new.first : last + 1 - new.first]
        if member is not None:
            was, now = was[:, member], now[:, member]
        places = np.argwhere((was != now) & ((was == was) | (now == now)))  # NaN equals NaN here
        if len(places):
            place = tuple(places[0])
            differences.append((first + place[0], name, str(now[place]), str(was[place])))
    if not differences:
        return None
    step, name, value, before = min(differences)
    return f"the metric {name!r} of step {step} is {value} and not {before}"
