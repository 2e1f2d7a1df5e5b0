"""Rates of steps and examples, and how much of the chips' peak they use."""

import math
from collections import Counter
from typing import Any, Unpack

from jaxhooks import checks
from jaxhooks.devices import chips
from jaxhooks.hooks.flops import CompilerCount
from jaxhooks.programs.program import Program
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.hook import Hook, Run
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords


class StepCounterHook(Hook):
    """Writes `global_step/sec`, `examples/sec` and `utilisation`, without pausing the device.

    Its first run only starts the clock. It then reports at the first end of a run that is a full
    interval after its last report, and with `at_end` also on what is left at the stop.

    Args:
        flops_per_step: of the whole step, over all devices. By default, the compiler's count.
        peak_flops: a second, of one device. By default its dense bfloat16 peak, if that is known.
    """

    schedule: Schedule

    def __init__(
        self,
        *,
        flops_per_step: float | None = None,
        peak_flops: float | None = None,
        **schedule: Unpack[ScheduleKeywords],
    ) -> None:
        self.schedule = Schedule(**schedule)
        if self.schedule.first_step is not None:
            raise ValueError(
                f"StepCounterHook cannot take first_step={self.schedule.first_step}, since it "
                "counts from the end of its first run. Give every_steps alone."
            )
        self._every_steps = self.schedule.every_steps or math.inf
        self._every_secs = self.schedule.every_secs or math.inf
        self._flops_per_step = _positive("flops_per_step", flops_per_step)
        self._peak_flops = _positive("peak_flops", peak_flops)

    def begin(self, ctx: Context) -> None:
        peak = self._peak_flops or chips.peak_flops(ctx.mesh.devices.flat[0])
        self._capacity = peak * ctx.mesh.size if peak and ctx.is_chief else None
        self._compiler_count = CompilerCount(ctx.mesh.size)
        self._steps: Counter[int] = Counter()  # since the last report, by their batches' rows
        self._step = self._first_step = -1
        self._time = self._first_time = 0.0

    def on_compile(self, ctx: Context, program: Program) -> None:
        if self._capacity and not self._flops_per_step:
            self._compiler_count.add(program)

    def after_run(self, ctx: Context, run: Run) -> None:
        previous, count = self._step, len(run.steps)
        self._step, self._time = ctx.step, run.finished_at
        if self._step - count != previous:  # the first run, or the first after a rollback
            self._start_interval()
            return
        self._steps[run.examples // count] += count
        if (
            self._step - self._first_step >= self._every_steps
            or self._time - self._first_time >= self._every_secs
        ):
            self._report(ctx)

    def end(self, ctx: Context) -> None:
        if self.schedule.at_end and self._steps and self._step == ctx.step:
            self._report(ctx)

    def _start_interval(self) -> None:
        self._first_step, self._first_time, self._steps = self._step, self._time, Counter()

    def _report(self, ctx: Context) -> None:
        secs = self._time - self._first_time
        if secs <= 0:
            return
        rates = {"global_step/sec": (self._step - self._first_step) / secs}
        if examples := sum(rows * count for rows, count in self._steps.items()):
            rates["examples/sec"] = examples / secs
        if self._capacity:
            flops = sum(
                count * (self._flops_per_step or self._compiler_count.of(rows))
                for rows, count in self._steps.items()
            )
            if not math.isnan(flops):
                rates["utilisation"] = flops / secs / self._capacity
        ctx.writer.scalars(ctx.step, rates)
        self._start_interval()


def _positive(name: str, value: Any) -> float | None:
    if value is None:
        return None
    return checks.positive_number(name, value, "a positive number, such as 2e14")
