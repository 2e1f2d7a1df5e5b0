"""Holds the state on the devices, and dispatches steps on it without waiting."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from jaxhooks.data.block import Block, put
from jaxhooks.data.layout import Layout
from jaxhooks.devices.finite import FiniteCheck
from jaxhooks.devices.queueing import may_deadlock
from jaxhooks.devices.transfers import unguarded
from jaxhooks.programs.program import Carry, Program
from jaxhooks.programs.signature import StepCall
from jaxhooks.programs.tracing import COUNTER, StepSignature
from jaxhooks.trees import describe, is_key, is_traced, spec_of

_MOST_QUEUED = 12  # dispatches, where more may deadlock


@dataclass(slots=True)
class Leg:
    """Steps of one program that were dispatched together, or one by one."""

    program: Program
    first: int
    steps: int
    tables: list[Any]  # the packed metrics of each dispatch in turn


class Runner:
    """The device's side of a job.

    Attributes:
        step, position: the steps dispatched, and the batches that they and any rollback used up.
        unwatched: the positions of the leaves that need not be finite, since they did not begin so.
        exposed: the last step's metrics on the device, if its program exposes them.
    """

    def __init__(
        self, step: StepSignature, feed: Callable[[int], Mapping[str, Any]] | None
    ) -> None:
        self.form = step
        self.constants = step.constants.place()
        self.programs: dict[Layout, Program] = {}
        self.unwatched: set[int] = set()
        self.exposed: dict[str, jax.Array] = {}
        self.leaves: list[jax.Array] = []
        self.step = self.position = self.bytes_fed = 0
        self.is_released = False
        self._feed = feed
        self._bounds: dict[int, jax.Array] = {}
        self._backlog: deque[jax.Array] | None = deque() if may_deadlock(step.replicated) else None
        self._key = jax.jit(step.key, out_shardings=step.replicated)

    def load(self, leaves: list[jax.Array], step: int, position: int) -> None:
        self.leaves, self.step, self.position = leaves, step, position
        self._counter = self._replicate(np.asarray(step, COUNTER))
        self._healthy = self._replicate(np.asarray(True))

    def release(self) -> None:
        """Hooks may outlive the job, and must not keep its arrays alive."""
        self.leaves, self.constants, self.is_released = [], [], True

    def state(self) -> Any:
        return self.form.skeleton.fill(self.leaves)

    def leaf_names(self) -> list[str]:
        return [f"state{keystr(path)}" for path in self.form.skeleton.traced_paths]

    def check_finite(self) -> FiniteCheck:
        return FiniteCheck(self.leaves, self.unwatched)

    def trace(self, layout: Layout) -> Program:
        fed = self._feed(self.step + 1) if self._feed else {}
        for path, leaf in jax.tree.leaves_with_path(fed):
            if is_key(leaf) or not (is_traced(leaf) or isinstance(leaf, bool)):
                raise TypeError(
                    f"A hook feeds {keystr(path)} = {leaf!r}, but may feed only arrays and "
                    "numbers. Give the job a seed for random keys, and constants for anything else."
                )
        specs = jax.tree.map(lambda leaf: spec_of(leaf, self.form.replicated), fed)
        return Program(self.form, layout, specs)

    def feeds(self, program: Program, count: int) -> list[Any]:
        """What hooks feed for the next `count` steps, as each dispatch of `program` takes it."""
        if self._feed is None:
            return [{}] * (1 if program.fused else count)
        rows = [self._checked_feed(program, self.step + 1 + i) for i in range(count)]
        if program.fused:
            rows += rows[-1:] * (program.most_steps - count)
            rows = [jax.tree.map(lambda *values: np.stack(values), *rows)]
        return [jax.tree.map(put, row, program.fed_specs) for row in rows]

    def dispatch(self, block: Block, count: int, feeds: Sequence[Any]) -> Leg:
        """Starts `count` steps on the next batches, all of which are in `block`."""
        program = self.programs[block.layout]
        row, arrays = self.position - block.start, block.arrays(self.position)
        if program.fused:
            tables = self._run(program, arrays, feeds[0], self._bound(row), self._bound(count))
        elif block.layout.capacity > 1:
            tables = []
            for i, fed in enumerate(feeds):
                tables += self._run(program, arrays, fed, self._bound(row + i))
        else:
            with unguarded("host_to_device"):  # the batch may still be on the host
                tables = self._run(program, arrays, feeds[0])
        leg = Leg(program, self.step + 1, count, tables)
        self.step += count
        self.position += count
        self.bytes_fed += count * block.layout.nbytes
        return leg

    def next_call(self, block: Block) -> StepCall:
        """The next step, for a hook to run or examine by itself."""
        program, number = self.programs[block.layout], self.step + 1
        fed = jax.tree.map(put, self._checked_feed(program, number), program.fed)
        key = None
        if self.form.seed is not None:
            key = self._key(self._replicate(np.asarray(number, COUNTER)))
        batch = block.batch(self.position)
        return self.form.call(number, self.leaves, batch, self.constants, fed, key)

    def _run(self, program: Program, arrays: Any, fed: Any, *bounds: jax.Array) -> list[jax.Array]:
        counter = self._counter if program.counts_steps else None
        carry = Carry(self.leaves, counter, self._healthy if program.halts else None)
        carry, tables, self.exposed = program.compiled(carry, arrays, self.constants, fed, *bounds)
        self.leaves = carry.state
        if program.counts_steps:
            self._counter = carry.step
        if program.halts:
            self._healthy = carry.healthy
        if self._backlog is not None:
            self._backlog.append(tables[0])
            if len(self._backlog) > _MOST_QUEUED:
                self._backlog.popleft().block_until_ready()
        return tables  # type: ignore[no-any-return]

    def _checked_feed(self, program: Program, step: int) -> Any:
        fed = self._feed(step) if self._feed else {}
        found, wanted = (
            {
                keystr(path): describe(spec_of(leaf))
                for path, leaf in jax.tree.leaves_with_path(tree)
            }
            for tree in (fed, program.fed)
        )
        if found != wanted:
            raise TypeError(
                f"Hooks feed {found} for step {step}, but fed {wanted} before. "
                "Feed the same names, shapes and dtypes at every step."
            )
        return jax.tree.map(lambda leaf, spec: np.array(leaf, spec.dtype), fed, program.fed)

    def _bound(self, value: int) -> jax.Array:
        """There are few row numbers and run lengths, so each goes to the devices once."""
        if value not in self._bounds:
            self._bounds[value] = self._replicate(np.asarray(value, COUNTER))
        return self._bounds[value]

    def _replicate(self, scalar: np.ndarray) -> Any:
        return put(scalar, jax.ShapeDtypeStruct((), scalar.dtype, sharding=self.form.replicated))
