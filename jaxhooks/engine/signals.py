"""Turns SIGTERM and Ctrl-C into a request to save and stop."""

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any

from jaxhooks.engine.control import Agreement


class Signals:
    """Handles both for the length of a `with` block, on the main thread only, as Python requires.

    Attributes:
        received: the first signal.
        deferred: what the caller's own handler raised for it, to be raised after the save.
    """

    def __init__(self, agreement: Agreement) -> None:
        self.received: int | None = None
        self.deferred: BaseException | None = None
        self._agreement = agreement
        self._previous: dict[int, Any] = {}
        self._ended = False
        self._process = os.getpid()

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)

    def __exit__(self, *_: object) -> None:
        self._ended = True
        for number in self._previous:
            # A handler that a hook or another job has installed meanwhile stays.
            if signal.getsignal(number) in (self._handle, signal.SIG_DFL):
                signal.signal(number, self._handler_before(number))

    def _handler_before(self, number: int) -> Any:
        """Passes over those of jobs that began before this one and have ended."""
        previous = self._previous[number]
        owner = getattr(previous, "__self__", None)
        ended = isinstance(owner, Signals) and owner._ended
        return owner._handler_before(number) if owner and ended else previous

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked data worker has inherited this handler
            self.__exit__()
            signal.raise_signal(number)
        elif self.received is not None:
            self._agreement.abandoned = True
            raise KeyboardInterrupt
        else:
            self._begin_to_stop(number, frame)

    def _begin_to_stop(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        self._agreement.request("signal", number)
        if signal.SIGTERM in self._previous:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # acts even inside a call into XLA
        with contextlib.suppress(OSError):  # not logging, whose buffers may be in use
            name = signal.Signals(number).name
            os.write(2, f"\nStopping on {name}. A second one ends the job unsaved.\n".encode())
        previous = self._handler_before(number)
        if callable(previous) and previous is not signal.default_int_handler:
            try:
                previous(number, frame)
            except BaseException as error:
                self.deferred = error
