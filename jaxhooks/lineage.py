"""Which of its parent's members each member of a fork goes on from."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from jaxhooks.members import MemberConfig


def parents_of(members: Sequence[MemberConfig], parents: Sequence[MemberConfig]) -> list[int]:
    """For each member, the place of its parent. It is empty if neither job is a population.

    Members are matched by their settings. Between two populations of one size, a setting that has
    other values does not count, and members that are then alike keep their order.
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
    return _matched(members, parents, kept) or [*range(len(members))]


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
