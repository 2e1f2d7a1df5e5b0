"""Applies a function to batches, and yields its result for each example."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.tree_util import keystr

from jaxhooks import checks
from jaxhooks.cluster.peers import Peers
from jaxhooks.data.blocks import Block, HostBlock
from jaxhooks.data.layouts import Layout, Layouts
from jaxhooks.data.share_checks import ShareCheck
from jaxhooks.data.sources import Batches, Source
from jaxhooks.data.splitting import WHOLE, Splitting, row_counts, unequal_rows
from jaxhooks.data.uneven import shares
from jaxhooks.devices.mesh import choose_mesh
from jaxhooks.programs.metrics import ExampleTabling, Metrics
from jaxhooks.programs.program import ProgramCache, StepProgram
from jaxhooks.programs.runner import Runner
from jaxhooks.programs.state import Constants
from jaxhooks.programs.strategies import FixedCount, SingleSteps, Strategy, repays_fixed_count
from jaxhooks.programs.tracing import StepSignature, TracedStep
from jaxhooks.refs import Refs
from jaxhooks.trees import PyTree, TreeDef, describe, is_key, is_traced, spec_of

_SINGLES_FIRST = 128  # a short job repays no second compilation
_STACK = 32  # tiny batches that share a dispatch


def predict(
    fn: Callable[..., PyTree],
    state: PyTree,
    batches: Batches,
    *,
    mesh: Mesh | None = None,
    batch_sharding: Any = None,
    constants: Mapping[str, PyTree] | None = None,
) -> Iterator[PyTree]:
    """Lazily yields `fn(state, batch)` one row at a time, in order, as NumPy values.

    `fn` returns an array or a pytree of arrays with a row for each example. It must treat rows
    separately: a batch that the devices cannot share equally is padded with copies of its last row.
    With several processes, each gives its own batches and gets their results.

    A batch whose arrays differ in their numbers of rows, such as a graph, is never padded. Nor is
    one that `batch_sharding` leaves whole. Their results may have any one number of rows.

    Args:
        mesh, batch_sharding: as for `train`.
        constants: further keywords for `fn`.

    Examples:
        >>> rows = jh.predict(lambda scale, x: scale * x, 2, [np.array([1, 2]), np.array([3])])
        >>> [int(row) for row in rows]
        [2, 4, 6]
    """
    checks.function("fn", fn)
    if batches is None:
        raise TypeError("batches is None, so there is nothing to predict. Pass a list of batches.")
    checks.constants(constants, "fn")
    fn = Refs.of(state, constants).reading(fn)
    held = {"state": state, "constants": dict(constants or {})}
    mesh = choose_mesh(mesh, (state, held["constants"]), batch_sharding, may_be_local=True)
    splitting = Splitting(mesh, batch_sharding)
    return _Predictor(fn, held, splitting).examples(Source(batches, splitting))


class _Predictor:
    """Runs `fn` as a step with no state, whose metrics are the leaves of its result."""

    def __init__(
        self, fn: Callable[..., PyTree], held: Mapping[str, PyTree], splitting: Splitting
    ) -> None:
        mesh = splitting.mesh
        traces: list[tuple[TreeDef, int | None]] = []  # the result's structure, the batch's rows

        def step(
            _: None, batch: PyTree, *, state: PyTree, constants: PyTree
        ) -> tuple[None, Metrics]:
            rows, result = _checked_rows(batch, splitting), fn(state, batch, **constants)
            _check_result(result, rows)
            leaves, structure = jax.tree.flatten(result)
            traces.append((structure, rows))
            return None, {f"{number:09}": leaf for number, leaf in enumerate(leaves)}

        constants = Constants(held, mesh)
        signature = StepSignature.stateless(step, constants, mesh)
        self._runner = Runner(signature, constants.place(), ProgramCache())
        self._splitting, self._layouts = splitting, Layouts(splitting, stack=False, any_size=True)
        self._traces = traces
        self._structures: dict[Layout, TreeDef] = {}
        self._stack_layouts: dict[Layout, Layout | None] = {}

    def examples(self, source: Source) -> Iterator[PyTree]:
        """The device works on one dispatch while the caller takes the examples of the last."""
        waiting: Callable[[], Iterable[PyTree]] = tuple
        with contextlib.closing(self._padded(source)) as batches:
            try:
                for block, rows in self._blocks(batches):
                    self._runner.dispatch(block, 0, block.end)
                    self._runner.end_run()
                    ready, waiting = waiting, tuple
                    yield from ready()
                    waiting = functools.partial(self._collect, block.layout, rows)
            except Exception:
                yield from waiting()  # a bad batch does not cost the results of those before it
                raise
            finally:
                self._layouts.wide_values.finish()
        yield from waiting()

    def _collect(self, layout: Layout, rows: int | None) -> Iterable[PyTree]:
        tables, structure = self._runner.collect().metrics.values(), self._structures[layout]
        columns = [itertools.chain.from_iterable(table[:, :rows]) for table in tables]
        if jax.tree_util.treedef_is_leaf(structure):
            return columns[0]
        return map(structure.unflatten, zip(*columns, strict=True))

    def _padded(self, source: Source) -> Generator[tuple[PyTree, int | None]]:
        """Each batch at a length that the devices can share, and its real rows if not all are."""
        with (
            contextlib.closing(source.open_all()) as reader,
            contextlib.closing(Peers(self._splitting.mesh)) as peers,
        ):
            own = reader.iterator
            check = ShareCheck(source.identify)
            for batch, rows in shares(own, self._splitting, peers, check, repeats_last=True):
                yield batch, rows[peers.index] if rows else None

    def _blocks(
        self, batches: Iterable[tuple[PyTree, int | None]]
    ) -> Iterator[tuple[Block, int | None]]:
        """A block for each batch, or for `_STACK` tiny ones that are alike."""
        stack: HostBlock | None = None  # its batches go one by one unless they fill it
        kind: Any = None  # their layout and rows

        def unstacked() -> Iterator[tuple[Block, int | None]]:
            held = map(stack.row, range(stack.end)) if stack else ()
            return ((HostBlock(kind[0], 0, leaves), kind[1]) for leaves in held)

        try:
            for number, (batch, rows) in enumerate(batches):
                leaves, layout = self._layouts.inspect(batch)
                if layout not in self._structures:
                    self._compile(layout, SingleSteps())
                may_stack = number >= _SINGLES_FIRST and set(map(type, leaves)) == {np.ndarray}
                stacked = self._stack_layout(layout) if may_stack else None
                if stack and stacked and kind == (layout, rows):
                    stack.add(leaves)
                else:
                    yield from unstacked()
                    stack, kind = HostBlock(stacked, 0, leaves) if stacked else None, (layout, rows)
                if stack is None:
                    yield HostBlock(layout, 0, leaves), rows
                elif stack.end == _STACK:
                    if stack.layout not in self._structures:
                        self._compile(stack.layout, FixedCount())
                    yield stack, rows
                    stack = None
        except Exception:
            yield from unstacked()
            raise
        yield from unstacked()

    def _stack_layout(self, layout: Layout) -> Layout | None:
        if layout not in self._stack_layouts:
            programs = self._runner.programs
            repays = repays_fixed_count(programs.ready[layout].traced, programs.compiled[layout])
            self._stack_layouts[layout] = replace(layout, capacity=_STACK) if repays else None
        return self._stack_layouts[layout]

    def _compile(self, layout: Layout, strategy: Strategy) -> None:
        traced = TracedStep(self._runner.signature, layout, {})
        structure, rows = self._traces.pop()
        spec = PartitionSpec(None, layout.share_axes or None) if rows else PartitionSpec()
        self._runner.programs.compile(StepProgram(traced, strategy, ExampleTabling(spec)))
        self._structures[layout] = structure


def _checked_rows(batch: PyTree, splitting: Splitting) -> int | None:
    """The rows that the result must have, if the batch says so."""
    rows, entries = splitting.rows(batch), splitting.of(batch)
    if not row_counts(entries):
        raise ValueError("A batch must hold an array with a row for each example, but has none.")
    is_shared = any(split.dim is not None for _, split in entries)
    if rows is None and is_shared and splitting.share_in(batch).count > 1:
        raise ValueError(
            f"Over all processes {unequal_rows(entries)} rows, so it is unknown whose each result "
            f"is. {WHOLE}. For batches of its own, give each process "
            "mesh=jh.make_mesh(devices=jax.local_devices())."
        )
    return rows


def _check_result(result: PyTree, rows: int | None) -> None:
    wanted = f"a row for each of the batch's {rows} examples" if rows else "a row for each example"
    for path, leaf in jax.tree.leaves_with_path(result) or [((), result)]:
        name = f"result{keystr(path)}"
        if is_key(leaf):
            raise TypeError(f"fn's {name} is a key. Return its jax.random.key_data.")
        shape = np.shape(leaf) if is_traced(leaf) else ()
        if not shape or rows not in (None, shape[0]):
            found = describe(spec_of(leaf)) if is_traced(leaf) else repr(leaf)
            raise ValueError(
                f"fn's {name} is {found}, but must have {wanted}. For a mean over the examples, "
                f"use jh.evaluate. If the batch's rows are not the examples, {WHOLE}."
            )
        if rows is None:
            rows, wanted = shape[0], f"{shape[0]} rows, as {name} has"
