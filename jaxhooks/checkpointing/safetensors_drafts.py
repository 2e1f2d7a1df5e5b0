"""Writes safetensors files one tensor at a time. The library needs all of a file's in memory.

A file is the length of its header, the header in JSON, and the tensors' bytes with no gaps. The
header is known last, so room is left for it, and what remains of that is filled with spaces.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np
from etils import epath

from jaxhooks.workdir import files

CODES = {
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
_METADATA = {"writer": "jaxhooks", "format": "pt"}  # `transformers` asks for the format
_HEADER_START = b'{"__metadata__":{"writer":"jaxhooks"'
_INDEX_START = b'{\n  "metadata": {\n    "writer": "jaxhooks"'
_LENGTH_BYTES = 8
_ALIGNMENT = 8  # PyTorch cannot map a tensor that does not begin at a multiple of its item's size
_ENTRY_BYTES = 256  # the most that a dtype, NumPy's longest shape and two offsets take


class Drafts:
    """The local files of one save, each filled up to `most_bytes` before the next is begun.

    Attributes:
        names: by each file so far, the names of its tensors.
        total_bytes: of all tensors so far.
    """

    def __init__(self, folder: epath.Path, names: Sequence[str], most_bytes: float) -> None:
        self._folder = folder
        self._most_bytes = most_bytes
        self._header_bytes = sum(map(_entry_bytes, names))  # for the tensors that are to come
        self._file: _File | None = None
        self.names: dict[epath.Path, list[str]] = {}
        self.total_bytes = 0

    def add(self, name: str, array: np.ndarray) -> None:
        if self._file and self._file.tensor_bytes + array.nbytes > self._most_bytes:
            self.finish()
        if self._file is None:
            self._file = _File(self._folder / str(len(self.names)), self._header_bytes)
            self.names[self._file.path] = []
        self._file.add(name, array)
        self.names[self._file.path].append(name)
        self._header_bytes -= _entry_bytes(name)
        self.total_bytes += array.nbytes

    def finish(self) -> None:
        """Completes the file that is being written."""
        if self._file:
            self._file.finish()
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def index(self, file_names: Iterable[str]) -> bytes:
        """The index that `transformers` reads, for the drafts under those names."""
        shards = zip(file_names, self.names.values(), strict=True)
        index = {
            "metadata": {"writer": "jaxhooks", "total_size": self.total_bytes},
            "weight_map": {name: file for file, names in shards for name in names},
        }
        return json.dumps(index, indent=2).encode() + b"\n"


def is_ours(path: epath.Path) -> bool:
    """Whether `save_safetensors` has written that safetensors file or index."""
    try:
        start = files.first_bytes(path, _LENGTH_BYTES + len(_INDEX_START))
    except FileNotFoundError:  # another save has just removed it, or it is a link to nowhere
        return not os.path.islink(path)
    return start.startswith(_INDEX_START) or start.startswith(_HEADER_START, _LENGTH_BYTES)


class _File:
    """One safetensors file while it is written.

    A tensor whose size would misalign the next waits in a temporary file. Those go last, the widest
    dtypes first.
    """

    def __init__(self, path: epath.Path, header_bytes: int) -> None:
        self.path = path
        self.tensor_bytes = 0
        self._room = -(-(header_bytes + _ENTRY_BYTES) // _ALIGNMENT) * _ALIGNMENT
        self._parts: dict[int, IO[bytes]] = {_ALIGNMENT: open(path, "wb")}  # noqa: SIM115
        self._parts[_ALIGNMENT].seek(_LENGTH_BYTES + self._room)
        self._entries: list[tuple[int, str, dict[str, Any], int]] = []

    def add(self, name: str, array: np.ndarray) -> None:
        part = array.itemsize if array.nbytes % _ALIGNMENT else _ALIGNMENT
        if part not in self._parts:
            self._parts[part] = tempfile.TemporaryFile(dir=self.path.parent)  # noqa: SIM115
        self._parts[part].write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        form = {"dtype": CODES[array.dtype.name], "shape": array.shape}
        self._entries.append((part, name, form, array.nbytes))
        self.tensor_bytes += array.nbytes

    def finish(self) -> None:
        file, *waiting = (self._parts[part] for part in sorted(self._parts, reverse=True))
        for part in waiting:
            part.seek(0)
            shutil.copyfileobj(part, file)
        header: dict[str, Any] = {"__metadata__": _METADATA}
        offset = 0
        for _, name, form, size in sorted(self._entries, key=lambda entry: -entry[0]):
            header[name] = form | {"data_offsets": [offset, offset + size]}
            offset += size
        text = json.dumps(header, separators=(",", ":")).encode()
        assert len(text) <= self._room
        file.seek(0)
        file.write(self._room.to_bytes(_LENGTH_BYTES, "little") + text.ljust(self._room))

    def close(self) -> None:
        for part in self._parts.values():
            part.close()


def _entry_bytes(name: str) -> int:
    return len(json.dumps(name)) + _ENTRY_BYTES
