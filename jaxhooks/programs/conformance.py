"""Checks that a new state has the form of the old one."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.tree_util import keystr

from jaxhooks.trees import KeyPath, Skeleton, describe, is_traced, spec_of

_MOST_LINES = 10


def conforming_leaves(
    state: Any, skeleton: Skeleton, specs: Sequence[jax.ShapeDtypeStruct], complaint: str
) -> list[Any]:
    """The traced leaves of `state`, or an error that starts with `complaint` and lists changes."""
    leaves, treedef = jax.tree.flatten(state)
    old = skeleton.fill(specs)
    if treedef == skeleton.treedef:
        pairs = zip(skeleton.paths, jax.tree.leaves(old), leaves, strict=True)
        changes = [change for pair in pairs if (change := _leaf_change(*pair))]
    else:
        changes = list(_structure_changes((), old, state)) or ["state: another structure"]
    if not changes:
        return [leaf for leaf in leaves if is_traced(leaf)]
    if len(changes) > _MOST_LINES:
        changes[_MOST_LINES:] = [f"and {len(changes) - _MOST_LINES} more"]
    raise TypeError(
        f"{complaint}:\n" + "".join(f"  {change}\n" for change in changes)
        + "A state keeps its structure, shapes, dtypes and static leaves. Start each leaf in the "
        "form that it will have (0.0 for a float, an array for a flag), or cast it back."
    )  # fmt: skip


def _leaf_change(path: KeyPath, old: Any, new: Any) -> str | None:
    if is_traced(old) or is_traced(new):
        same = _show(old) == _show(new)
    elif any(isinstance(value, jax.core.Tracer) for value in getattr(new, "__dict__", {}).values()):
        kind = type(new).__name__
        return (
            f"state{keystr(path)}: a {kind} is no pytree, so its arrays cannot be trained. "
            "Register it with jax.tree_util.register_dataclass."
        )
    else:
        same = old is new or bool(old == new)
    return None if same else f"state{keystr(path)}: was {_show(old)}, is {_show(new)}"


def _structure_changes(path: KeyPath, old: Any, new: Any) -> Iterator[str]:
    (old_children, old_node), (new_children, new_node) = _one_level(old), _one_level(new)
    name = f"state{keystr(path)}"
    if old_node is None and new_node is None:
        if change := _leaf_change(path, old, new):
            yield change
    elif type(old) is not type(new):
        yield f"{name}: was {_show(old)}, is {_show(new)}"
    elif old_children.keys() != new_children.keys():
        yield from (f"{name}{key}: was removed" for key in old_children if key not in new_children)
        yield from (f"{name}{key}: was added" for key in new_children if key not in old_children)
    elif old_node != new_node:
        yield f"{name}: a static field of this {type(old).__name__} changed"
    else:
        for key, child in old_children.items():
            yield from _structure_changes((*path, key), child, new_children[key])


def _one_level(tree: Any) -> tuple[dict[Any, Any], Any]:
    treedef: Any
    entries, treedef = jax.tree.flatten_with_path(tree, lambda node: node is not tree)
    return {path[0]: child for path, child in entries if path}, treedef.node_data()


def _show(value: Any) -> str:
    if is_traced(value):
        return describe(spec_of(value))
    if value is None or jax.tree_util.all_leaves([value]):
        return f"the static value {value!r}"
    return f"a {type(value).__name__}"
