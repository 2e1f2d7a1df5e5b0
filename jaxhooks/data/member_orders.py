"""`seed="member"`: each member of a population has its own order of the rows of `jh.epochs`.

A batch then has a further first axis, with a slot for each row of the population's state. A slot
that repeats another member gets that member's batches too, or it would not stay a copy.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

BY_MEMBER = 'jh.epochs has seed="member", which shuffles by the seed of each member of a population'

_MOST_STACKED = 1 << 18  # row numbers at a time

MembersInSlots = Callable[[], np.ndarray]  # gives the member that each slot now has


class MemberOrders:
    """The seed of each slot. A member's is the one that it was given, whatever it has later."""

    def __init__(self, seeds: Sequence[int], members: MembersInSlots) -> None:
        self.seeds = seeds
        self.members = members

    def follow(self, members: MembersInSlots) -> None:
        self.members = members

    def seeds_in(self, share_of: Callable[[int], np.ndarray]) -> list[int]:
        """Those of the slots that this process has."""
        members = self.members()
        return [self.seeds[member] for member in members[share_of(len(members))]]


def seeds_of(members: Sequence[Mapping[str, Any]] | None) -> list[int]:
    """From `train`'s argument. Raises if it has none."""
    if not members:
        raise ValueError(
            f"{BY_MEMBER}, but the job has no members. Give it members=jh.grid(seed=range(8)), or "
            "give jh.epochs a number as its seed."
        )
    if "seed" not in members[0]:
        raise ValueError(
            f"{BY_MEMBER}, but the members' settings are {sorted(members[0])}. Give each a 'seed' "
            "too, as jh.grid(seed=range(8), ...) does, or give jh.epochs a number as its seed."
        )
    return [member["seed"] for member in members]


def side_by_side(
    numbers_of: Callable[[int], Iterator[np.ndarray]], seeds: Sequence[int]
) -> Iterator[np.ndarray]:
    """Yields row numbers by batch, slot and row, from those that each seed gives by batch and row.

    Slots with the same seed share the work.
    """
    distinct = list(dict.fromkeys(seeds))
    for matrices in zip(*map(numbers_of, distinct), strict=True):
        by_seed = dict(zip(distinct, matrices, strict=True))
        count, batch_size = matrices[0].shape
        together = max(1, _MOST_STACKED // (len(seeds) * batch_size))
        for start in range(0, count, together):
            yield np.stack([by_seed[seed][start : start + together] for seed in seeds], axis=1)
