"""The compiled programs of `predict`: for one batch, and for a stack of tiny ones."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import keystr

from jaxhooks.data.block import put
from jaxhooks.data.layout import Layout, stacked
from jaxhooks.devices.mesh import DATA
from jaxhooks.programs.cache import compiled_once
from jaxhooks.programs.state import primitives_in
from jaxhooks.trees import describe, is_traced, spec_of

STACK = 32  # batches
_TINY = {"flops": 4e6, "bytes accessed": 1e6}  # below these, a dispatch costs more than its work


class BatchProgram:
    """`fn` for one layout of batch.

    Attributes:
        stacks: whether `STACK` batches are better run in one dispatch.
    """

    def __init__(
        self, fn: Callable[[Any, Any], Any], mesh: Mesh, state: list[jax.Array], layout: Layout
    ) -> None:
        """`fn` takes the state's traced leaves, and a batch."""
        self._mesh, self._state, self._layout = mesh, state, layout
        self.on_cpu = mesh.devices.flat[0].platform == "cpu"

        def predict_batch(state: list[Any], batch: Any) -> Any:
            outputs = fn(state, batch)
            _check_outputs(outputs, layout.rows)
            return outputs

        self._jitted = jax.jit(
            predict_batch, out_shardings=NamedSharding(mesh, PartitionSpec(DATA))
        )
        traced, self._single = self._compile(self._jitted, layout.specs)
        costs = self._single.cost_analysis() or {}
        self.stacks = (
            not mesh.is_multi_process
            and all(costs.get(name, 0) < limit for name, limit in _TINY.items())
            and "bytes accessed" in costs
            and "conv_general_dilated" not in primitives_in(traced.jaxpr.jaxpr)  # slow in a loop
        )

    def run(self, leaves: list[Any]) -> Any:
        # A compiled call takes a host array faster than device_put does.
        direct = not self._mesh.is_multi_process
        placed = [
            leaf if direct and type(leaf) is np.ndarray else put(leaf, spec)
            for leaf, spec in zip(leaves, self._layout.specs, strict=True)
        ]
        return self._single(self._state, jax.tree.unflatten(self._layout.treedef, placed))

    def run_stack(self, batches: Sequence[list[np.ndarray]]) -> Any:
        """The outputs of `STACK` batches, stacked."""
        leaves = map(np.array, zip(*batches, strict=True))
        return self._stacked(self._state, jax.tree.unflatten(self._layout.treedef, leaves))

    @functools.cached_property
    def _stacked(self) -> Any:
        def predict_stack(state: list[Any], batches: Any) -> Any:
            return jax.lax.map(functools.partial(self._jitted, state), batches)

        specs = [stacked(spec, STACK) for spec in self._layout.specs]
        return self._compile(jax.jit(predict_stack), specs)[1]

    def _compile(self, jitted: Any, specs: Sequence[jax.ShapeDtypeStruct]) -> tuple[Any, Any]:
        with jax.set_mesh(self._mesh):
            traced = jitted.trace(self._state, jax.tree.unflatten(self._layout.treedef, specs))
            shardings = tuple(leaf.sharding for leaf in jax.tree.leaves((self._state, specs)))
            details = shardings, self._layout.treedef, jax.tree.structure(traced.out_info)
            return traced, compiled_once(traced.jaxpr, details, lambda: traced.lower().compile())


def _check_outputs(outputs: Any, rows: int) -> None:
    entries = jax.tree.leaves_with_path(outputs)
    for path, leaf in entries or [((), outputs)]:
        if not is_traced(leaf) or np.shape(leaf)[:1] != (rows,):
            found = describe(spec_of(leaf)) if is_traced(leaf) else repr(leaf)
            raise ValueError(
                f"fn's result{keystr(path)} is {found}, but must have a row for each of the "
                f"batch's {rows} examples. For a mean over the examples, use jh.evaluate."
            )
