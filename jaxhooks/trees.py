"""Which leaves of a pytree are traced, and what they are called."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import convert_element_type_p
from jax.tree_util import keystr

from jaxhooks.ties import KeyPath as KeyPath, Ties, tied, ties_in, untied

PyTree = Any  # a structure that the user chooses
Leaves = list[jax.Array]
TreeDef = Any  # mypy cannot read jax.tree_util.PyTreeDef


def is_traced(leaf: object) -> bool:
    """Arrays, ints and floats are traced and saved. Other leaves, bools among them, are static."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) or type(leaf) in (int, float)


def is_builder(state: PyTree) -> bool:
    """Whether it is a function that makes a state. A model is callable too, but is no leaf."""
    return callable(state) and jax.tree_util.all_leaves([state])


def is_key(leaf: Any) -> bool:
    """Whether it is a typed random key, or the spec of one."""
    return hasattr(leaf, "dtype") and bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def as_numbers(x: jax.Array) -> jax.Array:
    """`x` itself, or the bits of a random key: something that NumPy can hold."""
    return jax.random.key_data(x) if is_key(x) else x


def slash_name(path: KeyPath) -> str:
    """A leaf's name in rules, watches and summaries, such as `params/Dense_0/kernel`."""
    return keystr(path, simple=True, separator="/")


def leaf_names(tree: PyTree) -> dict[str, str]:
    """From each leaf's `slash_name` to itself, or for a tied leaf to that of its first place."""
    firsts = dict(ties_in(tree))
    return {
        slash_name(path): slash_name(firsts.get(path[:-1], path[:-1]) + path[-1:])
        for path, _ in jax.tree.leaves_with_path(tree)
    }


def children(node: PyTree) -> list[tuple[Any, PyTree]] | None:
    """A pytree node's children with their keys, or None for a leaf."""
    # Not `flatten_one_level_with_keys`, which in JAX 0.10 gives a named tuple's fields one name.
    entries = jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node)
    return None if entries and not entries[0][0] else [(key, child) for (key,), child in entries]


def describe(spec: Any) -> str:
    """An array's type as errors show it, such as `float32[3,4]`."""
    return f"{spec.dtype}[{','.join(map(str, spec.shape))}]"


def total_bytes(specs: Iterable[jax.ShapeDtypeStruct]) -> int:
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)


def bytes_a_device(arrays: Iterable[jax.ShapeDtypeStruct]) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


def promoted(weak: jax.ShapeDtypeStruct, dtype: Any) -> jax.ShapeDtypeStruct:
    """What `lax.scan` makes of a weakly typed carry that comes back in `dtype`."""
    if dtype == weak.dtype or jnp.issubdtype(dtype, jax.dtypes.extended):
        return weak
    is_promoted = jnp.result_type(weak.dtype.type(0).item(), dtype) == dtype
    return weak.update(dtype=dtype, weak_type=False) if is_promoted else weak


def spec_of(leaf: Any, sharding: jax.sharding.Sharding | None = None) -> jax.ShapeDtypeStruct:
    """The shape and dtype that JAX gives a traced leaf."""
    aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def with_weak_type(array: jax.Array, weak_type: bool) -> jax.Array:
    """The same values, promoting as a Python number does or as an array does."""
    if jax.typeof(array).weak_type == weak_type:
        return array
    if weak_type and not array.shape and not isinstance(array, jax.core.Tracer):
        number = jax.device_get(array).item()
        if array.is_fully_addressable and jax.typeof(number).dtype == array.dtype:
            return cast(jax.Array, jax.device_put(number, array.sharding))  # compiles nothing
    converted: jax.Array = convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=weak_type, sharding=None
    )
    return converted


@dataclass(frozen=True)
class Skeleton:
    """All of a pytree but its traced leaves: the structure and the static leaves.

    An NNX variable that lies at several places is traced at the first alone.
    """

    treedef: TreeDef
    static: dict[int, Any]  # by position among all leaves
    paths: tuple[KeyPath, ...]  # of all leaves
    ties: Ties

    @classmethod
    def split(cls, tree: PyTree) -> tuple[Self, list[Any]]:
        """The skeleton of `tree`, and its traced leaves."""
        ties = ties_in(tree)
        entries, treedef = jax.tree.flatten_with_path(untied(tree, ties))
        static = {i: leaf for i, (_, leaf) in enumerate(entries) if not is_traced(leaf)}
        traced = [leaf for i, (_, leaf) in enumerate(entries) if i not in static]
        return cls(treedef, static, tuple(path for path, _ in entries), ties), traced

    def names(self, root: str) -> list[str]:
        """Of the traced leaves, as messages and halts have them, such as `state['w']`."""
        return [root + keystr(path) for path in self.traced_paths]

    def fill(self, traced: Iterable[object]) -> PyTree:
        """A new pytree with `traced` in the places of the traced leaves."""
        traced = iter(traced)
        leaves = (
            self.static[i] if i in self.static else next(traced) for i in range(len(self.paths))
        )
        return tied(self.treedef.unflatten(leaves), self.ties)

    @property
    def traced_paths(self) -> Sequence[KeyPath]:
        return [path for i, path in enumerate(self.paths) if i not in self.static]
