"""Reads a workdir's curves, from the first line on."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import BinaryIO

import numpy as np
from etils import epath

from jaxhooks.summaries import json_lines
from jaxhooks.summaries.json_lines import FORMAT, LINE_BYTES, TOO_LONG, LogLine
from jaxhooks.summaries.series import Series, series_of
from jaxhooks.workdir import documents, files
from jaxhooks.workdir.documents import MOST_BYTES, DamagedDocument

_BLOCK_BYTES = 4 << 20
_LINES_AT_ONCE = documents.MOST_DEPTH // 2 - 1  # so few brackets need no check of their depth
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
    """Lines with the same names share a table, so that a line costs little beyond its parsing."""

    def __init__(self) -> None:
        self.damage: list[str] = []
        self._count = 0  # of the lines with points
        self._rewinds: list[tuple[int, int]] = []  # the count at each, and its step
        # Each line's number and step, and its values.
        self._tables: dict[tuple[str, ...], tuple[array[int], array[float]]] = defaultdict(
            lambda: (array("q"), array("d"))
        )

    def read(self, file: BinaryIO, path: epath.Path) -> None:
        for lines, is_ended in _lines_of(file):
            if len(self.damage) >= _MOST_DAMAGE:
                return
            for text in lines[self._add_usual(lines) :]:
                try:
                    if len(text) > LINE_BYTES:
                        raise DamagedDocument(TOO_LONG)
                    self._add(*FORMAT.decode(text, path, LogLine.of))
                except DamagedDocument as error:
                    if is_ended or len(text) > LINE_BYTES:  # else it is being written, or was torn
                        self.damage.append(str(error))

    def series(self) -> dict[str, Series]:
        counts, steps = np.array([*self._rewinds, (self._count, 2**63 - 1)], np.int64).T
        limits = np.minimum.accumulate(steps[::-1])[::-1]  # each takes back all above it
        parts = defaultdict(list)
        for names, (places, values) in self._tables.items():
            numbers, steps = np.array(places).reshape(-1, 2).T
            stands = steps <= limits[np.searchsorted(counts, numbers, "right")]
            columns = np.array(values).reshape(len(steps), len(names))[stands].T
            for name, column in zip(names, columns, strict=True):
                parts[name].append((numbers[stands], steps[stands], column))
        series = {}
        for name, each in parts.items():
            numbers, steps, column = map(np.concatenate, zip(*each, strict=True))
            order = numbers.argsort()
            series[name] = series_of(steps[order], column[order])
        return series

    def _add_usual(self, lines: list[bytes]) -> int:
        """Parses them at one stroke. Returns how many it has added before one that is unusual."""
        added = 0
        try:
            text = b"[%b]" % b",".join(lines)
            if len(text) > LINE_BYTES:
                return 0
            parsed = documents.parse(text)
            if len(parsed) != len(lines):
                return 0
            for fields in parsed:
                if fields["format"] != FORMAT.version:
                    break
                if "rewind" in fields:
                    self._add(*LogLine.of(fields))
                else:
                    self._add(json_lines.step_in(fields["step"]), fields["metrics"], False)
                added += 1
        except (DamagedDocument, KeyError, TypeError, ValueError, AttributeError, OverflowError):
            pass
        return added

    def _add(self, step: int, metrics: dict[str, float], is_rewind: bool) -> None:
        if is_rewind:
            self._rewinds.append((self._count, step))
            return
        row = [*map(float, metrics.values())]
        places, values = self._tables[tuple(metrics)]
        places.fromlist([self._count, step])
        values.fromlist(row)
        self._count += 1


def _lines_of(file: BinaryIO) -> Iterator[tuple[list[bytes], bool]]:
    """Yields the lines with text, some at a time, and whether a line end follows the last.

    A line past `LINE_BYTES` comes cut short. At one past `MOST_BYTES`, the reading ends.
    """
    rest = b""
    length = 0
    while length <= MOST_BYTES and (block := file.read(_BLOCK_BYTES)):
        first, *lines = block.replace(b"\r", b"\n").split(b"\n")
        if length <= LINE_BYTES:
            rest += first
        length += len(first)
        if lines:
            ended = [rest, *lines[:-1]]
            rest = lines[-1]
            length = len(lines[-1])
            yield from ((some, True) for some in _batched(filter(bytes.strip, ended)))
    if rest.strip():
        yield [rest], False


def _batched(lines: Iterable[bytes]) -> Iterator[list[bytes]]:
    return iter(lambda: [*islice(lines, _LINES_AT_ONCE)], [])
