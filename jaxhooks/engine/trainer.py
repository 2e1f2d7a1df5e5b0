"""The order of events in a job. Start at `Trainer.advance`.

Every process makes the same calls of `_agree` in the same order, and acts only on what they return.
That holds in its subclasses too, and in the procedures to which it leaves a part of the order.
"""

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from jaxhooks.checkpointing.store import Retention
from jaxhooks.data.blocks import Block
from jaxhooks.data.stream import NO_OFFER
from jaxhooks.engine.assembly import Parts
from jaxhooks.engine.blaming import Blaming
from jaxhooks.engine.feeding import Feeding
from jaxhooks.engine.forks import Fork, take_over
from jaxhooks.engine.notices import (
    check_idle_settings,
    refuse_idle_fork,
    warn_of_likely_mistakes,
    warn_of_no_step,
)
from jaxhooks.engine.planner import NEVER
from jaxhooks.engine.records import Record, Snapshot
from jaxhooks.engine.replaying import Replaying
from jaxhooks.engine.result import Ending, Result
from jaxhooks.engine.retrying import Retrying
from jaxhooks.engine.shield import shield_for
from jaxhooks.errors import NanLossDuringTrainingError
from jaxhooks.log import logger
from jaxhooks.members import Population
from jaxhooks.programs.forked_optimizers import ForkedOptimizers
from jaxhooks.programs.runner import FinishedRun, RunInFlight
from jaxhooks.programs.state import InitialState
from jaxhooks.programs.strategies import Guards
from jaxhooks.programs.tracing import StepCall, StepSignature, TracedStep
from jaxhooks.protocol.hook import Context
from jaxhooks.protocol.requests import (
    AttentionRequest,
    Request,
    SaveRequest,
    StopRequest,
    UndoableRequest,
)
from jaxhooks.protocol.schedule import Schedule, in_steps
from jaxhooks.protocol.views import Activity, Halt, Program
from jaxhooks.trees import PyTree

_AUTO_RUN_BYTES = 32 << 20  # of batches: two runs are in flight, and hold theirs
_FIXED_RUN_BYTES = 256 << 20
_RUN_METRIC_BYTES = 16 << 20


class Phase(enum.IntEnum):
    STARTING = enum.auto()
    TRAINING = enum.auto()
    HALTED = enum.auto()  # the next pause serves `Recovery.halt`
    STOPPED = enum.auto()  # with the state of `step`
    BROKEN = enum.auto()  # by an error that has left no state to trust
    CLOSED = enum.auto()


class Trainer:
    """Tells the parts of a job what to do, and when.

    Attributes:
        step, metrics: the last step that hooks have been told of. The runner may be ahead of it.
        delivered: the run that ends there.
        is_resumed: it goes on from an earlier start, its own or a parent's.
        shielded: gives the context in which the trainer must work.
    """

    def __init__(self, parts: Parts) -> None:
        self.phase = Phase.STARTING
        self.step = 0
        self.metrics: dict[str, Any] = {}
        self.delivered: FinishedRun | None = None
        self.is_resumed = self._is_fork = self._has_trained = False
        self.settings, self.workdir = parts.blueprint.settings, parts.workdir
        self.runner, self.summaries = parts.runner, parts.summaries
        self.is_chief, self.activity = parts.control.is_chief, Activity(parts.stopwatch)
        self._blueprint, self._batches, self._hooks = parts.blueprint, parts.batches, parts.hooks
        self._control, self._planner, self._pace = parts.control, parts.planner, parts.pace
        self._checkpointer, self._recovery = parts.checkpointer, parts.recovery
        self._changes, self._records, self.lock = parts.changes, parts.records, parts.lock
        self._hyperparameters = parts.hyperparameters
        self._optimizers: ForkedOptimizers | None = None  # until they are checked
        self._peers, self._fates, self._course = parts.peers, parts.fates, parts.course
        self._agree, self._is_so_anywhere = parts.agreement.reach, parts.agreement.is_so_anywhere
        self._feeding, self._retrying = Feeding(parts), Retrying(parts)
        self._replaying = Replaying(parts, self._feeding)
        self._blaming = Blaming(parts, self._feeding, self._replaying)
        self._doing, self._clock = parts.stopwatch, self.settings.clock
        self._contexts = [Context(self, hook) for hook in range(len(parts.hooks.keys))]
        self.shielded = shield_for(self.runner.signature.mesh)

    # The loop

    def train(self) -> None:
        while self.phase < Phase.STOPPED:
            self.advance()

    def advance(self) -> None:
        """Takes one turn. Runs are read a run late, so that the device never waits for a hook."""
        try:
            block, ready = (None, 0) if self._must_pause() else self._agree_on_batches()
            if self._must_pause():
                self._deliver_all()
                with self._feeding.holding_the_loader():
                    self._pause()
            elif block is None:
                self._deliver_while_starved()
            elif block.layout not in self.runner.programs.ready:
                self._compile(block)
            elif len(self._blaming.suspects) == 1:
                self._check_finite(saving=False)  # a NaN comes first, and clears the suspects
                if self._blaming.suspects:
                    self._blaming.blame_next_step(block)
            elif self._planner.next_inspection <= self.runner.step + 1:
                self._deliver_all()
                with self._feeding.holding_the_loader():
                    self._inspect(block)
            else:
                self._dispatch(block, ready)
                self._deliver(keep=0 if self._blaming.suspects else 1)
                if self._timer_rings_in_newest_run():
                    self._deliver(keep=0)  # so that the timed hook can have its state
        except BaseException:  # what leaves the state usable is a request, and does not get here
            self.phase = Phase.BROKEN
            raise

    def _must_pause(self) -> bool:
        return (
            self.runner.step >= self._planner.next_pause
            or self._batches.position == self._batches.ends_at
            or self._control.decision.wants_pause
            or self.phase is Phase.HALTED
        )

    def _pause(self) -> None:
        """The device waits. Afterwards the job goes on, has stopped, or has a halt to serve."""
        with self._doing("hooks", "serving a pause"):
            if self.phase is Phase.HALTED:
                self._serve_halt()
                return
            self._look_for_trouble()
            self._retire_members()
            self._call_due_hooks()
            self._stop_members()
            if self.ends_in_order:  # perhaps only since one of them asked
                self._call_due_hooks()
                self._stop_members()

            stopping, checkpointer = self.stop_reason is not None, self._checkpointer
            wanted = self._control.decision.save or (stopping and checkpointer.saves_at_ends)
            if wanted and checkpointer.is_behind and self._may_save():
                self._save(stopping)
            elif stopping and checkpointer.is_behind and not self._control.decision.failure:
                self._check_finite(saving=False)
            elif self._retrying.is_due():
                self._try_to_save_again(is_last=self._retrying.is_last_try())
            if stopping and self.phase is Phase.TRAINING:
                self._insist_on_save()
            if self.phase is Phase.TRAINING:  # else the save is owed, should a hook mend the state
                self._control.clear_save()
                self.phase = Phase.STOPPED if stopping else Phase.TRAINING
            self._planner.end_pause(self._control.now)

    def _look_for_trouble(self) -> None:
        control = self._control
        with control.failing_on_error(may_save=False):
            if control.decision.may_save:
                self.lock.refuse_if_lost()
            if self.is_resumed and self.ends_in_order and not self._has_trained:
                self._judge_idle_start()
        if self._blaming.suspects and self.stop_reason is not None:
            self._blaming.conclude(f"Training stopped at step {self.step}, before it was found.")
        has_news = control.take_attention() and self._checkpointer.needs_attention
        if self._is_so_anywhere(has_news):
            self._retrying.learn_of_save()

    def _judge_idle_start(self) -> None:
        if self._is_fork:
            refuse_idle_fork(self.step, self.last_step, self.stop_reason, self._batches)
        else:
            self.lock.mark_idle()
            self._changes.on_idle_start(self.last_step)

    @property
    def stop_reason(self) -> str | None:
        """Why training is to stop after the steps that are dispatched, if it is."""
        last_step = self._planner.last_step
        if reason := self._control.decision.reason_to_stop:
            return reason
        if last_step is not None and self.runner.step >= last_step:
            return "steps"
        return "data" if self._batches.position == self._batches.ends_at else None

    @property
    def ends_in_order(self) -> bool:
        decision = self._control.decision
        return not (decision.failure or decision.signal or self.stop_reason is None)

    @property
    def can_resume(self) -> bool:
        """Whether a stop is saved where the next start will look."""
        return self.settings.workdir is not None and self._checkpointer.saves_at_ends

    @property
    def _has_checkpoint(self) -> bool:
        """Whether this start began from one of its own."""
        return self.is_resumed and not self._is_fork

    def _call_all(self, method: str) -> None:
        if self._hooks.overriding[method]:
            self._hooks.call_all(method, self._contexts)
            self._agree()

    # Batches

    def _agree_on_batches(self) -> tuple[Block | None, int]:
        """The next block, and how many of its batches all processes have ready."""
        step, last_step, offer = self.runner.step, self._planner.last_step, NO_OFFER
        try:
            offer = self._batches.offer(None if last_step is None else last_step - step, self._wait)
            if offer.block and offer.block.overflows:
                ready = self.runner.steps_that_fit(offer.block, self._batches.position, offer.ready)
                offer = offer._replace(ready=ready)
        except BaseException as error:
            self._control.fail(error)
        if self._checkpointer.needs_attention:
            self._control.request(AttentionRequest())
        if self._doing.kind != "stepping":
            self._doing.switch("stepping", "dispatching steps")
        span = self._agree() if self._control.is_alone else self._agree(*offer.numbers)
        if span.low and not self._control.decision.failure:
            try:
                offer = self._batches.in_common(offer, span, self._peers, step)
            except ValueError as error:
                self._control.fail(error)
                return None, 0
        if offer.has_ended:
            self._batches.end_here()
        return (offer.block, offer.ready) if offer.ready else (None, 0)

    def _wait(self) -> None:
        if self.runner.is_busy():
            self._doing.switch("stepping", "dispatching steps")
        else:
            self._doing.switch("data", "waiting for a batch")

    # Compiling and dispatching

    def _compile(self, block: Block) -> None:
        runner, control = self.runner, self._control
        with self._doing("compiling", "compiling the step"), self._feeding.holding_the_loader():
            with control.failing_on_error():
                traced, strategy = self._blueprint.trace(block.layout, runner.step + 1)
                self._promote(traced.signature)
                if not runner.programs.ready:
                    check_idle_settings(traced, self._blueprint, is_resumed=self.is_resumed)
                self._check_optimizers(traced)
                if traced.trap:
                    self._recovery.begin_to_keep_points()
                self._changes.on_trace(traced, block)
                shown = Program(traced, strategy, runner.programs, len(self.population or ()))
                self._hooks.call_all("on_compile", self._contexts, shown)
                if control.error is None:
                    guards = self._hooks.checked_guards(traced.metrics, runner.unwatched)
                    self._note_guards(guards)
                    runner.programs.compile(self._blueprint.program(traced, strategy, guards))
                    warn_of_likely_mistakes([*runner.programs.ready.values()], self._blueprint)
            if self._checkpointer.saves_at_ends and not (self._has_checkpoint or self._has_trained):
                control.request(SaveRequest())  # only now, so a wrong state leaves no checkpoint
            self._agree()
        if self.stop_reason is None:
            self.summaries.confirm_start()

    def _check_optimizers(self, traced: TracedStep) -> None:
        optimizers, self._optimizers = self._optimizers, None
        if optimizers:
            optimizers.check(traced, self.runner.state_leaves)

    def _note_guards(self, guards: Guards) -> None:
        if self._fates:
            self._fates.watch(guards.halt_on)
        if guards.skip_on:
            names = self.runner.signature.leaf_names
            self._course.skip(guards.skip_on, (names[index] for index in guards.unwatched))

    def _promote(self, signature: StepSignature) -> None:
        if signature is not self.runner.signature:
            self.runner.promote(signature)
            self._blueprint = replace(self._blueprint, signature=signature)

    def _inspect(self, block: Block) -> None:
        if self._must_pause():
            return
        for hook in self._planner.take_inspection(self.step + 1):
            if call := self._feeding.agreed_call(block):
                self._hooks.call(hook, "before_step", self._contexts, call)

    def _dispatch(self, block: Block, ready: int) -> None:
        """Starts as much of the current run as the block allows."""
        runner, now = self.runner, self._control.now
        program = runner.programs.ready[block.layout]
        if runner.open_run and runner.open_run.program is not program:
            runner.end_run()
        first = runner.open_run.first if runner.open_run else runner.step + 1
        last = self._planner.end_of_run(first, runner.step + 1, self._pace.length)
        if self._blaming.suspects:
            last = min(last, self._blaming.end_of_run(first))
        count = min(ready, last - runner.step, program.most_steps)
        feeds = self._feeding.of_dispatches(program, count)
        if feeds is None:
            return
        if runner.open_run is None:
            self._recovery.before_run(now, self.metrics)
        run = runner.dispatch(block, self._batches.position, count, feeds, now)
        self._batches.advance(block, count)
        self._checkpointer.fall_behind()
        self._has_trained = True
        if run.has_raised:
            self._control.request(AttentionRequest())
        if runner.step == last or self._is_long(run, now):
            runner.end_run()

    def _is_long(self, run: RunInFlight, now: float) -> bool:
        if run.metric_bytes >= _RUN_METRIC_BYTES:
            return True
        if self._planner.steps_per_run is None:
            return run.nbytes >= _AUTO_RUN_BYTES or now - run.began > self._pace.run_secs
        return run.nbytes >= _FIXED_RUN_BYTES

    def _timer_rings_in_newest_run(self) -> bool:
        runner, deadline = self.runner, self._planner.next_deadline
        if deadline == math.inf or runner.open_run or not runner.ended_runs:
            return False
        secs = runner.ended_runs[0].steps * self._pace.step_secs
        if secs == math.inf and self._blueprint.is_pushed:  # `Loop` does not wait on a guess
            secs = 0.0
        return self._control.now + secs >= deadline

    # Delivery

    def _deliver(self, *, keep: int) -> None:
        while len(self.runner.ended_runs) > keep:
            self._deliver_oldest()

    def _deliver_while_starved(self) -> None:
        """A batch that is late must not hold back the metrics of those before it."""
        if self._planner.steps_per_run is None:
            self.runner.end_run()
        self._deliver(keep=0)

    def _deliver_all(self) -> None:
        """Waits for the device. Afterwards all that `after_run` has asked for is agreed."""
        self.runner.end_run()
        self._deliver(keep=0)
        self._agree()
        self._halt_if_asked()

    def _deliver_oldest(self) -> None:
        runner, control = self.runner, self._control
        oldest, previous, asked = runner.ended_runs[0], self.step, self._clock()
        run = error = None
        with self._doing("stepping", "waiting for the device"):
            try:
                run = runner.collect()
                self.step = run.last
            except Exception as raised:
                error = raised
                self._blaming.report(error, previous + 1)
        self._agree()
        has_raised = control.take_raised()
        if control.decision.halt and self._halt_if_asked():
            return
        if run is None or has_raised:
            self._halt_before_suspects(error, previous)
            return
        self._recovery.passed(previous, self.metrics, run)
        self.summaries.hold()  # each hook goes through the run's steps, and trackers cannot go back
        if self._fates and self._fates.observe(run):
            self._recovery.drop_candidate()
            control.request(AttentionRequest())
        self.delivered, self.metrics = run, run.metrics_at(run.last)
        self._pace.observe(oldest.steps, oldest.began, control.now)

        later = runner.ended_runs[0] if runner.ended_runs else runner.open_run
        # The time that it took to dispatch a later run is that run's.
        finished_at = later.began + self._clock() - asked if later else control.now
        newest = later is None and not run.halted_by
        final = newest and self.ends_in_order
        due = self._planner.take_due(run.first, run.last, control.now, newest=newest, final=final)
        with self._feeding.holding_the_loader():
            self._hooks.deliver(self._contexts, run, finished_at, due)
        self.summaries.release()
        if not control.is_alone:
            self._look_for_straggler()

        if run.halted_by:
            self._agree()
            if not self._halt_if_asked(before=run.last):
                self._halt(Halt(run.last, {name: self.metrics[name] for name in run.halted_by}))
        elif self._blaming.suspects and run.last >= self._blaming.suspects[-1]:
            self._blaming.conclude(
                "The second time it raised nothing, so it may be a passing fault."
            )

    def _look_for_straggler(self, *, is_last_look: bool = False) -> None:
        if found := self._control.stragglers.find(is_last_look=is_last_look):
            point = {"hosts/slowest": found.process, "hosts/waiting": found.share}
            self.summaries.writer("train").scalars(self.step, point)

    # Hooks and saves at a pause

    def _call_due_hooks(self) -> None:
        planner, control = self._planner, self._control
        due = planner.take_pause(self.step, final=self.ends_in_order)
        if not due or (control.decision.failure and not control.decision.may_save):
            return
        before = dict(self.metrics)
        with self.summaries.noting_scalars() as logged:
            for hook in self._hooks.pause(due, self._contexts, can_resume=self.can_resume):
                planner.pause_at(hook, self.step, cause=self.step)  # for the resume
        self._hooks.call_all("after_pause", self._contexts)
        added = self._records.note_added_metrics(self.step, before, self.metrics, logged)
        if self.is_chief and self._checkpointer.is_new_best(added):
            control.request(SaveRequest())
        if self._has_trained:
            self._checkpointer.fall_behind()
        self._agree()
        if set(due) & set(self._hooks.overriding["feed"]):
            self._recovery.forget_points()  # it may feed earlier steps differently from now on

    def _may_save(self) -> bool:
        """After a failure the last good step is saved, if this start has done any."""
        decision = self._control.decision
        return decision.may_save and (self._has_trained or not decision.failure)

    def _save(self, stopping: bool) -> None:
        self._retrying.settle_earlier_save(is_stopping=stopping)
        frees_from_parent = self._is_fork and not self._has_trained
        must_wait = frees_from_parent or self._hooks.overriding["after_save"]
        if self._may_save() and self._take_checkpoint() and must_wait:
            self._insist_on_save()
            if self._control.decision.may_save and self.phase is Phase.TRAINING:
                self._call_all("after_save")

    def _take_checkpoint(self) -> bool:
        """Whether its save has begun."""
        control = self._control
        self._call_all("before_save")
        self._stop_members()
        if not self._check_finite(saving=True):
            return False
        with self._doing("saving", f"saving step {self.step}"):
            record = self._records.take(self.step, self.metrics, is_finished=self.ends_in_order)
            self._peers.post("positions", record.data[0])
            self._agree()
            if not self._may_save():
                return False
            if self.is_chief:  # which alone writes the record
                record = replace(record, data=self._peers.posts("positions"))
            self.summaries.flush()  # so that no curve is behind the checkpoint
            snapshot = Snapshot(self.step, self.runner.state_leaves(), self.metrics, record)
            asked, is_complete = control.decision.save, self.stop_reason in ("steps", "data")
            is_target = is_complete or (asked is not None and asked.is_target)
            with control.failing_on_error(may_save=False):
                self._checkpointer.save(snapshot, is_target=is_target)
            self._agree()
        if control.decision.may_save:
            self._mark_checkpoint()
        return control.decision.may_save

    def _insist_on_save(self) -> None:
        """Returns when the last save is committed or has failed for good, or training halts."""
        for is_last in self._retrying.tries():
            self._try_to_save_again(is_last=is_last)
            if self.phase is Phase.HALTED:
                return

    def _try_to_save_again(self, *, is_last: bool) -> None:
        """The same checkpoint if the host still has it, but the last try is for the newest step."""
        can_take = self.phase is not Phase.BROKEN and self._may_save()
        needs_new = not self._checkpointer.unsaved or (is_last and self._checkpointer.is_behind)
        if needs_new and can_take and self._take_checkpoint():
            return
        if self.phase is not Phase.HALTED:
            self._retrying.save_unsaved()

    def _check_finite(self, *, saving: bool) -> bool:
        """If the state is not, training halts, unless that would tell nobody anything new."""
        with self._doing("saving", "checking that the state is finite"):
            if self._fates:
                self._fates.look_at_states()
                self._retire_members()
                return self._control.decision.may_save
            spoiled = self.runner.check_finite().spoiled()
        if not spoiled:
            return True
        names, decision = self.runner.signature.leaf_names, self._control.decision
        halt = Halt(self.step, leaves=tuple(names[index] for index in spoiled))
        guarded = saving or self._hooks.overriding["on_halt"]
        asked_to_stop_here = self.step == self._recovery.served_at and decision.stop_reason
        # A rollback from here would skip fewer batches than that of an uninterrupted job.
        is_cut_short = decision.failure or (decision.signal and self._hooks.may_roll_back)
        if guarded and not (is_cut_short or asked_to_stop_here):
            self._halt(halt)
        else:
            logger.warning("%s%s", halt, " This state is not saved." if saving else "")
        return False

    def _take_over(self, snapshot: Snapshot, *, but: int | None = None) -> None:
        """Goes on from the checkpoint that the runner has. The hook `but` keeps its state."""
        self.step, self.metrics = snapshot.step, snapshot.metrics
        self._records.give_back(snapshot, but=but)

    def _mark_checkpoint(self) -> None:
        reload = functools.partial(self._checkpointer.reload, self.step)
        self._recovery.set_point(reload, self.metrics)

    # Members

    def _retire_members(self) -> None:
        """Lets hooks look at each that has failed, and goes on without them."""
        fates, control = self._fates, self._control
        if fates is None or not fates.unserved:
            return
        self._blaming.give_way_to_nan()
        for halt in fates.unserved:
            with self._recovery.serving_member(halt):
                self._call_handlers(self._hooks.handlers_of(halt, None))
        if error := fates.retire():
            control.fail(error, may_save=False)
        elif reason := fates.stop_reason:
            control.request(StopRequest(reason))
        self._agree()

    def _stop_members(self) -> None:
        if (fates := self._fates) is None:
            return
        fates.note(self.metrics)
        if stops := self._control.take_member_stops():
            fates.look_at_states({stop.member for stop in stops})
            self._retire_members()
            fates.stop(stops)
            self._checkpointer.fall_behind()
            if reason := fates.stop_reason:
                self._control.request(StopRequest(reason))
            self._agree()

    # Halts

    def _halt(self, halt: Halt, requester: int | None = None) -> None:
        if halt.metrics or halt.leaves:
            self._blaming.give_way_to_nan()
        self._recovery.begin(halt, requester)
        self.phase = Phase.HALTED

    def _halt_before_suspects(self, error: Exception | None, step: int) -> None:
        """One of the steps after `step` has raised."""
        self.step = step
        self._blaming.begin(error, step + 1)
        self._recovery.confirm(step, self.metrics)
        self._halt(Halt(step))

    def _halt_if_asked(self, before: int = NEVER) -> bool:
        request = self._control.take_halt()
        if request is None or request.step >= before:
            return False
        assert self.delivered is not None
        self.step, self.metrics = request.step, self.delivered.metrics_at(request.step)
        self._halt(Halt(request.step, reason=request.reason), request.hook)
        return True

    def _serve_halt(self) -> None:
        """Lets hooks look, rewind or roll back, and leaves the job fit to go on or to stop."""
        recovery, control, halt = self._recovery, self._control, self._recovery.halt
        self._retrying.learn_of_save()  # it may be the way back
        if recovery.requester is None and not (halt.metrics or halt.leaves):  # a step has raised
            self.phase = Phase.TRAINING if self._blaming.go_back(self.metrics) else Phase.BROKEN
            return
        handlers = self._hooks.handlers_of(halt, recovery.requester)
        self.summaries.hold()  # so that trackers hear of a rewind first
        self._call_handlers(handlers)
        furthest = max(halt.step, self.delivered.last if self.delivered else 0)
        if self.step < furthest and not (control.decision.failure or recovery.is_rolled_back):
            self.summaries.rewind(self.step)
        self.summaries.release()
        if control.decision.failure:
            self.phase = Phase.BROKEN
            return
        self._replaying.bring_back_halted_state()
        recovery.end()
        self.phase, self.delivered = Phase.TRAINING, None
        if self.step < furthest:
            self._undo_later_steps(halt)
        is_spoiled = (
            halt.leaves and not control.decision.stops and self.runner.check_finite().spoiled()
        )
        if is_spoiled or not handlers:
            raise NanLossDuringTrainingError(str(halt), halt.step)
        if self.step < furthest:
            self._call_all("after_rewind")

    def _call_handlers(self, handlers: list[int]) -> None:
        for hook in handlers:
            if not (self._recovery.is_rolled_back or self._control.decision.failure):
                self._hooks.call(hook, "on_halt", self._contexts)
                self._agree()

    def _undo_later_steps(self, halt: Halt) -> None:
        if self._fates:
            self._fates.undo_after(self.step)
        self._control.undo_after(self.step)
        self._planner.undo_after(self.step)
        self._records.scores.forget_after(self.step)
        self._blaming.forget()  # another course of training may not raise it
        if self.step < halt.step:
            self._planner.start_at(self.step, self._control.now, served=True)
            self._checkpointer.fall_behind()

    def rewind(self, time_limit: float | None) -> StepCall:
        if (member := self._recovery.halt.member) is not None:
            with self._recovery.detour():
                return self._alone(self._replaying.go_to_last_good(time_limit)[0], member)
        call, self.metrics = self._replaying.go_to_last_good(time_limit)
        self.step = self.runner.step
        return call

    def _alone(self, call: StepCall, member: int) -> StepCall:
        assert self._fates is not None
        return self._fates.alone(call, member)

    def look_back(
        self, steps: Sequence[int], look: Callable[[StepCall], None], time_limit: float | None
    ) -> None:
        self._hooks.let_finish()  # a signal must not keep the state from coming back
        self._replaying.look_back(steps, look, time_limit)

    def roll_back(self, requester: int) -> None:
        halted_at = self._recovery.halt.step
        self._recovery.drop_state()
        snapshot = self._checkpointer.roll_back(before=halted_at)
        self._recovery.roll_back_to(snapshot.leaves, snapshot.step)
        self._take_over(snapshot, but=requester)
        self._course.jump(self.step, self._batches.position)
        self._mark_checkpoint()
        self.summaries.rewind(self.step)
        if snapshot.step < self._checkpointer.newest:  # or a resume would take the later one
            self._control.request(SaveRequest())

    def replace_state(self, state: PyTree) -> None:
        complaint = "ctx.replace_state was given a state of another form"
        self._hooks.let_finish()
        self._recovery.replace_state(self.runner.leaves_to_donate(state, complaint))
        self._course.replace_state(self.step)
        self._checkpointer.fall_behind()

    # The rest of `JobAccess`

    last_step = property(attrgetter("_planner.last_step"))
    calling = property(attrgetter("_hooks.calling"))
    halt = property(attrgetter("_recovery.halt"))
    keep_best = property(attrgetter("_checkpointer.bests.add"))
    direction = property(attrgetter("_checkpointer.bests.direction"))
    stop_requested = property(attrgetter("_control.stop_requested"))
    is_signalled = property(attrgetter("_control.is_signalled"))
    is_closed = property(lambda self: self.phase is Phase.CLOSED)

    @property
    def population(self) -> Population | None:
        return self._fates.population if self._fates else None

    def keep_origin(self, member: int, origin: Any) -> None:
        assert self._fates is not None
        self._fates.keep_origin(member, origin)

    def request(self, request: Request) -> None:
        if isinstance(request, UndoableRequest):
            request = request._replace(cause=self._cause_in(self._hooks.calling_here))
        self._control.request(request)

    def _cause_in(self, method: str | None) -> int:
        """What is asked at the start, in a halt or from another thread is never undone."""
        if method == "after_run" and self.delivered:
            return self.delivered.first
        if method == "before_step":
            return self.step + 1
        return self.step if method in ("at_pause", "before_save", "after_save") else 0

    def keep_checkpoints(self, retention: Retention) -> None:
        self._checkpointer.add_retention(retention)

    def in_steps(self, schedule: Schedule) -> Schedule:
        count = schedule.every_epochs
        return schedule if count is None else in_steps(schedule, self._batches.epoch_ends(count))

    def state(self) -> PyTree:
        self._replaying.bring_back_halted_state()
        return self.runner.state()

    # The start and the end

    def restore_or_build(self, initial: InitialState, fork: Fork | None) -> Record | None:
        self._hooks.start_afresh()
        runner, snapshot = self.runner, self._checkpointer.resume()
        if snapshot is None and self.settings.workdir:
            self._batches.require_resumable()
        if snapshot is None and fork is not None:
            self._is_fork = True
            read = functools.partial(take_over, fork, initial, self._peers, self.settings)
            snapshot = self._checkpointer.read_parent(read)
        if snapshot is None:
            runner.load(initial.build(), 0)
            self._hyperparameters.start_afresh(runner.state_leaves)
            self._recovery.set_point(initial.build, {})
            self._changes.begin(initial, runner, None, is_built=True)
            return None
        record = snapshot.record
        self._batches.take_over(record.data)
        steps = self.settings.steps
        takes_steps = self._is_fork or steps is None or steps > snapshot.step
        leaves = self._hyperparameters.take_over(
            initial, snapshot.leaves, vars(record), takes_steps=takes_steps
        )
        signature = runner.signature.promoted_by(leaves)
        self._optimizers = ForkedOptimizers(signature, record.course, snapshot.new_schedules)
        self._promote(self._optimizers.with_ages(signature))
        if self._fates:
            self._fates.take_over(record.members, leaves)
        runner.load(leaves, snapshot.step)
        names = enumerate(runner.signature.leaf_names)
        unwatched = [i for i, name in names if name in record.unwatched]
        runner.unwatch(unwatched, spoiled_at_first=True)
        finite = runner.check_finite()  # compiled now, and not in the middle of training
        if self._is_fork:  # whose new leaves may begin non-finite too
            runner.unwatch([*unwatched, *finite.spoiled()], spoiled_at_first=True)
        self._take_over(snapshot)
        self._changes.begin(initial, runner, record.job, is_fork=self._is_fork)
        self.is_resumed = True
        if not self._is_fork:
            self._mark_checkpoint()
            if self.is_chief:
                logger.info("Resuming from step %d in %s.", self.step, self.workdir)
        elif self._recovery.keeps_points:  # the parent may be gone before a replay
            self._recovery.set_point_on_host(self.metrics)
        return record

    def begin(self, record: Record | None) -> None:
        """Begins the hooks, with the record that `restore_or_build` has returned."""
        self.lock.record_start(self.step, is_resumed=self._has_checkpoint)
        begin = self.summaries.begin_on_trial if self._has_checkpoint else self.summaries.begin
        begin(self.step, self.settings.config, self.settings.members or ())
        self.summaries.rewind(self.step if self._has_checkpoint else -1)
        for hook in self._hooks.overriding["begin"]:
            self._hooks.call(hook, "begin", self._contexts)
            self._agree()
            if self._control.decision.failure:
                raise self._control.decision.failure

        self._checkpointer.bests.settle()
        self._planner.set_schedules([s and self.in_steps(s) for s in self._hooks.schedules()])
        if record is None:
            self.runner.unwatch(self.runner.check_finite().spoiled(), spoiled_at_first=True)
        else:
            self._checkpointer.recall_bests(self.step)
            if self._records.take_up_unfinished(record, self.step):
                self._checkpointer.fall_behind()
            if self._fates and (reason := self._fates.stop_reason):
                self._control.request(StopRequest(reason))
        self._agree()
        self._planner.start_at(self.step, self._control.now, served=self.is_resumed)
        self._doing.switch("stepping", "dispatching steps")
        self.phase = Phase.TRAINING

    def finish(self) -> Result | None:
        """Trains on to the stop, and ends the hooks. None if there is no state to return."""
        self.train()
        self._doing.switch("hooks", "stopping")
        self._look_for_straggler(is_last_look=True)
        self._insist_on_save()
        reason = self.stop_reason
        if reason and self.ends_in_order and self.is_resumed and not self._has_trained:
            workdir = None if self._is_fork else self.workdir
            warn_of_no_step(workdir, self.step, reason, self._fates)
        record = self._records.take_for_result(
            self.step, is_finished=self.ends_in_order, is_saved=not self._checkpointer.is_behind
        )
        if isinstance(record, Record):
            record = self._checkpointer.with_directions(record)
        if self.ends_in_order:
            self._call_all("end")
        if reason is None or self.phase is Phase.BROKEN:
            return None
        ending = Ending(record, self.workdir or self.summaries.history())
        if self._fates:
            state, metrics, outcome = self._fates.outcome(self.metrics)
            directions = self._checkpointer.bests.directions
            ending = replace(ending, outcome=outcome, directions=directions)
        else:
            state, metrics = self.runner.state(), self.metrics
        state = self.runner.signature.refs.state.with_refs(state)
        return Result(state, self.step, metrics, reason, _ending=ending)

    def close(self) -> None:
        control = self._control
        patience = 0 if control.is_abandoned else 1 if control.decision.signal else 10
        with contextlib.ExitStack() as stack:  # each runs, last first, whatever the others raise
            stack.callback(self._let_go)
            stack.callback(self._batches.close, patience)
            stack.callback(self._close_summaries)
            stack.callback(self._hooks.close)
            stack.callback(self._checkpointer.close)
            if not control.is_abandoned:
                waiting = self._doing("saving", "waiting for a checkpoint to be committed")
                with waiting, control.failing_on_error(may_save=False):
                    self._checkpointer.wait_for_last()

    def _close_summaries(self) -> None:
        control = self._control
        failure = control.error or control.decision.failure
        self.summaries.close(
            control.reason_for(failure) if failure else self.stop_reason or "error"
        )

    def _let_go(self) -> None:
        self.phase = Phase.CLOSED
        self._contexts.clear()  # they lead back here, so the job would wait for the collector
        self.runner.release()
        if self._blueprint.gatherer:
            self._blueprint.gatherer.release()
        self._recovery.forget_points()
