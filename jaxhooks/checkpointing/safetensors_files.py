"""Reads and writes safetensors: one file, or a folder of shards with their index."""

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from jaxhooks import checks, extras
from jaxhooks.checkpointing.filling import Rename, Request, Stored, renamed
from jaxhooks.checkpointing.manifest import Address
from jaxhooks.cluster.peers import compile_alike, joined
from jaxhooks.errors import CheckpointError
from jaxhooks.trees import PyTree, as_numbers, is_traced, leaf_names, slash_name, some_of, spec_of
from jaxhooks.workdir import documents, files
from jaxhooks.workdir.paths import PathLike, resolve_file, resolve_path

SUFFIX, _INDEX = ".safetensors", ".safetensors.index.json"
_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
}


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    file: Path


def weights_at(path: PathLike) -> epath.Path | None:
    """The safetensors file or index that `path` is or holds. None for any other workdir."""
    place = resolve_file(path, "workdir")
    if place.name.endswith((SUFFIX, _INDEX)) and not os.path.isdir(place):
        return place
    if files.exists(resolve_path(path) / "checkpoints"):
        return None
    names = files.file_names(place)
    found = [n for n in names if n.endswith(_INDEX)] or [n for n in names if n.endswith(SUFFIX)]
    if len(found) > 1:
        raise ValueError(
            f"{place} holds {some_of(found)}, and no one index says which make a model. Name the "
            f"file that you mean, or put the shards' model{_INDEX} beside them."
        )
    return place / found[0] if found else None


@contextlib.contextmanager
def opened(path: epath.Path) -> Iterator[Stored]:
    """The tensors of a file, or of an index's shards. Those in a bucket are downloaded first."""
    extras.require("safetensors", "safetensors", f"Reading {path}")
    if not files.exists(path):
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    tensors: dict[Address, _Tensor] = {}
    with contextlib.ExitStack() as stack:
        for shard, names in (_shards(path) if path.name.endswith(_INDEX) else {path: None}).items():
            with _as_damage(shard, names):
                local = stack.enter_context(_on_this_machine(shard))
                tensors |= _header(local, names)

        def read(request: Request) -> Iterator[tuple[Address, np.ndarray]]:
            by_file = defaultdict(list)
            for address in request:
                by_file[tensors[address].file].append(address)
            for local, wanted in by_file.items():
                with _open(local) as file:
                    yield from ((at, _read(file, at, tensors[at], path)) for at in wanted)

        yield Stored(str(path), "file", tensors, read, holds_keys=False)


def _shards(index: epath.Path) -> dict[epath.Path, list[str]]:
    shards = defaultdict(list)
    try:
        for name, file in documents.parse(documents.read_content(index))["weight_map"].items():
            if not file or os.path.basename(file) != file:
                raise ValueError(f"it puts {name!r} in {file!r}, which is no file beside it")
            shards[index.parent / file].append(name)
    except (documents.DamagedDocument, KeyError, TypeError, ValueError, AttributeError) as error:
        why = "it has no weight_map" if isinstance(error, KeyError) else error
        raise CheckpointError(f"The index {index} is damaged: {why}. Get a new copy.") from None
    return shards


def _header(local: Path, names: list[str] | None) -> dict[Address, _Tensor]:
    with _open(local) as file:
        if lacking := set(names or ()).difference(file.keys()):
            raise CheckpointError(f"it lacks {some_of(sorted(lacking))}")
        views = {name: file.get_slice(name) for name in names or file.keys()}
        return {
            tuple(name.split("/")): _Tensor(
                tuple(view.get_shape()), _DTYPES.get(view.get_dtype(), view.get_dtype()), local
            )
            for name, view in views.items()
        }


def _read(file: Any, address: Address, tensor: _Tensor, path: epath.Path) -> np.ndarray:
    name = "/".join(address)
    if tensor.dtype not in _DTYPES.values():
        raise ValueError(
            f"The tensor {name!r} in {path} is {tensor.dtype}, which the safetensors library "
            "cannot give to NumPy. Use weights of 16 bits or more, or integers."
        )
    with _as_damage(path, [name]):
        return np.asarray(file.get_tensor(name))


def _open(local: Path) -> Any:
    import safetensors

    # Mapped, the file would count as the process's memory: a second copy.
    return safetensors.safe_open(local, "numpy", backend="pread")


@contextlib.contextmanager
def _as_damage(path: epath.Path, names: list[str] | None) -> Iterator[None]:
    import safetensors

    try:
        yield
    except (safetensors.SafetensorError, CheckpointError, FileNotFoundError) as error:
        state = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({error})"
        lost = names or _cut_off(path)
        which = f"the tensors {some_of(lost)}" if lost else "its tensors"
        raise CheckpointError(
            f"{path} is {state}, so {which} cannot be read. Get a new copy, as after a download "
            "that was cut short."
        ) from None


def _cut_off(path: epath.Path) -> list[str]:
    """The tensors that end beyond the file's end, if its header tells. The library does not."""
    with contextlib.suppress(Exception), files.system_of(path).open(path) as file:
        documents.check_size(length := int.from_bytes(file.read(8), "little"))
        header, room = documents.parse(file.read(length)), files.size(path) - 8 - length
        return [name for name, at in header.items() if at.get("data_offsets", (0, 0))[1] > room]
    return []


@contextlib.contextmanager
def _on_this_machine(path: epath.Path) -> Iterator[Path]:
    if "://" not in str(path):
        yield Path(path)
        return
    with tempfile.NamedTemporaryFile(prefix="jaxhooks-") as copy:
        copy.write(files.read(path))
        copy.flush()
        yield Path(copy.name)


def save_safetensors(tree: PyTree, path: PathLike, rename: Rename | None = None) -> None:
    """Writes the arrays of `tree` as one safetensors file, whole or not at all.

    A tensor's name is its leaf's path joined with slashes. `rename` maps that to the name in the
    file, or to None to leave the leaf out. Tied weights are written under each of their names.
    With several processes all must call it, and the first writes.

    Examples:
        >>> jh.save_safetensors({"head": {"w": jnp.ones(2)}}, "model.safetensors")
        >>> jh.restore("model.safetensors", {"head": {"w": jnp.zeros(2)}})["head"]["w"].tolist()
        [1.0, 1.0]
    """
    extras.require("safetensors", "safetensors", "save_safetensors")
    target = resolve_file(path, "path")
    if not target.name.endswith(SUFFIX):
        raise ValueError(f"path is {str(target)!r}, but must end in {SUFFIX}, as readers expect.")
    if rename is not None:
        checks.function("rename", rename)
    leaves = _by_name(tree, rename)
    compile_alike()
    with joined() as peers:
        # One by one, since only the chief keeps them.
        arrays = ((name, _on_host(name, leaf)) for name, leaf in leaves.items())
        tensors = {name: array for name, array in arrays if peers.is_chief}
        if peers.is_chief:
            _write(tensors, target)
        peers.exchange(None)


def _by_name(tree: PyTree, rename: Rename | None) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    owners: dict[str, str] = {}
    firsts = leaf_names(tree)
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not is_traced(leaf) or (name := renamed(rename, ours := slash_name(path))) is None:
            continue
        if name in ("", "__metadata__"):
            raise ValueError(f"A tensor cannot be named {name!r}. Put it in a dict, or rename it.")
        if name in leaves and (leaves[name] is not leaf or firsts[owners[name]] != firsts[ours]):
            raise ValueError(
                f"{owners[name]!r} and {ours!r} would both be the tensor {name!r}. "
                "Have rename give each its own name, or None to leave one out."
            )
        leaves[name], owners[name] = leaf, ours
    if not leaves:
        raise ValueError(f"There is no array to write in this {type(tree).__name__}.")
    return leaves


def _on_host(name: str, leaf: Any) -> np.ndarray:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(f"{name!r} has a shape but no values. Give arrays.")
    dtype = spec_of(leaf).dtype if type(leaf) in (int, float) else None
    leaf = as_numbers(leaf)
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        leaf = multihost_utils.process_allgather(leaf, tiled=True)
    # The library writes an array's memory as it lies, whatever its strides.
    array = np.asarray(jax.device_get(leaf), dtype, order="C")
    if array.dtype.name not in _DTYPES.values() and "float8" not in array.dtype.name:
        raise TypeError(f"{name!r} is {array.dtype}, which safetensors cannot hold. Cast it.")
    return array


def _write(tensors: dict[str, np.ndarray], target: epath.Path) -> None:
    from safetensors import SafetensorError, numpy as library

    metadata = {"format": "pt"}  # `transformers` asks for it
    try:
        if "://" in str(target):
            files.write(target, library.save(tensors, metadata))
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        library.save_file(tensors, target, metadata)
    except SafetensorError as error:
        raise OSError(f"Could not write {target}: {error}") from None
    os.chmod(target, os.stat(target.parent).st_mode & 0o664)  # the library's is for its owner alone
