"""Gives each member of a fork what its parent had: its rows, its status and its hooks' state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxhooks import exact_json
from jaxhooks.checkpointing.filling import Request, Stored
from jaxhooks.checkpointing.manifest import Address
from jaxhooks.checkpointing.scores import ExtremeScores
from jaxhooks.devices.transfers import moving_data
from jaxhooks.escaping import some_of
from jaxhooks.exact_json import Json
from jaxhooks.population.lineage import by_heir, may_be_per_member, rows_of
from jaxhooks.population.members import Population, is_per_member
from jaxhooks.programs import hyperparameters
from jaxhooks.programs.snapshots import Snapshot
from jaxhooks.protocol.hook import Hook, keys_of


def for_members(
    parent: Snapshot, population: Population, parents: Sequence[int], hooks: Sequence[Hook]
) -> Snapshot:
    """All that the parent knows of its members, but for their leaves, in the fork's order."""
    if population.failed_at.keys() >= {*parents}:
        raise ValueError(
            f"The fork's members have the settings of the parent's members {sorted(parents)}, "
            "which have all failed. Fork an earlier step, or other members."
        )
    record, count = parent.record, len(population)
    scores = ExtremeScores.from_json(record["scores"])
    scores.keep_members(parents)
    record = record | {
        "hooks": _hook_states(hooks, record["hooks"], parents, count),
        "members": _status(record["members"], parents),
        "scores": scores.get_state(),
        "hyperparameters": hyperparameters.for_members(record["hyperparameters"], parents),
    }
    metrics = {
        name: rows_of(value, parents) if is_per_member(value, count) else value
        for name, value in parent.metrics.items()
    }
    return replace(parent, metrics=metrics, record=record)


def _status(saved: Json, parents: Sequence[int]) -> Json:
    """`saved` is what `MemberStatus.get_state` gave."""
    latest = {name: rows_of(x, parents) for name, x in exact_json.decode(saved["latest"]).items()}
    ended = {
        how: sorted(map(list, by_heir(dict(saved[how]), parents).items()))
        for how in ("failed_at", "stopped_at")
    }
    return saved | ended | {"latest": exact_json.encode(latest)}


def _hook_states(
    hooks: Sequence[Hook], states: Mapping[str, Json], parents: Sequence[int], count: int
) -> dict[str, Json]:
    """The states of a population of `count`, for a fork whose members go on from `parents`."""
    found = {}
    for hook, key in zip(hooks, keys_of(hooks), strict=True):
        if key not in states:
            continue
        saved = exact_json.decode(states[key])
        owner = next(kind for kind in type(hook).__mro__ if "get_state" in vars(kind))
        if owner.__module__.startswith("jaxhooks."):  # those with members' entries can move them
            convert = getattr(hook, "_state_for_members", None)
            saved = convert(saved, parents) if convert else saved
        elif may_be_per_member(saved, count):
            raise ValueError(
                f"The fork's members go on from the parent's members {some_of(map(str, parents))}, "
                f"but the state of {type(hook).__name__} seems to have an entry for each of the "
                "parent's, in their order. Give the fork all of the parent's members in that "
                "order, or give the hook's class another name, so that it starts afresh."
            )
        found[key] = exact_json.encode(saved)
    return found


def rows_in(arrays: Stored, parents: Sequence[int], count: int, mesh: Mesh) -> Stored:
    """Those rows of arrays that have one for each of `count` members."""
    split = PartitionSpec() if count % mesh.size else PartitionSpec(mesh.axis_names)

    def read(request: Request) -> Iterator[tuple[Address, Any]]:
        for address, leaf in arrays.read(dict.fromkeys(request, NamedSharding(mesh, split))):
            with moving_data():
                rows = jax.jit(_take, out_shardings=request[address])(leaf, np.array(parents))
            yield address, rows

    def resized(spec: Any) -> Any:
        shape = (len(parents), *spec.shape[1:])
        is_struct = isinstance(spec, jax.ShapeDtypeStruct)
        return spec.update(shape=shape) if is_struct else replace(spec, shape=shape)

    return replace(arrays, specs={at: resized(x) for at, x in arrays.specs.items()}, read=read)


def _take(leaf: jax.Array, rows: jax.Array) -> jax.Array:
    return leaf[rows]
