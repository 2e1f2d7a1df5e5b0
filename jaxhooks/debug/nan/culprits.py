"""Which elements of an operation's inputs made one element of its result what it is.

It is found by experiment, so that no operation needs a rule of its own: replace all suspects by 1,
put more and more of them back, and bisect for the one that brings the bad result back with it.
"""

import bisect
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxhooks.debug.nan.elements import (
    EVERY,
    NOT_FINITE,
    Kind,
    first_of_each_kind,
    kind_at,
    with_ones,
)
from jaxhooks.debug.nan.tape import Computed, Operation, Tape, Value

# These give NaN or inf for inputs that are all 1, without any mixing of elements.
_BAD_FOR_ONES = {"gather", "atanh", "erf_inv"}


@dataclass(frozen=True)
class Clue:
    """One element of a value, on the way back from the output that was spoiled."""

    value: Value
    index: int  # flat
    kind: Kind
    effect: "Clue | None" = field(default=None, repr=False)  # the element that it led to

    @property
    def operation(self) -> Operation:
        assert isinstance(self.value, Computed)
        return self.value.operation

    def effects(self) -> list["Clue"]:
        """The elements from the next one to the spoiled output."""
        chain = [self]
        while chain[-1].effect:
            chain.append(chain[-1].effect)
        return chain[1:]


def non_finite_culprits(tape: Tape, clue: Clue) -> list[Clue]:
    """The NaN or infinite input that led to `clue`; two for inf - inf; none if it began here."""
    suspects = NOT_FINITE if clue.kind != Kind.NEG_INF else (Kind.NEG_INF, Kind.POS_INF)
    trial = _Trial.of(tape, clue, suspects)
    found = trial.culprits()
    if found is None:
        # Huge finite inputs spoil it too. An input that had overflowed before them came first.
        found = replace(trial, bystanders=(), outcomes=NOT_FINITE).culprits()
    if found is None and clue.operation.name not in _BAD_FOR_ONES:
        # A matrix of ones is singular, so factorisations end up here. They mix all elements.
        kind, position = trial.groups[0]
        found = [trial.clue_for(kind, position, trial.firsts[position][kind])]
    return found or []


def zero_culprits(tape: Tape, clue: Clue) -> list[Clue]:
    """The zero that made a log or a division blow up, or the zero or inf that made that zero."""
    suspects = (Kind.POS_INF, Kind.NEG_INF, Kind.ZERO) if clue.kind == Kind.ZERO else (Kind.ZERO,)
    return (_Trial.of(tape, clue, suspects).culprits() or [])[-1:]


@dataclass(frozen=True)
class _Trial:
    tape: Tape
    clue: Clue
    arrays: Sequence[Any]
    firsts: Sequence[dict[Kind, int]]  # of each input
    groups: Sequence[tuple[Kind, int]]  # the suspects, by kind and input, the likeliest first
    bystanders: Collection[Kind]  # these are never replaced
    outcomes: Collection[Kind]  # what counts as the bad result

    @classmethod
    def of(cls, tape: Tape, clue: Clue, suspects: Sequence[Kind]) -> "_Trial":
        arrays = tape.read(clue.operation.inputs)
        firsts = [first_of_each_kind(array) for array in arrays]
        groups = [(kind, i) for kind in suspects for i, held in enumerate(firsts) if kind in held]
        return cls(tape, clue, arrays, firsts, groups, set(Kind) - set(suspects), [clue.kind])

    def culprits(self) -> list[Clue] | None:
        """None if the result is bad without any of the suspects, or no experiment is safe."""
        if not self.groups:
            return []
        if self.clue.operation.name == "while" or self._is_bad(0, 0):  # a loop might never end
            return None
        last = self._needed()
        if last is None:
            return []
        if self._is_bad(0, 0, last):
            return [self.clue_for(*last)]
        partner = self._needed(last)
        return [self.clue_for(*found) for found in (partner, last) if found]

    def clue_for(self, kind: Kind, position: int, index: int) -> Clue:
        return Clue(self.clue.operation.inputs[position], index, kind, self.clue)

    def _needed(self, spared: tuple[Kind, int, int] | None = None) -> tuple[Kind, int, int] | None:
        """The suspect with which the result turns bad, as they are put back in order."""
        groups = range(len(self.groups))
        group = bisect.bisect_left(groups, True, key=lambda g: self._is_bad(g, EVERY, spared))
        if group == len(groups):
            return None
        kind, position = self.groups[group]

        def is_enough(index: int) -> bool:
            return self._is_bad(group, index + 1, spared)

        first, size = self.firsts[position][kind], self.arrays[position].size
        if is_enough(first):
            return kind, position, first
        same = self.clue.index  # right for everything that works element by element
        if first < same < size and is_enough(same) and not is_enough(same - 1):
            return kind, position, same
        return kind, position, bisect.bisect_left(range(size), True, first + 1, key=is_enough)

    def _is_bad(self, group: int, limit: int, spared: tuple[Kind, int, int] | None = None) -> bool:
        """Runs the operation with the groups before `group` put back, and it up to `limit`."""
        limits = dict.fromkeys(self.groups[:group], EVERY) | {self.groups[group]: limit}
        arrays = list(self.arrays)
        for i, held in enumerate(self.firsts):
            kept = [EVERY if k in self.bystanders else limits.get((k, i), 0) for k in Kind]
            if any(kept[kind] != EVERY for kind in held):
                index = spared[2] if spared and spared[1] == i else EVERY
                arrays[i] = with_ones(arrays[i], kept, index)
        assert isinstance(self.clue.value, Computed)
        result = self.tape.run(self.clue.operation, arrays)[self.clue.value.position]
        return kind_at(result, self.clue.index) in self.outcomes
