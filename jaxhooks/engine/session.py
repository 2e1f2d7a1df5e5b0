"""Starts a job, and ends it so that nothing is lost and nothing is left running."""

import contextlib
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from etils import epath

from jaxhooks import notices
from jaxhooks.cluster import slurm
from jaxhooks.cluster.peers import Peers, joined, require_alike, require_shared
from jaxhooks.data.epochs import Epochs
from jaxhooks.data.repeating import epoch_length
from jaxhooks.devices.isolation import isolated_jax_config
from jaxhooks.engine.blueprint import Blueprint
from jaxhooks.engine.hook_set import close_all
from jaxhooks.engine.job import InternalHook, Job
from jaxhooks.engine.result import Result
from jaxhooks.engine.signals import Signals
from jaxhooks.engine.trainer import Phase, Trainer
from jaxhooks.errors import summary_of
from jaxhooks.jaxprs.fingerprints import text_digest
from jaxhooks.log import logger, root_logger_held
from jaxhooks.population.vectorised import with_users_step
from jaxhooks.programs.compile_cache import CompileCache
from jaxhooks.programs.forked_optimizers import ForkedOptimizers
from jaxhooks.programs.snapshots import Record, Snapshot, no_leaves
from jaxhooks.programs.state import InitialState
from jaxhooks.protocol.hook import Settings
from jaxhooks.protocol.requests import SaveRequest, StopRequest
from jaxhooks.redaction import redacted_text
from jaxhooks.trees import PyTree
from jaxhooks.workdir.lock import WorkdirLock
from jaxhooks.workdir.notice_file import recording_notices

# Reads the job that is forked, with leaves in the form and the places of the initial state.
ReadParent = Callable[[InitialState, Peers, Settings], Snapshot]


@dataclass
class Session:
    job: Job
    trainer: Trainer
    notices: notices.JobNotices
    result: Result | None = None  # not the job's, or a hook's `ctx` would keep the state alive


@contextlib.contextmanager
def running(
    settings: Settings,
    state: PyTree,
    batches: Any,
    read_parent: ReadParent | None,
    *,
    internal_hooks: Sequence[InternalHook] = (),
    is_replay: bool = False,
) -> Iterator[Session]:
    """A job that has started, and that holds the workdir's lock and the signals.

    After the block, even if it raises, the job trains on until it stops. A replay does not.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(root_logger_held())
        job_notices = stack.enter_context(notices.of_job())
        at_last = stack.enter_context(contextlib.ExitStack())  # once the workdir is let go
        if isinstance(batches, Epochs):
            stack.enter_context(batches.unchanged())
        peers = stack.enter_context(joined())
        try:
            require_alike(peers, _shared(settings, batches))
            workdir = _workdir(settings, peers)
            devices = list(settings.mesh.devices.flat)
            cache = CompileCache(settings.compile_cache, settings.workdir, devices)
            stack.enter_context(cache).load_early()
            with isolated_jax_config():
                blueprint, initial = Blueprint.of(settings, state, batches)
                del state  # so that its arrays can be freed
                lock = WorkdirLock(workdir if peers.is_chief else None)
                stack.callback(lock.close)
            job = Job(
                blueprint,
                workdir,
                lock,
                peers,
                cache=cache,
                internal_hooks=internal_hooks,
                is_replay=is_replay,
            )
            control = job.control
            signals = Signals(control, job.hooks.interrupt)
            stack.enter_context(signals)
            at_last.callback(_requeue_if_warned, job, signals)
            stack.enter_context(_recording_the_stop(job))
            stack.enter_context(_recording_notices(job, job_notices))
            require_shared(peers, workdir)
        except BaseException:
            close_all([*settings.hooks, *(settings.writers if peers.is_chief else ())])
            raise
        session = Session(job, Trainer(job), job_notices)
        try:
            with job.isolated():
                origin = _load(job, initial, read_parent)
                del initial, read_parent  # a checkpoint may stand in for them
                _begin(job, origin)
            try:
                yield session
            except BaseException as error:
                if session.trainer.phase is not Phase.TRAINING:
                    raise
                control.fail(error)
            job_notices.make_current()
            with job.isolated():
                session.result = _finish(job, session.trainer, job_notices)
        except BaseException as error:
            control.fail(error, may_save=False)
        finally:
            _close(job)
        if failure := control.error or control.decision.failure:
            for hook in internal_hooks:
                hook.on_failure(job, failure)
            raise failure
        if peers.is_chief and control.decision.signal in (None, signal.SIGINT):
            _read_history(session.result)
    _pass_on_signal(session, signals)


# The start


def _shared(settings: Settings, batches: Any) -> dict[str, object]:
    """What must be the same on every process."""
    members = settings.members
    counts_epochs = any(getattr(hook.schedule, "every_epochs", None) for hook in settings.hooks)
    return {
        "steps": settings.steps,
        "steps_per_run": settings.steps_per_run,
        "fuse": settings.fuse,
        "compiler_options": sorted((settings.compiler_options or {}).items()),
        "lint": settings.lint,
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
    notices.notice(
        "temporary-workdir",
        f"{writing[0]} writes files, but the job has no workdir. Using the temporary folder "
        f"{folder} for this start. Pass workdir= to keep them and to resume.",
    )
    return epath.Path(folder)


def _load(job: Job, initial: InitialState, read_parent: ReadParent | None) -> Snapshot | None:
    """Gives the job its newest checkpoint, or else its parent's, or else its initial state.

    Returns the snapshot of a checkpoint, without its leaves.
    """
    job.hooks.start_afresh()

    def before_read(record: Record) -> None:
        for hook in job.internal_hooks:
            hook.before_read(job, record)

    snapshot = job.checkpointer.resume(before_read)
    if snapshot is None and job.settings.workdir:
        job.stepper.batches.require_resumable()
    if snapshot is not None:
        _resume(job, initial, snapshot, is_fork=False)
    elif read_parent is not None:
        snapshot = job.checkpointer.read_parent(
            lambda: read_parent(initial, job.peers, job.settings)
        )
        _resume(job, initial, snapshot, is_fork=True)
    else:
        job.timeline.start_from(Snapshot(0, initial.build, {}))
        job.hyperparameters.start_afresh(job.runner.state_leaves)
        job.timeline.set_replay_start(initial.build)
    for hook in job.internal_hooks:
        hook.after_load(job, initial, snapshot)
    if job.has_checkpoint and job.is_chief:
        logger.info("Resuming from step %d in %s.", job.step, job.workdir)
    return snapshot and replace(snapshot, load=no_leaves)


def _resume(job: Job, initial: InitialState, snapshot: Snapshot, *, is_fork: bool) -> None:
    runner, record, steps = job.runner, snapshot.record, job.settings.steps
    job.stepper.batches.take_over(record["data"])
    takes_steps = is_fork or steps is None or steps > snapshot.step
    leaves = job.hyperparameters.take_over(
        initial, snapshot.load(), record, takes_steps=takes_steps
    )
    signature = runner.signature.promoted_by(leaves)
    optimizers = ForkedOptimizers(signature, record["course"], snapshot.new_schedules)
    job.stepper.use_signature(with_users_step(signature, optimizers.with_ages))
    job.status.set_state(record["members"], leaves)
    job.timeline.start_from(replace(snapshot, load=lambda: leaves))

    names = enumerate(runner.signature.leaf_names)
    unwatched = [index for index, name in names if name in record["unwatched"]]
    runner.unwatch(unwatched, non_finite_at_first=True)
    check = runner.check_finite()  # compiled now, and not in the middle of training
    if is_fork:  # whose new leaves may begin non-finite too
        runner.unwatch([*unwatched, *check.non_finite()], non_finite_at_first=True)

    job.set_state(record)
    job.mark_resumed(optimizers, is_fork=is_fork)
    if not is_fork:
        job.use_checkpoint_as_replay_start()
    elif job.timeline.may_replay:  # the parent may be gone before a replay
        job.timeline.set_replay_start_on_host()


def _begin(job: Job, origin: Snapshot | None) -> None:
    """Begins the summaries and the hooks, and plans the first run."""
    control, summaries, settings, step = job.control, job.summaries, job.settings, job.step
    job.lock.record_start(step, is_resumed=job.has_checkpoint)
    begin = summaries.begin_on_trial if job.has_checkpoint else summaries.begin
    begin(step, settings.config, settings.members or ())
    summaries.rewind(step if job.has_checkpoint else -1)
    if origin and origin.settings_to_set:
        job.set_members(origin.settings_to_set)
    for hook in job.hooks.overriding["begin"]:
        job.hooks.call(hook, "begin")
        control.agree("a hook's begin")
        if control.decision.failure:
            raise control.decision.failure

    job.checkpointer.bests.settle()
    job.planner.set_schedules([each and job.in_steps(each) for each in job.hooks.schedules()])
    if origin is None:
        job.runner.unwatch(job.runner.check_finite().non_finite(), non_finite_at_first=True)
    else:
        job.checkpointer.recall_bests(step)
        _take_up_unfinished_work(job, origin.record)
        job.halts.stop_if_none_is_left()
    control.agree("the start")
    job.planner.start_at(step, control.now, served=job.is_resumed)
    job.stopwatch.switch("stepping", "dispatching steps")


def _take_up_unfinished_work(job: Job, record: Record) -> None:
    """Asks for what the interrupted start would have gone on to do."""
    step = job.step
    if record["stop_reason"] is not None:
        job.control.request(StopRequest(record["stop_reason"], cause=step))
        job.checkpointer.mark_unsaved()
    for hook, key in enumerate(job.hooks.keys):
        # Another schedule means another hook, though its class is the same.
        if record["failed"].get(key) == repr(job.planner.schedule(hook)):
            job.planner.pause_at(hook, step, cause=step)
            job.checkpointer.mark_unsaved()
        if step in record["pauses"].get(key, {}).get("at", ()):  # a signal cut the pause short
            job.control.request(SaveRequest(is_target=False))
            job.checkpointer.mark_unsaved()


# The end


def _finish(job: Job, trainer: Trainer, given: notices.JobNotices) -> Result | None:
    """Trains on to the stop, and ends the hooks. None if there is no state to return."""
    if job.is_replay:
        job.control.agree("the end of a replay")
        return None
    job.stepper.batches.stop_pushing()
    trainer.finish()
    reason, record = job.stepper.stop_reason, _record_for_result(job)
    if job.stepper.ends_in_order:
        job.hooks.call_together("end")
    if reason is None or trainer.phase is Phase.BROKEN:
        return None
    state, metrics, members = job.status.outcome(job.metrics, job.checkpointer.bests.directions)
    return Result(
        job.runner.signature.refs.state.with_refs(state),
        job.step,
        metrics,
        reason,
        _record=record,
        _curves=job.workdir or job.summaries.history(),
        _members=members,
        _notices=given.given,
    )


def _record_for_result(job: Job) -> Record | str:
    """The record, or the reason that there is none. A result may never be forked."""
    hooks, checkpointer = job.hooks, job.checkpointer
    try:
        is_saved = not checkpointer.has_unsaved_work
        states = hooks.saved_states if is_saved else hooks.get_states(may_raise=True)
        return checkpointer.with_directions(job.get_state(states, {}))
    except Exception as error:
        return summary_of(error)


def _close(job: Job) -> None:
    control = job.control
    patience = 0 if control.is_abandoned else 1 if control.decision.signal else 10

    def close_summaries() -> None:
        failure = control.error or control.decision.failure
        reason = control.reason_for(failure) if failure else job.stepper.stop_reason
        job.summaries.close(reason or "error")

    with contextlib.ExitStack() as stack:  # each runs, last first, whatever the others raise
        stack.callback(job.release)
        stack.callback(job.stepper.batches.close, patience)
        stack.callback(close_summaries)
        stack.callback(job.hooks.close)
        stack.callback(job.checkpointer.close)
        if not control.is_abandoned:
            waiting = job.stopwatch("saving", "waiting for a checkpoint to be committed")
            with waiting, control.failing_on_error(may_save=False):
                job.checkpointer.wait_for_last()


@contextlib.contextmanager
def _recording_the_stop(job: Job) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        detail = redacted_text(summary_of(error))
        job.lock.record_stop(job.step, job.control.reason_for(error), detail)
        raise
    job.lock.record_stop(job.step, job.stepper.stop_reason or "error")


def _recording_notices(job: Job, given: notices.JobNotices) -> AbstractContextManager[None]:
    """A start that takes no step records nothing."""
    stepper, lock = job.stepper, job.lock
    workdir = job.workdir if job.is_chief else None
    return recording_notices(given, workdir, lambda: stepper.has_trained and lock.may_write())


def _requeue_if_warned(job: Job, signals: Signals) -> None:
    """Even after an error, since Slurm's warning kills workers that began before the job did.

    An error with another cause comes again at the next start, and ends that without a requeue.
    """
    control = job.control
    is_warned = (control.decision.signal or signals.received) == slurm.WARNING
    if is_warned and control.is_chief and not control.is_abandoned:
        slurm.requeue(can_resume=job.can_resume)


def _read_history(result: Result | None) -> None:
    """Reads it before the workdir can change or go. If this fails, the first use tries again."""
    with contextlib.suppress(Exception):
        _ = result and result.history


def _pass_on_signal(session: Session, signals: Signals) -> None:
    """Ends the program as the signal would have, now that the job is saved."""
    if signals.deferred is not None:
        raise signals.deferred
    number = session.job.control.decision.signal or signals.received
    if number == signal.SIGINT:
        interrupt = KeyboardInterrupt(f"Stopped at step {session.job.step}.")
        interrupt.result = session.result  # type: ignore[attr-defined]
        raise interrupt
    if number is not None:
        raise SystemExit(128 + number)
