from collections.abc import Callable
from typing import Any

from jaxhooks import checks
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.hook import Hook


class FinalOpsHook(Hook):
    """Calls `fn(ctx)` on every process when training stops in order, after the last save.

    Attributes:
        value: what `fn` returned. None until then, and after an error or a signal.
    """

    def __init__(self, fn: Callable[[Context], Any]) -> None:
        checks.function("fn", fn)
        self._fn = fn
        self.value: Any = None

    def begin(self, ctx: Context) -> None:
        self.value = None

    def end(self, ctx: Context) -> None:
        self.value = self._fn(ctx)
