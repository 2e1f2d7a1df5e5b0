"""Turns metrics of any shape and type into the curves and histograms that a writer takes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxhooks.notices import notice
from jaxhooks.population.groups import members_in_words
from jaxhooks.population.members import split_curve_name
from jaxhooks.summaries.fan_out import HistoryWriter
from jaxhooks.summaries.writer import Ranges, RangeWriter, Writer, is_name

MOST_CURVES = 64  # of one metric


def write_metrics(
    writer: Writer,
    step: int,
    metrics: Mapping[str, Any],
    lows: Mapping[str, Any] | None = None,
    highs: Mapping[str, Any] | None = None,
) -> None:
    """Writes each number as a curve, and each array as a histogram too.

    The values of an array are named `loss/0` or `confusion/0/1`, and the parts of a complex metric
    `z/real` and `z/imag`. A metric that cannot be written whole gets one notice, for all members.
    `lows` and `highs` have the metrics' least and greatest values since their last points.
    """
    if type(writer) is Writer:  # off the chief, or with nowhere to write
        return
    series = _Series(dict(_flattened(metrics)))
    if lows and highs and isinstance(writer, RangeWriter):
        writer.points(step, series.curves, _ranges(series.curves, lows, highs))
    else:
        writer.scalars(step, series.curves)
    if isinstance(writer, HistoryWriter):
        return
    if series.histograms:
        writer.histograms(step, series.histograms)
    _tell_of(series.problems)


def _ranges(
    curves: Mapping[str, float], lows: Mapping[str, Any], highs: Mapping[str, Any]
) -> Ranges:
    """Those that say more than their points. A sum, which lies outside its steps', has none."""
    ranges = {}
    greatest = _Series(dict(highs)).curves
    for name, low in _Series(dict(lows)).curves.items():
        value = curves.get(name)
        high = greatest[name]
        if value is None or math.isnan(low) or low == high == value:
            continue
        if math.isnan(value) or low <= value <= high:
            ranges[name] = (low, high)
    return ranges


def _tell_of(problems: Mapping[str, str]) -> None:
    firsts: dict[str, str] = {}
    members = defaultdict(list)
    for name, problem in problems.items():
        metric, member = split_curve_name(name)
        firsts.setdefault(metric, problem)
        if member is not None and member.isdigit():
            members[metric].append(int(member))
    for metric, problem in firsts.items():
        whose = f" of {members_in_words(members[metric])}" if members[metric] else ""
        notice(
            "metric-left-out", f"The metric {metric!r}{whose} {problem}", once=True, about=metric
        )


def curve_names(metrics: Mapping[str, Any]) -> set[str]:
    return set(_Series(dict(_flattened(metrics))).curves)


def in_words(value: Any) -> str:
    """A metric's value for a line of the log."""
    array = np.asarray(value)
    if array.ndim:
        return np.array2string(array, precision=4, threshold=MOST_CURVES).replace("\n", "")
    return str(array) if array.dtype.kind in "biucUO" else str(float(f"{float(array):.6g}"))


def _flattened(metrics: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


class _Series:
    """What some metrics become. A metric keeps its own name, even if a part of another wants it.

    Attributes:
        problems: by metric, why some of it is left out, and what to do.
    """

    def __init__(self, metrics: dict[str, Any]) -> None:
        self.curves: dict[str, float] = {}
        self.histograms: dict[str, np.ndarray] = {}
        self.problems: dict[str, str] = {}
        self._taken = set(metrics)
        for metric, value in metrics.items():
            if type(value) is float and is_name(metric):  # a population has thousands
                self.curves[metric] = value
                continue
            array = _numbers(value)
            if not is_name(metric):
                self.problems[metric] = "is not logged, since a curve needs a name. Give it one."
            elif array is None:
                self.problems[metric] = (
                    f"is not logged, since it is a {type(value).__name__} that cannot be read as "
                    "numbers. Make it a number or an array, or write it with ctx.writer."
                )
            elif array.dtype.kind == "c":
                for part, values in (("real", array.real), ("imag", array.imag)):
                    if self._claim(metric, f"{metric}/{part}"):
                        self._add(metric, f"{metric}/{part}", values)
            else:
                self._add(metric, metric, array)

    def _add(self, metric: str, name: str, array: np.ndarray) -> None:
        if array.size == 1:
            self.curves[name] = array.item()
            return
        self.histograms[name] = array
        if array.size > MOST_CURVES:
            self.problems[metric] = (
                f"has {array.size:,} values, and at most {MOST_CURVES} get a curve each, so it is "
                "logged as a histogram only. For curves, reduce it or split it into several."
            )
            return
        for index, value in zip(np.ndindex(array.shape), array.ravel().tolist(), strict=True):
            curve = "/".join([name, *map(str, index)])
            if self._claim(metric, curve):
                self.curves[curve] = value

    def _claim(self, metric: str, name: str) -> bool:
        if name in self._taken:
            self.problems[metric] = (
                f"is logged without its part {name!r}, since another metric has that name. "
                "Rename one of them."
            )
            return False
        self._taken.add(name)
        return True


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # ragged, a random key, or on other processes
        return None
    return array if np.can_cast(array.dtype, np.complex128, "same_kind") else None
