"""The commands of `jaxhooks debug serve` and `jaxhooks debug replay`."""

import cmd
import contextlib
import importlib.util
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxhooks.debug.remote.front import (
    Front,
    elements_in_words,
    job_in_words,
    take_steps,
    value_in_words,
    whole_number,
)
from jaxhooks.debug.remote.job import Event, Job, reached_by
from jaxhooks.debug.watch.choice import Watchable, matching
from jaxhooks.debug.watch.slices import index_in_words, shape_of_part
from jaxhooks.escaping import printable, printable_lines, some_of, table
from jaxhooks.trees import describe

_QUIET_SECS = 1.0  # between two showings of a running job's values
_MOST_ROWS = 12

readline: Any = importlib.util.find_spec("readline") and importlib.import_module("readline")


class Console(Front, cmd.Cmd):
    """A prompt in a terminal. Each `do_` method is a command."""

    def __init__(self, hold_before: int | None = None, **settings: Any) -> None:
        cmd.Cmd.__init__(self)
        Front.__init__(self, hold_before, **settings)
        self.prompt = "(debug) " if sys.stdin.isatty() and sys.stdout.isatty() else ""
        self._commands = [name[3:] for name in vars(Console) if name.startswith("do_")]
        self._chosen: Job | None = None
        self._is_prompting = False
        self._quiet_until = 0.0
        self._printing = threading.Lock()

    def run(self) -> None:
        self.say("Type help for the commands.")
        if readline:
            readline.set_completer_delims(" ")  # names have slashes
            if "libedit" in readline.__doc__:  # which `cmd` knows of only from Python 3.13 on
                readline.parse_and_bind("bind ^I rl_complete")
        while not self._is_closed:
            try:
                self.cmdloop()
            except (ValueError, RuntimeError, ConnectionError) as error:
                self.say(str(error))
            except KeyboardInterrupt:
                self._is_closed = self._confirm_quit()

    def say(self, *lines: str) -> None:
        """Prints above the line that is being typed. Any thread may call it."""
        # Names and source come from the network: they must not reach the terminal as commands.
        text = printable_lines("\n".join(lines)) + "\n"
        with self._printing:
            if self._is_prompting and self.prompt and readline:
                typed = readline.get_line_buffer()
                # With libedit, the buffer holds the line before until a key is pressed.
                text = f"\r\x1b[K{text}{self.prompt}{'' if typed.endswith(chr(10)) else typed}"
            print(text, end="", flush=True)

    def preloop(self) -> None:
        self._is_prompting = True

    def precmd(self, line: str) -> str:
        """Spells out the command, whose first letters are enough."""
        self._is_prompting = False
        word, _, rest = ("quit" if line == "EOF" else line).strip().partition(" ")
        name = next((name for name in self._commands if name.startswith(word)), None)
        if name is None:
            raise ValueError(f"There is no command {word!r}. Type help for a list.")
        return f"{name} {rest}" if word else ""

    def postcmd(self, stop: bool, line: str) -> bool:
        self._is_prompting = not self._is_closed
        return self._is_closed

    def emptyline(self) -> bool:
        return False  # and not the last command again

    def completedefault(self, *arguments: Any) -> list[str]:
        names = reached_by(arguments[0], self._chosen) if self._chosen else ()
        return [name for name in names if name.startswith(arguments[0])]

    def _confirm_quit(self) -> bool:
        self._is_prompting = False
        try:
            return input("\nQuit? Jobs will train on. [y/N] ").strip() in ("y", "Y", "yes")
        except (KeyboardInterrupt, EOFError):
            self.say("")
            return True

    def do_list(self, pattern: str) -> None:
        """list [PATTERN]: what can be watched"""
        found = self._matching(pattern or ".*")
        self.say(*table([item.name, item.phase or item.kind, describe(item)] for item in found))

    def do_watch(self, words: str) -> None:
        """watch PATTERN [every N]: show summaries as the job runs"""
        pattern, every = words, 1
        if " every " in words:
            pattern, _, number = words.rpartition(" every ")
            every = whole_number(number)
        self._matching(pattern)
        names = self._job().watch(pattern, summary=True, every_steps=every)
        self.say(f"Watching {some_of(names)}.")

    def do_unwatch(self, pattern: str) -> None:
        """unwatch [PATTERN]: stop showing those, or all"""
        names = self._job().unwatch(pattern or ".*")
        self.say(f"Not watching {some_of(names) if pattern else 'anything'}.")

    def do_break(self, where: str) -> None:
        """break [STEP | PATTERN]: hold the job now, before a step, or at each such value"""
        job = self._job()
        if where.isdecimal():
            job.break_at(int(where))
            self.say(f"Will hold before step {where}.")
        elif where:
            self._matching(where)
            self.say(f"Will hold at each step with {some_of(job.break_on(where))}.")
        else:
            job.hold()
            _wait_for_hold(job)

    def do_delete(self, _: str) -> None:
        """delete: remove all breakpoints"""
        self._job().clear_breakpoints()
        self.say("No breakpoints.")

    def do_step(self, count: str) -> None:
        """step [N]: let the held job take one step, or N"""
        steps, job = whole_number(count or "1"), self._held_job()
        take_steps(job, steps)
        _wait_for_hold(job)

    def do_continue(self, _: str) -> None:
        """continue: release the held job"""
        self._held_job().resume()
        self.say("Running.")

    def do_print(self, text: str) -> None:
        """print PATTERN[SLICE]: one value of the held step, or summaries of several"""
        job = self._held_job()
        pattern, index = self._pattern_and_index(text)
        items = self._matching(pattern)
        summaries = job.read(pattern, summary=True, index=index)
        absent = dict.fromkeys((item.name for item in items), "not reached in this step")
        part = f"[{index}]" if index else ""
        self.say(*table([name + part, str(each)] for name, each in (absent | summaries).items()))
        if len(items) == 1 and shape_of_part(items[0].name, items[0].shape, index):
            for value in job.read(pattern, index=index).values():
                self.say(elements_in_words(np.asarray(value), most=200))

    def do_source(self, pattern: str) -> None:
        """source PATTERN: where a tap or an operation is in the code"""
        found = self._matching(pattern)
        places = {item.traceback: item for item in reversed(found) if item.traceback}
        if not places:
            raise ValueError(
                f"{pattern!r} has no source. Only taps and operations do, unless the job has "
                "send_source=False."
            )
        for item in reversed(places.values()):
            self.say(*_source_lines(item, self._job().sources))

    def do_jobs(self, number: str) -> None:
        """jobs [N]: list the jobs, or turn to job N"""
        jobs = self.server.jobs
        if not jobs:
            raise ValueError(self._no_job())
        if number and whole_number(number) > len(jobs):
            raise ValueError(f"There is no job {number}. The last is job {len(jobs)}.")
        if number:
            self._chosen = jobs[int(number) - 1]
        marks = ("*" if job is self._chosen else " " for job in jobs)
        rows = enumerate(zip(marks, jobs, strict=True), 1)
        self.say(*table([f"{m} {n}", job.name, job_in_words(job)] for n, (m, job) in rows))

    def do_help(self, _: str) -> None:
        """help: this list"""
        rows = (getattr(self, f"do_{name}").__doc__.split(": ", 1) for name in self._commands)
        self.say(
            *table(rows),
            "A pattern is a regular expression for a whole name, or for all before a slash.",
            "One that begins with ops reaches the step's operations, as in: list ops/.*dot_general",
            "A slice is written as for NumPy, as in: print state/w[0, :4]",
            "A command's first letters are enough, and Tab completes names.",
        )

    def do_quit(self, _: str) -> None:
        """quit: leave; jobs train on"""
        self.close()

    def _no_job(self) -> str:
        return f"No job has connected to {self.server.address} yet."

    def _job(self) -> Job:
        if self._chosen is None:
            raise ValueError(self._no_job())
        return self._chosen

    def _matching(self, pattern: str) -> list[Watchable]:
        if not pattern:
            raise ValueError("That needs a name or a pattern. Type list for the names.")
        if not (watchables := reached_by(pattern, self._job())):
            raise ValueError("The job has not listed its values yet. Try again in a moment.")
        return [watchables[name] for name in matching(pattern, watchables)]

    def _pattern_and_index(self, text: str) -> tuple[str, str]:
        """Brackets at the end hold a slice, unless they are part of a pattern that matches."""
        pattern, bracket, rest = text.rpartition("[")
        if not (bracket and rest.endswith("]")):
            return text, ""
        with contextlib.suppress(ValueError):
            self._matching(text)
            return text, ""
        return pattern.rstrip(), index_in_words(bracket + rest)

    def _held_job(self) -> Job:
        job = self._job()
        if job.connected and job.held_before is None:
            raise ValueError("The job is running. Type break to hold it.")
        return job

    def _show(self, event: Event) -> None:
        job = event.job
        label = f"Job {self.server.jobs.index(job) + 1}"
        if event.kind == "connected":
            if self._chosen is None or not self._chosen.connected:
                self._chosen = job
            self.say(f"{label} connected after step {event.step}: {printable(job.name)}")
        elif event.kind == "held":
            self.say(f"{label} is held before step {event.step}.", *_rows(event))
        elif event.kind == "left":
            self.say(f"{label} left after step {event.step}.")
        elif event.values and job is self._chosen and time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_SECS
            self.say(*_rows(event))


def _wait_for_hold(job: Job) -> None:
    with contextlib.suppress(ConnectionError):  # its leaving has been announced
        job.wait_until_held()


def _rows(event: Event) -> list[str]:
    rows = [
        [f"step {event.step}", name, value_in_words(value)] for name, value in event.values.items()
    ]
    more = [f"and {len(rows) - _MOST_ROWS} more"] if len(rows) > _MOST_ROWS else []
    return table(rows[:_MOST_ROWS]) + more


def _source_lines(tap: Watchable, sources: Mapping[str, str]) -> list[str]:
    lines = [f"{printable(tap.name)}, the innermost call last:"]
    for frame in tap.traceback:
        lines.append(f"  {frame.file}:{frame.line} in {frame.function}")
    text = sources.get(frame.file, "").split("\n")
    for number in range(max(frame.line - 3, 1), min(frame.line + 3, len(text)) + 1):
        lines.append(f"{'->' if number == frame.line else '  '} {number:4}  {text[number - 1]}")
    return lines
