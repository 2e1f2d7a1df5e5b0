"""The order in which a shuffled epoch of `jh.epochs` gives its rows.

A few rows are permuted all at once. The order of more is a keyed bijection, any piece of which can
be computed alone. Checkpoints count on both, so neither may ever give other numbers.

A job keeps for good its limit between the two, `most_permuted`. That of release 0.1.0 is None: it
permutes any number of rows at once.
"""

import itertools
import math
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from jaxhooks.notices import JobNotices, current_jobs

MOST_PERMUTED = 1 << 22  # in a new job

_PIECE_ROWS = 1 << 14
_ROUNDS = 6
_MIXERS = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)  # those of MurmurHash3

_limits = weakref.WeakKeyDictionary[JobNotices, int | None]()


def keep_order(most_permuted: int | None) -> None:
    """Gives the current job's limit to the `jh.epochs` that it reads through code of the user's."""
    _limits[next(current_jobs())] = most_permuted


def current_order() -> int | None:
    """The `most_permuted` of the job that this thread works for, or else that of a new job."""
    for job in current_jobs():
        if job in _limits:
            return _limits[job]
    return MOST_PERMUTED


def in_order(first: int, end: int) -> Iterator[np.ndarray]:
    """Yields the numbers from `first` up to `end`, in pieces."""
    for start in range(first, end, _PIECE_ROWS):
        yield np.arange(start, min(start + _PIECE_ROWS, end))


def shuffled(
    seed: int, epoch: int, lengths: Sequence[int], done: int, most_permuted: int | None
) -> Iterator[np.ndarray]:
    """Yields an epoch's row numbers after the first `done`, in pieces.

    `lengths` are those that the arrays have had during the epoch. Rows that were appended come
    after those that it began with.
    """
    bits = np.random.PCG64([seed, epoch])
    for start, end in itertools.pairwise([0, *lengths]):
        count = end - start
        skipped = max(0, done - start)
        if most_permuted is None or count <= most_permuted:
            # NumPy promises that RandomState, unlike Generator, shuffles alike in every version.
            rows = np.arange(start, end)
            np.random.RandomState(bits).shuffle(rows)
            yield rows[skipped:]
        else:
            keys = bits.random_raw(_ROUNDS).astype(np.uint32)
            for places in in_order(skipped, count):
                yield start + _bijection(places, count, keys)


def _bijection(places: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """Maps numbers below `count` to numbers below `count`, one to one.

    A Feistel network permutes the cells of the smallest square that has room for them all. The few
    that land beyond `count` go through it again, until they are back.
    """
    side = math.isqrt(count - 1) + 1
    left, right = (half.astype(np.uint32) for half in np.divmod(places, side))
    for key in keys:
        total = left + _hash(right + key) // np.uint32(2**32 // side + 1)  # each is below `side`
        left, right = right, np.minimum(total, total - side)  # as `total % side`, but faster
    rows = left.astype(np.int64) * side + right
    beyond = rows >= count
    if beyond.any():
        rows[beyond] = _bijection(rows[beyond], count, keys)
    return rows


def _hash(words: np.ndarray) -> np.ndarray:
    """Each high bit of the result depends on all bits of the word."""
    for mixer in _MIXERS:
        words = (words ^ (words >> 15)) * mixer
    return words
