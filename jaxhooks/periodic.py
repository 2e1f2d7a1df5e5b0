"""A thread for work that recurs, such as writing logs, so that training need not do it."""

import threading
from collections.abc import Callable

from jaxhooks.notices import for_this_job

WAIT_LIMIT_SECS = 20.0


class PeriodicThread:
    """Calls `task` on a thread of its own, at intervals and on demand. `task` must not raise."""

    def __init__(self, task: Callable[[], None], every_secs: float, name: str) -> None:
        self._every_secs = every_secs
        self._changed = threading.Condition()
        self._asked = self._done = 0
        self._closed = False
        # Only the thread holds `task`, or its owner and all of a job would wait for the collector.
        work = for_this_job(self._work)
        self._thread = threading.Thread(target=work, args=[task], name=name, daemon=True)
        self._thread.start()

    def flush(self) -> bool:
        """Whether a call that began after this moment ended in time."""
        with self._changed:
            stuck = self._done < self._asked  # since the last flush, so do not wait again
            self._asked += 1
            self._changed.notify_all()
            limit = 0 if stuck else WAIT_LIMIT_SECS
            return self._changed.wait_for(lambda: self._done == self._asked, limit)

    def close(self) -> bool:
        """Whether a last call ended in time."""
        with self._changed:
            self._closed = True
            self._asked += 1
            self._changed.notify_all()
        self._thread.join(WAIT_LIMIT_SECS)
        return not self._thread.is_alive()

    def _work(self, task: Callable[[], None]) -> None:
        last = False
        while not last:
            with self._changed:
                self._changed.wait_for(lambda: self._done < self._asked, self._every_secs)
                asked, last = self._asked, self._closed
            task()
            with self._changed:
                self._done = asked
                self._changed.notify_all()
