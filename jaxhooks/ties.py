"""NNX variables that lie at several places of a tree, which a pytree alone would turn into many."""

import enum
import sys
from typing import Any

import jax

from jaxhooks.extras import loaded

KeyPath = tuple[Any, ...]
Ties = tuple[tuple[KeyPath, KeyPath], ...]  # each later place of a variable, with its first


class _Place(enum.Enum):
    TIED = enum.auto()


def ties_in(tree: Any) -> Ties:
    if not _has_nnx():
        return ()
    found = [id(node) for node in jax.tree.leaves(tree, _is_variable) if _is_variable(node)]
    if len(set(found)) == len(found):
        return ()  # without the cost of the paths
    firsts: dict[int, KeyPath] = {}
    return tuple(
        (path, first)
        for path, node in variables_in(tree).items()
        if (first := firsts.setdefault(id(node), path)) is not path
    )


def variables_in(tree: Any) -> dict[KeyPath, Any]:
    if not _has_nnx():
        return {}
    nodes = jax.tree.leaves_with_path(tree, _is_variable)
    return {path: node for path, node in nodes if _is_variable(node)}


def untied(tree: Any, ties: Ties | None = None) -> Any:
    """`tree` with each variable at its first place only, and a static leaf at the others."""
    ties = ties_in(tree) if ties is None else ties
    return _with(tree, dict.fromkeys(dict(ties), _Place.TIED)) if ties else tree


def tied(tree: Any, ties: Ties) -> Any:
    """`tree` with the variable of each first place at its later ones too."""
    if not ties:
        return tree
    variables = variables_in(tree)
    return _with(tree, {path: variables[first] for path, first in ties})


def with_own_nodes(tree: Any) -> Any:
    """`tree` with the same arrays and ties, in new nodes, which NNX may mutate."""
    return tied(jax.tree.map(lambda leaf: leaf, tree), ties_in(tree))


def _with(tree: Any, nodes: dict[KeyPath, Any]) -> Any:
    return jax.tree.map_with_path(nodes.get, tree, is_leaf=_is_variable)


def _has_nnx() -> bool:
    """If not, no tree has its variables. It is slow to import, and another thread may be at it."""
    return bool(loaded("flax.nnx", "Variable"))


def _is_variable(node: object) -> bool:
    return isinstance(node, sys.modules["flax.nnx"].Variable)
