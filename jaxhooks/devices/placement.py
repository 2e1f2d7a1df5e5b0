"""Where a state already is, and so where to evaluate it or predict with it."""

from typing import Any

import jax
from jax.sharding import Mesh

from jaxhooks.devices.data import data_shard
from jaxhooks.devices.mesh import DATA, make_mesh


def mesh_of(state: Any) -> Mesh | None:
    """The mesh that the state's arrays are on, if any."""
    for leaf in jax.tree.leaves(state):
        mesh = getattr(getattr(leaf, "sharding", None), "mesh", None)
        if isinstance(mesh, Mesh) and not mesh.empty:
            return mesh
    return None


def choose_mesh(mesh: Mesh | None, state: Any) -> Mesh:
    """The user's `mesh`, or else the one that the state is on, or else all devices."""
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh must be a Mesh, such as jh.make_mesh() gives, but is {mesh!r}.")
    return mesh or mesh_of(state) or make_mesh()


def devices_per_share(mesh: Mesh) -> int:
    """Into how many parts the mesh splits this process's rows."""
    return int(mesh.shape.get(DATA, 1)) // data_shard(mesh).count
