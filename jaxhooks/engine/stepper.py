"""Takes steps. The runner, the batches and what hooks feed always move together, and only here."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TypeVar

from jaxhooks.background import in_background
from jaxhooks.cluster.peers import Peers
from jaxhooks.data.blocks import Block
from jaxhooks.data.stream import NO_OFFER, BatchStream
from jaxhooks.engine.blueprint import Blueprint
from jaxhooks.engine.control import Control
from jaxhooks.engine.planner import NEVER, Pace, Planner
from jaxhooks.programs.compile_cache import CompileCache
from jaxhooks.programs.program import StepProgram
from jaxhooks.programs.reuse import Compilation, Stages
from jaxhooks.programs.runner import RunInFlight, Runner
from jaxhooks.programs.snapshots import Snapshot
from jaxhooks.programs.strategies import Strategy
from jaxhooks.programs.tracing import StepCall, StepSignature, TracedStep
from jaxhooks.protocol.requests import AttentionRequest
from jaxhooks.protocol.views import Program, Stopwatch
from jaxhooks.trees import PyTree

T = TypeVar("T")

_AUTO_RUN_BYTES = 32 << 20  # of batches: two runs are in flight, and hold theirs
_FIXED_RUN_BYTES = 256 << 20
_RUN_METRIC_BYTES = 16 << 20


class Stepper:
    """Training, a `Loop` and a replay all dispatch through it.

    Attributes:
        has_trained: this start of the job has dispatched a step.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        runner: Runner,
        batches: BatchStream,
        *,
        cache: CompileCache,
        planner: Planner,
        control: Control,
        peers: Peers,
        stopwatch: Stopwatch,
        is_fed: bool,
    ) -> None:
        self.blueprint = blueprint
        self.runner = runner
        self.batches = batches
        self.has_trained = False
        blueprint.have_batches_follow(runner)
        signature = blueprint.signature
        buffers = len(signature.specs) * signature.mesh.size // peers.count
        self.pace = Pace(buffers if signature.platform == "cpu" else 0)
        self._cache = cache
        self._compiling_ahead: Future[Stages] | None = None
        self._planner = planner
        self._control = control
        self._peers = peers
        self._stopwatch = stopwatch
        self._is_fed = is_fed
        self._clock = blueprint.settings.clock
        self._run_ends_at = 0

    @property
    def stop_reason(self) -> str | None:
        """Why training is to stop after the steps that are dispatched, if it is."""
        last_step = self._planner.last_step
        if reason := self._control.decision.reason_to_stop:
            return reason
        if last_step is not None and self.runner.step >= last_step:
            return "steps"
        return "data" if self.batches.position == self.batches.ends_at else None

    @property
    def ends_in_order(self) -> bool:
        """Whether training is to stop, and not for an error or a signal."""
        decision = self._control.decision
        return not (decision.failure or decision.signal or self.stop_reason is None)

    def load(self, snapshot: Snapshot) -> None:
        """Puts the state, and the batches if it has a position, where the snapshot has them."""
        if snapshot.position is not None:
            self.batches.seek(snapshot.position)
        self.runner.unload()
        self.runner.load(snapshot.load(), snapshot.step)

    def release(self) -> None:
        self._wait_for_compilation()
        self.runner.release()
        if self.blueprint.gatherer:
            self.blueprint.gatherer.release()

    def holding_the_loader(self) -> AbstractContextManager[None]:
        """For calls of hooks, which may draw from the same global generators as a loader."""
        return self.batches.held(1 if self._control.is_signalled else 10)

    # Batches

    def agree_on_batches(self) -> tuple[Block | None, int]:
        """The next block, and how many of its batches all processes have ready."""
        control, batches, step = self._control, self.batches, self.runner.step
        last_step, offer = self._planner.last_step, NO_OFFER
        try:
            offer = batches.offer(None if last_step is None else last_step - step, self._on_wait)
            if offer.block and offer.block.overflows:
                ready = self.runner.steps_that_fit(offer.block, batches.position, offer.ready)
                offer = offer._replace(ready=ready)
        except BaseException as error:
            control.fail(error)
        if self._stopwatch.kind != "stepping":
            self._stopwatch.switch("stepping", "dispatching steps")
        span = control.agree("the next batches", *(() if control.is_alone else offer.numbers))
        if span.low and not control.decision.failure:
            try:
                offer = batches.in_common(offer, span, self._peers, step)
            except ValueError as error:
                control.fail(error)
                return None, 0
        if offer.has_ended:
            batches.end_here()
        return (offer.block, offer.ready) if offer.ready else (None, 0)

    def skip_to(self, position: int) -> None:
        """Drops batches until that many are used up, they end, or the job is told to stop."""
        batches, control = self.batches, self._control
        while batches.position < position and not control.decision.reason_to_stop:
            left = position - batches.position
            block, ready, has_ended = batches.offer(left)
            (ready, _), (_, any_ended) = control.agree("a skip", min(ready, left), has_ended)
            if any_ended:
                return
            if block and ready:
                batches.advance(block, ready)
                batches.drop_before(batches.position - 1)

    def _on_wait(self) -> None:
        if self.runner.is_busy():
            self._stopwatch.switch("stepping", "dispatching steps")
        else:
            self._stopwatch.switch("data", "waiting for a batch")

    # Compiling

    def trace(self, block: Block) -> tuple[TracedStep, Strategy, Program]:
        """The step for that block's batches, its strategy, and what hooks see of both."""
        traced, strategy = self.blueprint.trace(block.layout, self.runner.step + 1)
        self.use_signature(traced.signature)
        members = len(self.blueprint.settings.members or ())
        return traced, strategy, Program(traced, strategy, self.runner.programs, members)

    def look_for(self, program: StepProgram) -> Compilation:
        """Lowers the program, unless this process has it. The caller finishes the compilation."""
        self._wait_for_compilation()
        compilation = self._look_for(program)
        self.runner.programs.lowered[program.layout] = compilation.lowered
        return compilation

    @property
    def has_head_start(self) -> bool:
        """Whether a first program is being loaded or compiled already."""
        return self._compiling_ahead is not None or self._cache.knows_first_program()

    def compile_ahead(self, program: StepProgram) -> None:
        """Starts to compile a guess, which `look_for` will find if it is right."""
        compilation = self._look_for(program)
        if compilation.can_be_found_again and program.traced.trap is None:
            self._compiling_ahead = in_background(compilation.finish, "jaxhooks-compile")

    def _look_for(self, program: StepProgram) -> Compilation:
        compilation = program.look_for(self._cache)
        if compilation.stored_key:
            self._cache.note_first(compilation.stored_key)
        return compilation

    def _wait_for_compilation(self) -> None:
        if self._compiling_ahead is not None:
            self._compiling_ahead.exception()
            self._compiling_ahead = None

    def use_signature(self, signature: StepSignature) -> None:
        """For a step that has promoted a weakly typed leaf, or that a fork has wrapped."""
        if signature is not self.runner.signature:
            self.runner.promote(signature)
            self.blueprint = replace(self.blueprint, signature=signature)

    # Dispatching

    def dispatch(self, block: Block, count: int) -> RunInFlight | None:
        """Starts `count` steps. None if a hook has failed to feed them, on any process."""
        runner, batches = self.runner, self.batches
        now = self._control.now  # the time that feeding takes is the run's
        feeds = self.feeds_for(block, count)
        if feeds is None:
            return None
        run = runner.dispatch(block, batches.position, count, feeds, now)
        batches.advance(block, count)
        return run

    def feeds_for(self, block: Block, count: int) -> list[PyTree] | None:
        """What hooks feed the next `count` steps. None if one has failed to, on any process."""
        if not self._is_fed:
            return []
        program, first = self.runner.programs.ready[block.layout], self.runner.step + 1
        return self._everywhere(lambda: self.blueprint.feeds.of_dispatches(program, first, count))

    def go_on_with_run(self, block: Block, ready: int, longest: int = NEVER) -> None:
        """Starts as much of the current run as is `ready`. It has at most `longest` steps."""
        runner, now = self.runner, self._control.now
        first = runner.open_run.first if runner.open_run else runner.step + 1
        last = self._planner.end_of_run(first, runner.step + 1, self.pace.length)
        last = min(last, first - 1 + longest)
        most = runner.programs.ready[block.layout].most_steps
        run = self.dispatch(block, min(ready, last - runner.step, most))
        if run is None:
            return
        self.has_trained = True
        self._run_ends_at = last
        # A turn at each change of shape would take longer than a small step.
        while runner.step < last and not (run.has_raised or self._control.has_requests):
            part = self.batches.next_part()
            if part is None or not self.add_to_open_run(part):
                break
        if run.has_raised:
            self._control.request(AttentionRequest())
        if runner.step == last or self._is_long(run, now):
            runner.end_run()

    def add_to_open_run(self, block: Block) -> bool:
        """Starts the steps on the rest of `block`, if that needs no plan and no agreement.

        Returns whether it has.
        """
        runner, run = self.runner, self.runner.open_run
        count = block.end - self.batches.position
        if (
            run is None
            or self._is_fed
            or not self._control.is_alone
            or runner.step + count >= self._run_ends_at
            or not runner.is_open_to(block)
            or self._is_long(run, self._clock())
        ):
            return False
        program = runner.programs.ready[block.layout]
        if count > program.most_steps or (block.overflows and program.first_overflow(block)):
            return False
        self.dispatch(block, count)
        return True

    def plan_open_run(self) -> None:
        """For `add_to_open_run`, after hooks may have asked for a pause."""
        if run := self.runner.open_run:
            self._run_ends_at = self._planner.end_of_run(
                run.first, self.runner.step, self.pace.length
            )

    def timer_rings_in_newest_run(self) -> bool:
        runner, deadline = self.runner, self._planner.next_deadline
        if deadline == math.inf or runner.open_run or not runner.ended_runs:
            return False
        secs = runner.ended_runs[0].steps * self.pace.step_secs
        if secs == math.inf and self.blueprint.is_pushed:  # `Loop` does not wait on a guess
            secs = 0.0
        return self._control.now + secs >= deadline

    def _is_long(self, run: RunInFlight, now: float) -> bool:
        if run.metric_bytes >= _RUN_METRIC_BYTES:
            return True
        if self._planner.steps_per_run is None:
            return run.nbytes >= _AUTO_RUN_BYTES or now - run.began > self.pace.run_secs
        return run.nbytes >= _FIXED_RUN_BYTES

    # The next step, for others to run or examine

    def next_call(self, block: Block) -> StepCall:
        program = self.runner.programs.ready[block.layout]
        fed = self.blueprint.feeds.of_step(program.traced, self.runner.step + 1)
        return self.runner.next_call(program.traced, block.batch(self.batches.position), fed)

    def agreed_call(self, block: Block) -> StepCall | None:
        """As `next_call`. None if a hook has failed to feed it, on any process."""
        if not self._is_fed:
            return self.next_call(block)
        return self._everywhere(lambda: self.next_call(block))

    def _everywhere(self, feed: Callable[[], T]) -> T | None:
        with self._control.failing_on_error(), self.holding_the_loader():
            fed = feed()
        self._control.agree("what hooks feed")
        return None if self._control.decision.failure else fed
