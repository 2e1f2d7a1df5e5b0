"""The batches on which an int8 export measures its ranges, and how far it has moved from floats."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import keystr

from jaxhooks.data import foreign
from jaxhooks.data.sources import Batches, Source
from jaxhooks.data.splitting import Splitting
from jaxhooks.devices.mesh import make_mesh
from jaxhooks.trees import PyTree

MOST_BATCHES = 1000
MASK = 9e3  # an unchanged output beyond it, such as -1e4 or -1e9, would swamp the norm


def batches_by_signature(calibration: Any, names: Collection[str]) -> dict[str, list[PyTree]]:
    if not isinstance(calibration, Mapping):
        return dict.fromkeys(names, _listed("calibration", calibration))
    if calibration.keys() != set(names):
        raise ValueError(
            f"calibration is a dict of {[*calibration]}, but must be a list of batches, or a dict "
            f"with such a list for each of {[*names]}. For one batch, write [batch]."
        )
    return {name: _listed(f"calibration[{name!r}]", calibration[name]) for name in names}


def _listed(name: str, batches: Batches) -> list[PyTree]:
    if batches is None:  # which a Source takes for endless
        raise TypeError(f"{name} is None. Give some typical batches for each signature.")
    mesh = make_mesh(devices=jax.local_devices()[:1])
    try:
        source = Source(batches, Splitting(mesh, PartitionSpec()))
    except TypeError as error:
        raise TypeError(f"{name} must be some batches. {error}") from None
    listed: list[PyTree] = []
    if not source.endless:
        with contextlib.closing(source.open_all()) as reader:
            some = itertools.islice(reader.iterator, MOST_BATCHES + 1)
            # Copies, since a loader may reuse its buffers.
            listed = [jax.tree.map(np.array, foreign.plain(batch)) for batch in some]
    if source.endless or len(listed) > MOST_BATCHES:
        raise ValueError(
            f"{name} has more than {MOST_BATCHES:,} batches, which is the limit. A few will do: "
            "give jh.epochs(arrays, batch_size, epochs=1), or itertools.islice(batches, 32)."
        )
    if not listed:
        raise ValueError(
            f"{name} is empty, so there are no ranges to measure. Give some typical batches. If it "
            "is an iterator, it may be used up."
        )
    return listed


def movement(
    before: Callable[[PyTree], PyTree], after: Callable[[PyTree], PyTree], batches: Sequence[PyTree]
) -> str:
    """Says in words how far each output has moved from `before` to `after`."""
    sums: dict[tuple[str, bool], np.ndarray] = defaultdict(lambda: np.zeros(2))
    for batch in batches:
        pairs = zip(
            jax.tree.leaves_with_path(before(batch)), jax.tree.leaves(after(batch)), strict=True
        )
        for (path, old), new in pairs:
            name = f"result{keystr(path)}"
            if old.dtype.kind in "biu":
                sums[name, True] += (old != new).sum(), old.size
            else:
                old, new = (x.astype(complex if x.dtype.kind == "c" else float) for x in (old, new))
                is_masked = (old == new) & (abs(old) >= MASK)
                old, new = (x[np.isfinite(old) & ~is_masked] for x in (old, new))
                sums[name, False] += np.sum(abs(old - new) ** 2), np.sum(abs(old) ** 2)
    return ", and ".join(
        f"{part / (whole or 1):.2%} of {name} has changed"
        if is_whole
        else f"{name} has moved by {np.sqrt(part / (whole or 1)):.2%} of its norm"
        for (name, is_whole), (part, whole) in sums.items()
    )
