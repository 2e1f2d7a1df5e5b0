"""What is sent to a tracker, and what the sender needs of the tracker's client."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, Protocol

from jaxhooks.errors import summary_of
from jaxhooks.notices import notice

VALUES_AT_ONCE = 1000  # as many as MLflow takes in one request


class Call(NamedTuple):
    """Values to send. `kind` is "config", or the name of a writer's method such as "scalars"."""

    kind: str
    step: int
    values: Mapping[str, Any]
    time: float

    def split(self) -> Iterator["Call"]:
        """The same values, in calls of at most `VALUES_AT_ONCE`."""
        items = iter(self.values.items())
        for _ in range(0, len(self.values), VALUES_AT_ONCE):
            yield self._replace(values=dict(islice(items, VALUES_AT_ONCE)))


class TrackedRun(Protocol):
    """A tracker's run, which is open.

    Each method may block. One that raises is called again later, so it must not raise for a value
    that the tracker will never take.

    Attributes:
        place: tells it from the job's runs in other projects or on other servers.
        rows: grows by one with each call of scalars that it takes, and may grow with media.
        buffers: whether a kill may lose the latest rows, unless the run was finished.
        receipt: what a later start must give to `is_another_run` and `stored_rows`.
    """

    place: str
    rows: int
    buffers: bool
    receipt: str | None

    def is_another_run(self, receipt: str | None) -> bool:
        """Whether it has nothing of the earlier starts, though it has their `place`."""

    def stored_rows(self, receipt: str | None) -> int:
        """How far the `rows` of an earlier start got, counting only those that were stored."""

    def send_config(self, call: Call) -> None: ...
    def send_scalars(self, calls: list[Call]) -> None: ...
    def send_media(self, call: Call) -> None: ...
    def finish(self, reason: str) -> None: ...


def tell_of_refusal(writer: str, name: str, error: Exception) -> None:
    """Gives a notice of the first value that a writer's tracker refuses for good."""
    notice(
        "tracker-failed",
        f"{writer} leaves out what its tracker refuses, such as {name!r} ({summary_of(error)}). "
        "Training goes on.",
        once=True,
        about=f"{writer}/refusal",
    )
