"""Small hooks that call a function, stop at a step, or wait for another job."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

from jaxhooks import checks
from jaxhooks.background import wait_until
from jaxhooks.checkpointing.reading import latest_checkpoint
from jaxhooks.log import logger
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords
from jaxhooks.workdir import files
from jaxhooks.workdir.holds import held
from jaxhooks.workdir.paths import PathLike, resolve_path

_NAP_SECS = 0.05  # between looks at the clock and for a request to stop
_LEAST_SECS = 0.5  # between looks at the workdir


class CallbackHook(Hook):
    """Calls `fn(ctx)` on a schedule, while the device waits at that step.

    Examples:
        >>> def step(count, batch):
        ...     return count + 1, {"loss": 1 / (count + 1)}
        >>> hook = jh.CallbackHook(lambda ctx: print(ctx.step), every_steps=40)
        >>> result = jh.train(step, 0, None, steps=100, hooks=[hook])
        40
        80
    """

    _shows_settings = True

    def __init__(
        self, fn: Callable[[Context], object], **schedule: Unpack[ScheduleKeywords]
    ) -> None:
        checks.function("fn", fn)
        self.schedule = Schedule(**schedule)
        self._fn = fn

    def at_pause(self, ctx: Context) -> None:
        self._fn(ctx)


class FeedFnHook(Hook):
    """Passes the dict `feed_fn(step)` to the step function as keywords. The first step is 1.

    New values cause no compilation and no pause, but must keep their shapes and dtypes. `feed_fn`
    may be asked about a step early or again, so its answer should depend on the step alone.
    """

    def __init__(self, feed_fn: Callable[[int], Mapping[str, Any] | None]) -> None:
        checks.function("feed_fn", feed_fn)
        self._feed_fn = feed_fn

    def feed(self, step: int) -> Mapping[str, Any] | None:
        return self._feed_fn(step)


class FinalOpsHook(Hook):
    """Calls `fn(ctx)` on every process when training stops in order, after the last save.

    Attributes:
        value: what `fn` returned. None until then, and after an error or a signal.
    """

    _shows_settings = True

    def __init__(self, fn: Callable[[Context], Any]) -> None:
        checks.function("fn", fn)
        self._fn = fn
        self.value: Any = None

    def begin(self, ctx: Context) -> None:
        self.value = None

    def end(self, ctx: Context) -> None:
        self.value = self._fn(ctx)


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


class GlobalStepWaiterHook(Hook):
    """Holds training back until another job has saved `wait_until_step`, or a later step.

    Args:
        workdir: that job's. It need not exist yet.
        time_limit: after this many seconds, raise a `TimeoutError`. None waits for ever.
    """

    def __init__(
        self, wait_until_step: int, workdir: PathLike, *, time_limit: float | None = 3600
    ) -> None:
        self._step = checks.whole_number("wait_until_step", wait_until_step, minimum=0)
        self._workdir = resolve_path(workdir)
        self._time_limit = None if time_limit is None else checks.seconds("time_limit", time_limit)

    def begin(self, ctx: Context) -> None:
        if self._is_reached():
            return
        if self._workdir == ctx.workdir:
            raise ValueError(
                f"GlobalStepWaiterHook would wait for step {self._step} in {self._workdir}, which "
                "is this job's own workdir. Name the workdir of another job."
            )
        if ctx.is_chief:
            logger.info("Waiting for step %d in %s.", self._step, self._workdir)
        by = f"a wait for step {self._step} in {self._workdir}"
        with held(ctx.workdir if ctx.is_chief else None, ctx.step + 1, by):
            self._wait(ctx)

    def _wait(self, ctx: Context) -> None:
        began = ctx.now()
        poll_secs = max(_LEAST_SECS, files.system_of(self._workdir).poll_secs)

        def is_late() -> bool:
            return self._time_limit is not None and ctx.now() - began >= self._time_limit

        def must_give_up() -> bool:
            return ctx.stop_requested or is_late()

        while True:
            gives_up = wait_until(must_give_up, every_secs=_NAP_SECS, time_limit=poll_secs)
            if ctx.stop_requested or self._is_reached():
                return
            if gives_up:
                raise TimeoutError(self._complaint())

    def _is_reached(self) -> bool:
        return (latest_checkpoint(self._workdir) or 0) >= self._step

    def _complaint(self) -> str:
        latest = latest_checkpoint(self._workdir)
        found = "no checkpoint" if latest is None else f"only reached step {latest}"
        return (
            f"GlobalStepWaiterHook waited {self._time_limit:g} s for step {self._step} in "
            f"{self._workdir}, which has {found}. Check that its job is running and saves, or "
            "raise time_limit."
        )
