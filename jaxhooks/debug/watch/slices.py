"""A part of an array as text, such as `0, :4`, which is parsed and never evaluated."""

import operator
import re
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np

Index = tuple[int | slice | EllipsisType, ...]

_NUMBER = r"\s*(-?[0-9]{1,18})?\s*"
_RANGE = re.compile(f"{_NUMBER}:{_NUMBER}(?::{_NUMBER})?")


def parse_index(text: str) -> Index:
    """Takes what stands between NumPy's brackets, with or without them."""
    inner = text.strip().removeprefix("[").removesuffix("]").strip().removesuffix(",")
    index: list[int | slice | EllipsisType] = []
    for part in inner.split(",") if inner else ():
        found = _RANGE.fullmatch(part)
        if found:
            index.append(slice(*(None if x is None else int(x) for x in found.groups())))
        elif part.strip() == "...":
            index.append(...)
        elif part.strip() and re.fullmatch(_NUMBER, part):
            index.append(int(part))
        else:
            raise ValueError(
                f"{text[:100]!r} is no slice. Give a whole number, a range or ... for each axis, "
                "as in [0, :4]."
            )
    return tuple(index)


def index_in_words(index: Any) -> str:
    """The text of an index, which may be text already."""
    parts = parse_index(index) if isinstance(index, str) else np.index_exp[index]
    try:
        return ", ".join(map(_part_in_words, parts))
    except TypeError:
        raise TypeError(
            f"index must be made of whole numbers, slices and ..., as np.s_[0, :4] is, but is "
            f"{index!r:.100}."
        ) from None


def shape_of_part(name: str, shape: Sequence[int], index: str) -> tuple[int, ...]:
    """Raises `ValueError` if the index does not fit."""
    try:
        return np.shape(np.broadcast_to(False, shape)[parse_index(index)])
    except IndexError as error:
        raise ValueError(
            f"{name!r} has the shape {tuple(shape)}, so [{index}] fails: {error}."
        ) from None


def places_in_whole(shape: Sequence[int], index: str) -> list[tuple[int, range]]:
    """For each axis of the part: which of the whole's it is, and its places along that."""
    parts = [*parse_index(index)]
    gap = parts.index(...) if ... in parts else len(parts)
    before = parts[:gap]
    after = parts[gap + 1 :]
    full = [*before, *[slice(None)] * (len(shape) - len(before) - len(after)), *after]
    return [(axis, range(shape[axis])[x]) for axis, x in enumerate(full) if isinstance(x, slice)]


def _part_in_words(part: Any) -> str:
    if part is ...:
        return "..."
    if not isinstance(part, slice):
        return str(operator.index(part))
    numbers = (part.start, part.stop) if part.step is None else (part.start, part.stop, part.step)
    return ":".join("" if number is None else str(operator.index(number)) for number in numbers)
