"""The order of events in a job. Start at `Trainer.advance`.

A block is a stack of batches on the devices. A run is consecutive steps whose metrics are read
together. At a pause the device waits for hooks. A halt is a step that has failed, or that a hook
has objected to. From a halt, a hook can rewind to the last good step, which takes a replay of the
steps before it, or roll back to a checkpoint and skip the batches in between.

Every process makes the same calls of `Control.agree` in the same order, and acts only on what they
return. That holds in the job's other parts too.
"""

import contextlib
import enum
import functools

from jaxhooks.data.blocks import Block
from jaxhooks.data.layouts import difference_of
from jaxhooks.devices.isolation import without_garbage_collection
from jaxhooks.engine.halts import Halted
from jaxhooks.engine.job import Job
from jaxhooks.engine.planner import NEVER
from jaxhooks.log import logger
from jaxhooks.programs.program import StepProgram
from jaxhooks.programs.runner import FinishedRun
from jaxhooks.programs.snapshots import Snapshot
from jaxhooks.programs.tracing import TracedStep
from jaxhooks.protocol.requests import SaveRequest
from jaxhooks.protocol.views import Halt


class Phase(enum.IntEnum):
    TRAINING = enum.auto()
    STOPPED = enum.auto()  # with the state of the timeline's step
    BROKEN = enum.auto()  # by an error that has left no state to trust


class Trainer:
    """Tells the parts of a job what to do, and when. Its caller takes the turns."""

    def __init__(self, job: Job) -> None:
        self.phase = Phase.TRAINING
        self._job = job
        self._stopwatch = job.stopwatch
        self._checkpointer = job.checkpointer
        self._clock = job.settings.clock
        self._control = job.control
        self._halts = job.halts
        self._hooks = job.hooks
        self._planner = job.planner
        self._runner = job.runner
        self._error_search = job.error_search
        self._status = job.status
        self._stepper = job.stepper
        self._summaries = job.summaries
        self._timeline = job.timeline
        self._has_called_before_save = False  # for a save that a halt has put off

    # The loop

    def train(self) -> None:
        while self.phase is Phase.TRAINING:
            self.advance()

    def advance(self) -> None:
        """Takes one turn. A run's metrics are read while the next run executes."""
        try:
            block, ready = (None, 0) if self.must_pause() else self._next_batches()
            if self.must_pause():
                self._deliver_all()
                self._pause()
            elif block is None:
                self._deliver_while_starved()
            elif block.layout not in self._runner.programs.ready:
                self.compile(block)
            elif len(self._error_search.suspects) == 1:
                self._blame(block)
            elif self._planner.next_inspection <= self._runner.step + 1:
                self._deliver_all()
                self._inspect(block)
            else:
                self._dispatch(block, ready)
                self._deliver(keep=0 if self._error_search.suspects else 1)
                if self._stepper.timer_rings_in_newest_run():
                    self._deliver(keep=0)  # so that the timed hook can have its state
        except BaseException:  # what leaves the state usable is a request, and does not get here
            self.phase = Phase.BROKEN
            raise

    def must_pause(self) -> bool:
        batches = self._stepper.batches
        return (
            self._runner.step >= self._planner.next_pause
            or batches.position == batches.ends_at
            or self._control.decision.wants_pause
            or bool(self._halts.waiting)
        )

    def step_in_open_run(self, block: Block) -> bool:
        """Starts one step without a turn, if it needs none. Returns whether it has."""
        try:
            return self._stepper.add_to_open_run(block)
        except BaseException:
            self.phase = Phase.BROKEN
            raise

    def save_now(self) -> None:
        """Has the next turn save the step that is dispatched, even in a job that has stopped."""
        self._control.request(SaveRequest())
        self._control.agree("a save that the caller asks for")
        self._checkpointer.mark_unsaved()
        self.phase = Phase.TRAINING

    def wait_for_save(self) -> None:
        """Returns when the last save is committed or has failed for good, or training halts."""
        with contextlib.suppress(Halted):
            self._checkpointer.wait_until_saved(self._snapshot_to_save)

    def finish(self) -> None:
        """Trains on to the stop, and waits for its save."""
        self.train()
        self._stopwatch.switch("hooks", "stopping")
        self._look_for_straggler(is_last_look=True)
        self.wait_for_save()

    def _next_batches(self) -> tuple[Block | None, int]:
        self._checkpointer.request_what_is_due()
        return self._stepper.agree_on_batches()

    # Compiling and dispatching

    def compile(self, block: Block) -> None:
        control, stepper = self._control, self._stepper
        is_first_save = not (self._job.has_checkpoint or stepper.has_trained)
        began = self._job.settings.clock()
        with self._stopwatch("compiling", "compiling the step"), stepper.holding_the_loader():
            program = compilation = None
            with control.failing_on_error(), without_garbage_collection():
                program = self._program_for(block)
                compilation = program and stepper.look_for(program)
            is_found = bool(compilation and compilation.is_found)
            is_missing = control.is_so_anywhere("a program in the cache", not is_found)
            with control.failing_on_error():
                if program and compilation and not control.decision.failure:
                    if is_missing:
                        compilation.forget_stored()
                    meanwhile = functools.partial(self._while_compiling, program.traced, block)
                    self._runner.programs.add(program, compilation.finish(meanwhile))
                    self._log_further_compilation(began)
            if is_first_save and self._checkpointer.saves_at_ends:
                control.request(SaveRequest())  # only now, so a wrong state leaves no checkpoint
            control.agree("a compilation")
        if stepper.stop_reason is None:
            self._summaries.confirm_start()

    def _log_further_compilation(self, began: float) -> None:
        job = self._job
        *earlier, layout = self._runner.programs.ready
        if earlier and job.is_chief and not job.is_replay:
            logger.info(
                "Compiled the step again for step %d, in %.1f s, since %s.",
                self._runner.step + 1,
                job.settings.clock() - began,
                difference_of(layout, earlier[-1]),
            )

    def _program_for(self, block: Block) -> StepProgram | None:
        """Traces the step, and shows it to the hooks. None if one of them has failed."""
        traced, strategy, view = self._job.trace(block)
        if traced.trap:  # a callback's error is blamed on its step by a replay
            self._timeline.allow_replays()
        self._hooks.call_all("on_compile", view)
        if self._control.error is not None:
            return None
        return self._stepper.blueprint.program(traced, strategy, self._job.guards_for(traced))

    def _while_compiling(self, traced: TracedStep, block: Block) -> None:
        """Work that would otherwise lie between the compilation and the first step."""
        job = self._job
        for hook in job.internal_hooks:
            hook.while_compiling(job, traced, block)
        block.prepare()
        if self._checkpointer.saves_at_ends and not job.has_checkpoint:
            self._checkpointer.prepare()

    def _inspect(self, block: Block) -> None:
        if self.must_pause():
            return
        with self._stepper.holding_the_loader():
            for hook in self._planner.take_inspection(self._timeline.step + 1):
                if call := self._stepper.agreed_call(block):
                    self._hooks.call(hook, "before_step", call)

    def _dispatch(self, block: Block, ready: int) -> None:
        runner, step = self._runner, self._runner.step
        if not runner.is_open_to(block):
            runner.end_run()
            self._halts.before_run()
            self._timeline.before_run(self._control.now)
            self._has_called_before_save = False
        longest = self._error_search.longest_run() if self._error_search.suspects else NEVER
        self._stepper.go_on_with_run(block, ready, longest)
        if runner.step > step:
            self._checkpointer.mark_unsaved()

    def _blame(self, block: Block) -> None:
        """The next step is known to raise. If the state is not finite, that is reported instead."""
        with contextlib.suppress(Halted):
            self._check_finite(saving=False)
            self._error_search.blame_next_step(block)

    # Delivering runs to hooks

    def _deliver(self, *, keep: int) -> None:
        while len(self._runner.ended_runs) > keep:
            self._deliver_oldest()

    def _deliver_while_starved(self) -> None:
        """A batch that is late must not hold back the metrics of those before it."""
        if self._planner.steps_per_run is None:
            self._runner.end_run()
        self._deliver(keep=0)

    def _deliver_all(self) -> None:
        """Waits for the device. Afterwards all that `after_run` has asked for is agreed."""
        self._runner.end_run()
        self._deliver(keep=0)
        self._control.agree("the last run before a pause")
        self._halts.begin_if_asked()

    def _deliver_oldest(self) -> None:
        runner, control, halts = self._runner, self._control, self._halts
        in_flight, asked_at = runner.ended_runs[0], self._clock()
        run = self._collect()
        if run is None:
            return
        # Each hook goes through the run's steps, and trackers cannot go back.
        self._summaries.hold()
        failures = self._status.failures_in(run)
        self._timeline.mark_delivered(run)
        self._stepper.pace.observe(in_flight.steps, in_flight.began, control.now)

        later = runner.ended_runs[0] if runner.ended_runs else runner.open_run
        # The time that it took to dispatch a later run is that run's.
        finished_at = later.began + self._clock() - asked_at if later else control.now
        newest = later is None and not run.halted_by
        final = newest and self._stepper.ends_in_order
        due = self._planner.take_due(run.first, run.last, control.now, newest=newest, final=final)
        with self._stepper.holding_the_loader():
            self._hooks.deliver(run, finished_at, due)
        self._summaries.release()
        if not control.is_alone:
            self._look_for_straggler()

        if failures:
            control.agree("a step that is not finite")
            halts.begin_if_asked(before=run.last if run.halted_by else NEVER)
            halts.begin(failures)
        elif self._error_search.suspects and run.last >= self._error_search.suspects[-1]:
            self._error_search.fail_job(
                "The second time it raised nothing, so it may be a passing fault."
            )

    def _collect(self) -> FinishedRun | None:
        """Waits for the oldest run. None if an earlier step halts, or one of its own has raised."""
        control, timeline = self._control, self._timeline
        previous = timeline.step
        run = error = None
        with self._stopwatch("stepping", "waiting for the device"):
            try:
                run = self._runner.collect()
                # Before the clock is read again.
                timeline.set_visible_step(run.last, timeline.metrics)
            except Exception as raised:
                error = raised
                self._error_search.report(error)
        control.agree("a finished run")
        has_raised = control.take_raised()
        if control.decision.halt and self._halts.begin_if_asked():
            return None
        if run is None or has_raised:
            self._error_search.begin(error, after=previous)
            return None
        return run

    def _look_for_straggler(self, *, is_last_look: bool = False) -> None:
        if found := self._control.stragglers.find(is_last_look=is_last_look):
            point = {"hosts/slowest": found.process, "hosts/waiting": found.share}
            self._summaries.writer("train").scalars(self._timeline.step, point)

    # A pause

    def _pause(self) -> None:
        """The device waits. Afterwards the job goes on, has stopped, or has a halt to serve."""
        stages = (
            self._look_for_trouble,
            self._call_due_hooks,
            self._call_hooks_at_end,
            self._save_and_stop_if_due,
        )
        with self._stopwatch("hooks", "serving a pause"), self._stepper.holding_the_loader():
            if self._halts.waiting:
                self._serve_halts()
                return
            with contextlib.suppress(Halted):  # a save stays owed, should a hook mend the state
                for stage in stages:
                    stage()
            self._planner.end_pause(self._control.now)

    def _look_for_trouble(self) -> None:
        control, job, stepper = self._control, self._job, self._stepper
        with control.failing_on_error(may_save=False):
            if control.decision.may_save:
                job.lock.refuse_if_lost()
            if job.is_resumed and stepper.ends_in_order and not stepper.has_trained:
                job.judge_idle_start()
        if self._error_search.suspects and stepper.stop_reason is not None:
            self._error_search.fail_job(
                f"Training stopped at step {job.step}, before it was found."
            )
        has_news = control.take_attention() and self._checkpointer.needs_attention
        if control.is_so_anywhere("news of a save", has_news):
            self._checkpointer.wait_for_save_in_flight()

    def _call_due_hooks(self) -> None:
        control, step = self._control, self._timeline.step
        due = self._planner.take_pause(step, final=self._stepper.ends_in_order)
        if due and (control.decision.may_save or not control.decision.failure):
            self._call_at_pause(due, step)
        self._apply_stops()

    def _call_hooks_at_end(self) -> None:
        """One of the hooks that were due may have asked to stop."""
        if self._stepper.ends_in_order:
            self._call_due_hooks()

    def _call_at_pause(self, due: list[int], step: int) -> None:
        job, before = self._job, dict(self._timeline.metrics)
        with self._summaries.noting_scalars() as logged:
            for hook in self._hooks.pause(due, can_resume=job.can_resume):
                self._planner.pause_at(hook, step, cause=step)  # for the resume
        self._hooks.call_all("after_pause")
        scores = job.note_added_metrics(before, logged)
        if job.is_chief and self._checkpointer.is_new_best(scores):
            self._control.request(SaveRequest())
        if self._stepper.has_trained:
            self._checkpointer.mark_unsaved()
        self._control.agree("hooks at a pause")
        job.note_feeding_hooks(due)

    def _apply_stops(self) -> None:
        if self._halts.stop_those_asked():
            self._checkpointer.mark_unsaved()

    def _save_and_stop_if_due(self) -> None:
        checkpointer, decision = self._checkpointer, self._control.decision
        is_stopping = self._stepper.stop_reason is not None
        is_wanted = decision.save or (is_stopping and checkpointer.saves_at_ends)
        if is_wanted and checkpointer.has_unsaved_work and self._job.may_save:
            self._save(is_stopping=is_stopping)
        elif is_stopping and checkpointer.has_unsaved_work and not decision.failure:
            self._check_finite(saving=False)
        else:
            checkpointer.retry_if_due(self._snapshot_to_save)
        if is_stopping:
            checkpointer.wait_until_saved(self._snapshot_to_save)
            self.phase = Phase.STOPPED
        self._control.clear_save()

    # Saves

    def _save(self, *, is_stopping: bool) -> None:
        asked = self._control.decision.save
        is_regular = is_stopping or asked is None or asked.is_regular
        has_begun = self._checkpointer.save(
            self._snapshot_to_save, is_stopping=is_stopping, is_regular=is_regular
        )
        frees_from_parent = self._job.is_fork and not self._stepper.has_trained
        if has_begun and is_regular and (frees_from_parent or self._hooks.overriding["after_save"]):
            self._checkpointer.wait_until_saved(self._snapshot_to_save)
            if self._control.decision.may_save:
                self._hooks.call_together("after_save")

    def _snapshot_to_save(self) -> Snapshot | None:
        """What the checkpointer is to save. None if the state is not fit for that."""
        if self.phase is Phase.BROKEN or not self._job.may_save:
            return None
        if not self._has_called_before_save:
            self._hooks.call_together("before_save")
        self._has_called_before_save = True  # and stays so if either of the next two halts
        self._apply_stops()
        is_finite = self._check_finite(saving=True)
        self._has_called_before_save = False
        return self._job.snapshot_to_save() if is_finite else None

    def _check_finite(self, *, saving: bool) -> bool:
        """In a replay, a state that is not finite may be just what is to be looked at."""
        return self._job.is_replay or self._halts.check_finite(saving=saving)

    # Halts

    def _serve_halts(self) -> None:
        """Calls `on_halt`, and leaves the job fit to go on or to stop.

        Within that call a hook may use `Job.rewind` or `Job.roll_back`, and so move the timeline.
        """
        halts, timeline, control = self._halts, self._timeline, self._control
        if halts.stops_whole_job:
            self._checkpointer.wait_for_save_in_flight()  # that save may be the way back
            self._has_called_before_save = False  # hooks may change the state
        if self._error_search.has_halted:
            self.phase = (
                Phase.TRAINING if self._error_search.return_to_first_suspect() else Phase.BROKEN
            )
            return
        served, stops_whole_job = halts.next_to_serve, halts.stops_whole_job
        if halts.requester is None:
            self._error_search.give_way_to_nan()
        furthest = max(timeline.step, timeline.delivered.last if timeline.delivered else 0)

        self._summaries.hold()  # so that trackers hear of a rewind first
        handlers = [self._call_handlers(halt) for halt in served]
        has_gone_back = timeline.step < furthest
        if has_gone_back and not (control.decision.failure or halts.is_rolled_back):
            self._summaries.rewind(timeline.step, "halt")
        elif control.decision.failure and stops_whole_job and served[0].step < furthest:
            self._summaries.rewind(served[0].step, "halt")  # the point of that step tells of it
        self._summaries.release()
        if control.decision.failure and stops_whole_job:
            self.phase = Phase.BROKEN
            return

        halts.end()
        if has_gone_back:
            self._job.undo_later_steps(halted_at=served[0].step)
        halts.retire_or_raise(served, is_handled=any(handlers))
        if has_gone_back:
            self._hooks.call_together("after_rewind")

    def _call_handlers(self, halt: Halt) -> list[int]:
        """Calls `on_halt`, until a hook has rolled back or failed. Returns the hooks for it."""
        halts, control = self._halts, self._control
        handlers = self._hooks.handlers_of(halt, halts.requester)
        with halts.serving(halt):
            for hook in handlers:
                if not (halts.is_rolled_back or control.decision.failure):
                    self._hooks.call(hook, "on_halt")
                    control.agree("a hook at a halt")
        return handlers
