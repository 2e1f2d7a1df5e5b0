"""How the processes of one job tell each other what they know."""

import contextlib
import json
import sys
import traceback
from typing import Any

import jax

from jaxhooks.cluster import alarms, coordinator

_WAIT_SECS = 0.5  # Python handles no signal during a wait, so a long one is many short ones


class Peers:
    """The processes of one job or evaluation. All of them make their `Peers` in the same order."""

    def __init__(self) -> None:
        self.index: int = jax.process_index()
        self.count: int = jax.process_count()
        self._open = self.count > 1
        if self._open:
            compile_alike()
            self._watchdog = alarms.watch()
            self._watchdog.index = self.index
            self._watchdog.jobs_begun += 1
            self._watchdog.jobs_open += 1
            self._job = f"job/{self._watchdog.jobs_begun}"
            self._round = 0
            self._reported: BaseException | None = None

    def exchange(self, message: Any) -> list[Any]:
        """Every process's JSON-able `message`, in process order.

        Waits as long as the others take, but raises if one of them has left the job.
        """
        if self.count == 1:
            return [message]
        text = json.dumps(message)
        self._round += 1
        folder = f"{self._job}/{self._round}"
        coordinator.put(f"{folder}/from/{self.index}", text)
        # The last to arrive gathers for all, so the round trips do not grow with the processes.
        if coordinator.increment(f"{folder}/arrived") == self.count:
            texts = coordinator.under(f"{folder}/from")
            gathered = f"[{','.join(texts[str(index)] for index in range(self.count))}]"
            coordinator.put(f"{folder}/all", gathered)
            coordinator.delete(f"{self._job}/{self._round - 1}")
        else:
            gathered = self._wait_for(f"{folder}/all")
        return list(json.loads(gathered))

    def report_failure(self, error: BaseException) -> None:
        """Prints `error`, and ends all processes within a minute unless they settle it.

        They settle it by all calling `failure_agreed` or `close`. Does nothing when alone.
        """
        if not self._open:
            return
        if error is not self._reported:
            self._reported = error
            trace = "".join(traceback.format_exception(error))
            print(f"Process {self.index} failed:\n{trace}", end="", file=sys.stderr, flush=True)
        self._watchdog.raise_alarm(self._job, error)

    def failure_agreed(self) -> None:
        """Lifts the time limit, since all know of the failure. A later report sets it again."""
        if self._open:
            self._watchdog.withdraw_alarm(self._job)

    def close(self) -> None:
        """Leaves the job without waiting. The last to leave removes its keys."""
        if not self._open:
            return
        self._open = False
        self._watchdog.jobs_open -= 1
        with contextlib.suppress(RuntimeError):  # a lost store must not hide the job's own error
            coordinator.put(f"{self._job}/left/{self.index}", "")
            if coordinator.increment(f"{self._job}/closed") == self.count:
                self._watchdog.withdraw_alarm(self._job, everyones=True)
                coordinator.delete(self._job)

    def _wait_for(self, key: str) -> str:
        gone: list[int] = []
        while (value := coordinator.get(key, _WAIT_SECS)) is None:
            # Judged one wait later, as a process may leave just after it has answered.
            if gone:
                reasons = " ".join(f"{text.rstrip('.')}." for text in self._watchdog.alarms())
                raise RuntimeError(
                    f"Process {gone[0]} left the job while process {self.index} waited for it. "
                    + (reasons or "All processes must run the same jobs with the same hooks.")
                )
            gone = (
                sorted(map(int, coordinator.under(f"{self._job}/left"))) or self._watchdog.exited()
            )
        return value


def compile_alike() -> None:
    """Call before the processes run a program together."""
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        drop_source_locations()


def drop_source_locations() -> None:
    # JAX 0.12 pairs the all-reduces of CPU processes by a hash of the program that covers its paths
    # and line numbers. With the code in different folders they would wait for each other for ever.
    jax.config.update("jax_traceback_in_locations_limit", 0)
