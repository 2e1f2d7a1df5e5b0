"""A writer for a tracker that may be slow or dead: all its client's work is on a thread."""

import abc
import contextlib
import operator
import threading
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

from etils import epath

from jaxhooks.config import Config
from jaxhooks.errors import summary_of
from jaxhooks.log import logger
from jaxhooks.members import settings_in_words
from jaxhooks.periodic import PeriodicThread
from jaxhooks.summaries.reading import read_series
from jaxhooks.summaries.writer import JobInfo, Writer
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import Format
from jaxhooks.workdir.identity import Identity

MOST_WAITING = 100_000  # calls
_MOST_WAITING_MEDIA = 1000  # of those, since they are large
_MEDIA = ("histograms", "images", "text")
_CALLS_AT_ONCE = 200
_EVERY_SECS, _MOST_PAUSE_SECS = 1.0, 60.0
_FORMAT = Format(1)


class Call(NamedTuple):
    """Of a writer's method `kind`."""

    kind: str
    step: int
    values: Mapping[str, Any]
    time: float


class TrackedRun(Protocol):
    """A tracker's run, which is open. Each method may block or raise.

    Attributes:
        place: tells it from the job's runs in other projects or on other servers.
        buffers: whether a kill may lose what it has taken, unless it was finished.
    """

    place: str
    buffers: bool

    def send_scalars(self, calls: Sequence[Call]) -> None: ...
    def send_media(self, call: Call) -> None: ...
    def finish(self, reason: str) -> None: ...


class TrackerWriter(Writer, abc.ABC):
    """Its methods only queue. It may serve one job after another."""

    _sender: "_Sender | None" = None

    @abc.abstractmethod
    def _open(self, info: JobInfo) -> TrackedRun:
        """The run with the job's id, which is made if there is none."""

    def begin(self, info: JobInfo) -> None:
        self._sender = _Sender(type(self).__name__, info, lambda: self._open(info))

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        self._queue("scalars", step, values)

    def histograms(self, step: int, values: Mapping[str, Any]) -> None:
        self._queue("histograms", step, values)

    def images(self, step: int, values: Mapping[str, Any]) -> None:
        self._queue("images", step, values)

    def text(self, step: int, values: Mapping[str, str]) -> None:
        self._queue("text", step, values)

    def rewind(self, step: int) -> None:
        self._queue("rewind", step, {})

    def flush(self) -> None:
        self._queue("flush", 0, {})

    def end(self, reason: str) -> None:
        if self._sender:
            self._sender.reason = reason

    def close(self) -> None:
        sender, self._sender = self._sender, None
        if sender:
            sender.close()

    def _queue(self, kind: str, step: int, values: Mapping[str, Any]) -> None:
        if self._sender:
            self._sender.add(Call(kind, step, values, time.time()))


class _Sender:
    """Sends one start's calls in order, and tries scalars again until they are taken.

    The workdir has a note of the step up to which all were. What an earlier start did not get to
    send, because it was killed or the tracker was down, is read from the logs and goes first.
    """

    def __init__(self, name: str, info: JobInfo, open_run: Callable[[], TrackedRun]) -> None:
        self.reason = "error"
        self._name, self._info, self._open_run = name, info, open_run
        self._run: TrackedRun | None = None
        self._waiting: deque[Call] = deque()
        self._most_waiting = MOST_WAITING
        self._media_room = threading.Semaphore(_MOST_WAITING_MEDIA)
        self._sent = 0  # calls
        self._sent_up_to: int | None = None  # the step; None until the earlier ones are queued
        self._safe_up_to = -1  # the step up to which a kill would lose none
        self._began = time.time()
        self._pause, self._next_try = 0.0, 0.0
        self._has_dropped = self._is_closing = self._is_finished = self._has_told = False
        self._thread = PeriodicThread(self._try_to_send, _EVERY_SECS, "jaxhooks-tracker")

    def add(self, call: Call) -> None:
        is_media = call.kind in _MEDIA
        has_room = len(self._waiting) < self._most_waiting
        if has_room and (not is_media or self._media_room.acquire(blocking=False)):
            self._waiting.append(call)
        else:
            self._has_dropped |= not is_media
            self._tell("is far behind, and leaves out the newest summaries")

    def close(self) -> None:
        """Waits for as long as the tracker takes some calls every few seconds."""
        self._is_closing, sent = True, self._sent
        while not self._thread.close() and self._sent > sent:
            sent = self._sent
        if self._has_dropped or not self._is_finished:
            later = "They are lost, since the job has no workdir."
            if self._info.workdir:
                later = "The curves are in the workdir, and its next start sends what is lacking."
            logger.warning("%s has not taken all of this start's summaries. %s", self._name, later)

    def _try_to_send(self) -> None:
        is_last = self._is_closing
        if self._is_finished or (time.monotonic() < self._next_try and not is_last):
            return
        try:
            self._run = run = self._run or self._open_run()
            if self._sent_up_to is None:
                self._queue_earlier_points(run)
            while self._waiting:
                self._send_next(run)
            if is_last:
                run.finish(self.reason)
                self._note_progress(run, is_stored=True)
            self._pause, self._is_finished = 0.0, is_last
        except Exception as error:
            self._tell(f"failed ({summary_of(error)}), and is tried again")
            self._pause = min(2 * self._pause or _EVERY_SECS, _MOST_PAUSE_SECS)
            self._next_try = time.monotonic() + self._pause

    def _send_next(self, run: TrackedRun) -> None:
        assert self._sent_up_to is not None
        # By index, since the training thread appends meanwhile.
        first = (self._waiting[i] for i in range(min(len(self._waiting), _CALLS_AT_ONCE)))
        if calls := [*takewhile(lambda call: call.kind == "scalars", first)]:
            run.send_scalars(calls)
            self._sent_up_to = max(self._sent_up_to, *(call.step for call in calls))
            for _ in calls:
                self._waiting.popleft()
        elif (call := self._waiting.popleft()).kind == "flush":
            self._note_progress(run, is_stored=not run.buffers)
        elif call.kind == "rewind":
            self._sent_up_to = min(self._sent_up_to, call.step)
            self._note_progress(run, is_stored=not run.buffers)
        else:
            self._media_room.release()
            try:
                run.send_media(call)
            except Exception as error:  # not again, or it could hold up the curves for ever
                self._tell(f"did not take {[*call.values]} ({summary_of(error)})")
        self._sent += 1

    def _queue_earlier_points(self, run: TrackedRun) -> None:
        workdir, step = self._info.workdir, self._info.step
        noted = _FORMAT.read_if_intact(self._note_path(run), _step_in) if workdir else step
        noted = -1 if noted is None else min(noted, step)
        points: dict[int, dict[str, float]] = defaultdict(dict)
        if workdir and step and noted < step:
            for name, series in read_series(workdir).items():
                lacking = (noted < series.steps) & (series.steps <= step)
                for at, value in zip(
                    series.steps[lacking].tolist(), series.values[lacking].tolist(), strict=True
                ):
                    points[at][name] = value
        self._most_waiting += len(points)  # or a long job would drop new points at every start
        for at in sorted(points, reverse=True):
            self._waiting.appendleft(Call("scalars", at, points[at], self._began))
        self._sent_up_to = self._safe_up_to = noted

    def _note_progress(self, run: TrackedRun, *, is_stored: bool) -> None:
        sent = self._sent_up_to
        assert sent is not None
        self._safe_up_to = sent if is_stored else min(sent, self._safe_up_to)
        if (workdir := self._info.workdir) and not self._has_dropped:
            with contextlib.suppress(Exception):  # a stale note only has some points sent twice
                identity = Identity.read(workdir)  # the workdir may be another job's by now
                if identity and identity.id == self._info.id:
                    files.write(self._note_path(run), _FORMAT.encode({"step": self._safe_up_to}))

    def _note_path(self, run: TrackedRun) -> epath.Path:
        assert self._info.workdir
        digest = zlib.crc32(run.place.encode())
        return self._info.workdir / "trackers" / f"{self._name}-{digest:08x}.json"

    def _tell(self, trouble: str) -> None:
        if not self._has_told:
            self._has_told = True
            logger.warning("%s %s. Training goes on.", self._name, trouble)


def _step_in(fields: dict[str, Any]) -> int:
    return operator.index(fields["step"])


def settings_of(info: JobInfo) -> Config:
    """The job's config, and a line for each member, which tells what its curves are of."""
    lines = {f"member_{index}": settings_in_words(each) for index, each in enumerate(info.members)}
    return lines | info.config
