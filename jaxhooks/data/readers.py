"""Sources that are open."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from jaxhooks.data.foreign import plain_batches
from jaxhooks.data.repeating import Repeated, empty_epoch
from jaxhooks.exact_json import Json
from jaxhooks.trees import PyTree

_EPOCH = "jaxhooks/epoch"  # no loader's own state has that key


class Reader:
    """An open source. It reaches the wanted position after `skip` batches."""

    def __init__(self, iterator: Iterator[Any], source: object = None, *, skip: int = 0) -> None:
        self.iterator, self.skip = plain_batches(iterator, source), skip
        self.get_state: Callable[[], Json] | None = None
        self._owned = None if isinstance(source, Iterator) else iterator  # not a caller's own

    def close(self) -> None:
        if self._owned is not None and hasattr(self._owned, "close"):
            self._owned.close()


class Passes:
    """The epochs of `jh.repeat`, from where `state` was taken after `done` batches.

    That may be the loader's own state or None, if the job did not repeat it then. `open_loader`
    gets the number of batches done in the epoch, and the loader's state after them.
    """

    def __init__(
        self, repeated: Repeated, open_loader: Callable[[int, Json], Reader], done: int, state: Json
    ) -> None:
        epoch = 0
        if isinstance(state, dict) and _EPOCH in state:
            epoch, done, state = state[_EPOCH], state["batches"], state["loader"]
        elif state is None and (length := repeated.steps_per_epoch):
            epoch, done = divmod(done, length)
        self._open_loader, self._epochs = open_loader, repeated.epochs_from(epoch)
        self._epoch, self._done = epoch, done
        self._reader = self._next_epoch(done, state)
        self.skip = self._reader.skip if self._reader else 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> PyTree:
        while self._reader:
            for batch in self._reader.iterator:
                self._done += 1
                return batch
            if not self._done:
                raise empty_epoch(self._epoch)
            self._reader.close()
            self._reader = self._next_epoch(0, None)
        raise StopIteration

    def get_state(self) -> Json:
        state = self._reader.get_state() if self._reader and self._reader.get_state else None
        return {_EPOCH: self._epoch, "batches": self._done, "loader": state}

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    def _next_epoch(self, done: int, state: Json) -> Reader | None:
        if (epoch := next(self._epochs, None)) is None:
            return None
        reader = self._open_loader(done, state)
        self._epoch, self._done = epoch, done - reader.skip
        return reader
