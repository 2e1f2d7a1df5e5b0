"""Runs an export, with none of the model's code."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from jaxhooks.data.foreign import plain
from jaxhooks.data.rows import count_rows
from jaxhooks.narrowing import NarrowingNotices
from jaxhooks.serving.export_files import ASSETS, fields_of, read_contents
from jaxhooks.trees import PyTree, describe
from jaxhooks.workdir.paths import PathLike, resolve_path


class ExportedModel:
    """Call it on a batch to get NumPy arrays. It compiles once for each number of rows.

    Attributes:
        inputs: The shapes and dtypes of a batch, as a pytree.
        outputs: Those of the result.
        assets: The paths of the copied files, by name.
    """

    def __init__(self, directory: epath.Path) -> None:
        program, weights, assets, self._x64 = read_contents(directory)
        with jax.enable_x64(self._x64), jax.set_mesh(None):
            specs = [
                jax.ShapeDtypeStruct(aval.shape, aval.dtype)
                for aval in (*program.in_avals, *program.out_avals)
            ]
            self._weights = jax.device_put(weights)
        count = len(program.in_avals)
        (_, self.inputs), _ = jax.tree.unflatten(program.in_tree, specs[:count])
        self.outputs: Any = jax.tree.unflatten(program.out_tree, specs[count:])
        self.assets: Mapping[str, epath.Path] = {name: directory / ASSETS / name for name in assets}
        self._call = jax.jit(program.call)
        self._narrowing = NarrowingNotices(on_every_process=True)

    def __call__(self, batch: PyTree) -> Any:
        batch = plain(batch)
        with jax.enable_x64(self._x64), jax.set_mesh(None):
            arrays = [self._narrowed(*entry) for entry in _arrays(self.inputs, batch, "batch")]
            batch = jax.tree.unflatten(jax.tree.structure(self.inputs), arrays)
            if not count_rows(batch):
                raise ValueError("The batch has no rows. An export needs at least one.")
            return jax.device_get(self._call(self._weights, batch))

    def _narrowed(self, name: str, array: np.ndarray, spec: jax.ShapeDtypeStruct) -> np.ndarray:
        """From 64 bits, as JAX does."""
        if array.dtype == spec.dtype:
            return array
        with np.errstate(over="ignore"):
            narrowed = array.astype(spec.dtype)
        if spec.dtype.kind not in "iu":
            self._narrowing.check(name, array)
        elif (narrowed != array).any():
            raise ValueError(
                f"{name} holds {array[narrowed != array][0]}, but the export takes "
                f"{describe(spec)}, which is too small. Renumber the values, or export again "
                "after jax.config.update('jax_enable_x64', True)."
            )
        return narrowed


def load_export(directory: PathLike) -> ExportedModel:
    """The model that `export` wrote to `directory`, as a function of a batch."""
    return ExportedModel(resolve_path(directory, "directory"))


def _arrays(wanted: Any, given: Any, name: str) -> Iterator[tuple[str, np.ndarray, Any]]:
    """The name, array and spec of each leaf of `given`, checked and in the order of `wanted`."""
    if isinstance(wanted, jax.ShapeDtypeStruct):
        yield name, _array(wanted, given, name), wanted
        return
    parts, found = fields_of(wanted) or {}, fields_of(given)
    if found is None or found.keys() != parts.keys():
        has = f"is of type {type(given).__name__}" if found is None else f"holds {list(found)}"
        raise ValueError(f"{name} {has}, but the export takes {jax.tree.map(describe, wanted)}.")
    for key, part in parts.items():
        index = repr(key) if isinstance(wanted, dict) else key
        yield from _arrays(part, found[key], f"{name}[{index}]")


def _array(spec: jax.ShapeDtypeStruct, given: Any, name: str) -> np.ndarray:
    wanted = f"but the export takes {describe(spec)}"
    if not hasattr(given, "__array__") and not isinstance(given, list | tuple | int | float):
        raise TypeError(f"{name} is of type {type(given).__name__}, {wanted}.")
    try:
        array = np.asarray(given)
    except ValueError:
        raise ValueError(f"{name} is a list of unequal rows, {wanted}. Pad them.") from None
    if array.ndim != spec.ndim or array.shape[1:] != spec.shape[1:]:
        hint = " Add a leading axis for the rows." if array.ndim + 1 == spec.ndim else ""
        raise ValueError(f"{name} is {describe(array)}, {wanted}.{hint}")
    if array.dtype == spec.dtype:
        return array
    if array.dtype.kind in "OSU" or jax.dtypes.canonicalize_dtype(array.dtype) != spec.dtype:
        raise TypeError(f"{name} is {describe(array)}, {wanted}. Convert it with astype.")
    return array
