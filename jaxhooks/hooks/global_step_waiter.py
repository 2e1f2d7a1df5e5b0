import time

from jaxhooks import checks
from jaxhooks.checkpointing.reading import latest_checkpoint
from jaxhooks.log import logger
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.hook import Hook
from jaxhooks.workdir.files import is_remote
from jaxhooks.workdir.paths import WorkdirLike, resolve_path

_NAP_SECS = 0.05  # between looks at the clock and for a request to stop
_LOCAL_NAPS, _REMOTE_NAPS = 10, 200  # between looks at the workdir


class GlobalStepWaiterHook(Hook):
    """Holds training back until another job has saved `wait_until_step`, or a later step.

    Args:
        workdir: that job's. It need not exist yet.
        time_limit: after this many seconds, raise a `TimeoutError`. None waits for ever.
    """

    def __init__(
        self, wait_until_step: int, workdir: WorkdirLike, *, time_limit: float | None = 3600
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
        began = ctx.now()
        while True:
            for _ in range(_REMOTE_NAPS if is_remote(self._workdir) else _LOCAL_NAPS):
                if ctx.stop_requested:
                    return
                if late := self._time_limit is not None and ctx.now() - began >= self._time_limit:
                    break
                time.sleep(_NAP_SECS)
            if self._is_reached():
                return
            if late:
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
