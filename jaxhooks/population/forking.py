"""Gives each member of a fork what its parent had: its rows, its status and its hooks' state."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxhooks import exact_json
from jaxhooks.checkpointing.filling import Request, Stored
from jaxhooks.checkpointing.inheriting import Births
from jaxhooks.checkpointing.manifest import Address
from jaxhooks.checkpointing.scores import ExtremeScores
from jaxhooks.config import are_same
from jaxhooks.devices.transfers import moving_data, to_devices
from jaxhooks.escaping import some_of
from jaxhooks.exact_json import Json
from jaxhooks.population.layout import mesh_for_members
from jaxhooks.population.members import (
    Change,
    MemberConfig,
    Population,
    encoded_lineages,
    is_per_member,
)
from jaxhooks.population.parentage import Parentage, may_be_per_member
from jaxhooks.programs import hyperparameters
from jaxhooks.programs.snapshots import Snapshot
from jaxhooks.programs.state import InitialState
from jaxhooks.protocol.hook import Hook, keys_of
from jaxhooks.trees import Leaves, is_traced, spec_of, with_weak_type

_STATUS_OF_LONE_JOB: Json = {
    "configs": [],
    "failed_at": [],
    "stopped_at": [],
    "last_reason": None,
}


def for_members(parent: Snapshot, parentage: Parentage, hooks: Sequence[Hook]) -> Snapshot:
    """All that the parent knows of its members, but for their leaves, in the fork's order."""
    record = parent.record
    scores = ExtremeScores.from_json(record["scores"])
    scores.keep_members(parentage)
    latest = {name: parentage.scores_of(value) for name, value in _latest(parent).items()}
    metrics = {
        name: parentage.scores_of(value) if is_per_member(value, parentage.parent_count) else value
        for name, value in parent.metrics.items()
    }
    if parentage.is_chosen:  # a member that had stopped has no metrics of the parent's last step
        metrics = {name: latest.get(name, value) for name, value in metrics.items()}
    record = record | {
        "hooks": _hook_states(hooks, record["hooks"], parentage),
        "members": None if parentage.is_lone else _status(record["members"], latest, parentage),
        "scores": scores.get_state(),
        "hyperparameters": hyperparameters.for_members(record["hyperparameters"], parentage),
    }
    return replace(parent, metrics=metrics, record=record)


def with_changed_settings(
    fork: Snapshot, parent: Population, members: Sequence[MemberConfig], parentage: Parentage
) -> Snapshot:
    """The fork's snapshot, with what became of the settings while the parent trained.

    A setting that has the value which its parent was given keeps what the parent made of it, as a
    hyperparameter does. If `Fork(members=)` has chosen the parent, it is then set back.
    """
    lineages = parentage.by_heir(parent.lineages)
    given = parentage.by_heir(dict(enumerate(parent.given)))
    settings_to_set = {}
    for heir, changes in lineages.items():
        own, last = members[heir], changes[-1].config
        kept = [name for name in own if name in last and are_same(own[name], given[heir][name])]
        config = {**own, **{name: last[name] for name in kept}}
        if config != last:
            lineages[heir] = (*changes, Change(fork.step, heir, None, config))
        differing = {name: own[name] for name in kept if not are_same(own[name], last[name])}
        if parentage.is_chosen and differing:
            settings_to_set[heir] = differing
    status = fork.record["members"] | {"lineages": encoded_lineages(lineages)}
    return replace(fork, record=fork.record | {"members": status}, settings_to_set=settings_to_set)


def _latest(parent: Snapshot) -> dict[str, Any]:
    """The last value of each metric, for each of the parent's members if it has any."""
    status = parent.record["members"]
    if status:
        return dict(exact_json.decode(status["latest"]))
    return {name: value for name, value in parent.metrics.items() if is_traced(value)}


def _status(saved: Json, latest: Mapping[str, np.ndarray], parentage: Parentage) -> Json:
    """`saved` is what `Status.get_state` gave."""
    saved = saved or _STATUS_OF_LONE_JOB
    ended = {
        how: sorted(map(list, parentage.by_heir(dict(saved[how])).items()))
        for how in ("failed_at", "stopped_at")
    }
    if parentage.is_chosen:
        ended["stopped_at"] = []
    return saved | ended | {"latest": exact_json.encode(latest)}


def _hook_states(
    hooks: Sequence[Hook], states: Mapping[str, Json], parentage: Parentage
) -> dict[str, Json]:
    """The parent's `states`, for the fork's hooks."""
    count = parentage.parent_count
    found = {}
    for hook, key in zip(hooks, keys_of(hooks), strict=True):
        if key not in states:
            continue
        saved = exact_json.decode(states[key])
        owner = next(kind for kind in type(hook).__mro__ if "get_state" in vars(kind))
        if owner.__module__.startswith("jaxhooks."):  # those with members' entries can move them
            convert = getattr(hook, "_state_for_members", None)
            saved = convert(saved, parentage) if convert else saved
        elif count and not parentage.keeps_places and may_be_per_member(saved, count):
            raise ValueError(
                "The fork's members go on from the parent's members "
                f"{some_of(map(str, parentage.parents))}, but the state of {type(hook).__name__} "
                "seems to have an entry for each of the parent's, in their order. Give the fork "
                "all of the parent's members in that order, or give the hook's class another "
                "name, so that it starts afresh."
            )
        found[key] = exact_json.encode(saved)
    return found


# The leaves


def rows_in(arrays: Stored, parentage: Parentage, mesh: Mesh) -> Stored:
    """The parent's arrays, with the rows of the fork's members."""
    mesh = mesh_for_members(mesh)
    count = parentage.parent_count
    everywhere = NamedSharding(mesh, PartitionSpec())
    is_even = count and not count % mesh.size
    whole = NamedSharding(mesh, PartitionSpec(mesh.axis_names)) if is_even else everywhere
    take = _take if count else _repeat

    def read(request: Request) -> Iterator[tuple[Address, Any]]:
        for address, leaf in arrays.read(dict.fromkeys(request, whole)):
            sharding = request[address] or everywhere
            with moving_data():
                if parentage.is_lone:  # whose mesh may have other types of axes
                    row = jax.jit(take, out_shardings=everywhere)(leaf, parentage.sources[0])
                    rows = to_devices(row, spec_of(row, sharding))
                else:
                    rows = jax.jit(take, out_shardings=sharding)(leaf, parentage.sources)
            yield address, rows

    def resized(spec: Any) -> Any:
        shape = tuple(spec.shape[1:] if count else spec.shape)
        if not parentage.is_lone:
            shape = (len(parentage.parents), *shape)
        is_struct = isinstance(spec, jax.ShapeDtypeStruct)
        return spec.update(shape=shape) if is_struct else replace(spec, shape=shape)

    return replace(arrays, specs={at: resized(x) for at, x in arrays.specs.items()}, read=read)


def _take(leaf: jax.Array, rows: jax.Array) -> jax.Array:
    return leaf[rows]


def _repeat(leaf: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.broadcast_to(leaf, (*rows.shape, *leaf.shape))


def with_fresh_members(leaves: Leaves, parentage: Parentage, initial: InitialState) -> Leaves:
    """`leaves`, with the initial values in the rows of the members that have no parent."""
    if not parentage.is_fresh.any():
        return leaves
    built = initial.build_only(range(len(leaves)))
    with moving_data():
        merge = jax.jit(_merged, out_shardings=[spec.sharding for spec in initial.specs])
        return list(merge(leaves, [built[index] for index in sorted(built)], parentage.is_fresh))


def _merged(inherited: Leaves, built: Leaves, is_fresh: jax.Array) -> Leaves:
    leaves = []
    for old, new in zip(inherited, built, strict=True):
        rows = is_fresh.reshape(-1, *[1] * (old.ndim - 1))
        merged = jnp.where(rows, new.astype(old.dtype), old)  # the parent may have promoted it
        leaves.append(with_weak_type(merged, jax.typeof(old).weak_type))
    return leaves


def refuse_young_members(
    born_at: Births, leaves: Mapping[str, jax.Array], status: Json, parentage: Parentage
) -> None:
    """Raises if a member that trains has counted fewer updates than when some weights joined.

    A job has one record of that for all members, so it would correct those weights for a wrong age.
    `leaves` and `status` are the fork's.
    """
    ended = dict([*status["failed_at"], *status["stopped_at"]]) if status else {}
    alive = [member for member in range(len(parentage.parents)) if member not in ended]
    if not alive:
        return
    for name, births in born_at.items():
        with moving_data():
            counts = leaves[name].reshape(-1)[np.array(alive)]
            least = int(counts.min())
            most = int(counts.max())
        late = [weight for weight, count in births.items() if count > least]
        # If all counts are low, a hook has started the optimizer again.
        if late and (least < most or parentage.is_chosen):
            optimizer = re.sub(r"[^/]+(/value)?$", "", name)
            raise ValueError(
                f"The moments of {some_of(late, 4)} began at the count {max(births.values())} of "
                f"{name!r}, but a member of this fork has counted only {least} updates, as one "
                "that is fresh or had stopped does. Its updates of those weights would have the "
                "wrong size. Start all moments afresh, which leaves the schedules where they are: "
                f"add {'^' + re.escape(optimizer)!r} to the patterns in jh.Fork(..., reset=[...])."
            )
