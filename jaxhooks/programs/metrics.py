"""The metrics that a step returns: their names, and the tables in which they reach the host."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxhooks.summaries.writer import is_name
from jaxhooks.trees import Leaves, is_traced

Metrics = dict[str, jax.Array]

SKIPPED = "jaxhooks/skipped"  # whether an update was dropped. It travels with the metrics.


def flatten_metrics(metrics: Any, prefix: str = "") -> Metrics:
    """A step's metrics as arrays, those of nested dicts under slash-joined names."""
    if not isinstance(metrics, Mapping):
        kind = "one array" if is_traced(metrics) else f"of type {type(metrics).__name__}"
        raise TypeError(
            f"The metrics must be a dict, but are {kind}. Name them, as in {{'loss': loss}}."
        )
    flat: Metrics = {}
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
    if not is_name(name):
        raise ValueError(f"A metric is named {name!r}. Give it a name with text, such as 'loss'.")
    if is_traced(value) or isinstance(value, bool):
        array = jnp.asarray(value)
        if not jnp.issubdtype(array.dtype, jax.dtypes.extended):
            return array
    raise TypeError(
        f"The metric {name!r} is {value!r}, but must be a number, an array of numbers or a dict "
        "of those. Stack a list with jnp.stack, or leave it out."
    )


class Tables:
    """Packs a step's metrics into one row a dtype, so that any number of them is a few reads.

    Attributes:
        spec: how the tables are sharded.
        count: how many a dispatch returns.
        form: the metrics' names and types. Tables of one form can be joined.
    """

    spec = PartitionSpec()
    # device_get costs several times as much.
    to_host: Callable[[jax.Array], np.ndarray] = staticmethod(np.asarray)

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
        self.count = len(self._widths)
        self.form = repr([self._places, self._widths])
        self.row_bytes: int = sum(dtype.itemsize * width for dtype, width in widths.items())

    def empty(self, rows: int) -> Leaves:
        return [jnp.zeros((rows, width), dtype) for dtype, width in self._widths.items()]

    def pack(self, metrics: Metrics) -> Leaves:
        parts: list[list[jax.Array]] = [[] for _ in self._widths]
        for name, table, _, _ in self._places:
            parts[table].append(metrics[name].reshape(1, -1))
        return [jnp.concatenate(row, axis=1) for row in parts] if metrics else self.empty(1)

    def gathered(self, metrics: Metrics) -> Metrics:
        """Under Explicit axes, arrays must be alike to share a row."""
        return cast(Metrics, jax.sharding.reshard(metrics, self.spec))

    def exposed(self, metrics: Metrics) -> Metrics | None:
        """What a single step returns beside its tables."""
        return None

    def unpack(self, tables: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return {
            name: tables[table][:, columns].reshape(len(tables[table]), *shape)
            for name, table, columns, shape in self._places
        }


Tabling = Callable[[Mapping[str, jax.ShapeDtypeStruct]], Tables]


class ExposingTables(Tables):
    """Also leaves each metric on the device under its name, for `Loop.advance`."""

    def exposed(self, metrics: Metrics) -> Metrics | None:
        return {name: metrics[name] for name in metrics if name != SKIPPED}


@dataclass(frozen=True)
class ExampleTabling:
    """Makes the tables of a prediction, split as `spec` says. Equal ones make equal programs."""

    spec: PartitionSpec

    def __call__(self, specs: Mapping[str, jax.ShapeDtypeStruct]) -> Tables:
        return _ExampleTables(specs, self.spec)


class _ExampleTables(Tables):
    """A table for each metric, whose rows stay with the devices that had those examples."""

    def __init__(self, specs: Mapping[str, jax.ShapeDtypeStruct], spec: PartitionSpec) -> None:
        super().__init__(specs)
        self.spec = spec
        self._names, self.count = list(specs), len(specs)

    def pack(self, metrics: Metrics) -> Leaves:
        return [metrics[name][None] for name in self._names]

    def gathered(self, metrics: Metrics) -> Metrics:
        return metrics

    @staticmethod
    def to_host(table: jax.Array) -> np.ndarray:
        if table.is_fully_addressable:
            return np.asarray(table)
        shards = {shard.index[1].start or 0: shard.data for shard in table.addressable_shards}
        return np.concatenate([shards[start] for start in sorted(shards)], axis=1)

    def unpack(self, tables: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(self._names, tables, strict=True))
