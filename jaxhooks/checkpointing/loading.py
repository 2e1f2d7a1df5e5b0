"""Loads a checkpoint's leaves onto devices, and checks them against its manifest."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Sharding

from jaxhooks.checkpointing.checksums import Pending, finish_checksums, start_checksums
from jaxhooks.checkpointing.manifest import (
    Address,
    Manifest,
    SavedLeaf,
    addresses,
    outline_of,
)
from jaxhooks.errors import DamagedCheckpointError
from jaxhooks.escaping import some_lines
from jaxhooks.log import root_logger_held
from jaxhooks.narrowing import is_narrowed
from jaxhooks.trees import PyTree, Skeleton, describe, promoted, spec_of

HOW_TO_WIDEN = " For 64 bits, call jax.config.update('jax_enable_x64', True) first."
_FEW_ELEMENTS = 2**22


def leaf_name(address: Address) -> str:
    return "/".join(address) or "the state"


def match_leaves(manifest: Manifest, like: PyTree) -> list[int]:
    """The number in the checkpoint of each traced leaf of a state. Raises if the two differ."""
    saved = addresses(manifest.outline)
    leaves = Skeleton.split(like)[1]
    wanted = {address: leaves[index] for address, index in addresses(outline_of(like)).items()}
    differences = []
    narrowed = False
    for address in saved | wanted:
        there = manifest.leaves[saved[address]] if address in saved else None
        line = misfit(leaf_name(address), there, wanted.get(address), "checkpoint")
        if line:
            differences.append(line)
            narrowed |= bool(there and address in wanted and is_narrowed(there.dtype))
    if differences:
        raise ValueError(
            f"The state does not match the checkpoint of step {manifest.step}:\n"
            f"{some_lines(differences)}\n"
            "Give the state that was saved, or start in a new workdir and take over the parts that "
            "fit, with start_from=jh.Fork(old_workdir) or jh.restore(old_workdir, like=part)."
            + (HOW_TO_WIDEN if narrowed else "")
        )
    return [saved[address] for address in wanted]


def misfit(name: str, there: Any, leaf: Any, place: str) -> str | None:
    """How a stored array differs from the leaf that is to take it. Either may be None."""
    if there is not None and not there.shape and type(leaf) in (int, float):
        return None  # a Python number has no dtype to keep
    was = "absent" if there is None else describe(there)
    now = "absent" if leaf is None else describe(spec_of(leaf))
    if was == now or (there is not None and leaf is not None and _may_take(spec_of(leaf), there)):
        return None
    return f"{name}: {was} in the {place}, {now} here"


def _may_take(spec: jax.ShapeDtypeStruct, there: Any) -> bool:
    """Whether JAX narrows it to `spec`, or a job that began with `spec` may have promoted it."""
    if tuple(there.shape) != spec.shape or str(there.dtype) not in np.sctypeDict:
        return False
    dtype = jnp.dtype(there.dtype)
    if not hasattr(there, "weak_type"):  # it comes from the host
        return bool(jax.dtypes.canonicalize_dtype(dtype) == spec.dtype)
    return spec.weak_type and not there.weak_type and promoted(spec, dtype).dtype == dtype


def read_leaves(
    folder: epath.Path, manifest: Manifest, shardings: Mapping[int, Sharding | None]
) -> dict[int, jax.Array]:
    """The leaves with those numbers, yet unchecked. It waits for no other process.

    Without a sharding a leaf goes to the default device, free to move as a new array is.
    """
    # What is being read passes through host buffers, so read a fraction of the state at a time.
    total = sum(math.prod(manifest.leaves[number].shape) for number in shardings)
    leaves = {}
    with root_logger_held():
        from jaxhooks.checkpointing.array_reads import read_arrays

        for group in in_groups(manifest, shardings, max(total // 10, _FEW_ELEMENTS)):
            arrays = read_arrays(
                folder / manifest.names.state, manifest, {n: shardings[n] for n in group}
            )
            for n in group:
                leaves[n] = _on_device(arrays.pop(n, None), manifest.leaves[n], shardings[n])
    return leaves


def in_groups(manifest: Manifest, numbers: Iterable[int], elements: int) -> Iterator[list[int]]:
    """Groups those leaves in order. Each group ends once it has that many elements."""
    group: list[int] = []
    room = elements
    for number in numbers:
        group.append(number)
        room -= math.prod(manifest.leaves[number].shape)
        if room <= 0:
            yield group
            group = []
            room = elements
    if group:
        yield group


def check_leaves(manifest: Manifest, leaves: Mapping[int, jax.Array]) -> None:
    """Raises unless every leaf has the bits that were saved."""
    require_checksums(manifest, dict(zip(leaves, start_checksums(leaves.values()), strict=True)))


def require_checksums(manifest: Manifest, pending: Mapping[int, Pending]) -> None:
    """As `check_leaves`, for checksums that are started, or for leaves that are on the host."""
    sums = dict(zip(pending, finish_checksums([*pending.values()]), strict=True))
    for address, number in addresses(manifest.outline).items():
        if number in sums and sums[number] != manifest.leaves[number].checksum:
            raise DamagedCheckpointError(f"{leaf_name(address)} fails its checksum")


def load_checked(
    folder: epath.Path, manifest: Manifest, shardings: Mapping[int, Sharding | None]
) -> dict[int, jax.Array]:
    """The leaves with those numbers, checked, in their saved dtypes even if x64 is off."""
    wide = any(is_narrowed(manifest.leaves[number].dtype) for number in shardings)
    with jax.enable_x64(True) if wide else nullcontext():
        leaves = read_leaves(folder, manifest, shardings)
        check_leaves(manifest, leaves)
    return leaves


def _on_device(data: Any, saved: SavedLeaf, sharding: Sharding | None) -> jax.Array:
    if data is None:
        dtype: Any = jax.random.key_dtype(saved.key_impl) if saved.key_impl else saved.dtype
        make = jax.jit(lambda: jax.numpy.zeros(saved.shape, dtype), out_shardings=sharding)
        empty: jax.Array = make()
        return empty
    array: jax.Array = jax.device_put(data) if sharding is None else data
    return jax.random.wrap_key_data(array, impl=saved.key_impl) if saved.key_impl else array
