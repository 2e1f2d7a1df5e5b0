"""Finds the part of a checkpoint that a state stands for, by the names of their leaves."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxhooks.checkpointing.filling import Request, Stored
from jaxhooks.checkpointing.manifest import Address, addresses, outline_of
from jaxhooks.trees import PyTree, leaf_names

# The last name of an NNX variable's array, in several releases of Flax. A pure dict has none.
_IN_VARIABLE = ("value", "raw_value", ".value")
_WEIGHTS = ("params", "model", "weights")


def fullest_places(
    saved: Iterable[Address], wanted: Collection[Address]
) -> tuple[list[Address], int]:
    """The addresses in a checkpoint below which the most of `wanted` occur, and how many do.

    The highest come first. An optimizer's moments repeat the names of the parameters, further down.
    """
    found = Counter(
        address[:depth]
        for address in saved
        for depth in range(len(address) + 1)
        if address[depth:] in wanted
    )
    if not found:
        return [()], 0
    most = max(found.values())
    places = [place for place, count in found.items() if count == most]
    return sorted(places, key=lambda place: (len(place), place)), most


def rivals_among(places: Sequence[Address]) -> list[Address]:
    """Those of `fullest_places` that could be meant just as well as the first.

    Any copy could, such as an average of the weights, unless the first is named like the weights.
    """
    highest, *others = places
    is_plain = not highest or highest[-1] in _WEIGHTS
    return [p for p in others if len(p) == len(highest) or not (is_plain or _is_moment(p))]


def _is_moment(place: Address) -> bool:
    """Whether it seems to lie in an optimizer's state, which is a tuple if Optax has chained it."""
    return any(name.isdigit() or name.startswith("opt") for name in place)


def without_variable(address: Address) -> Address:
    """The address that a leaf would have in NNX's pure dict."""
    return address[:-1] if len(address) > 1 and address[-1] in _IN_VARIABLE else address


def spelled_like(stored: Stored, like: PyTree) -> Stored:
    """`stored`, with each NNX variable that `like` has too named as it is there."""
    tied = [tuple(name.split("/")) for name, first in leaf_names(like).items() if name != first]
    own = {without_variable(address): address for address in [*addresses(outline_of(like)), *tied]}
    sources = {}
    for address in stored.specs:
        plain = without_variable(address)
        depth = next((depth for depth in range(len(plain)) if plain[depth:] in own), None)
        sources[address if depth is None else plain[:depth] + own[plain[depth:]]] = address
    return with_addresses(stored, sources)


def with_addresses(stored: Stored, sources: dict[Address, Address]) -> Stored:
    """`stored` under other addresses. `sources` has the old one of each."""
    new = {source: address for address, source in sources.items()}

    def read(request: Request) -> Iterator[tuple[Address, Any]]:
        for source, array in stored.read({sources[at]: place for at, place in request.items()}):
            yield new[source], array

    specs = {address: stored.specs[source] for address, source in sources.items()}
    return replace(stored, specs=specs, read=read)
