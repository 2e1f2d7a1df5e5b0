"""Keeps the processes of one job on the same checkpoint while they resume."""

import json
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxhooks.errors import CheckpointError, DamagedCheckpointError

T = TypeVar("T")

_FINE, _DAMAGED, _FAILED = range(3)


def is_chief() -> bool:
    return jax.process_index() == 0


def from_chief(steps: list[int]) -> list[int]:
    """The chief's `steps`, on every process."""
    if jax.process_count() == 1:
        return steps
    text = np.frombuffer(json.dumps(steps).encode(), np.uint8)
    size = multihost_utils.broadcast_one_to_all(np.int32(text.size))
    shared = multihost_utils.broadcast_one_to_all(np.resize(text, int(size)))
    return list(json.loads(shared.astype(np.uint8).tobytes()))


def together(action: Callable[[], T]) -> T:
    """Runs `action`. If it finds damage or fails on any process, it does so on all."""
    try:
        result = action()
    except Exception as error:
        _raise_if_worse_elsewhere(
            _DAMAGED if isinstance(error, DamagedCheckpointError) else _FAILED
        )
        raise
    _raise_if_worse_elsewhere(_FINE)
    return result


def _raise_if_worse_elsewhere(mine: int) -> None:
    if jax.process_count() == 1:
        return
    outcomes = multihost_utils.process_allgather(np.int32(mine))
    worst, where = outcomes.max(), outcomes.argmax()
    if mine < worst == _DAMAGED:
        raise DamagedCheckpointError(f"process {where} read other bytes than were saved")
    if mine < worst:
        raise CheckpointError(f"Process {where} could not read the checkpoints: see its error.")
