"""What all processes have agreed on. The engine acts on nothing else, so they all act alike."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from jaxhooks.cluster.peers import Peers
from jaxhooks.engine.planner import Planner
from jaxhooks.errors import PeerError


@contextlib.contextmanager
def joined() -> Iterator[Peers]:
    """All processes, for a `with` block. An error that leaves it ends the others too."""
    with contextlib.closing(Peers()) as peers:
        try:
            yield peers
        except BaseException as error:
            if not isinstance(error, PeerError):
                peers.report_failure(error)
            raise


class Agreement:
    """Any thread or signal handler may make a request. It takes effect at the next `agree`.

    Attributes:
        now: the chief's clock at the last `agree`.
        failure: the error that ends the job, this process's own if it has one.
        may_save: whether the state is worth saving in spite of a failure.
        abandoned: a second Ctrl-C came, so nothing more is to be waited for.
    """

    def __init__(self, peers: Peers, planner: Planner, clock: Callable[[], float]) -> None:
        self.is_chief = peers.index == 0
        self.process = peers.index
        self.processes = peers.count
        self.now = clock()
        self.stop_reason: str | None = None
        self.stop_at: int | None = None  # asked for after `begin`, so a resume must be told
        self.signal: int | None = None
        self.save = False
        self.halt: tuple[int, int, str] | None = None  # step, hook, reason
        self.failure: BaseException | None = None
        self.may_save = True
        self.abandoned = False
        self.error: BaseException | None = None  # this process's first, perhaps not yet agreed
        self._peers = peers
        self._planner = planner
        self._clock = clock
        self._outbox: deque[tuple[Any, ...]] = deque()

    @property
    def wants_pause(self) -> bool:
        return bool(self.stop_reason or self.signal or self.save or self.halt or self.failure)

    @property
    def stop_requested(self) -> bool:
        unagreed = any(request[0] in ("stop", "signal") for request in self._outbox.copy())
        return unagreed or bool(self.stop_reason or self.signal)

    @property
    def has_requests(self) -> bool:
        return bool(self._outbox)

    def request(self, kind: str, *details: Any) -> None:
        self._outbox.append((kind, *details))

    def fail(self, error: BaseException, *, may_save: bool = True) -> None:
        """Ends the job with `error`, once all processes have stopped in order."""
        if self.abandoned:
            raise error
        if error is self.failure:
            self.may_save = self.may_save and may_save
            return
        summary = f"{type(error).__name__}: {error}"
        if self.error is None:
            self.error = error
        elif error is not self.error:
            self.error.add_note(f"While stopping, also: {summary}")
        self._peers.report_failure(error)
        self.request("failure", self.process, summary, may_save)

    def agree(self, step: int, payload: Any = None) -> list[Any]:
        """Applies everyone's requests, and returns everyone's JSON `payload`.

        All processes call it at the same points. Every call is alike, so that one which failed can
        say so wherever the others are. `step` is the last dispatched.
        """
        if self.processes == 1:
            self.now = self._clock()
            while self._outbox:
                self._apply(*self._outbox.popleft())
            return [payload]
        requests = [self._outbox.popleft() for _ in range(len(self._outbox))]
        messages = self._peers.exchange([self._clock(), step, requests, payload])
        times, steps, everyones_requests, payloads = zip(*messages, strict=True)
        self.now = times[0]
        for requests in everyones_requests:
            for request in requests:
                self._apply(*request)
        if len(set(steps)) > 1:
            raise self.failure or RuntimeError(
                f"The processes are at the steps {list(steps)}. All must do the same steps."
            )
        if self.failure:
            self._peers.failure_agreed()
        return list(payloads)

    def _apply(self, kind: str, *details: Any) -> None:
        match kind, details:
            case "stop", (reason,):
                self.stop_reason = self.stop_reason or reason
            case "signal", (number,):
                self.signal = self.signal or number
            case "save", ():
                self.save = True
            case "halt", (step, hook, reason):
                self.halt = min(self.halt or (step, hook, reason), (step, hook, reason))
            case "last_step", (step, lasting):
                self._planner.stop_at(step)
                if lasting:
                    self.stop_at = step if self.stop_at is None else min(step, self.stop_at)
            case "pause_at", (hook, step):
                self._planner.pause_at(hook, step)
            case "pause_before", (hook, step):
                self._planner.pause_before(hook, step)
            case "failure", (process, summary, may_save):
                theirs = PeerError(f"Process {process} failed with {summary}")
                self.failure = self.error or self.failure or theirs
                self.may_save = self.may_save and may_save
