"""Rolls a job back for a hook, a limited number of times."""

from jaxhooks import checks
from jaxhooks.errors import ReplayError
from jaxhooks.hooks.checkpoint_saver import savers_of
from jaxhooks.notices import notice
from jaxhooks.protocol.hook import Context
from jaxhooks.protocol.schedule import Schedule
from jaxhooks.protocol.views import Run


class Rollbacks:
    """Writes their `count` as the curve that it is given.

    Attributes:
        last: for a hook's state, the step of the last one, and whether its point is owed.
    """

    def __init__(self, most: int, curve: str) -> None:
        self.count = 0
        self.last: tuple[int | None, bool] = None, False
        self._most = checks.whole_number("max_rollbacks", most)
        self._curve = curve

    def begin(self, ctx: Context) -> Schedule | None:
        """Returns a schedule if the hook must ask for saves itself.

        It must in a temporary workdir, which brings no default hooks.
        """
        if ctx.settings.workdir is not None or savers_of(ctx):
            return None
        ctx.keep_checkpoints(lambda checkpoints: [last.step for last in checkpoints[-1:]])
        return Schedule(every_secs=600)

    def after_run(self, ctx: Context, run: Run) -> None:
        if self.last[1]:
            self.last = self.last[0], False
            ctx.writer.scalars(int(run.steps[0]), {self._curve: self.count})

    def roll_back(self, ctx: Context) -> str | None:
        """Rolls back, from `on_halt`. If it cannot, it returns a sentence that says why."""
        refusal = "Training is not rolled back, because {}."
        if self.count >= self._most:
            return refusal.format(f"max_rollbacks={self._most} is used up")
        try:
            ctx.roll_back()
        except ReplayError as error:
            return refusal.format(error)
        self.count += 1
        ctx.request_save()  # or a resume would meet the same batches again
        # A step has one point. So a further rollback to it is logged at the next.
        self.last = ctx.step, self.last[0] == ctx.step
        if not self.last[1]:
            ctx.writer.scalars(ctx.step, {self._curve: self.count})
        notice(
            "rollback",
            f"{ctx.halt} Rolled back to step {ctx.step}, to go on with the batch after that one "
            f"(rollback {self.count} of at most {self._most}).",
        )
        return None
