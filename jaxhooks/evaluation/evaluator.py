"""`evaluate`: runs an evaluation function as training runs a step, and reads it a run late."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxhooks import checks
from jaxhooks.cluster.peers import Peers, joined
from jaxhooks.data.layouts import Layout, Layouts
from jaxhooks.data.rows import count_rows, local_rows, rows_of
from jaxhooks.data.sources import Batches, Source
from jaxhooks.data.stream import BatchStream, PrefetchedStream
from jaxhooks.data.uneven import shares
from jaxhooks.devices.mesh import DATA, choose_mesh
from jaxhooks.evaluation.totals import EvalFunction, Reduce, Scores, Totals, check_reduce
from jaxhooks.log import logger
from jaxhooks.programs.metrics import Tables, flatten_metrics
from jaxhooks.programs.program import ProgramCache, StepProgram
from jaxhooks.programs.runner import FinishedRun, Runner
from jaxhooks.programs.state import Constants
from jaxhooks.programs.strategies import choose_strategy
from jaxhooks.programs.tracing import StepSignature, TracedStep
from jaxhooks.summaries.fan_out import check_log_name
from jaxhooks.summaries.writer import Writer
from jaxhooks.trees import PyTree

_ROWS = "jaxhooks/rows"  # travels with the metrics
_RUN_STEPS = 64
_RUN_BYTES = 32 << 20  # of batches: two runs are in flight, and hold theirs


def evaluate(
    eval_fn: EvalFunction,
    state: PyTree,
    batches: Batches,
    *,
    steps: int | None = None,
    reduce: Reduce = "mean",
    mesh: Mesh | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Scores:
    """The metrics of `eval_fn(state, batch)` over all batches: floats, or arrays of float64.

    Batches may have any number of rows, and `eval_fn` never sees padding. With several processes
    each gives its own share, however long, and all get the same result. `state` is left as it is.

    Args:
        steps: evaluate at most this many batches.
        reduce: "mean" (weighted by each batch's rows), "sum", "min" or "max"; a function from the
            dict of all metrics' sums to the result; or a dict from a metric's name to one of the
            four, or to a function from those sums to its value. Metrics not named get "mean".
        mesh: by default the one that the state is on, or else all devices.
        constants: further keywords for `eval_fn`.
    """
    check_arguments(eval_fn, steps, reduce, constants)
    mesh = choose_mesh(mesh, (state, dict(constants or {})))
    return Evaluator(eval_fn, batches, steps, reduce, mesh).run(state, constants or {}).scores()


def check_arguments(
    eval_fn: object, steps: object, reduce: Reduce, constants: object = None
) -> None:
    checks.function("eval_fn", eval_fn)
    if steps is not None:
        checks.whole_number("steps", steps)
    check_reduce(reduce)
    checks.constants(constants, "eval_fn")


def check_series(name: str, batches: Batches, steps: int | None, recurs: bool = True) -> None:
    """Checks what evaluations that write to logs/`name` need besides."""
    check_log_name(name)
    if name == "train":
        raise ValueError(
            "name is 'train', so the scores would mix with the step's metrics in logs/train. "
            "Use another, such as 'eval_train'."
        )
    if recurs and isinstance(batches, Iterator) and steps is None:
        raise ValueError(
            f"batches is an iterator ({type(batches).__name__}), which would be used up by the "
            "first evaluation. Pass a list, a dataset, or a function that makes a new one, such "
            "as lambda done: make_batches()."
        )


def report(writer: Writer, name: str, step: int, scores: Scores) -> None:
    """Writes the scalars as curves and the arrays as histograms, and logs a line."""
    scalars = {metric: value for metric, value in scores.items() if np.ndim(value) == 0}
    writer.scalars(step, scalars)
    writer.histograms(step, {metric: scores[metric] for metric in scores if metric not in scalars})
    listed = ", ".join(f"{name}/{metric} = {value:.6g}" for metric, value in scalars.items())
    logger.info("step %d: %s", step, listed or f"evaluated {name}")


class Evaluator:
    """Evaluates states of one form on one source, and compiles once for each layout of batch."""

    def __init__(
        self, eval_fn: EvalFunction, batches: Batches, steps: int | None, reduce: Reduce, mesh: Mesh
    ) -> None:
        self._source = Source(batches, mesh)
        if steps is None and self._source.endless:
            raise ValueError(
                "`batches` never ends, so neither would the evaluation. Give steps=, or batches "
                "that end, such as jh.epochs(arrays, batch_size, epochs=1)."
            )
        self._fn = functools.partial(_step, eval_fn, mesh)
        self._steps, self._reduce, self._mesh = steps, reduce, mesh
        self._layouts = Layouts(mesh, _RUN_STEPS if mesh.is_multi_process else None)
        self._programs = ProgramCache()
        self._fewest_batches = 0

    def rehearse(self, state: PyTree, constants: Mapping[str, PyTree]) -> None:
        """Compiles for the first batch, if a look at it is free, so that mistakes show now."""
        with joined(self._mesh) as peers:
            if all(peers.exchange(self._source.in_memory)):
                signature = self._signature(state, constants)[0]
                self._prepare(signature, self._first_layout(peers), Totals(self._reduce))

    def first_program(self, state: PyTree, constants: Mapping[str, PyTree]) -> StepProgram:
        """For the first batch, not compiled. It needs only the shapes of the state."""
        with joined(self._mesh) as peers:
            return _program(self._signature(state, constants)[0], self._first_layout(peers))

    def run(self, state: PyTree, constants: Mapping[str, PyTree]) -> Totals:
        totals = Totals(self._reduce)
        with joined(self._mesh) as peers:
            signature, given = self._signature(state, constants)
            runner = Runner(signature, given.place(), self._programs)
            batches = self._batches(peers)
            stream = PrefetchedStream(Source(batches, self._mesh), self._layouts)
            try:
                for run in self._runs(runner, stream, totals):
                    rows = run.metrics.pop(_ROWS)
                    totals.add(run.metrics, rows)
            finally:
                if stream.close(patience=1):
                    batches.close()
        if totals.batches < self._fewest_batches:
            raise ValueError(
                f"`batches` gave {self._steps} batches before and {totals.batches} now, so it is "
                "used up. Pass a list, a dataset, or a function that makes a new iterator."
            )
        if totals.batches == self._steps:
            self._fewest_batches = totals.batches
        return totals

    def _batches(self, peers: Peers) -> Generator[PyTree]:
        """This process's share of each batch, as `Ragged` where the devices cannot share it."""
        is_empty, mesh = True, self._mesh
        processes = range(peers.count) if peers.count > 1 else [jax.process_index()]
        with contextlib.closing(self._source.open_all()) as reader:
            own = itertools.islice(reader.iterator, self._steps)
            for batch, rows in shares(own, rows_of, mesh, peers):
                is_empty = False
                yield Ragged(batch, tuple(zip(processes, rows, strict=True))) if rows else batch
        if is_empty:
            raise ValueError(
                "`batches` is empty, so there is nothing to evaluate. If it is an iterator or "
                "a generator, or reads from one, it may be used up: pass a list, a dataset, or "
                "a function that makes a new one, such as lambda done: make_batches()."
            )

    def _first_layout(self, peers: Peers) -> Layout:
        with contextlib.closing(self._batches(peers)) as batches:
            return self._layouts.inspect(next(batches))[1]

    def _runs(self, runner: Runner, stream: BatchStream, totals: Totals) -> Iterator[FinishedRun]:
        """Each run, once the one after it is dispatched."""
        layout = None
        while not (offer := stream.offer()).has_ended:
            block = offer.block
            # Whole blocks are the same in every process, so no dispatch needs agreeing on.
            if block is None or (self._mesh.is_multi_process and not block.sealed):
                continue
            if block.layout is not layout:
                layout = block.layout
                program = self._prepare(runner.signature, layout, totals)
            count = min(block.end - stream.position, program.most_steps)
            run = runner.dispatch(block, stream.position, count)
            stream.advance(block, count)
            stream.drop_before(stream.position)
            if run.steps >= _RUN_STEPS or run.nbytes >= _RUN_BYTES:
                runner.end_run()
            while len(runner.ended_runs) > 1:
                yield runner.collect()
        runner.end_run()
        while runner.ended_runs:
            yield runner.collect()

    def _signature(
        self, state: PyTree, constants: Mapping[str, PyTree]
    ) -> tuple[StepSignature, Constants]:
        given = Constants({"state": state, "constants": dict(constants)}, self._mesh)
        return StepSignature.stateless(self._fn, given, self._mesh), given

    def _prepare(self, signature: StepSignature, layout: Layout, totals: Totals) -> StepProgram:
        if layout not in self._programs.ready:
            self._programs.compile(_program(signature, layout))
        program = self._programs.ready[layout]
        metrics = program.traced.metrics
        totals.expect({name: spec.shape for name, spec in metrics.items() if name != _ROWS})
        return program


def _program(signature: StepSignature, layout: Layout) -> StepProgram:
    traced = TracedStep(signature, layout, {})
    return StepProgram(traced, choose_strategy(traced), Tables)


def _step(
    eval_fn: EvalFunction, mesh: Mesh, _: None, batch: PyTree, *, state: PyTree, constants: PyTree
) -> tuple[None, dict[str, Any]]:
    if isinstance(batch, Ragged):
        batch = batch.real_rows(mesh)
    rows = rows_of(batch) or 1
    returned = eval_fn(state, batch, **constants)
    if isinstance(returned, tuple):
        raise TypeError(
            f"eval_fn must return only a dict of metrics, but returned a tuple of {len(returned)}. "
            "End it with: return {'loss': loss}"
        )
    metrics = flatten_metrics(returned)
    if not metrics:
        raise ValueError("eval_fn returned no metrics. End it with: return {'loss': loss}")
    for name, value in metrics.items():
        if jnp.iscomplexobj(value):
            raise TypeError(f"The metric {name!r} is complex. Return its parts, or its magnitude.")
    return None, metrics | {_ROWS: rows}


@functools.partial(jax.tree_util.register_dataclass, data_fields=["padded"], meta_fields=["rows"])
@dataclass(frozen=True)
class Ragged:
    """A padded batch. Its real rows are part of its structure, and so of its layout.

    Attributes:
        padded: the batch, with each process's share padded to one length.
        rows: for each process, its number and how many rows of its share are real.
    """

    padded: PyTree
    rows: tuple[tuple[int, int], ...]

    def real_rows(self, mesh: Mesh) -> PyTree:
        """While tracing, the batch without its padding."""
        length = count_rows(self.padded)
        shares = [local_rows(mesh, length, process=process)[:rows] for process, rows in self.rows]
        real = np.unique(np.concatenate(shares))

        def cut(leaf: jax.Array) -> Any:
            if not leaf.ndim:
                return leaf
            if DATA in mesh.explicit_axes:
                whole = jax.sharding.reshard(leaf, PartitionSpec())[real]
                even = len(real) % mesh.shape[DATA] == 0
                return jax.sharding.reshard(whole, PartitionSpec(DATA)) if even else whole
            # Inside a program the compiler can share out any number of rows.
            return jax.lax.with_sharding_constraint(leaf[real], PartitionSpec(DATA))

        return jax.tree.map(cut, self.padded)
