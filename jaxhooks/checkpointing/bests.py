"""Which steps have the best values of the metrics that a job cares for."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxhooks.checkpointing.store import CheckpointInfo
from jaxhooks.goal import Directions, Goal
from jaxhooks.population.members import Population, by_member, curve_name


class Bests:
    """The best checkpoint is always kept, so the checkpoints tell what there is to beat."""

    def __init__(self, members: int) -> None:
        self._members = members
        self.directions = Directions()
        self._asked: list[tuple[str, str | None]] = []
        self._declared: list[tuple[str, str]] = []
        self._goals: list[Goal] = []
        self._is_settled = False
        self._so_far: dict[Goal, float | None] = {}

    def __bool__(self) -> bool:
        return bool(self._so_far)

    def inherit(self, directions: Directions) -> None:
        """Takes those of the checkpoint that the job starts from."""
        self.directions = directions

    def add(self, metric: str, best: str | None) -> None:
        self._asked.append((metric, best))
        if self._is_settled:
            self.settle()

    def declare(self, metric: str, best: str | None) -> None:
        """In a hook's `begin`, makes that the job's direction. It keeps no checkpoint for it."""
        if best is not None:
            self._declared.append((metric, best))

    def settle(self) -> None:
        """Decides the directions, once all hooks have begun. Raises if one is in doubt."""
        kept = {metric for metric, _ in self._asked} | self.directions.kept.keys()
        goals = self.directions.settle([*self._asked, *self._declared])
        self._goals = goals[: len(self._asked)]
        for metric in {metric for metric, _ in self._declared} - kept:
            del self.directions.kept[metric]
        self._is_settled = True
        for goal in self._goals:
            self._follow(goal)

    def direction(self, metric: str) -> str:
        """It goes by what the hooks have asked for so far."""
        given = [best for name, best in (*self._asked, *self._declared) if name == metric and best]
        return self.directions.goal(metric, min(given, default=None)).best

    def follow_earlier_goals(self) -> None:
        """Goes on with the goals of earlier starts, for the metrics that this one does not name."""
        for metric, best in self.directions.kept.items():
            self._follow(Goal(metric, best))

    def _follow(self, goal: Goal) -> None:
        self._so_far = dict.fromkeys(self._with_members(goal)) | self._so_far

    def _with_members(self, goal: Goal) -> list[Goal]:
        own = [Goal(curve_name(goal.metric, member), goal.best) for member in range(self._members)]
        return [goal, *own]

    def start_from(self, checkpoints: Sequence[CheckpointInfo]) -> None:
        self._so_far = dict.fromkeys(self._so_far)
        for checkpoint in checkpoints:
            self.enter(checkpoint.metrics)

    def enter(self, scalars: Mapping[str, float]) -> bool:
        """Whether any of them is a new best."""
        better = {
            goal: scalars[goal.metric]
            for goal, so_far in self._so_far.items()
            if goal.metric in scalars and goal.improves(scalars[goal.metric], so_far)
        }
        self._so_far = self._so_far | better
        return bool(better)

    def among(self, checkpoints: Sequence[CheckpointInfo]) -> set[int]:
        return _best_steps(self._so_far, checkpoints)

    def by_rule(self, checkpoints: Sequence[CheckpointInfo]) -> dict[str, set[int]]:
        """The best steps for each goal that this start has asked for, under a name for it."""
        return {
            f"{goal.best} {goal.metric}": _best_steps(self._with_members(goal), checkpoints)
            for goal in self._goals
        }


def _best_steps(goals: Iterable[Goal], checkpoints: Sequence[CheckpointInfo]) -> set[int]:
    metrics = {checkpoint.step: checkpoint.metrics for checkpoint in checkpoints}
    return {step for goal in goals if (step := goal.best_step(metrics)) is not None}


def scalars_of(
    metrics: Mapping[str, Any], population: Population | None, step: int
) -> dict[str, float]:
    """With each member's under names of their own, if it has a state at that step."""
    if population:
        present = population.took(step)
        present[[*population.failed_at]] = False
        metrics = by_member(metrics, present)
    return {name: float(value) for name, value in metrics.items() if _is_scalar(value)}


def _is_scalar(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.ndim == 0 and np.can_cast(value.dtype, np.float64, "same_kind")
    return isinstance(value, int | float)
