"""Reads and writes safetensors: one file, or a folder of shards with their index."""

import contextlib
import os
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
from jaxhooks.checkpointing.safetensors_shards import (
    SUFFIX,
    files_of,
    refuse_to_write_beside_shards,
    require_all_shards,
)
from jaxhooks.cluster.peers import compile_alike, joined
from jaxhooks.errors import CheckpointError
from jaxhooks.escaping import some_of
from jaxhooks.refs import values_of
from jaxhooks.trees import PyTree, as_numbers, is_traced, leaf_names, slash_name, spec_of
from jaxhooks.workdir import documents, files
from jaxhooks.workdir.paths import PathLike, resolve_file
from jaxhooks.workdir.scratch import scratch_folder

_LFS_POINTER = b"version https://git-lfs"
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


@contextlib.contextmanager
def opened(path: epath.Path, *, whole: bool) -> Iterator[Stored]:
    """The tensors of a file, or of an index's shards. Those in a bucket are downloaded first.

    With `whole`, only some of a model's shards are refused.
    """
    extras.require("safetensors", "safetensors", f"Reading {path}")
    if not files.exists(path):
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    if whole:
        require_all_shards(path)
    tensors: dict[Address, _Tensor] = {}
    with contextlib.ExitStack() as stack:
        for shard, names in files_of(path).items():
            with _as_damage(shard, names):
                local = stack.enter_context(_on_this_machine(shard))
                held = _header(local, names)
            # An index may omit tensors. Where two shards have one, the index says which counts.
            listed = set(names)
            tensors |= {
                address: tensor
                for address, tensor in held.items()
                if "/".join(address) in listed or address not in tensors
            }

        def read(request: Request) -> Iterator[tuple[Address, np.ndarray]]:
            by_file = defaultdict(list)
            for address in request:
                by_file[tensors[address].file].append(address)
            for local, wanted in by_file.items():
                with _open(local) as file:
                    yield from ((at, _read(file, at, tensors[at], path)) for at in wanted)

        yield Stored(str(path), "file", tensors, read, holds_keys=False)


def _header(local: Path, names: list[str]) -> dict[Address, _Tensor]:
    with _open(local) as file:
        lacking = set(names).difference(file.keys())
        if lacking:
            raise CheckpointError(f"it lacks {some_of(sorted(lacking))}")
        views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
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
def _as_damage(path: epath.Path, names: list[str]) -> Iterator[None]:
    import safetensors

    try:
        yield
    except (safetensors.SafetensorError, CheckpointError, FileNotFoundError) as error:
        if _is_lfs_pointer(path):
            raise CheckpointError(
                f"{path} is a Git LFS pointer, and not the weights. Fetch them with `git lfs pull`."
            ) from None
        state = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({error})"
        lost = names or _cut_off(path)
        which = f"the tensors {some_of(lost)}" if lost else "its tensors"
        raise CheckpointError(
            f"{path} is {state}, so {which} cannot be read. Get a new copy, as after a download "
            "that was cut short."
        ) from None


def _is_lfs_pointer(path: epath.Path) -> bool:
    with contextlib.suppress(OSError), files.system_of(path).open(path) as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER
    return False


def _cut_off(path: epath.Path) -> list[str]:
    """The tensors that end beyond the file's end, if its header tells. The library does not."""
    with contextlib.suppress(Exception), files.system_of(path).open(path) as file:
        length = int.from_bytes(file.read(8), "little")
        documents.check_size(length)
        header = documents.parse(file.read(length))
        room = files.size(path) - 8 - length
        return [name for name, at in header.items() if at.get("data_offsets", (0, 0))[1] > room]
    return []


@contextlib.contextmanager
def _on_this_machine(path: epath.Path) -> Iterator[Path]:
    if "://" not in str(path):
        yield Path(path)
        return
    with scratch_folder("safetensors") as folder:
        (folder / path.name).write_bytes(files.read(path))
        yield Path(folder / path.name)


def save_safetensors(tree: PyTree, path: PathLike, rename: Rename | None = None) -> None:
    """Writes the arrays of `tree` as one safetensors file, whole or not at all.

    A tensor's name is its leaf's path joined with slashes. `rename` maps that to the name in the
    file, or to None to leave the leaf out. Tied weights are written under each of their names.
    With several processes all must call it, and the first writes. A folder that holds shards of the
    same name is refused.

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
    leaves = _by_name(values_of(tree), rename)
    refuse_to_write_beside_shards(target)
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
        if not is_traced(leaf):
            continue
        ours = slash_name(path)
        name = renamed(rename, ours)
        if name is None:
            continue
        if name in ("", "__metadata__"):
            raise ValueError(f"A tensor cannot be named {name!r}. Put it in a dict, or rename it.")
        if name in leaves and (leaves[name] is not leaf or firsts[owners[name]] != firsts[ours]):
            raise ValueError(
                f"{owners[name]!r} and {ours!r} would both be the tensor {name!r}. "
                "Have rename give each its own name, or None to leave one out."
            )
        leaves[name] = leaf
        owners[name] = ours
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
        # The library's own temporary file would outlast a kill.
        with scratch_folder("safetensors", target.parent) as folder:
            draft = folder / "draft"
            library.save_file(tensors, draft, metadata)
            mode = os.stat(target.parent).st_mode & 0o664  # the library's is for its owner alone
            os.chmod(draft, mode)
            files.sync(draft)
            files.move_file(draft, target)
    except SafetensorError as error:
        raise OSError(f"Could not write {target}: {error}") from None
