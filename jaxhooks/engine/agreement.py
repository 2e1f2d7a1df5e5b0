"""The one point at which the processes of a job meet, and their requests take effect."""

from jaxhooks.cluster.peers import Span
from jaxhooks.engine.control import Control
from jaxhooks.engine.planner import Planner
from jaxhooks.programs.runner import Runner


class Agreement:
    """Every process makes the same calls in the same order, and acts only on what they return."""

    def __init__(self, control: Control, planner: Planner, runner: Runner) -> None:
        self._control, self._planner, self._runner = control, planner, runner

    def reach(self, *numbers: int) -> Span:
        """Has every process's requests take effect, and returns the span of their `numbers`."""
        span, plans = self._control.agree(self._runner.step, numbers)
        for request in plans:
            self._planner.grant(request)
        return span

    def is_so_anywhere(self, fact: bool) -> bool:
        return bool(self.reach(fact).high[0])
