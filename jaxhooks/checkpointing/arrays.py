"""Writes and reads a checkpoint's arrays. The only importer of Orbax, which is slow to import."""

import asyncio
import functools
import math
import re
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Sharding

from jaxhooks.checkpointing.manifest import Manifest, Outline, for_orbax
from jaxhooks.checkpointing.orbax_paths import on_s3, orbax_path
from jaxhooks.devices.transfers import copy_to_devices, fetched, is_offloaded
from jaxhooks.errors import CheckpointError, DamagedCheckpointError
from jaxhooks.trees import spec_of
from jaxhooks.workdir import files

TIMEOUT_SECS = 3600
# Replicas share the writing of an array only if that is worth a slicing program on each.
_MIN_SLICE_BYTES = 2**24
# Of each process. Up to this, a GPU's state goes straight to pinned memory, which is fastest.
_MOST_PINNED_BYTES = 8 * 2**30
_PIECE_BYTES = 2 * 2**30


async def _settled(read: Awaitable[Any]) -> Any:
    """The result of `read`. If it fails, the reads beside it are waited for first.

    Orbax would close its event loop under them, and each would print a traceback.
    """
    callers = asyncio.all_tasks()
    try:
        return await read
    except Exception:
        while others := asyncio.all_tasks() - callers:
            await asyncio.gather(*others, return_exceptions=True)
        raise


class _DeviceHandler(ocp.type_handlers.ArrayHandler):  # type: ignore[misc]
    async def deserialize(self, *arguments: Any) -> Any:
        return await _settled(super().deserialize(*arguments))


class _HostHandler(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
    async def deserialize(self, *arguments: Any) -> Any:
        return await _settled(super().deserialize(*arguments))


class _PiecewiseHandler(_DeviceHandler):
    """Takes a large state off the devices a piece at a time, into the host's ordinary memory.

    Orbax starts all transfers at once. On a GPU each passes through XLA's pool of pinned memory,
    which holds 64 GiB and never shrinks.
    """

    async def serialize(
        self, values: Sequence[jax.Array], infos: Sequence[Any], args: Sequence[Any]
    ) -> list[Any]:
        writes = []
        for piece in _pieces(values):
            writes += await super().serialize(
                [_in_device_memory(values[i]) for i in piece],
                [infos[i] for i in piece],
                [args[i] for i in piece],
            )
        return writes


class _JoinedNotes:
    """Orbax's store of notes on arrays, in which each piece's would replace those before."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._notes: list[Any] = []
        self._writing = threading.Lock()  # each piece has a thread and an event loop of its own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    async def write(self, checkpoint_dir: Any, array_metadatas: Any, process_index: int) -> None:
        with self._writing:
            self._notes += array_metadatas
            await self._store.write(checkpoint_dir, self._notes, process_index)


def is_written_piecewise(leaves: Sequence[jax.Array]) -> bool:
    """Whether the leaves are so large that they are written in pieces.

    If so, `ArrayWrite` keeps hold of no leaf's memory, even if that is the host's pinned one.
    """
    return sum(map(_bytes_a_process, leaves)) > _MOST_PINNED_BYTES


def _bytes_a_process(leaf: jax.Array) -> int:
    """The rough share of a leaf that each process writes. All must come to the same figure."""
    return int(leaf.nbytes // jax.process_count())


def _pieces(leaves: Sequence[jax.Array]) -> list[list[int]]:
    """The leaves' numbers, in groups that are small or have one leaf."""
    pieces: list[list[int]] = [[]]
    taken = 0
    for number, leaf in enumerate(leaves):
        if taken and taken + _bytes_a_process(leaf) > _PIECE_BYTES:
            pieces.append([])
            taken = 0
        pieces[-1].append(number)
        taken += _bytes_a_process(leaf)
    return pieces


def _in_device_memory(leaf: jax.Array) -> jax.Array:
    """Copies a leaf out of pinned memory, where Orbax would read it while training goes on."""
    if not is_offloaded(leaf):
        return leaf
    return copy_to_devices([leaf], fetched([spec_of(leaf, leaf.sharding)]))[0]


def _handler(folder: epath.Path, *, note_keys: bool, is_piecewise: bool = False) -> Any:
    if str(folder).startswith("s3://"):
        _teach_orbax_s3()
    # Orbax's notes on which arrays are typed random keys, for those who read with Orbax alone. It
    # has no public name for their store, and we can do without it.
    default = ocp.type_handlers.get_type_handler(jax.Array)
    notes = getattr(default, "_array_metadata_store", None) if note_keys else None
    arrays = (_PiecewiseHandler if is_piecewise else _DeviceHandler)(
        array_metadata_store=_JoinedNotes(notes) if notes and is_piecewise else notes,
        min_slice_bytes_for_replica_parallel=_MIN_SLICE_BYTES,
    )
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, arrays), (np.ndarray, _HostHandler())
    )
    return ocp.PyTreeCheckpointHandler(
        use_compression=False,  # weights hardly compress, and it takes the cores that feed devices
        type_handler_registry=registry,
        enable_pinned_host_transfer=False if is_piecewise else None,
    )


@functools.cache
def _teach_orbax_s3() -> None:
    """Patches Orbax to open s3://. It knows only disks and gs://, with no public way to add one."""
    try:
        from orbax.checkpoint._src.serialization import tensorstore_utils

        build = tensorstore_utils.build_kvstore_tspec
    except (ImportError, AttributeError) as error:
        raise CheckpointError(
            f"jaxhooks cannot reach S3 with Orbax {ocp.__version__}. Install the version that it "
            "is tested with: pip install orbax-checkpoint==0.12.13"
        ) from error

    def build_spec(directory: str, *arguments: Any, **options: Any) -> Any:
        if not directory.startswith("s3://"):
            return build(directory, *arguments, **options)
        return on_s3(build(directory.removeprefix("s3:/"), *arguments, **options))

    tensorstore_utils.build_kvstore_tspec = build_spec


class ArrayWrite:
    """Starts writing `leaves` to `folder`. Once it is made, they have left the devices.

    `meet` stands in for Orbax's barriers, at which a failed write leaves the others waiting.
    """

    def __init__(
        self,
        folder: epath.Path,
        outline: Outline,
        leaves: Sequence[jax.Array],
        meet: Callable[..., None],
    ) -> None:
        options = ocp.AsyncOptions(timeout_secs=TIMEOUT_SECS, barrier_sync_fn=meet)
        can_rename = files.system_of(folder).can_rename_folders
        self._checkpointer = ocp.AsyncCheckpointer(
            _handler(folder, note_keys=True, is_piecewise=is_written_piecewise(leaves)),
            async_options=options,
            temporary_path_class=None if can_rename else ocp.path.atomicity.CommitFileTemporaryPath,
        )
        # Orbax refuses empty arrays, and a tree without any. The manifest has their shapes.
        stored = [leaf if leaf.size else None for leaf in leaves]
        if any(leaf is not None for leaf in stored):
            tree = for_orbax(outline, stored)
            self._checkpointer.save(orbax_path(folder), args=ocp.args.PyTreeSave(tree))

    def finish(self) -> None:
        """Waits for all processes' writes. Orbax reports a failed one only here, and only once."""
        self._checkpointer.close()


def read_arrays(
    folder: epath.Path, manifest: Manifest, shardings: Mapping[int, Sharding | None]
) -> dict[int, Any]:
    """The leaves with those numbers, unchecked: on the host where the sharding is None.

    Random keys come as their raw data. Empty arrays are left out.
    """
    item: list[Any] = [ocp.PLACEHOLDER if math.prod(x.shape) else None for x in manifest.leaves]
    args = [None if slot is None else ocp.RestoreArgs() for slot in item]
    wanted = [number for number in shardings if item[number] is not None]
    if not wanted:
        return {}
    for number in wanted:
        item[number] = number
        args[number] = (
            ocp.RestoreArgs(restore_type=np.ndarray)
            if shardings[number] is None
            else ocp.ArrayRestoreArgs(sharding=shardings[number])
        )
    request = for_orbax(manifest.outline, item)
    try:
        # The handler alone, since a Checkpointer would wait for the other processes.
        restored = _handler(folder, note_keys=False).restore(
            orbax_path(folder),
            args=ocp.args.PyTreeRestore(request, for_orbax(manifest.outline, args)),
        )
    except Exception as error:
        if _shows_damage(error):
            raise DamagedCheckpointError(f"its arrays cannot be read ({error!s:.200})") from error
        raise
    pairs = zip(jax.tree.leaves(request), jax.tree.leaves(restored), strict=True)
    return {number: array for number, array in pairs if number is not ocp.PLACEHOLDER}


def _shows_damage(error: BaseException | None) -> bool:
    """Whether TensorStore found bad bytes, as opposed to being unable to get at them."""
    if error is None:
        return False
    # A node of the index that does not decompress comes without a status code.
    signs = r"^(DATA_LOSS|OUT_OF_RANGE)|: Error decoding b-tree node: "
    return bool(re.search(signs, str(error))) or _shows_damage(error.__cause__)
