"""Finds the rows of a batch that make a metric high, by running the step on mixtures of its rows.

It knows nothing of the step, and the batch keeps its shape. A group of rows is tried with rows that
are known to be harmless in all other places.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxhooks.data.splitting import Splitting
from jaxhooks.debug.watch.instrument import Instrument
from jaxhooks.devices.transfers import moving_data
from jaxhooks.programs.tracing import StepCall

HUGE = 1e200  # in the place of NaN and infinity, so that sums can be compared
_LEAST_SHARE = 0.25  # of the worst row's effect, for another row to be named
_FILLER_HALVINGS = 3
_ALL_GUILTY_FROM = 8  # rows: a group of as many is not split if each seems as bad as the worst

Measure = Callable[[np.ndarray], float]  # gets, for each place in the batch, the row to put there


def as_number(metric: Any) -> float:
    """The greatest, if it is an array."""
    value = float(np.max(np.asarray(metric, np.float64), initial=-np.inf))
    return float(np.nan_to_num(value, nan=HUGE, posinf=HUGE, neginf=-HUGE))


def measure_of(instrument: Instrument, call: StepCall, metric: str) -> float:
    name = f"metrics/{metric}"
    return as_number(instrument.read(call, {name: None})[name])


class RowMixer:
    """Runs one step on other arrangements of its batch's rows.

    Attributes:
        rows: how many most of its arrays have. The others are left as they are.
        is_by_first_axis: whether the rows lie along the first axis of each array.
    """

    def __init__(self, instrument: Instrument, call: StepCall, batch_sharding: Any) -> None:
        self._instrument, self._call = instrument, call
        entries = Splitting(call.mesh, batch_sharding).of(call.batch)
        self._leaves = [(leaf, split.dim or 0) for leaf, split in entries]
        counts = Counter(leaf.shape[dim] for leaf, dim in self._leaves if leaf.ndim)
        self.rows: int = max(counts, key=lambda rows: (counts[rows], rows), default=0)
        self.is_by_first_axis = not any(dim for _, dim in self._leaves)

    def measure(self, metric: str, order: np.ndarray) -> float:
        with moving_data():
            leaves = [
                jax.jit(_take, static_argnums=(2, 3), out_shardings=x.sharding)(
                    x, order, dim, x.sharding if self._call.mesh.explicit_axes else None
                )
                if x.ndim and x.shape[dim] == self.rows
                else x
                for x, dim in self._leaves
            ]
        batch = jax.tree.unflatten(jax.tree.structure(self._call.batch), leaves)
        return measure_of(self._instrument, replace(self._call, batch=batch), metric)


def _take(leaf: jax.Array, order: jax.Array, dim: int, sharding: Any) -> jax.Array:
    return leaf.at[(*[slice(None)] * dim, order)].get(out_sharding=sharding)


@dataclass(frozen=True)
class Culprits:
    """Rows, the most to blame first.

    Attributes:
        excess: what the first adds to the metric.
        rest: the metric of the harmless rows.
        is_complete: False if the search has used up its runs.
    """

    rows: tuple[int, ...]
    excess: float
    rest: float
    is_complete: bool = True


def search(measure: Measure, rows: int, most_runs: int, too_high: float = np.inf) -> Culprits:
    """One row takes about 2 log2(rows) + 7 runs. Rows that give `too_high` are not harmless."""
    filler, rest = _harmless(measure, rows, too_high)
    if rest >= too_high:
        return Culprits((), 0.0, rest)
    found: dict[int, float] = {}
    groups, runs = [(0.0, 0, rows, HUGE)], 0  # by the negated excess of one of their rows
    while groups and runs < most_runs:
        _, first, end, excess = heapq.heappop(groups)
        worst, count = max(found.values(), default=0.0), end - first
        if excess <= _LEAST_SHARE * worst:
            continue
        if count == 1 or (count >= _ALL_GUILTY_FROM and 0 < 0.9 * worst < excess / count):
            found |= dict.fromkeys(range(first, end), excess / count)
            continue
        for half in _halves(range(first, end)):
            excess, runs = measure(_among(half, filler)) - rest, runs + 1
            heapq.heappush(groups, (-excess / len(half), half.start, half.stop, excess))
    worst = max(found.values(), default=0.0)
    is_complete = all(excess <= _LEAST_SHARE * worst for *_, excess in groups)
    return Culprits(_standing_out(found), worst, rest, is_complete)


def try_each(measure: Measure, rows: int) -> tuple[int, ...]:
    """Takes a run a row, and also finds one that differs little from the others."""
    filler, _ = _harmless(measure, rows, np.inf)
    # Each in the same place, so that each takes that of the same harmless row.
    values = np.array([measure(np.append(row, filler[1:])) for row in range(rows)])
    return _standing_out(dict(enumerate(values - np.quantile(values, 0.5, method="lower"))))


def _standing_out(excesses: dict[int, float]) -> tuple[int, ...]:
    least = _LEAST_SHARE * max([0.0, *excesses.values()])
    return tuple(sorted((r for r in excesses if excesses[r] > least), key=lambda r: -excesses[r]))


def _harmless(measure: Measure, rows: int, too_high: float) -> tuple[np.ndarray, float]:
    """A batch made of the group with the least metric that halving finds, and that metric."""
    group, best, halvings = range(rows), (np.arange(rows), np.inf), 0
    while len(group) > 1 and (halvings < _FILLER_HALVINGS or best[1] >= too_high):
        values = {half: measure(np.resize(half, rows)) for half in _halves(group)}
        group, halvings = min(values, key=values.__getitem__), halvings + 1
        best = (np.resize(group, rows), values[group]) if values[group] <= best[1] else best
    return best


def _halves(group: range) -> Iterator[range]:
    yield from (group[: len(group) // 2], group[len(group) // 2 :])


def _among(group: range, filler: np.ndarray) -> np.ndarray:
    order = filler.copy()
    order[group.start : group.stop] = group
    return order
