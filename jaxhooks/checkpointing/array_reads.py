"""Reads the arrays that Orbax has written, with TensorStore, on which Orbax itself rests.

Orbax spends a millisecond of Python on each array that it reads, and takes long to import. A
resume would wait for both.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import tensorstore as ts
from etils import epath
from jax.sharding import Sharding

from jaxhooks.checkpointing.manifest import Manifest, stored_names
from jaxhooks.devices.transfers import unguarded
from jaxhooks.errors import DamagedCheckpointError
from jaxhooks.workdir import files

_INDEX_CACHE = {"total_bytes_limit": 100 << 20}

Region = tuple[slice, ...]


def read_arrays(
    folder: epath.Path, manifest: Manifest, shardings: Mapping[int, Sharding | None]
) -> dict[int, Any]:
    """The leaves with those numbers, unchecked: on the host where the sharding is None.

    Random keys come as their raw data. Empty arrays are left out.
    """
    wanted = [number for number in shardings if math.prod(manifest.leaves[number].shape)]
    if not wanted:
        return {}
    names = stored_names(manifest.outline)
    try:
        opened = open_arrays(folder, [names[number] for number in wanted])
        reads = {number: ArrayRead(opened[names[number]], shardings[number]) for number in wanted}
        return {number: reads.pop(number).result() for number in wanted}
    except Exception as error:
        if shows_damage(error):
            raise DamagedCheckpointError(f"its arrays cannot be read ({error!s:.200})") from error
        raise


def open_arrays(
    folder: epath.Path,
    names: Iterable[str],
    *,
    is_ocdbt: bool = True,
    is_zarr3: bool = False,
    has_every_chunk: bool = False,
) -> dict[str, ts.TensorStore]:
    """The arrays that Orbax has stored under those names. The defaults suit a job's own.

    With `has_every_chunk`, a chunk that is missing is an error, and does not stand for zeros.
    """
    store = _open_store(folder)
    if not is_ocdbt:
        assert store.base is not None
        store = store.base
    spec = {
        "driver": "zarr3" if is_zarr3 else "zarr",
        "fill_missing_data_reads": not has_every_chunk,
    }
    opening = {}
    for name in names:
        place = store.copy()
        place.path += name and name.removesuffix("/") + "/"
        opening[name] = ts.open(spec, kvstore=place, read=True, recheck_cached=False)
    return {name: array.result() for name, array in opening.items()}


def _open_store(folder: epath.Path) -> ts.KvStore:
    if not files.system_of(folder).can_rename_folders:
        from jaxhooks.checkpointing.arrays import open_in_bucket

        return open_in_bucket(folder)
    base = {"driver": "file", "path": f"{folder}/"}
    return ts.KvStore.open({"driver": "ocdbt", "base": base, "cache_pool": _INDEX_CACHE}).result()


class ArrayRead:
    """Starts to read each part of an array that this process's devices hold, once."""

    def __init__(self, stored: ts.TensorStore, sharding: Sharding | None) -> None:
        self._shape = stored.shape
        self._sharding = sharding
        regions: list[Any] = [()]
        if sharding is not None:
            regions = [*sharding.addressable_devices_indices_map(stored.shape).values()]
        distinct = {_key(region): region for region in regions}
        self._parts = {key: stored[region].read() for key, region in distinct.items()}

    def result(self) -> jax.Array | np.ndarray:
        if self._sharding is None:
            return self._part(())
        with unguarded("host_to_device"):
            return jax.make_array_from_callback(self._shape, self._sharding, self._part)

    def _part(self, region: Region | None) -> np.ndarray:
        return np.asarray(self._parts[_key(region or ())].result())


def _key(region: Region) -> tuple[Any, ...]:
    """Before Python 3.12 a slice has no hash."""
    return tuple((part.start, part.stop) for part in region)


def shows_damage(error: BaseException) -> bool:
    """Whether TensorStore found bad bytes, as opposed to being unable to get at them."""
    # A node of the index that does not decompress comes without a status code.
    signs = r"^(DATA_LOSS|OUT_OF_RANGE)|: Error decoding b-tree node: "
    return bool(re.search(signs, str(error)))
