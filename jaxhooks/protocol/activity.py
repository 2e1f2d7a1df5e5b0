"""What the training thread is doing, and where its time has gone."""

from collections.abc import Callable
from typing import Literal, get_args

Kind = Literal["starting", "compiling", "stepping", "data", "saving", "hooks", "caller"]


class Activity:
    """Splits wall time by kind. Other threads may read it.

    Attributes:
        kind: what the thread does now. Waiting for a batch is "data" only if the device is idle.
        detail: the same in words, such as "EvalHook.at_pause".
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.kind: Kind = "starting"
        self.detail = "restoring and placing the state"
        self._clock = clock
        self._since = clock()
        self._seconds: dict[Kind, float] = dict.fromkeys(get_args(Kind), 0.0)
        self._outer: list[tuple[Kind, str]] = []

    def seconds(self) -> dict[Kind, float]:
        """The time spent on each kind since this start."""
        seconds = dict(self._seconds)
        seconds[self.kind] += self._clock() - self._since
        return seconds

    def switch(self, kind: Kind, detail: str) -> None:
        if kind != self.kind:
            now = self._clock()
            self._seconds[self.kind] += now - self._since
            self.kind, self._since = kind, now
        self.detail = detail

    def __call__(self, kind: Kind, detail: str) -> "Activity":
        """Switches for the length of a `with` block."""
        self._outer.append((self.kind, self.detail))
        self.switch(kind, detail)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.switch(*self._outer.pop())
