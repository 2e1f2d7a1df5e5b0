"""Turns SIGTERM, Ctrl-C and Slurm's warning into a request to save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from jaxhooks.cluster import slurm
from jaxhooks.engine.control import Control
from jaxhooks.protocol.requests import SignalRequest

GRACE_SECS = 5.0  # for a hook that is at work
_NUDGE_SECS = 0.2
_NUDGE = signal.SIGURG  # which does nothing unless it is handled


class Signals:
    """Acts on the main thread only. After the grace, it calls `interrupt` there now and then.

    Attributes:
        received: the first signal.
        deferred: what the caller's own handler raised for it, to be raised after the save.
    """

    def __init__(self, control: Control, interrupt: Callable[[], None]) -> None:
        self.received: int | None = None
        self.deferred: BaseException | None = None
        self._control, self._interrupt = control, interrupt
        self._previous: dict[int, Any] = {}
        self._ended = threading.Event()
        self._before_nudges: Any = None
        self._nudger: threading.Thread | None = None
        self._process = os.getpid()

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)
            if slurm.is_under_slurm() and signal.getsignal(slurm.WARNING) == signal.SIG_DFL:
                self._previous[slurm.WARNING] = signal.signal(slurm.WARNING, self._handle)

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if signal.getsignal(_NUDGE) == self._handle_nudge:
            signal.signal(_NUDGE, self._before_nudges or signal.SIG_DFL)
        for number in self._previous:
            # A handler that a hook or another job has installed meanwhile stays.
            if signal.getsignal(number) in (self._handle, signal.SIG_DFL):
                signal.signal(number, self._handler_before(number))
        if self._nudger:  # if it freed the job's programs while Python exits, JAX would abort
            self._nudger.join()

    def _handler_before(self, number: int) -> Any:
        """Passes over those of jobs that began before this one and have ended."""
        previous = self._previous[number]
        owner = getattr(previous, "__self__", None)
        ended = isinstance(owner, Signals) and owner._ended.is_set()
        return owner._handler_before(number) if owner and ended else previous

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked data worker has inherited this handler
            if number != slurm.WARNING:  # which Slurm may send to all, but is for the job alone
                self.__exit__()
                signal.raise_signal(number)
        elif self.received is None:
            self._begin_to_stop(number, frame)
        elif number == signal.SIGINT:
            self._control.abandon()
            raise KeyboardInterrupt

    def _begin_to_stop(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        self._control.request(SignalRequest(number))
        # After its warning Slurm sends SIGTERM, and SIGKILL when it will wait no longer.
        if signal.SIGTERM in self._previous and number != slurm.WARNING:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # acts even inside a call into XLA
        with contextlib.suppress(OSError):  # not logging, whose buffers may be in use
            more = "" if number == slurm.WARNING else " A second one ends the job unsaved."
            os.write(2, f"\nStopping on {signal.Signals(number).name}.{more}\n".encode())
        self._before_nudges = signal.signal(_NUDGE, self._handle_nudge)
        nudger = threading.Thread(target=self._nudge, name="jaxhooks-signal", daemon=True)
        nudger.start()
        self._nudger = nudger
        previous = self._handler_before(number)
        if callable(previous) and previous is not signal.default_int_handler:
            try:
                previous(number, frame)
            except BaseException as error:
                self.deferred = error

    def _nudge(self) -> None:
        """Only a signal ends a sleep or a read in the main thread."""
        secs, main = GRACE_SECS, threading.main_thread().ident
        while main is not None and not self._ended.wait(secs):
            signal.pthread_kill(main, _NUDGE)
            secs = _NUDGE_SECS

    def _handle_nudge(self, number: int, frame: FrameType | None) -> None:
        self._interrupt()
