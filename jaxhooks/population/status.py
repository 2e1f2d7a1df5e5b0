"""What has failed or stopped: the whole of a lone job, or some members of a population."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxhooks import exact_json
from jaxhooks.errors import NanLossDuringTrainingError
from jaxhooks.escaping import some_lines
from jaxhooks.exact_json import Json
from jaxhooks.goal import Directions
from jaxhooks.notices import notice
from jaxhooks.population.changes import MemberChange, changed, leaves_set_by, sources_of
from jaxhooks.population.members import (
    COPIED_CURVE,
    END_CURVES,
    SET_CURVES,
    Population,
    blanked,
    curve_name,
    encoded_lineages,
    is_per_member,
    label,
    population_of,
)
from jaxhooks.population.runner import PopulationRunner
from jaxhooks.population.vectorised import MembersStep
from jaxhooks.programs.runner import FinishedRun, Runner
from jaxhooks.programs.tracing import StepCall
from jaxhooks.protocol.requests import MemberStopRequest
from jaxhooks.protocol.views import Halt
from jaxhooks.summaries.fan_out import Summaries
from jaxhooks.trees import Leaves, PyTree

_MOST_NAMED = 10  # of the members that fail between two pauses
_MOST_SAMPLED = 256  # if each of so many raises, the error is the whole job's


@dataclass(frozen=True)
class FinalStatus:
    """How the members ended, in the terms of `MemberStatus`."""

    population: Population
    latest: Mapping[str, np.ndarray]
    origins: Mapping[int, Any]
    directions: Directions


class Status:
    """A lone job's. The engine knows of members only through these methods.

    All processes see the same metrics and requests, so they need not agree on any of this.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @property
    def population(self) -> Population | None:
        return None

    @property
    def stop_reason(self) -> str | None:
        """That of the member that stopped last, if none is alive."""
        return None

    def watch(self, metrics: Sequence[str]) -> None:
        """Those metrics must be finite. A lone job's program watches them itself."""

    def failures_in(self, run: FinishedRun) -> list[Halt]:
        """The first steps in it whose watched metrics are not finite, the earliest first."""
        if not run.halted_by:
            return []
        return [Halt(run.last, {name: run.metrics[name][-1] for name in run.halted_by})]

    def non_finite_states(self, members: Collection[int] | None = None) -> list[Halt]:
        """The failures that a look at the state finds, at a pause."""
        indices = self._runner.check_finite().non_finite()
        return [self._halt_for(indices)] if indices else []

    def get_state(self) -> Json:
        return None

    def set_state(self, saved: Json, leaves: Leaves) -> None:
        """Takes that of a checkpoint with as many members, before the runner loads its `leaves`."""

    def outcome(
        self, metrics: dict[str, Any], directions: Directions
    ) -> tuple[PyTree, dict[str, Any], FinalStatus | None]:
        """The result's state, its metrics, and how its members ended."""
        return self._runner.state(), metrics, None

    def last_values(self, name: str, metrics: Mapping[str, Any]) -> np.ndarray:
        """That one of a pause's `metrics`. A member that has stopped has its last value there."""
        return np.asarray(metrics[name])

    # A lone job has no member to do these with.

    def note_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Remembers each member's last values, at a pause and before any stops there."""

    def stop(self, requests: Iterable[MemberStopRequest]) -> None:
        """At a pause, keeps the state of those members as it is from now on."""

    def change(self, changes: Sequence[MemberChange], metrics: dict[str, Any]) -> None:
        """At a pause, makes those changes. A copy gets its source's `metrics` too."""

    def members_with(self, error_of_work: Callable[[], str | None]) -> dict[int, str]:
        """By member, what a step or an evaluation raises in it. It is empty if all members raise.

        The function does that work for the runner's members, and says what it has raised.
        """
        return {}

    def failures_for(self, errors: Mapping[int, str], step: int, work: str) -> list[Halt]:
        """Those members fail at `step`, where what `work` names has raised those errors."""
        return []

    def retire(self, halts: Sequence[Halt]) -> NanLossDuringTrainingError | None:
        """Goes on without the members that have failed so. Returns an error if none is left."""
        return None

    def undo(self, halts: Sequence[Halt]) -> None:
        """Training has gone back to before those failures, whose members are not yet retired."""

    def alone(self, call: StepCall, member: int) -> StepCall:
        """That member's part of a step."""
        return call

    def keep_origin(self, member: int, origin: Any) -> None:
        """Keeps what a hook has found out about that member's failure."""

    def _halt_for(self, leaves: Iterable[int], member: int | None = None) -> Halt:
        names = self._runner.signature.leaf_names
        return Halt(self._runner.step, leaves=tuple(names[i] for i in leaves), member=member)


class MemberStatus(Status):
    """A population's. A member's failure is seen when its run is delivered.

    Until it is retired, at the next pause, its row is still computed, so that hooks can replay it.
    """

    _runner: PopulationRunner

    def __init__(self, runner: PopulationRunner, summaries: Summaries) -> None:
        super().__init__(runner)
        self._population = runner.member_layout.population
        self._summaries = summaries
        self._watched: Sequence[str] = ()
        self._latest: dict[str, np.ndarray] = {}  # each member's last value of each metric
        self._origins: dict[int, Any] = {}
        self._last_reason: str | None = None

    @property
    def population(self) -> Population:
        """With all failures that were seen."""
        return self._population

    @property
    def stop_reason(self) -> str | None:
        return None if self.population.alive.any() else self._last_reason

    def watch(self, metrics: Sequence[str]) -> None:
        self._watched = metrics

    # Failures

    def failures_in(self, run: FinishedRun) -> list[Halt]:
        """It also blanks the metrics that members have after their failures."""
        halts = self._first_failures(run)
        self._fail(halts)
        if self.population is not self._runner.member_layout.population:  # some are not yet retired
            took = self.population.took(np.arange(run.first, run.last + 1)[:, None])
            run.metrics.update({name: blanked(x, took) for name, x in run.metrics.items()})
        return halts

    def non_finite_states(self, members: Collection[int] | None = None) -> list[Halt]:
        """Of those `members`, or of all, that are alive."""
        alive = np.flatnonzero(self.population.alive).tolist()
        rows = alive if members is None else set(members).intersection(alive)
        found = self._runner.check_finite(members=rows).non_finite_rows()
        halts = [self._halt_for(found[member], member) for member in sorted(found)]
        self._fail(halts)
        return halts

    def members_with(self, error_of_work: Callable[[], str | None]) -> dict[int, str]:
        """It halves the members that do the work. That needs no other program."""

        def error_in(members: Sequence[int]) -> str | None:
            with self._runner.with_only(members):
                return error_of_work()

        def errors_among(members: Sequence[int]) -> dict[int, str]:
            error, half = error_in(members), len(members) // 2
            if error is None:
                return {}
            if not half:
                return {members[0]: error}
            return errors_among(members[:half]) | errors_among(members[half:])

        alive = np.flatnonzero(self.population.alive).tolist()
        sample = alive[:: math.ceil(len(alive) / _MOST_SAMPLED)]
        return {} if all(error_in([member]) for member in sample) else errors_among(alive)

    def failures_for(self, errors: Mapping[int, str], step: int, work: str) -> list[Halt]:
        halts = [Halt(step, reason=f"{work} raised {errors[m]}", member=m) for m in errors]
        self._fail(halts)
        return halts

    def alone(self, call: StepCall, member: int) -> StepCall:
        assert isinstance(call.fn, MembersStep)
        return call.fn.alone(call, member)

    def keep_origin(self, member: int, origin: Any) -> None:
        self._origins[member] = origin

    def undo(self, halts: Sequence[Halt]) -> None:
        if undone := {halt.member for halt in halts}:
            failed_at = {m: at for m, at in self.population.failed_at.items() if m not in undone}
            self._population = replace(self.population, failed_at=failed_at)

    def retire(self, halts: Sequence[Halt]) -> NanLossDuringTrainingError | None:
        population = self.population
        lines = [f"{self._label(halt.member)}: {halt}" for halt in halts]
        if len(population.failed_at) < len(population):
            self._runner.keep_only_alive(population)
            left = f"{population.alive.sum()} of {len(population)} members go on."
            text = f"Retired {lines[0]} {left}"
            if len(lines) > 1:
                text = f"Retired {len(lines)} members. {left}\n{some_lines(lines, _MOST_NAMED)}"
            notice("member-retired", text)
            return None
        if earlier := len(population) - len(halts):
            lines.append(f"{earlier} failed before.")
        message = f"No member is left, as all have failed:\n{some_lines(lines, _MOST_NAMED)}"
        origin = next(iter(self._origins.values()), None)
        if origin is not None:
            message += f"\n\nIn {self._label(next(iter(self._origins)))}: {origin}"
        return NanLossDuringTrainingError(message, halts[-1].step, origin)

    def _first_failures(self, run: FinishedRun) -> list[Halt]:
        finite = {
            name: np.isfinite(values).all(axis=tuple(range(2, values.ndim)))
            for name in self._watched
            if (values := run.metrics.get(name)) is not None
        }
        if not finite:
            return []
        is_good = np.logical_and.reduce([*finite.values()])
        halts = []
        for member in np.flatnonzero(self.population.alive & ~is_good.all(axis=0)).tolist():
            row = int(is_good[:, member].argmin())
            bad = {n: run.metrics[n][row, member] for n in finite if not finite[n][row, member]}
            halts.append(Halt(run.first + row, bad, member=member))
        return sorted(halts, key=lambda halt: halt.step)

    def _fail(self, halts: list[Halt]) -> None:
        if steps := {halt.member: halt.step for halt in halts if halt.member is not None}:
            failed_at = {**self.population.failed_at, **steps}
            self._population = replace(self.population, failed_at=failed_at)
            self._write("failed_at", steps)

    # Stops

    def stop(self, requests: Iterable[MemberStopRequest]) -> None:
        reasons = {r.member: r.reason for r in requests if self.population.alive[r.member]}
        if steps := dict.fromkeys(reasons, self._runner.step):
            stopped_at = {**self.population.stopped_at, **steps}
            self._population = replace(self.population, stopped_at=stopped_at)
            self._last_reason = [*reasons.values()][-1]
            self._runner.keep_only_alive(self.population)
            self._write("stopped_at", steps)

    def note_metrics(self, metrics: Mapping[str, Any]) -> None:
        alive = self.population.alive
        for name, value in metrics.items():
            if not is_per_member(value, len(alive)) or np.asarray(value).dtype.kind in "OSU":
                continue
            new, old = blanked(np.asarray(value), alive), self._latest.get(name)
            if old is not None and old.shape == new.shape:
                new[~alive] = old[~alive]
            self._latest[name] = new

    # Changes

    def change(self, changes: Sequence[MemberChange], metrics: dict[str, Any]) -> None:
        old, step = self.population, self._runner.step
        sources = sources_of(changes, len(old))
        self.note_metrics(metrics)
        self._population = new = changed(old, changes, step)
        self._runner.rearrange(new, sources, leaves_set_by(changes))

        copies = sorted({change.member for change in changes if change.source is not None})
        self._latest = {name: values[sources] for name, values in self._latest.items()}
        for name in metrics.keys() & self._latest.keys() if copies else ():
            metrics[name] = np.array(metrics[name])
            metrics[name][copies] = self._latest[name][copies]
        self._origins = {m: origin for m, origin in self._origins.items() if m in new.failed_at}

        points: dict[str, float] = {curve_name(COPIED_CURVE, m): sources[m] for m in copies}
        for curve in END_CURVES:
            revived = getattr(old, curve).keys() - getattr(new, curve).keys()
            points |= {curve_name(curve, member): math.nan for member in revived}
        for member in copies:
            for name, value in new.configs[member].items():
                if value != old.configs[member][name] and not isinstance(value, str):
                    points[curve_name(SET_CURVES + name, member)] = value
        self._summaries.writer("train").scalars(step, points)

    def last_values(self, name: str, metrics: Mapping[str, Any]) -> np.ndarray:
        self.note_metrics({name: metrics[name]})
        return self._latest[name]

    def _write(self, curve: str, steps: Mapping[int, int]) -> None:
        """A step that has raised is not done, and a resume would take back a point there."""
        writer = self._summaries.writer("train")
        for member, step in steps.items():
            writer.scalars(min(step, self._runner.step), {curve_name(curve, member): step})

    def _label(self, member: int | None) -> str:
        assert member is not None
        return label(member, self.population.configs[member])

    # The result and checkpoints

    def outcome(
        self, metrics: dict[str, Any], directions: Directions
    ) -> tuple[PyTree, dict[str, Any], FinalStatus]:
        """The metrics have each member's last values."""
        runner, population = self._runner, self.population
        leaves = runner.state_leaves()
        if (
            runner.member_layout.mesh.is_multi_process
        ):  # so that a process can take any member by itself
            leaves = runner.member_layout.everywhere(leaves)
        has_state = ~np.isin(np.arange(len(population)), [*population.failed_at])
        latest = {name: blanked(values, has_state) for name, values in self._latest.items()}
        metrics = {name: latest.get(name, value) for name, value in metrics.items()}
        state = runner.signature.skeleton.fill(leaves)
        configs, given = [*map(dict, population.configs)], [*map(dict, population.given)]
        plain = replace(population, configs=configs, given=given)  # so that it pickles
        return state, metrics, FinalStatus(plain, latest, dict(self._origins), directions)

    def get_state(self) -> Json:
        """Part of the checkpoint format."""
        population = self.population
        return {
            "configs": exact_json.encode([*population.given]),
            "lineages": encoded_lineages(population.lineages),
            "failed_at": sorted(map(list, population.failed_at.items())),
            "stopped_at": sorted(map(list, population.stopped_at.items())),
            "last_reason": self._last_reason,
            "latest": exact_json.encode(self._latest),
        }

    def set_state(self, saved: Json, leaves: Leaves) -> None:
        self._population = population_of(self.population.given, saved)
        self._last_reason = saved["last_reason"]
        self._latest = exact_json.decode(saved["latest"])
        self._runner.take_over(self.population, leaves)
