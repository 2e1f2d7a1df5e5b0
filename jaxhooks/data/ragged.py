"""A batch that is padded on its way to the devices, and cut back inside the program."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, reshard

from jaxhooks.data.rows import Axes, local_rows, ways
from jaxhooks.data.splitting import Split, Splitting
from jaxhooks.jaxprs.structure import primitives_in
from jaxhooks.trees import PyTree, Skeleton


@functools.partial(jax.tree_util.register_dataclass, data_fields=["padded"], meta_fields=["rows"])
@dataclass(frozen=True)
class Ragged:
    """A padded batch. Its real rows are part of its structure, and so of its layout.

    Attributes:
        padded: the batch, with each process's share padded to one length.
        rows: for each process, its number and how many rows of its share are real.
    """

    padded: PyTree
    rows: tuple[tuple[int, int], ...]

    @property
    def own_rows(self) -> int:
        """How many rows of this process's share are real."""
        return dict(self.rows)[jax.process_index()]

    def real_places(self, splitting: Splitting) -> np.ndarray:
        """The indices of the padded batch's real rows. Call it while tracing."""
        mesh = splitting.mesh
        length = splitting.rows(self.padded) or 0
        axes = splitting.share_axes(self.padded)
        shares = [local_rows(mesh, length, axes, process=each)[:rows] for each, rows in self.rows]
        return np.unique(np.concatenate(shares))

    def call(self, fn: Callable[[PyTree, PyTree], Any], held: PyTree, splitting: Splitting) -> Any:
        """Calls `fn(batch, held)`, which returns arrays, without the padding, while tracing."""
        mesh = splitting.mesh
        entries = splitting.of(self.padded)
        real = self.real_places(splitting)
        leaves = [_real_part(leaf, split, real, mesh) for leaf, split in entries]
        batch = jax.tree.unflatten(jax.tree.structure(self.padded), leaves)
        try:
            return fn(batch, held)
        except Exception as error:
            if len(real) % splitting.row_parts(self.padded) == 0:
                raise
            # On Explicit axes a model says `out_sharding=P("data")`, which these rows cannot have.
            axes = {axis for _, split in entries for axis in split.row_axes}
            if axes & set(mesh.explicit_axes):
                with contextlib.suppress(Exception):
                    return _call_without_splitting(fn, (batch, held), mesh, tuple(axes))
            error.add_note(
                f"This batch has {len(real)} rows, which the devices cannot share equally."
            )
            raise

    def padded_like(self, result: Any, splitting: Splitting) -> jax.Array:
        """Lays out a result with a row for each real one as the padded batch is, while tracing."""
        real = self.real_places(splitting)
        length = splitting.rows(self.padded) or 0
        nearest = np.searchsorted(real, np.arange(length)).clip(max=len(real) - 1)
        return take_rows(jnp.asarray(result), nearest, 0, splitting.mesh)


def take_rows(array: jax.Array, rows: np.ndarray, dim: int, mesh: Mesh) -> jax.Array:
    """Takes those `rows` of the dimension `dim`, which no Explicit axis then splits."""
    index = (*[slice(None)] * dim, rows)
    if not mesh.explicit_axes:
        return array[index]
    spec = jax.typeof(array).sharding.spec
    whole = PartitionSpec(*(None if each == dim else entry for each, entry in enumerate(spec)))
    return jnp.asarray(reshard(array, whole)).at[index].get(out_sharding=whole)


def _real_part(leaf: jax.Array, split: Split, real: np.ndarray, mesh: Mesh) -> Any:
    if split.dim is None:
        return leaf
    part = take_rows(leaf, real, split.dim, mesh)
    if not mesh.explicit_axes:  # inside a program the compiler can share out any number of rows
        spec = PartitionSpec(*(axes or None for axes in split.axes))
        return jax.lax.with_sharding_constraint(part, spec)
    is_even = len(real) % ways(mesh, split.row_axes) == 0
    return reshard(part, jax.typeof(leaf).sharding.spec) if is_even else part


def _call_without_splitting(
    fn: Callable[..., Any], arguments: tuple[PyTree, ...], mesh: Mesh, axes: Axes
) -> Any:
    """Calls `fn` on the same devices, under a mesh in which each of `axes` has the size 1."""
    layout: list[tuple[int, str, AxisType]] = []
    for size, name, kind in zip(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, strict=True):
        if name in axes:
            layout += [(size, f"jaxhooks_{name}", AxisType.Auto), (1, name, kind)]
        else:
            layout.append((size, name, kind))
    narrow = AbstractMesh(*zip(*layout, strict=True))
    skeleton, leaves = Skeleton.split(arguments)

    def moved(array: jax.Array, to: AbstractMesh, spec: PartitionSpec) -> Any:
        return reshard(array, NamedSharding(to, spec))

    def call(leaves: list[jax.Array]) -> Any:
        with jax.sharding.use_abstract_mesh(narrow):
            given = [moved(leaf, narrow, jax.typeof(leaf).sharding.spec) for leaf in leaves]
            results = fn(*skeleton.fill(given))
        return jax.tree.map(lambda x: moved(x, mesh.abstract_mesh, PartitionSpec()), results)

    traced, form = jax.make_jaxpr(call, return_shape=True)(leaves)
    if "shard_map" in primitives_in(traced.jaxpr):
        raise NotImplementedError("JAX would lower its collectives for the program's own mesh.")
    results = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *leaves)
    return jax.tree.unflatten(jax.tree.structure(form), results)
