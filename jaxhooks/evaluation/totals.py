"""Reduces the metrics of any number of batches on the host: in float64, and integers exactly."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from jaxhooks import checks
from jaxhooks.evaluation import metric_objects, weighted_means
from jaxhooks.evaluation.metric_objects import MergedMetrics, MetricForm
from jaxhooks.evaluation.weighted_means import WeightedMean
from jaxhooks.population.members import blanked

EvalFunction = Callable[..., Any]  # gives a dict of metrics, or an object that computes one
Scores = dict[str, Any]
"""By name, a float, or an array of float64 for a metric that is an array.

Whole numbers beyond 2**53, which those would round, stay integers."""

Reduce = str | Callable[[Scores], Mapping[str, Any]] | Mapping[str, str | Callable[[Scores], Any]]

_RULES = ("mean", "sum", "min", "max")
_EXTREMES = {"min": np.minimum, "max": np.maximum}
_EXACT_IN_A_FLOAT = 2**53
_VALUES_AT_ONCE = 1 << 19  # a run's metrics take up to eight times their room in float64


def check_reduce(reduce: Reduce) -> None:
    rules = reduce.items() if isinstance(reduce, Mapping) else [(None, reduce)]
    for name, rule in rules:
        if not callable(rule):
            what = "reduce" if name is None else f"reduce[{name!r}]"
            checks.one_of(f"{what}, unless it is a function,", rule, _RULES)


def rule_for(name: str, reduce: Reduce, weight: str | None) -> str:
    """How the batches' values of a metric are combined: one of `_RULES`."""
    rule = reduce.get(name, "mean") if isinstance(reduce, Mapping) else reduce
    return "sum" if callable(rule) or (rule == "mean" and name == weight) else rule


def plain_rules(reduce: Reduce) -> Reduce:
    """`reduce` without its functions. `rule_for` gives the same for both."""
    if isinstance(reduce, Mapping):
        return {name: rule_for(name, reduce, None) for name in reduce}
    return rule_for("", reduce, None)


class Totals:
    """The running totals of one evaluation, of `batches` batches so far."""

    def __init__(self, reduce: Reduce, weight: str | None, forms: Sequence[MetricForm]) -> None:
        self._objects = MergedMetrics(forms)
        self.batches = 0
        self._has_weight = False
        self._reduce, self._weight = reduce, weight
        self._shapes: dict[str, tuple[int, ...]] | None = None
        self._sums: defaultdict[str, _Sum] = defaultdict(_Sum)
        self._means: dict[str, WeightedMean] = {}
        self._extremes: dict[str, Any] = {}

    def expect(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Checks the names and shapes of the metrics that one form of batch gives."""
        shapes = _users_own(shapes)
        if isinstance(self._reduce, Mapping):
            for name, rule in self._reduce.items():
                if not callable(rule) and name not in shapes:
                    raise ValueError(
                        f"reduce names the metric {name!r}, but eval_fn returns {sorted(shapes)}. "
                        "Name one of those. A metric object needs no rule."
                    )
        if self._weight is not None:
            checks.known_metrics("weight", [self._weight], shapes)
            if shape := shapes[self._weight]:
                raise ValueError(
                    f"The weight {self._weight!r} must be a scalar, but has the shape {shape}. "
                    "Return its sum."
                )
        if self._shapes not in (None, shapes):
            raise ValueError(
                f"eval_fn returns metrics of the shapes {self._shapes} for one batch, and {shapes} "
                "for another. Reduce over the rows in eval_fn, or get each row's with jh.predict."
            )
        self._shapes = shapes

    def add(self, metrics: Mapping[str, np.ndarray], rows: np.ndarray) -> None:
        """`metrics` and `rows` have an entry a batch."""
        self.batches += len(rows)
        self._objects.add(metrics)
        weights = (rows if self._weight is None else metrics[self._weight]).astype(np.float64)
        if weights.min() < 0:
            raise ValueError(
                f"The weight {self._weight!r} is {weights.min():g} for a batch of the evaluation, "
                "but must count that batch's examples. Check the data and its mask."
            )
        self._has_weight |= bool(weights.any())
        own = _users_own(metrics)
        some = max(1, _VALUES_AT_ONCE // max([1, *(column[0].size for column in own.values())]))
        with np.errstate(invalid="ignore", over="ignore"):  # a NaN is a result like any other
            for first in range(0, len(rows), some):
                part = {name: column[first : first + some] for name, column in metrics.items()}
                for name in own:
                    self._add(name, part, weights[first : first + some])

    def _add(self, name: str, metrics: Mapping[str, np.ndarray], weights: np.ndarray) -> None:
        values = metrics[name]
        values = values if values.dtype.kind in "iu" else values.astype(np.float64)
        self._sums[name].add(values)
        rule = rule_for(name, self._reduce, self._weight)
        if rule == "mean":
            self._means.setdefault(name, WeightedMean(name)).add(metrics, weights)
        elif rule in _EXTREMES:
            so_far = self._extremes.get(name, values[0])
            self._extremes[name] = _EXTREMES[rule](so_far, _EXTREMES[rule].reduce(values))

    @property
    def lacks_weight(self) -> bool:
        return bool(self._means) and not self._has_weight

    def scores(self) -> Scores:
        reduced, computed = self._reduced(), self._objects.scores()
        if twice := reduced.keys() & computed.keys():
            raise ValueError(f"Two metrics are named {min(twice)!r}. Rename one of them.")
        return reduced | {name: _score(name, x, "compute") for name, x in computed.items()}

    def _reduced(self) -> Scores:
        sums = {name: _plain(np.asarray(total.value())) for name, total in self._sums.items()}
        reduce, scores = self._reduce, sums | self._extremes
        if callable(reduce):
            derived = reduce(dict(sums))
            if not isinstance(derived, Mapping):
                raise TypeError(
                    f"reduce returned {derived!r}, but must return a dict of metrics. "
                    "Name the value, as in {'perplexity': value}."
                )
            return {name: _score(name, value) for name, value in derived.items()}
        with np.errstate(invalid="ignore", divide="ignore"):
            scores |= {name: mean.value() for name, mean in self._means.items()}
        if isinstance(reduce, Mapping):
            scores |= {name: fn(dict(sums)) for name, fn in reduce.items() if callable(fn)}
        return {name: _score(name, value) for name, value in scores.items()}


class MemberTotals:
    """As `Totals`, for each member that is `alive`. All arrays have an axis of members."""

    def __init__(self, new_totals: Callable[[], Totals], alive: np.ndarray) -> None:
        self._members = len(alive)
        self._each = {member: new_totals() for member in np.flatnonzero(alive).tolist()}
        self._first, self._alive = next(iter(self._each.values())), alive

    batches = property(attrgetter("_first.batches"))

    @property
    def lacking_weight(self) -> list[int]:
        """The members whose weights add up to 0."""
        return [member for member, totals in self._each.items() if totals.lacks_weight]

    def expect(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self._first.expect({name: shape[1:] for name, shape in shapes.items()})

    def add(self, metrics: Mapping[str, np.ndarray], rows: np.ndarray) -> None:
        for member, totals in self._each.items():
            totals.add({name: x[:, member] for name, x in metrics.items()}, rows[:, member])

    def scores(self) -> Scores:
        """NaN for the other members."""
        each = {member: totals.scores() for member, totals in self._each.items()}
        rows = [each.get(member, next(iter(each.values()))) for member in range(self._members)]
        return {n: blanked(np.array([row[n] for row in rows]), self._alive) for n in rows[0]}


class _Sum:
    """Integers are added up in two halves, neither of which can overflow."""

    def __init__(self) -> None:
        self._floats: Any = None
        self._high: Any = 0
        self._low: Any = 0

    def add(self, values: np.ndarray) -> None:
        if values.dtype.kind == "f":
            self._floats = values.sum(axis=0) + (0 if self._floats is None else self._floats)
            return
        if values.itemsize == 8:
            self._high += (values >> 32).sum(axis=0, dtype=np.int64)
            values = values & 0xFFFFFFFF
        self._low += values.sum(axis=0, dtype=np.int64)

    def value(self) -> Any:
        if self._floats is not None:
            return self._floats + self._high * 2.0**32 + self._low
        if np.abs(self._high * 2.0**32 + self._low).max(initial=0) < 2.0**62:
            return self._high * 2**32 + self._low
        high, low = (np.asarray(half).astype(object) for half in (self._high, self._low))
        return high * 2**32 + low


def _users_own(metrics: Mapping[str, Any]) -> dict[str, Any]:
    columns = metric_objects.COLUMN, weighted_means.COLUMN
    return {name: value for name, value in metrics.items() if not name.startswith(columns)}


def _plain(array: np.ndarray) -> Any:
    """In float64, unless that would round a whole number."""
    is_whole = array.dtype.kind in "iuO"
    if is_whole and np.any((array > _EXACT_IN_A_FLOAT) | (array < -_EXACT_IN_A_FLOAT)):
        return array if array.ndim else int(array)
    return array.astype(np.float64)[()]


def _score(name: str, value: Any, giver: str = "reduce") -> Any:
    array = np.asarray(value)
    is_huge = array.dtype == object and all(type(number) is int for number in array.flat)
    if not (is_huge or np.can_cast(array.dtype, np.float64, "same_kind")):
        raise TypeError(f"{giver} gives {name!r} as {value!r}, but must give a number or an array.")
    score = _plain(array)
    return float(score) if isinstance(score, float) else score
