"""Jobs and members side by side: how each has ended, its scores, and its group of seeds."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxhooks.config import flattened
from jaxhooks.errors import FAILURES
from jaxhooks.escaping import printable, some_of
from jaxhooks.goal import Directions, Goal
from jaxhooks.population.groups import (
    Band,
    Scores,
    band_of,
    differing,
    grouped,
    require_own_settings,
)
from jaxhooks.population.members import COPIED_CURVE, settings_in_words
from jaxhooks.summaries.series import History, ending_of
from jaxhooks.workdir.lock import Start


class Compared(Protocol):
    """What is needed of a job. A `WorkdirReader` has it."""

    @property
    def history(self) -> History: ...
    @property
    def start(self) -> Start | None: ...


class Row(NamedTuple):
    """A job, or one member of it."""

    workdir: str
    member: int | None

    def __str__(self) -> str:
        return printable(self.workdir + ("" if self.member is None else f", member {self.member}"))


class RowGroup(NamedTuple):
    """The rows that differ only in some settings, such as the seed, and what sets them apart."""

    rows: list[Row]
    settings: dict[str, Any]


class Comparison:
    """Jobs by the names of their workdirs. A population has a row for each member.

    Attributes:
        metrics: those that are compared. The first decides the order.
        endings: of each row: a member's number, and the steps at which it has failed or stopped.
    """

    def __init__(self, jobs: Mapping[str, Compared], metrics: Sequence[str] = ()) -> None:
        self._jobs = jobs
        self.histories: dict[Row, History] = {}
        for workdir, job in jobs.items():
            whole = job.history
            members = {Row(workdir, i): whole.member(i) for i in range(len(whole.members))}
            self.histories |= members or {Row(workdir, None): whole}
        self.curve_names = [
            *dict.fromkeys(name for each in self.histories.values() for name in each)
        ]
        default = "eval/loss" if "eval/loss" in self.curve_names else "loss"
        self.metrics = [*dict.fromkeys(metrics)] or [default]
        self.endings = {row: self._ending(row) for row in self.histories}

    def require_metrics(self) -> None:
        for metric in self.metrics:
            if metric not in self.curve_names:
                raise ValueError(
                    f"No job has a curve {metric!r}. They have: {some_of(self.curve_names, 30)}. "
                    "Name one of those with --metric."
                )

    def ranking(self, goals: Sequence[Goal]) -> dict[str, Any]:
        """What `compare --json` prints: the best row first, and those that have failed last."""
        configs = {row: flattened(history.config) for row, history in self.histories.items()}
        settings = differing([*configs.values()])
        jobs = [
            {
                "workdir": row.workdir,
                **self.endings[row],
                "settings": {name: config[name] for name in settings if name in config},
                "metrics": {goal.metric: scores_of(self.histories[row], goal) for goal in goals},
            }
            for row, config in configs.items()
        ]

        def rank(job: dict[str, Any]) -> tuple[bool, bool, float]:
            best = (job["metrics"][goals[0].metric] or {}).get("best") if goals else None
            has_failed = job.get("failed_at") is not None
            return has_failed, best is None, 0 if best is None else goals[0].cost(best)

        best = {goal.metric: goal.best for goal in goals}
        return {"settings": settings, "best": best, "jobs": sorted(jobs, key=rank)}

    def given_configs(self) -> list[dict[str, Any]]:
        """Each row's config. A member counts with the settings that it was given."""
        configs = []
        for row in self.histories:
            job = self._jobs[row.workdir].history
            own = {} if row.member is None else job.members[row.member]
            configs.append(flattened({**job.config, **own}))
        return configs

    def groups(self, over: Sequence[str]) -> tuple[list[RowGroup], list[str]]:
        """The groups, and the workdirs that repeat a seed.

        Those may differ in what no config says, so they are not pooled.
        """
        rows = list(self.histories)
        configs = self.given_configs()
        by_settings = grouped(configs, over, "--over")
        copies = {
            place: flattened(history.config)
            for place, history in enumerate(self.histories.values())
            if COPIED_CURVE in history
        }
        require_own_settings(by_settings, copies, "--over")
        groups = []
        repeating: dict[str, None] = {}
        for group in by_settings:
            own = [rows[place] for place in group.places]
            seeds = [{name: configs[place].get(name) for name in over} for place in group.places]
            by_seed = [_workdirs(own[place] for place in x.places) for x in grouped(seeds, ())]
            repeats = [workdir for each in by_seed if len(each) > 1 for workdir in each]
            if not repeats:
                groups.append(RowGroup(own, group.settings))
                continue
            repeating |= dict.fromkeys(repeats)
            for workdir in _workdirs(own):
                groups.append(RowGroup([x for x in own if x.workdir == workdir], group.settings))
        return groups, [*repeating]

    def ranking_of_groups(
        self, groups: Sequence[RowGroup], goals: Sequence[Goal], over: Sequence[str]
    ) -> dict[str, Any]:
        """What `compare --over --json` prints, with the best median first."""
        ranked = []
        for group in groups:
            failed = {row for row in group.rows if self.has_failed(row)}
            metrics = {}
            ranks = []
            for goal in goals:
                each = [
                    None if row in failed else scores_of(self.histories[row], goal)
                    for row in group.rows
                ]
                last = Scores([scores and scores["last"] for scores in each], goal)
                best = Scores([scores and scores["best"] for scores in each], goal)
                steps = [scores["last_step"] for scores in each if scores]
                metrics[goal.metric] = {
                    "scored": len(steps),
                    "last": last.quantile(0.5),
                    "last_quartiles": [last.quantile(0.25), last.quantile(0.75)],
                    "last_steps": [min(steps), max(steps)] if steps else None,
                    "best": best.quantile(0.5),
                }
                ranks.append(best.rank)
            entry = {
                "settings": group.settings,
                "jobs": [{"workdir": row.workdir, **self.endings[row]} for row in group.rows],
                "failed": len(failed),
                "metrics": metrics,
            }
            ranked.append(((ranks[:1], bool(failed)), entry))
        return {
            "over": [*over],
            "settings": [*dict.fromkeys(name for group in groups for name in group.settings)],
            "best": {goal.metric: goal.best for goal in goals},
            "groups": [entry for _, entry in sorted(ranked, key=lambda each: each[0])],
        }

    def has_failed(self, row: Row) -> bool:
        return self.endings[row].get("failed_at") is not None

    def band(self, group: RowGroup, metric: str) -> Band:
        return band_of(
            [self.histories[row].get(metric) for row in group.rows],
            [self.endings[row].get("failed_at") for row in group.rows],
        )

    def _ending(self, row: Row) -> dict[str, Any]:
        """A member's number and ending. A lone job has only `failed_at`, and only if it failed."""
        history = self.histories[row]
        start = self._jobs[row.workdir].start
        ending = {} if row.member is None else {"member": row.member, **ending_of(history)}
        if ending.get("failed_at") is not None:
            return ending
        if start and start.reason in FAILURES and ending.get("stopped_at") is None:
            return ending | {"failed_at": start.last_step}
        if "nan/skips" in history:  # then a step that is not finite has done no harm
            return ending
        for name in (self.metrics[0], "loss"):  # which no guard may have watched
            if name in history and not math.isfinite(history[name].values[-1]):
                return ending | {"failed_at": int(history[name].steps[-1])}
        return ending


def common_goal(metric: str, directions: Iterable[Directions]) -> Goal:
    """With the jobs' own direction, or else that of the name. Raises if it is in doubt."""
    own = {each.own(metric) for each in directions} - {None}
    if len(own) > 1:
        raise ValueError(f"The jobs differ in whether more {metric} is better. Give --best.")
    return Directions().goal(metric, *own, option="--best ")


def scores_of(history: History, goal: Goal) -> dict[str, Any] | None:
    """A curve's last and best values, with their steps."""
    if goal.metric not in history:
        return None
    steps = history[goal.metric].steps
    values = history[goal.metric].values
    scores = {
        "last": values[-1].item(),
        "last_step": steps[-1].item(),
        "best": None,
        "best_step": None,
    }
    if not np.isnan(values).all():
        at = np.nanargmin(goal.cost(1.0) * values)
        scores |= {"best": values[at].item(), "best_step": steps[at].item()}
    return scores


def labels_of(groups: Sequence[RowGroup]) -> list[str]:
    """Each group's settings, after its workdirs if they are needed to tell it from another."""
    names = [settings_in_words(group.settings) if group.settings else "" for group in groups]
    counts = Counter(names)
    labels = []
    for name, group in zip(names, groups, strict=True):
        if not name or counts[name] > 1:
            name = ", ".join(filter(None, [workdirs_in_short(_workdirs(group.rows)), name]))
        labels.append(printable(name))
    return labels


def workdirs_in_short(workdirs: Sequence[str]) -> str:
    return workdirs[0] + (f" and {len(workdirs) - 1} more" if len(workdirs) > 1 else "")


def _workdirs(rows: Iterable[Row]) -> list[str]:
    return [*dict.fromkeys(row.workdir for row in rows)]
