"""The protocol of everything that takes summaries."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False, kw_only=True)
class Histogram:
    """How the finite values of an array are spread. With none, `counts` and `edges` are empty."""

    counts: np.ndarray
    edges: np.ndarray  # one more than `counts`, from the least value to the greatest
    sum: float
    sum_squares: float


class Writer:
    """Takes summaries: hooks write to `ctx.writer`, and a subclass adds a tracker to `train`.

    Each method does nothing until it is overridden. `values` maps names to values. Hooks may give
    any kind of array; a tracker gets each value in one plain form, named below, on the chief only.
    """

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        """Single numbers. A tracker gets floats."""

    def histograms(self, step: int, values: Mapping[str, Any]) -> None:
        """Arrays of any shape, or `Histogram`s. A tracker gets `Histogram`s."""

    def images(self, step: int, values: Mapping[str, Any]) -> None:
        """Arrays of (height, width) or (height, width, 1, 3 or 4 channels).

        Floats go from 0 to 1 and integers from 0 to 255. A tracker gets uint8 with three axes.
        """

    def text(self, step: int, values: Mapping[str, str]) -> None:
        """Strings, which TensorBoard shows as Markdown."""

    def rewind(self, step: int) -> None:
        """Forgets what came after `step`. Called at every start, and on a rollback."""

    def flush(self) -> None:
        """Stores what was written so far. Called before each save."""

    def close(self) -> None:
        """Called once, however training ends."""
