"""The least and the greatest value of each score that a job's hooks have added, saved or not."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Self

from jaxhooks import exact_json
from jaxhooks.exact_json import Json
from jaxhooks.goal import Goal
from jaxhooks.population.members import curve_name, split_curve_name
from jaxhooks.population.parentage import Parentage


class ExtremeScores:
    """The least and greatest score of each metric so far.

    They are part of each checkpoint's record, so forks inherit them and rollbacks undo them.
    """

    def __init__(self) -> None:
        self._found: dict[str, dict[str, list[float]]] = {"min": {}, "max": {}}  # [step, value]

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        scores = cls()
        scores.set_state(saved)
        return scores

    def set_state(self, saved: Json) -> None:
        """`saved` is None in a checkpoint that has no such record."""
        self._found = {"min": {}, "max": {}} if saved is None else exact_json.decode(saved)

    def get_state(self) -> Json:
        return exact_json.encode(self._found)

    def enter(self, step: int, scores: Mapping[str, float]) -> None:
        for best, found in self._found.items():
            for metric, value in scores.items():
                so_far = found[metric][1] if metric in found else None
                if Goal(metric, best).improves(value, so_far):
                    found[metric] = [step, value]

    def keep_members(self, parentage: Parentage) -> None:
        """Gives each member of a fork the scores of its parent."""
        for best, found in self._found.items():
            kept = {}
            by_parent = defaultdict[str, dict[int, list[float]]](dict)
            for name, extreme in found.items():
                metric, member = split_curve_name(name) if parentage.parent_count else (name, "0")
                if member and member.isdigit():
                    by_parent[metric][int(member)] = extreme
                elif not (member and parentage.is_lone):  # a lone job has no median
                    kept[name] = extreme
            for metric, extremes in by_parent.items():
                for heir, extreme in parentage.by_heir(extremes).items():
                    kept[metric if parentage.is_lone else curve_name(metric, heir)] = extreme
            self._found[best] = kept

    def forget_after(self, step: int) -> None:
        for best, found in self._found.items():
            self._found[best] = {metric: at for metric, at in found.items() if at[0] <= step}

    def best(self, goal: Goal) -> dict[int, float]:
        """The best value under its step. It is empty if no hook has added that metric."""
        if goal.metric not in self._found[goal.best]:
            return {}
        step, value = self._found[goal.best][goal.metric]
        return {int(step): value}
