"""Runs an export, with none of the model's code."""

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.export import Exported
from jax.extend.backend import get_default_device

from jaxhooks.data.foreign import plain
from jaxhooks.devices.transfers import send_to_host, unguarded
from jaxhooks.escaping import some_of
from jaxhooks.narrowing import copy_narrowing, value_that_overflows
from jaxhooks.serving.export_files import ASSETS, fields_of, read_contents, version_advice
from jaxhooks.serving.platforms import local_platform, unstable_calls
from jaxhooks.serving.shapes import ROWS, check_free_sizes, has_fixed_sizes
from jaxhooks.trees import PyTree, TreeDef, describe
from jaxhooks.workdir.paths import PathLike, resolve_path

# JAX checks some free sizes when it traces a call, and the constraints when it compiles it.
_OF_FREE_SIZES = re.compile("polymorphic shapes specification|Error refining shapes")
_ARRAYS = np.ndarray, jax.Array


class Signature:
    """One function of an export. Call it on a batch to get NumPy arrays.

    It runs on the device that was the default when it was loaded, and compiles once for each size
    of batch.

    Attributes:
        inputs: The shapes and dtypes of a batch, as a pytree.
        outputs: Those of the result.
    """

    def __init__(
        self,
        program: Exported,
        weights: list[jax.Array],
        x64: bool,
        constraints: Sequence[str] = (),
        jax_version: str = jax.__version__,
        unread: Collection[int] = (),
    ) -> None:
        self._device = get_default_device()
        self._jax_version = jax_version
        self._constraints = constraints
        with jax.enable_x64(x64), jax.set_mesh(None):
            specs = [
                jax.ShapeDtypeStruct(aval.shape, aval.dtype)
                for aval in (*program.in_avals, *program.out_avals)
            ]
        count = len(program.in_avals)
        (_, self.inputs), _ = jax.tree.unflatten(program.in_tree, specs[:count])
        self.outputs: Any = jax.tree.unflatten(program.out_tree, specs[count:])
        self._structure: TreeDef = jax.tree.structure(self.inputs)
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}  # by the form of the batch
        self._call = jax.jit(program.call)
        self._weights = weights
        self._x64 = x64
        self._unread = unread

    def __call__(self, batch: PyTree) -> Any:
        # Checks and contexts would take longer than a small program, so a known form has none.
        arrays = self._arrays_as_given(batch)
        compiled = self._compiled.get(_form_of(arrays))
        if compiled is not None and jax.enable_x64.value == self._x64:
            return _on_host(compiled(self._weights, self._structure.unflatten(arrays)))
        with jax.enable_x64(self._x64), jax.set_mesh(None), jax.default_device(self._device):
            return self._run(self._fitted(batch))

    def _arrays_as_given(self, batch: PyTree) -> list[np.ndarray]:
        """The leaves of a batch of arrays that has the signature's structure, or else nothing."""
        try:
            leaves = self._structure.flatten_up_to(batch)
        except ValueError:
            return []
        are_arrays = all(isinstance(leaf, _ARRAYS) for leaf in leaves)
        return list(map(np.asarray, leaves)) if are_arrays else []

    def _run(self, arrays: list[np.ndarray]) -> Any:
        """Runs a batch that `_fitted` has given, and keeps the program for others of its form."""
        batch = self._structure.unflatten(arrays)
        form = _form_of(arrays)
        try:
            compiled = self._compiled.get(form) or self._call.lower(self._weights, batch).compile()
            result = _on_host(compiled(self._weights, batch))
        except Exception as error:
            if _OF_FREE_SIZES.search(str(error)):
                limits = "".join(f", with {constraint}" for constraint in self._constraints)
                raise ValueError(
                    f"The batch is {jax.tree.map(describe, batch)}, but the export takes "
                    f"{jax.tree.map(describe, self.inputs)}{limits}. Cut or pad it."
                ) from error
            if self._jax_version != jax.__version__:
                error.add_note(version_advice(self._jax_version))
            raise
        self._compiled[form] = compiled
        return result

    def _fitted(self, batch: PyTree) -> list[np.ndarray]:
        """The batch's arrays, in the signature's order and dtypes. Raises if it does not fit."""
        entries = [*_arrays(self.inputs, plain(batch), "batch")]
        for dim, size in check_free_sizes(entries).items():
            if not size:
                what = "has no rows" if dim == ROWS else f"has a {dim} of 0"
                raise ValueError(f"The batch {what}. An export needs at least one.")
        return [self._narrowed(index, *entry) for index, entry in enumerate(entries)]

    def _narrowed(
        self, index: int, name: str, array: np.ndarray, spec: jax.ShapeDtypeStruct
    ) -> np.ndarray:
        """Narrows an array from 64 bits, as JAX does."""
        if array.dtype == spec.dtype:
            return array
        narrowed = np.empty(array.shape, spec.dtype)
        if copy_narrowing(narrowed, ..., array) or index in self._unread:
            return narrowed
        raise ValueError(
            f"{name} holds {value_that_overflows(array)}, but the export takes {describe(spec)}, "
            "which is too small. Renumber or scale the values, or export again after "
            "jax.config.update('jax_enable_x64', True)."
        )


class ExportedModel(Signature):
    """An export's first signature, with the others and its assets.

    Attributes:
        signatures: All of them by name, with one copy of the weights. A lone one is "default".
        assets: The paths of the copied files, by name.
    """

    def __init__(self, directory: epath.Path) -> None:
        contents = read_contents(directory)
        programs: Mapping[str, Exported] = {
            name: _for_this_device(each, directory, contents.jax_version)
            for name, each in contents.programs.items()
        }
        weights: Iterable[np.ndarray] = contents.weights
        if contents.cpu_form and local_platform() == "cpu":
            programs = contents.cpu_form.programs
            weights = contents.cpu_form.weights(contents.weights)
        with jax.enable_x64(contents.x64), jax.set_mesh(None):
            placed = [jax.device_put(weight) for weight in weights]
        self.signatures: Mapping[str, Signature] = {
            name: Signature(
                program,
                placed,
                x64=contents.x64,
                constraints=contents.constraints,
                jax_version=contents.jax_version,
                unread=contents.unread.get(name, ()),
            )
            for name, program in programs.items()
        }
        vars(self).update(vars(next(iter(self.signatures.values()))))  # the two compile as one
        self.assets: Mapping[str, epath.Path] = {
            name: directory / ASSETS / name for name in contents.assets
        }


def load_export(directory: PathLike) -> ExportedModel:
    """The model that `export` wrote to `directory`, as a function of a batch.

    It runs on the device that is JAX's default now, and imports neither Flax nor Orbax. Named
    tuples and dataclasses become dicts, and keys strings. 64-bit input is narrowed, and a value
    that this would change is an error if the function reads it. On a CPU, int8 weights without
    calibration are expanded once, here. On other devices they are at each call.

    Examples:
        >>> folder = jh.export(lambda w, x: x @ w, jnp.ones(2), jnp.ones((1, 2)), "model")
        >>> jh.load_export(folder)([[1.0, 2.0], [3.0, 4.0]]).tolist()
        [3.0, 7.0]
    """
    return ExportedModel(resolve_path(directory, "directory"))


def _for_this_device(programs: list[Exported], directory: epath.Path, writer: str) -> Exported:
    """Picks the program for the default device. `writer` is the JAX that exported them."""
    here = local_platform()
    by_platform = {platform: each for each in programs for platform in each.platforms}
    if here not in by_platform:
        fix = "Load it on such a machine"
        if "cpu" in by_platform:
            fix = "Load it within `with jax.default_device('cpu')`"
        raise ValueError(
            f"The export in {directory} is for {' and '.join(by_platform)}, but JAX runs on {here} "
            f"here. {fix}, or export it again with platforms={sorted([*by_platform, here])}."
        )
    calls = unstable_calls(by_platform[here])
    if calls and writer != jax.__version__:
        raise RuntimeError(
            f"On {here}, the export in {directory} calls {some_of(calls)}, which JAX does not keep "
            f"stable. JAX {writer} wrote it, and this is JAX {jax.__version__}. Install "
            f"jax=={writer}, or export the model again from its checkpoint."
        )
    return by_platform[here]


def _form_of(arrays: list[np.ndarray]) -> Hashable:
    return tuple((array.shape, array.dtype) for array in arrays)


def _on_host(result: PyTree) -> PyTree:
    """As `jax.device_get`, which costs as much as a small program's call."""
    arrays, structure = jax.tree.flatten(result)
    if len(arrays) > 1:
        send_to_host(arrays)
    with unguarded("device_to_host"):
        return jax.tree.unflatten(structure, map(np.asarray, arrays))


def _arrays(wanted: Any, given: Any, name: str) -> Iterator[tuple[str, np.ndarray, Any]]:
    """The name, array and spec of each leaf of `given`, checked and in the order of `wanted`."""
    if isinstance(wanted, jax.ShapeDtypeStruct):
        yield name, _array(wanted, given, name), wanted
        return
    parts = fields_of(wanted) or {}
    found = fields_of(given)
    if found is None or found.keys() != parts.keys():
        has = f"is of type {type(given).__name__}" if found is None else f"holds {list(found)}"
        raise ValueError(f"{name} {has}, but the export takes {jax.tree.map(describe, wanted)}.")
    for key, part in parts.items():
        index = repr(key) if isinstance(wanted, dict) else key
        yield from _arrays(part, found[key], f"{name}[{index}]")


def _array(spec: jax.ShapeDtypeStruct, given: Any, name: str) -> np.ndarray:
    def mismatch(found: str) -> str:
        return f"{name} is {found}, but the export takes {describe(spec)}."

    if not hasattr(given, "__array__") and not isinstance(given, list | tuple | int | float):
        raise TypeError(mismatch(f"of type {type(given).__name__}"))
    try:
        array = np.asarray(given)
    except ValueError:
        raise ValueError(mismatch("a list of unequal rows") + " Pad them.") from None
    if not has_fixed_sizes(array, spec):
        hint = " Add a leading axis for the rows." if array.ndim + 1 == spec.ndim else ""
        raise ValueError(mismatch(describe(array)) + hint)
    if array.dtype == spec.dtype:
        return array
    if array.dtype.kind in "OSU" or jax.dtypes.canonicalize_dtype(array.dtype) != spec.dtype:
        raise TypeError(mismatch(describe(array)) + " Convert it with astype.")
    return array
