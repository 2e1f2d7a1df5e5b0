"""Finds out which step has raised on the devices, and ends the job with its error."""

import math
from typing import Any

from jaxhooks.data.blocks import Block
from jaxhooks.engine.assembly import Parts
from jaxhooks.engine.failed_step import keep_failed_step
from jaxhooks.engine.feeding import Feeding
from jaxhooks.engine.replaying import Replaying
from jaxhooks.errors import ReplayError, summary_of
from jaxhooks.log import logger
from jaxhooks.protocol.requests import RaisedRequest


class Blaming:
    """The job goes back to before the suspects and takes them in shorter runs, until one is left.

    Attributes:
        suspects: the steps that were in flight. Empty unless one has raised.
    """

    def __init__(self, parts: Parts, feeding: Feeding, replaying: Replaying) -> None:
        self.suspects = range(0)
        self._error: Exception | None = None
        self._runner, self._recovery = parts.runner, parts.recovery
        self._control, self._agreement = parts.control, parts.agreement
        self._lock, self._workdir = parts.lock, parts.workdir
        self._feeding, self._replaying = feeding, replaying
        self._is_population = parts.fates is not None

    def report(self, error: Exception, first: int) -> None:
        """Tells all processes that a step from `first` on has raised, if they can still listen."""
        if not self._runner.can_go_on_after(error):
            error.add_note(_culprit(range(first, self._runner.step + 1)))
            raise error
        self._control.request(RaisedRequest())

    def begin(self, error: Exception | None, first: int) -> None:
        """`error` is None on a process that has not seen it."""
        self._error, self.suspects = error, range(first, self._runner.step + 1)

    def forget(self) -> None:
        self._error, self.suspects = None, range(0)

    def give_way_to_nan(self) -> None:
        """A NaN came before the error, and is its likely cause. If it is not, the error recurs."""
        if self._error is not None:
            first_line = summary_of(self._error).splitlines()[0]
            logger.warning("After a NaN or an infinity, a step raised %s", first_line)
        self.forget()

    def go_back(self, metrics: dict[str, Any]) -> bool:
        """To the step before the suspects, which has `metrics`. If it cannot, the job fails."""
        try:
            if not self._recovery.keeps_points:
                raise ReplayError("the job has no workdir")
            self._replaying.bring_back_halted_state()
        except ReplayError as error:
            self.conclude(f"Training cannot go back, because {error}.", may_save=False)
            return False
        self._recovery.end()
        # It will have to come back here. But the search for a NaN needs a point from before it.
        if len(self.suspects) > 1 and not self._runner.check_finite().spoiled():
            self._recovery.set_point_on_host(metrics)
        return True

    def end_of_run(self, first: int) -> int:
        """No run goes past the suspects, as a `Loop` may have no batch with which to end it."""
        steps = min(math.isqrt(len(self.suspects)), self.suspects.stop - first)
        return first - 1 + max(steps, 1)

    def blame_next_step(self, block: Block) -> None:
        outcome = f"Training went back to step {self._runner.step}."
        if not self._is_population and (call := self._feeding.agreed_call(block)):
            is_lost = self._agreement.is_so_anywhere(not self._lock.may_write())
            workdir = None if is_lost else self._workdir
            outcome += f" {keep_failed_step(workdir, call, self._runner.constants())}"
        self.conclude(outcome)

    def conclude(self, outcome: str, *, may_save: bool = True) -> None:
        """Fails with the error, and a note that names the step and says what became of the job."""
        error, note = self._error, f"{_culprit(self.suspects)} {outcome}".rstrip()
        self.forget()
        if error is not None:
            error.add_note(note)
            self._control.fail(error, may_save=may_save)
        self._agreement.reach()


def _culprit(suspects: range) -> str:
    first, last = suspects[0], suspects[-1]
    steps = f"Step {first}" if first == last else f"One of the steps {first} to {last}"
    return f"{steps} raised this."
