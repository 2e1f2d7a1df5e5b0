"""The one way to warn: `notice(code, text)`.

`CODES` lists every code. Most notices are warnings on the `jaxhooks` logger, and the table marks
those that are Python warnings. The logger's filters see both kinds, with the code as
`record.notice`.

A notice belongs to the job whose `of_job` block it is given in. That job remembers it, for `once`
and for the workdir's record. A thread works for a job if its target is wrapped in `for_this_job`.
"""

import contextlib
import logging
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import ParamSpec, TypeVar

from jaxhooks.escaping import presentable
from jaxhooks.log import logger

P = ParamSpec("P")
T = TypeVar("T")

MOST_TEXTS_OF_A_CODE = 3
MOST_CHARACTERS = 2000
_MOST_REMEMBERED = 10_000


@dataclass(frozen=True)
class Code:
    meaning: str
    is_python_warning: bool = False
    is_finding: bool = False  # of `lint`


def _python_warning(meaning: str) -> Code:
    return Code(meaning, is_python_warning=True)


def _finding(meaning: str) -> Code:
    return Code(meaning, is_finding=True)


CODES = {
    # The job and its step
    "changed-job": Code("This start differs from the last one."),
    "unknown-hyperparameter": Code("A checkpoint does not say what a hyperparameter started as."),
    "no-step": Code("The job had already stopped, so this start did no step."),
    "fork-of-itself": Code("`start_from` is the job's own workdir, so the job resumes."),
    "temporary-workdir": _python_warning("A hook writes files, and the job has no workdir."),
    "state-unchanged": _python_warning("The step returns its state unchanged."),
    "idle-collection": _python_warning("A collection is neither trained nor updated."),
    "many-shapes": _python_warning("The step is compiled for many shapes of batch."),
    "not-fused": Code("`fuse=True` has no effect on these batches."),
    "hook-interrupted": Code("A signal has cut a hook short."),
    "command-dropped": Code("A change from `jaxhooks set` no longer fits the job at its step."),
    "idle-setting": Code("Members differ in a setting that nothing reads."),
    "member-retired": Code("A member has failed, and the others go on."),
    # What `lint` finds in the step's program
    "no-gradient": _finding("A trained leaf has no differentiable path to the loss."),
    "unchanged-state": _finding(
        "The step uses a key or an optimizer's state, and returns the old one."
    ),
    "constant-key": _finding("A draw's key is the same at every step."),
    "reused-key": _finding("One key feeds two draws."),
    "outer-broadcast": _finding("A broadcast pairs each row with every other, and all are summed."),
    "scrambled-rows": _finding("A reshape mixes the batch's rows with another axis."),
    "double-softmax": _finding("Probabilities go in where logits belong."),
    "unreduced-gradient": _finding("A replicated leaf gets an update that differs by device."),
    # Data
    "unequal-rows": Code("A batch's arrays differ in their numbers of rows."),
    "python-numbers": Code("A batch holds many separate Python numbers."),
    "data-reread": _python_warning("A resume reads and drops the batches that are done."),
    "data-too-short": _python_warning("`batches` ends before the checkpoint's position."),
    "data-used-up": Code("`batches` ends at the checkpoint's position."),
    "data-stuck": Code("`batches` does not answer as the job ends."),
    "slow-data": Code("The device mostly waits for data."),
    "zero-weight": Code("An evaluation's weights add up to 0."),
    # Checkpoints and the workdir
    "save-failed": Code("A save has failed, and is tried again or given up."),
    "read-failed": Code("Storage cannot be read, and the job waits for it."),
    "delete-failed": Code("An old checkpoint could not be deleted or thinned."),
    "checkpoint-incomplete": _python_warning("A save was cut short, and is set aside."),
    "checkpoint-damaged": _python_warning("A damaged checkpoint is passed over."),
    "checkpoint-missing": Code("The newest checkpoint is gone."),
    "best-metric-missing": _python_warning("No save has seen the metric of `keep_best`."),
    "workdir-held": Code("The job waits to see if the workdir's last trainer has died."),
    "no-locks": _python_warning("The workdir's file system has no locks."),
    "record-failed": Code("A record, such as goodput or provenance, could not be stored."),
    "record-damaged": Code("A damaged record, or line of metrics, is ignored."),
    # Summaries and hooks
    "summaries-failed": _python_warning("A writer or its storage has failed."),
    "metric-left-out": Code("A metric is left out of the summaries, the history or a plot."),
    "tracker-failed": Code("A tracker has failed, or has not taken everything."),
    "count-incomplete": Code("A total of `CounterHook` lacks some steps."),
    "zero-gradient": _python_warning("A gradient is all zeros."),
    "trace-failed": _python_warning("A profiler's trace has failed."),
    "trace-truncated": Code("A trace has reached the profiler's limit of events."),
    # Failures and debugging
    "non-finite": Code("A step has given a NaN or an infinity."),
    "no-loss": _python_warning("The step has no metric named `loss` to watch."),
    "spike": Code("A watched metric has spiked."),
    "rollback": Code("The job has gone back to a checkpoint."),
    "replay-differs": Code("A replay differs, or may differ, from the job's own steps."),
    "replay-starts-earlier": Code("A replay cannot start from the nearest checkpoint."),
    "old-dumps": Code("The folder has dumps of later steps, from an earlier start."),
    "debugger-failed": _python_warning("A debugger is out of reach, or gets less than it asks."),
    "watch-incomplete": Code("A debugger does not get a job's last values."),
    # Devices, clusters and exports
    "uneven-annotation": Code("Flax's annotation cannot split a leaf evenly."),
    "leaf-not-sharded": _python_warning("`sharding='fsdp'` cannot split a large leaf."),
    "idle-devices": Code("The job leaves some of its Slurm tasks or GPUs unused."),
    "slow-process": Code("One process keeps the others waiting."),
    "not-requeued": Code("Slurm's job is not requeued."),
    "large-closure": Code("An exported function closes over large arrays."),
    "unstable-export": Code("An export loads only under this version of JAX."),
}


@dataclass(frozen=True)
class Notice:
    """A notice that a job has given `count` times, the last at `time`. Its fields are stored."""

    code: str
    text: str
    time: float
    count: int = 1


def with_notice(notices: tuple[Notice, ...], new: Notice) -> tuple[Notice, ...]:
    """Appends `new`. Only a code's latest few texts stay, so that none crowds out the others."""
    kept = list(notices)
    for old in notices:
        if (old.code, old.text) == (new.code, new.text):
            kept.remove(old)
            new = replace(new, count=old.count + new.count)
    of_this_code = [old for old in kept if old.code == new.code]
    if len(of_this_code) >= MOST_TEXTS_OF_A_CODE:
        kept.remove(of_this_code[0])
    return (*kept, new)


class JobNotices:
    """The notices that one job, or one call such as `evaluate`, has given on this process."""

    def __init__(self, outer: "JobNotices | None") -> None:
        self.outer = outer
        self.has_ended = False
        self.given: tuple[Notice, ...] = ()
        self._subjects: set[tuple[str, str]] = set()
        self._lock = threading.RLock()  # a signal's handler may interrupt the thread that holds it

    def make_current(self) -> None:
        """Gives this thread's next notices to this job. Jobs that take turns call it each turn."""
        _current.set(self)

    def is_first(self, code: str, subject: str) -> bool:
        with self._lock:
            if (code, subject) in self._subjects:
                return False
            if len(self._subjects) >= _MOST_REMEMBERED:
                self._subjects.clear()
            self._subjects.add((code, subject))
            return True

    def add(self, code: str, text: str) -> None:
        with self._lock:
            self.given = with_notice(self.given, Notice(code, text[:MOST_CHARACTERS], time.time()))


_OUTSIDE_JOBS = JobNotices(outer=None)
_current = ContextVar("jaxhooks.notices", default=_OUTSIDE_JOBS)


def notice(
    code: str,
    text: str,
    *,
    once: bool = False,
    about: str | None = None,
    on_every_process: bool = False,
) -> None:
    """Warns the user.

    Args:
        code: A key of `CODES`.
        text: The whole message. Its secrets and control characters are taken out.
        once: Whether to drop the notice if this job has given it before. Outside a job, the
            process counts as the job.
        about: What `once` compares in place of a text that varies, such as a writer's name.
        on_every_process: Whether processes other than process 0 give it too. Only then is JAX
            neither imported nor started.
    """
    is_python_warning = CODES[code].is_python_warning
    if not on_every_process and not _is_chief():
        return
    job = next(current_jobs())
    if once and not job.is_first(code, text if about is None else about):
        return
    text = presentable(text)
    job.add(code, text)
    if not is_python_warning:
        logger.warning(text, extra={"notice": code}, stacklevel=2)
        return
    record = logger.makeRecord(logger.name, logging.WARNING, "", 0, text, (), None)
    record.notice = code
    if logger.filter(record):
        warnings.warn(f"{text} [{code}]", stacklevel=3)


@contextlib.contextmanager
def of_job() -> Iterator[JobNotices]:
    """Collects the notices of a job. Blocks may nest, and may end in any order on any thread."""
    job = JobNotices(outer=next(current_jobs()))
    job.make_current()
    try:
        yield job
    finally:
        job.has_ended = True


def for_this_job(task: Callable[P, T]) -> Callable[P, T]:
    """Wraps a thread's target, so that its notices belong to the job that is current now."""
    job = next(current_jobs())

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        job.make_current()
        return task(*args, **kwargs)

    return run


def current_jobs() -> Iterator[JobNotices]:
    """Yields the job that this thread works for, and then those within which that has begun."""
    job: JobNotices | None = _current.get()
    while job:
        if not job.has_ended:
            yield job
        job = job.outer


def _is_chief() -> bool:
    import jax  # here, since the readers of a workdir give notices and import no JAX

    return jax.process_index() == 0
