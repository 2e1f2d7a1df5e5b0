"""Holds the state on the devices, and dispatches steps on it without waiting.

Training, replay, evaluation and prediction all go through it."""

import cmath
import contextlib
import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhooks.cluster.peers import Peers
from jaxhooks.data.blocks import Block
from jaxhooks.devices.finite import FiniteCheck
from jaxhooks.devices.host_copy import kept_on_host
from jaxhooks.devices.transfers import (
    HostOrDevice,
    copy_to_devices,
    may_deadlock,
    moving_data,
    put,
    send_to_host,
    to_devices,
    unguarded,
)
from jaxhooks.errors import PeerError
from jaxhooks.programs.callbacks import CallbackError
from jaxhooks.programs.metrics import SKIPPED, Metrics
from jaxhooks.programs.program import ProgramCache, StepProgram
from jaxhooks.programs.strategies import Carry
from jaxhooks.programs.tracing import COUNTER, StepCall, StepSignature, TracedStep
from jaxhooks.trees import Leaves, PyTree, is_key, spec_of

_NO_STEPS = np.zeros(0, np.int64)
_MOST_CHANGED_NUMBERS = 64
_MOST_QUEUED = 12  # dispatches, where more may deadlock


@dataclass(slots=True)
class FinishedRun:
    """A run's metrics on the host, up to the step that halted, if one did."""

    first: int
    last: int
    metrics: dict[str, np.ndarray]
    skipped: np.ndarray
    batch_sizes: tuple[int, ...]
    halted_by: list[str]

    def metrics_at(self, step: int) -> dict[str, Any]:
        return {name: values[step - self.first] for name, values in self.metrics.items()}


class RunInFlight:
    """Steps that were dispatched and not yet read.

    Attributes:
        program: that of its first step. Later steps may have others, whose metrics are alike.
        began: on the job's clock.
        nbytes, metric_bytes: of the batches and the tables that it keeps alive.
    """

    __slots__ = (
        *("_batch_sizes", "_counts", "_error", "_tables", "began", "first"),
        *("metric_bytes", "nbytes", "program", "steps"),
    )

    def __init__(self, program: StepProgram, first: int, began: float) -> None:
        self.program, self.first, self.began = program, first, began
        self.steps = self.nbytes = self.metric_bytes = 0
        # Flat, since an object for each of thousands of dispatches would keep the collector busy.
        self._tables: Leaves = []
        self._counts: list[int] = []  # the rows that are filled, of each table
        self._batch_sizes: list[int] = []
        self._error: Exception | None = None

    def takes(self, program: StepProgram) -> bool:
        """Whether its steps can be read with that program's.

        Between processes a run has one layout. They must end it together, and so cannot count the
        empty rows of blocks towards its size.
        """
        own = self.program
        return program is own or (
            program.tables.form == own.tables.form
            and program.traced.trap is own.traced.trap
            and program.layout.is_local
        )

    def add(
        self,
        program: StepProgram,
        block: Block,
        count: int,
        tables: Leaves,
        error: Exception | None,
    ) -> None:
        is_fused = program.strategy.is_fused
        self._tables += tables
        self._counts += [count if is_fused else 1] * len(tables)
        self._batch_sizes += [program.layout.rows] * count
        self.steps += count
        self.nbytes += count * block.bytes_a_batch
        self.metric_bytes += (program.most_steps if is_fused else count) * program.tables.row_bytes
        self._error = self._error or error

    @property
    def has_raised(self) -> bool:
        """Whether `read` is known to raise, perhaps for a step of another run in flight."""
        trap = self.program.traced.trap
        return self._error is not None or (trap is not None and trap.error is not None)

    @property
    def may_be_made_up(self) -> bool:
        """Whether a callback that raises, on any process, puts zeros into its results."""
        trap = self.program.traced.trap
        return trap is not None and trap.can_give_zeros

    def is_ready(self) -> bool:
        return self._error is not None or self._tables[-1].is_ready()  # type: ignore[attr-defined]

    def wait_for_callbacks(self) -> None:
        if self.program.traced.trap:
            with contextlib.suppress(Exception):  # `read` meets it again
                jax.block_until_ready(self._tables[-1:])

    def read(self) -> FinishedRun:
        """Waits for the run. Between pauses, this is where the host waits for the device."""
        program, first = self.program, self.first
        if trap := program.traced.trap:
            self.wait_for_callbacks()
            if trap.error is not None:
                raise CallbackError.of(trap.error)
        if self._error is not None:
            raise self._error
        with unguarded("device_to_host"):
            to_host = program.tables.to_host
            tables = [to_host(table)[:count] for table, count in zip(self._tables, self._counts)]  # noqa: B905
        if len(tables) > (each := program.tables.count):
            tables = [np.concatenate(tables[i::each]) for i in range(each)]
        metrics = program.tables.unpack(tables)
        count, halted_by = self.steps, []

        if bad := [name for name in program.guards.halt_on if not _all_finite(metrics[name])]:
            finite = {name: np.isfinite(metrics[name]).reshape(count, -1).all(1) for name in bad}
            count = min(int(rows.argmin()) for rows in finite.values()) + 1
            halted_by = [name for name in bad if not finite[name][count - 1]]
            metrics = {name: values[:count] for name, values in metrics.items()}

        skipped = first + np.flatnonzero(metrics.pop(SKIPPED)) if SKIPPED in metrics else _NO_STEPS
        batch_sizes = tuple(self._batch_sizes[:count])
        return FinishedRun(first, first + count - 1, metrics, skipped, batch_sizes, halted_by)


def _dispatches(
    program: StepProgram, block: Block, position: int, count: int
) -> Iterable[tuple[Sequence[HostOrDevice], tuple[int, ...]]]:
    """The batches and the bounds of each dispatch that `count` steps after `position` take."""
    if not program.takes_block:
        return ((block.row(each), ()) for each in range(position, position + count))
    bounds = program.strategy.bounds(block.first_row + position - block.start, count)
    return zip(itertools.repeat(block.arrays(position, count)), bounds)


def _all_finite(values: np.ndarray) -> bool:
    if values.size == 1:
        return cmath.isfinite(values.item())
    return bool(np.count_nonzero(np.isfinite(values)) == values.size)  # quicker than `all` on few


def _on_host(leaf: Any) -> np.ndarray | None:
    """None unless it is finite numbers, and every process can read all of them."""
    if isinstance(leaf, Array):
        is_readable = leaf.is_fully_addressable or leaf.is_fully_replicated
        if is_key(leaf) or leaf.is_deleted() or not is_readable:
            return None
    with unguarded("device_to_host"):
        values = np.array(leaf)
    return values if np.isfinite(values).all() else None


def _in_dtype_of(leaf: Array, spec: jax.ShapeDtypeStruct) -> Array:
    """A leaf may date from before its promotion."""
    if leaf.dtype == spec.dtype:
        return leaf
    with moving_data():
        return to_devices(leaf.astype(spec.dtype), spec)  # type: ignore[no-any-return]


class Runner:
    """The devices' side of a job. It has no state until the first `load`.

    Attributes:
        step: how many steps are dispatched.
        unwatched: the indices of the leaves that need not be finite, on purpose.
        non_finite_at_first: those of them that were not finite at step 0.
        exposed: the last step's metrics on the device, if its program exposes them.
        open_run: the run that further steps join.
        ended_runs: those that wait to be collected, oldest first.
    """

    def __init__(self, signature: StepSignature, constants: Leaves, programs: ProgramCache) -> None:
        self.signature = signature
        self.programs = programs
        self.leaves: Leaves = []
        self.step = 0
        self.unwatched: frozenset[int] = frozenset()
        self.non_finite_at_first: frozenset[int] = frozenset()
        self.exposed: Metrics = {}
        self.open_run: RunInFlight | None = None
        self.ended_runs: deque[RunInFlight] = deque()
        self._constants = constants
        self._counter: Array | None = None
        self._healthy: Array | None = None
        self._bounds = programs.bounds
        self._backlog = deque[Array]() if may_deadlock(signature.replicated) else None
        self._sends_ahead = signature.platform != "cpu"  # there, nothing needs copying

    # The state

    def load(self, leaves: Leaves, step: int) -> None:
        """Goes on from these leaves, which it will donate, even if a program had halted."""
        self.leaves, self.step = list(map(_in_dtype_of, leaves, self.signature.specs)), step
        self._counter = self.counter_of(step)
        self._healthy = self._replicate(np.asarray(True))

    def counter_of(self, step: int) -> Array | None:
        """What the key of that step is made from, if the job has a seed."""
        signature = self.signature
        return None if signature.seed is None else self._replicate(signature.counter(step))

    def promote(self, signature: StepSignature) -> None:
        """Takes a signature in which weakly typed leaves have other dtypes."""
        if self.programs.ready:
            self.signature.leaves_of(
                signature.skeleton.fill(signature.specs),
                "For this shape of batch, the step function changes the form of the state",
            )
        self.signature = signature
        self.load(self.leaves, self.step)

    def unload(self) -> None:
        """Frees the state before another is made, as there may be no room for two."""
        self.leaves = []

    @contextlib.contextmanager
    def set_aside(self, *, on_host: bool) -> Iterator[None]:
        """Comes back to this state after the block, which may `unload` it and run other steps."""
        step, exposed = self.step, self.exposed
        load = kept_on_host(self.leaves) if on_host else self.leaves.copy
        try:
            yield
        finally:
            self.forget_runs()
            self.unload()
            self.load(load(), step)
            self.exposed = exposed

    def release(self) -> None:
        """Hooks may outlive the job, and must not keep its arrays alive."""
        self.leaves, self._constants = [], []

    @property
    def saved_signature(self) -> StepSignature:
        """With the state as hooks and checkpoints get it."""
        return self.signature

    def state_leaves(self) -> Leaves:
        """As hooks and checkpoints get them."""
        return self.leaves

    def state(self) -> PyTree:
        return self.signature.skeleton.fill(self.state_leaves())

    @property
    def constant_leaves(self) -> Leaves:
        return self._constants

    def constants(self) -> dict[str, PyTree]:
        return dict(self.signature.constant_skeleton.fill(self._constants))

    def constants_for_hooks(self) -> dict[str, PyTree]:
        """A leaf that 32 bits cannot hold is as it was given, for a hook may read it."""
        overflows = self.signature.overflows
        leaves = [overflows[i].leaf if i in overflows else x for i, x in enumerate(self._constants)]
        whole = self.signature.constant_skeleton.fill(leaves)
        return {name: whole[name] for name in self.constants()}

    def leaves_to_donate(self, state: PyTree, complaint: str) -> Leaves:
        """The leaves of a state of the right form, copied unless they are the runner's already."""
        specs, leaves = self.signature.specs, self.signature.leaves_of(state, complaint)
        return [
            new if new is old else copy_to_devices([new], [spec])[0]
            for new, spec, old in itertools.zip_longest(leaves, specs, self.leaves)
        ]

    def small_changes(self, state: PyTree, complaint: str) -> dict[str, np.ndarray] | None:
        """By name, the leaves in which `state` differs, if they are few numbers and all finite."""
        signature, old = self.saved_signature, self.state_leaves()
        new = signature.leaves_of(state, complaint)
        changed = [index for index, leaf in enumerate(new) if leaf is not old[index]]
        if sum(signature.specs[index].size for index in changed) > _MOST_CHANGED_NUMBERS:
            return None
        names, values = signature.leaf_names, {}
        for index in changed:
            before, after = _on_host(old[index]), _on_host(new[index])
            if before is None or after is None:
                return None
            values[names[index]] = after.astype(signature.specs[index].dtype)
        return values

    def has_values(self, values: Mapping[str, np.ndarray]) -> bool:
        """Whether the leaves of those names are known to hold those values."""
        leaves = dict(zip(self.signature.leaf_names, self.state_leaves(), strict=True))
        held = {name: _on_host(leaves[name]) for name in values}
        return all(x is not None and np.array_equal(x, values[name]) for name, x in held.items())

    def set_values(self, values: Mapping[str, np.ndarray]) -> None:
        """Sets the leaves of those names."""
        signature = self.saved_signature
        leaves = [
            copy_to_devices([values[name]], [spec])[0] if name in values else leaf
            for name, spec, leaf in zip(
                signature.leaf_names, signature.specs, self.leaves, strict=True
            )
        ]
        self.load(leaves, self.step)

    def unwatch(self, indices: Collection[int], *, non_finite_at_first: bool = False) -> None:
        self.unwatched = self.unwatched.union(indices)
        if non_finite_at_first:
            self.non_finite_at_first = frozenset(indices)

    def check_finite(
        self, leaves: Leaves | None = None, members: Collection[int] | None = None
    ) -> FiniteCheck:
        """Of its own leaves or of a copy. In a population, by default of all that are alive."""
        return FiniteCheck(self.leaves if leaves is None else leaves, self.unwatched, members)

    def next_call(self, traced: TracedStep, batch: PyTree, fed: PyTree) -> StepCall:
        """The next step, for a hook to run or examine by itself."""
        number, key = self.step + 1, None
        if self.signature.seed is not None:
            key = jax.jit(self.signature.key_of)(self.counter_of(number))
        state, constants = traced.as_given(self.leaves), traced.as_given(self._constants)
        return self.signature.call(number, state, batch, constants, fed, key)

    # Runs

    def steps_that_fit(self, block: Block, position: int, count: int) -> int:
        """How many of `count` steps after `position` come before an overflow that is read.

        Raises if none does. A block whose step is not yet compiled passes.
        """
        program = self.programs.ready.get(block.layout)
        first = program.first_overflow(block) if program else None
        if first is None:
            return count
        before, overflow = first
        if before <= position:
            raise overflow.error()
        return min(count, before - position)

    def dispatch(
        self, block: Block, position: int, count: int, feeds: Sequence[PyTree] = (), now: float = 0
    ) -> RunInFlight:
        """Starts `count` steps on the batches of `block` after `position`. Returns their run.

        What a step raises comes from `collect`, however early the device reports it.
        """
        program = self.programs.ready[block.layout]
        run, tables, error = self.open_run, [], None
        if run is None or not run.takes(program):
            self.end_run()
            run = self.open_run = RunInFlight(program, self.step + 1, now)
        try:
            tables = self._start_steps(program, block, position, count, feeds)
        except Exception as raised:
            if self.signature.mesh.is_multi_process:  # the others may be stuck in a collective
                raise
            error = raised
        run.add(program, block, count, tables, error)
        self.step += count
        return run

    def _start_steps(
        self, program: StepProgram, block: Block, position: int, count: int, feeds: Sequence[PyTree]
    ) -> Leaves:
        compiled = self.programs.compiled[block.layout]
        tables = []
        for i, (arrays, bounds) in enumerate(_dispatches(program, block, position, count)):
            carry = Carry(self.leaves, self._counter, self._healthy if program.halts else None)
            fed: PyTree = feeds[i] if feeds else {}
            inputs = arrays, self._constants, fed, *map(self._bound, bounds)
            if program.takes_block and not feeds:
                carry, rows, self.exposed = compiled(carry, *inputs)
            else:
                with unguarded("host_to_device"):  # a lone batch, or a feed, may be on the host
                    carry, rows, self.exposed = compiled(carry, *inputs)
            self.leaves, self._counter = carry.state, carry.counter
            if program.halts:
                self._healthy = carry.healthy
            tables += rows
            if self._sends_ahead:  # as soon as they are ready, and not only when they are read
                send_to_host(rows)
            if self._backlog is not None:
                self._backlog.append(rows[0])
                if len(self._backlog) > _MOST_QUEUED:
                    self._backlog.popleft().block_until_ready()
        return tables

    def is_open_to(self, block: Block) -> bool:
        """Whether there is an open run, and the steps on that block's batches would join it."""
        run = self.open_run
        program = self.programs.ready.get(block.layout)
        return run is not None and program is not None and run.takes(program)

    def end_run(self) -> None:
        if self.open_run is not None:
            self.ended_runs.append(self.open_run)
            self.open_run = None

    def collect(self) -> FinishedRun:
        """Waits for the oldest run that has ended. If a step has raised, all runs are forgotten."""
        try:
            return self.ended_runs.popleft().read()
        except Exception:
            self.forget_runs()
            if self._backlog:
                self._backlog.clear()  # each would raise it again
            raise

    def collect_together(self, peers: Peers) -> FinishedRun:
        """As `collect`. If a callback has raised on one process, all raise a `CallbackError`."""
        if self.ended_runs[0].program.traced.trap is None:
            return self.collect()
        try:
            with peers.raising_together(CallbackError):
                return self.collect()
        except PeerError as error:
            self.forget_runs()
            raise CallbackError.of(error) from None

    def blank_exposed(self) -> None:
        """For a step that was taken back. Even an integer metric becomes NaN."""
        with moving_data():
            self.exposed = {name: jnp.full(x.shape, jnp.nan) for name, x in self.exposed.items()}

    def can_go_on_after(self, error: Exception) -> bool:
        """After another error of `collect`, other processes may be stuck in a collective."""
        return isinstance(error, CallbackError) or not self.signature.mesh.is_multi_process

    def forget_runs(self) -> None:
        """What their steps have raised, or have yet to, is forgotten with them."""
        self.end_run()
        while self.ended_runs:
            self.ended_runs.popleft().wait_for_callbacks()
        for program in self.programs.ready.values():
            if program.traced.trap:
                program.traced.trap.reset()

    @property
    def has_runs(self) -> bool:
        return self.open_run is not None or bool(self.ended_runs)

    @property
    def newest_run(self) -> RunInFlight | None:
        return self.open_run or (self.ended_runs[-1] if self.ended_runs else None)

    def is_busy(self) -> bool:
        return (newest := self.newest_run) is not None and not newest.is_ready()

    def _bound(self, value: int) -> Array:
        """There are few row numbers and run lengths, so each goes to the devices once."""
        if value not in self._bounds:
            self._bounds[value] = self._replicate(np.asarray(value, COUNTER))
        return self._bounds[value]

    def _replicate(self, scalar: np.ndarray) -> Array:
        return put(scalar, spec_of(scalar, self.signature.replicated))
