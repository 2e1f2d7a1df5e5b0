"""Writes metrics.jsonl, and reads the last metrics back from it."""

import io
import json
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from etils import epath

from jaxhooks.summaries.buffers import FileWriter
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import DamagedDocument, Format

FORMAT = Format(1, ValueError)
FILE_NAME = "metrics.jsonl"

_PART_NAME = re.compile(r"metrics(?:\.(\d+))?\.jsonl")
_RECENT_LINES = 1000
_BLOCK_BYTES = 1 << 18

_quote = json.JSONEncoder().encode


class Point(NamedTuple):
    step: int
    value: float


class JsonLinesWriter(FileWriter):
    def __init__(self, folder: epath.Path) -> None:
        grows = files.system_of(folder).can_append
        super().__init__(folder, (lambda existing: FILE_NAME) if grows else _next_part_name)

    def rewind(self, step: int) -> None:
        self.buffer.add_rewind(
            FORMAT.encode({"rewind": step, "time": round(time.time(), 3)}) + b"\n"
        )

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        # JSON has no NaN or infinity, so they go in quotes. This is also faster than json.dumps.
        pairs = ", ".join(
            [
                f"{_quote(name)}: {value if math.isfinite(value) else _quote(_quote(value))}"
                for name, value in values.items()
            ]
        )
        head = f'"format": {FORMAT.version}, "step": {step}, "time": {time.time():.3f}'
        self.buffer.add(f'{{{head}, "metrics": {{{pairs}}}}}\n'.encode())


def _next_part_name(existing: Iterable[str]) -> str:
    """Where files cannot grow, metrics.jsonl goes on in metrics.000001.jsonl, and so on."""
    parts = _parts(existing)
    return f"metrics.{max(parts) + 1:06}.jsonl" if parts else FILE_NAME


def last_metrics(workdir: epath.Path, name: str = "train") -> dict[str, Point]:
    """The latest point of each scalar that was written to `logs/<name>` lately, by name."""
    latest: dict[str, Point] = {}
    for line in islice(_standing_lines(workdir / "logs" / name), _RECENT_LINES):
        for metric, value in line["metrics"].items():
            if metric not in latest or latest[metric].step < line["step"]:
                latest[metric] = Point(line["step"], float(value))
    return dict(sorted(latest.items()))


def _standing_lines(folder: epath.Path) -> Iterator[dict[str, Any]]:
    """The lines of metrics that no rewind took back, the last first."""
    parts = _parts(files.sizes(folder))
    limit = math.inf
    for path in (folder / parts[number] for number in sorted(parts, reverse=True)):
        for text in _lines_backwards(path):
            try:
                line = FORMAT.decode(text, path, dict)
            except DamagedDocument:
                continue  # torn by a kill
            if "rewind" in line:
                limit = min(limit, line["rewind"])
            elif line["step"] <= limit:
                yield line


def _parts(names: Iterable[str]) -> dict[int, str]:
    return {int(found[1] or 0): name for name in names if (found := _PART_NAME.fullmatch(name))}


def _lines_backwards(path: epath.Path) -> Iterator[bytes]:
    with files.system_of(path).open(path) as file:  # it can be huge
        end, rest = file.seek(0, io.SEEK_END), b""
        while end:
            start = max(0, end - _BLOCK_BYTES)
            file.seek(start)
            rest, *lines = (file.read(end - start) + rest).split(b"\n")
            yield from reversed(lines)
            end = start
    yield rest
