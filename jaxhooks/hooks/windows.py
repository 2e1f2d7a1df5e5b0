"""The metrics of the steps since a hook's last report, reduced to one value and to a range."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxhooks.protocol.views import Run

WindowReduce = Literal["last", "mean"] | Callable[[np.ndarray], Any]
_Rows = dict[str, tuple[np.ndarray, ...]]
_RECENT_RUNS = 2
_MOST_WAITING = 64  # runs, whose rows are then reduced together


class Window:
    """The metrics of the steps since the last report, and their reduction.

    The result does not depend on how steps were grouped into runs, or on a resume.
    "mean" keeps a sum. A function gets each metric's rows, so it keeps all of them.
    """

    def __init__(self, reduce: WindowReduce) -> None:
        if reduce not in ("last", "mean") and not callable(reduce):
            raise ValueError(
                f"reduce must be 'last', 'mean' or a function of the rows, but is {reduce!r}."
            )
        self._reduce = reduce
        self.clear()

    def clear(self) -> None:
        self._held: dict[str, Any] = {}
        self._counts: dict[str, int] = {}

    def add(self, metrics: Mapping[str, np.ndarray], steps: slice) -> None:
        """Takes in that slice of each metric's rows."""
        for name, values in metrics.items():
            rows = values[steps]
            if self._reduce == "last":
                self._held[name] = rows[-1]
            elif self._reduce == "mean":
                self._add_to_sum(name, rows)
            else:
                held = self._held.get(name)
                if not held or held[0].shape[1:] != rows.shape[1:]:
                    held = []
                    self._held[name] = held
                held.append(rows.copy())

    def result(self) -> dict[str, Any]:
        if self._reduce == "last":
            return dict(self._held)
        if self._reduce == "mean":
            return {name: total / self._counts[name] for name, total in self._held.items()}
        return {name: self._reduce(np.concatenate(rows)) for name, rows in self._held.items()}

    def get_state(self) -> dict[str, Any]:
        held = self._held
        if callable(self._reduce):
            held = {name: [np.concatenate(rows)] for name, rows in held.items()}
        return {"reduce": self.kind, "held": held, "counts": self._counts}

    def set_state(self, saved: dict[str, Any]) -> None:
        self.clear()
        if saved["reduce"] == self.kind:  # the hook may differ from the one that saved
            self._held = saved["held"]
            self._counts = saved["counts"]

    @property
    def kind(self) -> str:
        return "function" if callable(self._reduce) else self._reduce

    def _add_to_sum(self, name: str, rows: np.ndarray) -> None:
        terms = rows.astype(np.complex128 if np.iscomplexobj(rows) else np.float64)
        if name not in self._held or np.shape(self._held[name]) != terms.shape[1:]:
            self._held[name] = np.zeros(terms.shape[1:])
            self._counts[name] = 0
        with np.errstate(invalid="ignore", over="ignore"):
            terms[0] += self._held[name]
            self._held[name] = terms.cumsum(axis=0)[-1]  # in order, unlike sum
        self._counts[name] += len(terms)


class Extremes:
    """The least and the greatest of each real number in the metrics. NaN is neither.

    A metric with more than `most_values` numbers a step is passed over.
    """

    def __init__(self, most_values: int) -> None:
        self.most_values = most_values
        self._rows: _Rows = {}
        self._recent: deque[tuple[Run, _Rows]] = deque(maxlen=_RECENT_RUNS)  # and what came before

    def clear(self) -> None:
        self._rows = {}

    def note(self, run: Run) -> None:
        """Call it before that run's steps are added, so that `go_back` can undo them."""
        self._recent.append((run, dict(self._rows)))

    def add(self, metrics: Mapping[str, np.ndarray], steps: slice) -> None:
        """Takes in that slice of each metric's rows."""
        for name, values in metrics.items():
            if values.size > self.most_values * len(values) or values.dtype.kind == "c":
                continue
            waiting = self._rows.get(name, ())
            if waiting and waiting[0].shape[1:] != values.shape[1:]:
                waiting = ()
            elif len(waiting) >= _MOST_WAITING:
                waiting = (_extremes_of(waiting),)
            self._rows[name] = (*waiting, values[steps].astype(np.float64))

    def go_back(self, step: int) -> dict[str, np.ndarray]:
        """Leaves those from the last due step up to that one, and returns that step's metrics.

        Both are empty unless it is a step of the last few runs.
        """
        recent = [
            (run, rows) for run, rows in self._recent if run.steps[0] <= step <= run.steps[-1]
        ]
        self._recent.clear()
        self.clear()
        if not recent:
            return {}
        run, before = recent[-1]
        first = int(run.steps[0])
        reported = run.due[run.due <= step]
        self._rows = {} if len(reported) else before
        start = int(reported[-1]) + 1 if len(reported) else first
        if start <= step:
            self.add(run.metrics, slice(start - first, step + 1 - first))
        return {name: values[step - first] for name, values in run.metrics.items()}

    def get_state(self) -> dict[str, np.ndarray]:
        """For each metric, an array of two rows: the least values and the greatest."""
        return {name: _extremes_of(waiting) for name, waiting in self._rows.items()}

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        self._rows = {name: (rows,) for name, rows in saved.items()}
        self._recent.clear()


def _extremes_of(parts: Sequence[np.ndarray]) -> np.ndarray:
    rows = np.concatenate(parts)
    return np.array([np.fmin.reduce(rows), np.fmax.reduce(rows)])
