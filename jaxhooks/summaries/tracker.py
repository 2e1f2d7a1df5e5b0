"""A writer for a tracker that may be slow or dead: all its client's work is on a thread.

The logs are the queue of a job's scalars. The thread reads them on from the place that a note in
the workdir gives, so a backlog takes no memory and a kill loses none of it. All else waits in a
`Spool`: the config, media, and the scalars of a job that has no logs.

Scalars are sent 1,000 at a time, and while the logs cannot be written there are no new ones. Other
summaries, and the scalars of a job with no workdir, wait in a queue that overflows into a temporary
file, and what is there at the end is lost. A value that is refused for good is left out. The end of
a job waits for as long as the tracker takes something every 20 s, or after a signal about 20 s in
all. Values that repeat one of the last 2,000 writes are not sent again.
"""

import abc
import contextlib
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxhooks.background import Backoff, PeriodicThread
from jaxhooks.errors import summary_of
from jaxhooks.notices import notice
from jaxhooks.population.members import settings_in_words
from jaxhooks.summaries.json_lines import LogPart, log_parts
from jaxhooks.summaries.log_follower import LogFollower, Piece
from jaxhooks.summaries.sent_note import SentNote, note_path
from jaxhooks.summaries.spool import Spool
from jaxhooks.summaries.tracked_run import VALUES_AT_ONCE, Call, TrackedRun
from jaxhooks.summaries.writer import JobInfo, Writer
from jaxhooks.workdir import files

_EVERY_SECS = 1.0
_MOST_PAUSE_SECS = 60.0
_LAST_TRIES = 2  # in a row that send nothing, after which a job that has ended gives up


@dataclass(frozen=True, kw_only=True)
class LoggedJobInfo(JobInfo):
    """Tells a `TrackerWriter` to read the job's scalars from the logs, since it is given none.

    Attributes:
        reached: the step after which all that the logs hold so far is taken back.
        may_write: whether the workdir is still this job's.
    """

    reached: int
    may_write: Callable[[], bool]


class TrackerWriter(Writer, abc.ABC):
    """A writer whose methods only queue work for a thread. It may serve one job after another."""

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

    def end(self, reason: str) -> None:
        if self._sender:
            self._sender.reason = reason

    def close(self) -> None:
        sender = self._sender
        self._sender = None
        if sender:
            sender.close()

    def _queue(self, kind: str, step: int, values: Mapping[str, Any]) -> None:
        if self._sender:
            self._sender.add(kind, step, values)


def can_read_logs(writer: Writer) -> bool:
    """A subclass with its own `scalars` must be given them, since it may choose or change them."""
    return type(writer).scalars is TrackerWriter.scalars


class _Sender:
    """Sends one start's summaries, a request at a time, and tries each until it is taken."""

    def __init__(self, name: str, info: JobInfo, open_run: Callable[[], TrackedRun]) -> None:
        self.reason = "error"
        self._name = name
        self._open_run = open_run
        self._run: TrackedRun | None = None
        self._logs = _LogSender(name, info) if isinstance(info, LoggedJobInfo) else None
        self._spool = Spool()
        self._requests = 0
        self._backoff = Backoff(_EVERY_SECS, _MOST_PAUSE_SECS)
        self._next_try = 0.0
        self._is_closing = False
        self._is_out_of_time = False
        self._has_ended = False
        self._has_sent_all = False
        members = enumerate(info.members)
        lines = {f"member_{index}": settings_in_words(config) for index, config in members}
        self.add("config", info.step, lines | info.config)
        every_secs = max(_EVERY_SECS, self._logs.poll_secs if self._logs else 0)
        self._thread = PeriodicThread(self._take_turn, every_secs, "jaxhooks-tracker")

    def add(self, kind: str, step: int, values: Mapping[str, Any]) -> None:
        for call in Call(kind, step, values, time.time()).split():
            self._spool.add(call)

    def close(self) -> None:
        """Waits for as long as the tracker takes some values every few seconds.

        A job that a signal ends has little time, so it leaves a backlog to its next start.
        """
        is_hurried = self._logs is not None and self.reason in signal.Signals.__members__
        self._is_closing = True
        progress = self._progress()
        while not self._thread.close() and self._progress() > progress:
            progress = self._progress()
            self._is_out_of_time = is_hurried
        self._is_out_of_time = True  # or the thread could go on beside that of the next start
        if not self._has_sent_all:
            later = "They are lost."
            if self._logs:
                later = "The curves are in the workdir, and its next start sends what is lacking."
            notice(
                "tracker-failed",
                f"{self._name} has not taken all of this start's summaries. {later}",
            )

    def _progress(self) -> int:
        return self._requests + (self._logs.follower.lines_read if self._logs else 0)

    def _take_turn(self) -> None:
        """What the thread does every few seconds, and once more when the job has ended."""
        if self._has_ended:
            return
        if not self._is_closing:
            if time.monotonic() >= self._next_try:
                self._try_to_send(is_last=False)
            return
        fruitless = 0
        while fruitless < _LAST_TRIES:
            requests = self._requests
            if self._try_to_send(is_last=True):
                break
            fruitless = 0 if self._requests > requests else fruitless + 1
        self._has_ended = True
        self._spool.close()

    def _try_to_send(self, *, is_last: bool) -> bool:
        try:
            self._send(is_last=is_last)
        except Exception as error:
            notice(
                "tracker-failed",
                f"{self._name} failed ({summary_of(error)}), and is tried again. Training goes on.",
                once=True,
                about=self._name,
            )
            self._backoff.lengthen()
            self._next_try = time.monotonic() + self._backoff.secs
            return False
        return True

    def _send(self, *, is_last: bool) -> None:
        if self._run is None:
            if self._is_out_of_time:
                return
            self._run = self._open_run()
            self._requests += 1
        requests = self._each_request(self._run)
        while not self._is_out_of_time and next(requests, False):
            self._requests += 1
            self._backoff.reset()
        if is_last:
            self._run.finish(self.reason)
            if self._logs:
                self._logs.note_all_stored()
            self._has_sent_all = not self._is_out_of_time

    def _each_request(self, run: TrackedRun) -> Iterator[bool]:
        """Sends what waits at this moment, and yields True after each request."""
        if self._logs:
            self._logs.take_up(run)
        waiting = len(self._spool)
        while waiting > 0:
            calls = self._spool.oldest()
            if calls[0].kind == "scalars":
                run.send_scalars(calls)
            elif calls[0].kind == "config":
                run.send_config(calls[0])
            else:
                run.send_media(calls[0])
            self._spool.remove_oldest()
            waiting -= len(calls)
            yield True
        if self._logs:
            yield from self._logs.each_request(run)


class _LogSender:
    """Sends the scalars in a workdir's logs to one run, and keeps the note of how far it is."""

    def __init__(self, name: str, info: LoggedJobInfo) -> None:
        assert info.workdir is not None
        self.follower = LogFollower(info.workdir, info.reached)
        self.poll_secs = files.system_of(info.workdir).poll_secs
        self._name = name
        self._workdir = info.workdir
        self._may_write = info.may_write
        self._place: str | None = None
        self._note = SentNote()
        self._sent: dict[str, list[LogPart]] = {}  # each log, as it was when all of it was sent

    def take_up(self, run: TrackedRun) -> None:
        """Finds out what the run has of earlier starts, unless that is known."""
        if self._place is not None:
            return
        note = SentNote.read(note_path(self._workdir, self._name, run.place), self.follower.start)
        if run.is_another_run(note.receipt):
            note = SentNote()
        elif not note.is_confirmed:
            note.forget_after(run.stored_rows(note.receipt))
        note.receipt = run.receipt
        self._note = note
        self._place = run.place
        self.note_all_stored()

    def each_request(self, run: TrackedRun) -> Iterator[bool]:
        """Sends what the logs have gained, and yields True after each request."""
        for log, parts in log_parts(self._workdir).items():
            if parts == self._sent.get(log):
                continue
            if not self._may_write():  # the logs may be another job's
                return
            unsent = self.follower.pieces(log, parts, self._note.places.get(log))
            for pieces in _in_requests(unsent):
                self._send(run, pieces)
                yield True
            self._sent[log] = parts

    def note_all_stored(self) -> None:
        self._note.confirm()
        self._write_note()

    def _send(self, run: TrackedRun, pieces: list[Piece]) -> None:
        lacking = self._note.add(pieces, run.rows)
        if run.buffers:
            self._write_note()  # first, since the next start asks the run which rows it has
        try:
            run.send_scalars(lacking)
        except Exception:
            self._note.forget_after(run.rows)
            self._write_note()
            raise
        if not run.buffers:
            self.note_all_stored()

    def _write_note(self) -> None:
        with contextlib.suppress(Exception):  # a stale note only has some points sent twice
            if self._place is not None and self._may_write():
                self._note.write(note_path(self._workdir, self._name, self._place))


def _in_requests(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """The pieces in order, in lists of at most `VALUES_AT_ONCE` values."""
    request: list[Piece] = []
    values = 0
    for piece in pieces:
        count = len(piece.call.values) if piece.call else 1
        if values + count > VALUES_AT_ONCE:
            yield request
            request = []
            values = 0
        request.append(piece)
        values += count
    if request:
        yield request
