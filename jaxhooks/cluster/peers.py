"""The one way in which processes meet: an exchange of messages, which needs no device.

The last to arrive reads all messages, and leaves one short answer for the others. So the traffic
grows with the number of processes, and not with its square.
"""

import contextlib
import json
import math
import os
import sys
import threading
import time
import traceback
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple, Self

import jax
from etils import epath
from jax.sharding import Mesh

from jaxhooks.background import wait_until
from jaxhooks.cluster import alarms, coordinator
from jaxhooks.cluster.environments import ALONE, declared_size
from jaxhooks.errors import Interrupted, PeerError, summary_of
from jaxhooks.escaping import presentable
from jaxhooks.exact_json import Json

_WAIT_SECS = 0.5  # Python handles no signal during a wait, so a longer one is done by polling
_POLL_SHARE = 0.1  # of the time waited so far
_MOST_POLL_SECS = 2.0
_CALLED_OFF = ""  # in the place of an answer
VISIBLE_SECS = 30.0  # a network file system may take a while to show a new folder
_JOINED = "JAXHOOKS_JOINED"  # a variable, so that the children of a process inherit it

Merge = Callable[[list[Json]], Json]


class PeerLeft(RuntimeError):
    """A process left while another waited for its message."""


class Span(NamedTuple):
    """The least and the greatest that any process gave, of each of some numbers."""

    low: Sequence[int]
    high: Sequence[int]

    @classmethod
    def of(cls, given: Sequence[Sequence[int]]) -> Self:
        columns = [[x for x in column if x is not None] for column in zip_longest(*given)]
        return cls(list(map(min, columns)), list(map(max, columns)))


class Peers:
    """The processes of one job, evaluation or save. All make their `Peers` in the same order.

    With a `mesh` that is all in this process, there are no others.
    """

    def __init__(self, mesh: Mesh | None = None) -> None:
        _require_joined()
        alone = mesh is not None and not mesh.is_multi_process
        self.index: int = 0 if alone else jax.process_index()
        self.count: int = 1 if alone else jax.process_count()
        self.is_chief = self.index == 0
        self._job = alarms.monitor().begin_job(self.index) if self.count > 1 else None  # while open
        self._round = 0
        self._posted: dict[str, Json] = {}  # when alone
        self._exchanging = threading.RLock()
        self._reported: BaseException | None = None
        if self._job:
            compile_alike()

    def exchange(self, message: Json, time_limit: float = math.inf) -> list[Json]:
        """Every process's `message`, in process order. Use it where most of them are the same.

        Raises `PeerLeft` if one of them has left, and `TimeoutError` after `time_limit` seconds.
        """
        if self.count == 1:
            return [message]
        commonest, *others = self.combine(message, _grouped, time_limit)
        messages = [commonest] * self.count
        for other, processes in others:
            for process in processes:
                messages[process] = other
        return messages

    @contextlib.contextmanager
    def raising_together(self, kind: type[Exception]) -> Iterator[None]:
        """Has the others raise a `PeerError` if the block raises such an error on any process."""
        try:
            yield
        except kind as error:
            self.exchange(summary_of(error))
            raise
        for process, summary in enumerate(self.exchange(None)):
            if summary is not None:
                raise PeerError(f"Process {process} failed with {summary}")

    def span(self, *numbers: int) -> Span:
        return Span(*self.combine(numbers, Span.of))

    def combine(self, message: Json, merge: Merge, time_limit: float = math.inf) -> Json:
        """What `merge` makes of every process's `message`, on whichever of them comes last."""
        if self.count == 1:
            return merge([message])
        with self._exchanging:
            job = self._open_job()
            self._round += 1
            folder = f"{job}/{self._round}"
            coordinator.put(f"{folder}/from/{self.index}", _encoded(message))
            if coordinator.increment(f"{folder}/arrived") < self.count:
                return json.loads(self._wait_for(f"{folder}/all", time.monotonic() + time_limit))
            answer = _encoded(merge(self._read_all(f"{folder}/from")))
            coordinator.put(f"{folder}/all", answer)
            coordinator.delete(f"{job}/{self._round - 1}")
            return json.loads(answer)

    def post(self, topic: str, message: Json) -> None:
        """Leaves a message that only one process needs. It can read it after the next exchange."""
        if self.count == 1:
            self._posted[topic] = message
        else:
            coordinator.put(f"{self._open_job()}/posts/{topic}/{self.index}", _encoded(message))

    def posts(self, topic: str) -> list[Json]:
        """The latest post of each process on that topic."""
        if self.count == 1:
            return [self._posted[topic]]
        return self._read_all(f"{self._open_job()}/posts/{topic}")

    def _read_all(self, folder: str) -> list[Json]:
        texts = coordinator.under(folder)
        return [json.loads(texts[str(index)]) for index in range(self.count)]

    def _open_job(self) -> str:
        job = self._job
        if job is None:
            raise PeerLeft(f"Process {self.index} has left the job.")
        return job

    def report_failure(self, error: BaseException) -> None:
        """Prints `error`, and ends all processes within a minute unless they settle it.

        They settle it by all calling `failure_agreed` or `close`. Does nothing when alone.
        """
        if self._job is None:
            return
        if error is not self._reported:
            self._reported = error
            trace = presentable("".join(traceback.format_exception(error)))
            print(f"Process {self.index} failed:\n{trace}", end="", file=sys.stderr, flush=True)
        alarms.monitor().raise_alarm(self._job, error)

    def failure_agreed(self) -> None:
        """Lifts the time limit, since all know of the failure. A later report sets it again."""
        if self._job:
            alarms.monitor().withdraw_alarm(self._job)

    def close(self) -> None:
        """Leaves the job without waiting for the others. The last to leave removes its keys.

        An exchange that another thread is in ends first, with `PeerLeft`.
        """
        job = self._job
        self._job = None
        if job is None:
            return
        alarms.monitor().end_job(job)
        # A lost store must not hide the job's own error.
        with self._exchanging, contextlib.suppress(RuntimeError):
            coordinator.put(f"{job}/left", str(self.index))
            if coordinator.increment(f"{job}/closed") == self.count:
                alarms.monitor().withdraw_alarm(job, everyones=True)
                coordinator.delete(job)

    def _wait_for(self, key: str, deadline: float) -> str:
        try:
            answer = coordinator.wait_for(key, _WAIT_SECS) or self._poll(key, deadline)
        except BaseException:
            # The store keeps a waiting call until its key is set.
            with contextlib.suppress(RuntimeError):
                coordinator.put_if_absent(key, _CALLED_OFF)
            raise
        return answer

    def _poll(self, key: str, deadline: float) -> str:
        began = time.monotonic() - _WAIT_SECS
        gone = None
        while not (answer := coordinator.get(key)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"Process {self.index} waited in vain for the others.")
            # Judged one look later, as a process may leave just after it has answered.
            if gone is not None:
                reasons = " ".join(f"{text.rstrip('.')}." for text in alarms.monitor().alarms())
                raise PeerLeft(
                    f"Process {gone} left the job while process {self.index} waited for it. "
                    + (reasons or "All processes must run the same jobs with the same hooks.")
                )
            gone = coordinator.get(f"{self._open_job()}/left") or alarms.monitor().exited()
            time.sleep(min(_POLL_SHARE * (time.monotonic() - began), _MOST_POLL_SECS))
        return answer


def note_joining() -> None:
    """Lets this process's children work alone, though they inherit the cluster's variables."""
    os.environ[_JOINED] = os.environ.get("JAX_COORDINATOR_ADDRESS", "")


def _require_joined() -> None:
    """Refuses to work alone where the environment makes this process one of several."""
    if jax.distributed.is_initialized():
        note_joining()
    if os.environ.get(_JOINED) == os.environ.get("JAX_COORDINATOR_ADDRESS", ""):
        return
    name, count = declared_size(os.environ)
    if count > 1:
        raise ValueError(
            f"{name} is {count}, but this process has not joined the others, so each would work "
            f"alone. Call jh.initialize() at the start of the script, before JAX is used. {ALONE}"
        )


def _encoded(message: Json) -> str:
    return json.dumps(message, separators=(",", ":"))


def _grouped(messages: list[Json]) -> list[Json]:
    """The commonest message, and then each of the others with the processes that gave it."""
    senders = defaultdict(list)
    for process, message in enumerate(messages):
        senders[_encoded(message)].append(process)
    most, *rest = sorted(senders.values(), key=len, reverse=True)
    return [messages[most[0]], *([messages[group[0]], group] for group in rest)]


@contextlib.contextmanager
def joined(mesh: Mesh | None = None) -> Iterator[Peers]:
    """Gives `Peers` to a `with` block. An error that leaves the block ends the others too."""
    with contextlib.closing(Peers(mesh)) as peers:
        try:
            yield peers
        except BaseException as error:
            if not isinstance(error, PeerError | Interrupted):
                peers.report_failure(error)
            raise


def compile_alike() -> None:
    """Makes all processes compile to the same program. Call it before they run one together."""
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        drop_source_locations()


def drop_source_locations() -> None:
    # JAX 0.12 pairs the all-reduces of CPU processes by a hash of the program that covers its paths
    # and line numbers. With the code in different folders they would wait for each other for ever.
    jax.config.update("jax_traceback_in_locations_limit", 0)


def require_alike(peers: Peers, settings: Mapping[str, object]) -> None:
    """Raises on every process unless each of `settings` reads the same on all."""
    if peers.count == 1:
        return
    chiefs, *others = peers.exchange({name: str(value) for name, value in settings.items()})
    for process, theirs in enumerate(others, 1):
        for name, value in chiefs.items():
            if theirs.get(name) != value:
                raise ValueError(
                    f"Process 0 has {name}={value}, but process {process} has "
                    f"{name}={theirs.get(name)}. All must have the same settings and hooks. "
                    "A hook that should act on one host only can test ctx.is_chief."
                )


def require_shared(peers: Peers, workdir: epath.Path | None) -> None:
    """Raises on every process unless all see the files that process 0 puts in `workdir`."""
    if peers.count == 1 or workdir is None:
        return
    marker = workdir / f".shared-{uuid.uuid4().hex}"
    try:
        if peers.is_chief:
            workdir.mkdir(parents=True, exist_ok=True)
            marker.write_text("")
        seen = peers.exchange(_appears(workdir / peers.exchange(marker.name)[0]))
    finally:
        if peers.is_chief:
            marker.unlink(missing_ok=True)
    if not all(seen):
        raise ValueError(
            f"Process {seen.index(False)} does not see the files that process 0 writes in the "
            f"workdir {workdir}. Each host saves a part of every checkpoint, so use a folder that "
            "all of them share, such as gs://BUCKET/runs/a or one on a network file system."
        )


def _appears(path: epath.Path) -> bool:
    return wait_until(path.exists, every_secs=0.2, time_limit=VISIBLE_SECS)
