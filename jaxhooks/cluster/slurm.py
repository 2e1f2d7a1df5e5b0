"""Slurm's warning of its time limit, and putting the job back in the queue."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator

from jaxhooks.notices import notice

WARNING = signal.SIGUSR1  # as with sbatch --signal=USR1@120
_PATIENCE_SECS = 60


def is_under_slurm() -> bool:
    return "SLURM_JOB_ID" in os.environ


@contextlib.contextmanager
def sparing_workers() -> Iterator[None]:
    """Threads and processes that start in the block never get the warning, which would kill them.

    They inherit the thread's signal mask. A spawned worker, unlike a forked one, gets no handler.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [WARNING] if is_under_slurm() else [])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def requeue(*, can_resume: bool) -> None:
    """Asks Slurm to requeue the job. That ends all tasks, so the checkpoint must be committed."""
    job = os.environ["SLURM_JOB_ID"]
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    if task:  # one task's own id names the whole array
        job = f"{os.environ.get('SLURM_ARRAY_JOB_ID', job)}_{task}"
    if not can_resume:
        notice(
            "not-requeued",
            f"Slurm's job {job} is not requeued, since it would start from the beginning again and "
            "again. Give it a workdir and a CheckpointSaverHook.",
        )
        return
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=_PATIENCE_SECS)
    except (OSError, subprocess.SubprocessError) as error:
        notice("not-requeued", f"Slurm's job {job} has stopped, and could not be requeued: {error}")
