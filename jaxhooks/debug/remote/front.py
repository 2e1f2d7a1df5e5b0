"""What the console and the browser's page share: a server, and words for its jobs and values."""

import abc
import threading
from typing import Any

import numpy as np

from jaxhooks.debug.remote.job import Event, Job
from jaxhooks.debug.remote.server import DebugServer
from jaxhooks.debug.summary import NumericSummary
from jaxhooks.debug.watch.packing import Value
from jaxhooks.trees import describe


class Front(abc.ABC):
    """A user's way to a `DebugServer` with these settings.

    Attributes:
        has_held: set once a job has been held. Each is, before the step `hold_before`.
        doubt: why a replay is not verified, if it is not. The log has told of it.
    """

    def __init__(self, hold_before: int | None = None, **settings: Any) -> None:
        self.has_held = threading.Event()
        self.doubt = ""
        self.server = DebugServer(on_event=self._on_event, **settings)
        self._hold_before = hold_before
        self._is_closed = False

    @abc.abstractmethod
    def run(self) -> None:
        """Serves the user until they quit."""

    @abc.abstractmethod
    def say(self, *lines: str) -> None:
        """Tells the user something. Any thread may call it."""

    @abc.abstractmethod
    def _show(self, event: Event) -> None: ...

    def close(self) -> None:
        """From now on it shows nothing."""
        self._is_closed = True

    def _on_event(self, event: Event) -> None:
        if self._is_closed:
            return
        if event.kind == "connected" and self._hold_before:
            event.job.break_at(self._hold_before)
        self._show(event)
        if event.kind == "held":
            self.has_held.set()


def take_steps(job: Job, count: int) -> None:
    """Lets a held job take that many, and does not wait for them."""
    job.break_at((job.held_before or 0) + count)
    job.resume()


def whole_number(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number of at least 1.")
    return int(text)


def value_in_words(value: Value) -> str:
    if isinstance(value, NumericSummary):
        return str(value)
    return f"{describe(value)}: {elements_in_words(value.ravel(), most=6)}"


def elements_in_words(array: np.ndarray, most: int) -> str:
    return np.array2string(array, threshold=most, formatter={"float_kind": "{:.4g}".format})


def job_in_words(job: Job) -> str:
    if job.held_before is not None:
        return f"held before step {job.held_before}"
    return f"{'running' if job.connected else 'left'}, {job.steps_done} steps done"
