"""A job's curves, as arrays."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxhooks import checks, extras
from jaxhooks.config import Config
from jaxhooks.escaping import printable, some_of
from jaxhooks.population.groups import Band, Group, band_of, grouped, require_own_settings
from jaxhooks.population.members import (
    COPIED_CURVE,
    END_CURVES,
    MEDIAN,
    SET_CURVES,
    MemberConfig,
    checked_member,
    curve_name,
    label,
    settings_in_words,
    split_curve_name,
)


@dataclass(frozen=True, eq=False, init=False)
class Series:
    """One curve, as float64 arrays with an element for each point.

    Attributes:
        steps: integers, ascending and each once.
        values: those at these steps.
        lows: the least value of any step since the previous point, NaN apart. It equals `values`
            where the log does not say, as for scores, medians over members and older logs.
        highs: likewise the greatest.
    """

    steps: np.ndarray
    values: np.ndarray
    lows: np.ndarray
    highs: np.ndarray

    def __init__(
        self,
        steps: np.ndarray,
        values: np.ndarray,
        lows: np.ndarray | None = None,
        highs: np.ndarray | None = None,
    ) -> None:
        vars(self).update(
            steps=steps,
            values=values,
            lows=values if lows is None else lows,
            highs=values if highs is None else highs,
        )

    def __len__(self) -> int:
        return len(self.steps)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Series)
            and np.array_equal(self.steps, other.steps)
            and np.array_equal(self.values, other.values, equal_nan=True)
            and np.array_equal(self.lows, other.lows, equal_nan=True)
            and np.array_equal(self.highs, other.highs, equal_nan=True)
        )


def series_of(steps: Any, *numbers: Any) -> Series:
    """Makes a curve of points in the order of their writing. At one step, the last counts.

    `numbers` are their values, and perhaps their lows and highs.
    """
    steps = np.asarray(steps, np.int64)
    columns = [np.asarray(column, np.float64) for column in numbers]
    if (steps[:-1] < steps[1:]).all():
        return Series(steps, *columns)
    unique, latest = np.unique(steps[::-1], return_index=True)
    return Series(unique, *(column[::-1][latest] for column in columns))


def joined(first: Series, second: Series) -> Series:
    """The points of both. At one step, that of the second counts."""
    pairs = zip(vars(first).values(), vars(second).values(), strict=True)
    return series_of(*map(np.concatenate, pairs))


class History(Mapping[str, Series]):
    """A mapping from the name of each curve, such as "loss" or "eval/loss", to its `Series`.

    Attributes:
        config: the job's, as it was last given. Empty if it never was.
        members: a population's configs, as they were given. Its curves have names such as
            "loss/member_3".
    """

    def __init__(
        self, series: Mapping[str, Series], config: Config, members: Sequence[MemberConfig] = ()
    ) -> None:
        self._series = {name: series[name] for name in sorted(series, key=_rank) if series[name]}
        self.config = config
        self.members = list(map(dict, members))

    def member(self, member: int) -> "History":
        """One member's curves under their plain names, and the job's config with its settings.

        Those are its last, if numbers among them have been set or copied.
        """
        index = checked_member(member, len(self.members), "the job")
        curves = self._by_member.get(str(index), {})
        settings = dict(self.members[index])
        for name, given in settings.items():
            if SET_CURVES + name in curves:
                last = float(curves[SET_CURVES + name].values[-1])
                settings[name] = type(given)(last) if last.is_integer() else last
        return History(curves, {**self.config, **settings})

    @functools.cached_property
    def _by_member(self) -> dict[str | None, dict[str, Series]]:
        curves: dict[str | None, dict[str, Series]] = defaultdict(dict)
        for name, series in self._series.items():
            own_name, member = split_curve_name(name)
            curves[member][own_name] = series
        return curves

    def __getitem__(self, name: str) -> Series:
        if name not in self._series and self.members and name in self._by_member[MEDIAN]:
            raise KeyError(
                f"Each member has its own curve {name!r}. Ask for history.member(0)[{name!r}], or "
                f"for their median, {curve_name(name, MEDIAN)!r}."
            )
        if name not in self._series:
            raise KeyError(f"There is no curve {name!r}. The curves are: {some_of(self, 30)}.")
        return self._series[name]

    def __contains__(self, name: object) -> bool:
        return name in self._series

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

    def plot(self, *names: str, over: str | Iterable[str] | None = None) -> Any:
        """A Matplotlib figure of those curves, by default of all but the job's timings.

        A band runs from each curve's `lows` to its `highs`. Curves such as "loss" and "eval/loss"
        share their axes. In a population a name stands for the curves of all members.

        With `over`, such as "seed", the members that differ only in those settings form a group,
        which is drawn as its median and its quartiles. A member that has ended keeps its last
        finite value, and a group's curve ends where half of its members have failed.
        """
        from jaxhooks.summaries import charts

        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"plot takes names one by one, but got {[*names]}. Write plot(*names).")
        if over is not None and not self.members:
            raise ValueError(
                f"over is {over!r}, but this history has no members to group. Leave over= out. For "
                "separate jobs, run: jaxhooks compare WORKDIR... --over NAME --plot FILE"
            )
        if not self.members:
            chosen = names or [name for name in self if not is_timing(name)] or [*self]
            return charts.limited_figure(panels_of(self, chosen))
        panels: dict[str, dict[str, Series]] = defaultdict(dict)
        for index, config in enumerate(self.members):
            for name, series in self._by_member[str(index)].items():
                panels[name][label(index, config)] = series
        names = names or tuple(name for name in panels if not is_event(name))
        if over is None:
            return charts.limited_figure(
                {name: panels.get(name) or {name: self[name]} for name in names}
            )
        over = checks.names("over", over)
        groups = grouped(self.members, over)
        copies = [i for i in range(len(self.members)) if COPIED_CURVE in self._by_member[str(i)]]
        require_own_settings(groups, {index: self.member(index).config for index in copies})
        return charts.limited_figure(
            {
                name: self._bands(name, groups) if name in panels else {name: self[name]}
                for name in names
            },
            over,
        )

    def _bands(self, name: str, groups: Sequence[Group]) -> dict[str, Band]:
        bands = {}
        for group in groups:
            members = [self._by_member[str(place)] for place in group.places]
            failed_at = [ending_of(curves)["failed_at"] for curves in members]
            words = settings_in_words(group.settings) if group.settings else "all members"
            bands[printable(words)] = band_of([curves.get(name) for curves in members], failed_at)
        return bands

    def to_pandas(self) -> Any:
        """A `DataFrame` with a row a step and a column a curve, and NaN where one has no point."""
        extras.require("pandas", "plot", "History.to_pandas")
        import pandas as pd

        columns = {name: pd.Series(each.values, each.steps) for name, each in self.items()}
        return pd.DataFrame(columns).rename_axis("step")

    def __repr__(self) -> str:
        last = max((each.steps[-1] for each in self.values()), default=0)
        return f"<History up to step {last}: {some_of(self)}>"

    def _repr_html_(self) -> str:
        from jaxhooks.summaries import charts

        return charts.as_html(self, self.config)


def panels_of(history: History, names: Sequence[str]) -> dict[str, dict[str, Series]]:
    """By the title of a chart, those of the curves that belong in it."""
    panels: dict[str, dict[str, Series]] = {}
    for name in sorted(names, key=lambda name: "/" in name):
        metric = name.rpartition("/")[2]  # "eval/loss" joins "loss", but a total has another scale
        is_kin = metric in panels and not name.startswith("total/")
        panels.setdefault(metric if is_kin else name, {})[name] = history[name]
    return panels


def ending_of(member: Mapping[str, Series]) -> dict[str, int | None]:
    """The steps at which a member has failed and stopped, as "failed_at" and "stopped_at".

    An end that a copy has since undone does not count.
    """
    last = {name: member[name].values[-1] if name in member else np.nan for name in END_CURVES}
    return {name: None if np.isnan(step) else int(step) for name, step in last.items()}


def is_event(name: str) -> bool:
    """Whether a member's curve of that name tells what was done to it, and is no metric."""
    return name in (*END_CURVES, COPIED_CURVE) or name.startswith(SET_CURVES)


def is_timing(name: str) -> bool:
    return name.startswith(("goodput/", "hosts/")) or name.endswith("/sec") or name == "utilisation"


def _rank(name: str) -> tuple[int, bool, bool, bool, str]:
    name, member = split_curve_name(name)
    place = -1 if member in (None, MEDIAN) else int(member or 0)
    return place, is_timing(name), name != "loss", not name.endswith("/loss"), name
