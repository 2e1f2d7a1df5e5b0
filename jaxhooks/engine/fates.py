"""What has become of each member of a population."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxhooks import exact_json
from jaxhooks.errors import NanLossDuringTrainingError
from jaxhooks.exact_json import Json
from jaxhooks.lineage import by_heir, rows_of
from jaxhooks.log import logger
from jaxhooks.members import Population, blanked, curve_name, is_per_member, label
from jaxhooks.programs.member_runner import PopulationRunner
from jaxhooks.programs.runner import FinishedRun
from jaxhooks.programs.tracing import StepCall
from jaxhooks.programs.vectorised import MembersStep
from jaxhooks.protocol.requests import MemberStopRequest
from jaxhooks.protocol.views import Halt
from jaxhooks.summaries.fan_out import Summaries
from jaxhooks.trees import Leaves, PyTree, some_lines

_MOST_NAMED = 10  # of the members that fail between two pauses


@dataclass(frozen=True)
class FinalFates:
    """How the members ended, in the terms of `Fates`."""

    population: Population
    latest: Mapping[str, np.ndarray]
    origins: Mapping[int, Any]


class Fates:
    """A failure is seen when its run is delivered, and its member retired at the next pause.

    All processes see the same metrics and requests, so they need not agree on any of this.

    Attributes:
        population: with all failures that were seen.
        unserved: those whose members still have their seats.
        latest: the last value that each member had of each metric.
        origins: by member, what a hook has found out about its failure.
    """

    def __init__(self, runner: PopulationRunner, summaries: Summaries, is_chief: bool) -> None:
        self.population = runner.seats.population
        self.unserved: list[Halt] = []
        self.latest: dict[str, np.ndarray] = {}
        self.origins: dict[int, Any] = {}
        self._runner, self._summaries, self._is_chief = runner, summaries, is_chief
        self._watched: Sequence[str] = ()
        self._last_reason: str | None = None

    def watch(self, metrics: Sequence[str]) -> None:
        self._watched = metrics

    @property
    def stop_reason(self) -> str | None:
        """That of the member that stopped last, if none is alive."""
        return None if self.population.alive.any() else self._last_reason

    # Failures

    def observe(self, run: FinishedRun) -> bool:
        """Whether a member has failed in the run. Its metrics of later steps are blanked."""
        halts = self._first_failures(run)
        self._fail(halts)
        if self.unserved:
            took = self.population.took(np.arange(run.first, run.last + 1)[:, None])
            run.metrics.update({name: blanked(x, took) for name, x in run.metrics.items()})
        return bool(halts)

    def look_at_states(self, members: Collection[int] | None = None) -> None:
        """At a pause, has those fail whose state is not finite."""
        runner, names = self._runner, self._runner.signature.leaf_names
        spoiled = sorted(runner.check_finite(members=members).spoiled_rows().items())
        self._fail(
            [Halt(runner.step, leaves=tuple(names[i] for i in at), member=m) for m, at in spoiled]
        )

    def alone(self, call: StepCall, member: int) -> StepCall:
        assert isinstance(call.fn, MembersStep)
        return call.fn.alone(call, member)

    def keep_origin(self, member: int, origin: Any) -> None:
        self.origins[member] = origin

    def undo_after(self, step: int) -> None:
        undone = {halt.member for halt in self.unserved if halt.step > step}
        self.unserved = [halt for halt in self.unserved if halt.step <= step]
        failed_at = {m: at for m, at in self.population.failed_at.items() if m not in undone}
        self.population = replace(self.population, failed_at=failed_at)

    def retire(self) -> NanLossDuringTrainingError | None:
        """Takes the seats of those that have failed. Returns an error if all members have."""
        halts, self.unserved, population = self.unserved, [], self.population
        lines = [f"{self._label(halt.member)}: {halt}" for halt in halts]
        if len(population.failed_at) == len(population):
            earlier = len(population) - len(halts)
            lines += [f"{earlier} failed before."] if earlier else []
            message = f"No member is left, as all have failed:\n{some_lines(lines, _MOST_NAMED)}"
            origin = next(iter(self.origins.values()), None)
            if origin is not None:
                message += f"\n\nIn {self._label(next(iter(self.origins)))}: {origin}"
            return NanLossDuringTrainingError(message, halts[-1].step, origin)
        self._runner.reseat(population)
        if self._is_chief:
            left = f"{population.alive.sum()} of {len(population)} members go on."
            for line in lines:
                logger.warning("Retired %s %s", line, left)
        return None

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
            self.unserved += halts
            failed_at = {**self.population.failed_at, **steps}
            self.population = replace(self.population, failed_at=failed_at)
            self._write("failed_at", steps)

    # Stops

    def stop(self, requests: Iterable[MemberStopRequest]) -> None:
        """At a pause, keeps the state of those members as it is from now on."""
        reasons = {r.member: r.reason for r in requests if self.population.alive[r.member]}
        if steps := dict.fromkeys(reasons, self._runner.step):
            stopped_at = {**self.population.stopped_at, **steps}
            self.population = replace(self.population, stopped_at=stopped_at)
            self._last_reason = [*reasons.values()][-1]
            self._runner.reseat(self.population)
            self._write("stopped_at", steps)

    def note(self, metrics: Mapping[str, Any]) -> None:
        """At a pause, before any member stops there."""
        alive = self.population.alive
        for name, value in metrics.items():
            if (
                is_per_member(value, len(alive))
                and (new := np.asarray(value)).dtype.kind not in "OSU"
            ):
                new, old = blanked(new, alive), self.latest.get(name)
                if old is not None and old.shape == new.shape:
                    new[~alive] = old[~alive]
                self.latest[name] = new

    def _write(self, curve: str, steps: Mapping[int, int]) -> None:
        writer = self._summaries.writer("train")
        for member, step in steps.items():
            writer.scalars(step, {curve_name(curve, member): step})

    def _label(self, member: int | None) -> str:
        assert member is not None
        return label(member, self.population.configs[member])

    # The result and checkpoints

    def outcome(self, metrics: Mapping[str, Any]) -> tuple[PyTree, dict[str, Any], FinalFates]:
        """With the result's state, and `metrics` with each member's last values."""
        runner, population = self._runner, self.population
        leaves = runner.state_leaves()
        if runner.seats.mesh.is_multi_process:  # so that a process can take any member by itself
            leaves = runner.seats.everywhere(leaves)
        has_state = ~np.isin(np.arange(len(population)), [*population.failed_at])
        latest = {name: blanked(values, has_state) for name, values in self.latest.items()}
        metrics = {name: latest.get(name, value) for name, value in metrics.items()}
        state = runner.signature.skeleton.fill(leaves)
        plain = replace(population, configs=[*map(dict, population.configs)])  # so that it pickles
        return state, metrics, FinalFates(plain, latest, dict(self.origins))

    def to_json(self) -> Json:
        """Part of the checkpoint format."""
        population = self.population
        return {
            "configs": exact_json.encode([*population.configs]),
            "failed_at": sorted(map(list, population.failed_at.items())),
            "stopped_at": sorted(map(list, population.stopped_at.items())),
            "last_reason": self._last_reason,
            "latest": exact_json.encode(self.latest),
        }

    @staticmethod
    def for_members(saved: Json, parents: Sequence[int]) -> Json:
        """What `to_json` gave, for a fork whose members go on from those."""
        latest = {
            name: rows_of(x, parents) for name, x in exact_json.decode(saved["latest"]).items()
        }
        ended = {
            fate: sorted(map(list, by_heir(dict(saved[fate]), parents).items()))
            for fate in ("failed_at", "stopped_at")
        }
        return saved | ended | {"latest": exact_json.encode(latest)}

    def take_over(self, saved: Json, leaves: Leaves) -> None:
        """Those of a checkpoint with as many members, before the runner loads its `leaves`."""
        ended = dict(saved["failed_at"]), dict(saved["stopped_at"])
        self.population = Population(self.population.configs, *ended)
        self._last_reason, self.latest = saved["last_reason"], exact_json.decode(saved["latest"])
        self._runner.take_over(self.population, leaves)
