from collections.abc import Callable, Iterable
from typing import Any, Unpack

import numpy as np

from jaxhooks import checks
from jaxhooks.hooks.reporting import ReportingHook
from jaxhooks.hooks.window import Reduce
from jaxhooks.log import logger
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords


class LoggingTensorHook(ReportingHook):
    """Logs a line of metrics to the `jaxhooks` logger.

    Args:
        metrics: their names. By default, all.
        reduce: over the steps since the last line: "last", "mean", or a function of the rows.
        formatter: makes the whole line from a dict of the values.
    """

    def __init__(
        self,
        metrics: str | Iterable[str] | None = None,
        *,
        reduce: Reduce = "last",
        formatter: Callable[[dict[str, Any]], str] | None = None,
        **schedule: Unpack[ScheduleKeywords],
    ) -> None:
        super().__init__(metrics, reduce, Schedule(**schedule))
        if formatter is not None:
            checks.function("formatter", formatter)
        self._formatter = formatter

    def _report(self, ctx: Context, step: int, values: dict[str, Any]) -> None:
        if self._formatter is not None:
            logger.info("%s", self._formatter(values))
        else:
            listed = ", ".join(f"{name} = {_show(value)}" for name, value in values.items())
            logger.info("step %d: %s", step, listed)


def _show(value: Any) -> str:
    array = np.asarray(value)
    if array.ndim:
        return np.array2string(array, precision=4, threshold=20).replace("\n", "")
    return str(array) if array.dtype.kind in "biucUO" else str(float(f"{float(array):.6g}"))
