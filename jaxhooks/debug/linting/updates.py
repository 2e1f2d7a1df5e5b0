"""Finds leaves whose updates round away in their dtype: `lost-update`."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxhooks.debug.linting.findings import Fault
from jaxhooks.debug.linting.subject import PASSING, Subject
from jaxhooks.debug.linting.trial import Measures, Watch
from jaxhooks.jaxprs.graph import Node, Value, ancestors, descendants, makers_of, origin, users_of
from jaxhooks.jaxprs.interpreting import bind

_LOST_SHARE = 0.5  # of the updates' total size
_GROWTH = 1.2  # of the updates in a warm-up, from the first half of the steps to the second
# In float32, smaller updates may be the rounding error of a gradient that is zero in theory.
_LEAST_REAL_UPDATE = 1e-6


class UpdateWatch(Watch):
    """Watches the sum that gives a leaf's new value. `position` is that of the old one in it."""

    def __init__(self, node: Node, leaf: Value, position: int) -> None:
        super().__init__(node)
        self.leaf = leaf
        self.position = position

    def measure(self, eqn: JaxprEqn, inputs: list[Any], alters: Any) -> tuple[list[Any], Measures]:
        (new,) = bind(eqn.primitive, eqn.params, inputs)
        old = jnp.broadcast_to(inputs[self.position], new.shape)
        update = jnp.broadcast_to(jnp.abs(inputs[1 - self.position]), new.shape)
        update = update.astype(jnp.float32)
        is_lost = self._bits(new) == self._bits(old)
        return [new], {
            "all": jnp.mean(update),
            "lost": jnp.mean(jnp.where(is_lost, update, 0)),
            "values": jnp.mean(jnp.abs(old.astype(jnp.float32))),
        }

    def _bits(self, array: jax.Array) -> jax.Array:
        """XLA may skip a rounding between floats, but not one whose bits are read."""
        dtype = self.leaf.dtype
        return jax.lax.bitcast_convert_type(array.astype(dtype), f"uint{8 * dtype.itemsize}")

    @property
    def lost_share(self) -> float:
        total = self.all_of("all").sum() if self.seen else 0
        return float(self.all_of("lost").sum() / total) if total > 0 else 0.0

    @property
    def is_growing(self) -> bool:
        sizes = [np.mean(each["all"]) for each in self.seen]
        half = len(sizes) // 2
        return not half or bool(np.mean(sizes[half:]) > _GROWTH * np.mean(sizes[:half]))


def update_watches(step: Subject) -> Iterator[UpdateWatch]:
    for leaf, new in step.changed.items():
        if not jnp.issubdtype(leaf.dtype, jnp.floating) or not all(leaf.shape):
            continue
        node = _last_operation(new)
        if node is None or node.name not in ("add", "sub") or _is_compensated(node):
            continue
        positions = [index for index, value in enumerate(node.inputs) if _is_of(value, leaf)]
        # Moments in float32 lose nothing, and would be two thirds of what is compiled.
        if positions and not (leaf.dtype.itemsize >= 4 and _is_decayed(node.inputs[positions[0]])):
            yield UpdateWatch(node, leaf, positions[0])


def _last_operation(value: Value) -> Node | None:
    seen = set()
    node = origin(value, PASSING).node
    while node is not None and node.name in ("carry", "branches") and node not in seen:
        seen.add(node)
        makers = (origin(each, PASSING).node for each in reversed(node.inputs[1:]))
        node = next(filter(None, makers), None)
    return node


def _is_of(value: Value, leaf: Value) -> bool:
    """Whether it is the leaf, or the leaf times a decay."""
    value = origin(value, (*PASSING, "carry"))
    if value.node is not None and value.node.name == "mul":
        factors = [origin(each, (*PASSING, "carry")) for each in value.node.inputs]
        return leaf in factors and any(len(x.shape) < max(len(leaf.shape), 1) for x in factors)
    return value is leaf


def _is_decayed(old: Value) -> bool:
    return origin(old, PASSING).is_made_by("mul")


def _is_compensated(node: Node) -> bool:
    """Kahan's summation takes the old value from the new one, to keep what was rounded away."""

    def copies(values: Sequence[Value]) -> set[Value]:
        return descendants(values, lambda each: each.name in PASSING)

    new, operands = copies(node.outputs), copies([origin(x, PASSING) for x in node.inputs])
    differences = [user for user in users_of(new) if user.name == "sub"]
    return any(not operands.isdisjoint(user.inputs) for user in differences)


def _may_warm_up(step: Subject, watch: UpdateWatch) -> bool:
    """Whether a schedule scales the updates, or they are those of an average that may catch up."""
    if _is_too_slow_an_average(watch):
        return False
    update = watch.node.inputs[1 - watch.position]
    behind = ancestors([update], lambda node: not node.context.derivatives)
    factors = (x for node in makers_of(behind) if node.name == "mul" for x in node.inputs)
    is_scheduled = any(
        step.sources(x) & step.varying_bits and x not in step.from_gradients and x.shape[1:] == ()
        for x in (origin(factor, PASSING) for factor in factors)
        if x.shape != watch.leaf.shape or not x.shape
    )
    return is_scheduled or (watch.is_growing and update not in step.from_gradients)


def _is_too_slow_an_average(watch: UpdateWatch) -> bool:
    """An average's updates grow at first, but a rate near the dtype's precision stays too low."""
    update = origin(watch.node.inputs[1 - watch.position], PASSING)
    if update.node is None or update.node.name != "mul":
        return False
    factors = [origin(value, PASSING) for value in update.node.inputs]
    is_decayed = _is_decayed(watch.node.inputs[watch.position])
    gaps = [x for node in makers_of(factors) if node.name == "sub" for x in node.inputs]
    if not is_decayed and all(origin(value, PASSING) is not watch.leaf for value in gaps):
        return False
    rates = [abs(value.number) for value in factors if value.number]
    precision = jnp.finfo(watch.leaf.dtype).eps  # type: ignore[no-untyped-call]
    return any(rate < 2 * precision for rate in rates)


def _first_reader(leaf: Value) -> Node | None:
    """Its layer, whose line stands in for that of an update in `make_step`."""
    readers = users_of(descendants([leaf], lambda node: node.name in PASSING))
    return next((node for node in readers if node.is_forward and node.site.is_users()), None)


def lost_updates(step: Subject, watches: Sequence[UpdateWatch]) -> Iterator[Fault]:
    losing = [watch for watch in watches if watch.lost_share >= _LOST_SHARE]
    read = [watch for watch in watches if step.is_read_by_model(watch.leaf) and watch.seen]
    is_all = all(watch in losing for watch in read)
    of_first_leaf: list[Any] = []
    for watch in sorted(losing, key=lambda each: -each.lost_share):
        dtype, size = watch.leaf.dtype, watch.all_of("all").mean()
        is_tiny = dtype.itemsize >= 4 and size < _LEAST_REAL_UPDATE
        if is_tiny and not (is_all and watch in read):
            continue
        if (is_tiny or watch.is_growing) and _may_warm_up(step, watch):
            step.pass_over("lost-update", watch.node, "updates round away, but may yet grow")
            continue
        cure = "Keep the leaves in float32, and compute in less, as make_step(compute_dtype=) does."
        if dtype.itemsize >= 4:
            cure = "Raise the learning rate, rescale the values, or count in an integer."
        name = step.names[watch.leaf]
        of_first_leaf = of_first_leaf or step.frames(_first_reader(watch.leaf))
        yield Fault(
            "lost-update",
            f"{watch.lost_share:.0%} of what is added to {name} rounds away in {dtype}: its "
            f"updates are about {size:.1g}, and its values {watch.all_of('values').mean():.1g}.",
            f"Those elements never change. {cure}",
            step.frames(watch.node) if watch.node.site.is_users() else of_first_leaf,
            [name],
        )
