"""Decides where runs end and which hooks are due. Pure: no JAX, and no clock of its own."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxhooks.protocol.schedule import Schedule

NEVER = sys.maxsize


@dataclass
class Agenda:
    """When one hook is due."""

    schedule: Schedule | None = None
    pauses: bool = False  # it overrides at_pause
    inspects: bool = False  # it overrides before_step
    asked_at: set[int] = field(default_factory=set)
    asked_before: set[int] = field(default_factory=set)
    paused_at: int = -1
    inspected: int = -1
    timer_started: float = 0.0
    timer_rang: bool = False  # for a pause that has not ended

    def get_state(self, step: int) -> dict[str, Any]:
        """What a checkpoint of `step` must hold, so that no call is lost or made twice."""
        state = {
            "at": sorted(self.asked_at),
            "before": sorted(self.asked_before),
            "paused": self.paused_at == step,
            "inspected": self.inspected == step + 1,
        }
        return {name: value for name, value in state.items() if value}

    def set_state(self, step: int, saved: dict[str, Any]) -> None:
        self.asked_at, self.asked_before = set(saved.get("at", ())), set(saved.get("before", ()))
        self.paused_at = step if saved.get("paused") else -1
        self.inspected = step + 1 if saved.get("inspected") else -1

    def next_step(self, first: int) -> int:
        """The first step from `first` on that the schedule picks."""
        return next(iter(self.schedule.steps_in(first, NEVER) if self.schedule else ()), NEVER)

    def next_pause(self, first: int) -> int:
        return min([self.next_step(first), *self.asked_at]) if self.pauses else NEVER

    def next_inspection(self, first: int) -> int:
        first += first == self.inspected
        return min([self.next_step(first), *self.asked_before]) if self.inspects else NEVER

    @property
    def deadline(self) -> float:
        if self.schedule is None or self.schedule.every_secs is None:
            return math.inf
        return self.timer_started + self.schedule.every_secs

    @property
    def at_end(self) -> bool:
        return self.schedule is not None and self.schedule.at_end


class Planner:
    """Plans a job's runs around its hooks' agendas.

    Attributes:
        next_pause: the next step at which the device must wait: for a hook, or to stop.
        next_inspection: the next step before which it must wait.
        next_deadline: the next time at which a timed hook wants it to wait.
    """

    def __init__(self, hooks: int, last_step: int | None, steps_per_run: int | None) -> None:
        self.agendas = [Agenda() for _ in range(hooks)]
        self.last_step = last_step
        self._steps_per_run = steps_per_run
        self.start_at(0, 0.0)

    def start_at(self, step: int, now: float, *, served: bool = False) -> None:
        """Plans from `step`. `served`: its pause is over, as it is for a checkpoint's step."""
        self._start = step
        self._first_unserved = step + served
        self._first_uninspected = step + 1
        self._quiet_before_step, self._quiet_before_time = step, now
        for agenda in self.agendas:
            if agenda.paused_at > step:
                agenda.paused_at = -1
            agenda.timer_started = now
        self._replan()

    def stop_at(self, step: int) -> None:
        self.last_step = step if self.last_step is None else min(step, self.last_step)
        self._replan()

    def pause_at(self, hook: int, step: int) -> None:
        self.agendas[hook].asked_at.add(step)
        self._replan()

    def pause_before(self, hook: int, step: int) -> None:
        self.agendas[hook].asked_before.add(step)
        self._replan()

    def end_of_run(self, first: int, step: int, length: int) -> int:
        """The last step of the run that began with `first`, now that `step` is dispatched.

        `length` counts only where `steps_per_run` is not fixed.
        """
        if self._steps_per_run is None:
            last = first - 1 + length
        else:
            last = first + (self._start - first) % self._steps_per_run
        return max(step, min(last, self.next_pause, self.next_inspection - 1))

    def due_in_run(
        self, first: int, last: int, now: float, *, newest: bool, final: bool
    ) -> dict[int, Sequence[int]]:
        """By hook, the steps of a finished run that its schedule picks, where there are any.

        `newest`: nothing later is dispatched, so a timed hook can still have the state of `last`.
        `final`: training stops at `last`.
        """
        due: dict[int, Sequence[int]] = {}
        if last < self._quiet_before_step and now < self._quiet_before_time and not final:
            return due
        for hook, agenda in enumerate(self.agendas):
            steps: Sequence[int] = agenda.schedule.steps_in(first, last) if agenda.schedule else ()
            if now >= agenda.deadline and (newest or not (agenda.pauses or agenda.inspects)):
                steps = (last,)
                agenda.timer_started, agenda.timer_rang = now, agenda.pauses
                if agenda.pauses:
                    self.pause_at(hook, last)
                if agenda.inspects:
                    self.pause_before(hook, last + 1)
            elif final and agenda.at_end and last not in steps:
                steps = (*steps, last)
            if steps:
                due[hook] = steps
        self._quiet_before_step = min((a.next_step(last + 1) for a in self.agendas), default=NEVER)
        self._quiet_before_time = min((a.deadline for a in self.agendas), default=math.inf)
        return due

    def take_pause(self, step: int, *, final: bool) -> list[int]:
        """The hooks to call at a pause at `step`, each given out once."""
        due = []
        for hook, agenda in enumerate(self.agendas):
            ending = final and agenda.pauses and agenda.at_end and agenda.paused_at != step
            if ending or agenda.next_pause(self._first_unserved) <= step:
                due.append(hook)
                agenda.paused_at = step
            agenda.asked_at = {later for later in agenda.asked_at if later > step}
        self._first_unserved = step + 1
        self._replan()
        return due

    def take_inspection(self, step: int) -> list[int]:
        """The hooks to call before `step`, each given out once."""
        due = []
        for hook, agenda in enumerate(self.agendas):
            if agenda.next_inspection(self._first_uninspected) <= step:
                due.append(hook)
                agenda.inspected = step
            agenda.asked_before = {later for later in agenda.asked_before if later > step}
        self._first_uninspected = step + 1
        self._replan()
        return due

    def end_pause(self, now: float) -> None:
        """Restarts the timers that caused it, so that a slow hook leaves time to train."""
        for agenda in self.agendas:
            if agenda.timer_rang:
                agenda.timer_started, agenda.timer_rang = now, False
        self._replan()

    def _replan(self) -> None:
        pauses = [agenda.next_pause(self._first_unserved) for agenda in self.agendas]
        self.next_pause = min([*pauses, NEVER if self.last_step is None else self.last_step])
        self.next_inspection = min(
            (agenda.next_inspection(self._first_uninspected) for agenda in self.agendas),
            default=NEVER,
        )
        self.next_deadline = min(
            (agenda.deadline for agenda in self.agendas if agenda.pauses or agenda.inspects),
            default=math.inf,
        )
