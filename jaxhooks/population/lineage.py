"""Which of its parent's members each member of a fork goes on from."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from jaxhooks.population.members import MemberConfig, label


def parents_of(members: Sequence[MemberConfig], parents: Sequence[MemberConfig]) -> list[int]:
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


def rows_of(value: Any, parents: Sequence[int], axis: int = 0) -> np.ndarray:
    """`value`, which has a row for each of the parent's members, for the fork's."""
    return np.take(value, parents, axis=axis)


def by_heir(by_parent: dict[int, Any], parents: Sequence[int]) -> dict[int, Any]:
    """What is known of some of the parent's members, under the places of the fork's."""
    return {heir: by_parent[parent] for heir, parent in enumerate(parents) if parent in by_parent}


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
                f"from its {second}, since some members have a parent's very settings. To match "
                f"them by position, give {name!r} another name in the fork. To match them by "
                "their settings, list each that keeps its settings in its parent's place."
            )


def _keys(configs: Sequence[MemberConfig], names: Collection[str]) -> list[Hashable]:
    return [tuple(x if x == x else "nan" for x in map(each.get, names)) for each in configs]


def _refusal(own: int, parents: int) -> str:
    fix = "Give it as many, with any settings, or give each the settings of one of the parent's"
    if not own:
        fix = "To train one on, give `result.members[i].state` or jh.restore(..., member=i)"
    elif not parents:
        fix = "For all members to start from its weights, give its state"
    return (
        f"start_from has {parents or 'no'} members, and this job has {own or 'none'}. "
        f"{fix}{'' if own and parents else ' as the state'}."
    )
