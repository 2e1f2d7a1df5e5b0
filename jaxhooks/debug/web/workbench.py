"""What the page knows of the jobs between two requests, and the commands that it can give."""

import re
import threading
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxhooks.debug.remote.front import Front, take_steps, value_in_words, whole_number
from jaxhooks.debug.remote.job import Event, Job
from jaxhooks.debug.summary import NumericSummary
from jaxhooks.debug.watch.packing import Value
from jaxhooks.escaping import printable_lines
from jaxhooks.summaries.series import Series, series_of

_MOST_SIGHTINGS = 500  # of one value


class Sighting(NamedTuple):
    """A watched value at one step."""

    step: int
    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, step: int, value: Value) -> "Sighting":
        if isinstance(value, NumericSummary):
            return cls(step, value.mean, value.min, value.max)
        numbers = real_numbers(value)
        finite = numbers[np.isfinite(numbers)] if np.isfinite(numbers).any() else np.array(np.nan)
        return cls(step, finite.mean(), finite.min(), finite.max())


class Workbench(Front):
    """Its lock is taken after the server's, so no method calls a job while it holds it.

    Attributes:
        remark: the last thing that was said of a job, as of a replay's faithfulness.
    """

    def __init__(self, hold_before: int | None = None, **settings: Any) -> None:
        super().__init__(hold_before, **settings)
        self.remark = ""
        self._lock = threading.Lock()
        self._sightings: dict[Job, dict[str, deque[Sighting]]] = defaultdict(dict)
        self._unwatched: dict[Job, set[str]] = defaultdict(set)  # whose values may still arrive
        self._holds: dict[Job, int] = defaultdict(int)

    def run(self) -> None:
        threading.Event().wait()

    def say(self, *lines: str) -> None:
        if self.server.jobs:
            self.remark = " ".join(lines)
        print(printable_lines("\n".join(lines)), flush=True)

    def job(self, number: str) -> Job | None:
        """The job with that number. By default it is the first that is connected, or the last."""
        jobs = self.server.jobs
        if number.isdecimal() and 1 <= int(number) <= len(jobs):
            return jobs[int(number) - 1]
        return next((job for job in jobs if job.connected), jobs[-1] if jobs else None)

    def hold_number(self, job: Job) -> int:
        """Tells one hold from the next, even at one step, as after a rollback. 0 if it runs."""
        return self._holds[job] if job.held_before else 0

    def watched(self, job: Job) -> list[tuple[str, int, str]]:
        """The name, the last step and the last value in words, of each that has arrived."""
        with self._lock:
            names = [*self._sightings[job]]
        latest = job.latest
        return [(name, latest[name][0], value_in_words(latest[name][1])) for name in names]

    def curve(self, job: Job, name: str) -> Series | None:
        """A watched value's mean, least and greatest element, over its last steps."""
        with self._lock:
            sightings = [*self._sightings[job].get(name, ())]
        return series_of(*zip(*sightings, strict=True)) if len(sightings) > 1 else None

    def do(self, job: Job, fields: Mapping[str, str]) -> None:
        """Carries out a command of the page. It gives a `pattern`, or a `name` as it is."""
        pattern = re.escape(fields["name"]) if "name" in fields else fields.get("pattern", "")
        match fields.get("action"):
            case "hold":
                job.hold()
            case "step":
                if job.connected and job.held_before is None:
                    raise ValueError("The job is running. Hold it first.")
                take_steps(job, whole_number(fields.get("count") or "1"))
            case "continue":
                job.resume()
            case "break" if "name" not in fields and pattern.isdecimal():
                job.break_at(int(pattern))
            case "break":
                job.break_on(pattern)
            case "delete":
                job.clear_breakpoints()
            case "watch":
                every = whole_number(fields.get("every") or "1")
                names = job.watch(pattern, summary=True, every_steps=every)
                with self._lock:
                    self._unwatched[job].difference_update(names)
            case "unwatch":
                names = job.unwatch(pattern or ".*")
                with self._lock:
                    self._unwatched[job].update(names if pattern else self._sightings[job])
                    for name in self._unwatched[job] & self._sightings[job].keys():
                        del self._sightings[job][name]
            case other:
                raise ValueError(f"There is no command {other!r}.")

    def _show(self, event: Event) -> None:
        job = event.job
        with self._lock:
            self._holds[job] += event.kind == "held"
            for name, value in event.values.items():
                if name not in self._unwatched[job]:
                    seen = self._sightings[job].setdefault(name, deque(maxlen=_MOST_SIGHTINGS))
                    seen.append(Sighting.of(event.step, value))


def real_numbers(array: np.ndarray) -> np.ndarray:
    """As float64. A complex number counts by its magnitude."""
    return np.asarray(abs(array) if array.dtype.kind == "c" else array).astype(np.float64)
