"""Finds the weight that a leaf of a state belongs to, as `ema/w` and `opt_state/0/mu/w` do."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxhooks.checkpointing.manifest import Address
from jaxhooks.checkpointing.optax_states import COPIES_OF_WEIGHTS, OptaxStates, names_in_common

_MODELS = ("params", "model")
_COPIES = {"ema", "avg", "average", "averaged", "polyak", "shadow", "slow", "swa", "target"}


class Counterpart(NamedTuple):
    """A leaf's weight.

    Attributes:
        part: the tree, shaped like the weights, that the leaf lies in.
        is_named_a_copy: the name of that part says that it copies the weights.
        is_guess: nothing is called the model, or the two leaves have no name in common.
    """

    weight: Address
    part: Address
    is_named_a_copy: bool
    is_guess: bool


class Counterparts:
    """Finds the weight that each leaf of one state belongs to.

    `known` are the leaves that the state has had before, among which its model is.
    """

    def __init__(
        self, specs: Mapping[Address, Any], optimizers: OptaxStates, known: Collection[Address]
    ) -> None:
        self._specs = specs
        self._optimizers = optimizers
        self._known = known
        plain = [at for at in known if optimizers.root_of(at) is None]
        models = {_model_around(at) for at in plain} - {()}
        self._models = {model for model in models if not _names_a_copy(model)}
        self._places = self._models or {(), *(at[:1] for at in plain if not _names_a_copy(at[:1]))}

    def of(self, leaf: Address) -> Counterpart | None:
        if any(leaf[: len(model)] == model for model in self._models):
            return None
        in_optimizer = self._optimizers.root_of(leaf) is not None
        for depth in range(1, len(leaf) + 1):
            part = leaf[:depth]
            within = leaf[depth:]
            weight = self._weight(within, near=leaf)
            if weight is not None and weight != leaf:
                is_named = part[-1] in COPIES_OF_WEIGHTS if in_optimizer else _names_a_copy(part)
                if not (within or in_optimizer):  # such as `ema_w`, but not `ema_loss`
                    is_named &= _words(part[-1:]) <= {*_COPIES, *_MODELS, *_words(weight)}
                return Counterpart(weight, part, is_named, not (self._models and within))
        return None

    def look_alikes(self, new: Collection[Address]) -> list[list[dict[Address, Address]]]:
        """For each top-level part that has only `new` leaves, the known parts of its form.

        Each of those is given as a map from the new part's leaves to its own.
        """
        parts: dict[Address, dict[Address, Any]] = defaultdict(dict)
        for address, spec in self._specs.items():
            if self._optimizers.root_of(address) is None:
                for depth in range(1, len(address) + 1):
                    parts[address[:depth]][address[depth:]] = spec.shape, kind_of(spec)
        known = {address[:depth] for address in self._known for depth in range(len(address) + 1)}
        found = []
        for part, form in parts.items():
            is_new = len(part) == 1 and all(part + within in new for within in form)
            if is_new:
                alike = [other for other in parts if other in known and parts[other] == form]
                found.append([{part + at: other + at for at in form} for other in alike])
        return found

    def _weight(self, within: Address, near: Address) -> Address | None:
        found = [
            address
            for address in sorted(place + within for place in self._places)
            if address in self._specs and self._optimizers.root_of(address) is None
        ]
        nearness = [names_in_common(address, near) for address in found]
        nearest = [at for at, how in zip(found, nearness, strict=True) if how == max(nearness)]
        if len(nearest) > 1:
            nearest = [at for at in nearest if self._specs[at].shape == self._specs[near].shape]
        return nearest[0] if len(nearest) == 1 else None


def kind_of(spec: Any) -> str:
    """The dtype that a leaf and its copy share. A copy of floats may be wider."""
    return "float" if jnp.issubdtype(spec.dtype, jnp.floating) else str(spec.dtype)


def _model_around(address: Address) -> Address:
    depth = next((depth for depth, name in enumerate(address, 1) if name in _MODELS), 0)
    return address[:depth]


def _names_a_copy(address: Address) -> bool:
    return not _COPIES.isdisjoint(_words(address))


def _words(address: Address) -> set[str]:
    return set(re.findall("[a-z]+", " ".join(address).lower()))
