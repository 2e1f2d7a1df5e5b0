"""What happens while the device waits: hooks, the finite check, the save, the stop."""

from jaxhooks.engine.halt import Halt
from jaxhooks.engine.job import Job
from jaxhooks.engine.recovery import Recovery
from jaxhooks.log import logger


def serve_pause(job: Job) -> None:
    """All runs are delivered. Afterwards the job goes on, has `stopped`, or has a halt to serve."""
    if job.recovery is not None:
        job.recovery.serve()
        return
    began = job.agreement.now
    _call_due_hooks(job)
    if job.ends_in_order:  # perhaps only since one of them asked
        _call_due_hooks(job)
    stopping = job.stop_reason is not None
    if stopping or job.agreement.save:
        _check_and_save(job, stopping)
    job.stopped = stopping and job.recovery is None
    job.planner.discount_pause(began, job.agreement.now)


def _call_due_hooks(job: Job) -> None:
    due = job.planner.take_pause(job.step, final=job.ends_in_order)
    for hook in due:
        job.roster.call(hook, "at_pause")
    if due:
        job.saver.unsaved |= job.has_trained
        job.agree()


def _check_and_save(job: Job, stopping: bool) -> None:
    agreement, saver = job.agreement, job.saver
    wanted = agreement.save or bool(saver.retentions)
    saving = wanted and saver.unsaved and saver.may_save
    if saving and job.roster.overriding["before_save"]:
        job.roster.call_all("before_save")
        job.agree()
    agreement.save = False
    checking = saving or (stopping and saver.unsaved and not agreement.failure)
    if checking and _is_finite(job, saving) and saving and saver.save():
        step = job.step
        job.rewind_points.set(lambda: saver.reload(step), job.metrics)
        if job.roster.overriding["after_save"]:
            saver.wait()
            job.agree()
            if agreement.may_save:
                job.roster.call_all("after_save")
                job.agree()


def _is_finite(job: Job, saving: bool) -> bool:
    """If it is not, training halts, unless that would tell nobody anything new."""
    with job.activity("saving", "checking that the state is finite"):
        spoiled = job.runner.check_finite().spoiled()
    if not spoiled:
        return True
    names = job.runner.leaf_names()
    halt = Halt(job.step, leaves=tuple(names[index] for index in spoiled))
    guarded = saving or job.roster.overriding["on_halt"]
    asked_to_stop_here = job.halted_at == job.step and job.agreement.stop_reason
    if guarded and not (job.agreement.failure or asked_to_stop_here):
        job.recovery = Recovery(job, halt)
    else:
        logger.warning("%s%s", halt, " This state is not saved." if saving else "")
    return False
