"""A note of what holds a live job back, so that `jaxhooks status` does not call it running."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from etils import epath

from jaxhooks.workdir import files
from jaxhooks.workdir.documents import Format

_NOTE = "held.json"
_FORMAT = Format(1)


@dataclass(frozen=True)
class Hold:
    step: int  # the next to be taken
    by: str
    since: float  # in seconds since the epoch


@contextlib.contextmanager
def held(workdir: epath.Path | None, step: int, by: str) -> Iterator[None]:
    """Keeps the note until the block ends. A brief hold leaves none, and no failure is raised."""
    if workdir is None:
        yield
        return
    hold = Hold(step, by, time.time())
    written = threading.Event()

    def write() -> None:
        with contextlib.suppress(Exception):
            files.write(workdir / _NOTE, _FORMAT.encode(asdict(hold)))
            written.set()

    timer = threading.Timer(files.system_of(workdir).poll_secs, write)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if written.is_set():
            with contextlib.suppress(Exception):
                files.remove(workdir / _NOTE)


def read_hold(workdir: epath.Path, started_at: float) -> Hold | None:
    """The hold of the start that began at that time. A killed start may have left an older one."""
    hold = _FORMAT.read_if_intact(
        workdir / _NOTE, lambda f: Hold(int(f["step"]), str(f["by"]), float(f["since"]))
    )
    return hold if hold and hold.since >= started_at else None
