"""The arrays of a file in the form that `flax.serialization.to_bytes` gives."""

from collections.abc import Iterator

import numpy as np
from etils import epath

from jaxhooks.checkpointing.filling import ArrayForm, Request, Stored
from jaxhooks.checkpointing.manifest import Address
from jaxhooks.errors import CheckpointError
from jaxhooks.trees import is_traced
from jaxhooks.workdir import files


def stored_by_flax(path: epath.Path) -> Stored:
    """The file's arrays and numbers. The format has no index, so all are read at once."""
    from flax.serialization import msgpack_restore

    content = files.read(path)
    try:
        tree = msgpack_restore(content)
    except (ValueError, TypeError, KeyError) as error:
        raise _refusal(path, f"{type(error).__name__}: {error!s:.100}") from error
    arrays = dict(_arrays_in(tree, ())) if isinstance(tree, dict | list | np.ndarray) else {}
    if not arrays:
        raise _refusal(path, "it holds no array")

    def read(request: Request) -> Iterator[tuple[Address, np.ndarray]]:
        return ((address, arrays[address].copy()) for address in request)  # Flax's are read-only

    forms = {address: ArrayForm(array.shape, array.dtype) for address, array in arrays.items()}
    return Stored(str(path), "file", forms, read, holds_keys=False)


def _arrays_in(node: object, address: Address) -> Iterator[tuple[Address, np.ndarray]]:
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _arrays_in(child, (*address, str(key)))
    elif is_traced(node):
        yield address, np.asarray(node)


def _refusal(path: epath.Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged, or is not a file of flax.serialization ({reason}). jaxhooks never "
        "unpickles. For another format, load it yourself and give the result as the state."
    )
