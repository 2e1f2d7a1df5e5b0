from collections.abc import Callable
from typing import Unpack

from jaxhooks import checks
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.hook import Hook
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords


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
