"""Reduces large arrays without making copies of them, and says which are too small for that."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxhooks.trees import total_bytes

_SMALL_BYTES = 64 << 10  # the host goes through these as quickly as it could ask the devices to
_BYTES_A_COMPILATION = 16 << 20  # and through these sooner than a program is compiled

# An array, the value that changes nothing, and the operation on two values.
Reduction = tuple[jax.Array, float, Callable[[jax.Array, jax.Array], jax.Array]]


def are_quicker_on_host(leaves: Sequence[Any]) -> list[bool]:
    """For each array or spec, whether NumPy should reduce it. Each shape would need a program."""
    counts = Counter((leaf.shape, leaf.dtype) for leaf in leaves)
    sizes = [total_bytes([leaf]) for leaf in leaves]
    return [
        size <= _SMALL_BYTES or size * counts[leaf.shape, leaf.dtype] <= _BYTES_A_COMPILATION
        for leaf, size in zip(leaves, sizes, strict=True)
    ]


def reduce_together(reductions: Sequence[Reduction]) -> Sequence[jax.Array]:
    """Each array reduced to one number, in a single pass. The arrays must have one shape.

    On a CPU, XLA fuses such a pass over two or more arrays with the operations that make them. A
    lone reduction first writes out its operand, and takes ten times as long. The pass takes the
    elements one by one, so it is too inexact for long sums of floats.
    """
    arrays = [array for array, _, _ in reductions]
    neutrals = [np.array(neutral, array.dtype) for array, neutral, _ in reductions]
    operations = [operation for _, _, operation in reductions]

    def combine(left: Sequence[jax.Array], right: Sequence[jax.Array]) -> list[jax.Array]:
        return [operation(a, b) for operation, a, b in zip(operations, left, right, strict=True)]

    reduced: Sequence[jax.Array] = lax.reduce(arrays, neutrals, combine, range(arrays[0].ndim))
    return reduced
