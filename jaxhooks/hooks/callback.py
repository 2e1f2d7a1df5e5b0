from collections.abc import Callable
from typing import Unpack

from jaxhooks import checks
from jaxhooks.engine.context import Context
from jaxhooks.engine.hook import Hook
from jaxhooks.engine.schedule import Schedule, ScheduleKeywords


class CallbackHook(Hook):
    """Calls `fn(ctx)` on a schedule, while the device waits at that step."""

    def __init__(
        self, fn: Callable[[Context], object], **schedule: Unpack[ScheduleKeywords]
    ) -> None:
        checks.function("fn", fn)
        self.schedule = Schedule(**schedule)
        self._fn = fn

    def at_pause(self, ctx: Context) -> None:
        self._fn(ctx)
