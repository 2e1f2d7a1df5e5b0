"""Numbers that stand for rows or batches, to tell whether two readings gave the same ones."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

_WORDS_AT_A_TIME = 1 << 14
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_REMEMBERED_BATCHES = 1 << 20
_UNKNOWN = 0


def digests(arrays: Sequence[np.ndarray], count: int) -> np.ndarray:
    """A 64-bit number for each of the first `count` entries that the arrays have on axis 0.

    Each is a weighted sum of the entry's words, which NumPy computes about as fast as it copies.
    """
    total = np.ones(count, np.uint64)
    for array in arrays:
        if not array.size or not count or array.dtype.hasobject:
            continue
        entries = np.ascontiguousarray(array[:count]).reshape(count, -1).view(np.uint8)
        words = entries.view(f"u{math.gcd(entries.shape[1], 8)}")
        for start in range(0, words.shape[1], _WORDS_AT_A_TIME):
            part = words[:, start : start + _WORDS_AT_A_TIME]
            total *= _MIXER
            total += np.einsum("ij,j->i", part, _weights()[: part.shape[1]])
    return total


def row_digests(leaves: Sequence[Any], dims: Sequence[int | None]) -> np.ndarray:
    """A number for each row of a batch, whose leaves have their rows in those dimensions.

    Only NumPy's arrays are read. If their rows differ in number, each array counts as one row.
    """
    arrays = [
        np.moveaxis(leaf, dim, 0)
        for leaf, dim in zip(leaves, dims, strict=True)
        if dim is not None and isinstance(leaf, np.ndarray)
    ]
    if len({len(array) for array in arrays}) > 1:
        arrays = [array[None] for array in arrays]
    return digests(arrays, len(arrays[0]) if arrays else 0)


class UsedBatches:
    """The digests of the latest batches that a job has used, by their position in the data."""

    def __init__(self) -> None:
        self._ring = np.zeros(_REMEMBERED_BATCHES, np.uint64)  # only what is written takes memory
        self._end = 0

    def note(self, position: int, found: np.ndarray) -> None:
        """Records `found`, the digests of the batches that follow `position`."""
        start = position % len(self._ring)
        fitting = found[: len(self._ring) - start]
        self._ring[start : start + len(fitting)] = fitting
        self._ring[: len(found) - len(fitting)] = found[len(fitting) :]
        self._end = max(self._end, position + len(found))

    def contradict(self, position: int, found: np.ndarray) -> bool:
        """Whether other batches than those `found` were used after `position`."""
        places = np.arange(position, position + len(found))
        used = self._ring[places % len(self._ring)]
        is_kept = (places < self._end) & (places >= self._end - len(self._ring))
        return bool(np.any(is_kept & (used != _UNKNOWN) & (used != found)))


@functools.cache
def _weights() -> np.ndarray:
    """A digest's weights, which are odd, so that a change in any one word shows.

    Checkpoints hold sums that were made with them.
    """
    return np.random.PCG64(0).random_raw(_WORDS_AT_A_TIME) | np.uint64(1)
