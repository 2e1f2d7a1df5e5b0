"""The note, in a workdir's trackers/, of what one run of a tracker has been sent."""

import hashlib
import operator
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from etils import epath

from jaxhooks.summaries.log_follower import LogCut, LogPlace, Piece
from jaxhooks.summaries.tracked_run import Call
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import Format

_FORMAT = Format(2)
_MOST_RECENT = 2000  # calls
_MOST_MARKS = 32


class Mark(NamedTuple):
    """A run that has stored `rows` rows has all of each log up to its place."""

    rows: int
    places: dict[str, LogPlace]


@dataclass
class SentNote:
    """How far each log has been sent.

    Attributes:
        marks: the oldest first. The first is certain. The rows of the others may be in a buffer.
        recent: the latest calls, so that a step that is trained again with the same result is not
            sent again. It maps a digest of a call's step and names to one of its values, and to
            its row.
        receipt: that of the run whose rows these are.
        sent_by_step: from a note of format 1, which has only a step. All that is before this cut
            in the logs, and not past its step, was sent.
    """

    marks: list[Mark] = field(default_factory=lambda: [Mark(0, {})])
    recent: dict[str, tuple[str, int]] = field(default_factory=dict)
    receipt: str | None = None
    sent_by_step: LogCut = field(default_factory=lambda: LogCut(-1, {}))

    @classmethod
    def read(cls, path: epath.Path, start: LogCut) -> Self:
        """Reads the note. `start` is the place in the logs at which this start of the job began."""

        def of(fields: dict[str, Any]) -> Any:
            if "step" in fields:
                step = min(operator.index(fields["step"]), start.step)
                return cls(sent_by_step=LogCut(step, start.ends))
            marks = [
                Mark(int(rows), {log: LogPlace(*place) for log, place in places.items()})
                for rows, places in fields["marks"]
            ]
            recent = {key: (digest, int(row)) for key, (digest, row) in fields["recent"].items()}
            step, ends = fields["sent_by_step"]
            cut = LogCut(int(step), {log: (part, byte) for log, (part, byte) in ends.items()})
            return cls(marks or [Mark(0, {})], recent, fields["receipt"], cut)

        return _FORMAT.read_if_intact(path, of) or cls()

    def write(self, path: epath.Path) -> None:
        files.write(path, _FORMAT.encode(vars(self), separators=(",", ":")))

    @property
    def places(self) -> dict[str, LogPlace]:
        return self.marks[-1].places

    @property
    def is_confirmed(self) -> bool:
        return len(self.marks) == 1 and not any(row for _, row in self.recent.values())

    def add(self, pieces: list[Piece], rows: int) -> list[Call]:
        """Notes them as sent to a run that has `rows` so far. Returns the calls that it lacks."""
        lacking = []
        for log, place, call in pieces:
            if call and self._was_sent_by_step(log, place, call.step):
                call = None
            if call and self._remember(call, rows + 1):
                lacking.append(call)
                rows += 1
            self._add_mark(Mark(rows, self.places | {log: place}))
        self.recent = dict([*self.recent.items()][-_MOST_RECENT:])
        return lacking

    def forget_after(self, rows: int) -> None:
        """Takes back what was noted as sent, but is not among the run's first `rows` rows."""
        self.marks[1:] = [mark for mark in self.marks[1:] if mark.rows <= rows]
        self.recent = {key: entry for key, entry in self.recent.items() if entry[1] <= rows}

    def confirm(self) -> None:
        """Notes that all that was sent is stored."""
        self.marks = [Mark(0, self.places)]
        self.recent = {key: (digest, 0) for key, (digest, _) in self.recent.items()}

    def _add_mark(self, mark: Mark) -> None:
        """Keeps few marks, at gaps that grow with their age."""
        marks = self.marks
        if len(marks) > 1 and marks[-1].rows == mark.rows:
            marks.pop()
        marks.append(mark)

        def gap_for_its_age(index: int) -> float:
            before = marks[index - 1].rows
            after = marks[index + 1].rows
            return (after - before) / (mark.rows - after + 1)

        if len(marks) > _MOST_MARKS:
            del marks[min(range(1, len(marks) - 1), key=gap_for_its_age)]

    def _was_sent_by_step(self, log: str, place: LogPlace, step: int) -> bool:
        cut = self.sent_by_step
        return step <= cut.step and cut.comes_after(log, (place.part, place.byte))

    def _remember(self, call: Call, row: int) -> bool:
        """Puts the call among the recent ones. Returns False if it is there already."""
        key = _digest([call.step, *call.values])
        digest = _digest([*call.values.values()])
        if key in self.recent and self.recent[key][0] == digest:
            return False
        self.recent.pop(key, None)
        self.recent[key] = digest, row
        return True


def note_path(workdir: epath.Path, writer: str, place: str) -> epath.Path:
    """Where the note is for the run at `place`, of the writer whose class has that name."""
    return workdir / "trackers" / f"{writer}-{zlib.crc32(place.encode()):08x}.json"


def _digest(items: list[Any]) -> str:
    return hashlib.blake2b(repr(items).encode(), digest_size=6).hexdigest()
