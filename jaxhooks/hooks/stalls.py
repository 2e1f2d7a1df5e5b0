"""Decides when a wait is too long. Pure: it is told what a job is doing, and how time passes."""

import re

from jaxhooks.protocol.activity import Kind

_TIMES_THE_LONGEST = 10
_STEPS = "steps"


class Stalls:
    """Attributes:
    waited: the seconds for which the job has been seen at one step, doing one sort of thing.
    """

    def __init__(self, first_step: int, time_limit: float, pause_time_limit: float) -> None:
        self.waited = 0.0
        self._step = self._first_step = first_step
        self._time_limit, self._pause_time_limit = time_limit, max(time_limit, pause_time_limit)
        self._task = ""
        self._longest: dict[str, float] = {}
        self._is_reported = False

    def look(self, step: int, kind: Kind, detail: str, secs: float) -> bool:
        """Takes a sample, `secs` after the last. True once for each wait that is too long."""
        task = self._task_of(step, kind, detail)
        if (step, task) != (self._step, self._task):
            self._longest[self._task] = max(self.waited, self._longest.get(self._task, 0.0))
            self._step, self._task, self.waited, self._is_reported = step, task, 0.0, False
            return False
        self.waited += secs
        least = self._time_limit if task == _STEPS else self._pause_time_limit
        limit = max(least, _TIMES_THE_LONGEST * self._longest.get(task, 0.0))
        if self.waited < limit or self._is_reported or kind == "caller":
            return False
        self._is_reported = True
        return True

    def _task_of(self, step: int, kind: Kind, detail: str) -> str:
        """A name for the waits that should take about as long as this one."""
        # A job that waits for a batch flits between the first two.
        if kind in ("stepping", "data") or detail.endswith(".after_run"):
            return "the first step" if step == self._first_step else _STEPS
        return re.sub(r" \d+$", "", detail)
