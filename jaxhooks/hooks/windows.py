"""The metrics of the steps since a hook's last report, reduced to one value and to a range."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxhooks.protocol.views import Run

WindowReduce = Literal["last", "mean"] | Callable[[np.ndarray], Any]
_RECENT_RUNS = 2
_MOST_PARTS = 128
_MOST_BYTES = 4 << 20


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


class _Part(NamedTuple):
    """Some rows of each metric."""

    metrics: Mapping[str, np.ndarray]
    rows: slice


class Extremes:
    """The least and the greatest of each real number in the metrics. NaN is neither.

    A metric with more than `most_values` numbers a step is passed over. Rows are reduced late and
    many at a time, since a call of NumPy for each metric of each run would cost more than a step.
    """

    def __init__(self, most_values: int) -> None:
        self.most_values = most_values
        self._parts: tuple[_Part, ...] = ()
        self._bytes = 0  # of the runs that those keep alive
        # The last runs, each with the parts that came before it.
        self._recent: deque[tuple[Run, tuple[_Part, ...]]] = deque(maxlen=_RECENT_RUNS)

    def clear(self) -> None:
        self._parts = ()

    def note(self, run: Run) -> None:
        """Call it before that run's steps are added, so that `go_back` can undo them."""
        if len(self._parts) >= _MOST_PARTS or self._bytes > _MOST_BYTES:
            self._parts = (_Part(self.get_state(), slice(None)),)
        if len(self._parts) <= 1:
            self._bytes = 0
        self._bytes += sum([values.nbytes for values in run.metrics.values()])
        self._recent.append((run, self._parts))

    def add(self, metrics: Mapping[str, np.ndarray], steps: slice) -> None:
        """Takes in that slice of each metric's rows."""
        self._parts += (_Part(metrics, steps),)

    def go_back(self, step: int) -> dict[str, np.ndarray]:
        """Leaves those from the last due step up to that one, and returns that step's metrics.

        Both are empty unless it is a step of the last few runs.
        """
        recent = [each for each in self._recent if each[0].steps[0] <= step <= each[0].steps[-1]]
        self._recent.clear()
        self.clear()
        if not recent:
            return {}
        run, before = recent[-1]
        first = int(run.steps[0])
        reported = run.due[run.due <= step]
        self._parts = () if len(reported) else before
        start = int(reported[-1]) + 1 if len(reported) else first
        if start <= step:
            self.add(run.metrics, slice(start - first, step + 1 - first))
        return {name: values[step - first] for name, values in run.metrics.items()}

    def get_state(self) -> dict[str, np.ndarray]:
        """For each metric, an array of two rows: the least values and the greatest."""
        pieces = defaultdict(list)
        for metrics, rows in self._parts:
            for name, values in metrics.items():
                pieces[name].append(values[rows])
        alike: dict[tuple[int, ...], dict[str, np.ndarray]] = defaultdict(dict)  # by shape
        for name, own in pieces.items():
            last = own[-1]
            if last.size <= self.most_values * len(last) and last.dtype.kind != "c":
                joined = last if len(own) == 1 else _joined(own)
                alike[joined.shape][name] = joined
        extremes: dict[str, np.ndarray] = {}
        for group in alike.values():
            table = np.array([*group.values()], np.float64)
            pairs = np.stack([np.fmin.reduce(table, 1), np.fmax.reduce(table, 1)], 1)
            extremes |= dict(zip(group, pairs, strict=True))
        return {name: extremes[name] for name in pieces if name in extremes}

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        self._parts = (_Part(saved, slice(None)),)
        self._recent.clear()


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    """A batch of another shape may give a metric another. Then only the last one's rows count."""
    try:
        return np.concatenate(pieces, dtype=np.float64, casting="unsafe")
    except ValueError:
        return _joined([rows for rows in pieces if rows.shape[1:] == pieces[-1].shape[1:]])
