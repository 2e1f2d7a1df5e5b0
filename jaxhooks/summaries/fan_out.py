"""Sends what hooks write to the workdir's logs and to the user's trackers."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

from etils import epath

from jaxhooks import checks
from jaxhooks.background import BackgroundWriter
from jaxhooks.config import Config
from jaxhooks.notices import notice
from jaxhooks.population.members import MemberConfig
from jaxhooks.summaries.buffers import FileWriter
from jaxhooks.summaries.json_lines import JsonLinesWriter, RewindCause, prefix_of, scalars_at
from jaxhooks.summaries.memory import MemoryWriter
from jaxhooks.summaries.series import History
from jaxhooks.summaries.tensorboard import TensorBoardWriter, write_hyperparameters
from jaxhooks.summaries.tracker import LoggedJobInfo, can_read_logs
from jaxhooks.summaries.writer import JobInfo, Ranges, RangeWriter, Writer, in_plain_form
from jaxhooks.workdir import files
from jaxhooks.workdir.identity import Identity


class Summaries:
    """The writers of one job. A failing file or tracker is a warning, once, and is tried again.

    Attributes:
        furthest: the latest step that has been written, and not taken back.
    """

    def __init__(
        self,
        workdir: epath.Path | None,
        trackers: Sequence[Writer],
        may_write: Callable[[], bool] = lambda: True,
        memory: MemoryWriter | None = None,
    ) -> None:
        self.furthest = -1
        self._memory = memory
        self._workdir = workdir
        self._identity = Identity(id="")
        self._may_write = may_write
        self._held: list[tuple[str, int, dict[str, Any]]] = []
        self._holder: int | None = None  # the thread
        self._noted: set[str] | None = None
        self._rewound_to = -1
        self._at_rewind: dict[str, dict[str, float]] = {}  # by log, its scalars of that step
        self._logs = None if workdir is None else workdir / "logs"
        self._file_kinds = () if workdir is None else (TensorBoardWriter, JsonLinesWriter)
        self._trackers = tuple(trackers)
        self._writers: dict[str, Writer] = {}
        self._files: dict[str, list[FileWriter]] = {}  # by name
        self._thread: BackgroundWriter | None = None
        self._earliest_rewind: tuple[int, RewindCause] | None = None
        self._failed: set[object] = set()
        self._unreported: list[str] = []
        self._on_trial: tuple[int, Config | None, Sequence[MemberConfig]] | None = None
        self._is_confirmed = True
        self._early_calls: list[tuple[Any, ...]] = []  # to trackers that have not begun

    def begin(self, step: int, config: Config | None, members: Sequence[MemberConfig]) -> None:
        """Records the job's identity, and tells the trackers. No config keeps the last."""
        workdir = self._workdir
        last = (workdir and Identity.read(workdir)) or None
        if config is None and not (self._trackers or members or (last and last.members)):
            return
        config = last.config if last and config is None else config or {}
        identity = (last or Identity()).taken_up_in(workdir)
        identity = replace(identity, config=config, members=[*map(dict, members)])
        self._identity = identity
        if workdir and self._may_write():
            _record(identity, workdir)
        self._begin_trackers(step)
        self._report()

    def begin_on_trial(
        self, step: int, config: Config | None, members: Sequence[MemberConfig]
    ) -> None:
        """Puts off `begin` until `confirm_start`. If that never comes, the last config stays."""
        self._on_trial = step, config, members
        self._is_confirmed = False

    def confirm_start(self) -> None:
        """Makes this start's config the job's, since it is going to take a step."""
        self._is_confirmed = True
        if self._may_write():  # or else the next flush tries again
            self._end_trial()

    def _end_trial(self) -> None:
        if self._on_trial is None:
            return
        step, config, members = self._on_trial
        self._on_trial = None
        self.begin(step, config if self._is_confirmed else None, members)
        while self._early_calls:
            self._tell_trackers(*self._early_calls.pop(0))

    def writer(self, name: str) -> Writer:
        """The writer of `logs/<name>`. Trackers get names other than "train" as a prefix."""
        check_log_name(name)
        if name not in self._writers:
            if self._logs is not None:
                self._open_files(self._logs, name)
            if self._files or self._trackers:
                self._writers[name] = _NamedWriter(self, name)
            else:
                self._writers[name] = HistoryWriter(self, name) if self._memory else Writer()
        return self._writers[name]

    def rewind(self, step: int, cause: RewindCause = "start") -> None:
        """Forgets what came after `step`, also in the logs that this job opens later.

        With -1 it forgets all. Trackers know no such step, and are told 0.
        """
        self.furthest = min(self.furthest, step)
        self._rewound_to = step
        self._at_rewind = {}
        self._held = [call for call in self._held if call[1] <= step]
        if self._earliest_rewind is None or step < self._earliest_rewind[0]:
            self._earliest_rewind = step, cause
        for file in self._all_files():
            file.go_back(step, cause)
        if self._memory:
            self._memory.rewind(step)
        self._tell_trackers("rewind", max(step, 0))
        self._report()

    def history(self) -> History:
        """What it has kept in memory."""
        series = self._memory.series() if self._memory else {}
        return History(series, self._identity.config, self._identity.members)

    def hold(self) -> None:
        """Keeps what this thread writes from the trackers, until `release` gives it by step."""
        if self._trackers:
            self._holder = threading.get_ident()

    def release(self) -> None:
        self._holder = None
        if self._held:
            self._pass_on_held()
            self._report()

    @contextlib.contextmanager
    def noting_scalars(self) -> Iterator[set[str]]:
        """Collects the names of the scalars that are written, as trackers get them."""
        self._noted = set()
        try:
            yield self._noted
        finally:
            self._noted = None

    def flush(self) -> None:
        """Returns when all is stored, or storage has failed or taken too long."""
        if self._on_trial and self._is_confirmed:
            self.confirm_start()
        if self._thread and not self._thread.flush():
            self._note_storage_failure("storage does not answer")
        self._pass_on_held()
        self._tell_trackers("flush")
        self._report()

    def close(self, reason: str = "error") -> None:
        """Stores what is left, and closes all writers. `reason` is how the job has ended."""
        with contextlib.suppress(Exception):  # the files and trackers must be closed in any case
            self._end_trial()
        if self._thread and not self._thread.close():
            self._note_storage_failure("storage does not answer")
        self._pass_on_held()
        self._tell_trackers("flush")
        if self._identity.id:  # it has begun
            self._tell_trackers("end", reason)
        self._tell_trackers("close")
        self._thread = None
        self._trackers = ()
        self._report()

    def write(
        self, name: str, kind: str, step: int, values: dict[str, Any], ranges: Ranges
    ) -> None:
        """Passes checked values to the method `kind` of the files and of each tracker."""
        prefix = prefix_of(name)
        noted = self._noted
        if noted is not None and kind == "scalars":
            noted.update(prefix + key for key in values)
        if step == self._rewound_to and kind == "scalars":
            values = self._not_yet_logged(name, values)
            if not values:
                return
        for file in self._files.get(name, ()):
            if kind == "scalars" and isinstance(file, RangeWriter):
                file.points(step, values, ranges)
            else:
                getattr(file, kind)(step, values)
        self.furthest = max(self.furthest, step)
        if self._memory and kind == "scalars":
            named = {prefix + key: values[key] for key in values}
            self._memory.points(step, named, {prefix + key: ranges[key] for key in ranges})
        if self._trackers:
            named = {prefix + key: values[key] for key in values}
            if self._holder == threading.get_ident():
                self._held.append((kind, step, named))
            else:
                self._tell_trackers(kind, step, named)
        if self._unreported:
            self._report()

    def _begin_trackers(self, step: int) -> None:
        own = copy.deepcopy(self._identity)
        info = JobInfo(
            id=own.id, workdir=self._workdir, config=own.config, step=step, members=own.members
        )
        reached = max(step, self.furthest)  # a start on trial may have written already
        logged = LoggedJobInfo(**vars(info), reached=reached, may_write=self._may_write)
        for tracker in self._trackers:
            self._tell(tracker, "begin", logged if self._reads_logs(tracker) else info)

    def _reads_logs(self, tracker: Writer) -> bool:
        return self._workdir is not None and can_read_logs(tracker)

    def _not_yet_logged(self, name: str, values: dict[str, float]) -> dict[str, float]:
        """A rewind leaves its own step, for which a killed start may have written these."""
        if name not in self._at_rewind and self._logs and self._thread:
            self._thread.flush()
            self._at_rewind[name] = scalars_at(self._logs / name, self._rewound_to)
        old = self._at_rewind.get(name, {})
        return {key: value for key, value in values.items() if repr(old.get(key)) != repr(value)}

    def _pass_on_held(self) -> None:
        held = self._held
        self._held = []
        for call in sorted(held, key=itemgetter(1)):
            self._tell_trackers(*call)

    def _open_files(self, logs: epath.Path, name: str) -> None:
        self._files[name] = [kind(logs / name) for kind in self._file_kinds]
        if self._earliest_rewind is not None:
            for file in self._files[name]:
                file.go_back(*self._earliest_rewind)
        if self._thread is None:
            self._thread = BackgroundWriter(
                self._store,
                name="jaxhooks-summaries",
                every_secs=files.system_of(logs).write_secs,
                # A start that has taken no step and written nothing must not store even its rewind.
                is_needed=lambda: self._is_confirmed or self.furthest >= 0,
                may_write=self._may_write,
            )

    def _all_files(self) -> list[FileWriter]:
        return [file for each in list(self._files.values()) for file in each]

    def _store(self) -> None:
        for buffer in (file.buffer for file in self._all_files()):
            if buffer.overflowed:
                problem = f"Summaries for {buffer.folder} piled up, and some were dropped."
                self._note(buffer.folder, problem)
            try:
                buffer.store()
            except Exception as error:
                self._note_storage_failure(f"{type(error).__name__}: {error}")

    def _tell_trackers(self, method: str, *args: Any) -> None:
        if self._on_trial:
            self._early_calls.append((method, *args))
            return
        for tracker in self._trackers:
            if method != "scalars" or not self._reads_logs(tracker):
                self._tell(tracker, method, *args)

    def _tell(self, tracker: Writer, method: str, *args: Any) -> None:
        try:
            getattr(tracker, method)(*args)
        except Exception as error:
            self._note(
                id(tracker),
                f"{type(tracker).__name__}.{method} failed ({type(error).__name__}: {error}). "
                "Training goes on, and so do calls to this writer.",
            )

    def _note_storage_failure(self, cause: str) -> None:
        self._note(
            self._logs,
            f"Could not write summaries to {self._logs} ({cause}). "
            "Training goes on, and writing is tried again while it does.",
        )

    def _note(self, culprit: object, problem: str) -> None:
        if culprit not in self._failed:
            self._failed.add(culprit)
            self._unreported.append(problem)

    def _report(self) -> None:
        # Not on the storing thread, which a filter that turns warnings into errors would end.
        while self._unreported:
            notice("summaries-failed", self._unreported.pop(0))


def _record(identity: Identity, workdir: epath.Path) -> None:
    try:
        identity.write(workdir)
        if identity.config:
            write_hyperparameters(workdir / "logs", identity.config)
    except Exception as error:
        notice("record-failed", f"Could not record the job's id and config in {workdir}: {error}")


def check_log_name(name: str) -> None:
    """Refuses a name that is not that of a folder under logs/."""
    if not isinstance(name, str) or {"", ".", ".."} & set(name.split("/")) or "\0" in name:
        raise ValueError(
            f"A writer's name is that of its folder under logs/, such as 'eval', but is {name!r}."
        )


class _NamedWriter(RangeWriter):
    """What hooks write to. Rewinding and closing are left to the engine."""

    def __init__(self, summaries: Summaries, name: str) -> None:
        self._summaries = summaries
        self._name = name

    def points(self, step: int, values: Mapping[str, Any], ranges: Ranges) -> None:
        self._write("scalars", step, values, ranges)

    def histograms(self, step: int, values: Mapping[str, Any]) -> None:
        self._write("histograms", step, values)

    def images(self, step: int, values: Mapping[str, Any]) -> None:
        self._write("images", step, values)

    def text(self, step: int, values: Mapping[str, str]) -> None:
        self._write("text", step, values)

    def flush(self) -> None:
        self._summaries.flush()

    def _write(
        self, kind: str, step: int, values: Mapping[str, Any], ranges: Ranges | None = None
    ) -> None:
        if type(step) is not int or step < 0:
            step = checks.whole_number(f"The step given to writer.{kind}", step, minimum=0)
        converted = in_plain_form(kind, values)
        if converted:
            self._summaries.write(self._name, kind, step, converted, ranges or {})


class HistoryWriter(RangeWriter):
    """The writer of a job with nowhere to write.

    Such a job must not pay or fail for what it does not keep.
    """

    def __init__(self, summaries: Summaries, name: str) -> None:
        self._checking = _NamedWriter(summaries, name)
        self._name = name

    def points(self, step: int, values: Mapping[str, Any], ranges: Ranges) -> None:
        try:
            self._checking.points(step, values, ranges)
        except (TypeError, ValueError) as error:
            notice(
                "metric-left-out",
                f"Some scalars are left out of the job's history. {error}",
                once=True,
                about=f"logs/{self._name}",
            )
