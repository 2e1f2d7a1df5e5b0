"""Sees a job through preemptions: new machines, the same code, a bounded number of times."""

import dataclasses

from . import jobs
from .bundle import Bundle
from .cloud import ChangeRefused, MachinesLost, Tpu
from .logs import Logs
from .machines import Machines
from .order import Order
from .shell import PATIENCE_SECS, POLL_SECS, Shell
from .verdict import Outcome, Verdict, judge
from .workers import Workers

# A spot VM lives for about 30 s after its warning, and the API may tell of its end only then.
_SETTLE_SECS = 60


def supervise(
    shell: Shell, machines: Machines, order: Order | None, bundle: Bundle, max_restarts: int
) -> Verdict:
    """Runs the job until it ends of its own accord. `order` is how to create a lost TPU anew."""
    for restarts in range(max_restarts + 1):
        try:
            if isinstance(machines, Tpu) and order:
                _create(shell, machines, order, patient=restarts > 0)
            workers, attempt = _start(shell, machines, bundle, patient=bool(order or restarts))
        except MachinesLost as lost:
            verdict = Verdict.after(lost.loss)
        else:
            verdict = _see_out(workers, attempt)
        if verdict.outcome is not Outcome.INTERRUPTED:
            return verdict
        if (loss := machines.loss()) and loss.deliberate:
            return Verdict.after(loss)
        if restarts < max_restarts:
            shell.say(f"{verdict.summary} Restart {restarts + 1} of {max_restarts}.")
    summary = f"{verdict.summary} Giving up, as --max-restarts is {max_restarts}."
    return dataclasses.replace(verdict, summary=summary)


def _create(shell: Shell, tpu: Tpu, order: Order, *, patient: bool) -> None:
    """If `patient`, it waits out refusals: a preempted TPU may be changing state, or hold quota."""
    began, said = shell.now(), False
    while True:
        try:
            return tpu.create(order, replace_lost=True)
        except ChangeRefused as error:
            if not patient or shell.now() - began > PATIENCE_SECS:
                raise
            if not said:
                shell.say(f"{error.message}\nIt will be asked again.")
            said = True
        shell.sleep(POLL_SECS)


def _start(
    shell: Shell, machines: Machines, bundle: Bundle, *, patient: bool
) -> tuple[Workers, str]:
    """Starts the job. If `patient`, it waits for workers that are still booting."""
    began, said = shell.now(), False
    while True:
        workers = Workers(shell, machines)
        try:
            return workers, jobs.start(workers, bundle)
        except jobs.Unreachable as error:
            if loss := machines.loss():
                raise MachinesLost(loss, "") from None
            if not patient or shell.now() - began > PATIENCE_SECS:
                raise
            if not said:
                shell.say(f"{error.message}\nWaiting for the workers.")
            said = True
        shell.sleep(POLL_SECS)


def _see_out(workers: Workers, attempt: str) -> Verdict:
    logs = Logs(workers, attempt)
    verdict = jobs.watch(workers, logs, settle_secs=_SETTLE_SECS)
    if verdict.outcome in (Outcome.INTERRUPTED, Outcome.FAILED):
        # Survivors may be saving, and their logs will go with their machines.
        reports = jobs.stop(workers, jobs.GRACE_SECS, by="launcher", attempt=attempt)
        logs.poll()
        if (last_word := judge(reports)).outcome is Outcome.STOPPED:
            return last_word
    return verdict
