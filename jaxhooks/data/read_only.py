"""Makes NumPy arrays read-only for a while, for any number of holders at once."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

_lock = threading.Lock()
_locked: dict[int, np.ndarray] = {}  # by id, those that are to be made writable again
_holders = Counter[int]()


@contextlib.contextmanager
def read_only(arrays: Iterable[np.ndarray]) -> Iterator[None]:
    """Makes `arrays` read-only in the block, and any array of which one is a whole view.

    The array from which one is only a part stays writable, since its other rows may be in use.
    """
    held: dict[int, np.ndarray] = {}
    for array in arrays:
        held |= {id(each): each for each in _with_bases(array) if each.nbytes == array.nbytes}
    with _lock:
        _holders.update(held.keys())
        lockable = {key: array for key, array in held.items() if _can_be_unlocked(array)}
        for array in lockable.values():
            array.setflags(write=False)
        _locked.update(lockable)
    try:
        yield
    finally:
        with _lock:
            for key in held:
                _holders[key] -= 1
                if not _holders[key]:
                    del _holders[key]
            _unlock_the_free()


def _with_bases(array: object) -> list[np.ndarray]:
    return [array, *_with_bases(array.base)] if isinstance(array, np.ndarray) else []


def _can_be_unlocked(array: np.ndarray) -> bool:
    """Whether it is writable, and NumPy would make it so again. A tensor's memory it would not."""
    if not array.flags.writeable:
        return False
    if any(id(base) in _locked for base in _with_bases(array)):
        return True
    try:
        array.setflags(write=True)
    except ValueError:
        return False
    return True


def _unlock_the_free() -> None:
    """Bases go first. A view of one that is still held must wait until that is free too."""
    free = [array for key, array in _locked.items() if key not in _holders]
    for array in sorted(free, key=lambda array: len(_with_bases(array))):
        with contextlib.suppress(ValueError):
            array.setflags(write=True)
            del _locked[id(array)]
