"""What hooks, signals and failures can ask of a job. A request travels to all processes.

A request's `cause` is the step that led to it. If training goes back to before that step, the
request is undone.
"""

from typing import NamedTuple


class StopRequest(NamedTuple):
    reason: str
    cause: int = 0


class MemberStopRequest(NamedTuple):
    member: int
    reason: str
    cause: int = 0


class SignalRequest(NamedTuple):
    number: int


class SaveRequest(NamedTuple):
    is_target: bool = True  # of rollbacks: no interruption has caused it
    is_regular: bool = True  # and not only for recovery


class HaltRequest(NamedTuple):
    step: int
    hook: int
    reason: str


class AttentionRequest(NamedTuple):
    """For a pause as soon as can be, since something has gone wrong in the background."""


class RaisedRequest(NamedTuple):
    """A step in flight has raised."""


class FailureRequest(NamedTuple):
    process: int
    summary: str
    may_save: bool


class LastStepRequest(NamedTuple):
    step: int
    is_lasting: bool  # made after `begin`, so a resume must be told of it
    cause: int = 0


class PauseRequest(NamedTuple):
    hook: int
    step: int
    is_before: bool  # for `before_step`, and not `at_pause`
    cause: int = 0


PlanRequest = LastStepRequest | PauseRequest
UndoableRequest = StopRequest | MemberStopRequest | PlanRequest
Request = (
    UndoableRequest
    | SignalRequest
    | SaveRequest
    | HaltRequest
    | AttentionRequest
    | RaisedRequest
    | FailureRequest
)
