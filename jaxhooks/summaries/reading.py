"""Reads a workdir's curves, from the first line on."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, count
from typing import Any, BinaryIO

import numpy as np
from etils import epath

from jaxhooks.summaries import json_lines
from jaxhooks.summaries.json_lines import LINE_BYTES, Line
from jaxhooks.summaries.series import Series, series_of
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import MOST_BYTES

_BLOCK_BYTES = 1 << 18
_MOST_DAMAGE = 100_000  # lines, after which a file is taken for something else


def read_series(workdir: epath.Path) -> dict[str, Series]:
    series: dict[str, Series] = {}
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
            old = series.get(metric)
            if old:
                new = series_of(np.append(old.steps, new.steps), np.append(old.values, new.values))
            series[metric] = new
    return series


class _Log:
    """A log's points, in arrays that grow by many lines at a time."""

    def __init__(self) -> None:
        self.damage: list[str] = []
        self._numbers: dict[str, int] = defaultdict(count().__next__)  # of the curves, by name
        # Of each line:
        self._steps = array("q")
        self._sizes = array("i")
        self._is_rewind = bytearray()
        # Of each point:
        self._curves = array("i")
        self._values = array("d")

    def read(self, file: BinaryIO, path: epath.Path) -> None:
        for text, is_ended in _lines_of(file):
            if len(self.damage) >= _MOST_DAMAGE:
                return
            if text.strip():
                self._add(json_lines.decoded(text, is_ended, path, self.damage))

    def series(self) -> dict[str, Series]:
        steps = np.asarray(self._steps)
        limits = np.where(self._is_rewind, steps, 2**63 - 1)
        limits = np.minimum.accumulate(limits[::-1])[::-1]  # each takes back all above it
        stands = np.repeat(steps <= limits, self._sizes)
        steps = np.repeat(steps, self._sizes)
        values = np.asarray(self._values)
        # NumPy sorts small integers in linear time.
        curves = np.asarray(self._curves, np.min_scalar_type(len(self._numbers)))
        order = curves.argsort(kind="stable")
        numbers = np.arange(len(self._numbers) + 1, dtype=curves.dtype)
        starts = np.searchsorted(curves[order], numbers)
        series = {}
        for name, number in self._numbers.items():
            points = order[starts[number] : starts[number + 1]]
            points = points[stands[points]]
            series[name] = series_of(steps[points], values[points])
        return series

    def _add(self, lines: Sequence[Line]) -> None:
        metrics: list[dict[str, Any]] = [line.metrics for line in lines]
        self._steps.fromlist([line.step for line in lines])
        self._sizes.fromlist(list(map(len, metrics)))
        self._is_rewind.extend([line.is_rewind for line in lines])
        numbers = map(self._numbers.__getitem__, chain.from_iterable(metrics))
        self._curves.frombytes(np.fromiter(numbers, np.intc).tobytes())
        values = chain.from_iterable(map(dict.values, metrics))
        self._values.frombytes(np.fromiter(values, np.float64).tobytes())  # which reads "NaN" too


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
