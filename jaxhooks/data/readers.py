"""Sources that are open."""

import enum
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from jaxhooks.data.foreign import plain_batches
from jaxhooks.data.repeating import Repeated, empty_epoch
from jaxhooks.exact_json import Json
from jaxhooks.trees import PyTree

_EPOCH = "jaxhooks/epoch"  # no loader's own state has that key


class ResumeMethod(enum.Enum):
    """How a source finds the batch after those that are done."""

    BY_ITSELF = enum.auto()  # it is told their number, or counts rows
    BY_INDEX = enum.auto()
    EXACTLY = enum.auto()  # from a saved state, after which it gives the batches that it gave
    BY_READING = enum.auto()  # and dropping as many, whatever they are


class Reader:
    """An open source. It reaches the wanted position after `skip` batches.

    Attributes:
        index: where in its `source` it began, if it resumes by index.
        is_portable: any process can take over its states, which count batches and hold no rows.
        is_shared_by_turns: it gives the same global batches on any number of processes.
        saves_no_place: its states lead only to the beginning of an epoch.
    """

    def __init__(
        self,
        iterator: Iterator[Any],
        source: Any = None,
        resumes: ResumeMethod = ResumeMethod.BY_ITSELF,
        *,
        skip: int = 0,
    ) -> None:
        self.iterator = plain_batches(iterator, source)
        self.source = source
        self.resumes = resumes
        self.skip = skip
        self.index = 0
        self.is_portable = False
        self.is_shared_by_turns = False
        self.saves_no_place = False
        self.get_state: Callable[[], Json] | None = None
        self._share_of: Callable[[PyTree], PyTree] = lambda batch: batch
        self._owned = None if isinstance(source, Iterator) else iterator  # not a caller's own

    def keep_only(self, share_of: Callable[[PyTree], PyTree]) -> None:
        """Has it give only that part of each batch."""
        self._share_of = share_of
        self.iterator = map(share_of, self.iterator)

    def look_up(self, index: int) -> PyTree:
        """Reads any one batch of a source that resumes by index."""
        return self._share_of(next(plain_batches(iter([self.source[index]]), self.source)))

    def peek(self, count: int) -> list[PyTree]:
        """The next batches of a source with a state. It still gives them, each with its state."""
        get_state = self.get_state
        assert get_state is not None
        ahead = [(batch, get_state()) for batch in itertools.islice(self.iterator, count)]

        def again() -> Iterator[PyTree]:
            while ahead:
                batch, state = ahead.pop(0)
                self.get_state = itertools.repeat(state).__next__
                yield batch
            self.get_state = get_state

        self.iterator = itertools.chain(again(), self.iterator)
        return [batch for batch, _ in ahead]

    def close(self) -> None:
        if self._owned is not None and hasattr(self._owned, "close"):
            self._owned.close()


class Passes(Reader):
    """The epochs of `jh.repeat`, from where `state` was taken after `done` batches.

    That may be the loader's own state or None, if the job did not repeat it then. `open_loader`
    gets the number of batches done in the epoch, and the loader's state after them.
    """

    def __init__(
        self, repeated: Repeated, open_loader: Callable[[int, Json], Reader], done: int, state: Json
    ) -> None:
        epoch = 0
        if isinstance(state, dict) and _EPOCH in state:
            epoch = state[_EPOCH]
            done = state["batches"]
            state = state["loader"]
        elif state is None and (length := repeated.steps_per_epoch):
            epoch, done = divmod(done, length)
        self._open_loader = open_loader
        self._epochs = repeated.epochs_from(epoch)
        self._epoch = epoch
        self._done = done
        self._reader = self._next_epoch(done, state)
        first = self._reader or Reader(iter(()))
        super().__init__(self._batches(), None, first.resumes, skip=first.skip)
        self.index = first.index
        self.is_shared_by_turns = first.is_shared_by_turns
        self.saves_no_place = first.saves_no_place
        # Only in these cases can a later epoch tell whether other processes share it alike.
        needs_no_state = first.resumes in (ResumeMethod.BY_INDEX, ResumeMethod.BY_ITSELF)
        self.is_portable = needs_no_state or (first.is_portable and first.is_shared_by_turns)
        self._first = first
        self.source = first.source
        self.get_state = self._get_state

    def look_up(self, index: int) -> PyTree:
        return self._share_of(self._first.look_up(index))

    def close(self) -> None:
        self.iterator = iter(())  # both lead back here, so the loader would wait for the collector
        self.get_state = None
        if self._reader:
            self._reader.close()

    def _batches(self) -> Iterator[PyTree]:
        while self._reader:
            for batch in self._reader.iterator:
                self._done += 1
                yield batch
            if not self._done:
                raise empty_epoch(self._epoch)
            self._reader.close()
            self._reader = self._next_epoch(0, None)

    def _get_state(self) -> Json:
        state = self._reader.get_state() if self._reader and self._reader.get_state else None
        return {_EPOCH: self._epoch, "batches": self._done, "loader": state}

    def _next_epoch(self, done: int, state: Json) -> Reader | None:
        epoch = next(self._epochs, None)
        if epoch is None:
            return None
        reader = self._open_loader(done, state)
        self._epoch = epoch
        self._done = done - reader.skip
        return reader
