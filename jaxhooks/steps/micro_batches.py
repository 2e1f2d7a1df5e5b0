"""Takes a batch in parts, and gives the loss, gradients and metrics of the whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from jaxhooks.data.row_axes import row_dims_in_job
from jaxhooks.jaxprs.dependence import Addend, Count, Term, is_masked
from jaxhooks.jaxprs.means import Mean, with_means
from jaxhooks.jaxprs.sums import factor_for_fixed, factor_for_whole, regroups_rows
from jaxhooks.steps.objective import Aux
from jaxhooks.steps.precision import widen
from jaxhooks.trees import PyTree, Skeleton, describe, spec_of

# From the trained parameters, the other leaves, a batch and the keywords to the loss.
Loss = Callable[[PyTree, dict[str, Any], PyTree, dict[str, Any]], tuple[jax.Array, Aux]]
Terms = dict[str, tuple[Term, ...]]  # by the name of the metric, or "loss"


@dataclass(frozen=True)
class MicroBatches:
    """`count` parts of each batch, with the memory of one.

    A sum over the rows in the loss is added up over the parts, unless there is a `weight`.
    A part is weighted by its metric `weight`, or else by what each mean in it counts. If that is 0
    in all, they weigh the same, which gives the loss function's own result for a batch of padding.
    """

    count: int
    weight: str | None

    def measure(
        self,
        loss_fn: Loss,
        trained: PyTree,
        mutable: dict[str, Any],
        batch: PyTree,
        keywords: dict[str, Any],
        *,
        with_grads: bool,
    ) -> tuple[jax.Array, PyTree, Aux]:
        """The loss, its gradients or None, and the rest."""
        skeleton, leaves = Skeleton.split(batch)
        dims = self._row_dims(batch, skeleton, leaves)
        cut = [(leaf, dim) for leaf, dim in zip(leaves, dims, strict=True) if dim is not None]
        whole_batch = [leaf for leaf, _ in cut]
        parts = [_in_parts(leaf, dim, self.count) for leaf, dim in cut]
        row_dims = [dim for _, dim in cut]
        keys = {"key": jax.random.split(keywords["key"], self.count)} if "key" in keywords else {}

        def add(carry: Any, inputs: Any) -> tuple[Any, Terms]:
            (total, any_weight, mutable), (part, key) = carry, inputs

            def results(part: list[Any], trained: PyTree) -> tuple[dict[str, Any], PyTree]:
                rows = iter(part)
                given = [x if d is None else next(rows) for x, d in zip(leaves, dims, strict=True)]
                loss, aux = loss_fn(trained, mutable, skeleton.fill(given), keywords | key)
                return {"loss": loss, **aux.metrics}, aux.mutable

            def loss_of(trained: PyTree) -> tuple[jax.Array, tuple[Terms, PyTree]]:
                loss, terms, mutable = self._in_terms(results, part, whole_batch, row_dims, trained)
                return loss, (terms, mutable)

            if not with_grads:
                _, (terms, mutable) = loss_of(trained)
                return (total, any_weight, mutable), terms
            grads, (terms, mutable) = jax.grad(loss_of, has_aux=True)(trained)
            share = _weight_of(terms["loss"][0])
            total = jax.tree.map(lambda sum_, x: _add(sum_, x, share, any_weight), total, grads)
            any_weight |= share is not None and share != 0
            return (total, any_weight, mutable), terms

        like = trained if with_grads else None
        start = jax.tree.map(lambda x: widen(jnp.zeros_like(x)), like), jnp.array(False), mutable
        (total, _, mutable), terms = jax.lax.scan(add, start, (parts, keys))

        metrics = {name: self._combined(name, each) for name, each in terms.items()}
        whole = _shares(terms["loss"][0]).sum()
        grads = jax.tree.map(lambda sum_, x: (sum_ / whole).astype(x.dtype), total, like)
        return metrics.pop("loss"), grads, Aux(metrics, mutable)

    def _row_dims(self, batch: PyTree, skeleton: Skeleton, leaves: list[Any]) -> list[int | None]:
        by_path = row_dims_in_job(batch)
        dims = [by_path[path] for path in skeleton.traced_paths]
        rows: dict[int, str] = {}
        for path, leaf, dim in zip(skeleton.traced_paths, leaves, dims, strict=True):
            if dim is not None:
                found = f"batch{keystr(path)} is {describe(spec_of(leaf))}"
                rows.setdefault(jnp.shape(leaf)[dim], found)
        if not rows:
            raise ValueError(
                f"micro_batches={self.count} needs a batch of arrays, but it is {batch!r}."
            )
        if len(rows) > 1:
            raise ValueError(
                f"micro_batches={self.count} cuts a batch by its rows, but "
                f"{' and '.join(rows.values())}. Give jax.P() in batch_sharding to each array "
                "that all micro-batches need whole."
            )
        ((number, found),) = rows.items()
        if number % self.count:
            raise ValueError(
                f"{found}, whose rows {self.count} micro-batches cannot share equally. Use a "
                f"batch size that is a multiple of {self.count}, and drop or pad the last batch."
            )
        return dims

    def _in_terms(
        self,
        results: Callable[..., Any],
        part: list[Any],
        whole: list[Any],
        row_dims: list[int],
        trained: PyTree,
    ) -> tuple[jax.Array, Terms, PyTree]:
        """The loss of one part, the terms of that and of each metric, and the other leaves."""
        if self.weight is not None:
            values, mutable = results(part, trained)
            count = Count(values[self.weight], self.weight)
            return values["loss"], {n: (Term(x, count),) for n, x in values.items()}, mutable
        values, mutable, means = with_means(results, part, row_dims, trained)
        of_whole = self._abstract_means(results, whole, row_dims, trained)
        masked = {n: x for n, x in means.items() if self._is_masked(x, of_whole.get(n))}
        if "loss" in masked:
            self._require_one_count(masked["loss"])
        elif of_whole:
            values["loss"] = self._with_sums_scaled(values["loss"], means["loss"], of_whole["loss"])
        terms: Terms = {name: (Term(value, None),) for name, value in values.items()}
        for name, mean in masked.items():
            if jnp.issubdtype(values[name].dtype, jnp.inexact):
                terms[name] = mean.terms
        return values["loss"], terms, mutable

    def _abstract_means(
        self, results: Callable[..., Any], batch: list[Any], row_dims: list[int], trained: PyTree
    ) -> dict[str, Mean]:
        """The whole batch's results, without values. Empty if the loss is written for one part."""
        found: dict[str, Mean] = {}

        def trace(batch: list[Any], trained: PyTree) -> None:
            found.update(with_means(results, batch, row_dims, trained)[2])

        try:
            jaxpr = jax.make_jaxpr(trace)(batch, trained)
        except Exception:  # it took a part, and each library has its own error for another size
            return {}
        rows = batch[0].shape[row_dims[0]]
        is_regrouped = regroups_rows(jaxpr, len(batch), rows, rows // self.count)
        return {} if is_regrouped and rows > self.count else found

    def _is_masked(self, part: Mean, whole: Mean | None) -> bool:
        """Whether a result has a masked mean over the rows, and not only one within each row.

        One trace may mistake another dimension for the rows, if it has their size.
        """
        if whole is None or not part.is_masked:
            return part.is_masked
        in_part, in_whole = (sum(map(is_masked, mean.terms)) for mean in (part, whole))
        has_one_for_each_row = 0 < in_part * self.count == in_whole
        return whole.is_masked and not has_one_for_each_row

    def _with_sums_scaled(self, loss: jax.Array, part: Mean, whole: Mean) -> jax.Array:
        """The loss of a part, such that the mean over the parts adds up each sum over the rows."""
        addends, in_whole = part.addends, [addend.magnitude for addend in whole.addends]
        if len(addends) != len(in_whole):  # as after a Python loop over the rows
            addends, in_whole = (Addend(loss, part.magnitude),), [whole.magnitude]
        for addend, magnitude in zip(addends, in_whole, strict=True):
            find_factor = factor_for_fixed if addend.is_fixed else factor_for_whole
            factor = find_factor(addend.magnitude, magnitude, self.count)
            if factor is None:
                self._refuse("depends on the number of rows, but neither as a sum nor as a mean")
            if factor != 1:
                loss += (factor - 1) * widen(addend.value)
        return loss

    def _require_one_count(self, loss: Mean) -> None:
        count = loss.terms[0].count
        if loss.hides_count:
            self._refuse(
                "goes on from a masked mean in a way that is not linear, or takes one inside a "
                "loop or a shard_map"
            )
        if len(loss.terms) > 1 or count is None or jnp.ndim(count.value):
            self._refuse(
                "adds up means over different counts, such as one of tokens and one of rows"
            )
        if count.has_gradient:
            self._refuse("divides by a sum over the batch that depends on the parameters")

    def _refuse(self, why: str) -> NoReturn:
        raise ValueError(
            f"The loss {why}, so no weighting of {self.count} micro-batches is known to give the "
            "update of the whole batch. Return the count that matters most as a metric, and name "
            "it, as in make_step(..., weight='tokens'). Or use micro_batches=1."
        )

    def _combined(self, name: str, terms: tuple[Term, ...]) -> jax.Array:
        """One metric, from its terms in all parts."""
        values = terms[0].value
        if name == self.weight or not jnp.issubdtype(values.dtype, jnp.inexact):
            return values.any(0) if values.dtype == bool else values.sum(0)  # type: ignore[no-any-return]
        means = []
        for term in terms:
            shares = _shares(term)
            mean = jax.vmap(_scale)(term.value, shares).sum(0) / shares.sum(0)
            means.append(mean.sum() if term.is_summed else mean)
        return sum(means[1:], means[0])


def count_that_fits(chosen: int, batch: PyTree) -> int:
    """The job has chosen for its first batch. Another may have fewer rows, or need more parts."""
    dims = row_dims_in_job(batch)
    entries = jax.tree.leaves_with_path(batch)
    sizes = [jnp.shape(leaf)[dim] for path, leaf in entries if (dim := dims[path]) is not None]
    rows = sizes[0] if sizes else 1
    return next((count for count in range(chosen, rows) if rows % count == 0), rows)


def _in_parts(leaf: Any, dim: int, count: int) -> jax.Array:
    """Part i takes every count-th row from row i, so that each device keeps its own rows."""
    shape = (*leaf.shape[:dim], leaf.shape[dim] // count, count, *leaf.shape[dim + 1 :])
    return jnp.moveaxis(leaf.reshape(shape), dim + 1, 0)


def _weight_of(term: Term) -> jax.Array | None:
    return None if term.count is None or term.count.is_size else widen(term.count.value)


def _shares(term: Term) -> jax.Array:
    """What each part weighs in a term that has them all."""
    weights = _weight_of(term)
    if weights is None:
        return jnp.ones(len(term.value))
    return jnp.where((weights != 0).any(0), weights, 1)


def _add(total: jax.Array, grad: jax.Array, share: jax.Array | None, any_weight: Any) -> jax.Array:
    """The next sum. It is a plain one until a part has weight, and then starts again."""
    if share is None:
        return total + widen(grad)
    weighted = jnp.where(any_weight, total, 0) + _scale(grad, share)
    return jnp.where(any_weight | (share != 0), weighted, total + widen(grad))


def _scale(value: jax.Array, share: jax.Array) -> jax.Array:
    # The mean over a micro-batch that is all padding is 0 / 0.
    return jnp.where(share == 0, 0, widen(value) * share)
