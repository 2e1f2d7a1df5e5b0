"""Traces of exact steps, on a schedule or on request."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, Unpack

import jax
from etils import epath

from jaxhooks import checks
from jaxhooks.devices.profiling import start_trace
from jaxhooks.engine.job import job_of
from jaxhooks.log import logger
from jaxhooks.notices import for_this_job, notice
from jaxhooks.programs.program import StepProgram
from jaxhooks.programs.tracing import StepCall
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords
from jaxhooks.protocol.views import Run
from jaxhooks.trees import PyTree
from jaxhooks.workdir import traces

_CostsOfTrace = Callable[[Path], traces.StoredCosts]  # gets the folder that JAX has written


class ProfilerHook(Hook):
    """Traces `num_steps` steps, the first being the scheduled one, and on `jaxhooks profile`.

    Each trace opens in XProf, and is also `logs/train/timeline-<first step>.json`, a Chrome trace.
    `jaxhooks report` shows the newest one's time and memory by source line.
    Traced steps run one at a time, each under a marker. A trace that fails is only a warning.

    A trace never has the step's first compilation. One that falls due during another does not
    start. A stop cuts a trace short, and the resume traces the rest. A step that is traced again
    replaces its trace. Each is written to TMPDIR first, and a thread copies it to the workdir.
    """

    needs_workdir = True

    def __init__(self, *, num_steps: int = 3, **schedule: Unpack[ScheduleKeywords]) -> None:
        self.schedule = Schedule(**schedule)
        if self.schedule.at_end:
            raise ValueError(
                "ProfilerHook cannot take at_end=True, since no step is left to trace then. "
                "Give every_steps or every_secs alone."
            )
        self.num_steps = checks.whole_number("num_steps", num_steps)
        self._window_end = 0  # the last step to trace, so far
        self._tracer: _Tracer | None = None
        self._requests: traces.TraceRequests | None = None

    @classmethod
    def on_request(cls, *, num_steps: int = 3) -> Self:
        """A hook that traces only when `jaxhooks profile` asks. A job with a workdir has one."""
        hook = cls(num_steps=num_steps, every_steps=1)
        hook.schedule = None
        return hook

    def begin(self, ctx: Context) -> None:
        assert ctx.workdir is not None
        self._tracer = _Tracer(ctx.workdir, lambda: ctx.owns_workdir)
        self._requests = traces.TraceRequests(ctx.workdir) if ctx.is_chief else None
        if ctx.is_chief:
            traces.remove_drafts(ctx.workdir)
        if self.schedule and self.schedule.first_step == ctx.step == 0:
            ctx.pause_before(1)  # there is no step 0 to trace

    def after_run(self, ctx: Context, run: Run) -> None:
        if self._requests and self._requests.pending and ctx.step >= self._window_end:
            self._requests.pending = False
            ctx.pause_before(ctx.step + 1)

    def before_step(self, ctx: Context, call: StepCall) -> None:
        assert self._tracer
        if call.step > self._window_end:
            self._window_end = call.step + self.num_steps - 1
        if ctx.is_chief and not self._tracer.has_begun:
            self._tracer.tabulate(_costs_of(ctx, call))
        self._tracer.begin_step(call.step)
        ctx.pause_at(call.step)

    def at_pause(self, ctx: Context) -> None:
        assert self._tracer
        self._tracer.end_step()
        if ctx.step < self._window_end:
            ctx.pause_before(ctx.step + 1)
        if ctx.step >= self._window_end or ctx.step == ctx.last_step:
            self._tracer.finish()

    def after_rewind(self, ctx: Context) -> None:
        assert self._tracer
        self._tracer.finish()

    def close(self) -> None:
        requests = self._requests
        tracer = self._tracer
        self._requests = None
        self._tracer = None
        if requests:
            requests.close()
        if tracer:
            tracer.close()

    def get_state(self) -> int:
        return self._window_end

    def set_state(self, saved: int) -> None:
        self._window_end = saved


def _costs_of(ctx: Context, call: StepCall) -> _CostsOfTrace | None:
    """For the program that takes that step."""

    def form(batch: PyTree) -> object:
        return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), batch)

    programs = job_of(ctx).runner.programs
    for layout, program in programs.ready.items():
        is_only = len(programs.ready) == 1
        if is_only or form(program.traced.abstract_call().batch) == form(call.batch):
            return functools.partial(_costs, call.step, program, programs.compiled[layout])
    return None


class _Tracer:
    """Records consecutive steps into one trace, which a thread then copies to the workdir."""

    def __init__(self, workdir: epath.Path, may_write: Callable[[], bool]) -> None:
        self._workdir = workdir
        self._may_write = may_write
        self._steps = range(0)
        self._scratch: Path | None = None  # while a trace of ours is running
        self._costs: _CostsOfTrace | None = None
        self._marker = contextlib.ExitStack()
        self._copier = ThreadPoolExecutor(1, "jaxhooks-traces")
        self._copy: tuple[int, Future[None]] | None = None

    @property
    def has_begun(self) -> bool:
        return bool(self._steps)

    def tabulate(self, costs: _CostsOfTrace | None) -> None:
        """Has the next trace come with its time and memory by line."""
        self._costs = costs

    def begin_step(self, step: int) -> None:
        self.end_step()
        if not self._steps:
            self._steps = range(step, step)
            self._start(step)
        self._steps = range(self._steps.start, step + 1)
        if self._scratch:
            self._marker.enter_context(jax.profiler.StepTraceAnnotation("train", step_num=step))

    def end_step(self) -> None:
        self._marker.close()

    def finish(self) -> None:
        self.end_step()
        scratch = self._scratch
        steps = self._steps
        self._scratch = None
        self._steps = range(0)
        costs = self._costs
        self._costs = None
        if scratch is None:
            return
        try:
            jax.profiler.stop_trace()
        except Exception as error:
            # JAX 0.10 starts no other trace until a stop succeeds: make room, and stop again.
            shutil.rmtree(scratch, ignore_errors=True)
            with contextlib.suppress(Exception):
                jax.profiler.stop_trace()
            shutil.rmtree(scratch, ignore_errors=True)
            _warn(steps.start, error)
        else:
            publish = for_this_job(self._publish)
            self._copy = steps.start, self._copier.submit(publish, scratch, steps, costs)

    def close(self) -> None:
        with self._copier:
            self.finish()
            self._await_copy()

    def _start(self, step: int) -> None:
        self._await_copy()
        scratch = None
        try:
            # Not the workdir: JAX has its own storage client, and reports a bad path too late.
            scratch = Path(tempfile.mkdtemp(prefix="jaxhooks-trace-"))
            start_trace(scratch)
        except Exception as error:
            if scratch:
                scratch.rmdir()
            _warn(step, error)
        else:
            self._scratch = scratch

    def _publish(self, scratch: Path, steps: range, costs: _CostsOfTrace | None) -> None:
        try:
            if not self._may_write():
                return
            if costs:
                traces.write_costs(self._workdir, costs(scratch))
            limit = traces.publish(
                scratch, self._workdir, steps.start, jax.process_index(), jax.process_count()
            )
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        if jax.process_index() == 0:
            logger.info("Traced steps %d to %d into %s/logs", steps[0], steps[-1], self._workdir)
        if limit is not None:
            notice(
                "trace-truncated",
                f"The trace of steps {steps[0]} to {steps[-1]} reached the profiler's limit of "
                f"{limit:,} events, so its timeline lacks the later ones, and perhaps whole steps. "
                "Trace fewer steps with ProfilerHook(num_steps=), or raise the limit with the "
                f"environment variable {traces.LIMIT_VARIABLE}.",
                once=True,
                about="traces",
                on_every_process=True,
            )

    def _await_copy(self) -> None:
        if self._copy is None:
            return
        step, future = self._copy
        self._copy = None
        error = future.exception()
        if error:
            _warn(step, error)


def _costs(step: int, program: StepProgram, compiled: Any, scratch: Path) -> traces.StoredCosts:
    from jaxhooks.debug.costing.hlo import Hlo
    from jaxhooks.debug.costing.memories import memory_table
    from jaxhooks.debug.costing.tables import MemoryTable, TimeTable
    from jaxhooks.debug.costing.times import time_table

    try:
        times = time_table(Hlo.of(compiled, program.traced.jaxpr), scratch)
    except Exception as error:  # the trace itself is still of use
        times = TimeTable(missing=f"No times: {error}")
    try:
        memory = memory_table(program, compiled)
    except Exception as error:
        memory = MemoryTable(missing=f"No memory: {error}")
    return traces.StoredCosts(step, times.to_store(), memory.to_store())


def _warn(step: int, error: BaseException) -> None:
    notice(
        "trace-failed",
        f"The trace from step {step} failed ({type(error).__name__}: {error}). "
        "Training is not affected.",
        on_every_process=True,
    )
