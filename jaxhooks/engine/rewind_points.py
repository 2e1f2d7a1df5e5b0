"""The last state that is known to be good, and the batches since, within a memory budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from jaxhooks.data.sources import Position
from jaxhooks.data.stream import Tape
from jaxhooks.devices.finite import FiniteCheck
from jaxhooks.programs.runner import Runner
from jaxhooks.programs.state import copy_to_devices
from jaxhooks.trees import bytes_a_device

SMALL_STATE_BYTES = 32 << 20  # on a device. There are at most two copies.
KEPT_BATCH_BYTES = 256 << 20  # of a source that cannot be read again
_BATCH_OVERHEAD_BYTES = 1024

# Copies are spaced at a hundred times a cautious guess of their cost.
_SECS_A_LEAF = 100 * 200e-6
_SECS_A_BYTE = 100 / 1e9
_LEAST_SECS = 1.0


@dataclass
class RewindPoint:
    step: int
    position: Position
    metrics: dict[str, Any]
    load: Callable[[], list[jax.Array]]  # leaves that may be donated
    bytes_fed: int


class RewindPoints:
    """The point is a copy on the devices, the last checkpoint or the initial state.

    A new copy is only a candidate until its step is delivered without a halt and it proves finite.
    """

    def __init__(self, runner: Runner, tape: Tape) -> None:
        self.enabled = False
        self._runner = runner
        self._tape = tape
        specs = runner.form.specs
        nbytes = bytes_a_device(specs)
        self._small = nbytes <= SMALL_STATE_BYTES
        self._every_secs = max(_LEAST_SECS, len(specs) * _SECS_A_LEAF + nbytes * _SECS_A_BYTE)
        self._next_copy: float | None = None
        self._good: RewindPoint | None = None
        self._candidate: tuple[RewindPoint, FiniteCheck] | None = None

    def set(self, load: Callable[[], list[jax.Array]], metrics: dict[str, Any]) -> None:
        """The state is good now, and `load` can make it again."""
        self._good, self._candidate = self._here(load, metrics), None

    def clear(self) -> None:
        """The state is no longer what a replay from an earlier point would give."""
        self._good = self._candidate = None
        self._next_copy = -math.inf

    def before_run(self, now: float, metrics: dict[str, Any]) -> None:
        """Copies a small state, if it is time to."""
        if not (self.enabled and self._small) or self._candidate:
            return
        if self._next_copy is None:
            self._next_copy = now + self._every_secs
        crowded = self._keeps_batches() and self._kept_bytes() > KEPT_BATCH_BYTES // 3
        if now >= self._next_copy or crowded:
            specs = self._runner.form.specs
            copy = copy_to_devices(self._runner.leaves, specs)
            point = self._here(lambda: copy_to_devices(copy, specs), metrics)
            self._candidate = point, FiniteCheck(copy, self._runner.unwatched)
            self._next_copy = now + self._every_secs

    def passed(self, step: int, metrics: dict[str, Any]) -> None:
        """No step up to `step` has halted, so what came before it can go."""
        if self._candidate and self._candidate[0].step <= step:
            (point, check), self._candidate = self._candidate, None
            if point.step == step:
                point.metrics = metrics
            if not check.spoiled():
                self._good = point
        keep_from = step + self._runner.position - self._runner.step
        if self._good and self._keeps_batches() and self._kept_bytes() <= KEPT_BATCH_BYTES:
            keep_from = min(keep_from, self._good.position.batches)
        self._tape.drop_before(keep_from)

    def latest(self) -> RewindPoint | None:
        return self._good

    def _here(self, load: Callable[[], list[jax.Array]], metrics: dict[str, Any]) -> RewindPoint:
        runner = self._runner
        position = self._tape.position(runner.position)
        return RewindPoint(runner.step, position, dict(metrics), load, runner.bytes_fed)

    def _keeps_batches(self) -> bool:
        if not self.enabled or self._tape.seekable or self._good is None:
            return False
        return self._tape.holds(self._good.position.batches)

    def _kept_bytes(self) -> int:
        assert self._good is not None
        batches = self._runner.position - self._good.position.batches
        return self._runner.bytes_fed - self._good.bytes_fed + batches * _BATCH_OVERHEAD_BYTES
