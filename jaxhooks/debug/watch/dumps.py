"""A folder of watched values: one zip file a step, with an index and a member a value."""

import contextlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Unpack
from zipfile import BadZipFile, ZipFile

from etils import epath

from jaxhooks import checks
from jaxhooks.debug.watch.choice import Selection, Watchable, WatchFn
from jaxhooks.debug.watch.instrument import REDUCTIONS, Instrument
from jaxhooks.debug.watch.packing import Packed, Value, pack, unpack
from jaxhooks.escaping import some_of
from jaxhooks.notices import notice
from jaxhooks.programs.tracing import StepCall
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords
from jaxhooks.protocol.views import Program
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import DamagedDocument, Format, check_size
from jaxhooks.workdir.paths import PathLike, resolve_path

_FORMAT = Format(1)
_INDEX = "index.json"
_writers: dict[str, "DumpHook"] = {}  # by folder


def write_dump(folder: epath.Path, step: int, values: Mapping[str, Value]) -> None:
    """Writes the step's file whole or not at all."""
    content, index = io.BytesIO(), {}
    with ZipFile(content, "w") as archive:
        # Members are numbered: a value's name never becomes a path, even if the file is unzipped.
        for number, (name, value) in enumerate(values.items()):
            dtype, shape, summary, data = pack(value)
            index[name] = {
                "member": str(number),
                "dtype": dtype,
                "shape": shape,
                "summary": summary,
            }
            archive.writestr(str(number), data)
        archive.writestr(_INDEX, _FORMAT.encode({"values": index}))
    files.write(folder / f"step-{step}.zip", content.getvalue())


def dumped_steps(folder: epath.Path) -> list[int]:
    found = (re.fullmatch(r"step-([1-9][0-9]*)\.zip", name) for name in files.sizes(folder))
    return sorted(int(match[1]) for match in found if match)


class DumpReader:
    """Reads what a `DumpHook` wrote to `folder`, also while the job runs."""

    def __init__(self, folder: PathLike) -> None:
        self._folder = resolve_path(folder, "folder")
        if not files.exists(self._folder):
            raise FileNotFoundError(
                f"There is no folder {self._folder}. Name the DumpHook's folder, which is "
                "WORKDIR/dumps unless it was given another."
            )

    def steps(self, name: str | None = None) -> list[int]:
        """The steps that were dumped, or those that have a value called `name`."""
        steps = dumped_steps(self._folder)
        return [step for step in steps if name is None or name in self.names(step)]

    def names(self, step: int | None = None) -> list[str]:
        """The names that `step` has, or that any step has."""
        if step is None:
            return list(dict.fromkeys(name for step in self.steps() for name in self.names(step)))
        with self._open(step) as (_, index):
            return list(index)

    def read(self, name: str, step: int) -> Value:
        """A NumPy array, or a `NumericSummary` if that is what was dumped."""
        with self._open(step) as (archive, index):
            if entry := index.get(name):
                data = archive.read(entry["member"])
                return unpack(Packed(entry["dtype"], entry["shape"], entry["summary"], data))
        raise KeyError(f"Step {step} has no value called {name!r}. It has {some_of(index)}.")

    @contextlib.contextmanager
    def _open(self, step: int) -> Iterator[tuple[ZipFile, dict[str, Any]]]:
        path = self._folder / f"step-{checks.whole_number('step', step)}.zip"
        if not files.exists(path):
            steps = self.steps()
            nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:2])
            raise KeyError(f"{self._folder} has no dump of step {step}. The nearest: {nearest}.")
        try:
            with path.open("rb") as file, ZipFile(file) as archive:
                check_size(archive.getinfo(_INDEX).file_size)
                yield archive, _FORMAT.decode(archive.read(_INDEX), path, dict)["values"]
        except (DamagedDocument, BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged ({error}). Delete it to read the other steps."
            ) from error


class DumpHook(Hook):
    """Writes chosen values of the scheduled steps to a folder, for a `DumpReader`.

    Each hook needs its own folder, and a step that runs again replaces its dump. `at_end` works
    only if the job stops at its `steps`, since a step is watched before it runs.

    Args:
        folder: local, or in a bucket. By default `dumps` in the workdir.
        watch: a regular expression for the names. By default all but operations are dumped,
            which only a pattern that begins with `ops` reaches.
        watch_fn: chooses in place of `watch`. It gets each `Watchable`, and returns whether to
            dump it, or "value" or "summary" to say how.
        summary: dump each value's `numeric_summary` in its place.
        operations: `watch_fn` gets every operation of the step too.
    """

    def __init__(
        self,
        folder: PathLike | None = None,
        *,
        watch: str | None = None,
        watch_fn: WatchFn | None = None,
        summary: bool = False,
        operations: bool = False,
        **schedule: Unpack[ScheduleKeywords],
    ) -> None:
        self.schedule = Schedule(**schedule)
        self._given = None if folder is None else resolve_path(folder, "folder")
        self.needs_workdir = folder is None
        given = Selection(watch, watch_fn, summary, operations)
        self._selection = given or Selection(".*", None, summary)

    def begin(self, ctx: Context) -> None:
        folder = self._given or (ctx.workdir and ctx.workdir / "dumps")
        assert folder is not None
        if _writers.setdefault(os.path.realpath(folder), self) is not self:
            raise ValueError(f"Two DumpHooks write to {folder}. Give each a folder of its own.")
        self._folder, self._instrument = folder, Instrument()
        self._checked = False
        if ctx.is_chief:
            folder.mkdir(parents=True, exist_ok=True)
            files.remove_drafts(folder, "step-*.zip")
            if (newest := max(dumped_steps(folder), default=0)) > ctx.step:
                notice(
                    "old-dumps",
                    f"{folder} has dumps up to step {newest} from an earlier start. Each stays "
                    "until its step is dumped again.",
                )
        self._ask_for_last_step(ctx)

    def on_compile(self, ctx: Context, program: Program) -> None:
        self._ask_for_last_step(ctx)  # a later hook's `begin` may have set it
        if not self._checked:
            self._checked = True
            self._selection.check(self._watchables(program.call))

    def before_step(self, ctx: Context, call: StepCall) -> None:
        forms = self._selection.choose(self._watchables(call))
        values = self._instrument.read(call, {name: REDUCTIONS[forms[name]] for name in forms})
        if ctx.is_chief and (self._given or ctx.owns_workdir):
            write_dump(self._folder, call.step, values)

    def close(self) -> None:
        for folder in [folder for folder, writer in _writers.items() if writer is self]:
            del _writers[folder]

    def _watchables(self, call: StepCall) -> list[Watchable]:
        return self._instrument.watchables(call, operations=self._selection.reaches_operations)

    def _ask_for_last_step(self, ctx: Context) -> None:
        """A step can be watched only before it runs, so `at_end` needs to know the last one."""
        if self.schedule and self.schedule.at_end and ctx.last_step and ctx.last_step > ctx.step:
            ctx.pause_before(ctx.last_step)
