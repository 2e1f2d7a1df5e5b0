"""Steps that have failed, from when the job learns of them until it can go on."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from etils import epath

from jaxhooks.checkpointing.failed_steps import keep_failed_step
from jaxhooks.data.blocks import Block
from jaxhooks.data.positions import Position
from jaxhooks.devices.host_copy import kept_on_host
from jaxhooks.engine.control import Control
from jaxhooks.engine.hook_set import HookSet
from jaxhooks.engine.planner import NEVER
from jaxhooks.engine.timeline import Replay, Timeline
from jaxhooks.errors import NanLossDuringTrainingError, ReplayError, summary_of
from jaxhooks.notices import notice
from jaxhooks.population.status import Status
from jaxhooks.programs.callbacks import CallbackError
from jaxhooks.programs.snapshots import Snapshot
from jaxhooks.programs.tracing import StepCall
from jaxhooks.protocol.requests import RaisedRequest, StopRequest
from jaxhooks.protocol.views import Halt, Stopwatch
from jaxhooks.trees import Leaves
from jaxhooks.workdir.lock import WorkdirLock


class Halted(Exception):
    """Ends a pause that has found a failure.

    The next turn serves the halt, and the pause then starts again. So its stages must be safe to
    repeat.
    """


class Halts:
    """The halts that wait for hooks, and what those hooks can do about them.

    A lone job's failure and a member's take the same way: `begin`, `serving`, `end` and
    `retire_or_raise`. Only a lone job's stops the runs in flight, and may leave it at an earlier
    step.

    Attributes:
        waiting: the halts that the next pause serves. One of the whole job goes alone, and first.
        requester: the hook that has asked for the whole job's halt, if one has.
        is_rolled_back: a hook has rolled back from it.
    """

    def __init__(
        self,
        timeline: Timeline,
        status: Status,
        *,
        hooks: HookSet,
        control: Control,
        stopwatch: Stopwatch,
    ) -> None:
        self.waiting: list[Halt] = []
        self.requester: int | None = None
        self.is_rolled_back = False
        self._timeline = timeline
        self._stepper = timeline.stepper
        self._runner = timeline.stepper.runner
        self._status = status
        self._hooks = hooks
        self._control = control
        self._stopwatch = stopwatch
        self._served: Halt | None = None
        self._last_served_at: int | None = None  # until the next run
        self._after_halt = Position()
        self._is_state_stale = False  # the device has run past the halt, or has no state

    # Their beginning

    def begin(self, halts: Sequence[Halt], requester: int | None = None) -> None:
        self._timeline.drop_candidate()
        for halt in halts:
            if halt.member is not None:
                self.waiting.append(halt)
            elif not self.stops_whole_job:
                self._stop_whole_job(halt, requester)

    def begin_if_asked(self, before: int = NEVER) -> bool:
        """Begins the halt that a hook has asked for, if that is of a step `before` that one."""
        request, timeline = self._control.take_halt(), self._timeline
        if request is None or request.step >= before:
            return False
        assert timeline.delivered is not None
        timeline.set_visible_step(request.step, timeline.delivered.metrics_at(request.step))
        self.begin([Halt(request.step, reason=request.reason)], request.hook)
        return True

    def check_finite(self, *, saving: bool) -> bool:
        """For a state that is not finite, raises `Halted`, or returns False if no hook can act."""
        with self._stopwatch("saving", "checking that the state is finite"):
            failures = self._status.non_finite_states()
        if not failures:
            return True
        decision = self._control.decision
        is_guarded = saving or self._hooks.overriding["on_halt"]
        asked_to_stop_here = self._timeline.step == self._last_served_at and decision.stop_reason
        # A rollback from here would skip fewer batches than that of an uninterrupted job.
        is_cut_short = decision.failure or (decision.signal and self._hooks.may_roll_back)
        others_go_on = failures[0].member is not None
        if others_go_on or (is_guarded and not (is_cut_short or asked_to_stop_here)):
            self.begin(failures)
            raise Halted
        notice("non-finite", f"{failures[0]}{' This state is not saved.' if saving else ''}")
        return False

    def stop_those_asked(self) -> bool:
        """Stops the members that hooks have named, and returns whether there were any.

        One whose state is not finite fails first, so it may raise `Halted`.
        """
        control, status = self._control, self._status
        status.note_metrics(self._timeline.metrics)
        stops = control.decision.member_stops
        if not stops:
            return False
        if failures := status.non_finite_states({stop.member for stop in stops}):
            self.begin(failures)
            raise Halted
        status.stop(control.take_member_stops())
        self.stop_if_none_is_left()
        control.agree("stopped members")
        return True

    def stop_if_none_is_left(self) -> None:
        if reason := self._status.stop_reason:
            self._control.request(StopRequest(reason))

    def before_run(self) -> None:
        self._last_served_at = None

    def _stop_whole_job(self, halt: Halt, requester: int | None) -> None:
        runner = self._runner
        self.waiting.insert(0, halt)
        self.requester = requester
        self._after_halt = self._stepper.batches.resume_point(steps_ago=runner.step - halt.step)
        self._timeline.halted_at.append(halt.step)
        self._is_state_stale = True
        stood_still = halt.metrics and all(each.halts for each in runner.programs.ready.values())
        if stood_still or runner.step == halt.step:
            self._go_on_with(runner.leaves, halt.step)
        runner.forget_runs()

    # Serving them

    @property
    def stops_whole_job(self) -> bool:
        return bool(self.waiting) and self.waiting[0].member is None

    @property
    def next_to_serve(self) -> list[Halt]:
        return self.waiting[:1] if self.stops_whole_job else list(self.waiting)

    @contextlib.contextmanager
    def serving(self, halt: Halt) -> Iterator[None]:
        """Makes it `halt`, for the hooks that are called in the block."""
        self._served = halt
        try:
            yield
        finally:
            self._served = None

    @property
    def halt(self) -> Halt:
        if self._served is None:
            raise RuntimeError("Training has not halted. Use this in on_halt.")
        return self._served

    def end(self) -> None:
        """Leaves the job fit to go on after `next_to_serve`."""
        if not self.stops_whole_job:
            self.waiting.clear()
            return
        self.recompute_halted_state()
        self._last_served_at = self.waiting.pop(0).step
        self.requester = None
        self.is_rolled_back = False
        self._timeline.forget_runs()

    def retire_or_raise(self, served: Sequence[Halt], *, is_handled: bool) -> None:
        """Retires the members that have failed. Raises if the whole job cannot go on."""
        halt, control = served[0], self._control
        if halt.member is not None:
            if error := self._status.retire(served):
                control.fail(error, may_save=False)
            else:
                self.stop_if_none_is_left()
            control.agree("retired members")
            return
        must_be_mended = halt.leaves and not control.decision.stops
        if not is_handled or (must_be_mended and self._runner.check_finite().non_finite()):
            raise NanLossDuringTrainingError(str(halt), halt.step)

    def undo_after(self, step: int) -> None:
        """Forgets the failures of members at later steps."""
        self._status.undo([halt for halt in self.waiting if halt.step > step])
        self.waiting = [halt for halt in self.waiting if halt.step <= step]

    # What hooks can do

    def recompute_halted_state(self) -> None:
        """If the device has run past a halt, that takes a replay. So it is done only on demand."""
        if not self._is_state_stale:
            return
        step = self.waiting[0].step
        replay = self._timeline.replay(range(step + 1, step + 2), is_optional=False)
        replay.seek(step)
        if replay.mismatch:
            notice("replay-differs", f"Training goes on from a replay, but {replay.mismatch}.")
        self._go_on_with(self._runner.leaves, step)

    def replace_state(self, leaves: Leaves) -> None:
        if self._is_state_stale:
            self._go_on_with(leaves, self.waiting[0].step)
        else:
            self._runner.load(leaves, self._runner.step)

    @property
    def has_state(self) -> bool:
        """Whether the runner's state is that of the timeline's step."""
        return not self._is_state_stale

    def rewind(self, time_limit: float | None) -> StepCall:
        """Replays to just before the first step that went bad, and returns that step."""
        member = self.halt.member
        if member is not None:
            with self._timeline.visit():
                return self._status.alone(self._seek_last_good(time_limit).next_call(), member)
        replay = self._seek_last_good(time_limit)
        call = replay.next_call()
        self._is_state_stale = False
        self._timeline.set_visible_step(self._runner.step, replay.metrics)
        return call

    def look_back(
        self, steps: Sequence[int], look: Callable[[StepCall], None], time_limit: float | None
    ) -> None:
        timeline, member = self._timeline, self._served.member if self._served else None
        with self._stopwatch("hooks", f"replaying step {max(steps)}"), timeline.visit():
            replay = timeline.replay(range(min(steps), max(steps) + 1), time_limit, member=member)
            steps = [step for step in steps if step >= replay.first_step]
            if steps != sorted(steps):
                replay.seek(min(steps) - 1)
                replay.start_here()
            for step in steps:
                replay.seek(step - 1)
                look(replay.next_call())

    def roll_back(self, read: Callable[[], Snapshot]) -> Snapshot:
        """Goes on from the checkpoint that `read` gives, with the batch after the halt."""
        self._runner.unload()  # there may be no room for two states
        self._is_state_stale = True
        snapshot = replace(read(), position=self._after_halt)
        self._timeline.start_from(snapshot)
        self._is_state_stale = False
        self.is_rolled_back = True
        return snapshot

    def _seek_last_good(self, time_limit: float | None) -> Replay:
        halt = self.halt
        with self._stopwatch("hooks", f"replaying the steps before step {halt.step}"):
            steps = range(halt.step, halt.step + 1)
            replay = self._timeline.replay(steps, time_limit, member=halt.member)
            self._is_state_stale = halt.member is None
            good = replay.bisect(replay.is_non_finite)
            if good + 1 == halt.step:
                replay.seek(halt.step)  # to see whether the same happens again
                if halt.leaves and not replay.is_non_finite():
                    replay.note(f"the state of step {halt.step} is finite")
            replay.seek(good)
        self._served = replace(halt, mismatch=replay.mismatch)
        return replay

    def _go_on_with(self, leaves: Leaves, step: int) -> None:
        """Has training go on at `step`, with the batch after the halt."""
        self._stepper.load(Snapshot(step, lambda: leaves, {}, self._after_halt))
        self._is_state_stale = False


class FailingStepSearch:
    """Finds out which step has raised on the devices, and ends the job with its error.

    The job goes back to before the suspects, and takes them in shorter runs until one is left. If
    that step raises only in some members, those fail and the job goes on.

    Attributes:
        suspects: the steps that were in flight. It is empty unless one has raised.
    """

    def __init__(
        self,
        timeline: Timeline,
        halts: Halts,
        status: Status,
        *,
        control: Control,
        lock: WorkdirLock,
        workdir: epath.Path | None,
    ) -> None:
        self.suspects = range(0)
        self._error: Exception | None = None
        self._timeline = timeline
        self._runner = timeline.stepper.runner
        self._halts = halts
        self._status = status
        self._control = control
        self._lock = lock
        self._workdir = workdir

    def report(self, error: Exception) -> None:
        """Tells all processes that a step in flight has raised, if they can still listen."""
        if not self._runner.can_go_on_after(error):
            error.add_note(_culprit(self._in_flight()))
            raise error
        self._control.request(RaisedRequest())

    def begin(self, error: Exception | None, after: int) -> None:
        """A step `after` that one has raised. `error` is None on a process that has not seen it."""
        self._timeline.set_visible_step(after, self._timeline.metrics)
        self._error = error
        self.suspects = self._in_flight()
        self._timeline.confirm(after)
        self._halts.begin([Halt(after)])

    @property
    def has_halted(self) -> bool:
        """Whether the halt that is next is its own, which names no cause."""
        halt = self._halts.waiting[0]
        return not (halt.metrics or halt.leaves or halt.reason) and self._halts.requester is None

    def return_to_first_suspect(self) -> bool:
        """Goes to the step before the suspects. If it cannot, the job fails."""
        try:
            if not self._timeline.may_replay:
                raise ReplayError("the job has no workdir")
            self._halts.end()
        except ReplayError as error:
            self.fail_job(f"Training cannot go back, because {error}.", may_save=False)
            return False
        # It will have to come back here. But the search for a NaN needs a snapshot from before it.
        if len(self.suspects) > 1 and not self._runner.check_finite().non_finite():
            self._timeline.set_replay_start_on_host()
        return True

    def longest_run(self) -> int:
        """No run goes past the suspects, as a `Loop` may have no batch with which to end it."""
        run = self._runner.open_run
        left = self.suspects.stop - (run.first if run else self._runner.step + 1)
        return max(1, min(math.isqrt(len(self.suspects)), left))

    def blame_next_step(self, block: Block) -> None:
        stepper = self._timeline.stepper
        if stepper.blueprint.settings.members and (failures := self._members_that_raise(block)):
            self.forget()
            self._halts.begin(failures)
            return
        outcome = f"Training went back to step {self._runner.step}."
        call = None if stepper.blueprint.settings.members else stepper.agreed_call(block)
        if call:
            is_lost = self._control.is_so_anywhere("a lost workdir", not self._lock.may_write())
            workdir = None if is_lost else self._workdir
            outcome += f" {keep_failed_step(workdir, call, self._runner.constants())}"
        self.fail_job(outcome)

    def _members_that_raise(self, block: Block) -> list[Halt]:
        stepper, runner, control = self._timeline.stepper, self._runner, self._control
        has_callbacks = runner.programs.ready[block.layout].traced.trap is not None
        feeds = stepper.feeds_for(block, 1) if has_callbacks else None
        if feeds is None:
            return []
        step, load = runner.step, kept_on_host(runner.leaves)

        def error_of_next_step() -> str | None:
            runner.unload()
            runner.load(load(), step)
            own, _ = stepper.agree_on_batches()  # which follow the members, if each has its own
            while own is None and not control.decision.failure:
                own, _ = stepper.agree_on_batches()
            runner.dispatch(own or block, stepper.batches.position, 1, feeds)
            runner.end_run()
            error = None
            try:
                runner.collect()
            except CallbackError as raised:
                error = raised.headline
            if control.is_so_anywhere("an error in some members", error is not None):
                return error or "an error on another process"
            return None

        with runner.set_aside(on_host=False):
            errors = self._status.members_with(error_of_next_step)
        return self._status.failures_for(errors, step + 1, "it")

    def fail_job(self, outcome: str, *, may_save: bool = True) -> None:
        """Fails with the error, and a note that names the step and says what became of the job."""
        error, note = self._error, f"{_culprit(self.suspects)} {outcome}".rstrip()
        self.forget()
        if error is not None:
            error.add_note(note)
            self._control.fail(error, may_save=may_save)
        self._control.agree("a step's error")

    def give_way_to_nan(self) -> None:
        """A NaN came before the error, and is its likely cause. If it is not, the error recurs."""
        if self._error is not None:
            first_line = summary_of(self._error).splitlines()[0]
            text = f"After a NaN or an infinity, a step raised {first_line}"
            notice("non-finite", text, on_every_process=True)
        self.forget()

    def forget(self) -> None:
        self._error = None
        self.suspects = range(0)

    def _in_flight(self) -> range:
        return range(self._timeline.step + 1, self._runner.step + 1)


def _culprit(suspects: range) -> str:
    first, last = suspects[0], suspects[-1]
    steps = f"Step {first}" if first == last else f"One of the steps {first} to {last}"
    return f"{steps} raised this."
