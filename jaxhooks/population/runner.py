"""The runner of a population."""

import contextlib
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxhooks.devices.finite import FiniteCheck
from jaxhooks.devices.transfers import copy_to_devices, put
from jaxhooks.population.layout import MEMBER_ARRAYS, MemberLayout
from jaxhooks.population.members import Population
from jaxhooks.programs.program import ProgramCache
from jaxhooks.programs.runner import Runner
from jaxhooks.programs.tracing import StepSignature
from jaxhooks.trees import Leaves, PyTree, Skeleton, spec_of


class PopulationRunner(Runner):
    """Its `leaves` have a row for each slot, and its `state` one for each member."""

    def __init__(
        self,
        signature: StepSignature,
        constants: Leaves,
        programs: ProgramCache,
        member_layout: MemberLayout,
    ) -> None:
        super().__init__(signature, constants, programs)
        self.member_layout = member_layout
        self._parked: Leaves | None = None  # has the last state of each member that has stopped
        self._handed_out: list[weakref.ref[jax.Array]] = []
        self._handed_out_at = -1  # the step

    def load(self, leaves: Leaves, step: int) -> None:
        """Only the rows of members that are alive are used."""
        self._handed_out = []
        super().load(self.member_layout.in_slots(leaves), step)

    def take_over(self, population: Population, leaves: Leaves) -> None:
        """Before a `load` of a checkpoint's leaves, which hold the members that have stopped."""
        self._parked = leaves if population.stopped_at else None
        self._set_layout(population)

    def keep_only_alive(self, population: Population) -> None:
        """At a pause, goes on without the members that have failed or stopped since the last."""
        if population.stopped_at != self.member_layout.population.stopped_at:
            self._parked = self.state_leaves()
        self._set_layout(population)
        self.load(self.leaves, self.step)

    def rearrange(
        self,
        population: Population,
        sources: Sequence[int],
        values: Mapping[int, Mapping[str, Any]],
    ) -> None:
        """At a pause, gives each member the state of its source, and then its `values` by leaf."""
        leaves, signature = list(self.state_leaves()), self.saved_signature
        if list(sources) != list(range(len(sources))):
            leaves = self.member_layout.rearranged(leaves, sources)
        names = {name for own in values.values() for name in own}
        for index, name in enumerate(signature.leaf_names if names else ()):
            if name in names:
                column = self.on_host(index)[list(sources)]
                for member, own in values.items():
                    column[member] = own.get(name, column[member])
                (leaves[index],) = copy_to_devices([column], [signature.specs[index]])
        self.take_over(population, leaves)
        self.load(leaves, self.step)

    def on_host(self, index: int) -> np.ndarray:
        """That leaf, with a row for each member."""
        parked = self._parked and [self._parked[index]]
        whole = self.member_layout.whole([self.leaves[index]], parked)
        return np.array(jax.device_get(self.member_layout.everywhere(whole)[0]))

    @contextlib.contextmanager
    def with_only(self, members: Collection[int]) -> Iterator[None]:
        """In the block, the steps of `load`ed leaves are taken by those members alone."""
        population = self.member_layout.population
        others = dict.fromkeys(set(range(len(population))).difference(members), self.step)
        self._set_layout(replace(population, failed_at=others, stopped_at={}))
        try:
            yield
        finally:
            self._set_layout(population)

    def release(self) -> None:
        super().release()
        self._parked = None

    @property
    def saved_signature(self) -> StepSignature:
        return replace(self.signature, specs=self.member_layout.whole_specs(self.signature.specs))

    def state_leaves(self) -> Leaves:
        """Those that a hook still has are the same objects, so that its changes can be told."""
        leaves = self.member_layout.whole(self.leaves, self._parked)
        if leaves is self.leaves:
            return leaves
        if self._handed_out and self._handed_out_at == self.step:
            held = [reference() for reference in self._handed_out]
            pairs = zip(held, leaves, strict=True)
            leaves = [new if old is None or old.is_deleted() else old for old, new in pairs]
        self._handed_out_at = self.step
        self._handed_out = list(map(weakref.ref, leaves))
        return leaves

    def small_changes(self, state: PyTree, complaint: str) -> dict[str, np.ndarray] | None:
        """None once a member has stopped, since a replay must not change the state that it left."""
        return None if self._parked else super().small_changes(state, complaint)

    def constants(self) -> dict[str, PyTree]:
        return {name: value for name, value in super().constants().items() if name != MEMBER_ARRAYS}

    def leaves_to_donate(self, state: PyTree, complaint: str) -> Leaves:
        whole = self.saved_signature
        leaves = copy_to_devices(whole.leaves_of(state, complaint), whole.specs)
        self.take_over(self.member_layout.population, leaves)
        return leaves

    def check_finite(
        self, leaves: Leaves | None = None, members: Collection[int] | None = None
    ) -> FiniteCheck:
        rows = np.flatnonzero(self.member_layout.is_active).tolist() if members is None else members
        return super().check_finite(leaves, rows)

    def _set_layout(self, population: Population) -> None:
        self.member_layout, signature = (
            replace(self.member_layout, population=population),
            self.signature,
        )
        arrays = jax.tree.map(
            lambda x: put(x, spec_of(x, signature.replicated)), self.member_layout.arrays()
        )
        constants: Mapping[str, PyTree] = self.constants() | {MEMBER_ARRAYS: arrays}
        self._constants = Skeleton.split(constants)[1]
