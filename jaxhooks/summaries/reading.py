"""Reads a workdir's curves, from the first line on."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from etils import epath

from jaxhooks.summaries import json_lines
from jaxhooks.summaries.json_lines import LINE_BYTES, Line, Rewind
from jaxhooks.summaries.series import Series, joined, series_of
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import MOST_BYTES

_BLOCK_BYTES = 1 << 18
_NO_RANGES: dict[str, Any] = {}
_MOST_DAMAGE = 100_000  # lines, after which a file is taken for something else


class Logs(NamedTuple):
    """The curves of all logs, and each time that logs/train has gone back since it began."""

    series: dict[str, Series]
    rewinds: list[Rewind]


def read_logs(workdir: epath.Path) -> Logs:
    series: dict[str, Series] = {}
    rewinds = []
    for name in json_lines.log_names(workdir):
        folder = workdir / "logs" / name
        log = _Log()
        paths = json_lines.parts_in(folder)
        for path, file in zip(paths, files.system_of(folder).open_each(paths), strict=True):
            with file:
                log.read(file, path)
        json_lines.warn_of_damage(folder, log.damage[::-1])
        for metric, new in log.series().items():
            metric = json_lines.prefix_of(name) + metric
            series[metric] = joined(series[metric], new) if metric in series else new
        if name == "train":
            rewinds = log.rewinds
    return Logs(series, rewinds)


class _Entries:
    """What many lines hold under the names of curves, in flat arrays."""

    def __init__(self, numbers: dict[str, int]) -> None:
        self._numbers = numbers
        self._sizes = array("i")  # of each line
        self._curves = array("i")  # of each entry
        self._floats = array("d")

    def add(self, of_lines: Sequence[dict[str, Any]], floats: Iterable[Any]) -> None:
        self._sizes.fromlist(list(map(len, of_lines)))
        numbers = map(self._numbers.__getitem__, chain.from_iterable(of_lines))
        self._curves.frombytes(np.fromiter(numbers, np.intc).tobytes())
        self._floats.frombytes(np.fromiter(floats, np.float64).tobytes())  # which reads "NaN" too

    def by_curve(self, stands: np.ndarray, width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields for each curve the lines that stand and have it, and `width` rows of floats."""
        lines = np.repeat(np.arange(len(stands)), self._sizes)
        floats = np.asarray(self._floats).reshape(-1, width).T
        # NumPy sorts small integers in linear time.
        curves = np.asarray(self._curves, np.min_scalar_type(len(self._numbers)))
        order = curves.argsort(kind="stable")
        order = order[stands[lines[order]]]
        numbers = np.arange(len(self._numbers) + 1, dtype=curves.dtype)
        starts = np.searchsorted(curves[order], numbers)
        for start, end in pairwise(starts.tolist()):
            entries = order[start:end]
            yield lines[entries], floats[:, entries]


class _Log:
    """A log's points, in arrays that grow by many lines at a time."""

    def __init__(self) -> None:
        self.damage: list[str] = []
        self.rewinds: list[Rewind] = []
        self._numbers: dict[str, int] = defaultdict(count().__next__)  # of the curves, by name
        self._steps = array("q")  # of each line
        self._rewind_lines: list[int] = []
        self._values = _Entries(self._numbers)
        self._ranges = _Entries(self._numbers)

    def read(self, file: BinaryIO, path: epath.Path) -> None:
        for text, is_ended in _lines_of(file):
            if len(self.damage) >= _MOST_DAMAGE:
                return
            if text.strip():
                self._add(json_lines.decoded(text, is_ended, path, self.damage))

    def series(self) -> dict[str, Series]:
        steps = np.asarray(self._steps)
        limits = np.full(len(steps), 2**63 - 1)
        limits[self._rewind_lines] = steps[self._rewind_lines]
        limits = np.minimum.accumulate(limits[::-1])[::-1]  # each takes back all above it
        stands = steps <= limits
        curves = zip(
            self._values.by_curve(stands, 1), self._ranges.by_curve(stands, 2), strict=True
        )
        series = {}
        for name, ((lines, values), (ranged_lines, ranges)) in zip(
            self._numbers, curves, strict=True
        ):
            if len(ranged_lines):
                values = np.repeat(values, 3, axis=0)
                _, points, ranged = np.intersect1d(lines, ranged_lines, True, return_indices=True)
                values[1:, points] = ranges[:, ranged]
            series[name] = series_of(steps[lines], *values)
        return series

    def _add(self, lines: Sequence[Line]) -> None:
        for place, rewind in enumerate([line.rewind for line in lines], len(self._steps)):
            if rewind is not None:
                self._rewind_lines.append(place)
                self.rewinds.append(rewind)
                if rewind.step < 0:  # a fresh start
                    self.rewinds.clear()
        self._steps.fromlist([line.step for line in lines])
        metrics: list[dict[str, Any]] = [line.metrics for line in lines]
        self._values.add(metrics, chain.from_iterable(map(dict.values, metrics)))
        ranges: list[dict[str, Any]] = [line.ranges or _NO_RANGES for line in lines]
        pairs = chain.from_iterable(map(dict.values, ranges))
        self._ranges.add(ranges, chain.from_iterable(pairs))


def _lines_of(file: BinaryIO) -> Iterator[tuple[bytes, bool]]:
    """Yields the text, some whole lines at a time, and whether a line end follows the last.

    A line past `LINE_BYTES` comes cut short. At one past `MOST_BYTES`, the reading ends.
    """
    rest: list[bytes] = []
    length = 0
    while length <= MOST_BYTES and (block := file.read(_BLOCK_BYTES)):
        ended, line_end, begun = block.replace(b"\r", b"\n").rpartition(b"\n")
        if line_end:
            yield b"".join([*rest, ended]), True
            rest = []
            length = 0
        if length <= LINE_BYTES:
            rest.append(begun)
        length += len(begun)
    yield b"".join(rest), False
