"""The arrays of a checkpoint that Orbax wrote for another program.

Orbax's own restore wants the devices that saved, or a tree of the very form that was saved. So the
names come from its `_METADATA`, and the arrays are read as those of a job's own checkpoints are.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorstore as ts
from etils import epath

from jaxhooks.checkpointing.array_reads import ArrayRead, open_arrays, shows_damage
from jaxhooks.checkpointing.filling import ArrayForm, Request, Stored
from jaxhooks.checkpointing.foreign_marks import DEFAULT_ITEM, TREE_NOTES
from jaxhooks.checkpointing.manifest import Address
from jaxhooks.checkpointing.reading import ELEMENTS_AT_ONCE
from jaxhooks.errors import CheckpointError
from jaxhooks.narrowing import is_narrowed
from jaxhooks.workdir import documents, files

_KEY_ITEM = "jax_random_key"  # the folder within an item of `JaxRandomKeySave`
_LONE_ARRAY = ("checkpoint",)  # the name of the array in that, and in an item of `ArraySave`
_NOTES_ON_ARRAYS = "array_metadatas/process_0"


class _Array(NamedTuple):
    stored: ts.TensorStore
    key_impl: str | None

    @property
    def form(self) -> ArrayForm:
        shape = tuple(self.stored.shape)
        if self.key_impl:
            return ArrayForm(shape[:-1], jax.random.key_dtype(self.key_impl))
        return ArrayForm(shape, self.stored.dtype.numpy_dtype)


def stored_by_orbax(folder: epath.Path) -> Stored:
    """The arrays and numbers in `folder`. If it has items, each lies below its item's name."""
    arrays: dict[Address, _Array] = {}
    with _naming_damage(folder):
        for item, place in _trees_in(folder).items():
            arrays |= {item + address: array for address, array in _arrays_in(place).items()}
    if not arrays:
        raise CheckpointError(
            f"{folder} has no {TREE_NOTES} that lists an array. If an old release of Orbax wrote "
            "it, restore it with Orbax and save it again."
        )

    def read(request: Request) -> Iterator[tuple[Address, Any]]:
        for group in _in_groups(request, arrays):
            with _naming_damage(folder):
                reads = {at: _start_read(arrays[at], request[at]) for at in group}
                values = {at: reads.pop(at).result() for at in group}
            for address in group:
                value: Any = values.pop(address)
                impl = arrays[address].key_impl
                yield address, jax.random.wrap_key_data(value, impl=impl) if impl else value

    forms = {address: array.form for address, array in arrays.items()}
    return Stored(str(folder), "checkpoint", forms, read, holds_keys=False)


def _trees_in(folder: epath.Path) -> dict[Address, epath.Path]:
    """The folders that hold a tree, by their items' names. Other items, as of JSON, hold none."""
    if files.exists(folder / TREE_NOTES):
        return {(): folder}
    trees: dict[Address, epath.Path] = {}
    for name in sorted(files.subfolders(folder)):
        for place in (folder / name, folder / name / _KEY_ITEM):
            if files.exists(place / TREE_NOTES):
                trees[(name,)] = place
    return {(): trees[(DEFAULT_ITEM,)]} if trees.keys() == {(DEFAULT_ITEM,)} else trees


def _arrays_in(folder: epath.Path) -> dict[Address, _Array]:
    notes = documents.parse(files.read(folder / TREE_NOTES))
    names = {}
    for entry in notes["tree_metadata"].values():
        value = entry["value_metadata"]
        if not value["skip_deserialize"] and value["value_type"] != "string":
            address = tuple(str(key["key"]) for key in entry["key_metadata"])
            names[address] = ".".join(address)
    if len(set(names.values())) < len(names):
        raise ValueError("two of its leaves have one name, so Orbax has stored only one of them")
    is_ocdbt = notes.get("use_ocdbt")
    if is_ocdbt is None:
        is_ocdbt = files.exists(folder / "manifest.ocdbt")
    if names.keys() == {_LONE_ARRAY} and not is_ocdbt:
        names = {(): names[_LONE_ARRAY]}
    opened = open_arrays(
        folder,
        names.values(),
        is_ocdbt=is_ocdbt,
        is_zarr3=bool(notes.get("use_zarr3")),
        has_every_chunk=bool(notes.get("store_array_data_equal_to_fill_value")),
    )
    impls = _key_impls(folder)
    return {address: _Array(opened[name], impls.get(name)) for address, name in names.items()}


def _key_impls(folder: epath.Path) -> dict[str, str | None]:
    """For each array that Orbax has noted to be a typed random key, its kind."""
    if not files.exists(folder / _NOTES_ON_ARRAYS):
        return {}
    notes = documents.parse(files.read(folder / _NOTES_ON_ARRAYS))
    entries = [entry["array_metadata"] for entry in notes["array_metadatas"]]
    return {
        entry["param_name"]: (entry.get("ext_metadata") or {}).get("random_key_impl")
        for entry in entries
    }


def _start_read(array: _Array, sharding: jax.sharding.Sharding | None) -> ArrayRead:
    """What JAX would narrow is read to the host, where it can be checked."""
    is_wide = is_narrowed(np.dtype(array.stored.dtype.numpy_dtype))
    return ArrayRead(array.stored, None if is_wide else sharding)


def _in_groups(request: Request, arrays: dict[Address, _Array]) -> list[list[Address]]:
    """What is being read passes through the host's memory, so a little is read at a time."""
    groups: list[list[Address]] = []
    room = 0
    for address in request:
        if room <= 0:
            groups.append([])
            room = ELEMENTS_AT_ONCE
        groups[-1].append(address)
        room -= math.prod(arrays[address].stored.shape)
    return groups


@contextlib.contextmanager
def _naming_damage(folder: epath.Path) -> Iterator[None]:
    try:
        yield
    except (documents.DamagedDocument, KeyError, TypeError, AttributeError, ValueError) as error:
        status = str(error).partition(":")[0]
        is_from_storage = status.isupper() and status != "NOT_FOUND" and not shows_damage(error)
        if is_from_storage:  # as TensorStore reports an outage, or a lack of permission
            raise
        raise CheckpointError(
            f"The Orbax checkpoint {folder} is damaged: {error!s:.300}. Give another step, or "
            "get a new copy."
        ) from error
