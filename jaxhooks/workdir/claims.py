"""Two ways to keep a second trainer out: a lock of the system's, and where none holds, a lease."""

import enum
import fcntl
import os
import socket
import time
import uuid
from contextlib import suppress
from typing import IO, NamedTuple
from weakref import WeakSet

from etils import epath

from jaxhooks.background import wait_until
from jaxhooks.notices import notice
from jaxhooks.workdir import files
from jaxhooks.workdir.buckets import CloudStorage
from jaxhooks.workdir.documents import DamagedDocument, Format
from jaxhooks.workdir.file_system import Version

RENEWAL_SECS = 5.0
TERM_SECS = 30.0
_SKEW_SECS = 60.0  # by which the clocks of two machines may differ
_NAME = "trainer.lock"
_FORMAT = Format(1)


class ClaimStatus(enum.Enum):
    OURS = enum.auto()
    AWAY = enum.auto()  # it still exists, but the path does not lead to it
    GONE = enum.auto()
    TAKEN = enum.auto()


def claim(workdir: epath.Path) -> "FileLock | Lease":
    """Raises if another trainer is running there."""
    return FileLock(workdir) if files.can_lock(workdir) else Lease(workdir)


def trainer_is_live(workdir: epath.Path) -> bool | None:
    """Whether a trainer holds `workdir`; None if that cannot be told."""
    try:
        if not files.can_lock(workdir):
            return time.time() - _Term.read(workdir / _NAME).renewed_at < TERM_SECS + _SKEW_SECS
        with open(workdir / _NAME, "rb") as lock:
            return not _try_lock(lock, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
    except OSError:
        return None


class FileLock:
    """A claim on a workdir by a lock on a file, which ends with its process."""

    def __init__(self, workdir: epath.Path) -> None:
        self._path = workdir / _NAME
        self._file = _take_lock(workdir)

    def status(self) -> ClaimStatus:
        if self._file is None or self._file.closed:
            return ClaimStatus.GONE
        ours = os.fstat(self._file.fileno())
        if not files.exists(self._path):
            return ClaimStatus.AWAY if ours.st_nlink else ClaimStatus.GONE
        return (
            ClaimStatus.OURS if os.path.samestat(ours, os.stat(self._path)) else ClaimStatus.TAKEN
        )

    def release(self) -> None:
        if self._file is not None and not self._file.closed:
            fcntl.flock(self._file, fcntl.LOCK_UN)  # a child in mid-fork may share the file
            self._file.close()


class _Term(NamedTuple):
    """What a lease says. One without an owner is empty or cut short, and proves nothing.

    A zonal bucket shows it so during each renewal, and after one that has failed.
    """

    version: Version
    owner: str = ""
    host: str = ""
    renewed_at: float = 0.0

    @classmethod
    def read(cls, path: epath.Path) -> "_Term":
        content, version = files.read_version(path)
        with suppress(DamagedDocument):  # such as the empty file of a lock
            return _FORMAT.decode(content, path, lambda fields: cls(version, **fields))
        return cls(version, renewed_at=_unfinished_since(path))


def _unfinished_since(path: epath.Path) -> float:
    """When the write began that has left `path` unreadable. Elsewhere than in gs://, none does."""
    system = files.system_of(path)
    return system.created_at(path) if isinstance(system, CloudStorage) else 0.0


class Lease:
    """A file that its owner keeps rewriting. One that stays the same for a term is free."""

    def __init__(self, workdir: epath.Path) -> None:
        self._path = workdir / _NAME
        self._owner = uuid.uuid4().hex
        found = self._wait_for_expiry(self._read())
        try:
            self._write(found)
        except Exception:  # a retry fails if the first try went through, so the file must tell
            now = self._read()
            if now is None or now == found or not now.owner:
                raise
        now = self._read()
        if now is None or now.owner != self._owner:
            raise _refusal(workdir, now and now.host)

    def status(self) -> ClaimStatus:
        found = self._read()
        if found is None or not found.owner:
            return ClaimStatus.GONE
        return ClaimStatus.OURS if found.owner == self._owner else ClaimStatus.TAKEN

    def renew(self) -> None:
        found = self._read()
        if found is None or found.owner in (self._owner, ""):
            self._write(found)

    def release(self) -> None:
        with suppress(Exception):  # then it runs out
            if self.status() is ClaimStatus.OURS:
                files.remove(self._path)

    def _wait_for_expiry(self, found: _Term | None) -> _Term | None:
        if found is None or time.time() - found.renewed_at > TERM_SECS + _SKEW_SECS:
            return found
        workdir = self._path.parent
        host = found.host or "some host"
        notice(
            "workdir-held",
            f"A trainer on {host} has not let go of {workdir}. Waiting up to {TERM_SECS:.0f} s to "
            "see if it has died.",
            on_every_process=True,
        )

        def is_released() -> bool:
            now = self._read()
            if now is not None and now != found:
                raise _refusal(workdir, now.host)
            return now is None

        if wait_until(is_released, every_secs=RENEWAL_SECS / 5, time_limit=TERM_SECS):
            return None
        return found

    def _read(self) -> _Term | None:
        with suppress(FileNotFoundError):
            return _Term.read(self._path)
        return None

    def _write(self, over: _Term | None) -> None:
        term = {"owner": self._owner, "host": socket.gethostname(), "renewed_at": time.time()}
        files.write_over(self._path, _FORMAT.encode(term), None if over is None else over.version)


def _refusal(workdir: epath.Path, host: str | None = None) -> RuntimeError:
    return RuntimeError(
        f"Another trainer is running in the workdir {workdir}{f', on {host}' if host else ''}. "
        "Stop it first, or use another workdir."
    )


_held: WeakSet[IO[bytes]] = WeakSet()


def _drop_inherited_locks() -> None:
    for lock in _held:
        lock.close()


# Otherwise a forked data worker would keep the lock after its trainer was killed.
os.register_at_fork(after_in_child=_drop_inherited_locks)


def _try_lock(lock: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _take_lock(workdir: epath.Path) -> IO[bytes] | None:
    workdir.mkdir(parents=True, exist_ok=True)
    lock = open(workdir / _NAME, "a+b", buffering=0)  # noqa: SIM115
    _held.add(lock)
    try:
        while not _try_lock(lock, fcntl.LOCK_EX):
            # Probes share the lock, for a moment. Only a trainer refuses to share it.
            if not _try_lock(lock, fcntl.LOCK_SH):
                lock.close()
                raise _refusal(workdir)
            fcntl.flock(lock, fcntl.LOCK_UN)
            time.sleep(0.001)
    except OSError as error:
        lock.close()
        notice(
            "no-locks",
            f"The file system of {workdir} has no locks ({error}). "
            "Make sure that only one trainer runs there.",
            on_every_process=True,
        )
        return None
    return lock
