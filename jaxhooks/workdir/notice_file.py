"""The workdir's record of the notices that its job has given, over all starts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from etils import epath

from jaxhooks.background import BackgroundWriter
from jaxhooks.escaping import presentable
from jaxhooks.notices import JobNotices, Notice, with_notice
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import Format

_FILE = "notices.json"
_FORMAT = Format(1)
_LATEST_TIME = 2**37  # seconds: a date has a year of at most four digits


def read_notices(workdir: epath.Path) -> tuple[Notice, ...]:
    """The notices, oldest first. A damaged file has none, and a newer format is a RuntimeError."""
    return _FORMAT.read_if_intact(workdir / _FILE, _from_fields) or ()


@contextlib.contextmanager
def recording_notices(
    job: JobNotices, workdir: epath.Path | None, may_write: Callable[[], bool]
) -> Iterator[None]:
    """Stores the job's notices on a thread, also those that it gave before the block.

    `workdir` is None on every process but the chief. The block must end while the job still holds
    the workdir.
    """
    if workdir is None:
        yield
        return
    record = _Record(job, workdir)
    writer = BackgroundWriter(  # which may fail in silence, since the user has seen the notices
        record.write,
        name="jaxhooks-notices",
        every_secs=files.system_of(workdir).write_secs,
        is_needed=record.is_behind,
        may_write=may_write,
    )
    with contextlib.closing(writer):
        yield


class _Record:
    """The notices of earlier starts, followed by those of this one."""

    def __init__(self, job: JobNotices, workdir: epath.Path) -> None:
        self._job = job
        self._workdir = workdir
        self._earlier: tuple[Notice, ...] | None = None
        self._stored: tuple[Notice, ...] = ()

    def is_behind(self) -> bool:
        return self._job.given != self._stored

    def write(self) -> None:
        if self._earlier is None:
            self._earlier = read_notices(self._workdir)
        given = self._job.given
        notices = functools.reduce(with_notice, given, self._earlier)
        fields = {"notices": [asdict(notice) for notice in notices]}
        files.write(self._workdir / _FILE, _FORMAT.encode(fields))
        self._stored = given


def _from_fields(fields: dict[str, Any]) -> tuple[Notice, ...]:
    notices = []
    for entry in fields["notices"]:
        time = float(entry["time"])
        if not 0 <= time < _LATEST_TIME:
            raise ValueError(f"there is no time {time}")
        code = presentable(entry["code"])
        notices.append(Notice(code, presentable(entry["text"]), time, int(entry["count"])))
    return tuple(notices)
