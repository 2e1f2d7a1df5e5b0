"""A user's loss function, as a pure function of the trained parameters."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxhooks.notices import notice
from jaxhooks.programs.metrics import flatten_metrics
from jaxhooks.refs import RefPlaces, values_of
from jaxhooks.steps.dropped_writes import refuse_dropped_writes
from jaxhooks.steps.precision import Precision, is_real_float, widen
from jaxhooks.steps.train_state import Roles, named_leaves, normalised_in_place, with_leaves
from jaxhooks.trees import PyTree, Skeleton, describe, is_traced, spec_of


class Aux(NamedTuple):
    """What a loss function gives besides the loss."""

    metrics: dict[str, jax.Array]
    mutable: dict[str, Any]  # the leaves that are not parameters, as it left them


class Objective:
    """`refs` are those of `params`, which holds their values."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        params: PyTree,
        roles: Roles,
        precision: Precision,
        refs: RefPlaces,
    ) -> None:
        self._loss_fn = loss_fn
        self._params = params
        self._roles = roles
        self._precision = precision
        self._refs = refs
        self._is_checked = False

    @property
    def mutable(self) -> dict[str, Any]:
        leaves = named_leaves(self._params).items()
        return {name: leaf for name, leaf in leaves if not self._roles.is_parameter(name)}

    def __call__(
        self, trained: Any, mutable: dict[str, Any], batch: PyTree, keywords: Mapping[str, Any]
    ) -> tuple[jax.Array, Aux]:
        def loss_of(parameters: dict[str, Any], batch: PyTree) -> tuple[jax.Array, Aux]:
            before = parameters | mutable
            loss, metrics, returned, after = self._call(before, batch, keywords)
            self._check_updates(returned, parameters, mutable)
            if not self._is_checked:
                self._check_writes(before, after, returned, batch, keywords)
                self._is_checked = True
            changed = after | returned
            new = {name: _like(old, changed.get(name, old), name) for name, old in mutable.items()}
            return widen(loss), Aux(jax.tree.map(widen, metrics), new)

        leaves = named_leaves(self._params)
        parameters = {name: leaves[name] for name in self._roles.frozen} | named_leaves(trained)
        return self._precision.call(loss_of, parameters, mutable, batch)

    def _call(
        self, leaves: dict[str, Any], batch: PyTree, keywords: Mapping[str, Any]
    ) -> tuple[Any, dict[str, jax.Array], dict[str, Any], dict[str, Any]]:
        """The loss, the metrics, the leaves that it returns, and the model's leaves afterwards."""
        # A new tree, because NNX mutates it, and may only do so in the trace that made it.
        model = self._refs.with_refs(with_leaves(self._params, leaves))
        loss, metrics, updates = _unpack(self._loss_fn(model, batch, **keywords))
        return loss, metrics, named_leaves(values_of(updates)), named_leaves(values_of(model))

    def _check_writes(
        self,
        before: dict[str, Any],
        after: dict[str, Any],
        returned: dict[str, Any],
        batch: PyTree,
        keywords: Mapping[str, Any],
    ) -> None:
        """It traces the loss function again, if what it left behind allows a doubt."""
        skeleton, batch_leaves = Skeleton.split(batch)
        replaced = {name for name, leaf in before.items() if after.get(name, leaf) is not leaf}
        parameters = set(filter(self._roles.is_parameter, replaced))
        parameters -= normalised_in_place(self._params)
        idle = set(self._roles.collections - returned.keys() - replaced)
        # Among new statistics, old ones are those of layers in evaluation mode.
        are_all_old = all(leaf is before[name] for name, leaf in returned.items())
        statistics = set(self._roles.collections - replaced) if are_all_old else idle

        def flat(leaves: dict[str, Any], batch_leaves: list[Any]) -> tuple[dict[str, Any], Any]:
            batch = skeleton.fill(batch_leaves)
            loss, metrics, updates, after = self._call(leaves, batch, keywords)
            # `return loss, updates` makes metrics of the statistics, which does not keep them.
            kept = [x for name, x in metrics.items() if not _is_named_as(name, statistics)]
            new = {name: after.get(name, leaf) for name, leaf in leaves.items()}
            return new, (loss, kept, updates)

        if parameters or statistics:
            refuse_dropped_writes(
                flat, before, batch_leaves, parameters=parameters, statistics=statistics
            )
        if idle:
            notice(
                "idle-collection",
                f"{min(idle)!r} never changes: it lies beside 'params', so it is not trained, and "
                "loss_fn does not update it. Return (loss, metrics, updates) from loss_fn, move "
                "it into 'params', or name it in make_state(frozen=...).",
                on_every_process=True,
            )

    def _check_updates(
        self, returned: dict[str, Any], parameters: dict[str, Any], mutable: dict[str, Any]
    ) -> None:
        for name, leaf in returned.items():
            if name in parameters and leaf is not parameters[name]:
                raise ValueError(
                    f"loss_fn returns an update of {name!r}, which is a parameter. Keep what "
                    "loss_fn updates beside the parameters: {'params': ..., 'stats': ...}."
                )
            if name not in parameters and name not in mutable:
                raise ValueError(
                    f"loss_fn returns an update of {name!r}, which the state does not hold. Give "
                    "make_state all the variables, or leave this one out of the updates."
                )


def _is_named_as(metric: str, leaves: set[str]) -> bool:
    """Whether the metric has the name of a leaf, with or without that of its collection."""
    return any(metric in (leaf, leaf.partition("/")[2]) for leaf in leaves)


def _unpack(result: Any) -> tuple[Any, dict[str, jax.Array], Any]:
    parts = result if isinstance(result, tuple) else (result,)
    if not 1 <= len(parts) <= 3 or not is_real_float(parts[0]):
        found = ", ".join(describe(spec_of(x)) if is_traced(x) else type(x).__name__ for x in parts)
        raise TypeError(
            "loss_fn must return a floating-point loss, (loss, metrics) or "
            f"(loss, metrics, updates), but returns ({found})."
        )
    loss, metrics, updates = parts + (None, {}, None)[len(parts) :]
    if jnp.ndim(loss):
        raise ValueError(
            f"The loss must be a scalar, but is {describe(loss)}. Take its mean over the batch."
        )
    flat = flatten_metrics(metrics)
    if flat.pop("loss", None) is not None and metrics["loss"] is not loss:
        raise ValueError(
            "loss_fn returns a metric named 'loss' that is not its loss. The step reports the "
            "loss under that name: rename the metric."
        )
    return loss, flat, updates


def _like(old: Any, new: Any, name: str) -> Any:
    """`new` with the dtype of `old`, which a lower `compute_dtype` may have changed."""
    if new is old:
        return old
    before, after = spec_of(old), spec_of(new)
    both_floats = is_real_float(old) and is_real_float(new)
    if before.shape != after.shape or not (both_floats or before.dtype == after.dtype):
        raise ValueError(
            f"loss_fn changes {name!r} from {describe(before)} to {describe(after)}. "
            "Keep its shape and dtype, or give make_state a value like the new one."
        )
    return jnp.asarray(new, before.dtype) if both_floats else new
