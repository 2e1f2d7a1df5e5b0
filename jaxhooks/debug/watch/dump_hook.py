"""The hook that writes watched values to a folder."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Unpack

from jaxhooks.debug.watch.choice import Selection, WatchFn
from jaxhooks.debug.watch.dumps import dumped_steps, write_dump
from jaxhooks.debug.watch.instrument import REDUCTIONS, Instrument
from jaxhooks.log import logger
from jaxhooks.protocol.hook import Hook
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords
from jaxhooks.workdir.paths import resolve_path

if TYPE_CHECKING:
    from jaxhooks.programs.program import Program
    from jaxhooks.programs.signature import StepCall
    from jaxhooks.protocol.context import Context

_writers: dict[str, DumpHook] = {}  # by folder


class DumpHook(Hook):
    """Writes chosen values of the scheduled steps to a folder, for a `DumpReader`.

    Args:
        folder: local or gs://. By default `dumps` in the workdir.
        watch: a regular expression for the names. By default all are dumped.
        watch_fn: chooses in place of `watch`. It gets each `Watchable`, and returns whether to
            dump it, or "value" or "summary" to say how.
        summary: dump each value's `numeric_summary` in its place.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        watch: str | None = None,
        watch_fn: WatchFn | None = None,
        summary: bool = False,
        **schedule: Unpack[ScheduleKeywords],
    ) -> None:
        self.schedule = Schedule(**schedule)
        self._given = None if folder is None else resolve_path(folder, "folder")
        self.needs_workdir = folder is None
        self._selection = Selection(watch, watch_fn, summary) or Selection(".*", None, summary)

    def begin(self, ctx: Context) -> None:
        folder = self._given or (ctx.workdir and ctx.workdir / "dumps")
        assert folder is not None
        if _writers.setdefault(os.path.realpath(folder), self) is not self:
            raise ValueError(f"Two DumpHooks write to {folder}. Give each a folder of its own.")
        self._folder, self._instrument = folder, Instrument()
        self._checked = False
        if ctx.is_chief:
            folder.mkdir(parents=True, exist_ok=True)
            if (newest := max(dumped_steps(folder), default=0)) > ctx.step:
                logger.warning(
                    "%s has dumps up to step %d from an earlier start. "
                    "Each stays until its step is dumped again.",
                    *(folder, newest),
                )
        self._ask_for_last_step(ctx)

    def on_compile(self, ctx: Context, program: Program) -> None:
        self._ask_for_last_step(ctx)  # a later hook's `begin` may have set it
        if not self._checked:
            self._checked = True
            self._selection.check(self._instrument.watchables(program.call))

    def before_step(self, ctx: Context, call: StepCall) -> None:
        forms = self._selection.choose(self._instrument.watchables(call))
        values = self._instrument.read(call, {name: REDUCTIONS[forms[name]] for name in forms})
        if ctx.is_chief:
            write_dump(self._folder, call.step, values)

    def close(self) -> None:
        for folder in [folder for folder, writer in _writers.items() if writer is self]:
            del _writers[folder]

    def _ask_for_last_step(self, ctx: Context) -> None:
        """A step can be watched only before it runs, so `at_end` needs to know the last one."""
        if self.schedule and self.schedule.at_end and ctx.last_step and ctx.last_step > ctx.step:
            ctx.pause_before(ctx.last_step)
