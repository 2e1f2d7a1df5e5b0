"""Decides where runs end and which hooks are due. Pure: no devices, and no clock."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxhooks.exact_json import Json
from jaxhooks.protocol.requests import LastStepRequest, PauseRequest, PlanRequest
from jaxhooks.protocol.schedule import Schedule, next_step

NEVER = sys.maxsize

_RUN_SECS = 0.2  # long enough to hide a dispatch, short enough to answer a signal at once
_MOST_RUN_SECS = 1.0
_SECS_A_CPU_BUFFER = 100 * 3.5e-6  # a hundred times what it adds to a dispatch
_GROWTH = 4
_LONGEST = 16_384


@dataclass
class Agenda:
    """When one hook is due.

    Attributes:
        asked_at, asked_before: the steps that it has asked for, each with its request's cause.
        timer_head_start: what had gone by of its interval at the checkpoint.
    """

    schedule: Schedule | None = None
    pauses: bool = False  # it overrides at_pause
    inspects: bool = False  # it overrides before_step
    asked_at: dict[int, int] = field(default_factory=dict)
    asked_before: dict[int, int] = field(default_factory=dict)
    paused_at: int = -1
    inspected: int = -1
    timer_started: float = 0.0
    timer_head_start: float = 0.0
    timer_rang: bool = False  # for a pause that has not ended

    def get_state(self, step: int, now: float | None, inspects_again: bool) -> dict[str, Json]:
        """What a checkpoint of `step` must hold, so that no call is lost or made twice.

        With `now`, its timer goes on from there. `inspects_again`: a call before the next step
        does not count.
        """
        is_inspected = self.inspected == step + 1
        again = {step + 1} if is_inspected and inspects_again else set()
        is_timed = self.pauses and self.deadline < math.inf and not self.timer_rang
        state = {
            "at": sorted(self.asked_at),
            "before": sorted(self.asked_before.keys() | again),
            "paused": self.paused_at == step,
            "inspected": is_inspected and not again,
            "elapsed": now is not None and is_timed and now - self.timer_started,
        }
        return {name: value for name, value in state.items() if value}

    def set_state(self, step: int, saved: dict[str, Json]) -> None:
        self.asked_at = dict.fromkeys(saved.get("at", ()), step)
        self.asked_before = dict.fromkeys(saved.get("before", ()), step)
        self.paused_at = step if saved.get("paused") else -1
        self.inspected = step + 1 if saved.get("inspected") else -1
        self.timer_head_start = saved.get("elapsed", 0.0)

    def undo_after(self, step: int) -> None:
        self.asked_at = {at: cause for at, cause in self.asked_at.items() if cause <= step}
        self.asked_before = {at: cause for at, cause in self.asked_before.items() if cause <= step}

    def next_step(self, first: int) -> int:
        """The first step from `first` on that the schedule picks."""
        step = next_step(self.schedule, first) if self.schedule else None
        return NEVER if step is None else step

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
        lasting_stop: the `last_step` that hooks asked for while training, if any.
    """

    def __init__(
        self, agendas: Sequence[Agenda], last_step: int | None, steps_per_run: int | None
    ) -> None:
        self.last_step, self.steps_per_run = last_step, steps_per_run
        self.lasting_stop: int | None = None
        self._agendas, self._given_last_step = agendas, last_step
        self._pausing = [agenda for agenda in agendas if agenda.pauses]
        self._inspecting = [agenda for agenda in agendas if agenda.inspects]
        self._stops: list[LastStepRequest] = []
        self.start_at(0, 0.0)

    def schedule(self, hook: int) -> Schedule | None:
        return self._agendas[hook].schedule

    def set_schedules(self, schedules: Sequence[Schedule | None]) -> None:
        for agenda, schedule in zip(self._agendas, schedules, strict=True):
            agenda.schedule = schedule

    def get_states(
        self, step: int, now: float | None = None, *, inspects_again: bool = False
    ) -> list[dict[str, Json]]:
        return [agenda.get_state(step, now, inspects_again) for agenda in self._agendas]

    def set_states(self, step: int, states: Sequence[dict[str, Json]]) -> None:
        for agenda, saved in zip(self._agendas, states, strict=True):
            agenda.set_state(step, saved)

    def start_at(self, step: int, now: float, *, served: bool = False) -> None:
        """Plans from `step`. `served`: its pause is over, as it is for a checkpoint's step."""
        self._start = step
        self._first_unserved = step + served
        self._first_uninspected = step + 1
        self._quiet_before_step, self._quiet_before_time = step, now
        for agenda in self._agendas:
            if agenda.paused_at > step:
                agenda.paused_at = -1
            agenda.timer_started, agenda.timer_head_start = now - agenda.timer_head_start, 0.0
        self._replan()

    def grant(self, request: PlanRequest) -> None:
        match request:
            case LastStepRequest():
                if not any(_covers(stop, request) for stop in self._stops):
                    self._set_stops([*self._stops, request])
            case PauseRequest(hook, step, is_before, cause):
                (self.pause_before if is_before else self.pause_at)(hook, step, cause)

    def pause_at(self, hook: int, step: int, cause: int = 0) -> None:
        self._agendas[hook].asked_at.setdefault(step, cause)
        self._replan()

    def pause_before(self, hook: int, step: int, cause: int = 0) -> None:
        self._agendas[hook].asked_before.setdefault(step, cause)
        self._replan()

    def undo_after(self, step: int) -> None:
        for agenda in self._agendas:
            agenda.undo_after(step)
        self._set_stops([stop for stop in self._stops if stop.cause <= step])

    def end_of_run(self, first: int, step: int, length: int) -> int:
        """The last step of the run that began with `first`, now that `step` is dispatched.

        `length` counts only where `steps_per_run` is not fixed.
        """
        if self.steps_per_run is None:
            last = first - 1 + length
        else:
            last = first + (self._start - first) % self.steps_per_run
        return max(step, min(last, self.next_pause, self.next_inspection - 1))

    def take_due(
        self, first: int, last: int, now: float, *, newest: bool, final: bool
    ) -> dict[int, Sequence[int]]:
        """By hook, the steps of a finished run that its schedule picks. Timers that ring restart.

        `newest`: nothing later is dispatched, so a timed hook can still have the state of `last`.
        `final`: training stops at `last`.
        """
        due: dict[int, Sequence[int]] = {}
        if last < self._quiet_before_step and now < self._quiet_before_time and not final:
            return due
        for hook, agenda in enumerate(self._agendas):
            steps: Sequence[int] = agenda.schedule.steps_in(first, last) if agenda.schedule else ()
            if now >= agenda.deadline and (newest or not (agenda.pauses or agenda.inspects)):
                steps = (last,)
                agenda.timer_started, agenda.timer_rang = now, agenda.pauses
                if agenda.pauses:
                    self.pause_at(hook, last, last)
                if agenda.inspects:
                    self.pause_before(hook, last + 1, last)
            elif final and agenda.at_end and last not in steps:
                steps = (*steps, last)
            if steps:
                due[hook] = steps
        self._quiet_before_step = min((a.next_step(last + 1) for a in self._agendas), default=NEVER)
        self._quiet_before_time = min((a.deadline for a in self._agendas), default=math.inf)
        return due

    def take_pause(self, step: int, *, final: bool) -> list[int]:
        """The hooks to call at a pause at `step`, each given out once."""
        due = []
        for hook, agenda in enumerate(self._agendas):
            ending = final and agenda.pauses and agenda.at_end and agenda.paused_at != step
            if ending or agenda.next_pause(self._first_unserved) <= step:
                due.append(hook)
                agenda.paused_at = step
            agenda.asked_at = {at: cause for at, cause in agenda.asked_at.items() if at > step}
        self._first_unserved = step + 1
        self._replan()
        return due

    def take_inspection(self, step: int) -> list[int]:
        """The hooks to call before `step`, each given out once."""
        due = []
        for hook, agenda in enumerate(self._agendas):
            if agenda.next_inspection(self._first_uninspected) <= step:
                due.append(hook)
                agenda.inspected = step
            agenda.asked_before = {at: why for at, why in agenda.asked_before.items() if at > step}
        self._first_uninspected = step + 1
        self._replan()
        return due

    def end_pause(self, now: float) -> None:
        """Restarts the timers that caused it, so that a slow hook leaves time to train."""
        for agenda in self._agendas:
            if agenda.timer_rang:
                agenda.timer_started, agenda.timer_rang = now, False
        self._replan()

    def _set_stops(self, stops: list[LastStepRequest]) -> None:
        given = [] if self._given_last_step is None else [self._given_last_step]
        self._stops, self.last_step = stops, min([*given, *(s.step for s in stops)], default=None)
        self.lasting_stop = min((stop.step for stop in stops if stop.is_lasting), default=None)
        self._replan()

    def _replan(self) -> None:
        pauses = [agenda.next_pause(self._first_unserved) for agenda in self._pausing]
        self.next_pause = min([*pauses, NEVER if self.last_step is None else self.last_step])
        self.next_inspection = min(
            (agenda.next_inspection(self._first_uninspected) for agenda in self._inspecting),
            default=NEVER,
        )
        self.next_deadline = min(
            (agenda.deadline for agenda in (*self._pausing, *self._inspecting)),
            default=math.inf,
        )


class Pace:
    """How long a run should be. It changes no number.

    On CPU a dispatch takes its time from the steps, so runs are longer if the state has many
    `cpu_buffers`: one for each leaf and device.

    Attributes:
        run_secs: the time that a run should take.
        length: how many steps the next run should have.
        step_secs: the recent time a step, or infinity until a run has finished.
    """

    def __init__(self, cpu_buffers: int) -> None:
        self.run_secs = min(max(_RUN_SECS, cpu_buffers * _SECS_A_CPU_BUFFER), _MOST_RUN_SECS)
        self.length = 1
        self.step_secs = float("inf")
        self._steps = self._secs = self._last_finished = 0.0

    def observe(self, steps: int, dispatched: float, finished: float) -> None:
        # A run that is read late seems quick, and the one before it slow: so average over both.
        began = max(dispatched, self._last_finished) if self._steps else dispatched
        self._steps = self._steps / 2 + steps
        self._secs = self._secs / 2 + finished - began
        self._last_finished = finished
        self.step_secs = self._secs / self._steps
        fitting = self.run_secs / self.step_secs if self.step_secs > 0 else _LONGEST
        self.length = max(1, int(min(fitting, self.length * _GROWTH, _LONGEST)))


def _covers(old: LastStepRequest, new: LastStepRequest) -> bool:
    return old.step <= new.step and old.cause <= new.cause and old.is_lasting >= new.is_lasting
