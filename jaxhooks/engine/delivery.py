"""Reads finished runs, gives their metrics to the hooks, and notices a halt."""

import numpy as np

from jaxhooks.engine.job import Job
from jaxhooks.engine.planner import NEVER
from jaxhooks.engine.recovery import Recovery
from jaxhooks.programs.runs import read
from jaxhooks.protocol.hook import Run
from jaxhooks.protocol.views import Halt


def deliver(job: Job) -> None:
    """Waits for the oldest run."""
    agreement, clock = job.agreement, job.settings.clock
    dispatched, previous, asked = job.runs.closed.popleft(), job.step, clock()
    with job.activity("stepping", "waiting for the device"):
        run = read(dispatched.legs)
    job.step = run.last
    job.saver.check()
    job.agree()
    if _take_requested_halt(job):
        return
    job.rewind_points.passed(previous, job.metrics)
    job.delivered, job.metrics = run, run.metrics_at(run.last)
    job.pace.observe(dispatched.steps, dispatched.began, agreement.now)

    later = job.runs.closed[0] if job.runs.closed else job.runs.open
    # The time that it took to dispatch a later run is that run's.
    finished_at = later.began + clock() - asked if later else agreement.now
    newest = later is None and not run.halted_by
    final = newest and job.ends_in_order
    due = job.planner.due_in_run(run.first, run.last, agreement.now, newest=newest, final=final)
    steps = np.arange(run.first, run.last + 1)
    job.roster.deliver(
        Run(steps, run.metrics, steps[:0], run.skipped, run.examples, finished_at), due
    )

    if run.halted_by:
        job.agree()
        if not _take_requested_halt(job, before=run.last):
            values = {name: job.metrics[name] for name in run.halted_by}
            job.recovery = Recovery(job, Halt(run.last, metrics=values))


def drain(job: Job) -> None:
    """Waits for the device. Afterwards all that `after_run` has asked for is agreed."""
    job.runs.close()
    while job.runs.closed:
        deliver(job)
    job.agree()
    _take_requested_halt(job)


def _take_requested_halt(job: Job, before: int = NEVER) -> bool:
    if job.agreement.halt is None:
        return False
    (step, hook, reason), job.agreement.halt = job.agreement.halt, None
    if step < before:
        assert job.delivered is not None
        job.step, job.metrics = step, job.delivered.metrics_at(step)
        job.recovery = Recovery(job, Halt(step, reason=reason), hook)
    return step < before
