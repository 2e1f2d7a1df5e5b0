"""What can go wrong with a checkpoint."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or read."""


class DamagedCheckpointError(CheckpointError):
    """The files are not those that were saved. Only this makes a resume try an older step."""


class CheckpointChanging(Exception):
    """A trainer is writing or deleting the checkpoint that a reader beside it was after."""
