"""Writes a checkpoint's arrays. The only importer of Orbax, which is slow to import.

Plain Orbax gives None for static leaves and empty arrays, and `{"value": array}` for a bare array.
If two names would collide there, dots are stored as `%2E` and each `%` as `%25`. A leaf over 32 MiB
is stored in chunks, unless its sizes have a large prime factor, so that a restore onto another
sharding reads little more than it needs.
"""

import base64
import functools
import json
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath
from jax.sharding import NamedSharding, Sharding

from jaxhooks.checkpointing.manifest import Outline, for_orbax, stored_names
from jaxhooks.checkpointing.orbax_paths import on_s3, orbax_path
from jaxhooks.devices.transfers import copy_to_devices, fetched, is_offloaded
from jaxhooks.errors import CheckpointError
from jaxhooks.trees import is_key, spec_of
from jaxhooks.workdir import files

TIMEOUT_SECS = 3600
# Replicas share the writing of an array only if that is worth a slicing program on each.
_MIN_SLICE_BYTES = 2**24
# Of each process. Up to this, a GPU's state goes straight to pinned memory, which is fastest.
_MOST_PINNED_BYTES = 8 * 2**30
_PIECE_BYTES = 2 * 2**30
# A read takes whole chunks, so a restore onto another sharding would read a large shard many times.
_CHUNK_BYTES = 32 * 2**20
_SMALL_FACTORS = math.factorial(64) ** 8  # a multiple of each size that has no large prime factor


class _PiecewiseHandler(ocp.type_handlers.ArrayHandler):  # type: ignore[misc]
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


def _handler(folder: epath.Path, leaves: Sequence[jax.Array]) -> Any:
    if str(folder).startswith("s3://"):
        _teach_orbax_s3()
    is_piecewise = is_written_piecewise(leaves)
    # Orbax's notes on which arrays are typed random keys, for those who read with Orbax alone. It
    # has no public name for their store, and we can do without it.
    default = ocp.type_handlers.get_type_handler(jax.Array)
    notes = getattr(default, "_array_metadata_store", None) if any(map(is_key, leaves)) else None
    arrays = (_PiecewiseHandler if is_piecewise else ocp.type_handlers.ArrayHandler)(
        array_metadata_store=_JoinedNotes(notes) if notes and is_piecewise else notes,
        enable_write_sharding_file=False,
        min_slice_bytes_for_replica_parallel=_MIN_SLICE_BYTES,
    )
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=True,  # these two are what `read_arrays` expects
        use_zarr3=False,
        use_compression=False,  # weights hardly compress, and it takes the cores that feed devices
        type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, arrays)),
        enable_pinned_host_transfer=False if is_piecewise else None,
    )


def _noting_writes(handler: Any) -> list[Any]:
    """A list that gets the handler's writes. Once one has failed, Orbax waits for no other."""
    writes: list[Any] = []
    start = handler.async_save

    async def start_and_note(*arguments: Any, **options: Any) -> list[Any]:
        writes.extend(await start(*arguments, **options) or ())
        return writes.copy()

    handler.async_save = start_and_note
    return writes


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
        handler = _handler(folder, leaves)
        self._writes = _noting_writes(handler)
        self._checkpointer = ocp.AsyncCheckpointer(
            handler,
            async_options=options,
            temporary_path_class=None if can_rename else ocp.path.atomicity.CommitFileTemporaryPath,
        )
        # Orbax refuses empty arrays, and a tree without any. The manifest has their shapes.
        stored = [leaf if leaf.size else None for leaf in leaves]
        self._folder = folder
        self._shardings = None
        if any(leaf is not None for leaf in stored):
            tree = for_orbax(outline, stored)
            chunked = jax.tree.map(_chunking, tree)
            self._checkpointer.save(orbax_path(folder), args=ocp.args.PyTreeSave(tree, chunked))
            if jax.process_index() == 0:
                self._shardings = _shardings_file(outline, leaves)

    def finish(self) -> None:
        """Waits for all processes' writes. Orbax reports a failed one only here, and only once."""
        try:
            self._checkpointer.close()
        except Exception:
            for write in self._writes:  # or they would fill a folder that is being deleted
                with suppress(Exception):
                    write.result(TIMEOUT_SECS)
            raise
        if self._shardings:
            files.write(self._folder / "_sharding", self._shardings)


def _chunking(leaf: jax.Array) -> Any:
    """Orbax cuts an array at divisors of its sizes, so a large prime would give tiny chunks."""
    is_large = leaf.nbytes > _CHUNK_BYTES
    is_cut = is_large and all(_SMALL_FACTORS % size == 0 for size in leaf.shape)
    return ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES if is_cut else None)


def _shardings_file(outline: Outline, leaves: Sequence[jax.Array]) -> bytes:
    """For those who read with Orbax alone. It would take as long over this as over the arrays."""

    @functools.cache
    def described(sharding: Sharding) -> str:
        kind = ocp.metadata.SingleDeviceShardingMetadata
        if isinstance(sharding, NamedSharding):
            kind = ocp.metadata.NamedShardingMetadata
        return str(kind.from_jax_sharding(sharding).to_serialized_string())

    entries = {
        base64.urlsafe_b64encode(name.encode()).decode(): described(leaves[number].sharding)
        for number, name in stored_names(outline).items()
        if leaves[number].size
    }
    return json.dumps(entries).encode()


def open_in_bucket(folder: epath.Path) -> ts.KvStore:
    """The store of a checkpoint's arrays. Orbax knows which driver suits the kind of bucket."""
    if str(folder).startswith("s3://"):
        _teach_orbax_s3()
    info = ocp.type_handlers.ParamInfo(name="", parent_dir=orbax_path(folder))
    spec = ocp.type_handlers.get_json_tspec_read(info, use_ocdbt=True)["kvstore"]
    return ts.KvStore.open(spec, context=ocp.type_handlers.get_ts_context()).result()
