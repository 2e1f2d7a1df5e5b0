"""Sends what hooks write to the workdir's logs and to the user's trackers."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath

from jaxhooks import checks
from jaxhooks.periodic import PeriodicThread
from jaxhooks.summaries import conversion
from jaxhooks.summaries.buffers import LogBuffer
from jaxhooks.summaries.writer import Writer
from jaxhooks.workdir.files import is_remote

LOCAL_EVERY_SECS = 1.0
REMOTE_EVERY_SECS = 5.0


class Summaries:
    """The writers of one job. A failing file or tracker is a warning, once, and is tried again."""

    def __init__(self, workdir: epath.Path | None, trackers: Sequence[Writer]) -> None:
        if not isinstance(trackers, Sequence) or not all(isinstance(t, Writer) for t in trackers):
            raise TypeError(
                f"writers must be a list of jaxhooks.Writer objects, but is {trackers!r}. "
                "Subclass jaxhooks.Writer, and pass writers=[YourWriter()]."
            )
        self._logs = None
        if workdir is not None:
            # tensorboardX is slow to import: not without a workdir, and not while steps run.
            from jaxhooks.summaries.log_files import LogFiles

            self._logs, self._make_files = workdir / "logs", LogFiles
        self._trackers = tuple(trackers)
        self._writers: dict[str, Writer] = {}
        self._files: dict[str, Writer] = {}
        self._spools: list[LogBuffer] = []
        self._thread: PeriodicThread | None = None
        self._earliest_rewind: int | None = None
        self._failed: set[object] = set()
        self._unreported: list[str] = []

    def writer(self, name: str) -> Writer:
        """The writer of `logs/<name>`. Trackers get names other than "train" as a prefix."""
        check_log_name(name)
        if name not in self._writers:
            if self._logs is not None:
                self._open_files(self._logs, name)
            wanted = self._files or self._trackers
            self._writers[name] = _NamedWriter(self, name) if wanted else Writer()
        return self._writers[name]

    def rewind(self, step: int) -> None:
        """Forgets what came after `step`, also in the logs that this job opens later."""
        if self._earliest_rewind is None or step < self._earliest_rewind:
            self._earliest_rewind = step
        for files in self._files.values():
            files.rewind(step)
        self._tell_trackers("rewind", step)
        self._report()

    def flush(self) -> None:
        """Returns when all is stored, or storage has failed or taken too long."""
        if self._thread and not self._thread.flush():
            self._note_storage_failure("storage does not answer")
        self._tell_trackers("flush")
        self._report()

    def close(self) -> None:
        if self._thread and not self._thread.close():
            self._note_storage_failure("storage does not answer")
        self._tell_trackers("flush")
        self._tell_trackers("close")
        self._thread, self._trackers = None, ()
        self._report()

    def write(self, name: str, kind: str, step: int, values: dict[str, Any]) -> None:
        """Passes checked values to the method `kind` of the files and of each tracker."""
        if self._files:
            getattr(self._files[name], kind)(step, values)
        if self._trackers:
            prefix = "" if name == "train" else f"{name}/"
            self._tell_trackers(kind, step, {prefix + key: values[key] for key in values})
        if self._unreported:
            self._report()

    def _open_files(self, logs: epath.Path, name: str) -> None:
        files = self._files[name] = self._make_files(logs / name)
        if self._earliest_rewind is not None:
            files.rewind(self._earliest_rewind)
        self._spools += files.spools
        if self._thread is None:
            every_secs = REMOTE_EVERY_SECS if is_remote(logs) else LOCAL_EVERY_SECS
            self._thread = PeriodicThread(self._store, every_secs, "jaxhooks-summaries")

    def _store(self) -> None:
        for spool in self._spools:
            if spool.overflowed:
                problem = f"Summaries for {spool.folder} piled up, and some were dropped."
                self._note(spool.folder, problem)
            try:
                spool.store()
            except Exception as error:
                self._note_storage_failure(f"{type(error).__name__}: {error}")

    def _tell_trackers(self, method: str, *args: Any) -> None:
        for tracker in self._trackers:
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
        # Not on the courier's thread, which a filter that turns warnings into errors would end.
        while self._unreported:
            warnings.warn(self._unreported.pop(0), stacklevel=2)


def check_log_name(name: str) -> None:
    """Refuses a name that is not that of a folder under logs/."""
    if not isinstance(name, str) or {"", ".", ".."} & set(name.split("/")) or "\0" in name:
        raise ValueError(
            f"A writer's name is that of its folder under logs/, such as 'eval', but is {name!r}."
        )


class _NamedWriter(Writer):
    """What hooks write to. Rewinding and closing are left to the engine."""

    def __init__(self, summaries: Summaries, name: str) -> None:
        self._summaries = summaries
        self._name = name

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        self._write("scalars", step, values, conversion.as_scalar)

    def histograms(self, step: int, values: Mapping[str, Any]) -> None:
        self._write("histograms", step, values, conversion.as_histogram)

    def images(self, step: int, values: Mapping[str, Any]) -> None:
        self._write("images", step, values, conversion.as_image)

    def text(self, step: int, values: Mapping[str, str]) -> None:
        self._write("text", step, values, conversion.as_text)

    def flush(self) -> None:
        self._summaries.flush()

    def _write(
        self, kind: str, step: int, values: Mapping[str, Any], convert: Callable[[str, Any], Any]
    ) -> None:
        if type(step) is not int or step < 0:
            step = checks.whole_number(f"The step given to writer.{kind}", step, minimum=0)
        if converted := conversion.convert_all(values, convert):
            self._summaries.write(self._name, kind, step, converted)
