"""A server's side of one job: what it knows of the job, and what it can ask of it."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxhooks import checks
from jaxhooks.debug.remote.wire import from_listing, pb
from jaxhooks.debug.watch.choice import Watchable, check_pattern, matching, reaches_operations
from jaxhooks.debug.watch.packing import Packed, Value, unpack
from jaxhooks.debug.watch.slices import index_in_words, shape_of_part
from jaxhooks.notices import notice

_NEXT_STEP = 0  # as a breakpoint: any step that is past means the next one


@dataclass(frozen=True)
class Event:
    """Something that a job did.

    Attributes:
        kind: a step with watched values is "held" if the job waits before it, or else "values".
        step: that step. For the other kinds, the steps done.
        values: its watched values by name: NumPy arrays or `NumericSummary`s.
    """

    job: "Job"
    kind: Literal["connected", "listed", "values", "held", "left"]
    step: int
    values: Mapping[str, Value] = field(default_factory=dict)


class Job:
    """A job that has connected to a `DebugServer`. Any thread may use it.

    Changes reach a running job within a few runs, and a held one before it goes on.

    Attributes:
        name: what its `GrpcDebugHook` calls it.
        connected: False once it has ended, or the connection has.
        steps_done: as last heard.
        held_before: the step that it is held before, or None.
        watchables: each `Watchable` by name. Empty until the job has traced its step.
        operations: the same for the step's operations.
        sources: the text of each file in their tracebacks, by path.
        latest: the newest `(step, value)` of each name that has been watched.
    """

    def __init__(
        self,
        hello: pb.Hello,
        send: Callable[[pb.Order], None],
        changed: threading.Condition,
        max_bytes: int,
        hold: bool,
        keep: Callable[["Job", int, Mapping[str, Value]], None],
    ) -> None:
        self.name, self.steps_done = hello.name, hello.steps_done
        self.connected = True
        self.held_before: int | None = None
        # These four are replaced, never changed, so that readers need no lock.
        self.watchables: dict[str, Watchable] = {}
        self.operations: dict[str, Watchable] = {}
        self.sources: dict[str, str] = {}
        self.latest: dict[str, tuple[int, Value]] = {}
        self._send, self._max_bytes = send, max_bytes
        self._keep = keep  # gets all that arrives
        self._watches: dict[str, pb.Watch] = {}  # by pattern, the newest last
        self._break_steps = {_NEXT_STEP} if hold else set()
        self._break_patterns: set[str] = set()
        self._reads: list[tuple[str, Future[dict[str, Value]]]] = []  # unanswered, with indices
        self._arrived: dict[str, Value] = {}  # since the last delivery
        self._changed = changed  # the server's

    def __repr__(self) -> str:
        return f"<Job {self.name!r}, {self.steps_done} steps done>"

    @property
    def breakpoints(self) -> tuple[list[int], list[str]]:
        """The steps and the patterns at which it will be held."""
        with self._changed:
            return sorted(self._break_steps - {_NEXT_STEP}), sorted(self._break_patterns)

    def watch(self, pattern: str, *, summary: bool = False, every_steps: int = 1) -> list[str]:
        """Streams the values that `pattern` matches, or their summaries. Returns their names."""
        every_steps = checks.whole_number("every_steps", every_steps)
        names = self._named(pattern)
        self._check_sizes(names, "", is_summary=summary)
        self._set_watch(pb.Watch(pattern=pattern, summary=summary, every_steps=every_steps))
        return names

    def unwatch(self, pattern: str = ".*") -> list[str]:
        """Stops streaming what `pattern` matches, whoever asked for it. Returns the names."""
        names = self._named(pattern)
        self._set_watch(pb.Watch(pattern=pattern, every_steps=0))
        return names

    def break_at(self, step: int) -> None:
        """Holds the job before `step`, or as soon as it can if it has run past it meanwhile."""
        step = checks.whole_number("step", step)
        with self._changed:
            self._require_connected()
            if step <= (reached := self.held_before or self.steps_done):
                raise ValueError(
                    f"The job has reached step {reached}. Name a later step than that."
                )
            self._break_steps.add(step)
            self._send_plan()

    def break_on(self, pattern: str) -> list[str]:
        """Holds the job before each step that computes a matching value. Returns the names."""
        names = self._named(pattern)
        with self._changed:
            self._break_patterns.add(pattern)
            self._send_plan()
        return names

    def clear_breakpoints(self) -> None:
        with self._changed:
            self._break_steps.clear()
            self._break_patterns.clear()
            self._send_plan()

    def hold(self) -> None:
        """Holds the job as soon as it can, unless it is held."""
        with self._changed:
            if self.held_before is None:
                self._break_steps.add(_NEXT_STEP)
                self._send_plan()

    def wait_until_held(self, timeout: float | None = None) -> int:
        """The step that the job is held before. Raises `ConnectionError` if it leaves first."""
        with self._changed:
            self._wait(lambda: self.held_before is not None, timeout, "was not held")
            return self.held_before or 0

    def resume(self) -> None:
        """Releases the held job."""
        with self._changed:
            self._require_held()
            self.held_before = None
            self._send(pb.Order(release=True))

    def step(self) -> None:
        """Releases the held job for one step."""
        with self._changed:
            self._require_held()
            self._break_steps.add(_NEXT_STEP)
            self._send_plan()
            self.resume()

    def read(
        self, pattern: str, *, summary: bool = False, timeout: float | None = None, index: Any = ()
    ) -> dict[str, Value]:
        """The matching values of the step that the job is held before, watched or not.

        With an `index`, such as `np.s_[0, :4]` or `"0, :4"`, the job sends only that part of each.
        """
        return self._read(self._named(pattern), summary, index_in_words(index), timeout)

    def _read(
        self, names: list[str], summary: bool, index: str, timeout: float | None = None
    ) -> dict[str, Value]:
        with self._changed:
            self._require_held()
            self._check_sizes(names, index, is_summary=summary)
            answer: Future[dict[str, Value]] = Future()
            self._reads.append((index, answer))
            self._send(pb.Order(read=pb.Read(names=names, summary=summary, index=index)))
            self._wait(answer.done, timeout, "did not answer")
            return answer.result()

    def _follow(self, reports: Iterable[pb.Report], announce: Callable[[Event], None]) -> None:
        """Takes in reports until they end. Raises `ValueError` for one that makes no sense."""
        try:
            # Under the lock, so that whoever waits for a change finds it announced.
            with self._changed:
                announce(Event(self, "connected", self.steps_done))
                self._send_plan()
            for report in reports:
                with self._changed:
                    if event := self._hear(report):
                        announce(event)
                        self._changed.notify_all()
        finally:
            with self._changed:
                self.connected, self.held_before = False, None
                announce(Event(self, "left", self.steps_done))
                self._changed.notify_all()

    def _hear(self, report: pb.Report) -> Event | None:
        match report.WhichOneof("kind"):
            case "listing":
                self.sources = self.sources | dict(report.listing.sources)
                self.operations = self.operations | from_listing(report.listing.operations)
                if not report.listing.watchables and report.listing.operations:
                    return None  # more are to come
                self.watchables = self.watchables | from_listing(report.listing.watchables)
                return Event(self, "listed", self.steps_done)
            case "steps_done":
                self.steps_done = report.steps_done
            case "value":
                self._arrived[report.value.name] = self._unpack(report.value)
            case "delivery":
                values, self._arrived = self._arrived, {}
                part = f"[{report.delivery.index}]" if report.delivery.index else ""
                self._keep(self, report.delivery.step, {x + part: values[x] for x in values})
                if not report.delivery.answer:
                    return self._take_step(report.delivery, values)
                self._take_answer(report.delivery, values)
        return None

    def _unpack(self, sent: pb.Value) -> Value:
        data = sent.data
        if sent.name not in self.watchables and sent.name not in self.operations:
            raise ValueError(f"{sent.name[:100]!r} was not listed")
        if not sent.summary and len(data) > self._max_bytes:
            raise ValueError(f"{sent.name!r} is above the limit of {self._max_bytes:,} bytes")
        return unpack(Packed(sent.dtype, sent.shape, sent.summary, data))

    def _take_answer(self, delivery: pb.Delivery, values: dict[str, Value]) -> None:
        if not self._reads:
            raise ValueError("it answers a question that was not asked")
        index, answer = self._reads.pop(0)
        if delivery.failure:
            answer.set_exception(
                RuntimeError(f"The job could not compute that. {delivery.failure}")
            )
        elif delivery.index != index:
            answer.set_exception(RuntimeError("The job's jaxhooks reads no slices. Upgrade it."))
        else:
            answer.set_result(values)
        self._changed.notify_all()

    def _take_step(self, delivery: pb.Delivery, values: dict[str, Value]) -> Event:
        step, held = delivery.step, delivery.held
        if delivery.failure:
            notice(
                "watch-incomplete",
                f"The job {self.name!r} can watch no more: {delivery.failure!r}",
                on_every_process=True,
            )
        self.steps_done = step - 1
        self.latest = self.latest | {name: (step, value) for name, value in values.items()}
        if held:
            self.held_before = step
            self._break_steps = {later for later in self._break_steps if later > step}
            self._send_plan()
        return Event(self, "held" if held else "values", step, values)

    def _named(self, pattern: str) -> list[str]:
        check_pattern("The pattern", pattern)
        return matching(pattern, reached_by(pattern, self)) if self.watchables else []

    def _check_sizes(self, names: Iterable[str], index: str, *, is_summary: bool) -> None:
        for name in names:
            item = self.watchables.get(name) or self.operations[name]
            size = math.prod(shape_of_part(name, item.shape, index)) * item.dtype.itemsize
            if size > self._max_bytes and not is_summary:
                raise ValueError(
                    f"{name!r} has {size:,} bytes, and this server takes {self._max_bytes:,} at "
                    "most. Ask for its summary or a slice, or raise max_bytes."
                )

    def _set_watch(self, watch: pb.Watch) -> None:
        with self._changed:
            self._watches.pop(watch.pattern, None)
            self._watches[watch.pattern] = watch
            self._send_plan()

    def _send_plan(self) -> None:
        self._require_connected()
        plan = pb.Plan(
            watches=self._watches.values(),
            break_steps=self._break_steps,
            break_patterns=self._break_patterns,
            max_bytes=self._max_bytes,
        )
        self._send(pb.Order(plan=plan))

    def _wait(self, done: Callable[[], bool], timeout: float | None, failure: str) -> None:
        if not self._changed.wait_for(lambda: done() or not self.connected, timeout):
            raise TimeoutError(f"The job {self.name!r} {failure} within {timeout} seconds.")
        if not done():
            self._require_connected()

    def _require_connected(self) -> None:
        if not self.connected:
            raise ConnectionError(f"The job {self.name!r} has left, after step {self.steps_done}.")

    def _require_held(self) -> None:
        self._require_connected()
        if self.held_before is None:
            raise RuntimeError(
                f"The job {self.name!r} is running. Call hold() and wait_until_held() first."
            )


def reached_by(pattern: str, job: Job) -> dict[str, Watchable]:
    return job.watchables | job.operations if reaches_operations(pattern) else job.watchables
