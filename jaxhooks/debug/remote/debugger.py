"""A job's side of one debugger: the connection, what it wants, and what it has been told."""

import contextlib
import queue
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from jaxhooks.debug.remote.proofs import JobProof, Metadata
from jaxhooks.debug.remote.wire import KEEPALIVE, METHOD, SERVICE, grpc, pb, to_listing
from jaxhooks.debug.watch.choice import Form, Selection, Watchable, matches, reaches_operations
from jaxhooks.debug.watch.packing import Value, pack
from jaxhooks.log import logger
from jaxhooks.notices import notice

_RETRY_SECS = 0.5
_TICK_SECS = 0.2
_FLUSH_SECS = 30
_LISTED_AT_ONCE = 5000  # operations, so that a message stays below the server's limit
_OPTIONS = [
    *KEEPALIVE,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or each try would inherit the last one's back-off
]
_UNPROVEN = "it has not proved that it has this job's token, so it is sent nothing"


def parse_addresses(addresses: Any) -> list[str]:
    """One address or several, each as `host:port`."""
    listed = addresses if isinstance(addresses, list | tuple) else [addresses]
    parsed: list[str] = []
    for address in listed:
        if not isinstance(address, str):
            raise TypeError(
                f"addresses must be a 'host:port' string or a list of them, but got {address!r}."
            )
        match = re.fullmatch(r"(?:grpc://)?((?:[\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5}))", address)
        if not match or not 0 < int(match[2]) < 2**16:
            raise ValueError(
                f"{address!r} is not a debugger's address. Write host:port or grpc://host:port, "
                "such as 'localhost:6064'."
            )
        if match[1] in parsed:
            raise ValueError(f"The address {match[1]} is given twice. Give it once.")
        parsed.append(match[1])
    if not parsed:
        raise ValueError("addresses is empty. Give at least one, such as 'localhost:6064'.")
    return parsed


class Connection:
    """One call to the server, from its first order until either side ends it."""

    def __init__(self) -> None:
        self.orders: queue.SimpleQueue[pb.Order] = queue.SimpleQueue()
        self.reports: queue.Queue[pb.Report | None] = queue.Queue(maxsize=8)
        self.over = False
        self.is_trusted: Future[bool] = Future()  # whether the server may be told anything

    def send(self, report: pb.Report, give_up: Callable[[], bool]) -> None:
        """Queues `report`. A server that is behind slows the job, so that no value is lost."""
        while not self.over:
            try:
                return self.reports.put(report, timeout=_TICK_SECS)
            except queue.Full:
                if give_up():
                    return


class Link:
    """Dials `address` until it answers, and again whenever it is lost.

    Attributes:
        connection: the latest one that the server has accepted.
        troubles: what the user should be warned of.
        tried: set once the first try has succeeded or failed.
        steps_done: reported to the server when there is nothing else to say.
    """

    def __init__(self, address: str, token: bytes, name: str, steps_done: int) -> None:
        self.address, self.steps_done = address, steps_done
        self.connection: Connection | None = None
        self.troubles: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.tried = threading.Event()
        self._token, self._name = token, name
        self._closing = threading.Event()
        self._call: Any = None
        self._thread = threading.Thread(target=self._dial, name="jaxhooks-debug", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Returns once the server has taken all reports, or has failed to in good time."""
        self._closing.set()
        if self.connection and not self.connection.over:
            with contextlib.suppress(queue.Full):
                self.connection.reports.put_nowait(None)  # wakes the sender
            self._thread.join(_FLUSH_SECS)
            if self._thread.is_alive():
                notice(
                    "watch-incomplete",
                    f"The debugger at {self.address} is too slow to get the last values.",
                )
        if self._call:
            self._call.cancel()
        self._thread.join(_FLUSH_SECS)

    def _dial(self) -> None:
        refusal = None
        while not self._closing.is_set():
            connection = Connection()
            code, detail = self._talk(connection)
            if self.connection is connection:
                refusal = None
                self.troubles.put(f"Lost the debugger at {self.address} ({detail}).")
            elif code not in (grpc.StatusCode.UNAVAILABLE, refusal):
                refusal = code
                what = "is not trusted" if detail is _UNPROVEN else "refused this job"
                self.troubles.put(f"The debugger at {self.address} {what} ({detail}).")
            connection.over = True
            self.tried.set()
            self._closing.wait(_RETRY_SECS)

    def _talk(self, connection: Connection) -> tuple[Any, str]:
        """Runs a connection to its end, and says how it ended."""
        with grpc.insecure_channel(f"dns:///{self.address}", _OPTIONS) as channel:
            attach = channel.stream_stream(
                f"/{SERVICE}/{METHOD}", pb.Report.SerializeToString, pb.Order.FromString
            )
            proof = None
            if self._token:
                knock = self._open(attach, iter(()), [])
                with contextlib.suppress(grpc.RpcError):
                    next(knock, None)
                knock.cancel()  # in case it was not turned away
                proof = JobProof(self._token, knock.trailing_metadata())
                if not proof.is_asked_for:
                    return _why_unproven(knock)
            call = self._open(attach, self._reports(connection), proof.metadata if proof else [])
            is_trusted = proof is None or proof.is_matched_by(call.initial_metadata())
            connection.is_trusted.set_result(is_trusted)
            with contextlib.suppress(grpc.RpcError):
                for order in call:
                    if not is_trusted:
                        call.cancel()
                        break
                    connection.orders.put(order)
                    self.connection = connection
                    self.tried.set()
            return (call.code(), call.details()) if is_trusted else _why_unproven(call)

    def _open(self, attach: Any, reports: Iterator[pb.Report], metadata: Metadata) -> Any:
        """A call that `close` can end."""
        self._call = attach(reports, metadata=metadata)
        if self._closing.is_set():
            self._call.cancel()
        return self._call

    def _reports(self, connection: Connection) -> Iterator[pb.Report]:
        if not connection.is_trusted.result():
            return
        told = self.steps_done
        yield pb.Report(hello=pb.Hello(name=self._name, steps_done=told))
        while not connection.over:
            last = self._closing.is_set() and connection.reports.empty()
            try:
                if report := connection.reports.get(not last, _TICK_SECS):
                    yield report
            except queue.Empty:
                if told != self.steps_done:
                    told = self.steps_done
                    yield pb.Report(steps_done=told)
                if last:
                    return


def _why_unproven(call: Any) -> tuple[Any, str]:
    """How a call ended that brought no proof of the token."""
    codes = grpc.StatusCode
    if call.code() in (codes.UNAVAILABLE, codes.UNAUTHENTICATED, codes.RESOURCE_EXHAUSTED):
        return call.code(), call.details()
    return codes.PERMISSION_DENIED, _UNPROVEN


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
            notice("debugger-failed", f"{self.link.troubles.get()} {advice}")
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
        operations = [item for item in watchables if item.operation]
        while len(operations) > _LISTED_AT_ONCE:
            self._send(pb.Report(listing=to_listing(operations[:_LISTED_AT_ONCE], with_source)))
            del operations[:_LISTED_AT_ONCE]
        others = [item for item in watchables if not item.operation]
        self._send(pb.Report(listing=to_listing(others + operations, with_source)))

    def _resolve(self) -> None:
        """Matches patterns to names, here and not at each step."""
        chosen = self._selection.choose(self._watchables.values())
        watches = {name: (form, self._every_steps) for name, form in chosen.items()}
        for watch in self._plan.watches:
            form: Form = "summary" if watch.summary else "value"
            names = self._named(watch.pattern)
            if watch.pattern == ".*" and not watch.every_steps:
                names = [*watches]  # operations too
            watches |= dict.fromkeys(names, (form, watch.every_steps))
        self._watches = {name: (form, every) for name, (form, every) in watches.items() if every}
        self._breaks = [name for text in self._plan.break_patterns for name in self._named(text)]

    def _named(self, pattern: str) -> list[str]:
        items = self._watchables.values()
        reached = (each for each in items if reaches_operations(pattern) or not each.operation)
        return [item.name for item in reached if matches(pattern, item.name)]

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

    def requested(self, watchables: Iterable[Watchable]) -> tuple[dict[str, Form], str]:
        """What to send in answer to `asked`, and the index of the part of each."""
        if self.asked is None:
            return {}, ""
        form: Form = "summary" if self.asked.summary else "value"
        forms = dict.fromkeys(self.asked.names, form)
        if self.asked.index:  # the server has checked the part's size
            return {x.name: form for x in watchables if x.name in forms}, self.asked.index
        return self._within_limit(forms, watchables), ""

    def _within_limit(
        self, forms: Mapping[str, Form], watchables: Iterable[Watchable]
    ) -> dict[str, Form]:
        fitting = {}
        for item in (item for item in watchables if item.name in forms):
            too_big = forms[item.name] == "value" and item.nbytes > self._plan.max_bytes
            fitting[item.name] = "summary" if too_big else forms[item.name]
            if too_big:
                notice(
                    "debugger-failed",
                    f"{item.name!r} has {item.nbytes:,} bytes, and the debugger at "
                    f"{self.link.address} takes {self._plan.max_bytes:,} at most, so it gets a "
                    "summary. Raise its max_bytes, or tap a slice.",
                    once=True,
                    about=f"{self.link.address}/{item.name}",
                )
        return fitting

    def deliver(self, step: int, values: Mapping[str, Value], failure: str) -> None:
        """Sends what was `wanted`, and starts to hold the job if `step` is at a breakpoint."""
        if failure:
            self._watches, self._breaks = {}, []  # until its next plan
            notice(
                "debugger-failed",
                f"Step {step} could not be watched for the debugger at {self.link.address}, so "
                f"training goes on unwatched. {failure}",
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
            delivery = pb.Delivery(step=step, answer=True, failure=failure, index=self.asked.index)
            self.asked = None
            self._send_values(values, delivery)

    def _send_values(self, values: Mapping[str, Value], delivery: pb.Delivery) -> None:
        # A message each, so that the size limit is that of a value and not of a step.
        for name, value in values.items():
            self._send(pb.Report(value=pb.Value(name=name, **pack(value)._asdict())))
        self._send(pb.Report(delivery=delivery))

    def _send(self, report: pb.Report) -> None:
        if self._connection:
            self._connection.send(report, self._stopping)
