"""What hooks, signals and failures can ask of a job. A request travels to all processes."""

from typing import NamedTuple


class StopRequest(NamedTuple):
    reason: str


class SignalRequest(NamedTuple):
    number: int


class SaveRequest(NamedTuple):
    pass


class HaltRequest(NamedTuple):
    step: int
    hook: int
    reason: str


class FailureRequest(NamedTuple):
    process: int
    summary: str
    may_save: bool


class LastStepRequest(NamedTuple):
    step: int
    is_lasting: bool  # made after `begin`, so a resume must be told of it


class PauseRequest(NamedTuple):
    hook: int
    step: int
    is_before: bool  # for `before_step`, and not `at_pause`


PlanRequest = LastStepRequest | PauseRequest
Request = StopRequest | SignalRequest | SaveRequest | HaltRequest | FailureRequest | PlanRequest
