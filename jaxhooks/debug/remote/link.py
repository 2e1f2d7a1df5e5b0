"""A job's connection to one debugger, kept up by a thread so that training never waits for it."""

import contextlib
import queue
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

from jaxhooks.debug.remote.wire import KEEPALIVE, METHOD, SERVICE, TOKEN_KEY, grpc, pb
from jaxhooks.log import logger

_RETRY_SECS = 0.5
_TICK_SECS = 0.2
_FLUSH_SECS = 30
_OPTIONS = [
    *KEEPALIVE,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or each try would inherit the last one's back-off
]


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
                logger.warning(
                    "The debugger at %s is too slow to get the last values.", self.address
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
                self.troubles.put(f"The debugger at {self.address} refused this job ({detail}).")
            connection.over = True
            self.tried.set()
            self._closing.wait(_RETRY_SECS)

    def _talk(self, connection: Connection) -> tuple[Any, str]:
        """Runs a connection to its end, and says how it ended."""
        with grpc.insecure_channel(f"dns:///{self.address}", _OPTIONS) as channel:
            attach = channel.stream_stream(
                f"/{SERVICE}/{METHOD}", pb.Report.SerializeToString, pb.Order.FromString
            )
            self._call = call = attach(
                self._reports(connection), metadata=[(TOKEN_KEY, self._token)]
            )
            if self._closing.is_set():
                call.cancel()
            with contextlib.suppress(grpc.RpcError):
                for order in call:
                    connection.orders.put(order)
                    self.connection = connection
                    self.tried.set()
            return call.code(), call.details()

    def _reports(self, connection: Connection) -> Iterator[pb.Report]:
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
