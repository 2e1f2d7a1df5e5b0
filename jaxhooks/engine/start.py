"""Brings a job to its first step: restores or builds the state, and begins the hooks."""

from jaxhooks.devices.finite import FiniteCheck
from jaxhooks.engine.job import Job
from jaxhooks.engine.record import Record
from jaxhooks.log import logger
from jaxhooks.protocol.schedule import Schedule
from jaxhooks.workdir.lock import WorkdirLock


def start(job: Job, lock: WorkdirLock | None) -> None:
    job.roster.start_afresh()
    record = _restore_or_build(job)
    if lock is not None:
        lock.record_start(job.step)
    job.summaries.rewind(job.step)
    for hook in job.roster.overriding["begin"]:
        job.roster.call(hook, "begin")
        job.agree()
        if job.agreement.failure:
            raise job.agreement.failure

    _read_agendas(job)
    job.rewind_points.enabled = bool(job.roster.overriding["on_halt"])
    if record is None:
        job.runner.unwatched = set(FiniteCheck(job.runner.leaves).spoiled())
    else:
        _take_up_unfinished(job, record)
    job.agree()
    job.planner.start_at(job.step, job.agreement.now, served=job.resumed)
    job.activity.switch("stepping", "dispatching steps")


def _restore_or_build(job: Job) -> Record | None:
    runner = job.runner
    initial, job.initial = job.initial, None  # a checkpoint may stand in for it
    assert initial is not None
    found = job.saver.load()
    if found is None:
        runner.load(initial.build(), 0, 0)
        job.rewind_points.set(initial.build, {})
        return None
    step, leaves, record = found
    position = record.position(job.agreement.process, job.agreement.processes)
    job.tape.start_at(position)
    runner.load(leaves, step, position.batches)
    runner.unwatched = {i for i, name in enumerate(runner.leaf_names()) if name in record.unwatched}
    runner.check_finite()  # compiled now, and not in the middle of training
    job.take_over(step, record)
    job.resumed, job.saver.unsaved = True, False
    if job.agreement.is_chief:
        logger.info("Resuming from step %d in %s.", step, job.workdir)
    return record


def _read_agendas(job: Job) -> None:
    overriding = job.roster.overriding
    for index, hook in enumerate(job.settings.hooks):
        if not isinstance(hook.schedule, Schedule | None):
            raise TypeError(
                f"{type(hook).__name__}.schedule is {hook.schedule!r}, but must be None or a "
                "Schedule, such as jh.Schedule(every_steps=100)."
            )
        agenda = job.planner.agendas[index]
        agenda.schedule = hook.schedule
        agenda.pauses = index in overriding["at_pause"]
        agenda.inspects = index in overriding["before_step"]


def _take_up_unfinished(job: Job, record: Record) -> None:
    """Does what the interrupted start would have gone on to do."""
    if record.stop_at is not None:
        job.agreement.request("last_step", record.stop_at, True)
    if record.stop_reason is not None:
        job.agreement.request("stop", record.stop_reason)
        job.saver.unsaved = True
    for hook, key in enumerate(job.roster.keys):
        # Another schedule means another hook, though its class is the same.
        if record.failed.get(key) == repr(job.planner.agendas[hook].schedule):
            job.planner.pause_at(hook, job.step)
            job.saver.unsaved = True
