"""The trainer of a `Loop`, which takes turns only while its caller lets it."""

import jax

from jaxhooks.data.blocks import Block
from jaxhooks.data.stream import PushedStream
from jaxhooks.engine.assembly import Parts
from jaxhooks.engine.result import Result
from jaxhooks.engine.trainer import Phase, Trainer
from jaxhooks.protocol.requests import AttentionRequest, SaveRequest
from jaxhooks.trees import PyTree


class PushedTrainer(Trainer):
    _batches: PushedStream

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._takes_short_cuts = jax.process_count() == 1 and not parts.hooks.overriding["feed"]
        self._run_ends_at = 0

    @property
    def has_requests(self) -> bool:
        if (run := self.runner.newest_run) and run.has_raised:
            self._control.request(AttentionRequest())
        return self._control.has_requests

    def leave_to_caller(self) -> None:
        self._doing.switch("caller", "between calls of Loop.advance")

    def push(self, batch: PyTree) -> Block:
        return self._batches.push(batch, self.runner.leaves)

    def step_on(self, block: Block) -> None:
        """Trains on the batch that was just pushed, and leaves its metrics with the runner."""
        runner, step = self.runner, self.runner.step + 1
        self._start_step_on(block)
        run = runner.newest_run
        if run and run.may_be_made_up:
            run.wait_for_callbacks()
            if self._is_so_anywhere(run.has_raised):
                self._control.request(AttentionRequest())
                self._agree()
            self.catch_up()
        if self.phase >= Phase.STOPPED and self.step < step:  # it has gone back to an earlier one
            runner.blank_exposed()

    def _start_step_on(self, block: Block) -> None:
        """Inside an open run, that needs no turn."""
        runner, run = self.runner, self.runner.open_run
        self._doing.switch("stepping", "dispatching steps")
        if (
            self.has_requests
            or run is None
            or not self._takes_short_cuts
            or runner.step + 1 >= self._run_ends_at
            or block.layout is not run.program.layout
            or self._is_long(run, self._clock())
            or (block.overflows and run.program.first_overflow(block))
        ):
            self.catch_up()
            return
        try:
            runner.dispatch(block, self._batches.position, 1)
        except BaseException:
            self.phase = Phase.BROKEN
            raise
        self._batches.advance(block, 1)

    def catch_up(self) -> None:
        """Trains on the batches that were pushed, and serves what is then due."""
        runner, batches = self.runner, self._batches
        if self._control.is_alone:  # several learn of requests together, in their next turn
            self._agree()
        while self.phase < Phase.STOPPED and (
            batches.position < batches.received or self._must_pause()
        ):
            delivered = self.step
            self.advance()
            if self.step != delivered:
                self._agree()  # on what `after_run` has asked, so that it is due now
        if run := runner.open_run:
            self._run_ends_at = self._planner.end_of_run(run.first, runner.step, self._pace.length)

    def save_now(self) -> None:
        """Saves the step that is dispatched, and waits until that is committed."""
        self._control.request(SaveRequest())
        self._agree()
        self._checkpointer.fall_behind()
        self.phase = Phase.TRAINING  # a job at its stop pauses there once more
        self.catch_up()
        self._insist_on_save()
        self.catch_up()

    def finish(self) -> Result | None:
        self._batches.stop_pushing()
        return super().finish()
