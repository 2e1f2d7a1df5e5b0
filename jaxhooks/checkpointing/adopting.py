"""Makes a fork's parent of a checkpoint that Orbax or Flax wrote for another program."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from etils import epath

from jaxhooks.checkpointing.filling import ArrayForm, Request, Stored, placed
from jaxhooks.checkpointing.flax_files import stored_by_flax
from jaxhooks.checkpointing.foreign_folders import ForeignCheckpoint, is_file
from jaxhooks.checkpointing.loading import leaf_name
from jaxhooks.checkpointing.manifest import Address, addresses, outline_of
from jaxhooks.checkpointing.optax_states import OptaxStates
from jaxhooks.checkpointing.parts import (
    fullest_places,
    rivals_among,
    spelled_like,
    with_addresses,
    without_variable,
)
from jaxhooks.escaping import some_of
from jaxhooks.trees import PyTree, Skeleton, is_key

_OUTSIDE = ".."  # begins the address of a leaf beside the part that is the state


def stored_by_others(path: epath.Path) -> Stored:
    """The arrays of a file of Flax's, or of a folder of Orbax's."""
    if is_file(path):
        return stored_by_flax(path)
    from jaxhooks.checkpointing.orbax_trees import stored_by_orbax  # it imports TensorStore

    return stored_by_orbax(path)


def steps_done(found: ForeignCheckpoint, stored: Stored, given: int | None) -> int:
    """The step at which a fork goes on. `given` is its `step`.

    The number in a checkpoint's name is whatever its program chose, and is often an epoch, or the
    index of the last step. So it is checked against the counts in the state.
    """
    if given is not None and not found.is_one_of_many:
        return given
    updates, steps = _counts_in(stored)
    counts = updates | steps
    most = max(counts, key=counts.__getitem__, default=None)
    step = found.step
    if step is None:
        hint = "" if most is None else f" Its {leaf_name(most)!r} is {counts[most]}."
        raise ValueError(
            f"The name of {found.path} gives no step, and a fork must know how many are done.{hint}"
            f" Write jh.Fork({str(found.path)!r}, step=N). To start at step 0 from its weights, "
            "give jh.restore(path, like=state) as the state."
        )
    # An optimizer counts less than the steps if it accumulates gradients or skips updates.
    is_plausible = max(counts.values(), default=0) <= step and (not steps or step in steps.values())
    if most is None or step in updates.values() or is_plausible:
        return step
    raise ValueError(
        f"{found.path} is named for step {step}, but its {leaf_name(most)!r} is {counts[most]}. If "
        "the name is an epoch's, or counts steps from 0, the job would repeat or skip steps and "
        f"batches. Say how many steps are done: jh.Fork({str(found.path)!r}, step={counts[most]}), "
        f"or step={step} there if the name is right."
    )


def as_parent(stored: Stored, like: PyTree) -> Stored:
    """The part of `stored` that is the state `like`, as a job's own checkpoint would have it."""
    leaves = Skeleton.split(like)[1]
    own = {address: leaves[index] for address, index in addresses(outline_of(like)).items()}
    stored = spelled_like(stored, like)
    part = _part_for(own, stored)
    sources = {
        address[len(part) :] if address[: len(part)] == part else (_OUTSIDE, *address): address
        for address in stored.specs
    }
    renamed = with_addresses(stored, sources)
    specs = {address: _spec_for(form, own.get(address)) for address, form in renamed.specs.items()}

    def read(request: Request) -> Iterator[tuple[Address, Any]]:
        for address, array in renamed.read(request):
            spec = specs[address].update(sharding=request[address])
            yield address, placed(leaf_name(address), array, spec)

    name = f"{leaf_name(part)!r} in {stored.name}" if part else stored.name
    return replace(stored, name=name, specs=specs, read=read, holds_keys=True)


def _part_for(own: Collection[Address], stored: Stored) -> Address:
    """Where in `stored` the state lies. Raises if a copy, such as an average, fits as well."""
    places, count = fullest_places(stored.specs, own)
    highest, rivals = places[0], rivals_among(places)
    if not rivals:
        return highest
    if count < len(own):
        return ()  # so that the leaves which are not there are named
    raise ValueError(
        f"The state fits several parts of {stored.name}: "
        f"{some_of(map(leaf_name, [highest, *rivals]))}. Give the path of one item's folder, or "
        f"wrap the state in the names that lead to one, such as {{{highest[-1]!r}: ...}}."
    )


def _spec_for(form: ArrayForm, own: Any) -> jax.ShapeDtypeStruct:
    """What an array becomes on the devices. Bits become a key where the state's `own` is one."""
    if is_key(form):
        return jax.ShapeDtypeStruct(form.shape, form.dtype)
    if is_key(own) and form.dtype == np.uint32:
        bits = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), own.dtype))
        if form.shape[-1:] == bits.shape:
            return jax.ShapeDtypeStruct(form.shape[:-1], own.dtype)
    return jax.ShapeDtypeStruct(form.shape, jax.dtypes.canonicalize_dtype(form.dtype))


def _counts_in(stored: Stored) -> tuple[dict[Address, int], dict[Address, int]]:
    """The counts of Optax's transformations, and those that are called `step`."""
    updates = []
    steps = []
    for counter in OptaxStates(stored.specs, {()}).counters.values():
        is_in_chain = "".join(counter.address[-1:]).isdigit()
        if stored.specs[counter.count].shape:
            continue
        if without_variable(counter.count)[-1] == "step":
            steps.append(counter.count)
        elif counter.moments or (is_in_chain and counter.tells_the_time):
            updates.append(counter.count)
    values = {at: int(array) for at, array in stored.read(dict.fromkeys([*updates, *steps]))}
    return {at: values[at] for at in updates}, {at: values[at] for at in steps}
