"""Rates of steps and examples, and how much of the chips' peak they use."""

import math
from collections import Counter
from typing import Any, Unpack

from jaxhooks import checks
from jaxhooks.devices import chips
from jaxhooks.jaxprs.cost import step_flops
from jaxhooks.log import logger
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords
from jaxhooks.protocol.views import Program, Run


class StepCounterHook(Hook):
    """Writes `global_step/sec`, `examples/sec` and `utilisation`, without pausing the device.

    Its first run only starts the clock. It then reports at the first end of a run that is a full
    interval after its last report, and with `at_end` also on what is left at the stop.

    Args:
        flops_per_step: of the whole step, over all devices. By default they are counted.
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
        self._every_secs = self.schedule.every_secs or math.inf
        self._flops_per_step = _positive("flops_per_step", flops_per_step)
        self._peak_flops = _positive("peak_flops", peak_flops)

    def begin(self, ctx: Context) -> None:
        self._every_steps = ctx.in_steps(self.schedule).every_steps or math.inf
        peak = self._peak_flops or chips.peak_flops(ctx.mesh.devices.flat[0])
        self._capacity = peak * ctx.mesh.size if peak and ctx.is_chief else None
        self._flop_count = FlopCount(ctx.mesh.size)
        self._steps: Counter[int] = Counter()  # since the last report, by their batches' rows
        self._step = self._first_step = 0
        self._is_timing = False
        self._time = self._first_time = 0.0

    def on_compile(self, ctx: Context, program: Program) -> None:
        if self._capacity and not self._flops_per_step:
            self._flop_count.add(program)

    def after_run(self, ctx: Context, run: Run) -> None:
        self._step, self._time, count = ctx.step, run.finished_at, len(run.steps)
        if not self._is_timing:
            self._start_interval()
            return
        self._steps[run.examples // count] += count
        if (
            self._step - self._first_step >= self._every_steps
            or self._time - self._first_time >= self._every_secs
        ):
            self._report(ctx)

    def after_rewind(self, ctx: Context) -> None:
        self._is_timing = False

    def end(self, ctx: Context) -> None:
        if self.schedule.at_end and self._steps and self._is_timing:
            self._report(ctx)

    def _start_interval(self) -> None:
        self._first_step, self._first_time, self._steps = self._step, self._time, Counter()
        self._is_timing = True

    def _report(self, ctx: Context) -> None:
        secs = self._time - self._first_time
        if secs <= 0:
            return
        rates = {"global_step/sec": (self._step - self._first_step) / secs}
        if examples := sum(rows * count for rows, count in self._steps.items()):
            rates["examples/sec"] = examples / secs
        if self._capacity:
            flops = sum(
                count * (self._flops_per_step or self._flop_count.of(rows))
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


class FlopCount:
    """Counts over all devices, when first asked. Where it would be far off, it says so once."""

    def __init__(self, devices: int) -> None:
        self._devices = devices
        self._uncounted: list[Program] = []
        self._by_rows: dict[int, float] = {}
        self._has_failed = False

    def add(self, program: Program) -> None:
        self._uncounted.append(program)

    def of(self, rows: int) -> float:
        """The count for a batch of that many rows, or NaN."""
        while self._uncounted and not self._has_failed:
            if obstacle := self._count(self._uncounted.pop()):
                self._has_failed = True
                logger.info(
                    "Utilisation is not reported, because %s. To have it, give "
                    "StepCounterHook your own flops_per_step.",
                    obstacle,
                )
        return math.nan if self._has_failed else self._by_rows[rows]

    def _count(self, program: Program) -> str | None:
        """What stood in the way, if anything did."""
        try:
            flops = step_flops(program.jaxpr.jaxpr, program.compiled, self._devices)
        except ValueError as error:
            return str(error)
        rows = program.batch_size
        if not math.isclose(self._by_rows.setdefault(rows, flops), flops, rel_tol=0.01):
            return "batches with the same number of rows take different work"
        return None
