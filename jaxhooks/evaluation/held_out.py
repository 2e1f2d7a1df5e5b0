"""Gives every evaluation of a series the same rows."""

import contextlib
import itertools
import threading
from collections.abc import Generator, Iterator
from typing import Any

import jax
import numpy as np

from jaxhooks import checks
from jaxhooks.data.global_batches import GlobalBatches
from jaxhooks.data.sources import Batches, Source
from jaxhooks.extras import loaded
from jaxhooks.trees import PyTree

_MOST_KEPT_BYTES = 2 << 30
_SHUFFLING = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")
_READ_ANEW = (
    "Pass a list, a dataset, or a function that makes a new iterator in the same order, such as "
    "lambda done: make_batches()."
)


class HeldOut:
    """The first `steps` of `batches`, or all.

    If the evaluation `recurs`, it keeps those of a source that would give others the next time.
    """

    def __init__(self, batches: Batches, steps: int | None, *, recurs: bool) -> None:
        self.batches = batches
        self.steps = None if steps is None else checks.whole_number("steps", steps)
        given = batches.batches if isinstance(batches, GlobalBatches) else batches
        if recurs and isinstance(given, Iterator) and steps is None:
            raise ValueError(
                f"batches is an iterator ({type(given).__name__}), which would be used up by the "
                f"first evaluation. {_READ_ANEW}"
            )
        self._keeps = recurs and steps is not None and _gives_other_rows(given, steps)
        self._kept: list[PyTree] = []
        self._last_made: object = None
        # The thread of an interrupted evaluation may still be inside an iterator that all share.
        is_shared = self._keeps or isinstance(given, Iterator)
        self._reading = threading.Lock() if is_shared else contextlib.nullcontext()

    def read(self, source: Source) -> Generator[PyTree]:
        """One evaluation's batches. `source` is that of `batches`."""
        with self._reading:
            yield from self._kept
            if len(self._kept) == self.steps:
                return
            with contextlib.closing(source.open_all()) as reader:
                self._require_new(reader.source, source)
                left = None if self.steps is None else self.steps - len(self._kept)
                for batch in itertools.islice(reader.iterator, left):
                    yield self._keep(batch) if self._keeps else batch

    def _require_new(self, made: object, source: Source) -> None:
        # An iterator of another class may start again when it is asked for its iterator.
        is_plain = isinstance(made, Iterator) and type(made).__module__ in ("builtins", "itertools")
        if made is source.given or not is_plain:
            return
        if made is self._last_made:
            raise ValueError(
                f"batches returns the same iterator ({type(made).__name__}) at every call, so "
                f"each evaluation would score other rows. {_READ_ANEW}"
            )
        self._last_made = made

    def _keep(self, batch: PyTree) -> PyTree:
        """A copy, since a loader may fill its arrays again."""
        size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(batch))
        if self.steps and self.steps * size > _MOST_KEPT_BYTES:
            raise ValueError(
                f"batches would give each evaluation other rows, and {self.steps} batches of "
                f"{size:,} bytes are more than the 2 GiB that can be kept. {_READ_ANEW}"
            )
        copy = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)
        self._kept.append(copy)
        return copy


def _gives_other_rows(batches: Any, steps: int) -> bool:
    sampler = getattr(batches, "sampler", None)
    shuffles = isinstance(sampler, loaded("torch.utils.data", *_SHUFFLING))
    return isinstance(batches, Iterator) or (shuffles and steps < len(batches))
