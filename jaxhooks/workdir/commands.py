"""How `jaxhooks set`, `save` and `stop` reach a running job, and how it answers.

commands/NAME.json            waits for the job. The names sort by the time of asking.
commands/answered/NAME.json   the same, with the step at which it takes effect, or a refusal

The answers are the record of the job's live changes. A job that comes to such a step again, after
a kill or a rollback, makes the change again.
"""

import contextlib
import operator
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from etils import epath

from jaxhooks.workdir import files
from jaxhooks.workdir.documents import DamagedDocument, Format

_WAITING = "commands"
_ANSWERED = "commands/answered"
_FORMAT = Format(1)


@dataclass(frozen=True)
class Command:
    """Its fields are stored. The job fills in the last three.

    Attributes:
        values: as they were typed.
        at: the step that was asked for, if one was.
        step: the last step before it takes effect.
        number: its place among the commands that the job has accepted, counted from 1.
    """

    action: Literal["set", "save", "stop"]
    values: Mapping[str, str] = field(default_factory=dict)
    member: int | None = None
    at: int | None = None
    step: int = 0
    number: int = 0
    refusal: str = ""

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        command = cls(**fields)
        if command.action not in ("set", "save", "stop"):
            raise ValueError(f"there is no command {command.action!r}")
        if not all(isinstance(value, str) for value in command.values.values()):
            raise TypeError("a value is not text")
        for number in (command.member or 0, command.at or 0, command.step, command.number):
            operator.index(number)
        return command

    def __str__(self) -> str:
        values = [f"{name}={value}" for name, value in self.values.items()]
        member = [] if self.member is None else [f"in member {self.member}"]
        return " ".join([self.action, *values, *member])


def in_force(command: Command, accepted: Iterable[Command]) -> Command:
    """Without the values for which a job that had gone back has been given newer ones."""
    newer = {
        name
        for each in accepted
        if each.number > command.number and each.step < command.step and command.at is None
        if each.member in (None, command.member)
        for name in each.values
    }
    return replace(command, values={n: x for n, x in command.values.items() if n not in newer})


# The side that asks


class Question:
    """A command that waits in a workdir."""

    def __init__(self, workdir: epath.Path, command: Command) -> None:
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        self._content = _FORMAT.encode(asdict(command))
        self._waiting = workdir / _WAITING / name
        self._answered = workdir / _ANSWERED / name

    def ask(self) -> Command | None:
        """Returns the answer, if there is one. Otherwise it sees to it that the command waits.

        A job that is just starting deletes the commands that it finds.
        """
        is_waiting = files.exists(self._waiting)  # first, since the job answers and then deletes
        answer = self.answer()
        if answer is None and not is_waiting:
            files.write(self._waiting, self._content)
        return answer

    def answer(self) -> Command | None:
        return _FORMAT.read_if_intact(self._answered, Command.from_fields)

    def withdraw(self) -> Command | None:
        """Returns the answer, if it has come. A refusal is not kept."""
        _remove(self._waiting)
        answer = self.answer()
        if answer and answer.refusal:
            _remove(self._answered)
        return answer


# The job's side


def has_waiting(workdir: epath.Path) -> bool:
    return bool(_names(workdir / _WAITING))


def waiting(workdir: epath.Path) -> Iterator[tuple[str, Command]]:
    """The commands that have no answer, with their names. What is not one is deleted."""
    for name in _names(workdir / _WAITING):
        path = workdir / _WAITING / name
        try:
            if files.exists(workdir / _ANSWERED / name):
                _remove(path)
            else:
                yield name, _FORMAT.read(path, Command.from_fields)
        except (DamagedDocument, FileNotFoundError, _FORMAT.refusal):
            _remove(path)


def answer(workdir: epath.Path, name: str, command: Command) -> None:
    files.write(workdir / _ANSWERED / name, _FORMAT.encode(asdict(command)))
    with contextlib.suppress(Exception):  # or else the next look deletes it
        files.sync(workdir / _ANSWERED)
        _remove(workdir / _WAITING / name)


def forget_waiting(workdir: epath.Path) -> None:
    """For a new start. They were meant for an earlier one, unless their sender asks again."""
    for name in _names(workdir / _WAITING):
        _remove(workdir / _WAITING / name)


def accepted(workdir: epath.Path) -> list[Command]:
    """The commands that the job has accepted in all its starts, in the order of their effects."""
    folder = workdir / _ANSWERED
    found = (_FORMAT.read_if_intact(folder / name, Command.from_fields) for name in _names(folder))
    commands = [command for command in found if command and not command.refusal]
    return sorted(commands, key=operator.attrgetter("step", "number"))


def _names(folder: epath.Path) -> list[str]:
    return [name for name in files.file_names(folder) if name.endswith(".json")]


def _remove(path: epath.Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        files.remove(path)
