"""Groups of members, or of jobs, whose settings differ only in some, such as the seed.

A group is judged by its median, and the median must not flatter it. So nobody ever leaves a group:
one that has failed counts as the worst, and one that has stopped keeps its last value.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxhooks.escaping import some_of
from jaxhooks.goal import Goal

_MOST_POINTS = 4000  # of a band


class Curve(Protocol):
    @property
    def steps(self) -> np.ndarray: ...
    @property
    def values(self) -> np.ndarray: ...


@dataclass(frozen=True)
class Group:
    """The places of some configs in a list, and their settings that other groups do not share."""

    places: list[int]
    settings: dict[str, Any]


def grouped(
    configs: Sequence[Mapping[str, Any]], over: Collection[str], option: str = "over"
) -> list[Group]:
    """Groups the configs that are equal but for the settings in `over`, in their order.

    `option` is what the user calls `over`.
    """
    known = dict.fromkeys(name for config in configs for name in config)
    for name in over:
        if name not in known:
            raise ValueError(
                f"{option} names {name!r}, but the settings are: {some_of(known, 30)}. Name the "
                "setting whose values are repeats of one experiment. Settings come from train's "
                "members=, and for separate jobs from its config=."
            )
    places = defaultdict(list)
    for place, config in enumerate(configs):
        rest = {name: value for name, value in config.items() if name not in over}
        places[_comparable(rest)].append(place)
    firsts = [configs[each[0]] for each in places.values()]
    names = [name for name in differing(firsts) if name not in over]
    return [
        Group(each, {name: first[name] for name in names if name in first})
        for each, first in zip(places.values(), firsts, strict=True)
    ]


def require_own_settings(
    groups: Sequence[Group], copies: Mapping[int, Mapping[str, Any]], option: str = "over"
) -> None:
    """Raises if a group would be credited with what other settings have done.

    `copies` has, by place, the last settings of each member that has taken another's state.
    """
    for group in groups:
        for last in (copies[place] for place in group.places if place in copies):
            for name, given in group.settings.items():
                if _comparable(last.get(name)) != _comparable(given):
                    raise ValueError(
                        f"A member that was given {name}={given!r} has become a copy with "
                        f"{name}={last.get(name)!r}, so its scores say nothing of its group. Name "
                        f"{name!r} in {option} too, or leave {option} out."
                    )


def differing(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """The names of the settings that not all configs have with one value."""
    values = defaultdict(list)
    for config in configs:
        for name, value in config.items():
            values[name].append(_comparable(value))
    return [name for name, each in values.items() if len(each) < len(configs) or len(set(each)) > 1]


def _comparable(value: Any) -> Hashable:
    """A key for a setting's value. As in `config.are_same`, 1 is not True, and NaN is NaN."""
    if isinstance(value, dict):
        return frozenset((name, _comparable(item)) for name, item in value.items())
    if isinstance(value, list):
        return "list", *map(_comparable, value)
    if isinstance(value, bool) or value != value:
        return "named", str(value)
    plain: Hashable = value
    return plain


class Scores:
    """A score for each of a group. Give None or NaN for one that has failed, or has no score.

    Any score that is not finite counts as the worst. A group in which half are so has no median.
    """

    def __init__(self, values: Sequence[Any] | np.ndarray, goal: Goal) -> None:
        costs = goal.cost(1.0) * np.asarray(values, np.float64)
        self._costs = np.where(np.isfinite(costs), costs, math.inf)
        self._ascending = np.sort(self._costs)
        self._goal = goal

    def quantile(self, share: float) -> float | None:
        """The score below which that share lie, or None if it falls among those with no score."""
        share_of_costs = share if self._goal.best == "min" else 1 - share
        cost = float(_quantile(self._ascending, share_of_costs))
        return self._goal.cost(cost) if math.isfinite(cost) else None

    @property
    def rank(self) -> tuple[float, float, float]:
        """Less is better: the median, the share that have no score, and the worse quartile."""
        median = float(_quantile(self._ascending, 0.5))
        quartile = float(_quantile(self._ascending, 0.75))
        return median, float(np.isinf(self._costs).mean()), quartile

    @property
    def typical(self) -> int:
        """The place of the score nearest the median. Of the two middle ones it is the worse."""
        middle = self._ascending[len(self._costs) // 2]
        return int((self._costs == middle).argmax())


def _quantile(ascending: np.ndarray, share: float) -> np.ndarray:
    """As `np.quantile` along the first axis, which would give NaN beside an infinity."""
    below, part = divmod(share * (len(ascending) - 1), 1)
    lower = ascending[int(below)]
    return np.asarray((1 - part) * lower + part * ascending[int(below) + 1] if part else lower)


class Band(NamedTuple):
    """A group's median curve, in `values`, and its quartiles.

    Attributes:
        extent: the least and greatest value of the quartiles, as far as the values of those that
            have not failed reach. It is empty if there are none.
        lacks: how many have failed or have no curve, in words. It is empty if none.
    """

    steps: np.ndarray
    values: np.ndarray
    lows: np.ndarray
    highs: np.ndarray
    extent: tuple[float, ...]
    lacks: str


def band_of(curves: Sequence[Curve | None], failed_at: Sequence[int | None]) -> Band:
    """Each curve keeps its last finite value after its end. The band ends once half have failed."""
    failures = []
    points = []
    survivors = []
    unscored = 0
    for curve, failure in zip(curves, failed_at, strict=True):
        if curve is not None:
            failure = _first_failure(curve, failure)
            kept = np.isfinite(curve.values)
            if failure is None:
                survivors.append(curve.values[kept])
            else:
                kept &= curve.steps < failure
            if kept.any():
                points.append((curve.steps[kept], curve.values[kept]))
        if failure is not None:
            failures.append(failure)
        elif curve is None:
            unscored += 1
    lacks = lacks_in_words(len(curves), len(failures), unscored)

    half = math.ceil(len(curves) / 2)
    end = sorted(failures)[half - 1] if len(failures) >= half else math.inf
    steps = _common_steps([own_steps for own_steps, _ in points], end)
    if not len(steps):
        return Band(steps, steps, steps, steps, (), lacks)
    table = np.sort([np.interp(steps, *each) for each in points], axis=0)
    lows, medians, highs = (_quantile(table, share) for share in (0.25, 0.5, 0.75))
    extent: tuple[float, ...] = ()
    if survivors:
        reach = min(map(np.min, survivors)), max(map(np.max, survivors))
        extent = tuple(np.clip([lows.min(), highs.max()], *reach).tolist())
    return Band(steps, medians, lows, highs, extent, lacks)


def _first_failure(curve: Curve, failed_at: int | None) -> int | None:
    """`failed_at`, or the step from which the curve is never finite again if that is earlier."""
    finite = np.flatnonzero(np.isfinite(curve.values))
    after_last = finite[-1] + 1 if len(finite) else 0
    if after_last == len(curve.steps):
        return failed_at
    step = int(curve.steps[after_last])
    return step if failed_at is None else min(step, failed_at)


def _common_steps(curves_steps: Sequence[np.ndarray], end: float) -> np.ndarray:
    """The steps of any curve, from the one at which all have begun until before `end`."""
    if not curves_steps:
        return np.zeros(0, np.int64)
    steps = np.unique(np.concatenate(curves_steps))
    steps = steps[(steps >= max(each[0] for each in curves_steps)) & (steps < end)]
    if len(steps) > _MOST_POINTS:
        steps = steps[np.linspace(0, len(steps) - 1, _MOST_POINTS).astype(int)]
    return np.asarray(steps)


def lacks_in_words(count: int, failed: int, unscored: int) -> str:
    """How many of a group of `count` have failed, and how many others have no score."""
    numbers = {"failed": failed, "without a score": unscored}
    return ", ".join(f"{number} of {count} {how}" for how, number in numbers.items() if number)


def members_in_words(members: Sequence[int], most: int = 10) -> str:
    """Names some members for a notice, as in "members 0, 4 and 9"."""
    names = [str(member) for member in members[:most]]
    if len(members) > most:
        names.append(f"{len(members) - most:,} more")
    if len(names) == 1:
        return f"member {names[0]}"
    return f"members {', '.join(names[:-1])} and {names[-1]}"
