"""Writes the values that a server receives as dumps, for a `DumpReader`."""

from collections.abc import Mapping

from etils import epath

from jaxhooks.debug.remote.job import Job
from jaxhooks.debug.summary import NumericSummary
from jaxhooks.debug.watch.dumps import dumped_steps, write_dump
from jaxhooks.debug.watch.packing import Value
from jaxhooks.notices import notice
from jaxhooks.workdir import files
from jaxhooks.workdir.paths import PathLike, resolve_path


class ReceivedDumps:
    """The first job gets the folder itself, and others the folders job-2, job-3 and so on in it."""

    def __init__(self, folder: PathLike) -> None:
        self._root = resolve_path(folder, "dump")
        self._owners: list[Job] = []  # of each folder
        self._newest: dict[int, tuple[int, dict[str, Value]]] = {}  # by folder, a step's values

    def prepare(self) -> None:
        """Raises unless it can write there without replacing anything."""
        self._root.mkdir(parents=True, exist_ok=True)
        taken = [x for x in files.subfolders(self._root) if x.startswith("job-")]
        if taken or dumped_steps(self._root):
            raise ValueError(
                f"{self._root} has dumps already, and new ones would replace those of the same "
                "steps. Name another folder."
            )

    def join(self, job: Job) -> None:
        """A job that comes back under the same name goes on in its folder."""
        for place, owner in enumerate(self._owners):
            if owner.name == job.name and not owner.connected:
                self._owners[place] = job
                return
        self._owners.append(job)

    def folder_of(self, job: Job) -> epath.Path:
        place = self._owners.index(job)
        return self._root / f"job-{place + 1}" if place else self._root

    def add(self, job: Job, step: int, values: Mapping[str, Value]) -> None:
        """A step's file grows by what is read there. No summary replaces a whole value."""
        if not values:
            return
        place = self._owners.index(job)
        newest, kept = self._newest.get(place, (0, {}))
        if newest != step:
            kept = {}
        for name, value in values.items():
            if not isinstance(value, NumericSummary) or name not in kept:
                kept[name] = value
        self._newest[place] = step, kept
        try:
            write_dump(self.folder_of(job), step, kept)
        except OSError as error:
            notice(
                "record-failed",
                f"Could not dump step {step} in {self.folder_of(job)}: {error}",
                once=True,
                about=str(self._root),
                on_every_process=True,
            )
