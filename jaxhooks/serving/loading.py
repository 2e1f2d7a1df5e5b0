"""Runs an export, with none of the model's code."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from jaxhooks.data.foreign import plain
from jaxhooks.narrowing import NarrowingNotices
from jaxhooks.serving.export_files import ASSETS, fields_of, read_contents
from jaxhooks.serving.shapes import ROWS, check_free_sizes, has_fixed_sizes
from jaxhooks.trees import PyTree, describe
from jaxhooks.workdir.paths import PathLike, resolve_path


class Signature:
    """One function of an export. Call it on a batch to get NumPy arrays.

    It compiles once for each size of batch.

    Attributes:
        inputs: The shapes and dtypes of a batch, as a pytree.
        outputs: Those of the result.
    """

    def __init__(
        self,
        program: jax.export.Exported,
        weights: list[jax.Array],
        x64: bool,
        constraints: Sequence[str] = (),
    ) -> None:
        self._constraints = constraints
        with jax.enable_x64(x64), jax.set_mesh(None):
            specs = [
                jax.ShapeDtypeStruct(aval.shape, aval.dtype)
                for aval in (*program.in_avals, *program.out_avals)
            ]
        count = len(program.in_avals)
        (_, self.inputs), _ = jax.tree.unflatten(program.in_tree, specs[:count])
        self.outputs: Any = jax.tree.unflatten(program.out_tree, specs[count:])
        self._call, self._weights, self._x64 = jax.jit(program.call), weights, x64
        self._narrowing = NarrowingNotices(on_every_process=True)

    def __call__(self, batch: PyTree) -> Any:
        with jax.enable_x64(self._x64), jax.set_mesh(None):
            batch = self._fitted(batch)
            try:
                return jax.device_get(self._call(self._weights, batch))
            except ValueError as error:  # of a free size, which JAX checks when it compiles
                limits = "".join(f", with {constraint}" for constraint in self._constraints)
                raise ValueError(
                    f"The batch is {jax.tree.map(describe, batch)}, but the export takes "
                    f"{jax.tree.map(describe, self.inputs)}{limits}. Cut or pad it."
                ) from error

    def _fitted(self, batch: PyTree) -> PyTree:
        """`batch` in the form and the dtypes that it takes. Raises if it does not fit."""
        entries = [*_arrays(self.inputs, plain(batch), "batch")]
        for dim, size in check_free_sizes(entries).items():
            if not size:
                what = "has no rows" if dim == ROWS else f"has a {dim} of 0"
                raise ValueError(f"The batch {what}. An export needs at least one.")
        arrays = [self._narrowed(*entry) for entry in entries]
        return jax.tree.unflatten(jax.tree.structure(self.inputs), arrays)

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


class ExportedModel(Signature):
    """An export's first signature, with the others and its assets.

    Attributes:
        signatures: All of them by name, with one copy of the weights. A lone one is "default".
        assets: The paths of the copied files, by name.
    """

    def __init__(self, directory: epath.Path) -> None:
        programs, weights, assets, x64, constraints = read_contents(directory)
        with jax.enable_x64(x64), jax.set_mesh(None):
            placed = jax.device_put(weights)
        super().__init__(next(iter(programs.values())), placed, x64, constraints)
        self.signatures: Mapping[str, Signature] = {
            name: Signature(program, placed, x64, constraints) for name, program in programs.items()
        }
        self._call = next(iter(self.signatures.values()))._call  # so that it compiles once
        self.assets: Mapping[str, epath.Path] = {name: directory / ASSETS / name for name in assets}


def load_export(directory: PathLike) -> ExportedModel:
    """The model that `export` wrote to `directory`, as a function of a batch.

    Examples:
        >>> folder = jh.export(lambda w, x: x @ w, jnp.ones(2), jnp.ones((1, 2)), "model")
        >>> jh.load_export(folder)([[1.0, 2.0], [3.0, 4.0]]).tolist()
        [3.0, 7.0]
    """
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
    if not has_fixed_sizes(array, spec):
        hint = " Add a leading axis for the rows." if array.ndim + 1 == spec.ndim else ""
        raise ValueError(f"{name} is {describe(array)}, {wanted}.{hint}")
    if array.dtype == spec.dtype:
        return array
    if array.dtype.kind in "OSU" or jax.dtypes.canonicalize_dtype(array.dtype) != spec.dtype:
        raise TypeError(f"{name} is {describe(array)}, {wanted}. Convert it with astype.")
    return array
