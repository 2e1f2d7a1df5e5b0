"""Batches cut from arrays, in an order that depends only on the seed."""

import contextlib
import contextvars
import copy
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax.tree_util import keystr

from jaxhooks import checks
from jaxhooks.data import orders
from jaxhooks.data.batch_sizes import BatchSizes
from jaxhooks.data.cuts import Cut, EpochEnds
from jaxhooks.data.foreign import has_random_transform, plain_arrays
from jaxhooks.data.member_orders import BY_MEMBER, MemberOrders, side_by_side
from jaxhooks.data.positions import RESTART, Position
from jaxhooks.data.read_only import read_only
from jaxhooks.data.rows import in_words, ways
from jaxhooks.data.splitting import Splitting
from jaxhooks.devices.transfers import HostOrDevice, is_offloaded, is_on_cpu
from jaxhooks.trees import PyTree

_GATHER_BYTES = 256 << 10  # small batches are gathered several at a time
_FEWEST_JOINED = 1024  # row numbers, so that short epochs cost little
_DIGESTED_ROWS = 256
_DIGESTED_NUMBERS = 4096  # of each of those rows

ShareOf = Callable[[int], np.ndarray]  # which rows to give of a batch that has so many
T = TypeVar("T")

_wants_all_rows = contextvars.ContextVar("wants_all_rows", default=False)


class Stretch(NamedTuple):
    """Consecutive batches of one size.

    Attributes:
        shape: that of the row numbers of this process's share of a batch.
        numbers: gives those of some batches at a time, stacked.
    """

    shape: tuple[int, ...]
    numbers: Iterator[np.ndarray]


class Epochs:
    """What `epochs` returns. A loop of the user's gets whole batches, as training takes them.

    Attributes:
        on_host, treedef: the arrays. Their owner may delete or donate those that it gave.
        jax_bytes: the size of those that came as JAX arrays.
        wraps: the rows that are left over from an epoch begin the next.
        is_by_member: its seed is "member". It gives batches only once it has `member_orders`.
    """

    def __init__(
        self,
        arrays: PyTree,
        batch_size: int | Mapping[int, int],
        epochs: int | None,
        shuffle: bool | None,
        seed: int | Literal["member"],
    ) -> None:
        self.sizes = BatchSizes(batch_size)
        self.epochs = None if epochs is None else checks.whole_number("epochs", epochs)
        self._shuffle = shuffle is None or bool(shuffle)  # for training
        self._shuffles_all = bool(shuffle)  # for those who score or predict, too
        self.wraps = not self._shuffle
        self.is_by_member = _is_by_member(seed, shuffles=self._shuffle)
        self.member_orders: MemberOrders | None = None
        self._seed = 0 if self.is_by_member else checks.whole_number("seed", seed, minimum=0)
        self._is_random = has_random_transform(arrays)
        self.check_transform()
        self.treedef: Any
        entries, self.treedef = jax.tree.flatten_with_path(plain_arrays(arrays))
        self.on_host = [np.asarray(leaf) for _, leaf in entries]
        self._given = [leaf for _, leaf in entries if isinstance(leaf, np.ndarray)]
        self._on_devices = [leaf if _is_on_devices(leaf) else None for _, leaf in entries]
        self.jax_bytes = sum(leaf.nbytes for _, leaf in entries if isinstance(leaf, jax.Array))
        self._rows = _common_rows([keystr(path) for path, _ in entries], self.on_host)

    @property
    def endless(self) -> bool:
        return self.epochs is None

    @property
    def steps_per_epoch(self) -> int:
        """The number of full batches in one epoch, at the smallest batch size."""
        return self._rows // min(self.sizes.by_step.values())

    @property
    def leaves(self) -> list[HostOrDevice]:
        """The arrays. One that was given on the devices stays there, unless it was deleted."""
        return [
            host if given is None or given.is_deleted() else given
            for given, host in zip(self._on_devices, self.on_host, strict=True)
        ]

    @property
    def options(self) -> dict[str, int | str]:
        """The options that decide which rows a batch has."""
        seed: int | str = "member" if self.is_by_member else self._seed
        order = {"seed": seed} if self._shuffle else {}
        return {"batch_size": self.sizes.option, "shuffle": self._shuffle, **order}

    @property
    def example(self) -> PyTree:
        """A batch of no rows."""
        return self.treedef.unflatten(array[:0] for array in self.on_host)

    @property
    def identity(self) -> int:
        """A number that stands for the rows and their order."""
        return zlib.crc32(repr(self.options).encode(), self._digest(self._rows))

    def __len__(self) -> int:
        """The number of batches that a loop over it gets."""
        if self.epochs is None:
            raise TypeError("These batches never end, so they have no len(). Give epochs=.")
        return replace(self._first_cut(0), wraps=self.wraps).count(self.epochs)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """A generator, since who reads it is known only once it is advanced."""
        self.require_order()
        done = 0
        if _wants_all_rows.get():
            for batch in self.open_all():
                yield batch
                done += 1
                if not _wants_all_rows.get():  # the rest is for training
                    break
            else:
                return
        if self._shuffle and self._rows > orders.MOST_PERMUTED:
            yield from self._in_order_of_reader(done)
        else:  # all jobs have the same order
            yield from self.open(Position(done))

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Refuses writes to the arrays during a job, which may train on a copy and so miss them.

        Not every write can be made to fail, so some rows are also compared at the end.
        """
        digest = self._digest(self._rows)
        with read_only([*self._given, *self.on_host]):
            yield
        if self._digest(self._rows) != digest:
            raise ValueError(
                "The arrays of jh.epochs were changed during the job, through a tensor or another "
                "view of their memory, so it is unknown which values it trained on. Give it "
                "copies. For data that changes, pass a generator of batches or use jh.Loop."
            )

    def check_transform(self) -> None:
        if self._is_random and self.epochs != 1:
            raise ValueError(
                "The dataset has a random transform, which jh.epochs would apply only once, for "
                "all epochs. To transform the rows anew in each, pass "
                "jh.repeat(DataLoader(dataset, batch_size, shuffle=True)), or make the transform "
                "a part of the step. To keep one draw, pass dataset[:]."
            )

    def for_members(self, member_orders: MemberOrders) -> Self:
        """A copy whose batches have a first axis for the slots of a population."""
        own = copy.copy(self)
        own.member_orders = member_orders
        return own

    def require_order(self) -> None:
        if self.is_by_member and self.member_orders is None:
            raise ValueError(
                f"{BY_MEMBER}, so only jh.train(..., members=) can read it, as its `batches` and "
                "with nothing wrapped round it. Transform such batches in the step. For an "
                "evaluation, a prediction or a loop of your own, leave seed out or give a number."
            )

    def require_even_split(self, position: Position, splitting: Splitting) -> None:
        """Raises if the mesh cannot split a size of the schedule that is still to come."""
        if len(self.sizes.by_step) == 1:  # the first batch shows it
            return
        if self.is_by_member:  # a member's batch is not split
            return
        sizes = self.sizes.since(position.step)
        for _, split in splitting.of(self.example):
            axes = split.axes[0] if split.axes else ()
            parts = ways(splitting.mesh, axes)
            for key, size in sizes.items():
                if size % parts:
                    raise ValueError(
                        f"{self.sizes.name(key)} is {size}, which the mesh's {parts} "
                        f"{in_words(axes)} devices cannot share equally. Use a multiple of {parts}."
                    )

    def open(self, position: Position, share_of: ShareOf = np.arange) -> Iterator[Any]:
        """Yields each batch after `position`."""
        stretches = self.stretches(position, share_of)
        numbers = itertools.chain.from_iterable(stretch.numbers for stretch in stretches)
        return itertools.chain.from_iterable(map(self._gathered, numbers))

    def rows_after(self, position: Position, member: int | None = None) -> np.ndarray:
        """The numbers of the rows that the next batch has, over all processes."""
        seed = self._seed
        if self.member_orders is not None and member is not None:
            seed = self.member_orders.seeds[member]
        parts = self._cut_at(position).parts()
        cut, until = next(part for part in parts if position.batches < part[1])
        return np.asarray(next(self._row_numbers(cut, position, until, seed))[0])

    def cut_after(self, position: Position) -> Cut:
        """How it goes on from there. Raises if the batches so far were cut from other arrays."""
        done = position.batches
        saved = position.cut
        if saved is None or not done:  # then they count as batches of today's sizes
            saved = self._first_cut(position.first_step)
        shapes = [list(array.shape[1:]) for array in self.on_host]
        difference = self._difference_from(saved, shapes)
        if difference:
            raise ValueError(
                f"The job has trained on {done} batches of other arrays: {difference}. Its place "
                "in those would skip rows of these. Only arrays of the same shapes, or with rows "
                f"appended, go on. {RESTART}"
            )
        size = self.sizes.at(position.step)
        later = self._changes_after(position)
        cut = saved.changed(done, self._rows, size, wraps=self.wraps, later=later)
        return replace(cut, row_shapes=shapes, digest=self._digest(self._rows))

    def open_all(self, share_of: ShareOf = np.arange) -> Iterator[Any]:
        """Yields every row, in batches that may be short or empty. Only `shuffle=True` shuffles.

        Of a schedule it takes the first size.
        """
        most_permuted = orders.current_order()
        for epoch in self._epochs_from(0) if self._rows else ():
            pieces = orders.in_order(0, self._rows)
            if self._shuffles_all:
                pieces = orders.shuffled(self._seed, epoch, [self._rows], 0, most_permuted)
            for batches in _in_batches(pieces, self.sizes.at(0)):
                yield from self._gathered(batches[:, share_of(batches.shape[1])])

    def epoch_ends(self, position: Position, count: int) -> EpochEnds:
        """The steps at which each `count` epochs end, for a job that is at `position`."""
        cut = self._cut_at(position)
        return cut.epoch_ends(count, self.epochs).later(position.first_step)

    def stretches(self, position: Position, share_of: ShareOf) -> list[Stretch]:
        """The batches after `position`, by size. No order is computed until it is read."""
        stretches = []
        for part, until in self._cut_at(position).parts():
            if position.batches < until:
                start = replace(position, batches=max(position.batches, part.batches))
                stretches.append(self._stretch(part, start, until, share_of))
        return stretches

    def _stretch(self, cut: Cut, position: Position, until: float, share_of: ShareOf) -> Stretch:
        """The processes share the rows of a batch, or those of a population its slots."""
        numbers_of = functools.partial(self._row_numbers, cut, position, until)
        if self.member_orders is None:
            share = share_of(cut.batch_size)
            return Stretch(share.shape, _shares(numbers_of(self._seed), share))
        seeds = self.member_orders.seeds_in(share_of)
        return Stretch((len(seeds), cut.batch_size), side_by_side(numbers_of, seeds))

    def _cut_at(self, position: Position) -> Cut:
        """The cut to train on from there. Raises if one of its batches could not be filled."""
        for key, size in self.sizes.since(position.step).items():
            if self._rows < size:
                raise ValueError(
                    f"{self.sizes.name(key)} is {size}, but the arrays have only {self._rows} "
                    "rows. Use a smaller batch size."
                )
        return position.cut or self.cut_after(replace(position, batches=0))

    def _first_cut(self, first_step: int) -> Cut:
        changes = self._changes_after(Position(first_step=first_step))
        return Cut(self._rows, self.sizes.at(first_step), changes=changes)

    def _changes_after(self, position: Position) -> list[list[int]]:
        """The schedule's later changes, counted in batches as a `Cut` has them."""
        sizes = self.sizes.by_step.items()
        return [[key - position.first_step, size] for key, size in sizes if key > position.step]

    def _row_numbers(
        self, cut: Cut, position: Position, until: float, seed: int
    ) -> Iterator[np.ndarray]:
        """Yields matrices with a batch in each row, from `position` up to `until` batches."""
        done = position.batches
        first_epoch, first_row = cut.place(done)

        def order_of(epoch: int) -> Iterator[np.ndarray]:
            used = first_row if epoch == first_epoch else 0
            if not self._shuffle:
                return orders.in_order(used, self._rows)
            lengths = [*(cut.earlier_lengths if epoch == cut.epoch else ()), self._rows]
            return orders.shuffled(seed, epoch, lengths, used, position.most_permuted)

        epochs = map(order_of, self._epochs_from(first_epoch))
        for pieces in [itertools.chain.from_iterable(epochs)] if cut.wraps else epochs:
            for batches in _in_batches(pieces, cut.batch_size):
                if batches.shape[1] < cut.batch_size:
                    continue
                if done + len(batches) >= until:
                    yield batches[: int(until) - done]
                    return
                yield batches
                done += len(batches)

    def _in_order_of_reader(self, done: int) -> Iterator[Any]:
        """Yields each batch after the first `done`, as the job that asks for it has that batch."""
        while True:
            most_permuted = orders.current_order()
            for batch in self.open(Position(done, most_permuted=most_permuted)):
                yield batch
                done += 1
                if orders.current_order() != most_permuted:
                    break
            else:
                return

    def _difference_from(self, saved: Cut, shapes: list[list[int]]) -> str:
        if saved.row_shapes is not None and sorted(saved.row_shapes) != sorted(shapes):
            before, now = ([*map(tuple, each)] for each in (saved.row_shapes, shapes))
            return f"their rows had the shapes {before}, and these have {now}"
        if self._rows < saved.length:
            return f"they had {saved.length} rows, and these have {self._rows}"
        if self._rows > saved.length and saved.digest not in (None, self._digest(saved.length)):
            return f"they had {saved.length} rows, which are not the first of these {self._rows}"
        return ""

    def _digest(self, length: int) -> int:
        """A digest of some of the first `length` rows, by their values and whatever their dtype."""
        rows = np.linspace(0, length - 1, min(length, _DIGESTED_ROWS)).astype(np.int64)
        digest = length
        for array in self.on_host:
            if array.dtype.kind not in "OSUmMc":
                sample = [array[row, ...].flat[:_DIGESTED_NUMBERS] for row in rows]
                with np.errstate(over="ignore"):
                    digest = zlib.crc32(np.array(sample, np.float32).tobytes(), digest)
        return digest

    def _gathered(self, batches: np.ndarray) -> Iterator[Any]:
        row_bytes = sum(array[:1].nbytes for array in self.on_host)
        together = max(1, _GATHER_BYTES // max(math.prod(batches.shape[1:]) * row_bytes, 1))
        for start in range(0, len(batches), together):
            rows = batches[start : start + together]
            gathered = [array[rows] for array in self.on_host]
            yield from map(self.treedef.unflatten, zip(*gathered, strict=True))

    def _epochs_from(self, first: int) -> Iterator[int]:
        return itertools.count(first) if self.epochs is None else iter(range(first, self.epochs))


def epochs(
    arrays: PyTree,
    batch_size: int | Mapping[int, int],
    epochs: int | None = None,
    shuffle: bool | None = None,
    seed: int | Literal["member"] = 0,
) -> Epochs:
    """Batches of `batch_size` rows from a pytree of equally long arrays.

    By default, training and your own `for` loop get the rows reshuffled each epoch, and `evaluate`
    and `predict` get them in order, even through a generator or `map`. `shuffle=True` or `False`
    holds for all of them.

    With `epochs=None` they never end. In training, the rows of an epoch that do not fill a batch
    are left out of a shuffled epoch, and otherwise begin the next. `evaluate` and `predict` get
    them as a short batch. With several processes, each passes all rows and the global batch size.
    A job that resumes with another batch size, or with rows appended, continues at the same row.

    `batch_size` may be a schedule, such as `{0: 32, 1000: 64}`, which maps a number of steps done
    to the size from there on. The rows keep their order through a change. The keys count the job's
    steps, those of a fork's parent included, and a batch that a rollback skips counts as a step.

    With `seed="member"`, each member of a population gets the batches that a job of its own would
    get with the member's `seed` setting here.

    A tokenizer's output, a Hugging Face `Dataset` and PyTorch's tensors count as arrays. A
    `DataFrame` is one matrix: for its columns by name, pass `dict(frame)`.

    In one process, training keeps the arrays on the devices if they are there already, or if with
    the state and the constants they take at most 256 MiB a device. A job makes them read-only.

    A list that you make of it beforehand is shuffled, and may lack rows. With `epochs=`, `len()`
    counts its batches. The order depends on the seed, the epoch and the number of rows, and never
    on the hosts or the batch size. Up to 4,194,304 rows are permuted at once, at 8 bytes a row for
    each seed. The order of more is computed piece by piece.

    A size of a schedule that the mesh cannot split, or that is more than the rows, is refused
    before the first step, unless it is past. In a loop of your own, or through a generator or a
    function, the keys count batches. `evaluate` and `predict` take the first size. A resume or a
    fork may have another schedule. `every_epochs` follows the changes.

    With `seed="member"` each member's batch lies on its own device, whatever `batch_sharding` says,
    and hooks see a first axis for the members. Only `train` takes such batches, with nothing round
    them.

    A write through a tensor or another view cannot be stopped, so a job compares up to 256 rows at
    its end, and raises if they have changed.

    Examples:
        >>> batches = jh.epochs(np.arange(6), batch_size=3, epochs=1, shuffle=False)
        >>> [batch.tolist() for batch in batches]
        [[0, 1, 2], [3, 4, 5]]
        >>> batches = jh.epochs(np.arange(6), batch_size={0: 1, 2: 4}, epochs=1, shuffle=False)
        >>> [batch.tolist() for batch in batches]
        [[0], [1], [2, 3, 4, 5]]
    """
    return Epochs(arrays, batch_size, epochs, shuffle, seed)


def with_all_rows(read: Callable[[], T]) -> T:
    """Calls `read`. An iterator of `Epochs` that it begins gives every row, as `open_all` does."""
    token = _wants_all_rows.set(True)
    try:
        return read()
    finally:
        _wants_all_rows.reset(token)


def _is_by_member(seed: object, *, shuffles: bool) -> bool:
    if not isinstance(seed, str):
        return False
    if seed != "member":
        raise TypeError(f'seed must be a whole number or "member", but is {seed!r}.')
    if not shuffles:
        raise ValueError(f"{BY_MEMBER}, but also shuffle=False. Leave one of them out.")
    return True


def _shares(numbers: Iterable[np.ndarray], share: np.ndarray) -> Iterator[np.ndarray]:
    for batches in numbers:
        is_whole = len(share) == batches.shape[1]
        yield batches if is_whole else batches[:, share]


def _in_batches(pieces: Iterable[np.ndarray], batch_size: int) -> Iterator[np.ndarray]:
    """Yields the row numbers as matrices with a batch in each row. The last may be short."""
    for rows in _joined(pieces, batch_size):
        end = len(rows) - len(rows) % batch_size
        if end:
            yield rows[:end].reshape(-1, batch_size)
        if end < len(rows):
            yield rows[None, end:]


def _joined(pieces: Iterable[np.ndarray], batch_size: int) -> Iterator[np.ndarray]:
    """Yields the same row numbers in pieces that, but for the last, fill whole batches."""
    waiting: list[np.ndarray] = []
    count = 0
    for piece in pieces:
        waiting.append(piece)
        count += len(piece)
        if count >= batch_size and count >= _FEWEST_JOINED:
            rows = np.concatenate(waiting) if len(waiting) > 1 else piece
            count %= batch_size
            end = len(rows) - count
            yield rows[:end]
            waiting = [rows[end:]] if count else []
    if count:
        yield np.concatenate(waiting)


def _is_on_devices(leaf: Any) -> bool:
    """Whether a leaf is a JAX array that does not lie whole in the host's memory."""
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
