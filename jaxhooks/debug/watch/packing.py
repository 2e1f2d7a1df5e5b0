"""Watched values as plain bytes, for dumps and for the wire. Unpacking runs no code."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxhooks.debug.summary import COUNTS, STATISTICS, NumericSummary

Value = np.ndarray | NumericSummary


class Packed(NamedTuple):
    """`data` is an array's elements in row-major order, or a summary's fields as float64."""

    dtype: str
    shape: Sequence[int]
    summary: bool
    data: bytes


def pack(value: Value) -> Packed:
    if isinstance(value, NumericSummary):
        fields = np.array([getattr(value, name) for name in COUNTS + STATISTICS], np.float64)
        return Packed(value.dtype.name, value.shape, True, fields.tobytes())
    return Packed(value.dtype.name, value.shape, False, value.tobytes())


def unpack(packed: Packed) -> Value:
    """Raises `ValueError` if the parts do not fit together."""
    dtype, shape = dtype_named(packed.dtype), tuple(packed.shape)
    if not packed.summary:
        return np.frombuffer(packed.data, dtype).reshape(shape).copy()
    fields = dict(zip(COUNTS + STATISTICS, np.frombuffer(packed.data).tolist(), strict=True))
    if not all(math.isfinite(fields[name]) for name in COUNTS):
        raise ValueError(f"The counts of a summary are not finite: {fields}.")
    counts = {name: int(fields[name]) for name in COUNTS}
    return NumericSummary(**fields | counts, dtype=dtype, shape=shape)


def dtype_named(name: str) -> np.dtype[Any]:
    # np.dtype would also parse a description of records or of Python objects.
    with contextlib.suppress(TypeError):
        if name == "bool" or (name.isidentifier() and jnp.issubdtype(np.dtype(name), np.number)):
            return np.dtype(name)
    raise ValueError(f"{name[:40]!r} is not the name of a numeric dtype.")
