"""What the leaves of an Optax optimizer's state are for.

They are known by their names, since a checkpoint has no classes, and nor has an `nnx.State`. So
this module never imports Optax.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

import jax
from jax.tree_util import keystr

from jaxhooks.checkpointing.manifest import Address
from jaxhooks.trees import PyTree

# Fields that start as a copy of the weights.
COPIES_OF_WEIGHTS = ("z", "x0", "params0", "init_params", "init_particles")

# Fields that a count corrects for having started at zero. Lion and Muon have a count and `mu`, but
# the size of their updates depends on neither.
_CORRECTED = ("nu", "v_row", "n", "exp_avg_sq", "ema", "v")
_COUNTS = ("count", "t", "gradient_step", "step")
_COUNTS_OF_OTHER_THINGS = ("grad_acc", "plateau_count")  # which have such a field beside them
_IN_MULTI_STEPS = "inner_opt_state"
_IN_PARTITION = "inner_states"


@dataclass(frozen=True)
class Counter:
    """The state of one transformation that counts its updates.

    Attributes:
        count: the address of that leaf.
        fields: for each field, the addresses of its leaves, by their addresses within it.
    """

    address: Address
    count: Address
    fields: Mapping[str, Mapping[Address, Address]]

    @property
    def moments(self) -> Mapping[Address, Address]:
        """The moment of each weight that is right only if it is as old as the count."""
        return next((self.fields[name] for name in _CORRECTED if name in self.fields), {})

    @property
    def is_schedule(self) -> bool:
        return self.fields.keys() == {"count"}

    @property
    def tells_the_time(self) -> bool:
        """Whether the count is, or may be, the argument of a schedule."""
        fields = self.fields.keys()
        is_wrapper = "hyperparams" in fields or "gradient_step" in fields
        return is_wrapper or fields <= {"count", "rng_key"} or fields <= {"step", "inner_state"}

    @property
    def counts_accumulated(self) -> bool:
        """Whether it counts the updates of `optax.MultiSteps`, and not each call."""
        return _IN_MULTI_STEPS in self.address or "gradient_step" in self.fields

    @property
    def is_for_one_group(self) -> bool:
        """Whether it is in a part of `optax.partition`."""
        return _IN_PARTITION in self.address

    def leaves(self) -> list[Address]:
        """The count and the moments, without those of any transformation that it wraps."""
        return [self.count, *(at for weight in self.moments for at in self.leaves_of(weight))]

    def leaves_of(self, weight: Address) -> list[Address]:
        found = [field[weight] for field in self.fields.values() if weight in field]
        return [address for address in found if address != self.count]


class OptaxStates:
    """The optimizers in a state.

    Attributes:
        roots: where each lies.
        counters: by their addresses.
        hyperparameters: the leaves that hold a setting, each with the count of its transformation.
        scheduled: those that would, but that a schedule sets anew at each update.
    """

    def __init__(self, specs: Mapping[Address, Any], roots: set[Address]) -> None:
        self.roots = roots
        self._specs = specs
        self.counters: dict[Address, Counter] = {}
        self.hyperparameters: dict[Address, Address] = {}
        self.scheduled: set[Address] = set()
        for root in sorted(roots):
            self._scan(root, [address for address in specs if address[: len(root)] == root])

    @classmethod
    def of(cls, state: PyTree, specs: Mapping[Address, Any]) -> Self:
        """Finds Optax's states in `state`, whose traced leaves `specs` has."""
        roots = {at[: at.index("opt_state") + 1] for at in specs if "opt_state" in at}
        for path, node in jax.tree.leaves_with_path(state, is_leaf=_is_of_optax):
            address = tuple(keystr((key,), simple=True) for key in path)
            if _is_of_optax(node) and "opt_state" not in address:
                while len(address) > 1 and address[-1].isdigit():  # a chain is a plain tuple
                    address = address[:-1]
                roots.add(address)
        return cls(specs, roots)

    def root_of(self, address: Address) -> Address | None:
        return next((root for root in sorted(self.roots) if address[: len(root)] == root), None)

    def counters_in(self, root: Address | None) -> list[Counter]:
        return [each for each in self.counters.values() if self.root_of(each.address) == root]

    def witnesses_for(self, new: Counter, its_states: Self) -> list[Counter]:
        """The counters here that tell best what `new`, of another state, would have counted."""
        root = its_states.root_of(new.address)
        accumulates = any(each.counts_accumulated for each in its_states.counters_in(root))
        found = self.counters_in(root)
        accumulated = [each for each in found if each.counts_accumulated]
        if accumulated and (new.counts_accumulated or not accumulates):
            found = accumulated
        else:
            found = [each for each in found if not each.counts_accumulated]
        nearness = [names_in_common(each.address[:-1], new.address[:-1]) for each in found]
        return [each for each, near in zip(found, nearness, strict=True) if near == max(nearness)]

    def rejections_for(self, new: Counter, its_states: Self) -> list[Address]:
        """The leaves here that count the updates that `optax.apply_if_finite` has kept from it."""
        root = its_states.root_of(new.address)
        return [at for at in self._specs if "total_notfinite" in at and self.root_of(at) == root]

    def _scan(self, node: Address, leaves: list[Address]) -> None:
        fields: dict[str, dict[Address, Address]] = defaultdict(dict)
        for address in leaves:
            if len(address) > len(node):
                fields[address[len(node)]][address[len(node) + 1 :]] = address
        fields = dict(fields)
        count = next(self._counts_among(fields, _COUNTS), None)
        if count and fields.keys().isdisjoint(_COUNTS_OF_OTHER_THINGS):
            self.counters[node] = Counter(node, count, fields)
        if count and "hyperparams" in fields:
            scheduled = {within[0] for within in fields.get("hyperparams_states", ())}
            for within, address in fields["hyperparams"].items():
                if within and within[0] in scheduled:
                    self.scheduled.add(address)
                else:
                    self.hyperparameters[address] = count
        for name, count_name in (("ns_coeffs", "count"), ("b1", "step_count")):  # Muon, and z's
            for count in self._counts_among(fields, (count_name,)):
                self.hyperparameters |= dict.fromkeys(fields.get(name, {}).values(), count)
        for name, field in fields.items():
            self._scan((*node, name), [*field.values()])

    def _counts_among(
        self, fields: Mapping[str, Mapping[Address, Address]], names: tuple[str, ...]
    ) -> Iterator[Address]:
        for name in names:
            for within, address in fields.get(name, {}).items():
                is_leaf = within in ((), ("value",))  # NNX wraps each in a variable
                if is_leaf and str(self._specs[address].dtype).startswith(("int", "uint")):
                    yield address


def names_in_common(one: Address, other: Address) -> int:
    """How many names both begin with."""
    return len([*takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))])


def _is_of_optax(node: object) -> bool:
    kind = type(node)
    return kind.__module__.startswith("optax.") and kind.__name__ != "LookaheadParams"
