"""While storage fails: when to try again, and when to give up."""

import time
from collections.abc import Callable

from jaxhooks.background import Backoff, wait_until
from jaxhooks.notices import notice

LEAST_PATIENCE_SECS, MOST_PATIENCE_SECS = 10.0, 1800.0
_NAP_SECS = 0.02


class Outage:
    """A job waits for as long as it has run, within bounds: a young one has little to lose.

    Real time counts beside the job's clock, which may stand still while the job waits.

    Attributes:
        step: that of the first save that failed, or of the job's newest checkpoint.
        error: the latest.
        patience: in real seconds.
    """

    def __init__(
        self, step: int, error: BaseException, age: float, clock: Callable[[], float]
    ) -> None:
        self.step = step
        self.error = error
        self.patience = min(max(age, LEAST_PATIENCE_SECS), MOST_PATIENCE_SECS)
        self._clock = clock
        self._began = self._tried = clock(), time.monotonic()
        self._backoff = Backoff()

    @property
    def is_over(self) -> bool:
        """Whether the next try is the last."""
        on_clock, real = self._since(self._began)
        return on_clock >= MOST_PATIENCE_SECS or real >= self.patience

    @property
    def is_due(self) -> bool:
        return max(self._since(self._tried)) >= self._backoff.secs or self.is_over

    def go_on(self, error: BaseException) -> None:
        """Another try has failed."""
        self.error = error
        self._tried = self._clock(), time.monotonic()
        self._backoff.lengthen()

    def sleep_until_due(self) -> None:
        wait_until(lambda: self.is_due, every_secs=_NAP_SECS)

    def _since(self, moment: tuple[float, float]) -> tuple[float, float]:
        return self._clock() - moment[0], time.monotonic() - moment[1]


class ReadRetries:
    """Waits between the tries of one read, for as long as a save would.

    `begin_outage` makes the `Outage` from the first error.
    """

    def __init__(self, what: str, begin_outage: Callable[[BaseException], Outage]) -> None:
        self._what = what
        self._begin_outage = begin_outage
        self._outage: Outage | None = None

    def wait(self, error: BaseException) -> bool:
        """A try has failed. Returns when it is time for the next, or False if it was the last."""
        if self._outage is None:
            self._outage = self._begin_outage(error)
            notice(
                "read-failed",
                f"Could not read {self._what} ({error}). The job waits, and tries again for "
                f"{self._outage.patience:.0f} s.",
            )
        elif self._outage.is_over:
            return False
        else:
            self._outage.go_on(error)
        self._outage.sleep_until_due()
        return True
