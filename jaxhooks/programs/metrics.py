"""The metrics that a step returns: their names, and their packing into rows."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhooks.trees import is_traced


def flatten_metrics(metrics: Any, prefix: str = "") -> dict[str, jax.Array]:
    """A step's metrics as arrays, those of nested dicts under slash-joined names."""
    if not isinstance(metrics, Mapping):
        kind = "one array" if is_traced(metrics) else f"of type {type(metrics).__name__}"
        raise TypeError(
            f"The metrics must be a dict, but are {kind}. Name them, as in {{'loss': loss}}."
        )
    flat: dict[str, jax.Array] = {}
    for key, value in metrics.items():
        name = f"{prefix}{key}"
        found = (
            flatten_metrics(value, f"{name}/")
            if isinstance(value, Mapping)
            else {name: _as_array(name, value)}
        )
        if twice := found.keys() & flat.keys():
            raise ValueError(f"Two metrics are named {min(twice)!r}. Rename one of them.")
        flat |= found
    return flat


def _as_array(name: str, value: Any) -> jax.Array:
    if is_traced(value) or isinstance(value, bool):
        array = jnp.asarray(value)
        if not jnp.issubdtype(array.dtype, jax.dtypes.extended):
            return array
    raise TypeError(
        f"The metric {name!r} is {value!r}, but must be a number, an array of numbers or a dict "
        "of those. Stack a list with jnp.stack, or leave it out."
    )


class RowLayout:
    """Packs a step's metrics into one row a dtype, so that any number of them is a few reads."""

    def __init__(self, specs: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        widths: dict[Any, int] = defaultdict(int)
        self._places: list[tuple[str, int, slice, tuple[int, ...]]] = []
        for name, spec in specs.items():
            start = widths[spec.dtype]
            widths[spec.dtype] += math.prod(spec.shape)
            columns = slice(start, widths[spec.dtype])
            self._places.append((name, list(widths).index(spec.dtype), columns, spec.shape))
        # Even with no metrics there is a table, since reading it is how a run is waited for.
        self._widths = dict(widths) or {np.dtype(bool): 1}
        self.tables = len(self._widths)
        self.row_bytes: int = sum(dtype.itemsize * width for dtype, width in widths.items())

    def empty(self, rows: int) -> list[jax.Array]:
        return [jnp.zeros((rows, width), dtype) for dtype, width in self._widths.items()]

    def pack(self, metrics: Mapping[str, jax.Array]) -> list[jax.Array]:
        parts: list[list[jax.Array]] = [[] for _ in self._widths]
        for name, table, _, _ in self._places:
            parts[table].append(metrics[name].reshape(1, -1))
        return [jnp.concatenate(row, axis=1) for row in parts] if metrics else self.empty(1)

    def unpack(self, tables: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return {
            name: tables[table][:, columns].reshape(len(tables[table]), *shape)
            for name, table, columns, shape in self._places
        }
