"""Log files that take records at the speed of memory, and store them later."""

import os
import threading
from collections.abc import Callable, Iterable

from etils import epath

from jaxhooks.summaries.writer import Writer
from jaxhooks.workdir import files

PART_BYTES = 1 << 18
BACKLOG_BYTES = 1 << 26

Namer = Callable[[Iterable[str]], str]  # from the names in a folder to that of the next file


class LogBuffer:
    """Records on their way to a file. What cannot be stored now is kept for the next try."""

    def __init__(self, folder: epath.Path, namer: Namer, header: bytes = b"") -> None:
        self.folder = folder
        self.overflowed = False
        self._namer = namer
        self._header = header
        self._lock = threading.Lock()
        self._waiting = bytearray()
        self._has_values = False
        self._path: epath.Path | None = None

    def add(self, record: bytes) -> None:
        with self._lock:
            if len(self._waiting) < BACKLOG_BYTES:
                self._waiting += record
                self._has_values = True
            else:
                self.overflowed = True

    def add_rewind(self, record: bytes) -> None:
        """Adds a record that is never dropped, and that alone makes no folder."""
        with self._lock:
            self._waiting += record

    def store(self) -> None:
        with self._lock:
            data = bytes(self._waiting)
            has_values = self._has_values
        if data and (has_values or files.exists(self.folder)):
            self._write(data)
        else:
            self._forget(len(data))

    def _write(self, data: bytes) -> None:
        raise NotImplementedError

    def _forget(self, count: int) -> None:
        with self._lock:
            del self._waiting[:count]

    def _next_path(self) -> epath.Path:
        return self.folder / self._namer(files.sizes(self.folder))


class AppendingBuffer(LogBuffer):
    """Appends to one file."""

    def _write(self, data: bytes) -> None:
        if self._path is None or not self._path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            self._path = self._next_path()
            opening = b"\n" if _ends_within_a_line(self._path) else self._header
            self._path.touch()
            with self._lock:
                self._waiting[:0] = opening
            data = opening + data
        with open(self._path, "ab", buffering=0) as file:
            while data:
                # A full disk takes part of a record. The next try goes on from that very byte.
                count = file.write(data)
                self._forget(count)
                data = data[count:]


class UploadingBuffer(LogBuffer):
    """An object cannot be appended to: uploads one again until it is full, then starts the next."""

    _uploaded = b""

    def _write(self, data: bytes) -> None:
        if self._path is None or len(self._uploaded) >= PART_BYTES:
            self._path = self._next_path()
            self._uploaded = self._header
        files.write(self._path, self._uploaded + data)
        self._uploaded += data
        self._forget(len(data))


class FileWriter(Writer):
    """Encodes summaries into `buffer`, which another thread stores."""

    def __init__(self, folder: epath.Path, namer: Namer, header: bytes = b"") -> None:
        kind = AppendingBuffer if files.system_of(folder).can_append else UploadingBuffer
        self.buffer = kind(folder, namer, header)

    def go_back(self, step: int, cause: str) -> None:
        """As `rewind`, for a file that may also keep the cause."""
        self.rewind(step)


def _ends_within_a_line(path: epath.Path) -> bool:
    if not path.exists() or not path.stat().length:
        return False
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"
