"""Where profiler traces are kept in a workdir, and how a running job is asked for one."""

import contextlib
import gzip
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from jaxhooks.background import PeriodicThread
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import Format

EVERY_SECS = 1.0

_FORMAT = Format(1)
_REQUEST = "profile.request"  # the job deletes it to accept
_PLANES = "xplane.pb"
_CHROME = "trace.json.gz"
LIMIT_VARIABLE = "TF_PROFILER_TRACE_VIEWER_MAX_EVENTS"
_MOST_EVENTS = 1_000_000  # unless that variable says otherwise


def timelines(workdir: epath.Path) -> set[tuple[epath.Path, int]]:
    """Each timeline with its size, which tells it from an earlier one of the same step."""
    logs = workdir / "logs" / "train"
    sizes = files.sizes(logs).items()
    return {
        (logs / name, size) for name, size in sizes if re.fullmatch(r"timeline-\d+\.json", name)
    }


@contextlib.contextmanager
def request(workdir: epath.Path) -> Iterator[Callable[[], bool]]:
    """Asks for a trace until the block ends. Gives a function that says if a job has accepted."""
    path = workdir / _REQUEST
    files.write(path, b"")
    try:
        yield lambda: not files.exists(path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            files.remove(path)


class TraceRequests:
    """Watches for requests on a thread of its own, and sets `pending` for each."""

    def __init__(self, workdir: epath.Path) -> None:
        self.pending = False
        self._path = workdir / _REQUEST
        self._closed = False
        every_secs = max(EVERY_SECS, files.system_of(workdir).poll_secs)
        self._thread = PeriodicThread(self._look, every_secs, "jaxhooks-profile-requests")

    def close(self) -> None:
        self._closed = True
        self._thread.close()

    def _look(self) -> None:
        # Whoever asked is told that nobody answered, and failing storage is reported by saves.
        with contextlib.suppress(Exception):
            if not self._closed and files.exists(self._path):
                files.remove(self._path)
                self.pending = True


def publish(
    scratch: Path, workdir: epath.Path, step: int, process: int, processes: int
) -> int | None:
    """Copies the trace that JAX wrote under `scratch` to where XProf looks, with a timeline.

    Returns the profiler's limit on events, if the timeline has reached it.
    """
    logs = workdir / "logs" / "train"
    # JAX's names, the time and the host, collide within a second and a host, and differ between
    # processes that XProf should show together.
    session = logs / "plugins" / "profile" / f"step-{step:08}"
    if process == 0:
        _clear_earlier_trace(session, processes)
    (planes,), (chrome,) = scratch.rglob(f"*.{_PLANES}"), scratch.rglob(f"*.{_CHROME}")
    files.write(session / f"process-{process}.{_PLANES}", planes.read_bytes())
    files.write(session / f"process-{process}.{_CHROME}", chrome.read_bytes())
    if process != 0:
        return None
    timeline = _timeline(gzip.decompress(chrome.read_bytes()))
    files.write(logs / f"timeline-{step}.json", timeline)
    limit = int(os.environ.get(LIMIT_VARIABLE) or _MOST_EVENTS)
    return limit if timeline.count(b'"ph":"X"') >= limit else None


@dataclass(frozen=True)
class StoredTable:
    """A trace's time or memory by source line. Its fields are stored.

    Attributes:
        cells: the names of the columns, and then the rows. The first column is the share.
        missing: what could not be read and why, or an empty string.
        text: the whole, as it is printed.
    """

    heading: str
    cells: list[list[str]]
    missing: str
    text: str


class StoredCosts(NamedTuple):
    step: int
    time: StoredTable
    memory: StoredTable


def write_costs(workdir: epath.Path, costs: StoredCosts) -> None:
    """A job writes them before the trace's timeline."""
    fields = {"time": asdict(costs.time), "memory": asdict(costs.memory)}
    files.write(_costs_path(workdir, costs.step), _FORMAT.encode(fields))


def read_costs(workdir: epath.Path, timeline: epath.Path) -> StoredCosts | None:
    """Those of that trace, if it has any."""
    step = step_of_timeline(timeline)

    def build(fields: dict[str, Any]) -> StoredCosts:
        return StoredCosts(step, StoredTable(**fields["time"]), StoredTable(**fields["memory"]))

    return _FORMAT.read_if_intact(_costs_path(workdir, step), build)


def step_of_timeline(timeline: epath.Path) -> int:
    return int(timeline.stem.removeprefix("timeline-"))


def _costs_path(workdir: epath.Path, step: int) -> epath.Path:
    return workdir / "logs" / "train" / f"costs-{step}.json"


def remove_drafts(workdir: epath.Path) -> None:
    for pattern in ("timeline-*.json", "costs-*.json", "plugins/profile/step-*/process-*"):
        files.remove_drafts(workdir / "logs" / "train", pattern)


def _timeline(chrome: bytes) -> bytes:
    """Strips a trace of the metadata and the empty last event, which Perfetto may refuse.

    It is not parsed: a million events would take a gigabyte, and hold the GIL for seconds.
    """
    start = chrome.index(b'"traceEvents"')
    end = chrome.rindex(b"]")
    for ending in (b"{}", b","):
        end -= len(ending) * chrome.endswith(ending, start, end)
    return b"".join((b'{"displayTimeUnit":"ns",', memoryview(chrome)[start:end], b"]}"))


def _clear_earlier_trace(session: epath.Path, processes: int) -> None:
    """A resumed job can trace a step again, and XProf would show what it cached of the old one."""
    # The other processes may be writing theirs already.
    current = tuple(f"process-{i}.{kind}" for i in range(processes) for kind in (_PLANES, _CHROME))
    for name in files.sizes(session):
        if not name.startswith(current):
            files.remove(session / name)
