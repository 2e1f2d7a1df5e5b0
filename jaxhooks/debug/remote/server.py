"""The gRPC server that jobs connect to."""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from jaxhooks import checks
from jaxhooks.cluster.environments import is_loopback
from jaxhooks.debug.remote.job import Event, Job
from jaxhooks.debug.remote.proofs import ServerProofs
from jaxhooks.debug.remote.received import ReceivedDumps
from jaxhooks.debug.remote.wire import KEEPALIVE, METHOD, SERVICE, grpc, pb, token_bytes
from jaxhooks.debug.watch.packing import Value
from jaxhooks.log import logger
from jaxhooks.workdir.paths import PathLike

_MOST_JOBS = 64
_LISTING_BYTES = 2**25  # room in a message for a listing, or for what surrounds a value
_MOST_BYTES = 2**31 - 2 * _LISTING_BYTES  # a protobuf message must stay below 2 GiB


class DebugServer:
    """Takes connections from `GrpcDebugHook`s, and gives you a `Job` for each.

    Use it in a `with` block, or call `start` and `stop`, once each.

    Args:
        host: the interface to listen on. Any but loopback needs a `token`.
        port: 0 picks a free one; see `address`.
        token: a secret that jobs must have too.
        hold: hold each job as soon as it connects, which is before its first step if the server
            was there first.
        max_bytes: the size of the largest value to accept.
        on_event: gets each `Event`, one at a time, on a thread of the server's. Reports wait for
            it, so it may steer a job but not wait for one, as `read` does.
        dump: a folder with no dumps yet. All values that arrive are written there, for a
            `DumpReader`. Further jobs get the folders `job-2`, `job-3` and so on within it.

    Attributes:
        jobs: all that have connected, the oldest first.
    """

    def __init__(
        self,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        token: str | None = None,
        hold: bool = False,
        max_bytes: int = 2**30,
        on_event: Callable[[Event], object] | None = None,
        dump: PathLike | None = None,
    ) -> None:
        if not isinstance(host, str):
            raise TypeError(f"host must be a string, but is {host!r}.")
        key = token_bytes(token)
        self._proofs = ServerProofs(key) if key else None
        if not key and not is_loopback(host):
            raise ValueError(
                f"Other machines could reach a server on {host!r}, so it needs a token. "
                "Give it and the jobs one, or stay on 127.0.0.1 and use an SSH tunnel."
            )
        if on_event is not None:
            checks.function("on_event", on_event)
        self._host = f"[{host.strip('[]')}]" if ":" in host else host
        self._port = _at_most("port", checks.whole_number("port", port, minimum=0), 2**16 - 1)
        max_bytes = checks.whole_number("max_bytes", max_bytes)
        self._max_bytes = _at_most("max_bytes", max_bytes, _MOST_BYTES)
        self._hold, self._on_event = hold, on_event
        self._dumps = None if dump is None else ReceivedDumps(dump)
        self._server: Any = None
        self._stopped = False
        self._changed = threading.Condition()
        self.jobs: tuple[Job, ...] = ()

    @property
    def address(self) -> str:
        """`host:port`, for a `GrpcDebugHook`."""
        if not self._port:
            raise RuntimeError("The server has no port yet. Start it first.")
        return f"{self._host}:{self._port}"

    def start(self) -> Self:
        """Starts to listen, in the background."""
        with self._changed:
            if self._stopped:
                raise RuntimeError("The server has stopped, and cannot restart. Make a new one.")
            if self._server:
                raise RuntimeError(f"The server has already started, at {self.address}.")
            if self._dumps:
                self._dumps.prepare()
            attach = grpc.stream_stream_rpc_method_handler(
                self._attach, pb.Report.FromString, pb.Order.SerializeToString
            )
            server = grpc.server(
                ThreadPoolExecutor(_MOST_JOBS, "jaxhooks-debug-server"),
                [grpc.method_handlers_generic_handler(SERVICE, {METHOD: attach})],
                options=[
                    *KEEPALIVE,
                    ("grpc.so_reuseport", 0),  # or two servers would share a port, and its jobs
                    ("grpc.max_receive_message_length", self._max_bytes + _LISTING_BYTES),
                ],
                maximum_concurrent_rpcs=_MOST_JOBS,
            )
            try:
                self._port = server.add_insecure_port(f"{self._host}:{self._port}")
            except RuntimeError as error:
                raise OSError(
                    f"Cannot listen on {self._host}:{self._port}. The port may be in use, or the "
                    "host not this machine. Choose another."
                ) from error
            server.start()
            self._server = server
        return self

    def stop(self) -> None:
        """Stops listening and drops the jobs, which train on."""
        with self._changed:
            if self._stopped:
                raise RuntimeError("The server has already stopped.")
            if not self._server:
                raise RuntimeError("The server has not started, so it cannot stop.")
            self._stopped = True
            self._changed.notify_all()
        self._server.stop(grace=None).wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *error: object) -> None:
        if not self._stopped:
            self.stop()

    def wait_for_job(self, name: str | None = None, timeout: float | None = None) -> Job:
        """The newest connected job, or that called `name`, once it has listed its watchables."""

        def newest() -> Job | None:
            ready = (job for job in reversed(self.jobs) if job.connected and job.watchables)
            return next((job for job in ready if name in (None, job.name)), None)

        with self._changed:
            job = self._changed.wait_for(lambda: self._stopped or newest(), timeout)
        if isinstance(job, Job):
            return job
        if self._stopped:
            raise RuntimeError("The server has stopped, so no job can connect.")
        which = "No job" if name is None else f"No job called {name!r}"
        raise TimeoutError(f"{which} connected within {timeout} seconds.")

    def _attach(self, reports: Iterator[pb.Report], context: Any) -> Iterator[pb.Order]:
        if self._proofs:
            proof = self._proofs.answer(context.invocation_metadata())
            if proof is None:
                context.set_trailing_metadata(self._proofs.challenge())
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "its token is missing or wrong")
            context.send_initial_metadata(proof)
        # Orders, and then why the call ends: None for no fault.
        outbox: queue.SimpleQueue[pb.Order | str | None] = queue.SimpleQueue()
        threading.Thread(target=self._follow, args=(reports, outbox.put), daemon=True).start()
        while isinstance(item := outbox.get(), pb.Order):
            yield item
        if item:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, item)

    def _follow(self, reports: Iterator[pb.Report], send: Callable[[Any], None]) -> None:
        """Hears one job's reports until they end."""
        fault = None
        try:
            first = next(reports, pb.Report())
            if not first.HasField("hello"):
                raise ValueError("it must start with a hello")
            job = Job(first.hello, send, self._changed, self._max_bytes, self._hold, self._keep)
            with self._changed:
                if self._dumps:
                    self._dumps.join(job)
                self.jobs += (job,)
            job._follow(reports, self._announce)
        except ValueError as error:
            fault = f"the job's report is malformed: {error}"
        except grpc.RpcError:
            pass  # the job died, or this server stopped
        finally:
            send(fault)

    def _keep(self, job: Job, step: int, values: Mapping[str, Value]) -> None:
        if self._dumps:
            self._dumps.add(job, step, values)

    def _announce(self, event: Event) -> None:
        if self._on_event:
            try:
                self._on_event(event)
            except Exception:
                logger.exception("on_event failed on a %r event.", event.kind)


def _at_most(name: str, value: int, most: int) -> int:
    if value > most:
        raise ValueError(f"{name} must be at most {most:,}, but is {value:,}.")
    return value
