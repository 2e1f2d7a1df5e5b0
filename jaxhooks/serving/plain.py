"""Pytrees of Python's own containers, which a process without the model's code can read."""

from typing import Any

import jax

from jaxhooks.trees import slash_name


def plain(tree: Any) -> Any:
    """`tree` as lists, tuples and dicts with string keys. Other nodes become dicts of fields."""
    if tree is None:
        return None
    if type(tree) in (list, tuple):
        return type(tree)(map(plain, tree))
    fields = children(tree)
    return tree if fields is None else {name: plain(child) for name, child in fields.items()}


def children(node: Any) -> dict[str, Any] | None:
    """A pytree node's children by name, or None for a leaf."""
    entries = jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node)
    if entries and not entries[0][0]:
        return None
    return {slash_name(path): child for path, child in entries}
