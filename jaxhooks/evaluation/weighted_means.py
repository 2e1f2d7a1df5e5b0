"""Means over batches, in which each batch weighs as much as its own mean has counted."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxhooks.jaxprs.means import Mean

COLUMN = "jaxhooks/mean/"  # terms and counts travel with the metrics, under names that begin so


def mean_columns(name: str, mean: Mean) -> dict[str, Any]:
    """What the host needs of a batch, beside the metric `name` itself."""
    columns = {}
    for number, term in enumerate(mean.terms):
        if len(mean.terms) > 1 or term.is_summed:
            columns[_column("term", number, name)] = term.value
        if term.count is not None:
            part = "size" if term.count.is_size else "count"
            columns[_column(part, number, name)] = jnp.asarray(term.count.value)
    return columns


def _column(part: str, number: int, name: str) -> str:
    return f"{COLUMN}{part}/{number}/{name}"


class _Term(NamedTuple):
    values: np.ndarray  # with an entry a batch
    counts: np.ndarray
    counted: str | None  # "count" or "size", or None for rows


class WeightedMean:
    """The running mean of one metric.

    `eval_fn` may compute it from other terms or counts for batches of another shape. Those have
    sums of their own, and the results are then weighted by rows.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._shape: tuple[int, ...] = ()
        self._sums: dict[tuple[Any, ...], list[_TermSums]] = {}

    def add(self, metrics: Mapping[str, np.ndarray], weights: np.ndarray) -> None:
        """`weights` are those of the terms that have no count."""
        self._shape = metrics[self._name].shape[1:]
        terms = list(self._terms(metrics, weights))
        form = tuple((term.values.shape[1:], term.counted) for term in terms)
        if form not in self._sums:
            self._sums[form] = [_TermSums() for _ in terms]
        for sums, term in zip(self._sums[form], terms, strict=True):
            sums.add(term, weights)

    def value(self) -> Any:
        means = [sum(map(self._of_term, terms)) for terms in self._sums.values()]
        if len(means) == 1:
            return means[0]
        return np.average(means, 0, [terms[0].weights for terms in self._sums.values()])

    def _of_term(self, sums: "_TermSums") -> Any:
        mean = sums.mean()
        return mean if self._shape else mean.sum()

    def _terms(self, metrics: Mapping[str, np.ndarray], weights: np.ndarray) -> Iterator[_Term]:
        for number in itertools.count():
            whole = None if number else metrics[self._name]
            values = metrics.get(_column("term", number, self._name), whole)
            if values is None:
                return
            parts = [x for x in ("count", "size") if _column(x, number, self._name) in metrics]
            counted = parts[0] if parts else None
            counts = metrics[_column(counted, number, self._name)] if counted else weights
            yield _Term(values.astype(np.float64), counts.astype(np.float64), counted)


class _TermSums:
    def __init__(self) -> None:
        self._by_counts: Any = 0.0
        self._counts: Any = 0.0
        self._by_weights: Any = 0.0
        self.weights: Any = 0.0

    def add(self, term: _Term, weights: np.ndarray) -> None:
        self._by_counts += _weighted_sum(term.values, term.counts)
        self._counts += term.counts.sum(0)
        self._by_weights += _weighted_sum(term.values, weights)
        self.weights += weights.sum()

    def mean(self) -> Any:
        """Where nothing was counted, it is what `eval_fn` gives for that, such as 0 or NaN."""
        plain = self._by_weights / self.weights
        return np.where(self._counts != 0, self._by_counts / self._counts, plain)


def _weighted_sum(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A batch of weight 0 is left out, since its mean may be 0 / 0."""
    weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
    return (values * weights).sum(0, where=weights != 0)  # type: ignore[no-any-return]
