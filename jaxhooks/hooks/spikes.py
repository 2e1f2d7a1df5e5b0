"""Tells when a loss jumps far above its recent values."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

WINDOW = 50
_LEAST_HISTORY = 5


def first_spike(recent: list[float], losses: np.ndarray, factor: float) -> tuple[int, float] | None:
    """The index of the first of `losses` that is a spike, and the median of the window before it.

    `recent` are the losses before them. A spike is over `factor` times that median, or as far above
    a negative one. NaN and infinity are no spikes.
    """
    padded = np.concatenate([np.full(WINDOW, np.inf), recent, losses])
    windows = np.sort(sliding_window_view(padded[len(recent) : -1], WINDOW))  # the padding is last
    counts = np.isfinite(windows).sum(axis=1)
    medians = np.where(counts >= _LEAST_HISTORY, windows[np.arange(len(losses)), counts // 2], 0)
    is_spike = (
        np.isfinite(losses) & (medians != 0) & (losses > medians + (factor - 1) * abs(medians))
    )
    index = int(is_spike.argmax())
    return (index, float(medians[index])) if is_spike[index] else None
