"""Starts a job, and ends it so that nothing is lost and nothing is left running."""

import contextlib
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from etils import epath

from jaxhooks.cluster import slurm
from jaxhooks.cluster.peers import Peers, joined, require_alike, require_shared
from jaxhooks.data.epochs import Epochs
from jaxhooks.data.repeating import epoch_length
from jaxhooks.engine.assembly import Parts
from jaxhooks.engine.blueprint import Blueprint
from jaxhooks.engine.control import Control
from jaxhooks.engine.forks import Fork
from jaxhooks.engine.hook_set import close_all
from jaxhooks.engine.result import Result
from jaxhooks.engine.shield import without_mesh
from jaxhooks.engine.signals import Signals
from jaxhooks.engine.trainer import Phase, Trainer
from jaxhooks.errors import summary_of
from jaxhooks.log import root_logger_held, warn
from jaxhooks.programs.digests import text_digest
from jaxhooks.protocol.hook import Settings
from jaxhooks.redaction import redacted_text
from jaxhooks.trees import PyTree
from jaxhooks.workdir.lock import WorkdirLock

TrainerT = TypeVar("TrainerT", bound=Trainer)


@dataclass
class Session(Generic[TrainerT]):
    trainer: TrainerT
    result: Result | None = None  # not the trainer's, or a hook's `ctx` would keep the state alive


@contextlib.contextmanager
def running(
    kind: type[TrainerT], settings: Settings, state: PyTree, batches: Any, fork: Fork | None
) -> Iterator[Session[TrainerT]]:
    """A job that has started, and that holds the workdir's lock and the signals.

    After the block, even if it raises, the job trains on until it stops.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(root_logger_held())
        at_last = stack.enter_context(contextlib.ExitStack())  # once the workdir is let go
        if isinstance(batches, Epochs):
            stack.enter_context(batches.unchanged())
        peers = stack.enter_context(joined())
        try:
            require_alike(peers, _shared(settings, batches))
            workdir = _workdir(settings, peers)
            with without_mesh():
                blueprint, initial = Blueprint.of(settings, state, batches)
                del state  # so that its arrays can be freed
                lock = WorkdirLock(workdir if peers.is_chief else None)
                stack.callback(lock.close)
                parts = Parts(blueprint, workdir, lock, peers)
            trainer, control = kind(parts), parts.control
            stack.enter_context(signals := Signals(control, parts.hooks.interrupt))
            at_last.callback(_requeue_if_warned, trainer, control, signals)
            stack.enter_context(_recording_the_stop(trainer, control))
            require_shared(peers, workdir)
        except BaseException:
            close_all([*settings.hooks, *(settings.writers if peers.is_chief else ())])
            raise
        try:
            with trainer.shielded():
                record = trainer.restore_or_build(initial, fork)
                del initial, fork  # a checkpoint may stand in for them
                trainer.begin(record)
            try:
                yield (session := Session(trainer))
            except BaseException as error:
                if trainer.phase >= Phase.STOPPED:
                    raise
                control.fail(error)
            with trainer.shielded():
                session.result = trainer.finish()
        except BaseException as error:
            control.fail(error, may_save=False)
        finally:
            trainer.close()
        if failure := control.error or control.decision.failure:
            raise failure
        if peers.is_chief and control.decision.signal in (None, signal.SIGINT):
            _read_history(session.result)
    if signals.deferred is not None:
        raise signals.deferred
    number = control.decision.signal or signals.received
    if number == signal.SIGINT:
        interrupt = KeyboardInterrupt(f"Stopped at step {trainer.step}.")
        interrupt.result = session.result  # type: ignore[attr-defined]
        raise interrupt
    if number is not None:
        raise SystemExit(128 + number)


def _requeue_if_warned(trainer: Trainer, control: Control, signals: Signals) -> None:
    """Even after an error, since Slurm's warning kills workers that began before the job did.

    An error with another cause comes again at the next start, and ends that without a requeue.
    """
    is_warned = (control.decision.signal or signals.received) == slurm.WARNING
    if is_warned and control.is_chief and not control.is_abandoned:
        slurm.requeue(can_resume=trainer.can_resume)


def _read_history(result: Result | None) -> None:
    """Now, before the workdir can change or go. If this fails, the first use tries again."""
    with contextlib.suppress(Exception):
        _ = result and result.history


def _shared(settings: Settings, batches: Any) -> dict[str, object]:
    """What must be the same on every process."""
    members = settings.members
    counts_epochs = any(getattr(hook.schedule, "every_epochs", None) for hook in settings.hooks)
    return {
        "steps": settings.steps,
        "steps_per_run": settings.steps_per_run,
        "fuse": settings.fuse,
        "compiler_options": sorted((settings.compiler_options or {}).items()),
        "seed": settings.seed,
        "members": members and f"{len(members)} with the digest {text_digest(*map(dict, members))}",
        "batch_sharding": settings.batch_sharding,
        "workdir": settings.workdir,
        "mesh": dict(settings.mesh.shape),
        "hooks": [(type(hook).__name__, hook.schedule) for hook in settings.hooks],
        "the length of an epoch": epoch_length(batches) if counts_epochs else None,
    }


def _workdir(settings: Settings, peers: Peers) -> epath.Path | None:
    needy = [h for h in settings.hooks if h.needs_workdir != "or_writers" or not settings.writers]
    writing = [type(hook).__name__ for hook in needy if hook.needs_workdir]
    if settings.workdir is not None or not writing:
        return settings.workdir
    folder = peers.exchange(tempfile.mkdtemp(prefix="jaxhooks-") if peers.is_chief else None)[0]
    warn(
        f"{writing[0]} writes files, but the job has no workdir. Using the temporary folder "
        f"{folder} for this start. Pass workdir= to keep them and to resume."
    )
    return epath.Path(folder)


@contextlib.contextmanager
def _recording_the_stop(trainer: Trainer, control: Control) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        detail = redacted_text(summary_of(error))
        trainer.lock.record_stop(trainer.step, control.reason_for(error), detail)
        raise
    trainer.lock.record_stop(trainer.step, trainer.stop_reason or "error")
