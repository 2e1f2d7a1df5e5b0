"""Writes a model as a directory that `load_export` can run, or as a SavedModel."""

import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import jax
from etils import epath

from jaxhooks import checks, extras
from jaxhooks.data import foreign
from jaxhooks.log import logger
from jaxhooks.refs import Refs, values_of
from jaxhooks.serving import saved_model
from jaxhooks.serving.calibration import batches_by_signature
from jaxhooks.serving.export_builder import ExportBuilder
from jaxhooks.serving.export_files import (
    ASSETS,
    MANIFEST,
    ONLY_SIGNATURE,
    SAVED_MODEL,
    Contents,
    plain,
    write_contents,
)
from jaxhooks.serving.platforms import platform_names
from jaxhooks.serving.shapes import FreeShapes, Shapes
from jaxhooks.trees import PyTree
from jaxhooks.workdir import files
from jaxhooks.workdir.paths import PathLike, resolve_path
from jaxhooks.workdir.scratch import scratch_folder


def export(
    fn: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    state: PyTree,
    example_batch: PyTree,
    directory: PathLike,
    *,
    assets: Mapping[str, PathLike] | Iterable[PathLike] | None = (),
    as_text: bool = False,
    examples: Mapping[str, PyTree] | None = None,
    shapes: Shapes = None,
    constraints: str | Iterable[str] = (),
    constants: Mapping[str, PyTree] | None = None,
    quantize: Literal["int8"] | None = None,
    calibration: Any = None,
    platforms: str | Iterable[str] | None = None,
    format: Literal["jax", "savedmodel"] = "jax",
) -> epath.Path:
    """Writes `fn(state, batch)` with the weights that it uses, and returns the directory.

    The program runs on one device, on batches like `example_batch` with any number of rows. NNX
    and Equinox models are in evaluation mode. With several processes, all of them call this, and
    the chief writes.

    The other processes do not wait for the chief. Unless `shapes` says otherwise, axis 0 of each
    array is the number of rows. The machine needs none of the `platforms`, except that JAX traces
    cuDNN's attention only where cuDNN is installed. Without a GPU, Pallas kernels are lowered as
    for an H100. `jaxhooks.serving.quantising` says what int8 leaves in floats, and
    `jaxhooks.serving.export_files` what the files are.

    Args:
        fn: Or a dict of several, called signatures, which share one copy of the weights.
        directory: New or empty. An interrupted export leaves nothing there that loads.
        assets: Local files to copy along, such as a vocabulary: paths, or a dict from name to path.
        as_text: Also writes the program as readable StableHLO.
        examples: By name, a batch for the signatures that take another than `example_batch`.
        shapes: By the name of an array of the batch, its dimensions, as in "batch, length, _". A
            name is free, and `_` is the example's size. For a batch of one array, only the text.
        constraints: What the functions may assume of free sizes, such as "length <= 1024".
        constants: Keywords for the functions that name them. They are stored as weights.
        quantize: "int8" rounds the weights of matrix products and convolutions. It needs the
            `int8` extra, which loading does not.
        calibration: Typical batches, or a dict of those by signature. The products then run in
            int8 too, on the ranges that their inputs have there.
        platforms: Where it is to run: some of "cpu", "cuda" (or "gpu"), "rocm" and "tpu". By
            default "cpu", "cuda" and "tpu". This machine need not have any of them.
        format: "jax" is for `load_export`. "savedmodel" is for TensorFlow Serving and Vertex AI,
            and needs the `tensorflow` extra.

    A SavedModel is written and run by TensorFlow in another process, on the CPU, so `platforms`
    must include that. It is kept only if it agrees with `fn` on the example and at another size of
    each free dimension. Floats may differ by 0.1% of their array's largest, and 1% of integers may
    differ, as near ties do. If the program has 16-bit floats or int8, the limits are 5% for 99% of
    the floats, and 10% of integers. In int8 the comparison is with the rounded model in JAX, and
    weights are expanded at each call. TensorFlow lacks JAX's own custom calls, such as those of
    kernels and of `jnp.linalg`'s factorisations. The program is written in the oldest StableHLO
    that holds it, for older servers. In a bucket `saved_model.pb` is uploaded last.

    Examples:
        >>> functions = {"sum": lambda w, x: (w * x).sum(1), "max": lambda w, x: (w * x).max(1)}
        >>> folder = jh.export(functions, 2.0, jnp.ones((1, 4)), "model", shapes="batch, length")
        >>> jh.load_export(folder).signatures["max"]([[1.0, 3.0]]).tolist()
        [6.0]
    """
    target = resolve_path(directory, "directory")
    platforms = platform_names(platforms)
    sources = _asset_sources(() if assets is None else assets)
    functions = _named(fn)
    checks.one_of("format", format, ["jax", "savedmodel"])
    if format == "savedmodel":
        saved_model.check_arguments(functions, platforms)
    batches = _examples(functions, example_batch, examples or {})
    free = FreeShapes(shapes, constraints)
    free.require_arrays_in(list(map(plain, batches.values())))
    free.require_constraints_on(list(map(plain, batches.values())))
    checks.constants(constants, "fn")
    _check_quantize(quantize, calibration)
    typical = None if calibration is None else batches_by_signature(calibration, functions)
    refs = Refs.of(state, constants)
    functions = {name: refs.reading(f) if callable(f) else f for name, f in functions.items()}
    builder = ExportBuilder(
        functions, values_of(state), values_of(dict(constants or {})), batches, free, platforms
    )
    if jax.process_index() == 0:
        if quantize:
            builder.quantise(typical)
        with _staged(target) as folder:
            for name, source in sources.items():
                (folder / ASSETS).mkdir(exist_ok=True)
                shutil.copyfile(source, folder / ASSETS / name)
            write = saved_model.write_saved_model if format == "savedmodel" else _write_for_jax
            write(folder, builder, sources, as_text=as_text)
        if format == "savedmodel" and not target.name.isdecimal():
            logger.info(
                "TensorFlow Serving finds a model only in a numbered folder, such as %s.",
                target / "1",
            )
    return target


def _write_for_jax(
    folder: epath.Path, builder: ExportBuilder, assets: Collection[str], *, as_text: bool
) -> None:
    contents = Contents(
        builder.programs,
        builder.weights,
        assets=[*assets],
        x64=jax.enable_x64.value,
        constraints=builder.constraints,
        unread=builder.unread,
        cpu_form=builder.cpu_form,
    )
    write_contents(folder, contents, builder.names, as_text=as_text)


def _named(fn: Any) -> dict[str, Callable[..., Any]]:
    if not isinstance(fn, Mapping):
        return {ONLY_SIGNATURE: fn}
    if not fn or not all(isinstance(name, str) for name in fn):
        raise ValueError(
            f"fn is a dict with the keys {[*fn]}, but must name at least one function, as in "
            "{'score': score}. The state comes second."
        )
    return dict(fn)


def _examples(names: Iterable[str], usual: PyTree, own: Mapping[str, PyTree]) -> dict[str, PyTree]:
    if not isinstance(own, Mapping) or own.keys() - set(names):
        found = f"names {[*own]}" if isinstance(own, Mapping) else f"is a {type(own).__name__}"
        raise ValueError(
            f"examples {found}, but must be a dict from some of {[*names]} to batches."
        )
    return {name: foreign.plain(own.get(name, usual), "example_batch") for name in names}


def _check_quantize(quantize: str | None, calibration: Any) -> None:
    if quantize is not None:
        checks.one_of("quantize, unless it is None,", quantize, ["int8"])
        extras.require("qwix", "int8", "quantize='int8'")
    elif calibration is not None:
        raise ValueError("calibration is for quantize='int8'. Give that too, or leave it out.")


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
    with scratch_folder("export", target.parent if renames else None) as folder:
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
    """A bucket cannot rename a folder: the file without which nothing loads goes last."""
    for name in sorted(files.sizes(folder), key=lambda name: name in (MANIFEST, SAVED_MODEL)):
        files.put(target / name, folder / name)
