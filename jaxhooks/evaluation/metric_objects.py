"""Metrics that are objects: each batch gives one, and the host merges them."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxhooks.devices.transfers import moving_data
from jaxhooks.extras import loaded

COLUMN = "jaxhooks/object/"  # their arrays travel with the metrics, under names that begin so


class MetricForm:
    """All of a metric object but its arrays, which a trace has made."""

    def __init__(self, name: str, metric: Any, number: int) -> None:
        self.name = name
        self._plain = copy.copy(metric) if _is_plain(metric) else None
        self._treedef: Any
        leaves, self._treedef = jax.tree.flatten(metric if self._plain is None else vars(metric))
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
        self.columns = {f"{COLUMN}{number}/{i}": i for i in places}
        self._statics = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
        if self._plain is not None:
            vars(self._plain).clear()  # of its tracers
        _check(name, metric, has_arrays=bool(places))

    def arrays_of(self, metric: Any) -> dict[str, jax.Array]:
        leaves = jax.tree.leaves(metric if self._plain is None else vars(metric))
        return {column: leaves[i] for column, i in self.columns.items()}

    def each_in(self, metrics: Mapping[str, np.ndarray]) -> Iterator[Any]:
        """The object of each batch of a run, with NumPy arrays of 64 bits."""
        for row in zip(*(_widened(metrics[column]) for column in self.columns), strict=True):
            leaves = list(self._statics)
            for i, value in zip(self.columns.values(), row, strict=True):
                leaves[i] = np.array(value)  # its own, since `merge` may add in place
            built = self._treedef.unflatten(leaves)
            if self._plain is not None:
                vars(plain := copy.copy(self._plain)).update(built)
                built = plain
            yield built


def as_columns(
    returned: Any, forms: list[MetricForm], name: str = ""
) -> tuple[Any, dict[str, Any]]:
    """What `eval_fn` returned, less its objects, and their arrays. Adds their forms to `forms`."""
    if _is_metric(returned):
        forms.append(form := MetricForm(name, returned, len(forms)))
        return {}, form.arrays_of(returned)
    if not isinstance(returned, Mapping):
        return returned, {}
    others: dict[Any, Any] = {}
    columns: dict[str, Any] = {}
    for key, value in returned.items():
        others[key], found = as_columns(value, forms, _joined(name, key))
        columns |= found
    return others, columns


class MergedMetrics:
    """The objects of one evaluation. `forms` grows as it is traced for other batches."""

    def __init__(self, forms: Sequence[MetricForm]) -> None:
        self._forms = forms
        self._merged: dict[str, Any] = {}

    def add(self, metrics: Mapping[str, np.ndarray]) -> None:
        for form in self._forms:
            if form.columns.keys() <= metrics.keys():
                with moving_data():
                    for metric in form.each_in(metrics):
                        so_far = self._merged.get(form.name)
                        merged = metric if so_far is None else _merge(so_far, metric)
                        self._merged[form.name] = merged

    def scores(self) -> dict[str, Any]:
        if not self._merged:
            return {}
        with moving_data(), np.errstate(invalid="ignore", divide="ignore"):
            values = {name: metric.compute() for name, metric in self._merged.items()}
        scores = dict(score for name, value in values.items() for score in _named(name, value))
        if "" in scores:
            raise TypeError(
                f"eval_fn returns a {type(self._merged['']).__name__}, whose value has no name. "
                "Name it, as in {'accuracy': metric}."
            )
        return scores


def _merge(first: Any, second: Any) -> Any:
    if hasattr(first, "merge"):
        try:
            merged = first.merge(second)
        except Exception as error:
            error.add_note(
                "merge runs on the host, and the metrics that it gets hold NumPy arrays."
            )
            raise
        return first if merged is None else merged
    if isinstance(first, _nnx("MultiMetric")):
        for name, part in _parts(first).items():
            setattr(first, name, _merge(part, getattr(second, name)))
        return first
    total = jax.tree.map(np.add, first, second)
    if isinstance(first, _nnx("Welford")):
        a, b, count = first.count[...], second.count[...], max(total.count[...], 1)
        gap = second.mean[...] - first.mean[...]
        total.mean.set_value(first.mean[...] + gap * b / count)
        total.m2.set_value(total.m2[...] + gap**2 * (a / count) * b)
    return total


def _check(name: str, metric: Any, *, has_arrays: bool) -> None:
    what = f"The metric {name!r}, a {type(metric).__name__}," if name else "The metric"
    if jax.tree_util.all_leaves([metric]) and not hasattr(metric, "__dict__"):
        raise TypeError(
            f"{what} has __slots__ and is no pytree, so its arrays cannot be found. Leave the "
            "slots out, or register it, as with jax.tree_util.register_dataclass."
        )
    if not has_arrays:
        raise ValueError(f"{what} holds no JAX array. Make it from the batch, inside eval_fn.")
    if hasattr(metric, "merge") or isinstance(metric, _nnx("Average", "Welford")):
        return
    if not isinstance(metric, _nnx("MultiMetric")):
        raise TypeError(
            f"{what} does not say how those of two batches combine. Give it a method "
            "merge(self, other), or subclass nnx.metrics.Average, whose variables are added up."
        )
    for key, part in _parts(metric).items():
        _check(_joined(name, key), part, has_arrays=True)


def _named(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _named(_joined(name, key), part)
    else:
        yield name, value


def _is_metric(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "compute", None))


def _is_plain(metric: Any) -> bool:
    """Whether it is no pytree, so that its attributes must stand for it."""
    return bool(jax.tree_util.all_leaves([metric])) and hasattr(metric, "__dict__")


def _parts(multi_metric: Any) -> dict[str, Any]:
    return {name: part for name, part in vars(multi_metric).items() if _is_metric(part)}


def _nnx(*names: str) -> tuple[type[Any], ...]:
    return loaded("flax.nnx.training.metrics", *names)


def _joined(name: str, key: object) -> str:
    return f"{name}/{key}" if name else str(key)


def _widened(column: np.ndarray) -> np.ndarray:
    wide = {"b": bool, "i": np.int64, "u": np.uint64, "c": np.complex128}
    return column.astype(wide.get(column.dtype.kind, np.float64))
