"""The protocol that every hook implements."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxhooks.protocol.schedule import Schedule

if TYPE_CHECKING:
    from jaxhooks.programs.program import Program
    from jaxhooks.programs.signature import StepCall
    from jaxhooks.protocol.context import Context


@dataclass(slots=True)
class Run:
    """Consecutive steps that the device has finished.

    Attributes:
        steps: their numbers.
        metrics: host arrays, with a row a step.
        due: those of `steps` that the hook's schedule picks. `at_end` adds the job's last step
            if it is known to be the last by now; `Hook.end` is the sure place to finish.
        skipped: those of `steps` whose update was dropped because of a hook's `skip_on`.
        examples: the rows of their batches, over all processes.
        finished_at: about when the device finished them. `ctx.now()` can be a run later.
    """

    steps: np.ndarray
    metrics: Mapping[str, np.ndarray]
    due: np.ndarray
    skipped: np.ndarray
    examples: int
    finished_at: float


class Hook:
    """Declares what it needs and when, so that the engine can plan around it.

    Override what you need. Only `at_pause` and `before_step` make the device wait.

    Attributes:
        schedule: when the hook is due. Read once, after `begin`.
        halt_on: metrics that halt training at the first step where one is not finite.
        skip_on: metrics that drop a step's update if one of them, or the new state, is not finite.
            Keeping the old state at hand slows every step.
        needs_workdir: the hook writes files, so a job with no workdir gets a temporary one.
    """

    schedule: Schedule | None = None
    halt_on: tuple[str, ...] = ()
    skip_on: tuple[str, ...] = ()
    needs_workdir: bool = False

    def begin(self, ctx: Context) -> None:
        """The state is restored and placed, and no step has run."""

    def on_compile(self, ctx: Context, program: Program) -> None:
        """The step was traced for a new shape of batch, and is about to be compiled.

        The place to check names against `program.metrics`, and the last to change `halt_on`.
        """

    def feed(self, step: int) -> Mapping[str, Any] | None:
        """Keyword arrays for that step, always of one shape. May be asked early or again."""
        return None

    def before_step(self, ctx: Context, call: StepCall) -> None:
        """A step that is due, or that `ctx.pause_before` named, is next. The device waits."""

    def after_run(self, ctx: Context, run: Run) -> None:
        """Gets each step's metrics once and in order, usually while the next run executes."""

    def at_pause(self, ctx: Context) -> None:
        """The hook is due, or asked with `ctx.pause_at`. The device waits at `ctx.step`."""

    def on_halt(self, ctx: Context) -> None:
        """Training halted, for the reason in `ctx.halt`.

        Raise, request a stop or roll back. Otherwise training goes on from `ctx.step`.
        """

    def before_save(self, ctx: Context) -> None:
        """A checkpoint of `ctx.step` is about to be taken."""

    def after_save(self, ctx: Context) -> None:
        """The checkpoint of `ctx.step` is committed. Overriding this makes saves synchronous."""

    def end(self, ctx: Context) -> None:
        """Training stopped in order, not by an error or a signal. The last save is committed."""

    def close(self) -> None:
        """Always called last, even if `begin` was not."""

    def get_state(self) -> Any:
        """What to keep in the checkpoint, as JSON."""
        return None

    def set_state(self, saved: Any) -> None:
        """Takes back what `get_state` gave: before `begin`, and on a rollback."""
