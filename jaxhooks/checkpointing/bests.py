"""Which steps have the best values of the metrics that a job cares for."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxhooks.checkpointing.retention import Kept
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
        self._followed: set[Goal] = set()  # with those of earlier starts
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
        self._followed.add(goal)
        self._so_far = dict.fromkeys([goal, *self._of_members(goal)]) | self._so_far

    def _of_members(self, goal: Goal) -> list[Goal]:
        return [Goal(curve_name(goal.metric, member), goal.best) for member in range(self._members)]

    def start_from(self, checkpoints: Sequence[CheckpointInfo]) -> None:
        self._so_far = dict.fromkeys(self._so_far)
        metrics = {each.step: each.metrics for each in checkpoints}
        for goal, kept in self._best_of_each(self._followed, checkpoints):
            self._so_far[goal] = metrics[kept.step][goal.metric]

    def enter(self, scalars: Mapping[str, float]) -> bool:
        """Whether any of them is a new best."""
        better = {
            goal: scalars[goal.metric]
            for goal, so_far in self._so_far.items()
            if goal.metric in scalars and goal.improves(scalars[goal.metric], so_far)
        }
        self._so_far = self._so_far | better
        return bool(better)

    def among(self, checkpoints: Sequence[CheckpointInfo]) -> set[Kept]:
        return {kept for _, kept in self._best_of_each(self._followed, checkpoints)}

    def after_rollback(self, checkpoints: Sequence[CheckpointInfo], target: int) -> set[Kept]:
        """The checkpoint that a rollback to `target` would read, and the bests from then on."""
        earlier = [each for each in checkpoints if each.step <= target]
        whole = [Kept(each.step) for each in earlier if not each.is_thinned]
        return {*whole[-1:], *self.among(earlier)}

    def by_rule(self, checkpoints: Sequence[CheckpointInfo]) -> dict[str, set[Kept]]:
        """The best steps for each goal that this start has asked for, under a name for it."""
        return {
            f"{goal.best} {goal.metric}": {
                kept for _, kept in self._best_of_each([goal], checkpoints)
            }
            for goal in self._goals
        }

    def _best_of_each(
        self, goals: Iterable[Goal], checkpoints: Sequence[CheckpointInfo]
    ) -> Iterator[tuple[Goal, Kept]]:
        """The best step of the whole job and that of each member, for each of those goals."""
        whole = {each.step: each.metrics for each in checkpoints if not each.is_thinned}
        having = defaultdict[str, dict[int, Mapping[str, float]]](dict)  # by metric, then by step
        for each in checkpoints if self._members else ():
            for name in each.metrics:
                having[name][each.step] = each.metrics
        for goal in goals:
            step = goal.best_step(whole)
            if step is not None:
                yield goal, Kept(step)
            for member, own in enumerate(self._of_members(goal)):
                step = own.best_step(having[own.metric])
                if step is not None:
                    yield own, Kept(step, member)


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
