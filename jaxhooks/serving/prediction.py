"""Applies a function to batches, and yields its result for each example."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import keystr

from jaxhooks import checks
from jaxhooks.devices.mesh import DATA, make_mesh
from jaxhooks.engine.block import put
from jaxhooks.engine.layout import Layout, Layouts
from jaxhooks.engine.sources import Position, Source
from jaxhooks.engine.state import Constants
from jaxhooks.serving.padding import padded_batches
from jaxhooks.serving.rows import count_rows
from jaxhooks.serving.tracing import mesh_of
from jaxhooks.trees import Skeleton, describe, is_traced, spec_of


def predict(
    fn: Callable[[Any, Any], Any], state: Any, batches: Any, *, mesh: Mesh | None = None
) -> Iterator[Any]:
    """Lazily yields `fn(state, batch)` one row at a time, in order, as NumPy values.

    `fn` returns an array or a pytree of arrays with a row for each example. It must treat rows
    separately: a batch that the devices cannot share equally is padded with copies of its last row.
    With several processes, each gives its own batches and gets their results.

    `mesh` defaults to the one that the state is on, or else to all devices.
    """
    checks.function("fn", fn)
    if batches is None:
        raise TypeError("batches is None, so there is nothing to predict. Pass a list of batches.")
    if mesh is None:
        mesh = mesh_of(state) or make_mesh()
    return _examples(_Predictor(fn, state, mesh), Source(batches, mesh))


class _Predictor:
    def __init__(self, fn: Callable[[Any, Any], Any], state: Any, mesh: Mesh) -> None:
        self.mesh = mesh
        constants = Constants({"state": state}, mesh)
        self._state = constants.place()
        self._call = _Call(mesh, fn, constants.skeleton)
        self._layouts = Layouts(mesh, stack=False)
        self._programs: dict[Layout, Any] = {}

    def dispatch(self, batch: Any) -> Any:
        leaves, layout = self._layouts.inspect(batch)
        if layout not in self._programs:
            with jax.set_mesh(self.mesh):
                specs = jax.tree.unflatten(layout.treedef, layout.specs)
                self._programs[layout] = _jitted(self._call).lower(self._state, specs).compile()
        # A compiled call takes a host array faster than device_put does.
        direct = not self.mesh.is_multi_process
        placed = (
            leaf if direct and type(leaf) is np.ndarray else put(leaf, spec)
            for leaf, spec in zip(leaves, layout.specs, strict=True)
        )
        outputs = self._programs[layout](self._state, jax.tree.unflatten(layout.treedef, placed))
        return jax.copy_to_host_async(outputs)


@dataclass(frozen=True)
class _Call:
    """Equal for another `predict` of the same function, which then compiles nothing."""

    mesh: Mesh
    fn: Callable[[Any, Any], Any] = field(hash=False)
    skeleton: Skeleton = field(hash=False)


@functools.lru_cache(maxsize=8)
def _jitted(call: _Call) -> Any:
    def predict_batch(state: list[Any], batch: Any) -> Any:
        outputs = call.fn(call.skeleton.fill(state)["state"], batch)
        _check_outputs(outputs, count_rows(batch))
        return outputs

    return jax.jit(predict_batch, out_shardings=NamedSharding(call.mesh, PartitionSpec(DATA)))


def _check_outputs(outputs: Any, rows: int) -> None:
    entries = jax.tree.leaves_with_path(outputs)
    for path, leaf in entries or [((), outputs)]:
        if not is_traced(leaf) or np.shape(leaf)[:1] != (rows,):
            found = describe(spec_of(leaf)) if is_traced(leaf) else repr(leaf)
            raise ValueError(
                f"fn's result{keystr(path)} is {found}, but must have a row for each of the "
                f"batch's {rows} examples. For a mean over the examples, use jh.evaluate."
            )


def _examples(predictor: _Predictor, source: Source) -> Iterator[Any]:
    """The device works on one batch while the caller takes the examples of the one before."""
    waiting: Iterator[Any] = iter(())
    with (
        contextlib.closing(source.open(Position())) as reader,
        contextlib.closing(padded_batches(reader.iterator, predictor.mesh)) as batches,
    ):
        try:
            for batch, rows in batches:
                following = _rows_of(predictor.dispatch(batch), rows)
                yield from waiting
                waiting = following
        except Exception:
            yield from waiting  # a bad batch does not cost the results of the one before it
            raise
    yield from waiting


def _rows_of(outputs: Any, rows: int) -> Iterator[Any]:
    leaves, structure = jax.tree.flatten(outputs)
    columns = [_local_rows(leaf)[:rows] for leaf in leaves]
    yield from map(structure.unflatten, zip(*columns, strict=True))


def _local_rows(array: jax.Array) -> np.ndarray:
    if array.is_fully_addressable:
        return np.asarray(array)
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    return np.concatenate([shards[start] for start in sorted(shards)])
