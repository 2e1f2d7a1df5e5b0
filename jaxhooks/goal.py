"""What "best" means, and whether it is a metric's least or greatest value."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

_BY_LAST_WORD = {
    "loss": "min",
    "error": "min",
    "perplexity": "min",
    "accuracy": "max",
    "return": "max",
    "reward": "max",
}
# Any of these words or signs in a name may turn the meaning of its last word round.
_TURNING_WORD = re.compile(r"neg(ated|ative)?|minus|inv(erse|erted)?|std|var(iance)?|cost")
_TURNING_SIGN = re.compile(r"(^|[/(])\s*(1\s*)?-|^1\s*/")
_CAMEL_CASE_GAP = re.compile(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


@dataclass(frozen=True)
class Goal:
    """A metric, and whether its "min" or "max" is best. NaN never is, and the first wins a tie."""

    metric: str
    best: str

    def cost(self, value: float) -> float:
        """`value` with the sign that makes less better. Given a cost, it returns the value."""
        return value if self.best == "min" else -value

    def improves(self, value: float, so_far: float | None, margin: float = 0.0) -> bool:
        if so_far is None:
            return not math.isnan(value)
        return self.cost(value) < self.cost(so_far) - margin

    def best_step(self, metrics_by_step: Mapping[int, Mapping[str, float]]) -> int | None:
        """None if no step has a number for the metric."""
        costs = [
            (self.cost(metrics[self.metric]), step)
            for step, metrics in metrics_by_step.items()
            if not math.isnan(metrics.get(self.metric, math.nan))
        ]
        return min(costs)[1] if costs else None


@dataclass
class Directions:
    """Whether "min" or "max" is best for each of a job's metrics, over all its starts.

    Attributes:
        kept: for the metrics whose best steps the job's hooks have asked for.
        sure: those that a hook or a name has given, in this job or in its parents. It lacks those
            of release 0.1.0, which recorded "min" also where nobody had said so.
    """

    kept: dict[str, str] = field(default_factory=dict)
    sure: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        """Those of the job that saved a checkpoint's record."""
        kept = record.get("best")
        if kept is None:
            kept = _in_states_of_hooks(record.get("hooks", {}))
        return cls(dict(kept), dict(record.get("directions") or {}))

    def for_fork(self) -> Self:
        greatest = {metric: best for metric, best in self.kept.items() if best == "max"}
        return type(self)(sure=greatest | self.sure)

    def own(self, metric: str) -> str | None:
        """The job's own direction for the metric, if it has one."""
        return self.kept.get(metric) or self.sure.get(metric)

    def goal(self, metric: str, best: str | None = None, *, option: str = "best=") -> Goal:
        """With `best`, or else the job's own direction, or else that of the metric's name."""
        best = best or self.own(metric) or _by_name(metric)
        if best is None:
            raise ValueError(
                f"It is not known whether a lower or a higher {metric!r} is better: no hook of the "
                f"job has said so, and the name leaves it in doubt. Write {option}'min' or "
                f"{option}'max'."
            )
        return Goal(metric, best)

    def settle(self, asked: Sequence[tuple[str, str | None]]) -> list[Goal]:
        """The goal for each `(metric, best)` that the hooks of this start have asked for."""
        for metric in dict.fromkeys(metric for metric, _ in asked):
            given = {best for name, best in asked if name == metric and best}
            is_released = metric in self.kept and metric not in self.sure
            if len(given) == 2:
                # Release 0.1.0 let hooks disagree, and recorded "max". Such a job still resumes.
                if not (is_released and self.kept[metric] == "max"):
                    raise ValueError(
                        f"One hook has best='min' for {metric!r}, and another has best='max'. Give "
                        "best= to one of them only. To keep both extremes, add the metric again "
                        "under another name."
                    )
            elif given or not is_released:
                self.kept[metric] = self.sure[metric] = self.goal(metric, *given).best
        return [self.goal(metric, best) for metric, best in asked]


def _by_name(metric: str) -> str | None:
    words = re.findall(r"[^\W_]+", _CAMEL_CASE_GAP.sub(" ", metric).lower())
    if not words or _TURNING_SIGN.search(metric) or any(map(_TURNING_WORD.fullmatch, words)):
        return None
    if words[-2:-1] == ["to"]:  # as in steps_to_accuracy
        return None
    return _BY_LAST_WORD.get(words[-1])


def _in_states_of_hooks(states: Mapping[str, Any]) -> dict[str, str]:
    """The oldest records have directions only in the states of EvalHook and EarlyStoppingHook."""
    found = []
    for state in states.values():
        if isinstance(state, dict) and state.keys() == {"goal", "best", "misses"}:
            found.append(state["goal"])
        elif isinstance(state, dict):
            found += [key.split(" ", 1) for key in state if key.startswith(("min ", "max "))]
    return {metric: best for best, metric in sorted(found, reverse=True)}  # "max" wins
