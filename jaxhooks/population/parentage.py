"""Which of its parent's members each member of a fork goes on from."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from jaxhooks import checks
from jaxhooks.population.members import MemberConfig, Population, blanked, label

T = TypeVar("T")
Parents = Sequence[int | None]


@dataclass(frozen=True)
class Parentage:
    """A fork's members and their parents. A lone job counts as the one member 0.

    Attributes:
        parents: for each member, the place of its parent, or None if it is fresh.
        parent_count: how many members the parent has, which is 0 if it is a lone job.
        is_lone: whether the fork is a lone job.
        is_chosen: `Fork(members=)` has named the parents, so those that had stopped train on.
    """

    parents: Parents
    parent_count: int
    is_lone: bool
    is_chosen: bool

    @classmethod
    def of(
        cls, members: Sequence[MemberConfig], parent: Population | None, chosen: Parents | None
    ) -> Self:
        """`chosen` is the fork's `members=`. Raises if the fork's members cannot go on so."""
        configs = _to_match(members, parent) if parent else ()
        if chosen is not None:
            _check_choice(chosen, len(members), parent)
        parents = chosen or tuple(_parents_of(members, configs)) or (0,)
        if parent and parent.failed_at.keys() >= {*parents}:
            raise ValueError(
                "The fork's members have the settings of the parent's members "
                f"{sorted(parent.failed_at.keys() & {*parents})}, which have all failed. Fork an "
                "earlier step, or choose other parents with jh.Fork(..., members=[...])."
            )
        is_chosen = chosen is not None and bool(members or configs)
        return cls(parents, len(configs), is_lone=not members, is_chosen=is_chosen)

    @property
    def keeps_places(self) -> bool:
        """Whether the fork's arrays have just the rows of the parent's."""
        if self.is_lone or not self.parent_count:
            return self.is_lone and not self.parent_count
        return list(self.parents) == list(range(self.parent_count))

    @property
    def is_fresh(self) -> np.ndarray:
        """For each member, whether it has no parent."""
        return np.array([parent is None for parent in self.parents])

    @property
    def sources(self) -> np.ndarray:
        """For each member, a row of the parent's. A fresh member has another's as a stand-in."""
        stand_in = next((parent for parent in self.parents if parent is not None), 0)
        return np.array([stand_in if parent is None else parent for parent in self.parents])

    def rows_of(self, value: Any, axis: int = 0) -> np.ndarray:
        """An array of the parent's, for the fork. `axis` is that of the members, where any are."""
        rows = value if self.parent_count else np.expand_dims(value, axis)
        return np.asarray(np.take(rows, self.sources[0] if self.is_lone else self.sources, axis))

    def scores_of(self, value: Any) -> np.ndarray:
        """A metric of the parent's, for the fork. That of a fresh member is blank."""
        rows = self.rows_of(value)
        return rows if self.is_lone else blanked(rows, ~self.is_fresh)

    def by_heir(self, by_parent: Mapping[int, T]) -> dict[int, T]:
        """What is known of some of the parent's members, under the places of the fork's."""
        pairs = enumerate(self.parents)
        return {heir: by_parent[at] for heir, at in pairs if at is not None and at in by_parent}


def checked_parents(members: object) -> Parents:
    """`Fork`'s argument, with plain numbers."""
    is_scalar = getattr(members, "shape", None) == ()
    if not isinstance(members, Iterable) or isinstance(members, Mapping | str | set) or is_scalar:
        raise TypeError(
            "Fork's members must list, for each of the fork's members, the index of its parent or "
            f"None, as in members=[3, 3, None], but is {members!r:.80}."
        )
    parents = tuple(
        None if parent is None else checks.whole_number(f"Fork's members[{i}]", parent, minimum=0)
        for i, parent in enumerate(members)
    )
    if not parents:
        raise ValueError("Fork's members is empty. Name at least one parent, or leave it out.")
    return parents


def _check_choice(chosen: Parents, count: int, parent: Population | None) -> None:
    if len(chosen) != max(count, 1):
        raise ValueError(
            f"Fork's members names {len(chosen)} parents, but this job has {count or 'no'} "
            "members. Give train(members=...) the settings of each, in the same order."
        )
    if not count and chosen[0] is None:
        raise ValueError(
            "Fork's members is [None], and this job has no other members, so nothing would be "
            "taken over. Name a parent, or leave start_from out."
        )
    for heir, place in enumerate(chosen):
        if place is None:
            continue
        given = f"Fork's members[{heir}] is {place}"
        if parent is None and place:
            raise ValueError(f"{given}, but start_from has no members. Write 0 for its one state.")
        if parent and place >= len(parent):
            raise ValueError(f"{given}, but start_from has the members 0 to {len(parent) - 1}.")
        if parent and place in parent.failed_at:
            raise ValueError(
                f"{given}, but the parent's {label(place, parent.configs[place])} failed at step "
                f"{parent.failed_at[place]}, and has no state. Name another, write None for a "
                "fresh member, or fork an earlier step."
            )


def _to_match(members: Sequence[MemberConfig], parent: Population) -> Sequence[MemberConfig]:
    """The settings that the parent was given, unless the fork repeats only its last ones."""
    names = [name for name in parent.given[0] if members and name in members[0]]
    own = _keys(members, names)
    is_as_given = own == _keys(parent.given, names)
    if not is_as_given and {*own} <= {*_keys(parent.configs, names)}:
        return parent.configs
    return parent.given


def _parents_of(members: Sequence[MemberConfig], parents: Sequence[MemberConfig]) -> list[int]:
    """For each member, the place of its parent. It is empty if neither job is a population.

    Members are matched by their settings. Between two populations of one size, a setting that has
    other values counts only for the members that have all of a parent's settings. The others, if
    they are alike without it, take the parents that are left in order.
    """
    if members and parents:
        shared = [name for name in members[0] if name in parents[0]]
        if found := _matched(members, parents, shared):
            return found
    if len(members) != len(parents):
        raise ValueError(_refusal(len(members), len(parents)))
    if not members:
        return []
    kept = [
        name
        for name in shared
        if Counter(_keys(members, [name])) == Counter(_keys(parents, [name]))
    ]
    by_position = _matched(members, parents, kept)
    if by_position is None:
        kept = []
        by_position = [*range(len(members))]
    by_settings = _equals_first(members, parents, by_position, shared, kept)
    if by_settings != by_position:
        changed = [name for name in shared if name not in kept]
        _refuse_shift(members, parents, by_position, by_settings, changed)
    return by_settings


def may_be_per_member(saved: Any, count: int) -> bool:
    """Whether a hook's state has a part that looks like an entry for each of `count` members."""
    if isinstance(saved, dict):
        places = {*range(count), *map(str, range(count))}
        if not places.isdisjoint(saved):
            return True
        return any(may_be_per_member(part, count) for part in saved.values())
    if isinstance(saved, list | tuple):
        return len(saved) == count or any(may_be_per_member(part, count) for part in saved)
    return count in getattr(saved, "shape", ())


def _matched(
    members: Sequence[MemberConfig], parents: Sequence[MemberConfig], names: Collection[str]
) -> list[int] | None:
    """None unless each member has one parent with the same values for `names`."""
    places = defaultdict(list)
    for place, key in enumerate(_keys(parents, names)):
        places[key].append(place)
    keys = _keys(members, names)
    counts = Counter(keys)
    if not names or any(len(places[key]) != count for key, count in counts.items()):
        return None
    unused = {key: iter(places[key]) for key in counts}
    return [next(unused[key]) for key in keys]


def _equals_first(
    members: Sequence[MemberConfig],
    parents: Sequence[MemberConfig],
    by_position: Sequence[int],
    shared: Collection[str],
    kept: Collection[str],
) -> list[int]:
    """Gives members the parents with their `shared` settings, and the rest those with `kept`."""
    own = _keys(members, shared)
    theirs = _keys(parents, shared)
    found = {heir: place for heir, place in enumerate(by_position) if own[heir] == theirs[place]}
    for names in (shared, kept):
        taken = set(found.values())
        free: dict[Hashable, deque[int]] = defaultdict(deque)
        for place, key in enumerate(_keys(parents, names)):
            if place not in taken:
                free[key].append(place)
        for heir, key in enumerate(_keys(members, names)):
            if heir not in found and free[key]:
                found[heir] = free[key].popleft()
    return [found[heir] for heir in range(len(members))]


def _refuse_shift(
    members: Sequence[MemberConfig],
    parents: Sequence[MemberConfig],
    by_position: Sequence[int],
    by_settings: Sequence[int],
    changed: Collection[str],
) -> None:
    """Raises if the fork may as well mean to raise or to lower a setting in every member."""
    for name in changed:
        if any(isinstance(configs[0][name], str) for configs in (members, parents)):
            continue
        new = np.array([member[name] for member in members], float)
        old = np.array([parents[place][name] for place in by_position], float)
        stays_zero = (new == 0) & (old == 0)
        is_one_way = np.all(stays_zero | (new < old)) or np.all(stays_zero | (new > old))
        if is_one_way and not stays_zero.all():
            heir = next(i for i, place in enumerate(by_settings) if place != by_position[i])
            first = label(by_position[heir], parents[by_position[heir]])
            second = label(by_settings[heir], parents[by_settings[heir]])
            raise ValueError(
                f"It is unclear whether the fork's {label(heir, members[heir])} is to go on from "
                f"the parent's {first}, since {name!r} has moved the same way in every member, or "
                f"from its {second}, since some members have a parent's very settings. Say which "
                f"you mean: jh.Fork(..., members={list(by_position)}), or "
                f"members={list(by_settings)}."
            )


def _keys(configs: Sequence[MemberConfig], names: Collection[str]) -> list[Hashable]:
    return [tuple(x if x == x else "nan" for x in map(each.get, names)) for each in configs]


def _refusal(own: int, parents: int) -> str:
    fix = "Name each member's parent, or None for a fresh one, in jh.Fork(..., members=[...])"
    if not own:
        fix = "To train one on, write jh.Fork(..., members=[i])"
    elif not parents:
        fix = f"For all to go on from it, write jh.Fork(..., members=[0] * {own})"
    return f"start_from has {parents or 'no'} members, and this job has {own or 'none'}. {fix}."
