"""Thins a curve for drawing, and loses none of its extremes."""

from typing import NamedTuple, Protocol

import numpy as np


class RangedCurve(Protocol):
    """A `Series`, a `Band` or an `Outline`."""

    @property
    def steps(self) -> np.ndarray: ...
    @property
    def values(self) -> np.ndarray: ...
    @property
    def lows(self) -> np.ndarray: ...
    @property
    def highs(self) -> np.ndarray: ...


class Outline(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    lows: np.ndarray
    highs: np.ndarray


def outline_of(curve: RangedCurve, most: int) -> Outline:
    """About `most` of the points, among them the ends and each stretch's extremes.

    A point's range covers those of the points that were dropped before it.
    """
    steps = curve.steps
    values = curve.values
    if len(steps) <= most:
        return Outline(steps, values, curve.lows, curve.highs)
    width = -(-2 * len(steps) // most)
    rows = np.pad(values, (0, -len(steps) % width), "edge").reshape(-1, width)
    extremes = np.arange(len(rows)) * width + [rows.argmin(1), rows.argmax(1)]
    kept = np.unique(np.append(extremes, [0, len(steps) - 1]))
    firsts = np.append(0, kept[:-1] + 1)
    lows = np.fmin.reduceat(curve.lows, firsts)
    highs = np.fmax.reduceat(curve.highs, firsts)
    return Outline(steps[kept], values[kept], lows, highs)


def has_range(curve: RangedCurve) -> bool:
    return bool((curve.lows < curve.highs).any())
