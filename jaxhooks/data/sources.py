"""Opens each form of `batches` at a position."""

import contextlib
import functools
import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import jax
import numpy as np

from jaxhooks import checks, exact_json
from jaxhooks.data.cuts import Cut
from jaxhooks.data.draws import LoaderRandomStates
from jaxhooks.data.epochs import Epochs, with_all_rows
from jaxhooks.data.foreign import forgetting_start, is_dataset, why_inexact
from jaxhooks.data.global_batches import GlobalBatches, is_function
from jaxhooks.data.positions import Bookmark, Position, sample_of
from jaxhooks.data.readers import Passes, Reader, ResumeMethod
from jaxhooks.data.repeating import Repeated, epoch_length
from jaxhooks.data.resuming import other_batch_size
from jaxhooks.data.rows import DataShard
from jaxhooks.data.splitting import Splitting
from jaxhooks.data.torch_loaders import TorchLoader, TorchPass, encoded_state, without_padding
from jaxhooks.exact_json import Json
from jaxhooks.extras import loaded
from jaxhooks.log import logger
from jaxhooks.notices import notice
from jaxhooks.trees import PyTree

_STATE_METHODS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


class Indexed(Protocol):
    def __getitem__(self, index: int, /) -> PyTree: ...


Batches = Iterable[PyTree] | Indexed | Callable[[int], Iterable[PyTree]] | None


class Source:
    """The `batches` of a job.

    Attributes:
        seekable: whether it can be opened again at an earlier position. Known once it is open.
        is_global: every process reads whole batches, and keeps its share of each.
        whole_digest: if so, a number that stands for what it reads. Known once it has read a batch.
    """

    def __init__(self, batches: Any, splitting: Splitting) -> None:
        self.is_global = isinstance(batches, Epochs | GlobalBatches)
        self.whole_digest: int | None = None
        if isinstance(batches, GlobalBatches):
            batches = batches.batches
        if isinstance(batches, Epochs):
            batches.require_order()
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
        self._torch = TorchLoader(self._loader) if TorchLoader.can_read(self._loader) else None

    @property
    def given(self) -> object:
        return self._batches

    @property
    def _loader(self) -> Any:
        """What gives one epoch."""
        return self._batches.loader if isinstance(self._batches, Repeated) else self._batches

    @property
    def origin(self) -> Bookmark | None:
        """Where it was first opened, to which an iterator that is used again goes back."""
        return self._origin

    @property
    def share(self) -> DataShard:
        """The part of the data that this process reads."""
        return DataShard(0, 1) if self.is_global else self._splitting.share

    @property
    def draws(self) -> LoaderRandomStates | None:
        """The source's random states, if it has its own."""
        return None if self._torch is None else self._torch.draws

    @property
    def may_vary(self) -> bool:
        """Whether it might give other batches when it is read again."""
        return not isinstance(self._batches, Epochs | None)

    @property
    def endless(self) -> bool:
        """Whether the batches are known never to end."""
        return _is_endless(self._batches)

    @property
    def in_memory(self) -> bool:
        """Whether a look at the first batch is cheap and changes nothing."""
        return isinstance(self._batches, Epochs | Sequence | np.ndarray | jax.Array)

    def require_resumable(self) -> None:
        flaw = why_inexact(self._loader)
        if flaw:
            raise ValueError(f"A job with a workdir could not resume these batches: {flaw}.")

    def taking_over(self, position: Position) -> Position:
        """Adapts `position`, which an earlier start may have reached with another source."""
        batches = self._batches
        sizes = position.sizes
        cut: Cut | None = None
        if isinstance(batches, Epochs):
            if not position.cut and sizes and sizes.usual:
                for key, size in batches.sizes.since(position.first_step).items():
                    if key < position.step and size != sizes.usual:
                        raise other_batch_size(position.batches, sizes.usual, size)
            cut = batches.cut_after(position)
        return replace(position, cut=cut, share=[*self.share])

    def open_all(self) -> Reader:
        """Opens one pass over every row, for those who neither train nor resume."""
        reader = with_all_rows(lambda: self._open_all(self._batches))
        reader.iterator = map(with_all_rows, itertools.repeat(reader.iterator.__next__))
        return self._with_shares(reader, is_even=False)

    def open(self, position: Position) -> Reader:
        position = replace(position, bookmark=position.bookmark or self._origin)
        batches = self._batches
        if self._torch is not None:
            self._torch.start_anew()
            batches = self._torch
            if isinstance(self._batches, Repeated):
                batches = Repeated(self._torch, self._batches.epochs)
        reader = self._open(batches, position)
        if reader.skip and reader.saves_no_place and jax.process_index() == 0:
            logger.info("Reading %d batches again, as the loader saves no place.", reader.skip)
        if reader.get_state and self._origin is None:
            self._origin = position.bookmark or Bookmark(
                position.batches - reader.skip, reader.get_state(), reader.is_portable
            )
        return self._with_shares(reader, is_even=True)

    def first_batch(self) -> PyTree:
        """For those who need only its form."""
        with contextlib.closing(self.open(Position())) as reader:
            for batch in reader.iterator:
                return batch
        raise ValueError("batches is empty, but one batch is needed to know their shapes.")

    def begins_otherwise(self, first_rows: list[int]) -> bool:
        """Whether its first batch is known not to be that of a position's `first_rows`.

        Call it when no reader is left. A source that cannot go back to its beginning is not read.
        """
        loader = self._loader
        keeps_its_place = isinstance(loader, Iterator) or _state_methods(loader) or self._torch
        if keeps_its_place or not (first_rows and self.may_vary):
            return False
        reader = self._with_shares(self._open(self._batches, Position()), is_even=True)
        with contextlib.closing(reader):
            for batch in reader.iterator:
                return sample_of(self._splitting.row_digests(batch)) != first_rows
        return False

    def close(self) -> None:
        """Frees the source, once no reader is left. It can be opened again."""
        if self._torch is not None:
            self._torch.close()

    def identify(self) -> int | None:
        """Where every process reads all rows, a number that stands for what this one reads."""
        if isinstance(self._batches, Epochs):
            return self._batches.identity
        return self.whole_digest

    def _with_shares(self, reader: Reader, *, is_even: bool) -> Reader:
        """Has a reader of whole batches give this process's rows."""
        splitting = self._splitting

        def share_of(batch: PyTree) -> PyTree:
            if self.whole_digest is None:
                self.whole_digest = zlib.crc32(splitting.row_digests(batch).tobytes())
            return splitting.share_of(batch, is_even=is_even)

        is_whole = self.is_global and not isinstance(self._batches, Epochs)
        if is_whole and splitting.mesh.is_multi_process:
            reader.keep_only(share_of)
        return reader

    def _open_all(self, batches: Any) -> Reader:
        if isinstance(batches, Epochs) and batches is self._batches:
            return self._open_epochs(batches, batches.open_all, is_even=False)
        if isinstance(batches, Epochs):
            batches.require_order()
            return Reader(batches.open_all())
        if isinstance(batches, Repeated):
            loader = batches.loader
            return Passes(batches, lambda done, state: self._open_all(loader), 0, None)
        if is_function(batches) and not _is_indexed(batches):
            return self._open_all(self._call(batches, 0))
        if batches is None or _is_indexed(batches):
            return self._open(batches, Position())
        return Reader(iter(without_padding(batches)), batches)

    def _open(self, batches: Any, position: Position) -> Reader:
        done = position.batches
        if batches is None:
            return Reader(itertools.repeat(None))
        if isinstance(batches, Epochs):
            batches.require_even_split(position, self._splitting)
            open_with = functools.partial(batches.open, position)
            return self._open_epochs(batches, open_with, is_even=True)
        if isinstance(batches, Repeated):
            return self._open_repeated(batches, position)
        if isinstance(batches, TorchLoader):
            return self._open_torch(batches, position)
        if _is_indexed(batches):
            rest = map(batches.__getitem__, range(done, len(batches)))
            reader = Reader(rest, batches, ResumeMethod.BY_INDEX)
            reader.index = done
            return reader
        if is_function(batches):
            iterable = self._call(batches, done)
            return Reader(iter(iterable), iterable)
        return self._open_iterable(batches, position)

    def _call(self, function: Callable[[int], Any], done: int) -> Iterable[Any]:
        checks.callable_with("batches", function, "the number of batches done", done)
        iterable = function(done)
        if isinstance(iterable, str | bytes | Mapping) or not isinstance(iterable, Iterable):
            raise TypeError(
                f"batches({done}) returned an object of type {type(iterable).__name__}, but must "
                "return an iterable of all the batches after that many. Make it a generator."
            )
        if isinstance(iterable, Epochs | GlobalBatches):
            self.is_global = True
        return iterable.batches if isinstance(iterable, GlobalBatches) else iterable

    def _open_epochs(
        self, epochs: Epochs, open_with: Callable[..., Iterator[Any]], *, is_even: bool
    ) -> Reader:
        """A share of the rows can be picked without gathering the whole batch."""
        splitting = self._splitting
        example = epochs.example
        if splitting.is_by_rows(example):
            share_of = functools.partial(splitting.rows_to_take, example, is_even=is_even)
            return Reader(open_with(share_of))
        return Reader(map(functools.partial(splitting.share_of, is_even=is_even), open_with()))

    def _open_torch(self, loader: TorchLoader, position: Position) -> Reader:
        epoch = TorchPass(loader, position.bookmark)
        reader = Reader(epoch, loader, ResumeMethod.EXACTLY, skip=position.batches - epoch.done)
        reader.get_state = epoch.get_state
        reader.is_portable = not epoch.jumps
        reader.is_shared_by_turns = loader.is_shared_by_turns
        self.seekable = epoch.jumps
        reader.saves_no_place = not epoch.jumps
        return reader

    def _open_iterable(self, batches: Any, position: Position) -> Reader:
        is_exact = not why_inexact(batches)  # or else it is read from its beginning
        bookmark = position.bookmark
        # A portable bookmark is that of another kind of source.
        if not is_exact or (bookmark and bookmark.is_portable):
            bookmark = None
        # Loaders that keep their state themselves must get it before they are iterated.
        methods = _state_methods(batches)
        if methods:
            _restore(methods, bookmark)
        iterator = iter(batches)
        if not methods:
            methods = _state_methods(iterator)
            if methods:
                _restore(methods, bookmark)

        reader = Reader(iterator, batches, ResumeMethod.BY_READING, skip=position.batches)
        self.seekable = bool(methods) and is_exact
        if methods and is_exact:
            get_state = methods[0]
            reader.get_state = lambda: encoded_state(get_state())
            reader.resumes = ResumeMethod.EXACTLY
            if bookmark:
                reader.skip -= bookmark.batches
                reader.iterator = forgetting_start(reader.iterator, batches)
        if reader.skip and not (methods and bookmark):
            notice(
                "data-reread",
                f"Resuming by reading and dropping the first {reader.skip} batches, which is right "
                "only if `batches` repeats itself. To resume at once, pass a sequence, jh.epochs, "
                "a Grain dataset, a StatefulDataLoader, or a function from the number of batches "
                "done to an iterable.",
                on_every_process=True,
            )
        return reader

    def _open_repeated(self, repeated: Repeated, position: Position) -> Reader:
        def open_loader(done: int, state: Json) -> Reader:
            bookmark = None if state is None else Bookmark(done, state)
            return self._open(repeated.loader, Position(done, bookmark))

        bookmark = position.bookmark or Bookmark(position.batches, None)
        reader = Passes(repeated, open_loader, bookmark.batches, bookmark.state)
        reader.skip += position.batches - bookmark.batches
        return reader


def _is_indexed(batches: Any) -> bool:
    if hasattr(batches, "__len__") and not isinstance(batches, Iterable):
        return True
    return is_dataset(batches) or isinstance(batches, Sequence | np.ndarray | jax.Array)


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


def _state_methods(holder: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    for getter, setter in _STATE_METHODS:
        if hasattr(holder, getter) and hasattr(holder, setter):
            return getattr(holder, getter), getattr(holder, setter)
    return None


def _restore(methods: tuple[Any, Callable[[Any], Any]], bookmark: Bookmark | None) -> None:
    if bookmark is not None:
        methods[1](exact_json.decode(bookmark.state))
