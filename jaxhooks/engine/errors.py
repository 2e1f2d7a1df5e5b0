"""The errors that are the engine's own."""

from typing import Any


class NanLossDuringTrainingError(FloatingPointError):
    """A watched metric or a leaf of the state is NaN or infinite.

    Attributes:
        step: the step at which that was seen.
        origin: a `jaxhooks.debug.Origin` that says where it arose, if that could be found.
    """

    def __init__(self, message: str, step: int, origin: Any = None) -> None:
        super().__init__(message, step, origin)
        self.step = step
        self.origin = origin

    def __str__(self) -> str:
        return str(self.args[0])


class ReplayError(RuntimeError):
    """Training cannot be taken back to an earlier step. The message says why."""


class PeerError(RuntimeError):
    """Another process of the job failed."""
