"""Serves `jaxhooks set`, `save` and `stop`, at a pause that it asks for when one has come."""

import contextlib
from dataclasses import asdict, replace
from typing import Any

from jaxhooks.background import PeriodicThread
from jaxhooks.engine.job import InternalHook, Job, job_of
from jaxhooks.errors import NanLossDuringTrainingError
from jaxhooks.escaping import printable
from jaxhooks.log import logger
from jaxhooks.notices import notice
from jaxhooks.population.members import Setting, checked_member
from jaxhooks.protocol.hook import Context
from jaxhooks.protocol.requests import PauseRequest, SaveRequest, StopRequest
from jaxhooks.workdir import commands, files
from jaxhooks.workdir.commands import Command, in_force

STOP_REASON = "command"
_LEAST_POLL_SECS = 0.5


class SteeringHook(InternalHook):
    """Only the chief reads and answers. All processes check each command, and carry it out.

    The answer is stored before the change is made, so no kill can undo what it has promised.
    """

    def __init__(self) -> None:
        self._accepted: list[Command] = []  # in the order of their effects
        self._done = (0, 0)  # the step and the number of the last that the state includes
        self._thread: PeriodicThread | None = None
        self._ctx: Context | None = None

    def begin(self, ctx: Context) -> None:
        job, workdir = job_of(ctx), ctx.workdir
        if workdir is None:
            return
        self._ctx = ctx
        if job.is_fork:  # whose parent's numbers mean nothing here
            self._done = (0, 0)
        found = []
        if ctx.is_chief:
            with contextlib.suppress(OSError):  # a full or read-only disk is for saves to report
                commands.forget_waiting(workdir)
            found = [asdict(command) for command in commands.accepted(workdir)]
        self._accepted = [Command(**fields) for fields in job.peers.exchange(found)[0]]
        self._plan(ctx)

        def look() -> None:
            with contextlib.suppress(Exception):  # the sender is told that nobody has answered
                if job.runner.programs.ready and commands.has_waiting(workdir):
                    job.control.request(PauseRequest(ctx._hook, 0, is_before=False))

        if ctx.is_chief:
            every_secs = max(_LEAST_POLL_SECS, files.system_of(workdir).poll_secs)
            self._thread = PeriodicThread(look, every_secs, "jaxhooks-commands")

    def at_pause(self, ctx: Context) -> None:
        job = job_of(ctx)
        job.hooks.let_finish()
        self._set_what_is_due(ctx)
        if job.control.decision.reason_to_stop:  # the sender learns that the job has ended
            return
        for name, fields in job.peers.exchange(_waiting(ctx))[0]:
            command = self._judged(ctx, Command(**fields))
            if job.peers.exchange(_store_answer(ctx, name, command))[0] and not command.refusal:
                self._accept(ctx, command)

    def after_rewind(self, ctx: Context) -> None:
        if self._done[0] > ctx.step:
            self._done = (ctx.step, len(self._accepted))
        self._plan(ctx)

    def close(self) -> None:
        thread = self._thread
        self._thread = None
        if thread:
            thread.close()
        if self._ctx:
            self._point_to_last_change(job_of(self._ctx).control.error)
            self._ctx = None

    def get_state(self) -> list[int]:
        return list(self._done)

    def set_state(self, saved: list[int]) -> None:
        self._done = (saved[0], saved[1])

    def _judged(self, ctx: Context, command: Command) -> Command:
        """The command with its answer."""
        step = ctx.step if command.at is None else command.at
        try:
            if step < ctx.step:
                raise ValueError(
                    f"--at is {step}, but the job is at step {ctx.step} already. Name a later "
                    "step, or leave --at out."
                )
            if ctx.last_step is not None and step >= ctx.last_step and command.action == "set":
                raise ValueError(
                    f"The job ends with step {ctx.last_step}, so a change after step {step} would "
                    "reach none of its steps."
                )
            if command.member is not None:
                checked_member(command.member, len(ctx.population or ()), "the job")
            if command.action == "set":
                job_of(ctx).event_to_set(_values(job_of(ctx), command), command.member)
        except (ValueError, TypeError) as error:
            return replace(command, refusal=str(error))
        number = 1 + max((each.number for each in self._accepted), default=0)
        return replace(command, step=step, number=number)

    def _accept(self, ctx: Context, command: Command) -> None:
        self._accepted = sorted([*self._accepted, command], key=_place)
        if command.action == "set":
            self._set_what_is_due(ctx)
            return
        if ctx.is_chief:
            logger.info("Asked to %s at step %d.", command.action, ctx.step)
        control = job_of(ctx).control
        control.request(SaveRequest(is_target=command.action == "save"))
        if command.action == "stop":
            control.request(StopRequest(STOP_REASON))

    def _ahead(self, step: int) -> list[Command]:
        """The changes from that step on that the state does not include."""
        changes = [command for command in self._accepted if command.action == "set"]
        return [each for each in changes if each.step >= step and _place(each) > self._done]

    def _plan(self, ctx: Context) -> None:
        for command in self._ahead(ctx.step):
            job_of(ctx).planner.pause_at(ctx._hook, command.step)

    def _set_what_is_due(self, ctx: Context) -> None:
        job = job_of(ctx)
        for command in self._ahead(ctx.step):
            if command.step > ctx.step:
                break
            self._done = _place(command)
            try:
                job.set(_values(job, in_force(command, self._accepted)), command.member)
            except (ValueError, TypeError) as error:  # as for a member that has failed since
                notice("command-dropped", f"After step {ctx.step}, could not {command}. {error}")
            job.control.request(SaveRequest(is_target=False))  # a replay reads its journal
        self._plan(ctx)

    def _point_to_last_change(self, error: BaseException | None) -> None:
        """A mistyped value is saved like any other, so a restart would diverge again."""
        changes = [each for each in self._accepted if each.action == "set"]
        made = [each for each in changes if _place(each) <= self._done]
        if made and isinstance(error, NanLossDuringTrainingError):
            error.add_note(
                f"After step {made[-1].step} a command has {printable(str(made[-1]))}. If that is "
                "the cause, start again with a hook that gives ctx.set a better value in `begin`."
            )


def _place(command: Command) -> tuple[int, int]:
    return command.step, command.number


def _waiting(ctx: Context) -> list[Any]:
    """The chief's list of names and fields. If storage fails, the next look tries again."""
    with contextlib.suppress(Exception):
        if ctx.is_chief and ctx.workdir and ctx.owns_workdir:
            return [[name, asdict(command)] for name, command in commands.waiting(ctx.workdir)]
    return []


def _store_answer(ctx: Context, name: str, command: Command) -> bool:
    if not (ctx.is_chief and ctx.workdir):
        return False
    try:
        commands.answer(ctx.workdir, name, command)
    except Exception as error:
        text = f"Could not answer the command to {command}, so it waits: {error}"
        notice("record-failed", text, once=True, about=name)
        return False
    return True


def _values(job: Job, command: Command) -> dict[str, Setting]:
    config = job.population.configs[0] if job.population else {}
    return {
        name: text if isinstance(config.get(name), str) else _parsed(text)
        for name, text in command.values.items()
    }


def _parsed(text: str) -> Setting:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text
