"""A queue of calls for a tracker, which overflows from memory into a temporary file."""

import pickle
import tempfile
import threading

from jaxhooks.summaries.tracked_run import VALUES_AT_ONCE, Call

MEMORY_BYTES = 16 << 20


class Spool:
    """A queue of calls, to which one thread adds while another reads and removes them.

    The file has no name, so a kill leaves nothing behind.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115, see `close`
        self._lock = threading.Lock()
        self._start = 0
        self._end = 0
        self._end_of_oldest = 0
        self._count = 0
        self._count_of_oldest = 0

    def __len__(self) -> int:
        return self._count

    def add(self, call: Call) -> None:
        with self._lock:
            self._file.seek(self._end)
            pickle.dump(call, self._file)
            self._end = self._file.tell()
            self._count += 1

    def oldest(self) -> list[Call]:
        """The oldest call. If it has scalars, then also those that fit in a request with it."""
        with self._lock:
            self._file.seek(self._start)
            calls: list[Call] = []
            values = 0
            while len(calls) < self._count:
                call = pickle.load(self._file)
                values += len(call.values)
                if calls and (call.kind != "scalars" or values > VALUES_AT_ONCE):
                    break
                calls.append(call)
                self._end_of_oldest = self._file.tell()
                if call.kind != "scalars":
                    break
            self._count_of_oldest = len(calls)
            return calls

    def remove_oldest(self) -> None:
        """Removes the calls that `oldest` has just returned."""
        with self._lock:
            self._start = self._end_of_oldest
            self._count -= self._count_of_oldest
            if not self._count:
                self._start = 0
                self._end = 0
                self._file.truncate(0)

    def close(self) -> None:
        with self._lock:
            self._file.close()
