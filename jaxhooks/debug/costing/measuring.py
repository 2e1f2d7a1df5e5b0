"""Compiles one step by itself, runs it a few times under the profiler, and makes both tables."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import jax

from jaxhooks.data.blocks import HostBlock
from jaxhooks.debug.costing.fitting import Fitting, settled
from jaxhooks.debug.costing.hlo import Hlo
from jaxhooks.debug.costing.memories import memory_table
from jaxhooks.debug.costing.tables import Costs, TimeTable
from jaxhooks.debug.costing.times import time_table
from jaxhooks.devices.memory import is_out_of_memory, memory_limit
from jaxhooks.devices.profiling import start_trace
from jaxhooks.engine.blueprint import Blueprint
from jaxhooks.jaxprs.cost import operation_count
from jaxhooks.programs.program import ProgramCache, StepProgram
from jaxhooks.programs.reuse import Stages
from jaxhooks.programs.runner import Runner
from jaxhooks.programs.state import InitialState
from jaxhooks.trees import PyTree

_TRACED_SECS = 1.0
_MOST_EVENTS = 50_000  # about, unless one step has more
_FEWEST_STEPS, _MOST_STEPS = 2, 10


def measure(blueprint: Blueprint, initial: InitialState, batch: PyTree) -> Costs:
    leaves, layout = blueprint.layouts.inspect(batch)
    layout = replace(layout, capacity=1)
    limit = memory_limit(blueprint.signature.mesh)
    fitting = Fitting(blueprint, layout, limit)
    program = settled(fitting)
    programs = ProgramCache()
    try:
        programs.compile(program)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return Costs(TimeTable(missing=f"No times: {error}"), memory_table(program, None))
    compiled = programs.compiled[layout]
    memory = memory_table(program, compiled)
    if memory.total > limit:
        reason = " ".join(["No times: the step does not fit the devices.", *fitting.cures()])
        return Costs(TimeTable(missing=reason), memory)
    if "io_callback" in program.traced.primitives:
        return Costs(TimeTable(missing="No times: a step would call its io_callback."), memory)
    runner = blueprint.runner(program.traced.signature)
    runner.programs.add(program, Stages(programs.lowered[layout], compiled))
    runner.load(initial.build(), 0)
    steps = _Steps(blueprint, runner, program, HostBlock(layout, 0, leaves, 1))
    return Costs(_times(steps, program, compiled), memory)


class _Steps:
    """Takes steps on one batch."""

    def __init__(
        self, blueprint: Blueprint, runner: Runner, program: StepProgram, block: HostBlock
    ) -> None:
        self._runner = runner
        self._block = block
        self._feeds = blueprint.feeds.of_dispatches(program, 1, 1)

    def take(self, count: int) -> float:
        """Returns their seconds."""
        began = time.perf_counter()
        for _ in range(count):
            self._runner.dispatch(self._block, 0, 1, self._feeds)
        self._runner.end_run()
        self._runner.collect()
        jax.block_until_ready(self._runner.leaves)
        return time.perf_counter() - began


def _times(steps: _Steps, program: StepProgram, compiled: jax.stages.Compiled) -> TimeTable:
    first_secs = steps.take(1)  # which also allocates, and loads the kernels
    is_alone = not program.traced.signature.mesh.is_multi_process  # or all must take as many
    count = int(_TRACED_SECS / first_secs) if is_alone else 0
    count = min(max(count, _FEWEST_STEPS), _MOST_STEPS)
    untraced_secs = steps.take(count) / count
    operations = operation_count(program.traced.jaxpr)
    count = max(1, min(count, _MOST_EVENTS // max(operations, 1)))
    with tempfile.TemporaryDirectory(prefix="jaxhooks-trace-") as folder:
        try:
            hlo = Hlo.of(compiled, program.traced.jaxpr)
            start_trace(Path(folder))
        except (ValueError, RuntimeError) as error:
            return TimeTable(missing=f"No times: {error}")
        try:
            steps.take(count)
        finally:
            jax.profiler.stop_trace()
        return time_table(hlo, Path(folder), untraced_secs)
