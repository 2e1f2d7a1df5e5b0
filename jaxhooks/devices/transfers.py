"""Takes arrays to the devices, and queues work there without deadlocking CPU devices."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, TypeVar, cast

import jax
import numpy as np

from jaxhooks.trees import Leaves, is_key, spec_of, with_weak_type

HostOrDevice = np.ndarray | jax.Array
T = TypeVar("T")

HOST_MEMORY = ("pinned_host", "unpinned_host")
_NO_GUARD = nullcontext()


def unguarded(
    direction: Literal["host_to_device", "device_to_host"],
) -> AbstractContextManager[None]:
    """Lets our own transfers pass the user's transfer guard, at little cost if there is none."""
    if getattr(jax.config, f"jax_transfer_guard_{direction}") is None:
        return _NO_GUARD
    return getattr(jax, f"transfer_guard_{direction}")("allow")  # type: ignore[no-any-return]


@contextmanager
def moving_data() -> Iterator[None]:
    """For programs of ours that only move the user's values, which may well hold NaNs."""
    with (
        jax.set_mesh(None),
        unguarded("host_to_device"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def put(array: HostOrDevice, spec: jax.ShapeDtypeStruct) -> jax.Array:
    """A global array from one that is on the devices, or from this process's share of it."""
    if isinstance(array, jax.Array) and array.sharding.is_equivalent_to(spec.sharding, array.ndim):
        return array
    if isinstance(array, jax.Array) or spec.sharding.is_fully_addressable:
        return cast(jax.Array, jax.device_put(array, spec.sharding))
    for dim, axes in enumerate(spec.sharding.spec):
        if isinstance(axes, tuple) and array.shape[dim] != spec.shape[dim]:
            return _split_further(np.asarray(array), spec, dim, axes)
    whole = jax.make_array_from_process_local_data(spec.sharding, np.asarray(array), spec.shape)
    return cast(jax.Array, whole)


def as_argument(array: HostOrDevice, spec: jax.ShapeDtypeStruct) -> HostOrDevice:
    """As `put`, for a compiled call, which takes a host array several times faster than that."""
    as_it_is = type(array) is np.ndarray and not spec.sharding.mesh.is_multi_process
    return array if as_it_is else put(array, spec)


def _split_further(
    share: np.ndarray, spec: jax.ShapeDtypeStruct, dim: int, axes: tuple[str, ...]
) -> jax.Array:
    """`share` holds whole parts of `dim` as the first of `axes` split it, if not as all do."""
    indices = spec.sharding.addressable_devices_indices_map(spec.shape).values()
    size = spec.shape[dim]
    for axis in axes:
        size //= spec.sharding.mesh.shape[axis]
        mine = sorted({(index[dim].start or 0) // size for index in indices})
        if len(mine) * size == share.shape[dim]:
            break

    def piece(index: Any) -> np.ndarray:
        part, first = divmod(index[dim].start, size)
        first += mine.index(part) * size
        rows = slice(first, first + index[dim].stop - index[dim].start)
        return share[(*index[:dim], rows, *index[dim + 1 :])]

    return jax.make_array_from_callback(spec.shape, spec.sharding, piece)


def one_replica(array: jax.Array) -> jax.Array:
    """Of an array that is replicated, the copy on one of this process's devices."""
    return array if array.sharding.num_devices == 1 else array.addressable_data(0)


def send_to_host(arrays: Iterable[jax.Array]) -> None:
    """Starts their copies, and waits for none."""
    with unguarded("device_to_host"):
        for array in arrays:
            array.copy_to_host_async()


def copy_to_devices(leaves: Sequence[Any], specs: Sequence[jax.ShapeDtypeStruct]) -> Leaves:
    """Arrays that can be donated without harm to `leaves`, even if one is there twice."""
    return [to_devices(leaf, spec, copy=True) for leaf, spec in zip(leaves, specs, strict=True)]


def to_devices(leaf: Any, spec: jax.ShapeDtypeStruct, *, copy: bool = False) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(
            f"{leaf} has a shape but no values, and there is no checkpoint to take them from. "
            "Pass arrays, or a function that builds them."
        )
    if is_key(spec) and not spec.sharding.is_fully_addressable:  # there device_put refuses keys
        data = jax.random.key_data(leaf)
        placed = to_devices(data, spec_of(data, spec.sharding), copy=copy)
        return jax.random.wrap_key_data(placed, impl=jax.random.key_impl(leaf))
    if copy:  # in two steps, since may_alias=False still aliases a shard if the sharding changes
        return copy_of(to_devices(leaf, spec), spec.sharding)
    if not isinstance(leaf, jax.Array):
        leaf = np.asarray(leaf, spec.dtype)
    elif leaf.committed and leaf.sharding == spec.sharding:
        return with_weak_type(leaf, spec.weak_type)
    elif _only_jit_can_read(leaf):
        leaf = _fetched(leaf)
    local = not isinstance(leaf, jax.Array) or leaf.is_fully_addressable
    if spec.sharding.is_fully_addressable or not local:
        return with_weak_type(jax.device_put(leaf, spec.sharding), spec.weak_type)
    # Between processes device_put would first compare all copies, through the devices.
    host = np.asarray(leaf)
    array = jax.make_array_from_callback(spec.shape, spec.sharding, lambda index: host[index])
    return with_weak_type(array, spec.weak_type)


def copy_of(array: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
    """In buffers of its own. It must lie as `sharding` says already."""
    if _only_jit_can_read(array):
        with moving_data():
            return cast(jax.Array, jax.jit(_same, out_shardings=sharding)(array))
    return cast(jax.Array, jax.device_put(array, sharding, may_alias=False))


def _only_jit_can_read(array: Any) -> bool:
    """JAX 0.12's device_put cannot copy or move what a CPU's program has left in host memory."""
    is_tracer = isinstance(array, jax.core.Tracer)
    return not is_tracer and is_offloaded(array) and is_on_cpu(array.sharding)


def _same(array: jax.Array) -> jax.Array:
    return array


def is_offloaded(leaf: Any) -> bool:
    """Whether an array, a tracer or a spec lies in host memory, such as `pinned_host`."""
    if isinstance(leaf, jax.core.Tracer):
        return bool(jax.typeof(leaf).memory_space == jax.memory.Space.Host)
    return getattr(getattr(leaf, "sharding", None), "memory_kind", None) in HOST_MEMORY


def fetched(leaves: Iterable[T]) -> list[T]:
    """`leaves`, with those that lie in host memory brought to the devices' own."""
    return [_fetched(leaf) if is_offloaded(leaf) else leaf for leaf in leaves]


def _fetched(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return spec_of(leaf, leaf.sharding.with_memory_kind("device"))
    if _only_jit_can_read(leaf):
        with moving_data():
            return jax.jit(_fetched, out_shardings=leaf.sharding.with_memory_kind("device"))(leaf)
    return jax.device_put(leaf, jax.memory.Space.Device)


def stored_like(new: jax.Array, old: jax.Array) -> jax.Array:
    """While tracing, `new` in the kind of memory that `old` is in."""
    if is_offloaded(new) == is_offloaded(old):
        return new
    return cast(jax.Array, jax.device_put(new, jax.typeof(old).memory_space))


def is_on_cpu(sharding: jax.sharding.Sharding) -> bool:
    return all(device.platform == "cpu" for device in sharding.device_set)  # type: ignore[attr-defined]


def shares_host_memory(mesh: jax.sharding.Mesh) -> bool:
    """A lone CPU device reads the host's arrays where they lie, so sending them costs nothing."""
    return mesh.size == 1 and bool(mesh.devices.flat[0].platform == "cpu")


def may_deadlock(sharding: jax.sharding.Sharding) -> bool:
    """Several CPU devices do, when dozens of programs that communicate are queued at once."""
    return sharding.num_devices > 1 and is_on_cpu(sharding)


def each_queued(
    reduce: Callable[[jax.Array], jax.Array], arrays: Iterable[jax.Array]
) -> list[jax.Array]:
    """`reduce` of each array, waited for only where that is needed."""
    results = []
    for array in arrays:
        results.append(reduce(array))
        if not array.is_fully_replicated and may_deadlock(array.sharding):
            results[-1].block_until_ready()
    return results
