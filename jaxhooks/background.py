"""Work that goes on beside training, and waiting for the work of others."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from jaxhooks.notices import for_this_job, notice

T = TypeVar("T")

WAIT_LIMIT_SECS = 20.0


def in_background(task: Callable[[], T], name: str) -> Future[T]:
    """Starts `task` on a thread of its own which, unlike a pool's, does not hold up an exit."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=for_this_job(work), name=name, daemon=True).start()
    return future


class PeriodicThread:
    """Calls `task` on a thread of its own, at intervals and on demand. `task` must not raise."""

    def __init__(self, task: Callable[[], None], every_secs: float, name: str) -> None:
        self._every_secs = every_secs
        self._changed = threading.Condition()
        self._requested = 0
        self._served = 0
        self._is_closed = False
        # Only the thread holds `task`, or its owner and all of a job would wait for the collector.
        work = for_this_job(self._work)
        self._thread = threading.Thread(target=work, args=[task], name=name, daemon=True)
        self._thread.start()

    def flush(self) -> bool:
        """Has the task called afresh, and returns whether that call ended in time."""
        with self._changed:
            is_stuck = self._served < self._requested  # since the last flush, so do not wait again
            self._requested += 1
            self._changed.notify_all()
            limit = 0 if is_stuck else WAIT_LIMIT_SECS
            return self._changed.wait_for(lambda: self._served == self._requested, limit)

    def close(self) -> bool:
        """Has the task called a last time, and returns whether that call ended in time."""
        with self._changed:
            self._is_closed = True
            self._requested += 1
            self._changed.notify_all()
        self._thread.join(WAIT_LIMIT_SECS)
        return not self._thread.is_alive()

    def _work(self, task: Callable[[], None]) -> None:
        is_last = False
        while not is_last:
            with self._changed:
                self._changed.wait_for(lambda: self._served < self._requested, self._every_secs)
                requested = self._requested
                is_last = self._is_closed
            task()
            with self._changed:
                self._served = requested
                self._changed.notify_all()


class BackgroundWriter(PeriodicThread):
    """Keeps something in the workdir up to date. A failure never reaches training.

    Args:
        write: Stores it. After an error it is called again at the next interval.
        is_needed: Whether there is anything to store. It is asked first, since `may_write` can
            cost a request to a bucket.
        may_write: Whether the workdir is still this job's.
        failure: The start of the one notice that errors lead to. With None there is no notice.
    """

    def __init__(
        self,
        write: Callable[[], None],
        *,
        name: str,
        every_secs: float,
        is_needed: Callable[[], bool],
        may_write: Callable[[], bool],
        failure: str | None = None,
    ) -> None:
        def task() -> None:
            try:
                if is_needed() and may_write():
                    write()
            except Exception as error:
                if failure is not None:
                    notice("record-failed", f"{failure}: {error}", once=True, about=failure)

        super().__init__(task, every_secs, name)


class Backoff:
    """The delay before the next try, which doubles with each failure in a row.

    Attributes:
        secs: The delay. It is 0 until a try has failed.
    """

    def __init__(self, first_secs: float = 0.25, longest_secs: float = 30.0) -> None:
        self.secs = 0.0
        self._first_secs = first_secs
        self._longest_secs = longest_secs

    def lengthen(self) -> None:
        self.secs = min(max(2 * self.secs, self._first_secs), self._longest_secs)

    def reset(self) -> None:
        self.secs = 0.0


def wait_until(
    condition: Callable[[], bool], *, every_secs: float, time_limit: float = math.inf
) -> bool:
    """Polls `condition`, first at once and last at the time limit. Returns whether it came true."""
    deadline = time.monotonic() + time_limit
    while not condition():
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            return False
        time.sleep(min(every_secs, remaining))
    return True
