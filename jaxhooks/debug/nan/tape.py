"""A step as a flat list of operations, whose values are computed when they are asked for.

One operation at a time, a step would take far more memory than its compiled program, which stores
few of its values. So a tape has only so much room. It defers large values that are cheap to
compute, and when it is full, it drops values and computes them again.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxhooks.debug.nan.deferred import Deferred, fused
from jaxhooks.devices.transfers import is_offloaded
from jaxhooks.jaxprs.cost import working_bytes
from jaxhooks.jaxprs.primitives import ELEMENTWISE
from jaxhooks.jaxprs.sites import Site
from jaxhooks.trees import TreeDef, bytes_a_device

# A tape with no stated room keeps values for later reads while it holds less than this.
_SPARE_BYTES = 256 * 2**20
_LARGE_SHARE = 1 / 16  # of the room
_MOST_FUSED = 64  # operations and arrays in one deferred value
_MOST_PASSES = 8  # over the operations of one read, before the room counts as too small

# XLA fuses these into the operation that uses their result.
_CHEAP = {
    *ELEMENTWISE,
    *("neg", "abs", "sign", "max", "min", "clamp", "tanh", "logistic", "erf", "erfc", "select_n"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "is_finite", "iota"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "pad", "concatenate"),
    *("stop_gradient", "copy", "name", "reduce_precision", "sharding_constraint"),
}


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
    nbytes: int  # about the size of its results, over all devices


@dataclass(frozen=True, slots=True)
class Computed:
    operation: Operation
    position: int


Value = Given | Computed


def makers(values: Iterable[Value]) -> list[Operation]:
    return [value.operation for value in values if isinstance(value, Computed)]


class _Store:
    """The results that a tape holds. Deferred ones share arrays, each of which counts once.

    Attributes:
        nbytes: what they take of each device. The step's own arguments do not count.
    """

    def __init__(self) -> None:
        self.results: dict[Operation, Sequence[Any]] = {}
        self.nbytes = 0
        self._holders: Counter[int] = Counter()  # by the id of an array

    def arrays_in(self, tree: Any) -> list[Any]:
        """Those of its arrays that `tree` holds, each once."""
        return [*{id(x): x for x in jax.tree.leaves(tree) if id(x) in self._holders}.values()]

    def add(self, operation: Operation, results: Sequence[Any]) -> None:
        self.results[operation] = results
        for array in results:
            if not isinstance(array, Deferred) and id(array) not in self._holders:
                self._holders[id(array)] = 0
                self.nbytes += bytes_a_device([array])
        self._holders.update(map(id, self.arrays_in(results)))

    def drop(self, operation: Operation) -> None:
        for array in self.arrays_in(self.results.pop(operation)):
            self._holders[id(array)] -= 1
            if not self._holders[id(array)]:
                del self._holders[id(array)]
                self.nbytes -= bytes_a_device([array])


class Tape:
    """Operations in the order of the program. `tick` is called often, and may raise to give up.

    `room` is how many bytes of each device it may take. With None, it stores every value that it
    computes until that value's last use. All processes must give the same room, since they must
    run the same programs.
    """

    def __init__(self, tick: Callable[[], None], room: int | None = None) -> None:
        self.operations: list[Operation] = []
        self._tick = tick
        self._room = room
        self._large_bytes = float("inf") if room is None else room * _LARGE_SHARE
        self._store = _Store()
        self._asked: list[Operation] = []  # by the last read, whose caller may hold their results
        self._uses: Counter[Operation] = Counter()  # by that caller and by the queued operations
        self._spare: dict[Operation, None] = {}  # stored with no use, the most recently used last
        self._dropped: set[Operation] = set()  # for lack of room, though they have a use
        self._queue: list[int] = []  # a heap of operations' numbers

    def read(self, values: Sequence[Value]) -> list[Any]:
        """The arrays of `values`, which may be deferred. Only what leads to them is computed."""
        self._release(self._asked)
        self._asked = makers(values)
        self._require(self._asked)
        most_runs = _MOST_PASSES * len(self._queue)
        runs = 0
        while self._queue:
            self._take_next()
            runs += 1
            if runs > most_runs and self._room is not None:
                self._room += self._room // 4 + 1
                runs = 0
        return [self._array_of(value) for value in values]

    def run(self, operation: Operation, arrays: Sequence[Any]) -> Sequence[Any]:
        """The results of `operation` for these inputs, which need not be its own."""
        self._tick()
        is_large = self._is_large(operation, arrays)
        if is_large and operation.name in _CHEAP:
            (result,) = fused(operation.fn).eval_shape(*arrays)
            return [Deferred(tuple(arrays), operation.fn, result.shape, result.dtype)]
        is_plain = not any(isinstance(x, Deferred) or is_offloaded(x) for x in arrays)
        if is_plain and not is_large:
            self._make_room(operation.nbytes, operation)
            results: Sequence[Any] = jax.block_until_ready(operation.fn(*arrays))
            return results
        return self._run_fused(operation, arrays)

    def drop_spare_values(self) -> None:
        """Makes room for work on what the last read has returned."""
        while self._spare:
            self._drop_oldest_spare()

    # Computing

    def _take_next(self) -> None:
        operation = self.operations[self._queue[0]]
        sources = makers(operation.inputs)
        missing = [source.number for source in sources if source in self._dropped]
        if missing:
            # Earlier values mostly lie on the way to these, and are needed after them.
            self._compute_again([each for each in self._dropped if each.number <= max(missing)])
            return
        heapq.heappop(self._queue)
        arrays = [self._array_of(value) for value in operation.inputs]
        results = self.run(operation, arrays)
        if results and isinstance(results[0], Deferred) and not self._is_light(results[0]):
            results = self._run_fused(operation, arrays)
        self._store.add(operation, results)
        self._release(sources)

    def _run_fused(self, operation: Operation, arrays: Sequence[Any]) -> Sequence[Any]:
        program = fused(operation.fn)
        self._make_room(working_bytes(program.lower(*arrays).compile()), operation)
        # A queue of programs would hold all of their results at once.
        results: Sequence[Any] = jax.block_until_ready(program(*arrays))
        return results

    def _is_large(self, operation: Operation, arrays: Sequence[Any]) -> bool:
        return max([operation.nbytes, *(x.nbytes for x in arrays)]) > self._large_bytes

    def _is_light(self, value: Deferred) -> bool:
        """Whether it keeps hardly more alive than it would take itself, and is quickly compiled."""
        kept = sum(array.nbytes for array in self._store.arrays_in(value))
        structure: TreeDef = jax.tree.structure(value)
        return kept <= 1.25 * value.nbytes and structure.num_nodes <= _MOST_FUSED

    def _array_of(self, value: Value) -> Any:
        if isinstance(value, Given):
            return value.array
        return self._store.results[value.operation][value.position]

    # Keeping track of uses

    def _require(self, operations: Iterable[Operation]) -> None:
        """Counts a use of each, and queues those that are not at hand."""
        pending = list(operations)
        while pending:
            operation = pending.pop()
            self._uses[operation] += 1
            if operation in self._spare:
                del self._spare[operation]
            elif self._uses[operation] == 1:
                heapq.heappush(self._queue, operation.number)
                pending += makers(operation.inputs)

    def _release(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            self._uses[operation] -= 1
            if not self._uses[operation]:
                self._spare[operation] = None

    def _compute_again(self, operations: Collection[Operation]) -> None:
        self._dropped.difference_update(operations)
        for operation in operations:
            heapq.heappush(self._queue, operation.number)
            self._require(makers(operation.inputs))

    # Making room

    def _make_room(self, nbytes: int, operation: Operation) -> None:
        """Drops values until `operation` has `nbytes` to work in, if that can be done."""
        store = self._store
        limit = (_SPARE_BYTES if self._room is None else self._room) - nbytes
        while self._spare and store.nbytes > limit:
            self._drop_oldest_spare()
        if self._room is None or store.nbytes <= limit:
            return
        # The earliest values go first: they are the cheapest to compute again, and a backward pass
        # needs them last. Those of later operations stay, or the read might never end.
        kept = {*makers(operation.inputs), *self._asked}
        earlier = [each for each in store.results if each.number < operation.number]
        for each in sorted(earlier, key=lambda each: each.number):
            if store.nbytes > limit and each not in kept:
                store.drop(each)
                self._dropped.add(each)
        self._room = max(self._room, store.nbytes + nbytes)  # which is now taken in any case

    def _drop_oldest_spare(self) -> None:
        oldest = next(iter(self._spare))
        del self._spare[oldest]
        self._store.drop(oldest)
