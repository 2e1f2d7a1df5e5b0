from collections.abc import Callable, Mapping
from typing import Any

from jaxhooks import checks
from jaxhooks.protocol.hook import Hook


class FeedFnHook(Hook):
    """Passes the dict `feed_fn(step)` to the step function as keywords. The first step is 1.

    New values cause no compilation and no pause, but must keep their shapes and dtypes. `feed_fn`
    may be asked about a step early or again, so its answer should depend on the step alone.
    """

    def __init__(self, feed_fn: Callable[[int], Mapping[str, Any] | None]) -> None:
        checks.function("feed_fn", feed_fn)
        self._feed_fn = feed_fn

    def feed(self, step: int) -> Mapping[str, Any] | None:
        return self._feed_fn(step)
