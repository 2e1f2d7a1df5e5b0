"""The trainer of a job that is run again to be looked at, and goes only where it is told."""

import sys

from jaxhooks.engine.assembly import Parts
from jaxhooks.engine.replay import Replay
from jaxhooks.engine.trainer import Phase, Trainer
from jaxhooks.programs.tracing import StepCall, TracedStep
from jaxhooks.protocol.requests import StopRequest

_GUIDE = 0  # its first hook, which must have an `at_pause`


class Stopped(Exception):
    """The job has ended, by an error or a signal. Its session raises the cause."""


class SteeredTrainer(Trainer):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._replay: Replay | None = None
        self._expected = 0

    last_step = property(lambda self: max(self._expected, self.step))

    source = property(lambda self: self._blueprint.source)

    def _judge_idle_start(self) -> None:
        """Its callers tell of batches that end too soon."""

    def expect(self, step: int) -> None:
        """Tells hooks how far it will go, for a progress bar. It does not stop there."""
        self._expected = step

    def train_to(self, step: int) -> bool:
        """Returns whether it has got there, which it does unless the batches end."""
        self._planner.pause_at(_GUIDE, step)
        with self.shielded():
            while self._goes_on() and (self.step < step or self._must_pause()):
                self.advance()
        return self.step >= step

    def next_call(self, member: int | None = None) -> StepCall | None:
        """None if the batches have ended. It is valid until the job moves."""
        with self.shielded():
            while self._goes_on():
                block, _ = self._agree_on_batches()
                if self._must_pause():
                    self.advance()
                elif block and block.layout not in self.runner.programs.ready:
                    self._compile(block)
                elif block:
                    call = self._feeding.next_call(block)
                    return call if member is None else self._alone(call, member)
        return None

    def skip_to(self, position: int) -> None:
        """Drops batches up to that many, as a rollback has."""
        batches = self._batches
        while (left := position - batches.position) > 0 and self._goes_on():
            block, ready, has_ended = batches.offer(left)
            (ready, _), (_, any_ended) = self._agree(min(ready, left), has_ended)
            if any_ended:
                return
            if block and ready:
                batches.advance(block, ready)
                batches.drop_before(batches.position - 1)
        if self._recovery.keeps_points:
            self._recovery.set_point_on_host(self.metrics)

    def mark(self) -> int:
        """Lets `revisit` come back as far as here. Returns for how many steps that is sure."""
        self._recovery.pin_point(self.metrics)
        sizes = [layout.nbytes for layout in self.runner.programs.ready]
        return sys.maxsize if self._batches.is_seekable else self._recovery.steps_kept(sizes)

    def revisit(self, step: int, *, for_good: bool = False) -> None:
        """Goes to a step since the mark, unseen by hooks. It cannot train on afterwards.

        `for_good` says that no earlier step will be asked for.
        """
        with self.shielded():
            if self._replay is None:
                self._replay = self._replaying.begin(None, range(1, self.step + 1))
            self._replaying.go_to(self._replay, step)
            if for_good:
                self._replay.move_point_here()

    def revisited_call(self) -> StepCall:
        assert self._replay is not None
        with self.shielded():
            return self._replaying.next_call(self._replay)

    def stop(self) -> None:
        """Any thread may call it."""
        self._control.request(StopRequest("steered"))

    def finish(self) -> None:
        """It has nothing to save or to return."""
        self._agree()

    def _check_finite(self, *, saving: bool) -> bool:
        """A state that is not finite may be just what is to be looked at."""
        return True

    def _check_optimizers(self, traced: TracedStep) -> None:
        """It takes the steps that the job took, however little they trained."""

    def _goes_on(self) -> bool:
        decision = self._control.decision
        if decision.failure or decision.signal or decision.stops:
            raise Stopped
        return self.phase < Phase.STOPPED
