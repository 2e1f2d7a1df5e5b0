"""What "best" means."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Goal:
    """A metric, and whether its "min" or "max" is best. NaN never is, and the first wins a tie."""

    metric: str
    best: str

    def cost(self, value: float) -> float:
        """`value` with the sign that makes less better. Given a cost, it returns the value."""
        return value if self.best == "min" else -value

    def improves(self, value: float, so_far: float | None, margin: float = 0.0) -> bool:
        return self.cost(value) < (math.inf if so_far is None else self.cost(so_far) - margin)

    def best_step(self, metrics_by_step: Mapping[int, Mapping[str, float]]) -> int | None:
        """None if no step has a number for the metric."""
        costs = [
            (self.cost(metrics[self.metric]), step)
            for step, metrics in metrics_by_step.items()
            if not math.isnan(metrics.get(self.metric, math.nan))
        ]
        return min(costs)[1] if costs else None
