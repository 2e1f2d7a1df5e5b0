"""What a step has raised on the devices, while the job finds out which step it was."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class StepError:
    """The job goes back to before the suspects and takes them in shorter runs, until one is left.

    Attributes:
        error: None on a process that has not seen it.
        suspects: the steps that were in flight.
    """

    error: Exception | None
    suspects: range

    def end_of_run(self, first: int) -> int:
        """No run goes past the suspects, as a `Loop` may have no batch with which to end it."""
        steps = min(math.isqrt(len(self.suspects)), self.suspects.stop - first)
        return first - 1 + max(steps, 1)

    def noted(self, outcome: str) -> Exception | None:
        """The error, with a note that names the step and says what has become of the job."""
        first, last = self.suspects[0], self.suspects[-1]
        culprit = f"Step {first}" if first == last else f"One of the steps {first} to {last}"
        if self.error is not None:
            self.error.add_note(f"{culprit} raised this. {outcome}".rstrip())
        return self.error
