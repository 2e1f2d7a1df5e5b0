"""The curves of a job that has no workdir."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from jaxhooks.summaries.series import Series, series_of
from jaxhooks.summaries.writer import Ranges, RangeWriter

MOST_POINTS = 10_000  # of one curve
_MANY_MEMBERS = 64  # with more, a curve keeps a tenth of that


class _Point(NamedTuple):
    step: int
    value: float
    low: float
    high: float

    def in_place_of(self, dropped: "_Point") -> "_Point":
        """The same point, with a range that covers the dropped one's too."""
        if math.isnan(self.low):
            return _Point(self.step, self.value, dropped.low, dropped.high)
        # min and max keep their first argument beside a NaN.
        low = min(self.low, dropped.low)
        high = max(self.high, dropped.high)
        return _Point(self.step, self.value, low, high)


class MemoryWriter(RangeWriter):
    def __init__(self, members: int) -> None:
        most = MOST_POINTS // 10 if members > _MANY_MEMBERS else MOST_POINTS
        self._curves: dict[str, _ThinnedCurve] = defaultdict(lambda: _ThinnedCurve(most))

    def points(self, step: int, values: Mapping[str, float], ranges: Ranges) -> None:
        for name, value in values.items():
            self._curves[name].add(_Point(step, value, *ranges.get(name, (value, value))))

    def rewind(self, step: int) -> None:
        for curve in list(self._curves.values()):
            curve.points = [point for point in curve.points if point.step <= step]

    def series(self) -> dict[str, Series]:
        points = {name: curve.points for name, curve in list(self._curves.items())}
        return {name: series_of(*zip(*each, strict=True)) for name, each in points.items() if each}


class _ThinnedCurve:
    """Keeps the newest point, and of the others every first, second or fourth, and so on."""

    def __init__(self, most: int) -> None:
        self.points: list[_Point] = []
        self._most = most
        self._stride = 1
        self._count = 0
        self._passing: _Point | None = None  # kept only while it is the newest

    def add(self, point: _Point) -> None:
        if self.points and self.points[-1] is self._passing:
            point = point.in_place_of(self.points.pop())
        if len(self.points) == self._most:
            first, *others = [*self.points, point]
            kept = map(_Point.in_place_of, others[1::2], others[::2])
            *self.points, point = first, *kept
            self._stride = 2 * self._stride
        self.points.append(point)
        self._passing = point if self._count % self._stride else None
        self._count += 1
