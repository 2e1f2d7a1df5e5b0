"""The lines of metrics.jsonl, and reading the last metrics back from them."""

import io
import json
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from etils import epath

from jaxhooks.workdir import files

FORMAT = 1
FILE_NAME = "metrics.jsonl"

_PART_NAME = re.compile(r"metrics(?:\.(\d+))?\.jsonl")
_RECENT_LINES = 1000
_BLOCK_BYTES = 1 << 18

_quote = json.JSONEncoder().encode


class Point(NamedTuple):
    step: int
    value: float


def next_part_name(existing: Iterable[str]) -> str:
    """Where files cannot grow, metrics.jsonl goes on in metrics.000001.jsonl, and so on."""
    parts = _parts(existing)
    return f"metrics.{max(parts) + 1:06}.jsonl" if parts else FILE_NAME


def rewind(step: int) -> bytes:
    return f'{{"format": {FORMAT}, "rewind": {step}, "time": {time.time():.3f}}}\n'.encode()


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    # JSON has no NaN or infinity, so they go in quotes. This is also faster than json.dumps.
    pairs = ", ".join(
        [
            f"{_quote(name)}: {value if math.isfinite(value) else _quote(_quote(value))}"
            for name, value in values.items()
        ]
    )
    line = f'"format": {FORMAT}, "step": {step}, "time": {time.time():.3f}, "metrics": {{{pairs}}}'
    return f"{{{line}}}\n".encode()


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
                line = json.loads(text)
                version = int(line["format"])
            except (ValueError, TypeError, KeyError):
                continue  # torn by a kill
            if version > FORMAT:
                raise ValueError(
                    f"{path} has format {version}, but this jaxhooks reads up to format {FORMAT}. "
                    "Upgrade jaxhooks."
                )
            if "rewind" in line:
                limit = min(limit, line["rewind"])
            elif line["step"] <= limit:
                yield line


def _parts(names: Iterable[str]) -> dict[int, str]:
    return {int(found[1] or 0): name for name in names if (found := _PART_NAME.fullmatch(name))}


def _lines_backwards(path: epath.Path) -> Iterator[bytes]:
    # A local file can be huge. A remote one is small, and may be replaced while it is read.
    with io.BytesIO(files.read(path)) if files.is_remote(path) else open(path, "rb") as file:
        end, rest = file.seek(0, io.SEEK_END), b""
        while end:
            start = max(0, end - _BLOCK_BYTES)
            file.seek(start)
            rest, *lines = (file.read(end - start) + rest).split(b"\n")
            yield from reversed(lines)
            end = start
    yield rest
