"""Works out which part of the `sharding` argument speaks of which leaf."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from jaxhooks.trees import Skeleton, slash_name, some_of

Choice: TypeAlias = PartitionSpec | Literal["fsdp"] | None


def choices_for(state: Any, sharding: Any) -> list[Choice]:
    """What `sharding` asks for each traced leaf of `state`."""
    skeleton, _ = Skeleton.split(state)
    names = [slash_name(path) for path in skeleton.traced_paths]
    if _is_choice(sharding):
        return [_choice("sharding", sharding)] * len(names)
    if isinstance(sharding, list | tuple) and sharding and all(map(_is_rule, sharding)):
        return _from_rules(sharding, names)

    # Paths are compared, not structures: two trees from one builder differ in their closures.
    entries = jax.tree.leaves_with_path(sharding, is_leaf=_is_choice)
    nodes = _node_names(state)
    strays = [slash_name(path) for path, _ in entries if slash_name(path) not in nodes]
    if strays and isinstance(sharding, Mapping) and all(map(_is_rule, sharding.items())):
        return _from_rules(list(sharding.items()), names)
    if strays:
        raise ValueError(
            f"sharding has an entry at {strays[0]!r}, but the state has nothing there. "
            f"Its leaves are {some_of(names)}. "
            "Give a tree like the state, or a list of (pattern, spec) rules."
        )
    given = {slash_name(path): entry for path, entry in entries}
    return [_from_tree(given, path) for path in skeleton.traced_paths]


def _from_tree(given: dict[str, Any], path: KeyPath[Any]) -> Choice:
    for length in range(len(path), -1, -1):
        if (name := slash_name(path[:length])) in given:
            return _choice(f"sharding at {name!r}" if name else "sharding", given[name])
    return None


def _from_rules(rules: Sequence[tuple[Any, Any]], names: list[str]) -> list[Choice]:
    chosen: dict[str, Choice] = {}
    for pattern, entry in rules:
        choice = _choice(f"The sharding rule {pattern!r}", entry)
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise ValueError(
                f"The sharding rule {pattern!r} is not a regular expression: {error}. "
                "For any text write '.*', not '*'."
            ) from None
        # Flax keeps a parameter in a box, and 'kernel$' should find it there too.
        matches = [name for name in names if search(name) or search(name.removesuffix("/value"))]
        if not matches:
            raise ValueError(
                f"The sharding rule {pattern!r} matches no leaf of the state. "
                f"Its leaves are {some_of(names)}. "
                "Correct the pattern, or remove the rule."
            )
        chosen = dict.fromkeys(matches, choice) | chosen
    return [chosen.get(name) for name in names]


def _choice(where: str, entry: Any) -> Choice:
    if isinstance(entry, NamedSharding):
        return entry.spec
    if entry is None or isinstance(entry, PartitionSpec):
        return entry
    if isinstance(entry, str) and entry == "fsdp":
        return "fsdp"
    raise (ValueError if isinstance(entry, str) else TypeError)(
        f"{where} is {entry!r}, but must be None, 'fsdp', a PartitionSpec or a NamedSharding. "
        "sharding may also be a tree of those, or a list of (pattern, spec) rules."
    )


def _is_choice(entry: Any) -> bool:
    return entry is None or isinstance(entry, str | PartitionSpec | jax.sharding.Sharding)


def _is_rule(entry: Any) -> bool:
    return (
        isinstance(entry, tuple | list)
        and len(entry) == 2
        and isinstance(entry[0], str | re.Pattern)
        and _is_choice(entry[1])
    )


def _node_names(tree: Any) -> set[str]:
    """The names of all leaves and subtrees, even empty ones."""
    names = set()

    def note(path: KeyPath[Any], _: Any) -> bool:
        names.add(slash_name(path))
        return False

    jax.tree.leaves_with_path(tree, is_leaf=note, is_leaf_takes_path=True)
    return names
