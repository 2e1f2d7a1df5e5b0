"""`eval_fn` as a step with no state, whose metrics say how the host is to weight them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxhooks.data.ragged import Ragged
from jaxhooks.data.row_axes import row_dims
from jaxhooks.data.splitting import Splitting
from jaxhooks.evaluation.keys import call_with_key
from jaxhooks.evaluation.metric_objects import MetricForm, as_columns
from jaxhooks.evaluation.totals import EvalFunction, Reduce, rule_for
from jaxhooks.evaluation.weighted_means import mean_columns
from jaxhooks.jaxprs.means import with_means
from jaxhooks.population.layout import MemberLayout
from jaxhooks.population.vectorised import over_members, with_member
from jaxhooks.programs.metrics import Metrics, flatten_metrics
from jaxhooks.trees import PyTree, Skeleton

ROWS = "jaxhooks/rows"  # travels with the metrics


class RowWeighting(NamedTuple):
    """A metric that is weighted by the shape of a batch, and the rows of each array of that."""

    metric: str
    rows: dict[str, int]

    def require_in_proportion(self, first: dict[str, int]) -> None:
        """Raises if its weight beside the `first` batch's depends on whose rows are counted."""
        metric, rows = self
        common = [name for name in rows if name in first]
        for name in common[1:]:
            if rows[name] * first[common[0]] != rows[common[0]] * first[name]:
                raise ValueError(
                    f"The mean of {metric!r} needs a weight for each batch, but their arrays "
                    f"differ in their numbers of rows: {common[0]} and {name} have "
                    f"{first[common[0]]} and {first[name]} in one batch, and {rows[common[0]]} and "
                    f"{rows[name]} in another. Return the number of examples as a metric, and "
                    "name it with weight=. Or give jax.P() in batch_sharding to each array whose "
                    "rows are not the examples."
                )


class Scoring:
    """It is traced once for each layout of batch.

    Attributes:
        forms: those of the metric objects that the traces have made.
        by_rows: of the latest trace, if it has a mean that is weighted by the batch's shape.
    """

    def __init__(
        self, eval_fn: EvalFunction, splitting: Splitting, reduce: Reduce, weight: str | None
    ) -> None:
        self.forms: list[MetricForm] = []
        self.by_rows: RowWeighting | None = None
        self._eval_fn = eval_fn
        self._splitting = splitting
        self._reduce = reduce
        self._weight = weight

    def step(
        self, member_layout: MemberLayout | None, _: None, batch: PyTree, **held: PyTree
    ) -> Any:
        """`held` has the `state`, the `constants`, any `key`, and any `member_arrays`."""
        if isinstance(batch, Ragged):
            step = functools.partial(self.step, member_layout, None)
            return batch.call(lambda real, held: step(real, **held), held, self._splitting)

        def score(state: PyTree, shared: PyTree, member: Any) -> tuple[None, Metrics]:
            batch, keywords, key = shared
            keywords = with_member(self._eval_fn, keywords, member) if member_layout else keywords
            return None, self._score(state, batch, keywords, key)

        shared = batch, held["constants"], held.get("key")
        if member_layout:
            return over_members(score, member_layout, held["member_arrays"], held["state"], shared)
        return score(held["state"], shared, None)

    def _score(
        self, state: PyTree, batch: PyTree, keywords: dict[str, PyTree], key: jax.Array | None
    ) -> Metrics:
        entries, structure = self._splitting.of(batch), jax.tree.structure(batch)
        leaves, dims = [leaf for leaf, _ in entries], row_dims(entries)
        pairs = zip(entries, dims, strict=True)
        rows = {split.name: leaf.shape[dim] for (leaf, split), dim in pairs if dim is not None}
        own_rows = {ROWS: jnp.asarray(next(iter(rows.values()), 0) or 1)}
        skeleton, held = Skeleton.split((state, keywords))
        names: list[str] = []  # in their order, since JAX sorts a dict's keys

        def results(leaves: list[Any], _: None) -> tuple[Metrics, Metrics]:
            state, keywords = skeleton.fill(held)  # NNX changes it only in the trace that made it
            batch = jax.tree.unflatten(structure, leaves)
            returned = call_with_key(self._eval_fn, state, batch, keywords, key)
            metrics, columns = _metrics_and_columns(returned, self.forms)
            names.extend(metrics)
            return metrics, columns

        self.by_rows = None
        if self._weight is not None:
            metrics, columns = results(leaves, None)
            return metrics | columns | own_rows
        metrics, columns, means = with_means(results, leaves, dims)
        for name in names:
            if rule_for(name, self._reduce, None) == "mean":
                columns |= mean_columns(name, means[name])
                if not means[name].is_all_masked and self.by_rows is None:
                    self.by_rows = RowWeighting(name, rows)
        return {name: metrics[name] for name in names} | columns | own_rows


def _metrics_and_columns(returned: Any, forms: list[MetricForm]) -> tuple[Metrics, Metrics]:
    """The metrics that are arrays, and the arrays of those that are objects."""
    returned, columns = as_columns(returned, forms)
    if isinstance(returned, tuple):
        raise TypeError(
            f"eval_fn must return only a dict of metrics, but returned a tuple of {len(returned)}. "
            "End it with: return {'loss': loss}"
        )
    metrics = flatten_metrics(returned)
    if not (metrics or columns):
        raise ValueError("eval_fn returned no metrics. End it with: return {'loss': loss}")
    for name, value in metrics.items():
        if jnp.iscomplexobj(value):
            raise TypeError(f"The metric {name!r} is complex. Return its parts, or its magnitude.")
    return metrics, columns
