"""Applies a function to batches, and yields its result for each example."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.tree_util import keystr

from jaxhooks import checks
from jaxhooks.cluster.peers import Peers
from jaxhooks.data.blocks import Block, HostBlock
from jaxhooks.data.layouts import Layout, Layouts
from jaxhooks.data.ragged import Ragged, take_rows
from jaxhooks.data.share_checks import ShareCheck
from jaxhooks.data.sources import Batches, Source
from jaxhooks.data.splitting import WHOLE, Splitting, row_counts, unequal_rows
from jaxhooks.data.uneven import shares
from jaxhooks.devices.mesh import choose_mesh
from jaxhooks.programs.jitted import built_for
from jaxhooks.programs.metrics import ExampleTabling, Metrics
from jaxhooks.programs.program import ProgramCache, StepProgram
from jaxhooks.programs.runner import Runner
from jaxhooks.programs.state import Constants
from jaxhooks.programs.strategies import FixedCount, SingleSteps, Strategy, repays_fixed_count
from jaxhooks.programs.tracing import StepSignature, TracedStep
from jaxhooks.refs import Refs
from jaxhooks.trees import Leaves, PyTree, TreeDef, describe, is_key, is_traced, spec_of

_SINGLES_FIRST = 128  # a short job repays no second compilation
_STACK = 32  # tiny batches that share a dispatch
_IS_MIXED = "mixed"  # beside the leaves of a result: which of its rows depend on the padding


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

    `fn` returns an array or a pytree of arrays with a row for each example, on axis 0. A batch may
    have any number of rows, and padding never changes a result. NNX and Equinox models are in
    evaluation mode. With several processes, each gives its own batches and gets their results.

    The results may have any one number of rows if the batch's arrays differ in theirs, as a
    graph's do, or if `batch_sharding` leaves it whole.

    It reads one batch ahead, or in a long stream of tiny ones up to 64. A function that needs equal
    shares, as a `jax.shard_map` does, gets a short batch with two different paddings, and it is an
    error if their results differ. Each process must take all of its results.

    Args:
        mesh: as for `train`.
        batch_sharding: as for `train`.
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
    refs = Refs.of(state, constants)
    held = {"state": state, "constants": dict(constants or {})}
    mesh = choose_mesh(mesh, (state, held["constants"]), batch_sharding, may_be_local=True)
    splitting = Splitting(mesh, batch_sharding)
    given = Constants(held, mesh)
    arguments = given.as_arguments()
    source = Source(batches, splitting)

    def examples() -> Iterator[PyTree]:
        build = functools.partial(_Predictor, given)
        lent = built_for(fn, build, kind="predict", refs=refs, constants=given, splitting=splitting)
        with lent as predictor, contextlib.suppress(GeneratorExit):  # to stop early is no failure
            yield from predictor.examples(source, arguments)

    return examples()


class _Predictor:
    """Runs `fn` as a step with no state, whose metrics are the leaves of its result."""

    def __init__(
        self, constants: Constants, fn: Callable[..., PyTree], splitting: Splitting
    ) -> None:
        mesh = splitting.mesh
        traces: list[tuple[TreeDef, int | None]] = []  # the result's structure, the batch's rows

        def results(batch: PyTree, held: PyTree) -> Metrics:
            rows = _checked_rows(batch, splitting)
            result = fn(held["state"], batch, **held["constants"])
            _check_result(result, rows)
            leaves, structure = jax.tree.flatten(result)
            traces.append((structure, rows))
            return {f"{number:09}": leaf for number, leaf in enumerate(leaves)}

        def step(_: None, batch: PyTree, **held: PyTree) -> tuple[None, Metrics]:
            if isinstance(batch, Ragged):
                return None, _of_ragged(results, batch, held, splitting)
            return None, results(batch, held)

        signature = StepSignature.stateless(step, constants, mesh)
        self._runner = Runner(signature, [], ProgramCache())
        self._splitting = splitting
        self._layouts = Layouts(splitting, stack=False, any_size=True)
        self._traces = traces
        self._structures: dict[Layout, TreeDef] = {}
        self._stack_layouts: dict[Layout, Layout | None] = {}

    def examples(self, source: Source, arguments: Leaves) -> Iterator[PyTree]:
        """The device works on one dispatch while the caller takes the examples of the last.

        `arguments` are the arrays of the state and the constants.
        """
        self._runner = Runner(self._runner.signature, arguments, self._runner.programs)
        waiting: Callable[[], Iterable[PyTree]] = tuple
        with (
            contextlib.closing(Peers(self._splitting.mesh)) as peers,
            contextlib.closing(self._batches(source, peers)) as batches,
        ):
            try:
                for block, rows in self._blocks(batches, peers):
                    self._runner.dispatch(block, 0, block.end)
                    self._runner.end_run()
                    ready = waiting
                    waiting = tuple
                    yield from ready()
                    waiting = functools.partial(self._collect, block.layout, rows, peers)
            except Exception:
                yield from waiting()  # a bad batch does not cost the results of those before it
                raise
            else:
                yield from waiting()
            finally:
                self._runner.forget_runs()
                self._runner.release()

    def _collect(self, layout: Layout, rows: int | None, peers: Peers) -> Iterable[PyTree]:
        tables = self._runner.collect_together(peers).metrics
        structure = self._structures[layout]
        if _IS_MIXED in tables and tables.pop(_IS_MIXED)[:, :rows].any():
            raise ValueError(
                f"fn cannot take a batch of {rows} rows, which the devices cannot share equally, "
                "as jax.shard_map cannot. Padding would change its results, since it mixes rows. "
                "Use batches that the devices can share, or a mesh with data=1."
            )
        columns = [itertools.chain.from_iterable(table[:, :rows]) for table in tables.values()]
        if jax.tree_util.treedef_is_leaf(structure):
            return columns[0]
        return map(structure.unflatten, zip(*columns, strict=True))

    def _batches(self, source: Source, peers: Peers) -> Generator[tuple[PyTree, int | None]]:
        """Yields each batch, and this process's real rows if it is `Ragged`."""
        with contextlib.closing(source.open_all()) as reader:
            check = ShareCheck(source.identify)
            for batch in shares(reader.iterator, self._splitting, peers, check):
                yield batch, batch.own_rows if isinstance(batch, Ragged) else None

    def _blocks(
        self, batches: Iterable[tuple[PyTree, int | None]], peers: Peers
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
                    stack = HostBlock(stacked, 0, leaves) if stacked else None
                    kind = (layout, rows)
                block = stack or HostBlock(layout, 0, leaves)
                if block.overflows or peers.count > 1:
                    self._refuse_overflows(block, layout, peers)
                if stack is None:
                    yield block, rows
                elif stack.end == _STACK:
                    if stack.layout not in self._structures:
                        self._compile(stack.layout, FixedCount())
                    yield stack, rows
                    stack = None
        except Exception:
            yield from unstacked()
            raise
        yield from unstacked()

    def _refuse_overflows(self, block: Block, layout: Layout, peers: Peers) -> None:
        """Refuses what narrowing changes. If any process does, all drop the newest batch."""
        try:
            with peers.raising_together(ValueError):
                self._runner.programs.ready[layout].refuse_overflows(block)
        except Exception:
            block.end -= 1
            raise

    def _stack_layout(self, layout: Layout) -> Layout | None:
        if layout not in self._stack_layouts:
            programs = self._runner.programs
            repays = repays_fixed_count(programs.ready[layout].traced, programs.compiled[layout])
            self._stack_layouts[layout] = replace(layout, capacity=_STACK) if repays else None
        return self._stack_layouts[layout]

    def _compile(self, layout: Layout, strategy: Strategy) -> None:
        traced = TracedStep(self._runner.signature, layout, {})
        structure, rows = self._traces[-1]
        self._traces.clear()
        spec = PartitionSpec(None, layout.share_axes or None) if rows else PartitionSpec()
        self._runner.programs.compile(StepProgram(traced, strategy, ExampleTabling(spec)))
        self._structures[layout] = structure


def _of_ragged(
    results: Callable[[PyTree, PyTree], Metrics], batch: Ragged, held: PyTree, splitting: Splitting
) -> Metrics:
    """The results of the real rows, each in its row's place in the padded batch."""
    try:
        found = batch.call(results, held, splitting)
    except Exception as error:
        try:
            found = _of_two_paddings(results, batch, held, splitting)
        except Exception:
            raise error from error.__cause__
    return {name: batch.padded_like(leaf, splitting) for name, leaf in found.items()}


def _of_two_paddings(
    results: Callable[[PyTree, PyTree], Metrics], batch: Ragged, held: PyTree, splitting: Splitting
) -> Metrics:
    """The real rows' results, for a function that needs equal shares, as a `shard_map` does.

    It runs with the batch's padding and with another, and `_IS_MIXED` says where the two differ.
    """
    real = batch.real_places(splitting)
    is_real = np.isin(np.arange(splitting.rows(batch.padded) or 0), real)

    def padded(leaf: jax.Array, dim: int | None, is_first: jax.Array) -> jax.Array:
        if dim is None or is_key(leaf):
            return leaf
        stays = is_first | is_real.reshape(-1, *[1] * (leaf.ndim - dim - 1))
        stays |= jnp.zeros_like(leaf, bool)  # for its sharding, which Explicit axes compare
        return jnp.where(stays, leaf, (leaf == 0).astype(leaf.dtype))

    def run(is_first: jax.Array) -> Metrics:
        leaves = [padded(leaf, split.dim, is_first) for leaf, split in splitting.of(batch.padded)]
        return results(jax.tree.unflatten(jax.tree.structure(batch.padded), leaves), held)

    found = {}
    is_mixed = jnp.zeros(len(real), bool)
    for name, both in jax.lax.map(run, jnp.array([True, False])).items():
        first, second = take_rows(both, real, 1, splitting.mesh)
        differs = (first != second) & ~(jnp.isnan(first) & jnp.isnan(second))
        is_mixed |= differs.any(tuple(range(1, differs.ndim)))
        found[name] = first
    return found | {_IS_MIXED: is_mixed}


def _checked_rows(batch: PyTree, splitting: Splitting) -> int | None:
    """The rows that the result must have, if the batch says so."""
    rows = splitting.rows(batch)
    entries = splitting.of(batch)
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
    wanted += " on axis 0"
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
            rows = shape[0]
            wanted = f"{shape[0]} rows, as {name} has"
