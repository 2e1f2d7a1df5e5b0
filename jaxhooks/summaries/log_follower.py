"""Reads the scalars in a workdir's logs from any place on, a line at a time, as they grow."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from etils import epath

from jaxhooks.summaries.json_lines import FORMAT, LINE_BYTES, LogLine, LogPart, log_parts, prefix_of
from jaxhooks.summaries.tracked_run import Call
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import DamagedDocument

Address = tuple[int, int]  # the number of a log's part, and of a byte in it


class LogPlace(NamedTuple):
    """A place in a log: after the first `done` values of the line at `part` and `byte`.

    The line's `time` shows whether the log is still the same one.
    """

    part: int
    byte: int
    time: float
    done: int


class Piece(NamedTuple):
    """The values of a log that come before `place`. `call` is None if there are none to send."""

    log: str
    place: LogPlace
    call: Call | None


class LogCut(NamedTuple):
    """A step of a job, and where each of its logs ended at some time."""

    step: int
    ends: Mapping[str, Address]

    def comes_after(self, log: str, address: Address) -> bool:
        return address < self.ends.get(log, (0, 0))


class LogFollower:
    """Follows the logs for one start, which goes on from `step`.

    Attributes:
        start: the cut between earlier starts and this one.
        lines_read: grows while it works, even if it finds nothing to send.
    """

    def __init__(self, workdir: epath.Path, step: int) -> None:
        logs = log_parts(workdir)
        ends = {log: (parts[-1].number, parts[-1].size) for log, parts in logs.items()}
        self.start = LogCut(step, ends)
        self.lines_read = 0

    def pieces(self, log: str, parts: list[LogPart], after: LogPlace | None) -> Iterator[Piece]:
        """What follows the place `after`, without the values that a rewind has taken back."""
        if after is None or not self._holds(parts, after):
            after = LogPlace(0, 0, 0.0, 0)
        first = (after.part, after.byte)
        rewinds, limits = self._rewinds(parts, first)
        prefix = prefix_of(log)
        for address, line, time in self._lines(parts, first):
            limit = limits[bisect_right(rewinds, address)]
            if self.start.comes_after(log, address):  # this start's rewind may not be stored yet
                limit = min(limit, self.start.step)
            if line.is_rewind or line.step > limit:
                end = LogPlace(*address, time, len(line.metrics))
                if end != after:
                    yield Piece(log, end, None)
                continue
            done = after.done if address == first else 0
            values = {prefix + name: value for name, value in [*line.metrics.items()][done:]}
            for call in Call("scalars", line.step, values, time).split():
                done += len(call.values)
                yield Piece(log, LogPlace(*address, time, done), call)

    def _holds(self, parts: list[LogPart], place: LogPlace) -> bool:
        """Whether the log still has the line at `place`, and so was not deleted and begun again."""
        for address, _, time in self._lines(parts, (place.part, place.byte)):
            return (*address, time) == place[:3]
        return False

    def _rewinds(self, parts: list[LogPart], first: Address) -> tuple[list[Address], list[int]]:
        """Where each rewind is, and the greatest step that stands before each and after all."""
        addresses = []
        steps = []
        for address, line, _ in self._lines(parts, first, containing=b'"rewind"'):
            if line.is_rewind:
                addresses.append(address)
                steps.append(line.step)
        limits = [*accumulate(reversed(steps), min, initial=2**63)]
        return addresses, limits[::-1]

    def _lines(
        self, parts: list[LogPart], first: Address, containing: bytes = b""
    ) -> Iterator[tuple[Address, LogLine, float]]:
        """Yields each whole line from `first` on, with its address and its time."""
        for part in parts:
            if part.number < first[0]:
                continue
            with files.system_of(part.path).open(part.path) as file:
                file.seek(first[1] if part.number == first[0] else 0)
                for text in iter(lambda: file.readline(LINE_BYTES + 1), b""):
                    self.lines_read += 1
                    if file.tell() > part.size:
                        break
                    if not text.endswith(b"\n") or containing not in text:
                        continue
                    try:
                        line, time = FORMAT.decode(text, part.path, _line_and_time)
                    except DamagedDocument:  # `history` tells of it
                        continue
                    yield (part.number, file.tell() - len(text)), line, time


def _line_and_time(fields: dict[str, Any]) -> tuple[LogLine, float]:
    line = LogLine.of(fields)
    # Trackers get large integers as they are, and not as the nearest float.
    exact = {name: x for name, x in fields.get("metrics", {}).items() if isinstance(x, int)}
    return line._replace(metrics=line.metrics | exact), float(fields.get("time", 0))
