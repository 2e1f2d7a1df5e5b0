"""Batches cut from arrays in memory, in an order that depends only on the seed."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import keystr

from jaxhooks import checks
from jaxhooks.data.foreign import plain_arrays
from jaxhooks.data.rows import local_rows, uneven_share
from jaxhooks.devices.transfers import HostOrDevice, is_offloaded, is_on_cpu
from jaxhooks.trees import PyTree

_GATHER_BYTES = 256 << 10  # small batches are gathered several at a time


@dataclass(frozen=True)
class Cut:
    """How a job cuts `length` rows into batches, and where it began to cut them so.

    Attributes:
        batches, rows: how many it had used by then.
        epoch, row: where in the data it was.
    """

    length: int
    batch_size: int
    batches: int = 0
    rows: int = 0
    epoch: int = 0
    row: int = 0

    def place(self, done: int) -> tuple[int, int]:
        """The epoch, and the row of its order, at which the first `done` batches end."""
        size = self.batch_size
        beyond = done - self.batches - (self.length - self.row) // size
        if beyond <= 0:
            return self.epoch, self.row + (done - self.batches) * size
        epochs, last = divmod(beyond - 1, max(1, self.length // size))
        return self.epoch + 1 + epochs, (last + 1) * size

    def end_of_epochs(self, count: int) -> int:
        """The first number of batches, since it began, that ends a multiple of `count` epochs."""
        more = -(self.epoch + 1) % count * (self.length // self.batch_size)
        return self.batches + (self.length - self.row) // self.batch_size + more

    def changed(self, done: int, length: int, batch_size: int) -> "Cut":
        """The cut that goes on after `done` batches with these sizes."""
        if (length, batch_size) == (self.length, self.batch_size):
            return self
        rows, place = self.rows + (done - self.batches) * self.batch_size, self.place(done)
        if length != self.length:  # another order, in which as many rows count as used
            place = divmod(rows, max(1, length - length % batch_size))
        return Cut(length, batch_size, done, rows, *place)


class Epochs:
    """What `epochs` returns. Iterating it gives whole batches, from the first.

    Attributes:
        on_host, treedef: the arrays. Their owner may delete or donate those that it gave.
        jax_bytes: the size of those that came as JAX arrays.
    """

    def __init__(
        self, arrays: PyTree, batch_size: int, epochs: int | None, shuffle: bool, seed: int
    ) -> None:
        self.batch_size = checks.whole_number("batch_size", batch_size)
        self.epochs = None if epochs is None else checks.whole_number("epochs", epochs)
        self._shuffle = shuffle
        self._seed = checks.whole_number("seed", seed, minimum=0)
        self.treedef: Any
        entries, self.treedef = jax.tree.flatten_with_path(plain_arrays(arrays))
        self.on_host = [np.asarray(leaf) for _, leaf in entries]
        self._on_devices = [leaf if _is_on_devices(leaf) else None for _, leaf in entries]
        self.jax_bytes = sum(leaf.nbytes for _, leaf in entries if isinstance(leaf, jax.Array))
        self._rows = _common_rows([keystr(path) for path, _ in entries], self.on_host)

    @property
    def endless(self) -> bool:
        return self.epochs is None

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches that training takes from one epoch."""
        return self._rows // self.batch_size

    @property
    def leaves(self) -> list[HostOrDevice]:
        """Each array on the devices, if it was given there and has not been deleted since."""
        return [
            host if given is None or given.is_deleted() else given
            for given, host in zip(self._on_devices, self.on_host, strict=True)
        ]

    @property
    def options(self) -> dict[str, int]:
        """Those that decide which rows a batch has."""
        order = {"seed": self._seed} if self._shuffle else {}
        return {"batch_size": self.batch_size, "shuffle": bool(self._shuffle), **order}

    @property
    def example(self) -> PyTree:
        """A batch of no rows."""
        return self.treedef.unflatten(array[:0] for array in self.on_host)

    def __iter__(self) -> Iterator[Any]:
        return self.open(0, None)

    def open(self, done: int, mesh: Mesh | None, cut: Cut | None = None) -> Iterator[Any]:
        """Each batch after the first `done`: this process's rows on `mesh`, or else all."""
        size, numbers = self.batch_size, self.row_numbers(done, cut)
        share = np.arange(size) if mesh is None else local_rows(mesh, size)
        return (batch for rows in numbers for batch in self._gathered(rows, share))

    def cut_after(self, done: int, saved: Cut | None) -> Cut:
        """How it goes on after `done` batches. With none `saved`, they were cut as it cuts."""
        sizes = self._rows, self.batch_size
        return Cut(*sizes) if saved is None else saved.changed(done, *sizes)

    def open_all(self, mesh: Mesh | None) -> Iterator[Any]:
        """As `open`, but with every row, in batches that may be short or empty."""

        def share_of(rows: int) -> np.ndarray:
            return np.arange(rows) if mesh is None else uneven_share(mesh, rows)

        left_over = self._rows % self.batch_size
        for epoch in self._epochs_from(0) if self._rows else ():
            order = self._order(epoch)
            yield from self._gathered(self._full_batches(order), share_of(self.batch_size))
            if left_over:
                rows = order[-left_over:][share_of(left_over)]
                yield self.treedef.unflatten(array[rows] for array in self.on_host)

    def row_numbers(self, done: int, cut: Cut | None = None) -> Iterator[np.ndarray]:
        """For each epoch, those of its full batches that come after the first `done` of all."""
        if self._rows < self.batch_size:
            raise ValueError(
                f"batch_size is {self.batch_size}, but the arrays have only {self._rows} rows. "
                "Use a smaller batch size."
            )
        first_epoch, row = self.cut_after(done, cut).place(done)
        return (
            self._full_batches(self._order(epoch)[row * (epoch == first_epoch) :])
            for epoch in self._epochs_from(first_epoch)
        )

    def _full_batches(self, order: np.ndarray) -> np.ndarray:
        return order[: len(order) - len(order) % self.batch_size].reshape(-1, self.batch_size)

    def _gathered(self, batches: np.ndarray, share: np.ndarray) -> Iterator[Any]:
        batch_bytes = len(share) * sum(array[:1].nbytes for array in self.on_host)
        together = max(1, _GATHER_BYTES // max(batch_bytes, 1))
        for start in range(0, len(batches), together):
            rows = batches[start : start + together, share]
            gathered = [array[rows] for array in self.on_host]
            yield from map(self.treedef.unflatten, zip(*gathered, strict=True))

    def _epochs_from(self, first: int) -> Iterator[int]:
        return itertools.count(first) if self.epochs is None else iter(range(first, self.epochs))

    def _order(self, epoch: int) -> np.ndarray:
        if not self._shuffle:
            return np.arange(self._rows)
        # NumPy promises that RandomState, unlike Generator, shuffles alike in every version.
        bits = np.random.PCG64([self._seed, epoch])
        return np.random.RandomState(bits).permutation(self._rows)


def epochs(
    arrays: PyTree, batch_size: int, epochs: int | None = None, shuffle: bool = True, seed: int = 0
) -> Epochs:
    """Batches of `batch_size` rows from a pytree of equally long arrays, reshuffled each epoch.

    With `epochs=None` they never end. Training leaves out the rows of an epoch that do not fill a
    batch; `evaluate` and `predict` get them as a short batch. With several processes, each passes
    all rows and the global batch size. A job that resumes with another batch size continues at the
    same row.

    A tokenizer's output, a Hugging Face `Dataset` and PyTorch's tensors count as arrays. A
    `DataFrame` is one matrix: for its columns by name, pass `dict(frame)`.

    In one process, training keeps the arrays on the devices if they are there already, or if with
    the state and the constants they take at most 256 MiB a device. So do not change them while a
    job runs: it may not see the change.

    Examples:
        >>> batches = jh.epochs(np.arange(6), batch_size=3, epochs=1, shuffle=False)
        >>> [batch.tolist() for batch in batches]
        [[0, 1, 2], [3, 4, 5]]
    """
    return Epochs(arrays, batch_size, epochs, shuffle, seed)


def _is_on_devices(leaf: Any) -> bool:
    """Not so an array that lies whole in the host's memory."""
    if not isinstance(leaf, jax.Array) or is_offloaded(leaf):
        return False
    return not (leaf.is_fully_replicated and is_on_cpu(leaf.sharding))


def _common_rows(names: list[str], arrays: list[np.ndarray]) -> int:
    if not arrays:
        raise ValueError(
            "jh.epochs was given no arrays. Pass an array, or a dict or tuple of them."
        )
    for name, array in zip(names, arrays, strict=True):
        if array.ndim == 0:
            raise TypeError(
                f"arrays{name} is {array.item()!r}, but must be an array with a row an example. "
                "Turn a list into one with np.asarray."
            )
        if len(array) != len(arrays[0]):
            raise ValueError(
                f"arrays{names[0]} has {len(arrays[0])} rows, but arrays{name} has {len(array)}. "
                "Give every array one row an example."
            )
    return len(arrays[0])
