"""A step as a flat list of operations, whose values are computed when they are asked for."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxhooks.debug.sites import Site
from jaxhooks.trees import bytes_a_device

# Of each device's memory, for values that may be asked for next. Others are computed again.
SPARE_BYTES = 256 * 2**20


@dataclass(frozen=True, eq=False, slots=True)
class Given:
    """An argument of the step, such as `batch['image']`, or with no name a constant in it."""

    array: Any
    name: str | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    number: int  # its place on the tape
    name: str | None  # None if it only moves values in or out of a loop or a shard_map
    fn: Callable[..., Sequence[Any]]
    inputs: Sequence["Value"]
    site: Site
    per_shard: bool  # whether its arrays have a leading axis over the shards of a shard_map


@dataclass(frozen=True, slots=True)
class Computed:
    operation: Operation
    position: int


Value = Given | Computed


class Tape:
    """Operations in the order of the program. `tick` is called often, and may raise to give up."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self.operations: list[Operation] = []
        self.tick = tick
        self._spare: OrderedDict[Operation, Sequence[Any]] = OrderedDict()
        self._spare_bytes = 0

    def run(self, operation: Operation, arrays: Sequence[Any]) -> Sequence[Any]:
        self.tick()
        # A queue of operations would hold all of their results at once.
        results: Sequence[Any] = jax.block_until_ready(operation.fn(*arrays))
        return results

    def read(self, values: Sequence[Value]) -> list[Any]:
        """The arrays of `values`. Only the operations that lead to them are run."""
        missing, uses = self._plan(values)
        live = {operation: self._spare[operation] for operation in uses.keys() - missing}

        def array_of(value: Value) -> Any:
            if isinstance(value, Given):
                return value.array
            array = live[value.operation][value.position]
            uses[value.operation] -= 1
            if not uses[value.operation]:
                del live[value.operation]
            return array

        for operation in sorted(missing, key=lambda operation: operation.number):
            live[operation] = self.run(operation, [array_of(v) for v in operation.inputs])
            self._keep(operation, live[operation])
        return [array_of(value) for value in values]

    def _plan(self, values: Sequence[Value]) -> tuple[set[Operation], Counter[Operation]]:
        """The operations to run, and how often the results of each operation will be used."""
        missing: set[Operation] = set()
        uses: Counter[Operation] = Counter()
        pending = list(values)
        while pending:
            value = pending.pop()
            if isinstance(value, Computed):
                uses[value.operation] += 1
                if value.operation not in self._spare and value.operation not in missing:
                    missing.add(value.operation)
                    pending += value.operation.inputs
        return missing, uses

    def _keep(self, operation: Operation, results: Sequence[Any]) -> None:
        # The newest stay, since the search goes on backwards from them.
        self._spare[operation] = results
        self._spare_bytes += bytes_a_device(results)
        while self._spare_bytes > SPARE_BYTES:
            self._spare_bytes -= bytes_a_device(self._spare.popitem(last=False)[1])
