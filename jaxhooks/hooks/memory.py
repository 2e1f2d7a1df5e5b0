"""Chooses a job's number of micro-batches, and explains a step that runs out of memory.

What reads compiled programs is imported only then.
"""

import contextlib
from typing import TYPE_CHECKING

from jaxhooks.data.layouts import Layout
from jaxhooks.devices.memory import is_out_of_memory, memory_limit
from jaxhooks.engine.job import InternalHook, Job
from jaxhooks.log import logger
from jaxhooks.programs.chosen_parts import follows_a_choice
from jaxhooks.programs.snapshots import Record, Snapshot
from jaxhooks.programs.state import InitialState
from jaxhooks.programs.tracing import TracedStep

if TYPE_CHECKING:
    from jaxhooks.debug.costing.fitting import Fitting


class MemoryHook(InternalHook):
    _layout: Layout | None = None  # the last that was traced

    def before_read(self, job: Job, record: Record) -> None:
        _keep(job, record)

    def after_load(self, job: Job, initial: InitialState, snapshot: Snapshot | None) -> None:
        if snapshot and job.is_replay:  # any other fork may have other batches and devices
            _keep(job, snapshot.record)

    def after_trace(self, job: Job, traced: TracedStep) -> None:
        self._layout = traced.layout
        if job.micro_batches is None and not job.runner.programs.ready and follows_a_choice(traced):
            from jaxhooks.debug.costing.fitting import choose_micro_batches

            count = max(job.peers.exchange(choose_micro_batches(_fitting(job, traced.layout))))
            job.use_micro_batches(count)
            if job.is_chief:
                logger.info("micro_batches='auto' is %d, the fewest that fit.", count)

    def on_failure(self, job: Job, error: BaseException) -> None:
        # GPUs share the work of a compilation, and the other processes have gone.
        can_compile = job.peers.count == 1 or job.runner.signature.platform != "gpu"
        if not (is_out_of_memory(error) and self._layout and can_compile):
            return
        with contextlib.suppress(Exception):  # the error matters more than its explanation
            fitting, programs = _fitting(job, self._layout), job.runner.programs
            program = programs.ready.get(self._layout) or fitting.program(job.runner.signature)
            error.add_note("\n" + fitting.explanation(program, programs.compiled.get(self._layout)))


def _keep(job: Job, record: Record) -> None:
    if job.micro_batches is None and record.get("micro_batches"):
        job.use_micro_batches(record["micro_batches"])


def _fitting(job: Job, layout: Layout) -> "Fitting":
    from jaxhooks.debug.costing.fitting import Fitting

    return Fitting(job.stepper.blueprint, layout, memory_limit(job.runner.signature.mesh))
