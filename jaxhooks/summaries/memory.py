"""The curves of a job that has no workdir."""

from collections import defaultdict
from collections.abc import Mapping

from jaxhooks.summaries.series import Series, series_of
from jaxhooks.summaries.writer import Writer

MOST_POINTS = 10_000  # of one curve
_MANY_MEMBERS = 64  # with more, a curve keeps a tenth of that


class MemoryWriter(Writer):
    def __init__(self, members: int) -> None:
        most = MOST_POINTS // 10 if members > _MANY_MEMBERS else MOST_POINTS
        self._curves: dict[str, _ThinnedCurve] = defaultdict(lambda: _ThinnedCurve(most))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._curves[name].add(step, value)

    def rewind(self, step: int) -> None:
        for curve in list(self._curves.values()):
            curve.points = [point for point in curve.points if point[0] <= step]

    def series(self) -> dict[str, Series]:
        points = {name: curve.points for name, curve in list(self._curves.items())}
        return {name: series_of(*zip(*each, strict=True)) for name, each in points.items() if each}


class _ThinnedCurve:
    """Keeps the newest point, and of the others every first, second or fourth, and so on."""

    def __init__(self, most: int) -> None:
        self.points: list[tuple[int, float]] = []
        self._most = most
        self._stride = 1
        self._count = 0
        self._passing: tuple[int, float] | None = None  # kept only while it is the newest

    def add(self, step: int, value: float) -> None:
        if self.points and self.points[-1] is self._passing:
            self.points.pop()
        if len(self.points) == self._most:
            self.points = self.points[::2]
            self._stride = 2 * self._stride
        self.points.append((step, value))
        self._passing = self.points[-1] if self._count % self._stride else None
        self._count += 1
