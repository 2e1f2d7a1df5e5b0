"""A part of a tensor as numbers, as a histogram and as a heat map."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import treescope

from jaxhooks.debug.watch.slices import places_in_whole
from jaxhooks.debug.web.workbench import real_numbers
from jaxhooks.reports.drawing import Drawing, draw_histogram
from jaxhooks.summaries.writer import as_histogram

CHART = (500, 220)
_MOST_UNASKED = 1 << 22  # elements, which are fetched with no slice
_MOST_ROWS = 100
_MOST_COLUMNS = 64
_MOST_CELLS = 100_000  # of a heat map
_MOST_ALONG_AN_AXIS = 1024
_MAP_PIXELS = 420


class Part(NamedTuple):
    """`axes` has, for each axis of `array`, which of the whole's it is and its places there."""

    array: np.ndarray
    axes: list[tuple[int, range]]

    @classmethod
    def of(cls, array: np.ndarray, whole: Sequence[int], index: str) -> "Part":
        axes = places_in_whole(whole, index)
        if [len(places) for _, places in axes] != [*array.shape]:  # as a tap's in a branch
            axes = list(enumerate(map(range, array.shape)))
        return cls(array, axes)


class Numbers(NamedTuple):
    """The last axis runs along a row. Each row has its places on the other axes."""

    columns: Sequence[int]
    rows: list[tuple[str, list[str]]]
    is_whole: bool


def first_slice(shape: Sequence[int]) -> str:
    """The part to show before the user has chosen one. It is empty for all but a large tensor."""
    parts: list[str] = []
    rest = [*shape]
    while math.prod(rest) > _MOST_UNASKED:
        size = rest.pop(0)
        fitting = _MOST_UNASKED // math.prod(rest)
        parts.append(f":{min(size, fitting)}" if fitting > 1 else "0")
    return ", ".join(parts)


def numbers_of(part: Part) -> Numbers:
    array = np.atleast_1d(part.array)
    *outer, columns = [places for _, places in part.axes] or [range(1)]
    rows = []
    for at in itertools.islice(np.ndindex(array.shape[:-1]), _MOST_ROWS):
        label = ", ".join(str(places[i]) for places, i in zip(outer, at, strict=True))
        rows.append((label, [*map(_in_digits, array[at][:_MOST_COLUMNS])]))
    is_whole = sum(len(cells) for _, cells in rows) == array.size
    return Numbers(columns[:_MOST_COLUMNS], rows, is_whole)


def histogram_of(part: Part) -> Drawing | None:
    """Of the finite elements. None if there are none."""
    found = as_histogram("the value", real_numbers(part.array))
    return draw_histogram(found.counts, found.edges, CHART) if found.counts.size else None


def heat_map_of(part: Part) -> str:
    """Treescope's HTML, with its scripts. It holds numbers, and no name."""
    array = np.atleast_1d(real_numbers(part.array))
    widths = _widths_of_cells(array.shape)
    labels = {}
    for place, (axis, places) in enumerate(part.axes or [(0, range(1))]):
        array = _pooled(array, place, widths[place])
        pooling = f", {widths[place]} to a cell" if widths[place] > 1 else ""
        labels[place] = f"axis {axis}: {len(places)}{pooling}"
    last = array.ndim - 1
    figure = treescope.render_array(
        array,
        columns=[last],
        rows=[*reversed(range(last))],
        continuous=True,
        trim_outliers=False,
        axis_labels=labels,
        pixels_per_cell=min(21, max(2, _MAP_PIXELS // array.shape[last])),
    )
    return str(figure._repr_html_())


def _widths_of_cells(shape: Sequence[int]) -> list[int]:
    """How many elements along each axis share a cell."""
    widths = [1] * len(shape)
    while True:
        cells = [-(-size // width) for size, width in zip(shape, widths, strict=True)]
        if math.prod(cells) <= _MOST_CELLS and max(cells) <= _MOST_ALONG_AN_AXIS:
            return widths
        widths[cells.index(max(cells))] *= 2


def _pooled(array: np.ndarray, axis: int, width: int) -> np.ndarray:
    """Each cell has its element of the greatest magnitude, or a NaN."""
    starts = np.arange(0, array.shape[axis], width)
    lows = np.minimum.reduceat(array, starts, axis)
    highs = np.maximum.reduceat(array, starts, axis)
    return np.where(-lows > highs, lows, highs)


def _in_digits(element: np.generic) -> str:
    number = element.item()
    return f"{number:.5g}" if isinstance(number, float | complex) else str(number)
