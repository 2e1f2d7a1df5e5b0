"""How training ended."""

import functools
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
from etils import epath

from jaxhooks import checks
from jaxhooks.devices.host_copy import row_through_host
from jaxhooks.escaping import some_of
from jaxhooks.notices import Notice
from jaxhooks.population.groups import Scores, grouped, require_own_settings
from jaxhooks.population.members import settings_in_words
from jaxhooks.population.status import FinalStatus
from jaxhooks.programs.snapshots import Record
from jaxhooks.reader import history
from jaxhooks.refs import RefPlaces, values_of
from jaxhooks.summaries.series import History
from jaxhooks.trees import PyTree, Skeleton


class Member:
    """How one member of a population ended.

    Attributes:
        index: its place in `members`.
        config: its last settings.
        lineage: the copies and changes of settings that have led to its state, oldest first.
        metrics: the last value that it had of each, such as that of its last evaluation.
        failed_at: the first step at which it raised or a watched metric was not finite, or at
            which a save or a stop found that its state was not.
        stopped_at: the step after which a hook stopped it, if one did.
        origin: a `jaxhooks.debug.Origin`, for the first few that have failed.
    """

    def __init__(self, index: int, whole: "Result", outcome: FinalStatus) -> None:
        population = outcome.population
        self._whole = whole
        self.index = index
        self.config = dict(population.configs[index])
        self.lineage = population.lineages.get(index, ())
        self.metrics = {name: values[index] for name, values in outcome.latest.items()}
        self.failed_at = population.failed_at.get(index)
        self.stopped_at = population.stopped_at.get(index)
        self.origin = None if self.failed_at is None else outcome.origins.get(index)

    @functools.cached_property
    def state(self) -> PyTree:
        """As a job of its own would have it. None if it has failed."""
        if self.failed_at is not None:
            return None
        skeleton, leaves = Skeleton.split(values_of(self._whole.state))
        own = skeleton.fill(row_through_host(leaf, self.index) for leaf in leaves)
        return RefPlaces.of(self._whole.state).with_refs(own)

    @property
    def history(self) -> History:
        """Its own curves, as `jh.history(workdir, member=index)` gives them."""
        return self._whole.history.member(self.index)

    def __repr__(self) -> str:
        ends = {"failed": self.failed_at, "stopped": self.stopped_at}
        end = "".join(f", {how} at step {at}" for how, at in ends.items() if at is not None)
        return f"<Member {self.index} ({settings_in_words(self.config)}){end}>"


@dataclass(frozen=True)
class Result:
    """How training ended. Another job can go on from it, with `start_from`.

    In a notebook it shows as the page that `jaxhooks report` writes.

    Attributes:
        state: the state after `step` steps.
        metrics: those of that step, on the host, with what hooks added there.
        stop_reason: "steps", "data", "nan", or the reason that a hook gave.

    In a population, `state` and `metrics` have a leading axis of members. One that was stopped has
    its last values there. One that has failed has zeros in `state`, and NaN in `metrics`.
    """

    state: PyTree
    step: int
    metrics: dict[str, Any]
    stop_reason: str
    _: KW_ONLY
    # What a checkpoint would hold, or the reason that there is none.
    _record: Record | str = field(default="no job has returned it", repr=False, compare=False)
    # The curves, or the workdir that has them.
    _curves: History | epath.Path | None = field(default=None, repr=False, compare=False)
    _members: FinalStatus | None = field(default=None, repr=False, compare=False)
    _notices: tuple[Notice, ...] = field(default=(), repr=False, compare=False)

    def _repr_html_(self) -> str:
        from jaxhooks.reports.of_results import view_of_result  # which imports Matplotlib

        return view_of_result(
            self.step,
            self.stop_reason,
            history=self.history,
            record={} if isinstance(self._record, str) else self._record,
            notices=self._notices,
            workdir=None if isinstance(self._curves, History) else self._curves,
        )

    @functools.cached_property
    def history(self) -> History:
        """The job's curves, as `jh.history` gives them. With no workdir only the chief has any.

        In memory, a curve is thinned evenly beyond 10,000 points, or 1,000 with more than 64
        members.
        """
        curves = History({}, {}) if self._curves is None else self._curves
        return curves if isinstance(curves, History) else history(curves)

    @functools.cached_property
    def members(self) -> tuple[Member, ...]:
        """One for each of `train`'s `members`, in their order."""
        outcome = self._members
        if outcome is None:
            return ()
        # Not this result itself, or its state would wait for the collector.
        whole = replace(self, _members=None)
        if "history" in vars(self):
            vars(whole)["history"] = self.history
        return tuple(Member(index, whole, outcome) for index in range(len(outcome.population)))

    def best(
        self,
        metric: str = "eval/loss",
        best: str | None = None,
        *,
        over: str | Iterable[str] | None = None,
    ) -> Member:
        """The member with the best last value of `metric`, and never one that has failed.

        `best` is "min" or "max". By default it is the job's own direction for that metric, or else
        that of its name. The first wins a tie, and NaN never wins.

        With `over`, such as "seed", the members that differ only in those settings form a group.
        It returns the member that is nearest the median of the group with the best median. A member
        that has failed, or whose value is not finite, counts as the worst of its group.
        """
        if best is not None:
            checks.one_of("best", best, ("min", "max"))
        outcome = self._members
        if outcome is None:
            raise ValueError("This job has no members to choose from. Train it with members=.")
        scalars = {name: values for name, values in outcome.latest.items() if values.ndim == 1}
        if metric not in scalars:
            raise ValueError(
                f"best asks for the metric {metric!r}, but the members' scalar metrics are: "
                f"{some_of(sorted(scalars), 30)}. Name one of those."
            )
        goal = outcome.directions.goal(metric, best)
        values = scalars[metric].astype(np.float64)
        values[[*outcome.population.failed_at]] = np.nan
        if np.isnan(values).all():
            raise ValueError(f"No member has a number for the metric {metric!r}: all have NaN.")
        if over is None:
            costs = goal.cost(1.0) * values
            return self.members[int((costs == np.nanmin(costs)).argmax())]

        groups = grouped(outcome.population.given, checks.names("over", over))
        copies = [m for m in self.members if any(c.source is not None for c in m.lineage)]
        require_own_settings(groups, {member.index: member.config for member in copies})
        scored = [(group, Scores(values[group.places], goal)) for group in groups]
        group, scores = min(scored, key=lambda each: each[1].rank)
        if scores.quantile(0.5) is None:
            raise ValueError(
                f"No group has a median of {metric!r}: in each, at least half of the members have "
                "failed or have no finite value. Leave over= out for the best of those that remain."
            )
        return self.members[group.places[scores.typical]]
