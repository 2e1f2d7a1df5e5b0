from jaxhooks import checks
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.hook import Hook


class StopAtStepHook(Hook):
    """Stops training at `last_step`, or `num_steps` after the step it starts from."""

    def __init__(self, *, last_step: int | None = None, num_steps: int | None = None) -> None:
        if (last_step is None) == (num_steps is None):
            raise ValueError(
                "Give exactly one of last_step and num_steps, but they are "
                f"last_step={last_step!r} and num_steps={num_steps!r}."
            )
        self._from_start = num_steps is not None
        self._steps = (
            checks.whole_number("num_steps", num_steps)
            if self._from_start
            else checks.whole_number("last_step", last_step, minimum=0)
        )

    def begin(self, ctx: Context) -> None:
        ctx.stop_at(self._steps + (ctx.step if self._from_start else 0))
