"""Writes a model as a directory that `load_export` can run."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import compress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AbstractMesh

from jaxhooks import checks
from jaxhooks.data import foreign
from jaxhooks.data.rows import count_rows
from jaxhooks.devices.mesh import mesh_of
from jaxhooks.narrowing import NarrowingNotices
from jaxhooks.serving.export_files import ASSETS, MANIFEST, TEXT, Contents, plain, write_contents
from jaxhooks.trees import PyTree, Skeleton, as_numbers, is_key, slash_name, spec_of
from jaxhooks.workdir import files
from jaxhooks.workdir.paths import PathLike, resolve_path

PLATFORMS = ("cpu", "cuda", "tpu")


def export(
    fn: Callable[[Any, Any], Any],
    state: PyTree,
    example_batch: PyTree,
    directory: PathLike,
    *,
    assets: Mapping[str, PathLike] | Iterable[PathLike] | None = (),
    as_text: bool = False,
) -> epath.Path:
    """Writes `fn(state, batch)` with the weights that it uses, and returns the directory.

    The program runs on one CPU, CUDA or TPU device, on batches like `example_batch` with any number
    of rows. With several processes, all of them call this, and the chief writes.

    Args:
        directory: New or empty. An interrupted export leaves nothing there that loads.
        assets: Local files to copy along, such as a vocabulary: paths, or a dict from name to path.
        as_text: Also writes the program as readable StableHLO.
    """
    checks.function("fn", fn)
    target = resolve_path(directory, "directory")
    sources = _asset_sources(() if assets is None else assets)
    example_batch = foreign.plain(example_batch, "example_batch")
    program, named = portable_program(fn, state, example_batch)
    NarrowingNotices().check("example_batch", example_batch)
    for name, weight in named:
        NarrowingNotices().check(f"The state's {name!r}" if name else "state", weight)
    weights = [
        _on_host(weight, spec.dtype)
        for (_, weight), spec in zip(named, program.in_avals, strict=False)
    ]
    if jax.process_index() == 0:
        with _staged(target) as folder:
            contents = Contents(program, weights, list(sources), jax.enable_x64.value)
            write_contents(folder, contents, [name for name, _ in named])
            if as_text:
                (folder / TEXT).write_text(program.mlir_module())
            for name, source in sources.items():
                (folder / ASSETS).mkdir(exist_ok=True)
                shutil.copyfile(source, folder / ASSETS / name)
    return target


def _on_host(weight: Any, dtype: Any) -> np.ndarray:
    if isinstance(weight, jax.Array) and not weight.is_fully_addressable:
        weight = multihost_utils.process_allgather(weight, tiled=True)
    return np.asarray(weight, dtype)


def _asset_sources(assets: Mapping[str, PathLike] | Iterable[PathLike]) -> dict[str, Path]:
    if isinstance(assets, Mapping):
        entries = list(assets.items())
    else:
        paths = [assets] if isinstance(assets, str | os.PathLike) else assets
        entries = [(Path(path).name, path) for path in paths]
    sources: dict[str, Path] = {}
    for name, path in entries:
        source = Path(path).expanduser()
        if not source.is_file():
            raise FileNotFoundError(f"The asset {path} is no local file. Name each file to copy.")
        if not isinstance(name, str) or name in ("", ".", "..") or set(name) & set("/\\\0"):
            raise ValueError(f"An asset's name must be a plain file name, but is {name!r}.")
        if name in sources:
            raise ValueError(
                f"The assets {sources[name]} and {source} are both named {name!r}. "
                "Give assets as a dict from name to path."
            )
        sources[name] = source
    return sources


@contextlib.contextmanager
def _staged(target: epath.Path) -> Iterator[epath.Path]:
    """A local folder that becomes `target` once it is complete."""
    _refuse_to_overwrite(target)
    renames = files.system_of(target).can_rename_folders
    if renames:
        target = target.resolve()  # a link to an empty folder cannot be renamed over
        target.parent.mkdir(parents=True, exist_ok=True)
    beside = target.parent if renames else None
    with tempfile.TemporaryDirectory(prefix=".export-", dir=beside) as private:
        folder = epath.Path(private) / "export"  # unlike `private`, readable by other users
        folder.mkdir()
        yield folder
        _refuse_to_overwrite(target)
        if renames:
            files.sync(folder, with_contents=True)
            files.move_folder(folder, target)  # fails if another export has just got there
            files.sync(target.parent)
        else:
            _upload(folder, target)


def _refuse_to_overwrite(target: epath.Path) -> None:
    if files.subfolders(target) or files.sizes(target):
        raise FileExistsError(
            f"{target} is not empty, and an export never overwrites anything. "
            "Name a new directory, or remove this one."
        )


def _upload(folder: epath.Path, target: epath.Path) -> None:
    """A bucket cannot rename a folder: the manifest goes last, and without it nothing loads."""
    for name in sorted(files.sizes(folder), key=lambda name: name == MANIFEST):
        files.write(target / name, files.read(folder / name))


def portable_program(
    fn: Callable[[Any, Any], Any], state: PyTree, batch: PyTree
) -> tuple[jax.export.Exported, list[tuple[str, Any]]]:
    """The program `(weights, plain batch) -> plain outputs`, and its weights with their names."""
    count_rows(batch)
    skeleton, leaves = Skeleton.split(state)
    inputs, structure = jax.tree.flatten(batch)
    # A plain batch may order the leaves differently.
    order, plain_structure = jax.tree.flatten(
        plain(jax.tree.unflatten(structure, range(len(inputs))))
    )

    def flat_fn(leaves: list[Any], inputs: list[Any]) -> Any:
        by_position = dict(zip(order, inputs, strict=True))
        batch = jax.tree.unflatten(structure, [by_position[i] for i in range(len(order))])
        return plain(fn(skeleton.fill(leaves), batch))

    state_specs = [spec_of(leaf) for leaf in leaves]
    batch_specs = [spec_of(inputs[i]) for i in order]
    (rows,) = jax.export.symbolic_shape("batch")
    free_specs = [
        jax.ShapeDtypeStruct((rows, *spec.shape[1:]) if spec.ndim else (), spec.dtype)
        for spec in batch_specs
    ]
    with _on_one_device(leaves):
        try:
            traced, outputs = jax.make_jaxpr(flat_fn, return_shape=True)(state_specs, free_specs)
        except Exception as error:
            jax.eval_shape(flat_fn, state_specs, batch_specs)  # raises if the size is not why
            raise ValueError(
                "fn works on the example batch, but not on a batch of any size: "
                f"{str(error).splitlines()[0]} Write x.shape[0] for len(x), and do not branch on "
                "the number of rows or assume one."
            ) from error
    _check_plain_numbers(free_specs, outputs)
    keep = [False] * len(leaves) + [True] * len(inputs)
    pruned, used = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=keep)
    kept = list(compress(leaves, used))

    def serve(weights: list[Any], batch: PyTree) -> Any:
        arguments = [*map(_from_numbers, weights, kept), *jax.tree.leaves(batch)]
        results = jax.core.eval_jaxpr(pruned, traced.consts, *arguments)
        return jax.tree.unflatten(jax.tree.structure(outputs), results)

    # Lowered under an Explicit mesh, a free dimension could never be fixed at the call.
    with jax.set_mesh(None):
        weight_specs = [jax.eval_shape(as_numbers, spec) for spec in compress(state_specs, used)]
        program = jax.export.export(jax.jit(serve), platforms=PLATFORMS)(
            weight_specs, jax.tree.unflatten(plain_structure, free_specs)
        )
    if program.nr_devices > 1:
        raise ValueError(
            f"fn is tied to a mesh of {program.nr_devices} devices, but an export runs on one. "
            "Give with_sharding_constraint a bare PartitionSpec, and shard_map no mesh."
        )
    names = map(slash_name, compress(skeleton.traced_paths, used))
    return program, list(zip(names, map(as_numbers, kept), strict=True))


@contextlib.contextmanager
def _on_one_device(leaves: list[Any]) -> Iterator[None]:
    """Shrinks the mesh to one device but keeps its axes, which the model may name."""
    mesh = mesh_of(leaves) or jax.sharding.get_abstract_mesh()
    shrunk = AbstractMesh((1,) * len(mesh.axis_names), mesh.axis_names, mesh.axis_types)
    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(shrunk):
        yield


def _check_plain_numbers(inputs: Any, outputs: Any) -> None:
    if not jax.tree.leaves(outputs):
        raise ValueError(f"fn returns {outputs!r}, so there is nothing to export.")
    if any(map(is_key, jax.tree.leaves((inputs, outputs)))):
        raise TypeError(
            "An export takes and returns plain numbers, but the batch or fn's result holds a "
            "random key. Pass an integer, and call jax.random.key on it in fn."
        )


def _from_numbers(numbers: Any, like: PyTree) -> Any:
    if is_key(like):
        return jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(like))
    return numbers
