"""Reads safetensors: one file, or a folder of shards with their index."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from jaxhooks import extras
from jaxhooks.checkpointing.filling import Request, Stored
from jaxhooks.checkpointing.manifest import Address
from jaxhooks.checkpointing.safetensors_drafts import CODES
from jaxhooks.checkpointing.safetensors_shards import files_of, require_all_shards
from jaxhooks.errors import CheckpointError
from jaxhooks.escaping import some_of
from jaxhooks.workdir import documents, files
from jaxhooks.workdir.scratch import scratch_folder

_LFS_POINTER = b"version https://git-lfs"
_DTYPES = {code: name for name, code in CODES.items() if "float8" not in name}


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
