"""A state's outline: its structure as plain dicts, lists and tuples, under the user's names.

An int in an outline is the number of a traced leaf. Strings, bytes and bools stand for themselves,
and None for any other static leaf. No class of the user's is needed to read it.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import jax
from jax.tree_util import SequenceKey, keystr

from jaxhooks.trees import is_traced

Outline = Any
Address = tuple[str, ...]


def outline_of(tree: Any) -> Outline:
    """The outline of `tree`, with its traced leaves numbered in the order of flattening."""
    return _outline(tree, count())


def addresses(outline: Outline) -> dict[Address, int]:
    """The number of each traced leaf, by the names that lead to it."""
    if type(outline) is int:
        return {(): outline}
    return {
        (str(key), *rest): number
        for key, child in _children(outline)
        for rest, number in addresses(child).items()
    }


def fill(outline: Outline, leaves: Sequence[Any]) -> Any:
    """The outline with `leaves` in the places of their numbers."""
    return _rebuild(outline, lambda leaf: leaves[leaf] if type(leaf) is int else leaf, lambda k: k)


def for_orbax(outline: Outline, leaves: Sequence[Any]) -> Any:
    """As `fill`, in a form that Orbax takes: a container, without static leaves."""
    if type(outline) is int:
        outline = {"value": outline}
    # Orbax joins names with dots, and would store {"a.b": x, "a": {"b": y}} as one array.
    found = addresses(outline)
    clash = len({".".join(address) for address in found}) < len(found)

    def name(key: Any) -> str:
        return str(key).replace("%", "%25").replace(".", "%2E") if clash else str(key)

    return _rebuild(outline, lambda leaf: leaves[leaf] if type(leaf) is int else None, name)


def _outline(node: Any, numbers: Iterator[int]) -> Outline:
    if jax.tree_util.all_leaves([node]):
        if is_traced(node):
            return next(numbers)
        return node if type(node) in (str, bytes, bool) else None
    entries, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if not entries:
        return type(node)() if type(node) in (dict, list, tuple) else None
    keys = [key for (key,), _ in entries]
    children = [_outline(child, numbers) for _, child in entries]
    if all(isinstance(key, SequenceKey) for key in keys):
        return tuple(children) if isinstance(node, tuple) else children
    names: list[Any] = [keystr((key,), simple=True) for key in keys]
    if len(set(names)) < len(names):
        raise ValueError(
            f"A {type(node).__name__} in the state has two parts of one name: {names}."
        )
    if all(type(getattr(key, "key", None)) is int for key in keys):
        names = [key.key for key in keys]
    return dict(zip(names, children, strict=True))


def _children(node: Outline) -> list[tuple[Any, Outline]]:
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else []


def _rebuild(node: Outline, leaf: Callable[[Any], Any], key: Callable[[Any], Any]) -> Any:
    if isinstance(node, dict):
        return {key(name): _rebuild(child, leaf, key) for name, child in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_rebuild(child, leaf, key) for child in node)
    return leaf(node)
