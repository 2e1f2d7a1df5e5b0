"""Ends every process in bounded time when one has failed.

A process that waits in a collective cannot be interrupted, and JAX's own time-outs take minutes.
So a failure is posted as an alarm in the store, and a thread in each process ends that process
when an alarm has stood for `GRACE_SECS`. Processes that settle a failure withdraw its alarm.
"""

import atexit
import contextlib
import os
import socket
import sys
import threading
import time
from types import TracebackType
from typing import NoReturn

from jaxhooks.cluster import coordinator
from jaxhooks.escaping import presentable

GRACE_SECS = 30.0
SILENCE_SECS = 20.0  # without a heartbeat, before that raises an alarm
POLL_SECS = 1.0
# Every process reads all alarms, so processes share a few places for them.
_PLACES = 8
_MOST_LETTERS = 500


class AlarmMonitor:
    """Watches for alarms on one process, from when it joins the others until it exits."""

    def __init__(self, *, heartbeats: bool) -> None:
        self._jobs_begun = 0
        self._open_jobs: set[str] = set()
        self._id, self._count = coordinator.membership()
        # What messages call this process. A TPU's `jax.process_index()` need not be its id, and
        # takes a backend to learn, so the first job sets it.
        self._index = self._id
        self._heartbeats = heartbeats
        self._last_beat = ""
        self._last_beat_time = 0.0
        self._last_look = time.monotonic()
        self._exiting = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="jaxhooks-alarms", daemon=True)
        self._thread.start()
        if heartbeats:
            threading.Thread(target=self._time_store, name="jaxhooks-store", daemon=True).start()
        self._excepthook = sys.excepthook
        sys.excepthook = self._on_uncaught
        atexit.register(self._on_exit)  # runs before JAX's own, which waits for all processes

    @property
    def _name(self) -> str:
        return f"Process {self._index} on {socket.gethostname()}"

    def begin_job(self, index: int) -> str:
        """A name for the job, which is the same on all processes."""
        self._index = index
        self._jobs_begun += 1
        job = f"job/{self._jobs_begun}"
        self._open_jobs.add(job)
        return job

    def end_job(self, job: str) -> None:
        self._open_jobs.discard(job)

    def raise_alarm(self, topic: str, error: BaseException) -> None:
        with contextlib.suppress(RuntimeError):  # without a store, `_watch` ends the process
            summary = f"{type(error).__name__}: {error}"[:_MOST_LETTERS]
            coordinator.put(self._place(topic), f"{self._name} failed with {summary}")

    def withdraw_alarm(self, topic: str, *, everyones: bool = False) -> None:
        coordinator.delete(f"watch/alarm/{topic}" if everyones else self._place(topic))

    def _place(self, topic: str) -> str:
        return f"watch/alarm/{topic}/{self._id % _PLACES}"

    def alarms(self) -> list[str]:
        return list(coordinator.under("watch/alarm").values())

    def exited(self) -> str | None:
        """The index of a process whose script has ended, if there is one."""
        return next(iter(coordinator.under("watch/exited").values()), None)

    def _watch(self) -> None:
        since: dict[str, float] = {}
        while not self._exiting.wait(POLL_SECS):
            try:
                troubles = self._troubles()
            except RuntimeError as error:
                # Between jobs this is the script's own call of jax.distributed.shutdown().
                lost = {"store": f"JAX's coordinator does not answer: {error}"}
                troubles = lost if self._open_jobs else {}
            now = time.monotonic()
            self._last_look = now
            since = {key: since.get(key, now) for key in troubles}
            for key, start in since.items():
                if now - start >= GRACE_SECS:
                    self._abort(troubles[key])

    def _time_store(self) -> None:
        """Calls to a host that has vanished do not fail, but hang."""
        while not self._exiting.wait(POLL_SECS):
            if self._open_jobs and time.monotonic() - self._last_look >= SILENCE_SECS + GRACE_SECS:
                self._abort("JAX's coordinator on process 0 does not answer")

    def _troubles(self) -> dict[str, str]:
        posted = coordinator.under("watch")
        troubles = {key: text for key, text in posted.items() if key.startswith("alarm/")}
        for key, index in posted.items():
            kind, _, jobs_done = key.partition("/")
            if kind == "exited" and self._open_jobs and int(jobs_done) < self._jobs_begun:
                troubles[key] = f"Process {index} exited before this job ended"
        if self._heartbeats:
            self._check_neighbour(posted)
        return troubles

    def _check_neighbour(self, posted: dict[str, str]) -> None:
        """Checks only the next process's heartbeat, so that the traffic grows linearly."""
        now = time.monotonic()
        neighbour = (self._id + 1) % self._count
        coordinator.put(f"beat/{self._id}/time", f"{self._index} {now:.2f}")
        beat = (
            coordinator.get(f"beat/{neighbour}/time") or ""
        )  # before its start and after its exit
        if not (beat and self._open_jobs) or beat != self._last_beat:
            self._last_beat = beat
            self._last_beat_time = now
        silent = now - self._last_beat_time >= SILENCE_SECS
        key = f"alarm/silent/{neighbour}"
        silent_ones = sum(other.startswith("alarm/silent/") for other in posted)
        if silent and key not in posted and silent_ones < _PLACES:
            coordinator.put(f"watch/{key}", f"Process {beat.split()[0]} died or stopped answering")
        elif not silent and key in posted:
            coordinator.delete(f"watch/{key}")

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._excepthook(kind, error, trace)
        if hasattr(sys, "ps1"):  # an interactive session goes on
            return
        self.raise_alarm("uncaught", error)
        # The watching thread ends with the script, but JAX's exit waits for all other processes.
        timer = threading.Timer(GRACE_SECS, self._abort, [f"{self._name} failed as shown above"])
        timer.daemon = True
        timer.start()

    def _on_exit(self) -> None:
        self._exiting.set()
        self._thread.join(GRACE_SECS)  # a thread inside jaxlib would crash the interpreter's exit
        with contextlib.suppress(RuntimeError):
            coordinator.delete(f"beat/{self._id}")
            jobs_done = self._jobs_begun - len(self._open_jobs)
            coordinator.put(f"watch/exited/{jobs_done}", str(self._index))

    def _abort(self, reason: str) -> NoReturn:
        try:
            print(
                f"{presentable(reason).rstrip('.')}.\njaxhooks ends process {self._index}, since "
                f"the processes could not stop together within {GRACE_SECS:g} s. Checkpoints that "
                "were complete are safe.",
                file=sys.stderr,
                flush=True,
            )
            sys.stdout.flush()
        finally:
            os._exit(1)


_running: AlarmMonitor | None = None


def monitor(*, heartbeats: bool = True) -> AlarmMonitor:
    """This process's monitor, which the first call starts.

    `heartbeats` makes up for JAX's own when their time-out may be its default of 100 s.
    """
    global _running
    if _running is None:
        _running = AlarmMonitor(heartbeats=heartbeats)
    return _running
