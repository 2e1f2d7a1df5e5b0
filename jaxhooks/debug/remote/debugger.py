"""A job's side of one debugger: what it wants, and what it has been told."""

import queue
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence

from jaxhooks.debug.remote.link import Connection, Link
from jaxhooks.debug.remote.wire import pb, to_listing
from jaxhooks.debug.watch.choice import Form, Selection, Watchable, matches
from jaxhooks.debug.watch.packing import Value, pack
from jaxhooks.log import logger


class Debugger:
    """Only the training thread uses it. Each connection starts afresh.

    Attributes:
        holding: it holds the job before a step.
        asked: what it wants to read there.
    """

    def __init__(
        self, link: Link, selection: Selection, every_steps: int, stopping: Callable[[], bool]
    ) -> None:
        self.link = link
        self._selection, self._every_steps, self._stopping = selection, every_steps, stopping
        self._start(None)

    def _start(self, connection: Connection | None) -> None:
        self.holding = False
        self.asked: pb.Read | None = None
        self.programs_listed = 0
        self._connection = connection
        self._plan = pb.Plan()
        self._watchables: dict[str, Watchable] = {}
        self._too_big: set[str] = set()
        self._resolve()

    @property
    def connected(self) -> bool:
        return self._connection is not None

    def listen(self, timeout: float = 0) -> None:
        """Acts on what the link has heard, and waits up to `timeout` if that is nothing."""
        connection = self.link.connection
        if connection is not None and connection.over:
            connection = None
        if connection is not self._connection:
            self._start(connection)
            if connection:
                logger.info("Connected to the debugger at %s.", self.link.address)
        while not self.link.troubles.empty():
            advice = "Training goes on, and keeps trying to connect."
            warnings.warn(f"{self.link.troubles.get()} {advice}", stacklevel=2)
        while connection and self.asked is None:
            try:
                self._obey(connection.orders.get(timeout > 0, timeout))
            except queue.Empty:
                break
            timeout = 0

    def _obey(self, order: pb.Order) -> None:
        if order.HasField("plan"):
            self._plan = order.plan
            self._resolve()
        elif order.HasField("read") and self.holding:
            self.asked = order.read
        elif order.release:
            self.holding = False

    def list_program(self, watchables: Sequence[Watchable], with_source: bool) -> None:
        self.programs_listed += 1
        self._watchables |= {item.name: item for item in watchables}
        self._resolve()
        self._send(pb.Report(listing=to_listing(watchables, with_source)))

    def _resolve(self) -> None:
        """Matches patterns to names, here and not at each step."""
        chosen = self._selection.choose(self._watchables.values())
        watches = {name: (form, self._every_steps) for name, form in chosen.items()}
        for watch in self._plan.watches:
            form: Form = "summary" if watch.summary else "value"
            watches |= dict.fromkeys(self._named(watch.pattern), (form, watch.every_steps))
        self._watches = {name: (form, every) for name, (form, every) in watches.items() if every}
        self._breaks = [name for text in self._plan.break_patterns for name in self._named(text)]

    def _named(self, pattern: str) -> list[str]:
        return [name for name in self._watchables if matches(pattern, name)]

    def next_step(self, first: int) -> int | None:
        """The first step from `first` on that it needs the device to wait before, if any."""
        plan = self._plan
        unresolved = self._selection or plan.watches or plan.break_patterns
        if self._breaks or (unresolved and self.connected and not self.programs_listed):
            return first
        steps = [first + -first % every for _, every in self._watches.values()]
        return min([*steps, *(max(first, step) for step in plan.break_steps)], default=None)

    def wanted(self, step: int, watchables: Iterable[Watchable]) -> dict[str, Form]:
        """What to send of `step`."""
        forms: dict[str, Form] = dict.fromkeys(self._breaks, "summary")
        forms |= {name: form for name, (form, every) in self._watches.items() if step % every == 0}
        return self._within_limit(forms, watchables)

    def requested(self, watchables: Iterable[Watchable]) -> dict[str, Form]:
        """What to send in answer to `asked`."""
        if self.asked is None:
            return {}
        form: Form = "summary" if self.asked.summary else "value"
        return self._within_limit(dict.fromkeys(self.asked.names, form), watchables)

    def _within_limit(
        self, forms: Mapping[str, Form], watchables: Iterable[Watchable]
    ) -> dict[str, Form]:
        fitting = {}
        for item in (item for item in watchables if item.name in forms):
            too_big = forms[item.name] == "value" and item.nbytes > self._plan.max_bytes
            fitting[item.name] = "summary" if too_big else forms[item.name]
            if too_big and item.name not in self._too_big:
                self._too_big.add(item.name)
                warnings.warn(
                    f"{item.name!r} has {item.nbytes:,} bytes, and the debugger at "
                    f"{self.link.address} takes {self._plan.max_bytes:,} at most, so it gets a "
                    "summary. Raise its max_bytes, or tap a slice.",
                    stacklevel=2,
                )
        return fitting

    def deliver(self, step: int, values: Mapping[str, Value], failure: str) -> None:
        """Sends what was `wanted`, and starts to hold the job if `step` is at a breakpoint."""
        if failure:
            self._watches, self._breaks = {}, []  # until its next plan
            warnings.warn(
                f"Step {step} could not be watched for the debugger at {self.link.address}, so "
                f"training goes on unwatched. {failure}",
                stacklevel=2,
            )
        due = any(other <= step for other in self._plan.break_steps)
        self.holding = due or any(name in values for name in self._breaks)
        if values or failure or self.holding:
            self._send_values(values, pb.Delivery(step=step, held=self.holding, failure=failure))
        if self.holding:
            logger.info("The debugger at %s holds the job before step %d.", self.link.address, step)

    def answer(self, step: int, values: Mapping[str, Value], failure: str) -> None:
        """Sends what was `requested`."""
        if self.asked is not None:
            self.asked = None
            self._send_values(values, pb.Delivery(step=step, answer=True, failure=failure))

    def _send_values(self, values: Mapping[str, Value], delivery: pb.Delivery) -> None:
        # A message each, so that the size limit is that of a value and not of a step.
        for name, value in values.items():
            self._send(pb.Report(value=pb.Value(name=name, **pack(value)._asdict())))
        self._send(pb.Report(delivery=delivery))

    def _send(self, report: pb.Report) -> None:
        if self._connection:
            self._connection.send(report, self._stopping)
