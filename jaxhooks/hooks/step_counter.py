from typing import Unpack

from jaxhooks.engine.context import Context
from jaxhooks.engine.hook import Hook, Run
from jaxhooks.engine.schedule import Schedule, ScheduleKeywords


class StepCounterHook(Hook):
    """Writes `global_step/sec`, counting finished steps, without pausing the device.

    Its first run only starts the clock. It then reports at the first end of a run that is a full
    interval after its last report.
    """

    schedule: Schedule

    def __init__(self, **schedule: Unpack[ScheduleKeywords]) -> None:
        self.schedule = Schedule(**schedule)

    def begin(self, ctx: Context) -> None:
        self._mark: tuple[int, float] | None = None

    def after_run(self, ctx: Context, run: Run) -> None:
        now = ctx.now()
        if self._mark is None or run.steps[0] <= self._mark[0]:
            self._mark = ctx.step, now
            return
        steps, secs = ctx.step - self._mark[0], now - self._mark[1]
        every_steps, every_secs = self.schedule.every_steps, self.schedule.every_secs
        if secs > 0 and (
            steps >= (every_steps or float("inf")) or secs >= (every_secs or float("inf"))
        ):
            ctx.writer.scalars(ctx.step, {"global_step/sec": steps / secs})
            self._mark = ctx.step, now
