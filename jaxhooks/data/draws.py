"""Keeps the random numbers of a PyTorch loader apart from those of the rest of its process.

Samplers and transforms draw from the global generators of PyTorch, NumPy and `random`, which all
threads share. So a loader gets states of its own, which are swapped in while it makes a batch.
"""

import contextlib
import copy
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
States = dict[str, Any]  # by the name of the generator

# Swapping NumPy's whole generator takes a hundredth of the time that copying its state does.
_get_numpy = np.random.get_bit_generator  # type: ignore[attr-defined]
_set_numpy = np.random.set_bit_generator  # type: ignore[attr-defined]


class LoaderRandomStates:
    """The states that one loader draws from. They begin as those that the generators have now.

    `generators` are PyTorch's: the global one, and those of the loader and its sampler.
    """

    def __init__(self, generators: Mapping[str, Any]) -> None:
        self._generators = generators
        self._torch = {name: generator.get_state() for name, generator in generators.items()}
        self._numpy = copy.deepcopy(_get_numpy())
        self._python = random.getstate()
        self._as_set = self.get_states()
        self._drawing = threading.Lock()
        self._may_draw = threading.Event()
        self._may_draw.set()
        self._patience: float | None = None  # while it is held
        self._has_lock = False
        self._gives_back = True

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function` with the loader's states in the generators."""
        self._may_draw.wait()
        with self._drawing:
            self._swap()
            try:
                return function(*arguments)
            finally:
                self._swap()

    def get_states(self) -> States:
        version, words, gauss = self._python
        python = version, np.array(words, np.uint32), gauss
        return {**self._torch, "numpy": self._numpy.state, "python": python}

    def set_states(self, states: States) -> None:
        self._torch = {name: states.get(name, state) for name, state in self._torch.items()}
        if states["numpy"]["bit_generator"] == self._numpy.state["bit_generator"]:
            self._numpy.state = states["numpy"]
        version, words, gauss = states["python"]
        self._python = version, tuple(words.tolist()), gauss
        self._as_set = self.get_states()

    def never_give_back(self) -> None:
        """For a reader that only looks, after which training must get the same batches."""
        self._gives_back = False

    def give_back(self) -> None:
        """Moves on each generator that the loader has drawn from, as iterating it would have."""
        if not self._gives_back:
            return
        now = self.get_states()
        used = {name for name in now if not _are_same(now[name], self._as_set[name])}
        for name in used & self._generators.keys():
            self._generators[name].set_state(now[name])
        if "numpy" in used:
            _set_numpy(copy.deepcopy(self._numpy))
        if "python" in used:
            random.setstate(self._python)

    @contextlib.contextmanager
    def held(self, patience: float) -> Iterator[None]:
        """Keeps the loader between two batches, so that the caller's draws are not the loader's.

        It waits at most `patience` seconds for the batch that is being made.
        """
        if self._patience is not None:  # by a block around this one
            yield
            return
        self._hold(patience)
        try:
            yield
        finally:
            self._release()

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Suspends `held`, for a caller that needs the loader to go on."""
        patience = self._patience
        self._release()
        try:
            yield
        finally:
            if patience is not None:
                self._hold(patience)

    def _hold(self, patience: float) -> None:
        self._patience = patience
        self._may_draw.clear()
        self._has_lock = self._has_lock or self._drawing.acquire(timeout=patience)

    def _release(self) -> None:
        if self._has_lock:
            self._drawing.release()
        self._has_lock = False
        self._patience = None
        self._may_draw.set()

    def _swap(self) -> None:
        for name, generator in self._generators.items():
            other = generator.get_state()
            generator.set_state(self._torch[name])
            self._torch[name] = other
        numpy = _get_numpy()
        _set_numpy(self._numpy)
        self._numpy = numpy
        python = random.getstate()
        random.setstate(self._python)
        self._python = python


def _are_same(state: Any, other: Any) -> bool:
    if isinstance(state, dict):
        return all(_are_same(state[key], other[key]) for key in state)
    if isinstance(state, tuple):
        return all(map(_are_same, state, other))
    return bool(np.array_equal(np.asarray(state), np.asarray(other)))
