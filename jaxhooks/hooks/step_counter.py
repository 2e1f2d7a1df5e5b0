"""Rates of steps and examples, and how much of the chips' peak they use."""

import math
from collections import Counter
from typing import Any, Unpack

from jaxhooks import checks
from jaxhooks.devices import chips
from jaxhooks.devices.memory import memory_in_use
from jaxhooks.hooks.reporting import IntervalHook
from jaxhooks.jaxprs.cost import step_flops
from jaxhooks.log import logger
from jaxhooks.protocol.hook import Context
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords
from jaxhooks.protocol.views import Program, Run


class StepCounterHook(IntervalHook):
    """Writes `global_step/sec`, `examples/sec` and `utilisation`, without pausing the device.

    Where the devices report it, it also writes `memory/bytes_in_use` and
    `memory/peak_bytes_in_use`.

    Its first run only starts the clock. It then reports at the first end of a run that is a full
    interval after its last report, and with `at_end` also on what is left at the stop.

    It refuses `first_step`. The default count of FLOPs is the larger of two. Its own covers
    products and convolutions, through loops and Pallas kernels. The compiler's adds other
    operations and duplicated work, but counts a loop's body once and no cuBLAS call. With products
    in a `while_loop` or in cuDNN's attention, or work that differs between batches of as many rows,
    it asks for `flops_per_step`.

    Peaks are known for TPU v4 to TPU7x, and NVIDIA's A10, A40, A100, L4, L40, L40S, H100, H200,
    GH200, B200, B300, GB200, GB300, RTX A6000, RTX 6000 Ada, and GeForce RTX 3080, 3090, 4080, 4090
    and 5090.

    Args:
        flops_per_step: of the whole step, over all devices. By default they are counted.
        peak_flops: a second, of one device. By default its dense bfloat16 peak, if that is known.
    """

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
        super().begin(ctx)
        self._every_steps = ctx.in_steps(self.schedule).every_steps or math.inf
        peak = self._peak_flops or chips.peak_flops(ctx.mesh.devices.flat[0])
        self._capacity = peak * ctx.mesh.size if peak and ctx.is_chief else None
        self._flop_count = FlopCount(ctx.mesh.size)
        self._steps: Counter[int] = Counter()  # since the last report, by their batches' rows
        self._since: tuple[int, float] | None = None  # the step and time that began the interval
        self._time = 0.0

    def on_compile(self, ctx: Context, program: Program) -> None:
        if self._capacity and not self._flops_per_step:
            self._flop_count.add(program)

    def after_run(self, ctx: Context, run: Run) -> None:
        self._time = run.finished_at
        if self._since is None:
            self._start_interval(ctx)
            return
        for rows in set(run.batch_sizes):
            self._steps[rows] += run.batch_sizes.count(rows)
        step, time = self._since
        if ctx.step - step >= self._every_steps or self._time - time >= self._every_secs:
            self._report(ctx, self._time - time)

    def after_rewind(self, ctx: Context) -> None:
        super().after_rewind(ctx)
        self._since = None

    def _report_at_end(self, ctx: Context) -> None:
        if self._steps and self._since is not None:
            _, time = self._since
            self._report(ctx, self._time - time)

    def _start_interval(self, ctx: Context) -> None:
        self._since = ctx.step, self._time
        self._steps = Counter()

    def _report(self, ctx: Context, secs: float) -> None:
        if secs <= 0:
            return
        rates = {"global_step/sec": self._steps.total() / secs}
        examples = sum(rows * count for rows, count in self._steps.items())
        if examples:
            rates["examples/sec"] = examples / secs
        if self._capacity:
            flops = sum(
                count * (self._flops_per_step or self._flop_count.of(rows))
                for rows, count in self._steps.items()
            )
            if not math.isnan(flops):
                rates["utilisation"] = flops / secs / self._capacity
        memory = {f"memory/{name}": count for name, count in memory_in_use(ctx.mesh).items()}
        ctx.writer.scalars(ctx.step, rates | memory)
        self._reported_at = ctx.step
        self._start_interval(ctx)


def _positive(name: str, value: Any) -> float | None:
    if value is None:
        return None
    return checks.positive_number(name, value, "a positive number, such as 2e14")


class FlopCount:
    """A step's operations over all devices, counted when first asked for.

    If the count would be far off there is none, and the reason is logged once.
    """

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
            obstacle = self._count(self._uncounted.pop())
            if obstacle:
                self._has_failed = True
                logger.info(
                    "Utilisation is not reported, because %s. To have it, give "
                    "StepCounterHook your own flops_per_step.",
                    obstacle,
                )
        return math.nan if self._has_failed else self._by_rows[rows]

    def _count(self, program: Program) -> str | None:
        """Counts a program's operations. Returns the reason if it cannot."""
        try:
            flops = step_flops(program.jaxpr.jaxpr, program.compiled, self._devices)
        except ValueError as error:
            return str(error)
        rows = program.batch_size
        if not math.isclose(self._by_rows.setdefault(rows, flops), flops, rel_tol=0.01):
            return "batches with the same number of rows take different work"
        return None
