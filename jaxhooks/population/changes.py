"""What a hook or a command can do to members while they train: copy them, and set their values."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxhooks import checks
from jaxhooks.escaping import some_of
from jaxhooks.population.members import Change, Population, Setting, label, plain_setting
from jaxhooks.population.runner import PopulationRunner
from jaxhooks.population.settings import require_exact_settings, settings_of, settings_read
from jaxhooks.population.vectorised import BuiltScalars
from jaxhooks.programs.scalars import Scalars, as_number, in_dtype
from jaxhooks.programs.tracing import TracedStep

MOST_CHANGES = 256  # in one lineage, which every checkpoint holds
_ANY_VALUE = 0.375  # of a setting. Every float holds it exactly.


@dataclass(frozen=True)
class MemberChange:
    """`member` takes the state and settings of `source`, if it has one, and then these values.

    Its fields are stored in the journal.

    Attributes:
        leaves: by their names in a `Halt`, the member's new numbers for scalar leaves.
        stops: the member has only stopped. That is noted if it is copied afterwards.
    """

    member: int
    source: int | None = None
    settings: Mapping[str, Setting] = field(default_factory=dict)
    leaves: Mapping[str, Setting] = field(default_factory=dict)
    stops: bool = False


def changed(population: Population, changes: Iterable[MemberChange], step: int) -> Population:
    """The members after those changes, which are made in their order after `step`."""
    failed_at, stopped_at = dict(population.failed_at), dict(population.stopped_at)
    configs, lineages = list(population.configs), dict(population.lineages)
    for change in changes:
        member, source = change.member, change.source
        if change.stops:
            stopped_at.setdefault(member, step)
        if source is None and not (change.settings or change.leaves):
            continue
        if source is not None:
            failed_at.pop(member, None)
            stopped_at.pop(member, None)
        origin = member if source is None else source
        lineage = lineages.get(origin, ())
        leaves = dict(change.leaves)
        if source is None and lineage and (lineage[-1].step, lineage[-1].member) == (step, member):
            last, lineage = lineage[-1], lineage[:-1]  # a copy and what was set on it are one entry
            source, leaves = last.source, {**last.leaves, **leaves}
        configs[member] = {**configs[origin], **change.settings}
        entry = Change(step, member, source, configs[member], leaves)
        lineages[member] = (*lineage, entry)[-MOST_CHANGES:]
    return Population(tuple(configs), failed_at, stopped_at, lineages, population.given)


def to_copy(population: Population, sources: Mapping[int, int]) -> tuple[MemberChange, ...]:
    """The changes that copy those members, which are given by their targets."""
    for source in sorted(population.failed_at.keys() & sources.values()):
        raise ValueError(
            f"There is nothing to copy from {label(source, population.configs[source])}, which "
            f"failed at step {population.failed_at[source]}. Copy a member that is not in "
            "ctx.population.failed_at."
        )
    return tuple(MemberChange(target, source) for target, source in sources.items())


def sources_of(changes: Iterable[MemberChange], count: int) -> list[int]:
    """For each of `count` members, the one whose state it has after those changes."""
    sources = list(range(count))
    for change in changes:
        if change.source is not None:
            sources[change.member] = sources[change.source]
    return sources


def leaves_set_by(changes: Iterable[MemberChange]) -> dict[int, dict[str, Setting]]:
    """By member, the leaves in which it then differs from its source."""
    leaves: dict[int, dict[str, Setting]] = {}
    for change in changes:
        origin = change.member if change.source is None else change.source
        leaves[change.member] = {**leaves.get(origin, {}), **change.leaves}
    return leaves


class MemberValues:
    """Reads and checks the numbers that can be set in a population. It changes nothing.

    A scalar leaf that the state's builder makes from a setting follows that setting, if it is an
    optimizer's hyperparameter or has kept the builder's value. A setting follows a hyperparameter
    that is nothing but that setting. All processes make the same calls.
    """

    def __init__(
        self,
        runner: PopulationRunner,
        scalars: Scalars,
        built: BuiltScalars,
        hyperparameters: Collection[int],
    ) -> None:
        self._runner = runner
        self._scalars = scalars
        self._built = built
        self._hyperparameters = hyperparameters
        self._read: set[str] | None = None  # the settings that the step itself reads

    def of(self, name: str) -> list[Setting]:
        """Each member's value of that setting or leaf."""
        configs = self._population.configs
        if name in configs[0]:
            return [config[name] for config in configs]
        index = self._scalars.find(name, configs[0])
        return [as_number(np.asarray(value)) for value in self._runner.on_host(index)]

    def is_whole(self, name: str) -> bool:
        """Whether that setting or leaf holds whole numbers in all members."""
        column = self._runner.member_layout.columns.get(name)
        if column is None:
            return all(type(value) is int for value in self.of(name))
        return column.dtype.kind in "iu"

    def require_effect(self, name: str, traced: TracedStep) -> None:
        """Raises if a change of that setting or leaf cannot reach the step."""
        if name not in self._population.configs[0]:
            self._scalars.checked(self._scalars.find(name), name, self.of(name)[0])
        elif name not in self._read_by(traced) and not self._built.leaves.get(name):
            raise _without_effect(name)

    def to_set(self, values: Mapping[int, Mapping[str, Any]]) -> tuple[MemberChange, ...]:
        """The changes that give members those values. Raises if one of them cannot be set."""
        population, names = self._population, self._runner.signature.leaf_names
        settings: dict[int, dict[str, Setting]] = {member: {} for member in values}
        leaves: dict[int, dict[str, Setting]] = {member: {} for member in values}
        for member, own in values.items():
            if not population.alive[member]:
                raise ValueError(
                    f"Nothing can be set in {label(member, population.configs[member])}, which has "
                    "failed or stopped. A hook can revive it with ctx.copy_member."
                )
            for name, value in own.items():
                if name in population.configs[member]:
                    settings[member][name] = self._checked_setting(name, value)
                else:
                    index = self._scalars.find(name, population.configs[member])
                    number = as_number(self._scalars.checked(index, name, value))
                    leaves[member][names[index]] = number
                    if index in self._plain_settings:
                        settings[member][self._plain_settings[index]] = number
        following = self._following(settings)
        return tuple(
            MemberChange(member, None, settings[member], following[member] | leaves[member])
            for member in values
        )

    @property
    def _population(self) -> Population:
        return self._runner.member_layout.population

    @functools.cached_property
    def _plain_settings(self) -> dict[int, str]:
        """By hyperparameter, the setting that it equals, if the builder makes no other of that."""
        built, layout = self._built, self._runner.member_layout
        uses = Counter(index for indices in built.leaves.values() for index in indices)
        found = {
            index: name
            for name, indices in built.leaves.items()
            if len(indices) == 1 and layout.columns[name].dtype.kind == "f"
            for index in indices
            if uses[index] == 1 and index in self._hyperparameters
        }
        if not found:
            return {}
        probe = dict.fromkeys(found.values(), _ANY_VALUE)
        population = Population([{**config, **probe} for config in self._population.configs])
        values = built.values(replace(layout, population=population))
        return {i: name for i, name in found.items() if (values[i] == _ANY_VALUE).all()}

    def _read_by(self, traced: TracedStep) -> set[str]:
        if self._read is None:
            self._read = settings_read(traced.jaxpr, settings_of(traced))
        return self._read

    def _checked_setting(self, name: str, value: object) -> Setting:
        column, setting = self._runner.member_layout.columns.get(name), plain_setting(value)
        if column is None:
            if not isinstance(setting, str):
                raise TypeError(f"{name!r} cannot be set to {value!r:.80}, since it holds a label.")
            return setting
        number = as_number(in_dtype(name, value, column.dtype))
        if name == "seed":
            checks.whole_number(name, number, minimum=0)
        return setting if isinstance(number, float) and isinstance(setting, float) else number

    def _following(
        self, settings: Mapping[int, Mapping[str, Setting]]
    ) -> dict[int, dict[str, Setting]]:
        """By member, the new values of the leaves that follow those settings."""
        runner, traced = self._runner, self._scalars.traced
        changes = [MemberChange(member, settings=own) for member, own in settings.items()]
        old = runner.member_layout
        new = replace(old, population=changed(old.population, changes, runner.step))
        names = {name for own in settings.values() for name in own}
        if traced and any(old.columns[n].dtype.kind != "f" for n in names & old.columns.keys()):
            require_exact_settings(traced.jaxpr, settings_of(traced), new)

        built_from = {name: self._built.leaves[name] for name in names & self._built.leaves.keys()}
        indices = sorted(set[int]().union(*built_from.values()))
        follows, values = {}, {}
        if indices:
            before, values = self._built.values(old), self._built.values(new)
            for index in indices:
                is_as_built = _are_close(runner.on_host(index), before[index])
                follows[index] = is_as_built | (index in self._hyperparameters)

        found: dict[int, dict[str, Setting]] = {member: {} for member in settings}
        leaf_names = runner.signature.leaf_names if indices else []
        for member, own in settings.items():
            for name in sorted(own.keys() & built_from.keys()):
                following = [index for index in sorted(built_from[name]) if follows[index][member]]
                if not following and traced and name not in self._read_by(traced):
                    raise _without_effect(name, [self._scalars.names[i] for i in built_from[name]])
                for index in following:
                    found[member][leaf_names[index]] = as_number(np.asarray(values[index][member]))
        return found


def _are_close(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Another device may have computed the same value a few bits differently."""
    return np.isclose(one.astype(np.complex128), other.astype(np.complex128), rtol=1e-6, atol=0)


def _without_effect(name: str, trained: Sequence[str] = ()) -> ValueError:
    fix = (
        "Read it from `member` in the step, or have the builder put it into the state as one "
        "number, as optax.inject_hyperparams does."
    )
    if trained:
        fix = f"Training has changed what the builder made of it, so set that: {some_of(trained)}."
    return ValueError(
        f"A change of the setting {name!r} would not change the members' training, since the step "
        f"does not read it. {fix}"
    )
