"""Writes metrics.jsonl, and reads the last metrics back from it."""

import io
import json
import math
import operator
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
from etils import epath

from jaxhooks.notices import notice
from jaxhooks.summaries.buffers import FileWriter
from jaxhooks.summaries.writer import Ranges, RangeWriter
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import MOST_BYTES, DamagedDocument, Format

FORMAT = Format(1, ValueError)
FILE_NAME = "metrics.jsonl"
LINE_BYTES = 32 << 20

RewindCause = Literal["start", "rollback", "halt"]

_PART_NAME = re.compile(r"metrics(?:\.(\d+))?\.jsonl")
_RECENT_LINES = 1000
_BLOCK_BYTES = 1 << 18

_quote = json.JSONEncoder().encode


class Point(NamedTuple):
    step: int
    value: float


class Rewind(NamedTuple):
    """The job has gone back to `step`. `cause` is a `RewindCause`, or empty in older logs."""

    step: int
    cause: str


class LogPart(NamedTuple):
    """One file of a log, and its size when it was listed."""

    number: int
    path: epath.Path
    size: int


class JsonLinesWriter(FileWriter, RangeWriter):
    def __init__(self, folder: epath.Path) -> None:
        grows = files.system_of(folder).can_append
        super().__init__(folder, (lambda existing: FILE_NAME) if grows else _next_part_name)

    def go_back(self, step: int, cause: str) -> None:
        fields = {"rewind": step, "time": round(time.time(), 3), "cause": cause}
        self.buffer.add_rewind(FORMAT.encode(fields) + b"\n")

    def points(self, step: int, values: Mapping[str, float], ranges: Ranges) -> None:
        # This is faster than json.dumps.
        pairs = [f"{_quote(name)}: {_number(value)}" for name, value in values.items()]
        spans = {name: span for name, span in ranges.items() if name in values}
        text = f'"format": {FORMAT.version}, "step": {step}, "time": {time.time():.3f}'
        text += f', "metrics": {{{", ".join(pairs)}}}'
        if spans:
            text += f', "ranges": {_spans_in_json(spans)}'
        line = f"{{{text}}}\n".encode()
        if len(line) <= LINE_BYTES or len(values) == 1:
            self.buffer.add(line)
        else:
            items = list(values.items())
            for half in (items[: len(items) // 2], items[len(items) // 2 :]):
                self.points(step, dict(half), ranges)


def _number(value: float) -> float | str:
    """JSON has no NaN or infinity, so they go in quotes."""
    return value if math.isfinite(value) else _quote(_quote(value))


def _spans_in_json(spans: Ranges) -> str:
    """msgspec writes floats ten times as fast as Python, but an infinity as null."""
    text = msgspec.json.encode(spans).decode()
    if text.isascii() and "null" not in text:
        return text
    pairs = (f"{_quote(x)}: [{_number(low)}, {_number(high)}]" for x, (low, high) in spans.items())
    return f"{{{', '.join(pairs)}}}"


def _next_part_name(existing: Iterable[str]) -> str:
    """Where files cannot grow, metrics.jsonl goes on in metrics.000001.jsonl, and so on."""
    parts = _parts(existing)
    return f"metrics.{max(parts) + 1:06}.jsonl" if parts else FILE_NAME


def log_names(workdir: epath.Path) -> list[str]:
    """The logs that hold scalars, such as "train" and "eval/a". "train" comes first."""
    return sorted(log_parts(workdir), key=lambda name: (name != "train", name))


def log_parts(workdir: epath.Path) -> dict[str, list[LogPart]]:
    """The files of each log that holds scalars, the oldest first."""
    logs = defaultdict(list)
    for path, size in files.sizes(workdir / "logs").items():
        name, _, file = path.rpartition("/")
        found = _PART_NAME.fullmatch(file)
        if name and found:
            logs[name].append(LogPart(int(found[1] or 0), workdir / "logs" / path, size))
    return {name: sorted(parts) for name, parts in logs.items()}


def prefix_of(name: str) -> str:
    """What the curves of `logs/<name>` begin with among those of the other logs."""
    return "" if name == "train" else f"{name}/"


def parts_in(folder: epath.Path) -> list[epath.Path]:
    """A log's files, the oldest first."""
    parts = _parts(files.sizes(folder))
    return [folder / parts[number] for number in sorted(parts)]


def last_metrics(workdir: epath.Path, name: str = "train") -> dict[str, Point]:
    """The latest point of each scalar that was written to `logs/<name>` lately, by name."""
    latest: dict[str, Point] = {}
    damage: list[str] = []
    folder = workdir / "logs" / name
    for line in islice(_standing_lines(folder, damage), _RECENT_LINES):
        for metric, value in line.metrics.items():
            if metric not in latest or latest[metric].step < line.step:
                latest[metric] = Point(line.step, float(value))
    warn_of_damage(folder, damage)
    return dict(sorted(latest.items()))


def warn_of_damage(folder: epath.Path, damage: list[str]) -> None:
    """Warns of skipped lines. `damage` says why each was skipped, the last first."""
    if damage:
        lines = "1 line" if len(damage) == 1 else f"{len(damage):,} lines"
        notice(
            "record-damaged",
            f"Skipped {lines} of the metrics in {folder}, the last because {damage[0]}. Each line "
            "must be a JSON object in UTF-8, as jaxhooks writes it.",
            on_every_process=True,
        )


def scalars_at(folder: epath.Path, step: int) -> dict[str, float]:
    """What a log has for `step`, if that is among its latest up to `step`."""
    with suppress(Exception):  # failing storage is reported when it is written to
        lines = [*islice(_standing_lines(folder, [], step), _RECENT_LINES)][::-1]
        of_step = (line.metrics for line in lines if line.step == step)
        return {name: float(value) for metrics in of_step for name, value in metrics.items()}
    return {}


class LogLine(NamedTuple):
    step: int
    metrics: dict[str, float]
    ranges: dict[str, tuple[float, float]]
    rewind: Rewind | None = None

    @property
    def is_rewind(self) -> bool:
        return self.rewind is not None

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        if "rewind" in fields:
            step = _step_in(fields["rewind"])
            return cls(step, {}, {}, Rewind(step, str(fields.get("cause", ""))))
        metrics = {name: float(value) for name, value in fields["metrics"].items()}
        spans = fields.get("ranges", {}).items()
        ranges = {name: (float(low), float(high)) for name, (low, high) in spans}
        return cls(_step_in(fields["step"]), metrics, ranges)


_Number = float | Literal["NaN", "Infinity", "-Infinity"]


class _UsualLine(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A line of scalars as the writer makes it. msgspec reads it five times as fast as `json`."""

    format: Literal[1]
    step: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    time: float
    metrics: dict[str, _Number]
    ranges: dict[str, tuple[_Number, _Number]] | None = None

    rewind = None
    is_rewind = False


Line = LogLine | _UsualLine  # `float` gives the value of each of its metrics

_decode_usual = msgspec.json.Decoder(list[_UsualLine]).decode


def decoded(text: bytes, is_ended: bool, path: epath.Path, damage: list[str]) -> Sequence[Line]:
    """Those of the lines in `text` that are intact. Adds to `damage` why any other is not.

    Text that no line end follows is not damaged: it is being written, or was torn.
    """
    if len(text) <= LINE_BYTES:
        items = text.replace(b"\n", b"\n,")
        with suppress(msgspec.DecodeError, UnicodeError):  # a rewind, an edit, or damage
            usual = _decode_usual(b"[%b]" % items)
            if len(usual) == 1 + len(items) - len(text):  # one for each line
                return usual
    if b"\n" in text:
        each = filter(bytes.strip, text.split(b"\n"))
        return [line for one in each for line in decoded(one, is_ended, path, damage)]
    if len(text) > LINE_BYTES:
        damage.append(f"it is longer than the limit of {LINE_BYTES >> 20} MiB")
        return []
    try:
        return [FORMAT.decode(text, path, LogLine.of)]
    except DamagedDocument as error:
        if is_ended:
            damage.append(str(error))
        return []


def _step_in(field: Any) -> int:
    if not -1 <= operator.index(field) < 2**63:
        raise ValueError(f"there is no step {field}")
    return int(field)


def _standing_lines(
    folder: epath.Path, damage: list[str], limit: float = math.inf
) -> Iterator[Line]:
    """The lines up to the step `limit` that no rewind took back, the last first.

    Adds to `damage` why any is skipped.
    """
    for path in reversed(parts_in(folder)):
        for text, is_ended in _lines_backwards(path):
            for line in decoded(text, is_ended, path, damage):
                if line.is_rewind:
                    limit = min(limit, line.step)
                elif line.step <= limit:
                    yield line
            if len(damage) >= _RECENT_LINES:
                return


def _parts(names: Iterable[str]) -> dict[int, str]:
    return {int(found[1] or 0): name for name in names if (found := _PART_NAME.fullmatch(name))}


def _lines_backwards(path: epath.Path) -> Iterator[tuple[bytes, bool]]:
    """Yields each line with text in it, the last first, and whether a line end follows it.

    A line past `LINE_BYTES` comes cut short. At one past `MOST_BYTES`, the search ends.
    """
    with files.system_of(path).open(path) as file:  # it can be huge
        size = file.seek(0, io.SEEK_END)
        start = size
        line_end = size
        while start and line_end - start <= MOST_BYTES:
            end = start
            start = max(0, start - _BLOCK_BYTES)
            file.seek(start)
            first, *lines = file.read(end - start).replace(b"\r", b"\n").split(b"\n")
            if lines:  # the last of them goes on in the blocks that were read before
                rest = file.read(min(line_end - end, LINE_BYTES + 1))
                last = lines.pop() + rest
                if last.strip():
                    yield last, line_end < size
                yield from ((line, True) for line in filter(bytes.strip, reversed(lines)))
                line_end = start + len(first)
        file.seek(start)
        last = file.read(min(line_end - start, LINE_BYTES + 1))
        if last.strip():
            yield last, line_end < size
