"""The rows of a batch: what `predict` splits into examples, and `export` leaves free."""

from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from jaxhooks.trees import is_traced


def count_rows(batch: Any) -> int:
    """The length of axis 0, which all of the batch's arrays but the scalars share."""
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(batch):
        if not is_traced(leaf):
            raise TypeError(
                f"batch{keystr(path)} is {leaf!r:.60}, but must be an array of numbers. "
                "Encode it as numbers, or leave it out."
            )
        if np.ndim(leaf):
            lengths[leaf.shape[0]] = path
    if len(lengths) > 1:
        found = " and ".join(f"batch{keystr(path)} has {rows}" for rows, path in lengths.items())
        raise ValueError(f"A batch's arrays must have equally many rows, but {found}.")
    if not lengths:
        raise ValueError(
            f"A batch must hold an array with a row for each example, but is {batch!r:.60}."
        )
    return int(next(iter(lengths)))
