"""Tells a spike from a metric's usual values."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxhooks import checks
from jaxhooks.protocol.views import Run

WINDOW = 50
_LEAST_HISTORY = 5


class Rise(NamedTuple):
    step: int
    value: float
    median: float

    def in_words(self, metric: str) -> str:
        return f"the metric {metric!r} spiked to {self.value:g} from a median of {self.median:g}"


class SpikeDetector:
    """A spike is over `factor` times the median of the last steps, or as far above a negative one.

    NaN and infinity are no spikes.

    Attributes:
        recent: the values of those steps.
    """

    def __init__(self, factor: Any) -> None:
        self.start_from([])
        wanted = "a number above 1, such as 10"
        self._factor = checks.positive_number("factor", factor, wanted, above=1)

    def start_from(self, recent: list[float]) -> None:
        self.recent = recent
        self._last_run: tuple[int, list[float], np.ndarray] | None = None

    def go_back_to(self, step: int) -> None:
        """Forgets what the last run had after that step."""
        if self._last_run and step + 1 >= self._last_run[0]:
            first, recent, values = self._last_run
            self.start_from((recent + values[: step + 1 - first].tolist())[-WINDOW:])

    def threshold(self, median: Any) -> Any:
        return median + (self._factor - 1) * abs(median)

    def find(self, run: Run, metric: str) -> list[Rise]:
        """The steps of the run at which the metric, or the greatest of its values, is a spike."""
        rows = run.metrics[metric]
        values = (rows if rows.ndim == 1 else rows.reshape(len(rows), -1).max(axis=1)).astype(float)
        recent = self.recent
        newest = values[-WINDOW:].tolist()
        known = recent + newest
        self.recent = known[-WINDOW:]
        self._last_run = run.steps[0], recent, values
        if len(values) <= WINDOW and 0 < max(newest) <= self._factor * min(known):
            return []  # as below, without what NumPy costs a run of one step
        padded = np.concatenate([np.full(WINDOW, np.inf), recent, values])
        # Every median lies between these, which spares most runs all further work.
        least = np.fmin.reduce(padded)
        most = np.fmax.reduce(padded[WINDOW:])
        lowest = min(self.threshold(median) for median in (least, min(max(least, 0), most)))
        places = np.flatnonzero(values > lowest)
        if not len(places):
            return []
        windows = sliding_window_view(padded[len(recent) : -1], WINDOW)[places]
        windows.sort()  # the padding is last
        counts = np.isfinite(windows).sum(axis=1)
        middles = windows[np.arange(len(places)), counts // 2]
        medians = np.where(counts >= _LEAST_HISTORY, middles, 0)
        values = values[places]
        is_spike = np.isfinite(values) & (medians != 0) & (values > self.threshold(medians))
        found = (each[is_spike].tolist() for each in (run.steps[places], values, medians))
        return list(map(Rise, *found))
