"""Builds a step function from a loss function and an optimizer."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxhooks import checks
from jaxhooks.debug.watch.taps import tap
from jaxhooks.patterns import Patterns
from jaxhooks.programs.chosen_parts import chosen_count, marked
from jaxhooks.refs import RefPlaces, values_of
from jaxhooks.steps.averaging import next_averages
from jaxhooks.steps.micro_batches import MicroBatches, count_that_fits
from jaxhooks.steps.objective import Aux, Objective
from jaxhooks.steps.precision import Precision, widen
from jaxhooks.steps.rates import learning_rates
from jaxhooks.steps.train_state import (
    AveragedState,
    TrainState,
    check_optimizer,
    named_leaves,
    with_leaves,
    with_own_variables,
)
from jaxhooks.steps.updating import optimizer_update
from jaxhooks.ties import tied, ties_in
from jaxhooks.trees import PyTree, describe


def make_step(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    *,
    micro_batches: int | Literal["auto"] = 1,
    weight: str | None = None,
    compute_dtype: DTypeLike | None = None,
    keep_float32: Patterns = (),
    grad_norm: bool = False,
) -> Callable[..., tuple[TrainState, dict[str, jax.Array]]]:
    """A pure step function that trains a state from `make_state`, and reports `loss`.

    It also reports `learning_rate`, if the optimizer was made with `optax.inject_hyperparams`.

    Several rates are reported as `learning_rate/<label>`. An optimizer that needs `value`, `grad`
    or `value_fn`, as `optax.lbfgs` does, gets them. For `optax.lookahead`, give `make_state`
    `optax.LookaheadParams.init_synced(params)`, and use `params.fast` in the loss.

    Linen statistics that the loss computes and does not return are an error, and a collection that
    is only read gets a notice unless it is `frozen`. Of an NNX model the step keeps new values of
    existing variables, and drops added ones and changes of mode. A write to a `Param` is an error,
    except by `nnx.WeightNorm` and `nnx.SpectralNorm`. Tied weights get the sum of their gradients.
    An NNX model in `constants` cannot advance its streams, so call its `eval()`, or in the loss
    `nnx.clone` it and `nnx.reseed` the clone with the step's key.

    Micro-batch `i` of `n` takes the rows `i`, `i + n` and so on, so none leaves its device if `n`
    divides each device's rows. Arrays that `batch_sharding` does not split stay whole. One that
    counts nothing is left out. A sum over rows is added up, also if it is divided by a fixed number
    or a scalar of the batch. A loss that fits only one micro-batch's size counts as a mean. Without
    a `weight`, these losses are refused:

    - a masked mean added to one over another count, or a root or the like of one;
    - a masked mean inside a loop or a `shard_map`, which could return its two sums;
    - a division by a sum that depends on the parameters;
    - one that grows with the rows, but not in proportion.

    Under `compute_dtype`, an array that is both input and target is rounded only where it meets the
    model, or enters a loop or a custom derivative. If a loop or a `lax` function needs an unrounded
    leaf in a product's dtype, no leaf is rounded and only the products are. The gradients of
    look-ups, of broadcast parameters and of weights that a `scan` reuses are added up in float32.
    Constants and batch statistics are not cast, so give an NNX `BatchNorm` or `Embed` its own
    `dtype=`. float16 is refused, since it needs loss scaling.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the batch's mean loss, `(loss, metrics)` or
            `(loss, metrics, updates)`. `updates` holds new values for what is not a parameter,
            as Linen's `apply(..., mutable=...)` returns them; an NNX model is simply mutated.
            It gets the step's keywords: constants, fed values and, if it takes them, `key` and
            a population's `member`.
        optimizer: The Optax optimizer that `make_state` got.
        micro_batches: Accumulates the gradients of this many parts of each batch, each with its
            own key. Float metrics are averaged, integers summed, and bools true if any is. With
            "auto", a job takes the fewest that fit its devices, and keeps that number.
        weight: The name of a metric by which to weight each micro-batch. By default a mean is
            weighted by what it divides by, such as the unmasked tokens.
        compute_dtype: The dtype of the parameters and the batch's floats that reach a matrix
            product or a convolution. The state and the gradients keep their own.
        keep_float32: Leaves of the batch or the parameters that `compute_dtype` leaves alone, by
            name, as for `frozen`. Start a pattern with `batch/` or `params/` to mean only those.
        grad_norm: Also reports `grad_norm`, the global norm before any clipping.

    Examples:
        >>> def loss_fn(params, batch):
        ...     return jnp.mean((params["w"] - batch) ** 2)
        >>> optimizer = optax.sgd(0.25)
        >>> step = jh.make_step(loss_fn, optimizer)
        >>> state, metrics = step(jh.make_state({"w": jnp.zeros(())}, optimizer), jnp.full(8, 2.0))
        >>> float(metrics["loss"]), float(state.params["w"])
        (4.0, 1.0)
    """
    checks.function("loss_fn", loss_fn)
    check_optimizer(optimizer)
    is_auto = isinstance(micro_batches, str) and micro_batches == "auto"
    given_count = 1 if is_auto else checks.whole_number("micro_batches", micro_batches)
    if not isinstance(weight, str | None):
        raise TypeError(f"weight must be the name of a metric, but is {weight!r}.")
    precision = Precision(compute_dtype, keep_float32)

    def step(
        state: TrainState, batch: PyTree, **keywords: Any
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        refs = RefPlaces.of(state)
        refs_of_model = RefPlaces.of(getattr(state, "params", None))
        state = values_of(state)
        trained = _trained_part(state, optimizer)
        keywords = _keywords_for(loss_fn, keywords)
        objective = Objective(loss_fn, _tied(state).params, state._roles, precision, refs_of_model)

        chosen = chosen_count(is_auto=is_auto)
        count = count_that_fits(chosen, batch) if chosen else given_count

        def checked(*inputs: Any) -> tuple[jax.Array, Aux]:
            loss, aux = objective(*inputs)
            _check_metrics(aux.metrics, weight, grad_norm)
            return loss, aux

        def measure(at: Any, *, with_grads: bool) -> tuple[jax.Array, PyTree, Aux]:
            inputs = at, objective.mutable, batch, keywords
            if count > 1:
                parts = MicroBatches(count, weight)
                return parts.measure(checked, *inputs, with_grads=with_grads)
            if with_grads:
                (loss, aux), grads = jax.value_and_grad(checked, has_aux=True)(*inputs)
                return loss, grads, aux
            loss, aux = checked(*inputs)
            return loss, None, aux

        loss, grads, aux = measure(trained, with_grads=True)
        # For complex parameters, JAX's gradient is the conjugate of the direction of ascent.
        grads = jax.tree.map(jnp.conj, grads)
        if isinstance(grads, optax.LookaheadParams):  # the slow ones follow, without a gradient
            grads = grads.fast
        tap("grads", grads)
        extras = {
            "value": loss,
            "grad": grads,
            "value_fn": lambda at: measure(at, with_grads=False)[0],
        }
        extras = {name: x for name, x in extras.items() if checks.takes(optimizer.update, name)}
        updates, opt_state = optimizer_update(
            optimizer, state._roles.ages, grads, state.opt_state, trained, **extras
        )
        state = _updated(state.replace(opt_state=opt_state), trained, updates, aux.mutable)

        loss = marked(loss) if is_auto or chosen else loss
        metrics = {"loss": loss, **learning_rates(opt_state), **aux.metrics}
        if grad_norm:
            metrics["grad_norm"] = optax.tree.norm(jax.tree.map(widen, grads))
        return refs.with_refs(state), metrics

    return step


def _updated(
    state: TrainState, trained: PyTree, updates: PyTree, mutable: dict[str, Any]
) -> TrainState:
    weights, new = named_leaves(optax.apply_updates(trained, updates)), _tied(state)
    new = new.replace(params=with_leaves(new.params, weights | mutable))
    if isinstance(new, AveragedState):
        old = named_leaves(new.ema)
        averages = next_averages(old, weights, new._decay, updates, new.opt_state)
        new = new.replace(ema=with_leaves(new.ema, named_leaves(new.params) | averages))
    keeps_form = ties_in(state.params) == state._roles.ties
    return new if keeps_form else cast(TrainState, with_own_variables(new))


def _tied(state: TrainState) -> TrainState:
    """With its weights tied as `make_state` got them, even if `jax.jit` has untied them since."""
    parts = ("params", "ema") if isinstance(state, AveragedState) else ("params",)
    return state.replace(**{part: tied(getattr(state, part), state._roles.ties) for part in parts})


def _keywords_for(loss_fn: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    unwanted = [name for name in ("key", "member") if not checks.takes(loss_fn, name)]
    keywords = {name: value for name, value in keywords.items() if name not in unwanted}
    key = inspect.signature(loss_fn).parameters.get("key")
    if key and key.default is key.empty and "key" not in keywords:
        raise TypeError(
            "loss_fn takes a key, but the step got none. Pass seed=0 to train or Loop, "
            "or key= if you call the step yourself."
        )
    return keywords


def _trained_part(state: PyTree, optimizer: optax.GradientTransformation) -> Any:
    if not isinstance(state, TrainState):
        kind = f"{type(state).__module__}.{type(state).__qualname__}".removeprefix("builtins.")
        raise TypeError(
            f"A step from make_step trains a jaxhooks.TrainState, but the state is a {kind}. "
            "Make it with jh.make_state(params, optimizer)."
        )
    trained = state._roles.trained_part(state.params)
    expected: object = jax.tree.structure(jax.eval_shape(optimizer.init, trained))
    if expected != jax.tree.structure(state.opt_state):
        raise ValueError(
            "The state's opt_state is not what this optimizer makes for these params. Give "
            "make_state and make_step the same optimizer, and call make_state again when the "
            "structure of the params changes."
        )
    return trained


def _check_metrics(metrics: dict[str, jax.Array], weight: str | None, grad_norm: bool) -> None:
    if grad_norm and "grad_norm" in metrics:
        raise ValueError("loss_fn returns a metric named 'grad_norm', as the step does. Rename it.")
    if weight is not None:
        checks.known_metrics("make_step(weight=...)", [weight], metrics)
        if metrics[weight].ndim:
            raise ValueError(
                f"The weight {weight!r} must be a scalar, but is {describe(metrics[weight])}. "
                "Return its sum."
            )
