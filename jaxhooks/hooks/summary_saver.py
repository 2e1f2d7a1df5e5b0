from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np

from jaxhooks.hooks.reporting import ReportingHook
from jaxhooks.hooks.window import Reduce
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords


class SummarySaverHook(ReportingHook):
    """Writes metrics to `ctx.writer`: single numbers as curves, and arrays as histograms.

    Args:
        metrics: their names. By default, all.
        reduce: over the steps since the last point: "last", "mean", or a function of the rows.
    """

    needs_workdir = True

    def __init__(
        self,
        metrics: str | Iterable[str] | None = None,
        *,
        reduce: Reduce = "last",
        **schedule: Unpack[ScheduleKeywords],
    ) -> None:
        super().__init__(metrics, reduce, Schedule(**schedule))

    def _report(self, ctx: Context, step: int, values: dict[str, Any]) -> None:
        scalars, arrays = {}, {}
        for name, value in values.items():
            array = np.asarray(value)
            if array.dtype.kind == "c":
                array = np.abs(array)
            if array.size == 1:
                scalars[name] = float(array.item())
            else:
                arrays[name] = array
        writer = ctx.writer
        writer.scalars(step, scalars)
        if arrays:
            writer.histograms(step, arrays)
