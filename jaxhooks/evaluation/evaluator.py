"""Runs an evaluation function on the engine's fused runs, and reads them a run late."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxhooks.cluster.peers import Peers
from jaxhooks.data.layout import Layout, Layouts
from jaxhooks.data.sources import Source
from jaxhooks.data.stream import EndOfData, Tape
from jaxhooks.data.uneven import Shares
from jaxhooks.engine.control import joined
from jaxhooks.evaluation.ragged import Ragged, rows_of
from jaxhooks.evaluation.totals import Reduce, Totals
from jaxhooks.programs.cache import compiled_once
from jaxhooks.programs.metrics import flatten_metrics
from jaxhooks.programs.program import Program
from jaxhooks.programs.runner import Runner
from jaxhooks.programs.runs import Dispatched, Runs, read
from jaxhooks.programs.state import Constants
from jaxhooks.programs.tracing import StepSignature
from jaxhooks.trees import Skeleton

EvalFunction = Callable[..., Mapping[str, Any]]

_ROWS = "jaxhooks/rows"  # travels with the metrics
_RUN_STEPS = 64
_RUN_BYTES = 32 << 20  # of batches: two runs are in flight, and hold theirs


class Evaluator:
    """Evaluates states of one form on one source, and compiles once for each layout of batch."""

    def __init__(
        self, eval_fn: EvalFunction, batches: Any, steps: int | None, reduce: Reduce, mesh: Mesh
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
        self._programs: dict[Layout, Program] = {}
        self._fewest_batches = 0

    def rehearse(self, state: Any, constants: Mapping[str, Any]) -> None:
        """Compiles for the first batch, if a look at it is free, so that mistakes show now."""
        with peers_on(self._mesh) as peers:
            free = self._source.in_memory
            if all(peers.exchange(free)) if peers else free:
                first = Shares(self._source, self._steps, self._mesh, peers)
                with contextlib.closing(iter(first)) as batches:
                    _, layout = self._layouts.inspect(next(batches))
                self._prepare(self._form(state, constants), layout, Totals(self._reduce))

    def run(self, state: Any, constants: Mapping[str, Any]) -> Totals:
        totals = Totals(self._reduce)
        with peers_on(self._mesh) as peers:
            runner = Runner(self._form(state, constants), None)
            runner.programs = self._programs
            shares = Shares(self._source, self._steps, self._mesh, peers)
            tape = Tape(Source(shares, self._mesh), self._layouts)
            try:
                for run in self._runs(runner, tape, totals):
                    metrics = read(run.legs).metrics
                    rows = metrics.pop(_ROWS)
                    totals.add(metrics, rows)
            finally:
                tape.close(patience=1)
        if totals.batches < self._fewest_batches:
            raise ValueError(
                f"`batches` gave {self._steps} batches before and {totals.batches} now, so it is "
                "used up. Pass a list, a dataset, or a function that makes a new iterator."
            )
        if totals.batches == self._steps:
            self._fewest_batches = totals.batches
        return totals

    def _runs(self, runner: Runner, tape: Tape, totals: Totals) -> Iterator[Dispatched]:
        """Each run, once the one after it is dispatched."""
        runs, layout = Runs(), None
        while True:
            try:
                block = tape.next_block(runner.position)
            except EndOfData:
                break
            # Whole blocks are the same in every process, so no dispatch needs agreeing on.
            if block is None or (self._mesh.is_multi_process and not block.sealed):
                continue
            if block.layout is not layout:
                layout = block.layout
                program = self._prepare(runner.form, layout, totals)
                runs.close()
            count = min(block.end - runner.position, program.most_steps)
            run = runs.add(runner.dispatch(block, count, runner.feeds(program, count)), 0.0)
            tape.drop_before(runner.position)
            if run.steps >= _RUN_STEPS or run.nbytes >= _RUN_BYTES:
                runs.close()
            while len(runs.closed) > 1:
                yield runs.closed.popleft()
        runs.close()
        yield from runs.closed

    def _form(self, state: Any, constants: Mapping[str, Any]) -> StepSignature:
        """A step that has no state of its own, so nothing is donated."""
        given = Constants({"state": state, "constants": dict(constants)}, self._mesh)
        return StepSignature(self._fn, Skeleton.split(None)[0], [], given, None, self._mesh)

    def _prepare(self, form: StepSignature, layout: Layout, totals: Totals) -> Program:
        if layout not in self._programs:
            self._programs[layout] = _compiled(form, layout)
        metrics = self._programs[layout].metrics
        totals.expect({name: spec.shape for name, spec in metrics.items() if name != _ROWS})
        return self._programs[layout]


def _compiled(form: StepSignature, layout: Layout) -> Program:
    # A program outlives the state, and must not keep its arrays alive.
    shapes = Constants(form.constants.skeleton.fill(form.constants.specs), form.mesh)
    program = Program(dataclasses.replace(form, constants=shapes), layout, {})

    def build() -> Program:
        program.compile()
        return program

    details = tuple(program.metrics), form.mesh, tuple(shapes.specs), layout.specs, layout.capacity
    return compiled_once(program.traced.jaxpr, details, build)


def _step(
    eval_fn: EvalFunction, mesh: Mesh, _: None, batch: Any, *, state: Any, constants: Any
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


def peers_on(mesh: Mesh) -> contextlib.AbstractContextManager[Peers | None]:
    """The processes that share `mesh`, or None if it is all in this one."""
    return joined() if mesh.is_multi_process else contextlib.nullcontext()
