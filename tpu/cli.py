"""The `jaxhooks-tpu` command."""

import contextlib
import shlex
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import click

from . import jobs, options as given, supervisor
from .logs import Logs
from .machines import Hosts
from .shell import LaunchError, Shell
from .verdict import Outcome, Verdict, describe, judge
from .workers import Workers, listed

_TPU = "TARGET is a TPU's name, with --zone."
_MACHINES = "TARGET is a TPU's name, with --zone, or a list of hosts such as ssh:box1,me@box2."


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, epilog=_MACHINES)
@click.version_option(package_name="jaxhooks")
def main() -> None:
    """Get Cloud TPUs, and run a job on all their workers."""


@main.command(epilog=_TPU)
@given.target_options
@given.order_options
def create(**options: Any) -> None:
    """Ask for a TPU, and wait until it is ready.

    The request is a queued resource, which waits its turn even after Ctrl-C.
    """
    shell = given.shell_from(options, tpu_exists=False)
    tpu = given.tpu_from(shell, options)
    with _on_ctrl_c(shell, f"The request stays queued until `jaxhooks-tpu delete {tpu.target}`."):
        tpu.create(given.order_from(options))


@main.command(epilog=_TPU)
@given.target_options
def delete(**options: Any) -> None:
    """Delete a TPU, with all that is on its disks.

    Its queued resource goes too, even one that still waits for machines.
    """
    shell = given.shell_from(options)
    existed = given.tpu_from(shell, options).delete()
    shell.say("Deleted." if existed else f"There is no {options['target']} in {options['zone']}.")


@main.command(cls=given.JobCommand, epilog=_MACHINES)
@given.target_options
@given.job_options
@click.option("-f", "--follow", is_flag=True, help="Print the logs, and exit as the job does.")
def run(follow: bool, **options: Any) -> None:
    """Send your code to every worker, and start a job there.

    COMMAND runs detached, so it goes on when this terminal closes.

    \b
    jaxhooks-tpu run my-tpu --zone us-west4-a -- python train.py
    """
    shell = given.shell_from(options)
    machines = given.machines_from(shell, options)
    bundle = given.bundle_from(options)
    workers = Workers(shell, machines)
    attempt = jobs.start(workers, bundle)
    if follow:
        _follow(workers, Logs(workers, attempt))
    shell.say(f"Watch it with `jaxhooks-tpu logs {machines.target} --follow`.")


@main.command(cls=given.JobCommand, epilog=_MACHINES)
@given.target_options
@given.order_options
@given.job_options
@click.option(
    "--max-restarts",
    type=given.Count(min=0),
    default=10,
    show_default=True,
    help="How many times to start the job again.",
)
@click.option("--delete-when-done", is_flag=True, help="Delete the TPU if the job succeeds.")
def supervise(max_restarts: int, delete_when_done: bool, **options: Any) -> None:
    """Run a job to its end, through preemptions.

    Creates the TPU, runs COMMAND, and does both again after each preemption. A TPU that was
    preempted is deleted first. The job's own error is never retried.
    """
    on_hosts = options["target"].startswith(Hosts.PREFIX)
    on_tpu = not on_hosts or delete_when_done or given.orders_a_tpu(options)
    shell = given.shell_from(options, tpu_exists=False, preempt_once=on_tpu and max_restarts > 0)
    tpu = given.tpu_from(shell, options) if on_tpu else None
    order = given.order_from(options) if on_tpu else None
    machines = tpu or given.machines_from(shell, options)
    bundle = given.bundle_from(options)
    with _on_ctrl_c(
        shell, "The job and its machines go on. Repeat the command to supervise again."
    ):
        verdict = supervisor.supervise(shell, machines, order, bundle, max_restarts)
    shell.say(verdict.summary)
    if tpu and delete_when_done and verdict.outcome is Outcome.FINISHED:
        tpu.delete()
    elif tpu:
        shell.say(f"A TPU is billed or holds quota until `jaxhooks-tpu delete {tpu.target}`.")
    sys.exit(verdict.exit_status)


@main.command(epilog=_MACHINES)
@given.target_options
def status(**options: Any) -> None:
    """Show the job's state on every worker. Exits 0 unless something is wrong."""
    workers = _workers(options)
    _, reports = jobs.latest(workers)
    if job := next((each for each in reports if each.command), None):
        started = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job.started_at))
        workers.shell.show(f"{shlex.join(job.command)}  (started {started})")
    verdict = judge(reports)
    if verdict.outcome in (Outcome.UNKNOWN, Outcome.FAILED) and (loss := workers.machines.loss()):
        verdict = Verdict.after(loss)
    for report in reports:
        workers.shell.show(f"  {report.worker} {describe(report)}")
    workers.shell.show(verdict.summary)
    sys.exit(verdict.exit_status)


@main.command(epilog=_MACHINES)
@given.target_options
@click.option("-f", "--follow", is_flag=True, help="Go on to the job's end, and exit as it does.")
@click.option("-n", "--tail", type=given.Count(min=1), help="Only each worker's last lines.")
@click.option(
    "--worker",
    "only",
    metavar="NAME",
    multiple=True,
    help="Only this one, as `status` names it. Repeatable.",
)
def logs(follow: bool, tail: int | None, only: tuple[str, ...], **options: Any) -> None:
    """Print the latest job's output from every worker."""
    workers = _workers(options)
    for name in only:
        if name not in workers.names and not options["dry_run"]:
            raise LaunchError(f"There is no worker {name!r}. They are: {', '.join(workers.names)}.")
    attempt, reports = jobs.latest(workers)
    if attempt or options["dry_run"]:
        log = Logs(workers, attempt, tail=tail, only=only)
        if follow and attempt:
            _follow(workers, log)
        reports = log.poll()
    jobs.reached([each for each in reports if not only or each.worker in only], "Logs are missing.")
    if not attempt:
        workers.shell.say("No job has been started.")


@main.command(epilog=_MACHINES)
@given.target_options
@click.option(
    "--grace",
    type=given.Count(min=0),
    default=jobs.GRACE_SECS,
    show_default=True,
    metavar="SECS",
    help="How long the job gets to save, before SIGKILL.",
)
def stop(grace: int, **options: Any) -> None:
    """Stop the job, and wait while it saves.

    Sends it SIGTERM on every worker. The machines stay.
    """
    workers = _workers(options)
    reports = jobs.stop(workers, grace)
    answered = [each for each in reports if each.state != "unreachable"]
    if answered:
        workers.shell.say(listed((each.worker, describe(each)) for each in answered))
    jobs.reached(reports, "The job may still be running there.")
    if any(each.state == "running" for each in reports):
        raise LaunchError("The job has outlived SIGKILL. Reboot the workers that still run it.")


def _workers(options: dict[str, Any]) -> Workers:
    shell = given.shell_from(options)
    return Workers(shell, given.machines_from(shell, options))


def _follow(workers: Workers, log: Logs) -> NoReturn:
    with _on_ctrl_c(
        workers.shell, f"The job goes on until `jaxhooks-tpu stop {workers.machines.target}`."
    ):
        verdict = jobs.watch(workers, log)
    workers.shell.say(verdict.summary)
    sys.exit(verdict.exit_status)


@contextlib.contextmanager
def _on_ctrl_c(shell: Shell, what_remains: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        shell.say(f"\n{what_remains}")
        sys.exit(130)
