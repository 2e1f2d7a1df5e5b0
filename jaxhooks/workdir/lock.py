"""Who is training in a workdir, and how the last start ended."""

import operator
import signal
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from etils import epath

from jaxhooks.background import BackgroundWriter
from jaxhooks.errors import WorkdirLostError
from jaxhooks.notices import notice
from jaxhooks.workdir import claims, files
from jaxhooks.workdir.claims import ClaimStatus, Lease, trainer_is_live
from jaxhooks.workdir.documents import Format

_LAST_START = "last_start.json"
_NEWEST = "newest_checkpoint"  # a field beside those of `Start`
_FORMAT = Format(1)
_INTERRUPTIONS = {None, "killed", "error", *signal.Signals.__members__}
_BRIEF_LETTERS = 600  # of a detail, so that the record fits one block of a disk


@dataclass(frozen=True)
class Start:
    """One start of a job. `reason` is None while it runs, or if nobody can tell.

    Times are seconds since the epoch.
    """

    first_step: int
    started_at: float
    last_step: int | None = None
    stopped_at: float | None = None
    reason: str | None = None
    detail: str = ""

    @property
    def has_finished(self) -> bool:
        """Whether it ended in a way after which no restart is to be expected."""
        return self.reason not in _INTERRUPTIONS


class WorkdirLock:
    """One trainer's hold on a workdir, from its start until `close` or its death.

    Any thread may use it. Without a workdir it holds nothing, and is never lost.

    Attributes:
        is_lost: the workdir was seen to be deleted or taken. Nothing more may be written there.
        newest_checkpoint: the step that the workdir's job last saved or resumed from.
    """

    def __init__(self, workdir: epath.Path | None) -> None:
        self.is_lost = False
        self.newest_checkpoint: int | None = None
        self._workdir = workdir
        self._start: Start | None = None
        self._previous: Start | None = None
        self._is_idle = False
        self._is_recorded = False
        self._recording = threading.Lock()
        self._claim = None if workdir is None else claims.claim(workdir)
        self._is_closed = False
        self._renewer: BackgroundWriter | None = None
        if isinstance(self._claim, Lease):
            self._renewer = BackgroundWriter(  # after an error, the next try is within the term
                self._claim.renew,
                name="jaxhooks-lease",
                every_secs=claims.RENEWAL_SECS,
                is_needed=lambda: not self._is_closed,
                may_write=self.may_write,
            )
        if workdir is not None:
            with suppress(Exception):  # the record is about to be replaced
                fields = _FORMAT.read(workdir / _LAST_START, dict)
                self._previous = _start_in(fields)
                self.newest_checkpoint = operator.index(fields[_NEWEST])

    def record_start(self, step: int, *, is_resumed: bool = False) -> None:
        self.newest_checkpoint = step if is_resumed else None
        self._record(Start(step, time.time()))

    def record_save(self, step: int) -> None:
        if self._start and step != self.newest_checkpoint:
            self.newest_checkpoint = step
            self._record()

    def mark_idle(self) -> None:
        """Notes that this start has found its job finished, and will take no step."""
        self._is_idle = True

    def record_stop(self, step: int, reason: str, detail: str = "") -> None:
        """A start that was idle, or never began, leaves the record of how the job has finished."""
        previous = self._previous
        if previous and previous.has_finished:
            if self._start is None:
                return
            if self._is_idle and previous.last_step == step:
                self._record(previous)
                return
        start = self._start or Start(step, time.time())
        self._record(
            replace(start, last_step=step, stopped_at=time.time(), reason=reason, detail=detail)
        )

    def may_write(self) -> bool:
        """Whether the path still leads to this job's workdir. Storage that fails proves nothing."""
        if self._workdir is None or self.is_lost:
            return not self.is_lost
        try:
            return self._is_ours(self._workdir)
        except Exception:
            return True

    def require(self) -> None:
        """Raises unless it `may_write`."""
        if not self.may_write():
            self.refuse_if_lost()
            raise FileNotFoundError(f"{self._workdir} was moved, or is no longer mounted")

    def refuse_if_lost(self) -> None:
        """Looks again only where that costs nothing."""
        if self._renewer is None:
            self.may_write()
        if self.is_lost:
            raise WorkdirLostError(
                f"The workdir {self._workdir} was deleted, or another job has started there, "
                "while this job ran. It is no longer this job's, so this job stops and writes "
                "nothing more there. Stop a job before you delete or reuse its workdir."
            )

    def close(self) -> None:
        self._is_closed = True
        if self._renewer:
            self._renewer.close()
        if self._claim:
            self._claim.release()

    def _is_ours(self, workdir: epath.Path) -> bool:
        status = self._claim.status() if self._claim else ClaimStatus.OURS
        if status is ClaimStatus.GONE:  # perhaps alone, or there never was a lock
            if not self._is_recorded:
                return True
            with suppress(FileNotFoundError):
                recorded = _FORMAT.read(workdir / _LAST_START, _start_in)
                if self._start and recorded.started_at == self._start.started_at:
                    return True
        self.is_lost |= status in (ClaimStatus.GONE, ClaimStatus.TAKEN)
        return status is ClaimStatus.OURS

    def _record(self, start: Start | None = None) -> None:
        with self._recording:
            if self._workdir is None or not self.may_write():
                return
            start = start or self._start
            self._start = start
            assert start is not None
            path = self._workdir / _LAST_START
            fields = asdict(start)
            fields[_NEWEST] = self.newest_checkpoint
            brief = fields | {"detail": start.detail[:_BRIEF_LETTERS]}
            try:
                files.rewrite(path, _FORMAT.encode(fields), _FORMAT.encode(brief))
                self._is_recorded = True
            except Exception as error:
                notice("record-failed", f"Could not write {path}: {error}", on_every_process=True)


def has_started(workdir: epath.Path) -> bool:
    """Whether a job has ever started there, even if the record of that is damaged."""
    return files.exists(workdir / _LAST_START)


def last_start(workdir: epath.Path) -> Start | None:
    """The latest start, if any. One that died without a word has the reason "killed"."""
    start = _read_start(workdir)
    if start is None or start.reason is not None or trainer_is_live(workdir) is not False:
        return start
    again = _read_start(workdir)  # it may have stopped in good order since the first look
    return replace(start, reason="killed") if again == start else again


def _read_start(workdir: epath.Path) -> Start | None:
    return _FORMAT.read_if_intact(workdir / _LAST_START, _start_in)


def _start_in(fields: dict[str, Any]) -> Start:
    return Start(**{name: value for name, value in fields.items() if name != _NEWEST})
