"""Why training halted."""

from dataclasses import dataclass, field
from typing import Any

_MOST_NAMES = 5


@dataclass(frozen=True)
class Halt:
    """The step at which training halted, and one of three causes.

    Attributes:
        metrics: the `halt_on` metrics that are not finite at this step, with their values.
        leaves: the leaves that a save or the stop found not finite, such as `state['w']`. They may
            have been so for some steps.
        reason: what a hook gave `ctx.request_halt`.
    """

    step: int
    metrics: dict[str, Any] = field(default_factory=dict)
    leaves: tuple[str, ...] = ()
    reason: str = ""

    def __str__(self) -> str:
        causes = [f"the metric {name!r} is {value}" for name, value in self.metrics.items()]
        if self.leaves:
            named = ", ".join(self.leaves[:_MOST_NAMES])
            if len(self.leaves) > _MOST_NAMES:
                named += f" and {len(self.leaves) - _MOST_NAMES} more leaves"
            causes.append(f"NaN or infinity was found in {named}")
        return f"At step {self.step} {self.reason or ' and '.join(causes)}."
