"""Reduces the metrics of the steps since a hook's last report."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

Reduce = Literal["last", "mean"] | Callable[[np.ndarray], Any]


class Window:
    """Its result does not depend on how steps were grouped into runs, or on a resume.

    "mean" keeps a sum. A function gets each metric's rows, so it keeps all of them.
    """

    def __init__(self, reduce: Reduce) -> None:
        if reduce not in ("last", "mean") and not callable(reduce):
            raise ValueError(
                f"reduce must be 'last', 'mean' or a function of the rows, but is {reduce!r}."
            )
        self._reduce = reduce
        self.clear()

    def clear(self) -> None:
        self._held: dict[str, Any] = {}
        self._counts: dict[str, int] = {}

    def add(self, metrics: Mapping[str, np.ndarray], start: int, stop: int) -> None:
        """Takes in those rows of each metric."""
        for name, values in metrics.items():
            rows = values[start:stop]
            if self._reduce == "last":
                self._held[name] = rows[-1]
            elif self._reduce == "mean":
                self._add_to_sum(name, rows)
            else:
                held = self._held.get(name)
                if not held or held[0].shape[1:] != rows.shape[1:]:
                    held = self._held[name] = []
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
        return {"reduce": self._kind, "held": held, "counts": self._counts}

    def set_state(self, saved: dict[str, Any]) -> None:
        self.clear()
        if saved["reduce"] == self._kind:  # the hook may differ from the one that saved
            self._held, self._counts = saved["held"], saved["counts"]

    @property
    def _kind(self) -> str:
        return "function" if callable(self._reduce) else self._reduce

    def _add_to_sum(self, name: str, rows: np.ndarray) -> None:
        terms = rows.astype(np.complex128 if np.iscomplexobj(rows) else np.float64)
        if name not in self._held or np.shape(self._held[name]) != terms.shape[1:]:
            self._held[name], self._counts[name] = np.zeros(terms.shape[1:]), 0
        with np.errstate(invalid="ignore", over="ignore"):
            terms[0] += self._held[name]
            self._held[name] = terms.cumsum(axis=0)[-1]  # in order, unlike sum
        self._counts[name] += len(terms)
