"""Opens each form of `batches` at a position."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxhooks import checks, exact_json
from jaxhooks.data.epochs import Cut, Epochs
from jaxhooks.data.foreign import (
    forgetting_start,
    is_dataset,
    is_stateful_loader,
    shares_generator,
    why_inexact,
)
from jaxhooks.data.readers import Passes, Reader
from jaxhooks.data.repeating import Repeated, epoch_length, is_function
from jaxhooks.data.splitting import Splitting
from jaxhooks.exact_json import Json
from jaxhooks.extras import loaded
from jaxhooks.log import logger, warn
from jaxhooks.trees import PyTree

_STATE_METHODS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


class Indexed(Protocol):
    def __getitem__(self, index: int, /) -> PyTree: ...


Batches = Iterable[PyTree] | Indexed | Callable[[int], Iterable[PyTree]] | None


@dataclass(frozen=True)
class Bookmark:
    """An iterator's own state, encoded, after `batches` batches."""

    batches: int
    state: Json
    rows: int | None = None  # of every batch so far, if they were all alike


@dataclass(frozen=True)
class Position:
    """How many batches were trained on, and a bookmark at or before that.

    Attributes:
        cut: for `jh.epochs`, what tells the row at which those batches end.
    """

    batches: int = 0
    bookmark: Bookmark | None = None
    cut: Cut | None = None

    @classmethod
    def of_process(cls, saved: Sequence[Json], process: int, processes: int) -> Self:
        """From the position of each process of an earlier start, as a dict."""
        if len(saved) != processes and any(entry["bookmark"] for entry in saved):
            raise ValueError(
                f"The checkpoint holds the iterator states of {len(saved)} processes, which "
                f"{processes} cannot take over. Resume on {len(saved)}, or start a new workdir "
                "from jh.restore(...)."
            )
        entry = saved[process if len(saved) == processes else 0]
        bookmark, cut = entry["bookmark"], entry.get("cut")  # which older checkpoints lack
        return cls(entry["batches"], bookmark and Bookmark(**bookmark), cut and Cut(**cut))


class Source:
    """The `batches` of a job.

    Attributes:
        seekable: whether it can be opened again at an earlier position. Known once it is open.
    """

    def __init__(self, batches: Any, splitting: Splitting) -> None:
        if isinstance(batches, loaded("pandas", "DataFrame")):
            raise TypeError(
                "batches is a DataFrame, which yields the names of its columns. To cut it into "
                "batches, pass jh.epochs(dict(frame), batch_size)."
            )
        one_thing = isinstance(batches, str | bytes | Mapping)
        usable = batches is None or callable(batches) or hasattr(batches, "__getitem__")
        if one_thing or not (usable or isinstance(batches, Iterable)):
            raise TypeError(
                f"batches is of type {type(batches).__name__}, but must yield one batch a step: a "
                "list, an iterable, a function from the number of batches done to an iterable, or "
                "None. To cut arrays into batches, pass jh.epochs(arrays, batch_size)."
            )
        self._batches = batches
        self._splitting = splitting
        self._origin: Bookmark | None = None
        self.seekable = True

    @property
    def given(self) -> object:
        return self._batches

    @property
    def origin(self) -> Position:
        """The position before any batch, to which an iterator that is used again goes back."""
        return Position(0, self._origin)

    @property
    def endless(self) -> bool:
        """Whether the batches are known never to end."""
        return _is_endless(self._batches)

    @property
    def in_memory(self) -> bool:
        """Whether a look at the first batch is cheap and changes nothing."""
        return isinstance(self._batches, Epochs | Sequence | np.ndarray | jax.Array)

    def taking_over(self, position: Position) -> Position:
        """`position`, which an earlier start may have reached with another source."""
        batches, cut = self._batches, None
        if isinstance(batches, Epochs):
            cut = batches.cut_after(position.batches, position.cut)
        return replace(position, cut=cut)

    def open_all(self) -> Reader:
        """One pass over every row, for those who neither train nor resume."""
        batches = self._batches
        if isinstance(batches, Epochs):
            return self._share(batches, batches.open_all)
        if isinstance(batches, Iterable) and not (self.in_memory or isinstance(batches, Repeated)):
            return Reader(iter(batches), batches)
        return self._open(batches, Position())

    def open(self, position: Position) -> Reader:
        bookmark = position.bookmark or self._origin
        reader = self._open(self._batches, replace(position, bookmark=bookmark))
        if reader.get_state:
            self._origin = self._origin or bookmark or Bookmark(0, reader.get_state())
        return reader

    def _open(self, batches: Any, position: Position) -> Reader:
        done = position.batches
        if batches is None:
            return Reader(itertools.repeat(None))
        if isinstance(batches, Epochs):
            return self._share(batches, functools.partial(batches.open, done, cut=position.cut))
        if isinstance(batches, Repeated):
            return self._open_repeated(batches, position)
        indexed = hasattr(batches, "__len__") and not isinstance(batches, Iterable)
        if indexed or is_dataset(batches) or isinstance(batches, Sequence | np.ndarray | jax.Array):
            if done > len(batches):
                warn_of_short_source(len(batches), done)
            return Reader(map(batches.__getitem__, range(done, len(batches))), batches)
        if is_function(batches):
            checks.callable_with("batches", batches, "the number of batches done", done)
            iterable = batches(done)
            return Reader(_iterate(iterable, done), iterable)
        return self._open_iterable(batches, position)

    def _share(self, epochs: Epochs, open_on: Callable[[Mesh | None], Iterator[Any]]) -> Reader:
        """A share of the rows can be picked without gathering the whole batch."""
        if self._splitting.is_by_rows(epochs.example):
            return Reader(open_on(self._splitting.mesh))
        return Reader(map(self._splitting.share_of, open_on(None)))

    def _open_iterable(self, batches: Any, position: Position) -> Reader:
        bookmark = position.bookmark
        # Loaders that keep their state themselves must get it before they are iterated.
        if methods := _state_methods(batches):
            _restore(methods, bookmark)
        reader = Reader(iterator := iter(batches), batches, skip=position.batches)
        if not methods and (methods := _state_methods(iterator)):
            _restore(methods, bookmark)

        if methods:
            # Such a loader tells of its newest iterator, which may be an EvalHook's.
            get_state = iterator.state_dict if is_stateful_loader(batches) else methods[0]
            reader.get_state = lambda: _encoded_state(get_state)
            if bookmark:
                reader.skip -= bookmark.batches
                reader.iterator = forgetting_start(reader.iterator, batches)
        flaw = why_inexact(batches)
        self.seekable = bool(methods) and not flaw
        if flaw and position.batches:
            logger.warning("`batches` cannot resume exactly: %s.", flaw)
        elif reader.skip and not (methods and bookmark):
            warn(
                f"Resuming by reading and dropping the first {reader.skip} batches, which is right "
                "only if `batches` repeats itself. To resume at once, pass a sequence, jh.epochs, "
                "a Grain dataset, a StatefulDataLoader, or a function from the number of batches "
                "done to an iterable."
            )
        return reader

    def _open_repeated(self, repeated: Repeated, position: Position) -> Reader:
        def open_loader(done: int, state: Json) -> Reader:
            bookmark = None if state is None else Bookmark(done, state)
            return self._open(repeated.loader, Position(done, bookmark))

        if position.batches and shares_generator(repeated.loader):
            logger.warning(
                "`batches` cannot resume exactly: a StatefulDataLoader with generator= and no "
                "workers may shuffle this epoch and later ones in another order than before. Leave "
                "generator= out, and call torch.manual_seed before you make the loader."
            )
        bookmark = position.bookmark or Bookmark(position.batches, None)
        passes = Passes(repeated, open_loader, bookmark.batches, bookmark.state)
        reader = Reader(passes, skip=passes.skip + position.batches - bookmark.batches)
        reader.get_state = passes.get_state
        return reader


def _is_endless(batches: Any) -> bool:
    if isinstance(batches, Epochs):
        return batches.endless
    if isinstance(batches, Repeated):
        return batches.epochs is None or _is_endless(batches.loader)
    if isinstance(batches, itertools.repeat):
        return operator.length_hint(batches, -1) < 0
    # Others are not asked for their length, which may be unknown or cost a whole pass.
    if isinstance(batches, loaded("grain", "MapDataset") + loaded("grain.python", "MapDataset")):
        return epoch_length(batches) is None
    return batches is None or isinstance(batches, itertools.cycle | itertools.count)


def warn_of_short_source(length: int, done: int) -> None:
    warn(
        f"The checkpoint has trained on {done} batches, but `batches` has only {length}, so there "
        "is nothing to train on. Pass the batches from their beginning, or use a new workdir."
    )


def _iterate(iterable: Any, done: int) -> Iterator[Any]:
    if isinstance(iterable, str | bytes | Mapping) or not isinstance(iterable, Iterable):
        raise TypeError(
            f"batches({done}) returned an object of type {type(iterable).__name__}, but must "
            "return an iterable of all the batches after that many. Make it a generator."
        )
    return iter(iterable)


def _state_methods(holder: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    for getter, setter in _STATE_METHODS:
        if hasattr(holder, getter) and hasattr(holder, setter):
            return getattr(holder, getter), getattr(holder, setter)
    return None


def _restore(methods: tuple[Any, Callable[[Any], Any]], bookmark: Bookmark | None) -> None:
    if bookmark is not None:
        methods[1](exact_json.decode(bookmark.state))


def _encoded_state(get_state: Callable[[], Any]) -> Any:
    state = get_state()
    try:
        return exact_json.encode(state)
    except TypeError as error:
        raise TypeError(f"The state of the batches' iterator cannot be saved. {error}") from None
