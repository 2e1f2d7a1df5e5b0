"""Tells what a job that hangs is waiting for, and where one that crashes was."""

import contextlib
import faulthandler
import os
import re
import sys
import threading
import traceback
from typing import Literal

import jax

from jaxhooks import checks
from jaxhooks.background import PeriodicThread
from jaxhooks.log import logger
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.views import ActivityKind

EXIT_STATUS = 124  # as from the `timeout` command
_LOOK_SECS = 1.0
_REPORT_SECS = 10.0
_TIMES_THE_LONGEST = 10
_STEPS = "steps"


class WatchdogHook(Hook):
    """Logs what a job is waiting for, and every thread's stack, when it has made no progress.

    Each limit grows to ten times the longest such wait that has ended, so a job that is known to
    be slow is left alone. While the job runs, a native crash prints Python stacks too.

    Each process watches itself, and reports a stall once. Time between calls of `Loop.advance` is
    no stall, nor is time for which the process was suspended. It is a Python thread that begins
    with the other hooks, so it sees no hang while the state is restored, or in native code that
    holds the GIL. If you have enabled `faulthandler` yourself, your setting stays.

    Args:
        time_limit: the seconds that may pass with no step finished.
        pause_time_limit: the seconds that a compilation, the first step, a save or a hook at a
            pause may take, if that is more than `time_limit`.
        action: "log", or "exit" to then end the process with status 124, without saving.
    """

    def __init__(
        self,
        *,
        time_limit: float = 300,
        pause_time_limit: float = 1800,
        action: Literal["log", "exit"] = "log",
    ) -> None:
        checks.one_of("action", action, ("log", "exit"))
        self._time_limit = checks.seconds("time_limit", time_limit)
        self._pause_time_limit = checks.seconds("pause_time_limit", pause_time_limit)
        self._action = action
        self._look_secs = min(_LOOK_SECS, self._time_limit / 4)
        self._running = contextlib.ExitStack()

    def begin(self, ctx: Context) -> None:
        detector = StallDetector(ctx.step, self._time_limit, self._pause_time_limit)
        trainer = threading.get_ident()
        closed = threading.Event()

        def look() -> None:
            # Counting looks, not time, leaves out the hours for which a process was suspended.
            kind = ctx.activity.kind
            detail = ctx.activity.detail
            if not closed.is_set() and detector.look(ctx.step, kind, detail, self._look_secs):
                self._sound_alarm(ctx.step, detail, detector.waited, trainer)

        self._running.enter_context(_crash_reports)
        self._running.callback(PeriodicThread(look, self._look_secs, "jaxhooks-stalls").close)
        self._running.callback(closed.set)

    def close(self) -> None:
        self._running.close()

    def _sound_alarm(self, step: int, detail: str, waited: float, trainer: int) -> None:
        advice = "Training goes on if the wait ends. WatchdogHook sets how long one may take."
        if self._action == "exit":
            advice = "WatchdogHook ends the process. The checkpoints that are complete are safe."
            # The log itself may be what the job hangs on.
            threading.Timer(_REPORT_SECS, os._exit, [EXIT_STATUS]).start()
        logger.error(
            "No progress for %.4g s at step %d%s: %s. %s\n\n%s",
            waited,
            step,
            f" on process {jax.process_index()}" if jax.process_count() > 1 else "",
            detail,
            advice,
            _stacks(trainer),
        )
        if self._action == "exit":
            for stream in (sys.stderr, sys.stdout):
                with contextlib.suppress(Exception):
                    stream.flush()
            os._exit(EXIT_STATUS)


def _stacks(trainer: int) -> str:
    """The stacks of the training thread and then of all others.

    Unlike faulthandler, this needs no file descriptor.
    """
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return "\n".join(
        f"Thread {names.get(ident, ident)}{', which trains' * (ident == trainer)}:\n"
        + "".join(traceback.format_stack(frames[ident]))
        for ident in sorted(frames, key=lambda ident: ident != trainer)
    )


class _CrashReports:
    """Keeps faulthandler on while any job runs, unless somebody else has turned it on."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs = 0
        self._is_ours = False

    def __enter__(self) -> None:
        with self._lock:
            self._jobs += 1
            # Not sys.stderr, which in a notebook is no file, and elsewhere may be closed early.
            if not faulthandler.is_enabled() and sys.__stderr__ is not None:
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    faulthandler.enable(sys.__stderr__)
                    self._is_ours = True

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._jobs -= 1
            if self._is_ours and not self._jobs:
                faulthandler.disable()
                self._is_ours = False


_crash_reports = _CrashReports()


class StallDetector:
    """Decides when a wait is too long. It is told what a job is doing, and how time passes.

    Attributes:
        waited: the seconds for which the job has been at one step, doing one sort of thing.
    """

    def __init__(self, first_step: int, time_limit: float, pause_time_limit: float) -> None:
        self.waited = 0.0
        self._step = first_step
        self._first_step = first_step
        self._time_limit = time_limit
        self._pause_time_limit = max(time_limit, pause_time_limit)
        self._task = ""
        self._longest: dict[str, float] = {}
        self._is_reported = False

    def look(self, step: int, kind: ActivityKind, detail: str, secs: float) -> bool:
        """Takes a sample, `secs` after the last. True once for each wait that is too long."""
        task = self._task_of(step, kind, detail)
        if (step, task) != (self._step, self._task):
            self._longest[self._task] = max(self.waited, self._longest.get(self._task, 0.0))
            self._step = step
            self._task = task
            self.waited = 0.0
            self._is_reported = False
            return False
        self.waited += secs
        least = self._time_limit if task == _STEPS else self._pause_time_limit
        limit = max(least, _TIMES_THE_LONGEST * self._longest.get(task, 0.0))
        if self.waited < limit or self._is_reported or kind == "caller":
            return False
        self._is_reported = True
        return True

    def _task_of(self, step: int, kind: ActivityKind, detail: str) -> str:
        """A name for the waits that should take about as long as this one."""
        # A job that waits for a batch flits between the first two.
        if kind in ("stepping", "data") or detail.endswith(".after_run"):
            return "the first step" if step == self._first_step else _STEPS
        return re.sub(r" \d+$", "", detail)
