"""How the metrics of a population's steps are packed for the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxhooks.programs.metrics import Metrics, Tables
from jaxhooks.trees import Leaves


@dataclass(frozen=True)
class MemberTabling:
    """Makes the tables of a population's step. Equal ones make equal programs."""

    members: int
    mesh: Mesh
    exposes: bool = False

    def __call__(self, specs: Mapping[str, jax.ShapeDtypeStruct]) -> Tables:
        return _MemberTables(specs, self)


class _MemberTables(Tables):
    """A step's row of a table has a part for each slot, which stays on that slot's device.

    Between processes they are gathered once a dispatch, as each host must know of all members.
    """

    def __init__(self, specs: Mapping[str, jax.ShapeDtypeStruct], form: MemberTabling) -> None:
        super().__init__({name: spec.update(shape=spec.shape[1:]) for name, spec in specs.items()})
        mesh = form.mesh
        self._form = form
        self._slots = -(-form.members // mesh.size) * mesh.size
        self._split = NamedSharding(mesh, PartitionSpec(None, mesh.axis_names))
        self.spec = PartitionSpec() if mesh.is_multi_process else self._split.spec
        self.row_bytes *= self._slots

    def empty(self, rows: int) -> Leaves:
        tables = [jnp.zeros((rows, self._slots, n), dtype) for dtype, n in self._widths.items()]
        return cast(Leaves, jax.lax.with_sharding_constraint(tables, self._split))

    def pack(self, metrics: Metrics) -> Leaves:
        if not metrics:
            return self.empty(1)
        rows = jax.vmap(super().pack, out_axes=1)(metrics)
        return cast(Leaves, jax.lax.with_sharding_constraint(rows, self._split))

    def exposed(self, metrics: Metrics) -> Metrics | None:
        members = self._form.members
        return {name: x[:members] for name, x in metrics.items()} if self._form.exposes else None

    def unpack(self, tables: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        steps, members = len(tables[0]), self._form.members
        return {
            name: tables[table][:, :members, columns].reshape(steps, members, *shape)
            for name, table, columns, shape in self._places
        }
