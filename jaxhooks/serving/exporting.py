"""Writes a model as a directory that `load_export` can run."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from jaxhooks import checks
from jaxhooks.serving.export_files import ASSETS, MANIFEST, TEXT, Contents, write_contents
from jaxhooks.serving.tracing import portable_program
from jaxhooks.workdir import files
from jaxhooks.workdir.paths import resolve_path

PathLike = str | os.PathLike[str]


def export(
    fn: Callable[[Any, Any], Any],
    state: Any,
    example_batch: Any,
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
    program, named = portable_program(fn, state, example_batch)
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
    remote = files.is_remote(target)
    if not remote:
        target = target.resolve()  # a link to an empty folder cannot be renamed over
        target.parent.mkdir(parents=True, exist_ok=True)
    beside = None if remote else target.parent
    with tempfile.TemporaryDirectory(prefix=".export-", dir=beside) as private:
        folder = epath.Path(private) / "export"  # unlike `private`, readable by other users
        folder.mkdir()
        yield folder
        _refuse_to_overwrite(target)
        if remote:
            _upload(folder, target)
        else:
            files.sync_tree(folder)
            os.rename(folder, target)  # fails if another export has just got there
            files.sync(target.parent)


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
