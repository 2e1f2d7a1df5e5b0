"""What happens while the device waits: hooks, the finite check, the save, the stop."""

from jaxhooks.engine.job import Job
from jaxhooks.engine.recovery import Recovery
from jaxhooks.log import logger
from jaxhooks.protocol.views import Halt


def serve_pause(job: Job) -> None:
    """All runs are delivered. Afterwards the job goes on, has `stopped`, or has a halt to serve."""
    if job.recovery is not None:
        job.recovery.serve()
        return
    _call_due_hooks(job)
    if job.ends_in_order:  # perhaps only since one of them asked
        _call_due_hooks(job)

    stopping, saver = job.stop_reason is not None, job.saver
    wanted = job.agreement.save or (stopping and bool(saver.retentions))
    if wanted and saver.unsaved and saver.may_save:
        _save(job)
    elif stopping and saver.unsaved and not job.agreement.failure:
        _check_finite(job, saving=False)
    if job.recovery is None:  # else the save is still owed, should a hook mend the state
        job.agreement.save, job.stopped = False, stopping
    job.planner.end_pause(job.agreement.now)


def _call_due_hooks(job: Job) -> None:
    due = job.planner.take_pause(job.step, final=job.ends_in_order)
    for hook in due:
        job.roster.call(hook, "at_pause")
    if due:
        job.saver.unsaved |= job.has_trained
        job.agree()
    if set(due) & set(job.roster.overriding["feed"]):
        job.rewind_points.clear()  # it may feed earlier steps differently from now on


def _save(job: Job) -> None:
    job.call_all("before_save")
    if not _check_finite(job, saving=True):
        return
    if not job.saver.save():
        return
    job.mark_checkpoint()
    if job.roster.overriding["after_save"]:
        job.saver.wait()
        job.agree()
        if job.agreement.may_save:
            job.call_all("after_save")


def _check_finite(job: Job, *, saving: bool) -> bool:
    """If the state is not, training halts, unless that would tell nobody anything new."""
    with job.activity("saving", "checking that the state is finite"):
        spoiled = job.runner.check_finite().spoiled()
    if not spoiled:
        return True
    names = job.runner.leaf_names()
    halt = Halt(job.step, leaves=tuple(names[index] for index in spoiled))
    guarded = saving or job.roster.overriding["on_halt"]
    asked_to_stop_here = job.step in job.halts and job.agreement.stop_reason
    if guarded and not (job.agreement.failure or asked_to_stop_here):
        job.recovery = Recovery(job, halt)
    else:
        logger.warning("%s%s", halt, " This state is not saved." if saving else "")
    return False
