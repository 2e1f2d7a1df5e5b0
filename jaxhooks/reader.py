"""Reads a job's workdir, for `history`, `status`, `compare`, `replay` and the report.

It changes nothing, so it is safe beside a running job. It imports no JAX, so it starts fast and
never takes an accelerator.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from etils import epath

from jaxhooks.checkpointing.folders import CheckpointFolders, step_of
from jaxhooks.checkpointing.manifest import Manifest, record_in
from jaxhooks.checkpointing.thinned import THINNED, ThinnedFolders, members_in
from jaxhooks.errors import CheckpointChanging, CheckpointError, DamagedCheckpointError
from jaxhooks.escaping import some_of
from jaxhooks.notices import Notice
from jaxhooks.summaries.json_lines import Point, last_metrics, log_names
from jaxhooks.summaries.reading import Logs, read_logs
from jaxhooks.summaries.series import History
from jaxhooks.workdir import files, traces
from jaxhooks.workdir.claims import trainer_is_live
from jaxhooks.workdir.commands import Command, accepted, in_force
from jaxhooks.workdir.failure_reports import NAN, SPIKES, read_reports
from jaxhooks.workdir.goodput import Goodput, read_goodput
from jaxhooks.workdir.holds import Hold, read_hold
from jaxhooks.workdir.identity import Identity
from jaxhooks.workdir.last_steps import LastSteps, read_last_steps
from jaxhooks.workdir.lock import Start, last_start
from jaxhooks.workdir.notice_file import read_notices
from jaxhooks.workdir.paths import PathLike, resolve_path

T = TypeVar("T")
Verify = Callable[[epath.Path, Manifest], None]  # raises if a checkpoint's arrays are damaged


def history(workdir: PathLike, *, member: int | None = None) -> History:
    """The curves of the job in `workdir`, through all its resumes and without what was undone.

    Those of logs/train have the metrics' names, and the others a prefix, as in "eval/loss".
    With `member` they are that member's own, as a job of its own would have them.
    It changes nothing, so it is safe beside a running job.

    Examples:
        >>> def step(count, batch):
        ...     return count + 1, {"loss": 1 / (count + 1)}
        >>> result = jh.train(step, 0, None, steps=200, workdir="run")
        >>> loss = jh.history("run")["loss"]
        >>> int(loss.steps[-1]), round(float(loss.values[-1]), 3)
        (200, 0.005)
    """
    whole = WorkdirReader(workdir).history
    return whole if member is None else whole.member(member)


@dataclass(frozen=True)
class FolderHealth:
    """The condition of one folder in `checkpoints/`.

    `health` is "complete" (every file is there), "verified" (and the checksums hold), "damaged",
    "unreadable" (a newer format), "unfinished" (being saved, or cut short) or "set aside".
    `members` are those of a thinned checkpoint, and None for any other.
    """

    folder: str
    step: int
    health: str
    bytes: int
    detail: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    members: list[int] | None = None


class _ReadOnce(Generic[T]):
    """A `cached_property` without the lock that all instances share in Python 3.11."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read = read

    def __get__(self, reader: object, owner: type) -> T:
        value = self._read(reader)
        setattr(reader, self._read.__name__, value)
        return value


class WorkdirReader:
    """One workdir. Each part is read when it is first asked for, and stays as it was then."""

    def __init__(self, workdir: PathLike) -> None:
        self.path = resolve_path(workdir)
        self._folders = CheckpointFolders(self.path)
        self._thinned = ThinnedFolders(self._folders.root)

    @_ReadOnce
    def start(self) -> Start | None:
        """The job's last start, and how that ended."""
        return last_start(self.path)

    @_ReadOnce
    def is_running(self) -> bool | None:
        """Whether a trainer has the workdir, or None if the storage cannot tell."""
        return trainer_is_live(self.path)

    @_ReadOnce
    def hold(self) -> Hold | None:
        """Where the running job is held, if it is."""
        if self.start is None or self.start.reason is not None:
            return None
        return read_hold(self.path, self.start.started_at)

    @_ReadOnce
    def identity(self) -> Identity | None:
        return Identity.read(self.path)

    @_ReadOnce
    def goodput(self) -> Goodput | None:
        return read_goodput(self.path)

    @_ReadOnce
    def notices(self) -> tuple[Notice, ...]:
        return read_notices(self.path)

    @_ReadOnce
    def commands(self) -> list[Command]:
        """Those of `jaxhooks set`, `save` and `stop` that are in force, by step."""
        found = accepted(self.path)
        commands = [in_force(command, found) for command in found]
        return [each for each in commands if each.values or each.action != "set"]

    @_ReadOnce
    def logs(self) -> Logs:
        return read_logs(self.path)

    @_ReadOnce
    def history(self) -> History:
        """The job's curves. Raises `FileNotFoundError` if no job has run here."""
        series = self.logs.series
        if self.identity:
            return History(series, self.identity.config, self.identity.members)
        if not (series or self.start):
            raise no_job_error(self.path)
        return History(series, {})

    @_ReadOnce
    def last_steps(self) -> LastSteps | None:
        """What the last start had not yet summarised, if it has ended early."""
        return read_last_steps(self.path, self.start.started_at) if self.start else None

    @_ReadOnce
    def newest_trace(self) -> epath.Path | None:
        """The timeline of the profiler's trace of the latest step."""
        timelines = [timeline for timeline, _ in traces.timelines(self.path)]
        return max(timelines, key=traces.step_of_timeline, default=None)

    @_ReadOnce
    def costs(self) -> traces.StoredCosts | None:
        """The time and memory by line that came with the newest trace."""
        return traces.read_costs(self.path, self.newest_trace) if self.newest_trace else None

    @_ReadOnce
    def failure_reports(self) -> dict[str, list[str]]:
        """Under "nan" and "spikes", the reports that are kept with such steps."""
        return {folder: read_reports(self.path, folder) for folder in (NAN, SPIKES)}

    @_ReadOnce
    def last_metrics(self) -> dict[str, dict[str, Point]]:
        """By log, the latest point of each curve. Only the logs' ends are read."""
        return {log: last_metrics(self.path, log) for log in log_names(self.path)}

    @_ReadOnce
    def checkpoints(self) -> dict[int, Manifest]:
        """The complete checkpoints by step, oldest first."""
        return {each.step: each for each in self._folders.complete(self._folders.steps())}

    @_ReadOnce
    def record(self) -> dict[str, Any]:
        """The newest checkpoint's record as it is stored, or an empty one."""
        return self._folders.newest_record(self._folders.steps())

    def record_at(self, step: int) -> dict[str, Any]:
        """The record of that step's checkpoint, or an empty one."""
        if step in self.checkpoints:
            with suppress(DamagedCheckpointError):  # a trainer may have deleted it since
                return record_in(self._folders.folder(step), self.checkpoints[step])
        return {}

    def examine(self, verify: Verify | None = None) -> list[FolderHealth]:
        """The health of each folder in `checkpoints/`, by step."""
        folders = self._folders
        found = [self._examine(step, verify) for step in folders.steps()]
        for step, sizes in self._thinned.listing().items():
            found.append(
                self._examine_thinned(step, sum(sizes.values()), reads_states=bool(verify))
            )
        others = {folders.staging(step).name: "unfinished" for step in folders.steps(".saving")}
        others |= dict.fromkeys(folders.set_aside_names(), "set aside")
        for name, health in others.items():
            found.append(FolderHealth(name, step_of(name), health, _size(folders.root / name)))
        return sorted(filter(None, found), key=lambda finding: (finding.step, finding.folder))

    def _examine(self, step: int, verify: Verify | None) -> FolderHealth | None:
        folder = self._folders.folder(step)

        def checked(manifest: Manifest) -> Manifest:
            if verify:
                verify(folder, manifest)
            return manifest

        try:
            manifest = self._folders.read_beside_trainer(step, checked)
        except CheckpointError as error:
            health = "damaged" if isinstance(error, DamagedCheckpointError) else "unreadable"
            return FolderHealth(folder.name, step, health, _size(folder), detail=str(error))
        except CheckpointChanging:
            return None
        size = sum(file.size for file in manifest.files.values())
        health = "verified" if verify else "complete"
        detail = "a recovery save" if manifest.is_recovery else ""
        return FolderHealth(
            folder.name, step, health, size, detail=detail, metrics=manifest.metrics
        )

    def _examine_thinned(self, step: int, size: int, *, reads_states: bool) -> FolderHealth:
        name = f"{THINNED}/{step}"
        try:
            manifest = self._thinned.check(step, reads_states=reads_states)
        except CheckpointError as error:
            health = "damaged" if isinstance(error, DamagedCheckpointError) else "unreadable"
            return FolderHealth(name, step, health, size, detail=str(error))
        if manifest is None:
            return FolderHealth(name, step, "unfinished", size)
        members = members_in(manifest)
        return FolderHealth(
            name,
            step,
            "verified" if reads_states else "complete",
            size,
            detail=f"only member{'s' * (len(members) > 1)} {some_of(map(str, members))}",
            metrics=manifest.metrics,
            members=members,
        )


def _size(folder: epath.Path) -> int:
    return sum(files.sizes(folder).values())


def no_job_error(folder: epath.Path) -> FileNotFoundError:
    """For a folder that is no workdir. It names one that the user may have meant."""
    if not files.exists(folder):
        return FileNotFoundError(f"There is no folder {folder}. Give the workdir of a job.")
    near = _workdir_near(folder) if files.system_of(folder).reads_are_cheap else None
    example = f", such as {near}" if near else ""
    return FileNotFoundError(f"No job has run in {folder}. Give the workdir of a job{example}.")


def _workdir_near(folder: epath.Path) -> epath.Path | None:
    """The workdir that holds `folder`, or else the first that it holds, if any."""
    for other in (folder.parent, *sorted(folder.iterdir())):
        with suppress(OSError):  # a file, or another user's folder
            if last_start(other):
                return other
    return None
