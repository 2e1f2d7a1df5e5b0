"""The errors that users catch, and those that several folders share."""

from typing import Any

FAILURES = ("error", "nan", "spike")  # the reasons for a stop that mean that the job has failed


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


class SpikeError(NanLossDuringTrainingError):
    """A `SpikeHook` has ended the job. Code that handles a diverged job catches this too."""


class ReplayError(RuntimeError):
    """Training cannot be taken back to an earlier step. The message says why."""


class PeerError(RuntimeError):
    """Another process of the job failed."""


class Interrupted(BaseException):
    """Work was given up for a signal, at the same point on every process."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or read."""


class DamagedCheckpointError(CheckpointError):
    """The files are not those that were saved. Only this makes a resume try an older step."""


class WorkdirLostError(CheckpointError):
    """The job's workdir was deleted, or another job has taken it."""


class RetentionError(Exception):
    """A hook's choice of the checkpoints to keep has raised, so storage is not at fault."""


class CheckpointChanging(Exception):
    """A trainer is writing or deleting the checkpoint that a reader beside it was after."""


def summary_of(error: BaseException) -> str:
    return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
