"""Which leaves a fork takes from its parent, and what the others start from."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxhooks.checkpointing.counterparts import Counterpart, Counterparts, kind_of
from jaxhooks.checkpointing.filling import Options, Stored, require_equal_ties, sources_of
from jaxhooks.checkpointing.loading import leaf_name, misfit
from jaxhooks.checkpointing.manifest import Address, addresses, outline_of
from jaxhooks.checkpointing.optax_states import Counter, OptaxStates
from jaxhooks.devices.transfers import fetched, to_devices
from jaxhooks.escaping import some_lines, some_of
from jaxhooks.patterns import LeafChoice, Patterns
from jaxhooks.trees import Leaves, PyTree, Skeleton, as_numbers, is_key, with_weak_type

Births = dict[str, dict[str, int]]  # by a count's name and a weight's: the count as it joined
Build = Callable[[Collection[int]], Mapping[int, jax.Array]]


@dataclass(frozen=True)
class CountHistory:
    """What a job's optimizers have done, beyond what their counts say.

    Attributes:
        updates: the job's steps, less those that it has skipped.
        uncounted: by the name of a count, the updates that were done before it started from 0.
        born_at: for the weights whose moments are younger than their count.
    """

    updates: int
    uncounted: dict[str, int]
    born_at: Births


@dataclass(frozen=True)
class Inheritance:
    """A fork's first state.

    Attributes:
        new_schedules: the counts that were set to the number of updates done.
        has_same_model: whether the parent's metrics are true of it.
        has_reset_model: whether a leaf of the parent's, outside the optimizer, was reset.
        overwritten: the numbers of the leaves whose initial values have no effect.
        summary: what became of the leaves, in words.
    """

    leaves: Leaves
    history: CountHistory
    new_schedules: list[Address]
    has_same_model: bool
    has_reset_model: bool
    overwritten: set[int]
    summary: str


class Heir:
    """Fills one state from one parent.

    Args:
        like: the fork's state, with a spec for each traced leaf.
        build: gives the initial values of the leaves with those numbers.
        has_new_settings: no hyperparameter is to be taken over.
    """

    def __init__(
        self, like: PyTree, build: Build, parent: Stored, reset: Patterns, *, has_new_settings: bool
    ) -> None:
        self._like = like
        self._build = build
        self._parent = parent
        self._places = addresses(outline_of(like))
        specs = Skeleton.split(like)[1]
        self._specs = {address: specs[index] for address, index in self._places.items()}
        named = {("state", "/".join(address)): address for address in self._places}
        self._reset = {named[leaf] for leaf in LeafChoice("reset", reset).among(named, "leaf")}
        self._own = OptaxStates.of(like, self._specs)
        self._theirs = OptaxStates(parent.specs, self._own.roots)
        common = self._specs.keys() & parent.specs.keys()
        self._counterparts = Counterparts(self._specs, self._own, common)
        self._fresh = (self._specs.keys() - common) | self._reset
        for address in self._own.hyperparameters:
            if has_new_settings or address in self._theirs.scheduled:
                self._fresh.add(address)
        for counter in self._own.counters.values():
            self._fresh.update(self._unfit_leaves(counter))

    def take(self, history: CountHistory) -> Inheritance:
        """Fills the state from the parent, whose `history` is given."""
        parent = self._parent
        specs = self._specs
        self._check_names()
        leaves, copies = self._initial_leaves()
        taken = [address for address in specs if address not in leaves and address not in copies]
        self._check_forms(taken)
        for address, leaf in parent.read({at: specs[at].sharding for at in taken}):
            is_weak = specs[address].weak_type and leaf.dtype == specs[address].dtype
            leaves[address] = with_weak_type(leaf, is_weak)
        for address, weight in copies.items():
            leaves[address] = _copied(leaves[weight], specs[address])
        counts, history = self._counts(history, leaves)
        leaves |= counts

        left = [address for address in parent.specs if address not in specs]
        fresh = self._fresh - copies.keys() - counts.keys()
        outcomes = {
            "keep their initial values": [address for address in specs if address in fresh],
            "start as copies of the weights": [*copies],
            "start at the number of updates done": [*counts],
            "are left behind": left,
        }
        summary = f"Going on from {parent.name}." + "".join(
            f" These {outcome}: {some_of(map(leaf_name, found))}."
            for outcome, found in outcomes.items()
            if found
        )
        differing = [at for at in (*self._fresh, *left) if self._own.root_of(at) is None]
        return Inheritance(
            leaves=[leaves[address] for address in specs],
            history=history,
            new_schedules=[*counts],
            has_same_model=all("opt_state" in address for address in differing),
            has_reset_model=any(at in self._reset and at in parent.specs for at in differing),
            overwritten={self._places[at] for at in taken if at not in self._own.hyperparameters},
            summary=summary,
        )

    def require_all_leaves(self) -> None:
        """Raises if the parent lacks a leaf that `reset` does not account for.

        For a parent that another program has saved, where that is likelier to be a leaf under
        another name than a new one.
        """
        optimizers = self._own
        clocks = [each.count for each in optimizers.counters.values() if each.tells_the_time]
        excused = {*self._reset, *clocks, *optimizers.hyperparameters, *optimizers.scheduled}
        absent = [address for address in self._specs if address not in self._parent.specs]
        lacking = [at for at in absent if at not in excused and not self._is_of_reset_weight(at)]
        if not lacking:
            return
        unused = [address for address in self._parent.specs if address not in self._specs]
        others = f" It has {some_of(map(leaf_name, unused))} instead." if unused else ""
        pattern = "^" + re.escape(leaf_name(lacking[0]))
        raise ValueError(
            f"The state has {some_of(map(leaf_name, lacking))}, which {self._parent.name} lacks."
            f"{others} Give the state the saved names. To start those leaves from their initial "
            f"values, name them in jh.Fork(..., reset=[{pattern!r}, ...]). To map the names, give "
            "jh.restore(path, like=state, rename=...) as the state, and fork with reset='.'."
        )

    # Which leaves are not the parent's

    def _unfit_leaves(self, counter: Counter) -> list[Address]:
        """The leaves that mean nothing without others that are fresh, or meant something else."""
        theirs = self._theirs.counters.get(counter.address)
        is_same_kind = theirs is not None and theirs.fields.keys() == counter.fields.keys()
        if not counter.moments:
            return [counter.count] if counter.is_schedule and not is_same_kind else []
        new = [weight for weight, at in counter.moments.items() if self._has_new_weight(at)]
        if not is_same_kind or counter.count in self._fresh or len(new) == len(counter.moments):
            return counter.leaves()
        return [address for weight in new for address in counter.leaves_of(weight)]

    def _has_new_weight(self, moment: Address) -> bool:
        found = self._counterparts.of(moment)
        return moment in self._fresh or (found is not None and found.weight in self._reset)

    def _is_of_reset_weight(self, address: Address) -> bool:
        """Whether it is the optimizer's state for a reset weight, or a named copy of one."""
        found = self._counterparts.of(address)
        if found is None or found.weight not in self._reset:
            return False
        return found.is_named_a_copy or self._own.root_of(address) is not None

    def _initial_leaves(self) -> tuple[dict[Address, jax.Array], dict[Address, Address]]:
        """The leaves that keep their initial values, and for each that copies a weight, that."""
        parts = self._possible_copies()
        pairs = [(at, each.weight) for part in parts for at, each in part.items()]
        unnamed = self._fresh - self._reset - self._parent.specs.keys()
        look_alikes = self._counterparts.look_alikes(unnamed) if unnamed else []
        pairs += [pair for choices in look_alikes for each in choices for pair in each.items()]
        wanted = {*self._fresh, *(address for pair in pairs for address in pair)}
        built = self._build({self._places[address] for address in wanted})
        own = {address: built[self._places[address]] for address in wanted}
        copies: dict[Address, Address] = {}
        for part in parts:
            is_named = all(each.is_named_a_copy for each in part.values())
            if not (is_named or any(_is_nonzero(own[at]) for at in part)):
                continue  # zeros prove nothing
            if all(_are_equal(own[at], own[each.weight]) for at, each in part.items()):
                copies |= {at: each.weight for at, each in part.items()}
        for choices in look_alikes:
            proven = [each for each in choices if _is_a_copy(each, own)]
            if len(proven) == 1:
                copies = proven[0] | copies
        weights = set(copies.values())
        copies = {at: weight for at, weight in copies.items() if at not in weights}
        return {at: own[at] for at in self._fresh if at not in copies}, copies

    def _possible_copies(self) -> list[dict[Address, Counterpart]]:
        """The leaves that are fresh or whose weights are reset, grouped by part of the state."""
        parts: dict[Address, dict[Address, Counterpart]] = defaultdict(dict)
        for address, spec in self._specs.items() if self._fresh else ():
            found = self._counterparts.of(address)
            if found is None or (found.is_guess and not found.is_named_a_copy):
                continue
            weight = self._specs[found.weight]
            is_alike = spec.shape == weight.shape and kind_of(spec) == kind_of(weight)
            if is_alike and (address in self._fresh or found.weight in self._reset):
                parts[found.part][address] = found
        return [*parts.values()]

    def _check_names(self) -> None:
        specs = self._specs
        parent = self._parent
        if specs.keys() - self._reset and not specs.keys() & parent.specs.keys():
            raise ValueError(
                f"The state has no leaf in common with {parent.name}, so nothing would be taken "
                f"over. It has {some_of(map(leaf_name, specs), 4)}, and the parent "
                f"{some_of(map(leaf_name, parent.specs), 4)}. Give them the same names."
            )

    def _check_forms(self, taken: list[Address]) -> None:
        specs = self._specs
        parent = self._parent
        lines = (misfit(leaf_name(at), parent.specs[at], specs[at], "parent") for at in taken)
        differences = [*filter(None, lines)]
        if differences:
            raise ValueError(
                f"The state does not match {parent.name}:\n{some_lines(differences)}\nTo start "
                "those leaves from their initial values, name them in jh.Fork(..., reset=pattern)."
            )
        sources = sources_of(self._like, parent)
        fix = "Untie them, or give the state the values to start from and name the first in reset=."
        require_equal_ties((sources[self._places[at]] for at in taken), parent, Options(), fix)

    # The optimizers' counts

    def _counts(
        self, history: CountHistory, leaves: Mapping[Address, jax.Array]
    ) -> tuple[dict[Address, jax.Array], CountHistory]:
        """The new schedules' counts, and the fork's own history."""
        counts = {}
        uncounted = {}
        born_at = {}
        for counter in self._own.counters.values():
            address = counter.count
            name = leaf_name(counter.count)
            if address not in self._fresh:
                if name in history.uncounted:
                    uncounted[name] = history.uncounted[name]
                births = self._births(counter, history.born_at.get(name, {}), leaves)
                if births:
                    born_at[name] = births
            elif not _is_nonzero(leaves[address]):  # or the program has chosen where it starts
                done = self._updates_done(counter, history)
                spec = self._specs[address]
                if counter.tells_the_time and address not in self._reset:
                    counts[address] = to_devices(np.broadcast_to(done, spec.shape), spec)
                elif done.any():
                    uncounted[name] = int(done.max())
        return counts, CountHistory(history.updates, uncounted, born_at)

    def _births(
        self, counter: Counter, earlier: Mapping[str, int], leaves: Mapping[Address, jax.Array]
    ) -> dict[str, int]:
        moments = {"/".join(weight): address for weight, address in counter.moments.items()}
        births = {weight: count for weight, count in earlier.items() if weight in moments}
        new = [weight for weight, address in moments.items() if address in self._fresh]
        if new:
            births |= dict.fromkeys(new, int(fetched([leaves[counter.count]])[0].max()))
        return {weight: count for weight, count in births.items() if count}

    def _updates_done(self, counter: Counter, history: CountHistory) -> np.ndarray:
        """What it would have counted in the parent. In a population, for each member."""
        witnesses = [each.count for each in self._theirs.witnesses_for(counter, self._own)]
        totals = [
            count + history.uncounted.get(leaf_name(address), 0)
            for address, count in self._read(witnesses)
        ]
        if totals:
            return np.asarray(np.max(totals, axis=0))
        rejected = [n for _, n in self._read(self._theirs.rejections_for(counter, self._own))]
        return np.asarray(
            np.maximum(history.updates - np.max(rejected or [np.array(0)], axis=0), 0)
        )

    def _read(self, wanted: list[Address]) -> Iterable[tuple[Address, np.ndarray]]:
        everywhere = NamedSharding(next(iter(self._specs.values())).sharding.mesh, PartitionSpec())
        found = self._parent.read(dict.fromkeys(wanted, everywhere)) if wanted else ()
        return [(address, np.asarray(leaf)) for address, leaf in found]


def _copied(weight: jax.Array, spec: Any) -> Any:
    (weight,) = fetched([weight])
    return to_devices(weight if is_key(spec) else weight.astype(spec.dtype), spec, copy=True)


def _is_a_copy(sources: Mapping[Address, Address], own: Mapping[Address, jax.Array]) -> bool:
    """Whether the initial values alone show that some leaves copy their `sources`."""
    if not any(_is_distinctive(own[address]) for address in sources):
        return False
    return all(_are_equal(own[address], own[source]) for address, source in sources.items())


def _is_distinctive(leaf: jax.Array) -> bool:
    """Scalars, zeros and ones are equal by chance, as in any two new normalisation layers."""
    if leaf.size <= 1 or not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return False
    (leaf,) = fetched([leaf])
    return bool(jnp.any((leaf != 0) & (leaf != 1)))


def _is_nonzero(leaf: jax.Array) -> bool:
    return bool(jnp.any(as_numbers(fetched([leaf])[0])))


def _are_equal(leaf: jax.Array, other: jax.Array) -> bool:
    leaf, other = map(as_numbers, fetched([leaf, other]))
    return bool(jnp.array_equal(leaf, other.astype(leaf.dtype), equal_nan=True))
