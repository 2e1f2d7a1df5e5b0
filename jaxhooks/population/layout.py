"""Where a population's members lie on the devices, and how their arrays get there and back.

On the devices a leaf's rows are slots: one for each member, and more so that all devices have
equally many. A slot that is spare, or whose member has failed or stopped, repeats the first member
that is alive. So it holds no NaN, and cannot keep a `while_loop` going for longer than the others.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxhooks.devices.transfers import moving_data, to_devices
from jaxhooks.population.members import Population
from jaxhooks.trees import Leaves, PyTree, spec_of, with_weak_type

# The keyword under which `MemberLayout.arrays` travel with the constants. Checkpoints hold digests
# of this name.
MEMBER_ARRAYS = "jaxhooks/seats"


def mesh_for_members(mesh: Mesh) -> Mesh:
    """A member lies on one device, so the axes and their types do not matter."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


@dataclass(frozen=True)
class MemberLayout:
    population: Population
    mesh: Mesh

    @property
    def rows(self) -> int:
        return -(-len(self.population) // self.mesh.size) * self.mesh.size

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(self.mesh.axis_names)

    @property
    def whole_spec(self) -> PartitionSpec:
        """Of a leaf with a row for each member and no more, which JAX can split only evenly."""
        return self.spec if self.rows == len(self.population) else PartitionSpec()

    @functools.cached_property
    def is_active(self) -> np.ndarray:
        """For each row, whether it is that of a member that is alive."""
        return np.pad(self.population.alive, (0, self.rows - len(self.population)))

    @functools.cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """Each setting but the labels, with a value for each member. A dtype never changes."""
        given, configs = self.population.given, self.population.configs
        names = [name for name, value in given[0].items() if not isinstance(value, str)]
        columns = {name: _column([config[name] for config in given]) for name in names}
        for member in self.population.lineages:
            for name, column in columns.items():
                if configs[member][name] != given[member][name]:
                    with contextlib.suppress(OverflowError), np.errstate(over="ignore"):
                        column[member] = configs[member][name]  # or else it is `too_large`
        return columns

    @functools.cached_property
    def too_large(self) -> frozenset[str]:
        """The settings that their columns cannot hold, and that nothing may read."""
        configs = self.population.configs
        return frozenset(
            name
            for name, column in self.columns.items()
            if not _holds(column, [config[name] for config in configs])
        )

    def arrays(self) -> dict[str, PyTree]:
        """What a program needs to know of each row. They are arguments, so nothing recompiles."""
        settings = {name: column[self._sources] for name, column in self.columns.items()}
        return {"settings": settings, "is_active": self.is_active}

    def members_in_slots(self) -> np.ndarray:
        """For each row, the member that it has or repeats."""
        return self._sources

    def slot_specs(self, specs: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        return self._specs(specs, self.rows, self.spec)

    def whole_specs(self, specs: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        return self._specs(specs, len(self.population), self.whole_spec)

    def in_slots(self, leaves: Leaves) -> Leaves:
        """From leaves whose first rows are the members'. They themselves, if they will do."""
        if self.is_active.all():
            return list(map(to_devices, leaves, self.slot_specs(leaves)))
        return self._run(_rows_of, self.spec, leaves, self._sources)

    def whole(self, slots: Leaves, parked: Leaves | None) -> Leaves:
        """A row for each member: from `parked` if it has stopped, and zeros if it has failed."""
        if self.is_active.all():
            return slots
        has_stopped = np.isin(np.arange(len(self.population)), [*self.population.stopped_at])
        return self._run(
            _merged, self.whole_spec, slots, parked or slots, self.population.alive, has_stopped
        )

    def row_of(self, leaves: Leaves, member: int) -> Leaves:
        """On every device."""
        return self._run(_rows_of, PartitionSpec(), leaves, np.asarray(member, np.int32))

    def rearranged(self, leaves: Leaves, sources: Sequence[int]) -> Leaves:
        """Leaves with a row for each member, which is that of its source in `leaves`."""
        return self._run(_rows_of, self.whole_spec, leaves, np.asarray(sources, np.int32))

    def everywhere(self, leaves: Leaves) -> Leaves:
        return self._run(_rows_of, PartitionSpec(), leaves, np.arange(len(self.population)))

    @functools.cached_property
    def _sources(self) -> np.ndarray:
        rows = np.arange(self.rows, dtype=np.int32)
        return np.where(self.is_active, rows, rows[self.is_active.argmax()])

    def _specs(self, specs: Sequence[Any], rows: int, spec: PartitionSpec) -> list[Any]:
        sharding = NamedSharding(self.mesh, spec)
        return [spec_of(x).update(shape=(rows, *x.shape[1:]), sharding=sharding) for x in specs]

    def _run(self, fn: Callable[..., Leaves], spec: PartitionSpec, *arguments: PyTree) -> Leaves:
        with moving_data():
            placed = jax.jit(fn, out_shardings=NamedSharding(self.mesh, spec))
            return cast(Leaves, placed(*arguments))


def as_python_would(setting: jax.Array) -> jax.Array:
    """Weakly typed, so that it promotes as the number would in a job of its own."""
    return with_weak_type(setting, setting.dtype.kind in "if")


def _column(values: list[Any]) -> np.ndarray:
    if all(isinstance(value, bool) for value in values):
        return np.array(values)
    if any(isinstance(value, float) for value in values):
        dtype = jax.dtypes.canonicalize_dtype(float)
        with np.errstate(over="ignore"):
            return np.array(values, np.float64).astype(dtype)
    for dtype in map(jax.dtypes.canonicalize_dtype, (np.int64, np.uint64)):
        if np.iinfo(dtype).min <= min(values) and max(values) <= np.iinfo(dtype).max:
            return np.array(values, dtype)
    return np.zeros(len(values), jax.dtypes.canonicalize_dtype(int))


def _holds(column: np.ndarray, values: list[Any]) -> bool:
    if column.dtype.kind == "f":
        return np.array_equal(np.isinf(column), np.isinf(np.array(values, np.float64)))
    return bool(column.tolist() == values)


def _rows_of(leaves: Leaves, rows: jax.Array) -> Leaves:
    return [with_weak_type(leaf[rows], jax.typeof(leaf).weak_type) for leaf in leaves]


def _merged(slots: Leaves, parked: Leaves, is_alive: jax.Array, has_stopped: jax.Array) -> Leaves:
    def merge(new: jax.Array, old: jax.Array) -> jax.Array:
        new, old = new[: len(is_alive)], old[: len(is_alive)].astype(new.dtype)
        alive, stopped = (x.reshape(-1, *[1] * (new.ndim - 1)) for x in (is_alive, has_stopped))
        merged = jnp.where(alive, new, jnp.where(stopped, old, jnp.zeros_like(new)))
        return with_weak_type(merged, jax.typeof(new).weak_type)

    return list(map(merge, slots, parked))
