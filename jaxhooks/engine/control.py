"""What hooks, signals and failures ask for, and what all processes have decided."""

import contextlib
import signal
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

from jaxhooks.cluster.peers import Peers, Span
from jaxhooks.cluster.stragglers import Stragglers
from jaxhooks.errors import NanLossDuringTrainingError, PeerError, SpikeError, summary_of
from jaxhooks.exact_json import Json
from jaxhooks.protocol.requests import (
    AttentionRequest,
    FailureRequest,
    HaltRequest,
    MemberStopRequest,
    PlanRequest,
    RaisedRequest,
    Request,
    SaveRequest,
    SignalRequest,
    StopRequest,
)

_KINDS = {kind.__name__: kind for kind in get_args(Request)}
_NO_SPAN = Span((), ())


@dataclass(frozen=True, slots=True)
class Decision:
    """The requests that stand. It is the same on all processes.

    Attributes:
        stops: the first that was asked for, and those that would outlast it.
        failure: the error that ends the job, this process's own if it has one.
        may_save: whether the state is worth saving in spite of a failure.
    """

    stops: tuple[StopRequest, ...] = ()
    member_stops: tuple[MemberStopRequest, ...] = ()
    signal: int | None = None
    save: SaveRequest | None = None
    halt: HaltRequest | None = None
    needs_attention: bool = False
    has_raised: bool = False
    failure: BaseException | None = None
    may_save: bool = True

    @property
    def stop_reason(self) -> str | None:
        return self.stops[0].reason if self.stops else None

    @property
    def wants_pause(self) -> bool:
        is_asked = self.stops or self.save or self.halt or self.member_stops
        return bool(is_asked or self.signal or self.needs_attention or self.failure)

    @property
    def reason_to_stop(self) -> str | None:
        if self.failure:
            return "error"
        return signal.Signals(self.signal).name if self.signal else self.stop_reason


class _Message(NamedTuple):
    """What a process says in an exchange. It travels as a list."""

    topic: str
    waited_ms: int  # in the exchange before this one
    numbers: list[int]
    requests: list[Json]
    now: float | None  # only the chief's counts


class Control:
    """Any thread or signal handler may make a request. It takes effect at the next `agree`.

    That is the one point at which the processes meet. All make the same calls in the same order,
    and act only on what those return.

    Attributes:
        now: the chief's clock at the last `agree`.
        error: this process's first, perhaps not yet agreed.
        is_abandoned: a second Ctrl-C came, so nothing more is to be waited for.
    """

    def __init__(
        self,
        peers: Peers,
        clock: Callable[[], float],
        dispatched: Callable[[], int],
        grant: Callable[[PlanRequest], None],
    ) -> None:
        """`dispatched` returns the last dispatched step. `grant` takes requests to the planner."""
        self.is_chief = peers.is_chief
        self.is_alone = peers.count == 1
        self.decision = Decision()
        self.now = clock()
        self.error: BaseException | None = None
        self.is_abandoned = False
        self.stragglers = Stragglers(peers)
        self._peers = peers
        self._clock = clock
        self._dispatched = dispatched
        self._grant = grant
        self._came_last = 0
        self._waited = 0.0
        self._outbox: deque[Request] = deque()

    @property
    def stop_requested(self) -> bool:
        return bool(self.decision.stops) or self._is_unagreed(StopRequest) or self.is_signalled

    @property
    def is_signalled(self) -> bool:
        return bool(self.decision.signal) or self._is_unagreed(SignalRequest)

    def _is_unagreed(self, kind: type[Request]) -> bool:
        return bool(self._outbox) and any(isinstance(each, kind) for each in self._outbox.copy())

    @property
    def has_requests(self) -> bool:
        return bool(self._outbox)

    def request(self, request: Request) -> None:
        self._outbox.append(request)

    def abandon(self) -> None:
        self.is_abandoned = True

    def fail(self, error: BaseException, *, may_save: bool = True) -> None:
        """Ends the job with `error`, once all processes have stopped in order."""
        if self.is_abandoned:
            raise error
        if error is self.decision.failure:
            self.decision = replace(self.decision, may_save=self.decision.may_save and may_save)
            return
        summary = summary_of(error)
        if self.error is None:
            self.error = error
        elif error is not self.error:
            self.error.add_note(f"While stopping, also: {summary}")
        self._peers.report_failure(error)
        self.request(FailureRequest(self._peers.index, summary, may_save))

    @contextlib.contextmanager
    def failing_on_error(self, *, may_save: bool = True) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error, may_save=may_save)

    def agree(self, topic: str, *numbers: int) -> Span:
        """Has every process's requests take effect, and returns the span of their `numbers`.

        Every call has the same form, so that a process that has failed can say so wherever the
        others are. Otherwise all must have come for the same `topic`.
        """
        if self.is_alone:
            self.now = self._clock()
            if self._outbox:
                self._decide(self._take_requests())
            return Span(numbers, numbers) if numbers else _NO_SPAN
        message = _Message(
            topic=topic,
            waited_ms=round(self._waited * 1000),
            numbers=[self._dispatched(), *map(int, numbers)],
            requests=[[type(request).__name__, *request] for request in self._take_requests()],
            now=self._clock() if self.is_chief else None,
        )
        began = time.monotonic()
        merged = self._peers.combine(list(message), self._merged)
        topics, self.now, low, high, requests, came_last, lateness = merged
        self.stragglers.charge(self._came_last, lateness / 1000)
        self._came_last = came_last
        self._waited = time.monotonic() - began
        self._decide(_KINDS[kind](*fields) for kind, *fields in requests)
        if low[0] != high[0]:
            raise self.decision.failure or RuntimeError(
                f"The processes are at the steps {low[0]} to {high[0]}. All must do the same steps."
            )
        if self.decision.failure:
            self._peers.failure_agreed()
        elif len(topics) > 1:
            raise RuntimeError(
                f"At step {low[0]} some processes wait to agree on {topics[0]}, and others on "
                f"{topics[1]}. What a hook or a Loop's caller does with the job, such as reading "
                "ctx.state in on_halt or calling loop.save(), all processes must do."
            )
        return Span(low[1:], high[1:])

    def is_so_anywhere(self, topic: str, fact: bool) -> bool:
        return bool(self.agree(topic, fact).high[0])

    def _merged(self, received: list[Json]) -> list[Json]:
        """Its length does not grow with the processes, if their hooks ask for the same."""
        messages = list(map(_Message._make, received))
        waits = sorted(message.waited_ms for message in messages)
        requests: dict[object, Json] = {}
        for request in (request for message in messages for request in message.requests):
            is_failure = request[0] == FailureRequest.__name__
            requests.setdefault(request[-1] if is_failure else tuple(request), request)
        span = Span.of([message.numbers for message in messages])
        lateness = waits[len(waits) // 2] - waits[0]
        topics = sorted({message.topic for message in messages})
        return [topics, messages[0].now, *span, [*requests.values()], self._peers.index, lateness]

    def take_halt(self) -> HaltRequest | None:
        halt = self.decision.halt
        if halt is not None:
            self.decision = replace(self.decision, halt=None)
        return halt

    def take_member_stops(self) -> Sequence[MemberStopRequest]:
        if stops := self.decision.member_stops:
            self.decision = replace(self.decision, member_stops=())
        return stops

    def drop_stops_of(self, members: Collection[int]) -> None:
        stops = tuple(stop for stop in self.decision.member_stops if stop.member not in members)
        self.decision = replace(self.decision, member_stops=stops)

    def take_raised(self) -> bool:
        if has_raised := self.decision.has_raised:
            self.decision = replace(self.decision, has_raised=False)
        return has_raised

    def reason_for(self, error: BaseException) -> str:
        """How a job has ended that raises `error`."""
        if self.is_abandoned:
            return "SIGINT"
        if isinstance(error, SpikeError):
            return "spike"
        return "nan" if isinstance(error, NanLossDuringTrainingError) else "error"

    def take_attention(self) -> bool:
        if is_needed := self.decision.needs_attention:
            self.decision = replace(self.decision, needs_attention=False)
        return is_needed

    def clear_save(self) -> None:
        self.decision = replace(self.decision, save=None)

    def undo_after(self, step: int) -> None:
        stops = tuple(stop for stop in self.decision.stops if stop.cause <= step)
        members = tuple(stop for stop in self.decision.member_stops if stop.cause <= step)
        self.decision = replace(self.decision, stops=stops, member_stops=members)

    def _take_requests(self) -> list[Request]:
        return [self._outbox.popleft() for _ in range(len(self._outbox))]

    def _decide(self, requests: Iterable[Request]) -> None:
        for request in requests:
            old = self.decision
            match request:
                case StopRequest():
                    if all(request.cause < stop.cause for stop in old.stops):
                        self.decision = replace(old, stops=(*old.stops, request))
                case MemberStopRequest():
                    self.decision = replace(old, member_stops=(*old.member_stops, request))
                case SignalRequest(number):
                    self.decision = replace(old, signal=old.signal or number)
                case SaveRequest():
                    self.decision = replace(old, save=max(old.save or request, request))
                case AttentionRequest():
                    self.decision = replace(old, needs_attention=True)
                case RaisedRequest():
                    self.decision = replace(old, has_raised=True)
                case HaltRequest():
                    self.decision = replace(old, halt=min(old.halt or request, request))
                case FailureRequest(process, summary, may_save):
                    theirs = PeerError(f"Process {process} failed with {summary}")
                    failure = self.error or old.failure or theirs
                    self.decision = replace(
                        old, failure=failure, may_save=old.may_save and may_save
                    )
                case _:
                    self._grant(request)
