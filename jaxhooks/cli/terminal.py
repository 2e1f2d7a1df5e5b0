"""What commands print of a job's own text and numbers."""

import json
import math
from typing import Any


def printable(line: str) -> str:
    """`line` with its control characters spelt out, so that a name cannot drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def strict_json(value: Any) -> str:
    """With "NaN" and "Infinity" as strings, since JSON has no such numbers."""
    return json.dumps(_strict(value), indent=2)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def columns(rows: list[list[str]]) -> list[str]:
    """The lines of a table."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
