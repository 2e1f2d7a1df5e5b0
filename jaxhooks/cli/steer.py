"""`jaxhooks set`, `save` and `stop`: ask a running job, and say at which step it has done so."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from jaxhooks.cli.option_types import Seconds, WholeNumber
from jaxhooks.escaping import presentable

if TYPE_CHECKING:  # they are imported late, so that --help does not wait for them
    from jaxhooks.reader import WorkdirReader
    from jaxhooks.workdir.commands import Command

_timeout = click.option("--timeout", type=Seconds(), default=300, help="How long to wait.")


@click.command("set")
@click.argument("workdir")
@click.argument("assignments", nargs=-1, required=True, metavar="NAME=VALUE...")
@click.option("--member", type=WholeNumber(min=0), help="Change this member, and not all.")
@click.option("--at", type=WholeNumber(min=0), help="Wait until this step is done.")
@_timeout
def set_command(
    workdir: str, assignments: tuple[str, ...], member: int | None, at: int | None, timeout: float
) -> None:
    """Change numbers in a running job, such as learning_rate=1e-4.

    A NAME is a member's setting, or the end of the path of one scalar leaf of the state. The change
    holds through kills and rollbacks. If the job in WORKDIR refuses one VALUE, it sets none.
    """
    values = _values(assignments)
    with _running_job(workdir, timeout) as job:
        answer = job.ask(action="set", values=values, member=member, at=at)
    words = str(answer).removeprefix("set ")
    verb = "Set" if at is None else "Will set"
    click.echo(presentable(f"{verb} {words} after step {answer.step}."))


@click.command("save")
@click.argument("workdir")
@_timeout
def save_command(workdir: str, timeout: float) -> None:
    """Have a running job save a checkpoint now.

    The job in WORKDIR trains on. Prints the step, once its checkpoint is complete.
    """
    with _running_job(workdir, timeout) as job:
        step = job.ask(action="save").step
        job.wait(lambda reader: _has_saved(reader, step), f"saved step {step}")
    click.echo(f"Saved step {step}.")


@click.command("stop")
@click.argument("workdir")
@_timeout
def stop_command(workdir: str, timeout: float) -> None:
    """Have a running job save and stop.

    Prints the step, once the job in WORKDIR has ended. Its next start trains on.
    """
    with _running_job(workdir, timeout) as job:
        step = job.ask(action="stop").step
        job.wait(lambda reader: _has_saved(reader, step), f"saved step {step}")
        job.wait(job.has_ended, f"stopped at step {step}")
    click.echo(f"Saved and stopped at step {step}.")


COMMANDS = set_command, save_command, stop_command


def _values(assignments: tuple[str, ...]) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        if not (name and value):
            raise click.UsageError(
                f"{assignment!r} is not NAME=VALUE. Write it without spaces: learning_rate=1e-4"
            )
        if name in values:
            raise click.UsageError(f"{name!r} is given twice. Give it one value.")
        values[name] = value
    return values


def _has_saved(reader: WorkdirReader, step: int) -> bool:
    return any(saved >= step for saved in reader.checkpoints)


@contextlib.contextmanager
def _running_job(workdir: str, timeout: float) -> Iterator[_RunningJob]:
    try:
        yield _RunningJob(workdir, timeout)
    except click.Abort:
        raise
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise click.ClickException(presentable(str(error))) from None


class _RunningJob:
    def __init__(self, workdir: str, timeout: float) -> None:
        from jaxhooks.reader import WorkdirReader
        from jaxhooks.workdir import files
        from jaxhooks.workdir.paths import resolve_path

        self._path = resolve_path(workdir, "WORKDIR")
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._every_secs = files.system_of(self._path).poll_secs / 4
        if not files.exists(self._path) or self.has_ended(WorkdirReader(self._path)):
            raise ValueError(f"No job is running in {self._path}. Name a live job's workdir.")

    def has_ended(self, reader: WorkdirReader) -> bool:
        if reader.is_running is None:  # the storage cannot tell
            return reader.start is None or reader.start.reason is not None
        return not reader.is_running

    def ask(self, **fields: Any) -> Command:
        """Returns the job's answer, or raises its refusal. No command is left behind."""
        from jaxhooks.workdir.commands import Command, Question

        question = Question(self._path, Command(**fields))
        failure = None
        try:
            self.wait(lambda _: question.ask() is not None, "taken the command")
        except (TimeoutError, ProcessLookupError) as error:
            failure = error
        finally:
            answer = question.withdraw()
        if answer is None:
            raise RuntimeError(f"{failure} The command is withdrawn, and has changed nothing.")
        if answer.refusal:
            raise ValueError(answer.refusal)
        return answer

    def wait(self, condition: Callable[[WorkdirReader], bool], done: str) -> None:
        """Raises if the job ends first, or the time is up. `done` is the condition in words."""
        from jaxhooks.background import wait_until
        from jaxhooks.reader import WorkdirReader

        def is_met() -> bool:
            reader = WorkdirReader(self._path)
            has_ended = self.has_ended(reader)  # first, so that its last act is not missed
            if condition(reader):
                return True
            if has_ended:
                raise ProcessLookupError(f"The job in {self._path} ended before it had {done}.")
            return False

        time_limit = self._deadline - time.monotonic()
        if not wait_until(is_met, every_secs=self._every_secs, time_limit=time_limit):
            raise TimeoutError(
                f"Within {self._timeout:g} s the job has not {done}. It may be compiling, "
                "evaluating or saving: give a longer --timeout."
            )
