"""Finds a layer whose units are nearly all zero for every row: `dead-units`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxhooks.debug.linting.findings import Fault
from jaxhooks.debug.linting.subject import PASSING, Subject
from jaxhooks.debug.linting.trial import STEPS, Measures, Watch
from jaxhooks.jaxprs.axes import NO_MARKS, follow_axes, whole_axes
from jaxhooks.jaxprs.graph import Node, Value, ancestors, descendants, origin, users_of
from jaxhooks.jaxprs.interpreting import bind
from jaxhooks.jaxprs.primitives import PRODUCTS

_DEAD_SHARE = 0.9
_FEWEST_UNITS = 8
_FEWEST_SAMPLES = 16  # of each unit. With fewer, one may be zero in all by chance.
_LAST_STEPS = STEPS // 2  # since a high rate may kill the units, or the first steps revive them


class UnitWatch(Watch):
    """Watches a relu. `axes` are those of its units, which come from the weights."""

    def __init__(self, node: Node, axes: set[int]) -> None:
        super().__init__(node)
        shape = node.outputs[0].shape
        self._others = tuple(axis for axis in range(len(shape)) if axis not in axes)
        self._samples = math.prod(shape[axis] for axis in self._others)

    def measure(self, eqn: JaxprEqn, inputs: list[Any], alters: Any) -> tuple[list[Any], Measures]:
        (result,) = bind(eqn.primitive, eqn.params, inputs)
        return [result], {"alive": jnp.any(result != 0, self._others)}

    def dead_share(self, step: Subject) -> float:
        """In a scan over layers, that of the worst."""
        alive = np.stack([each["alive"].reshape(-1, self._units) for each in self._last])
        layers = self._layers(step)
        alive = alive.reshape(-1, layers if alive.shape[1] % layers == 0 else 1, self._units)
        if len(alive) * self._samples < _FEWEST_SAMPLES:
            return 0.0
        return float((~alive.any(0)).mean(1).max())

    @property
    def _last(self) -> list[dict[str, np.ndarray]]:
        last = self.seen[-_LAST_STEPS:]
        return [each for each in last if each["alive"].shape == last[-1]["alive"].shape]

    @property
    def _units(self) -> int:
        return math.prod(self.node.outputs[0].shape) // self._samples

    def _layers(self, step: Subject) -> int:
        for loop in self.node.context.regions[-1:]:
            if any(origin(item, (*PASSING, "item")) in step.changed for item in loop.items):
                return int(loop.site.eqn.params["length"])
        return 1


def unit_watches(step: Subject) -> Iterator[UnitWatch]:
    relus = [node for node in step.graph.named("max") if node.is_forward and _is_relu(step, node)]
    seeds = {leaf: whole_axes(leaf, "units") for leaf in step.state if leaf.is_float and relus}
    marks = follow_axes(step.graph, seeds)
    for node in relus:
        output = node.outputs[0]
        axes = {mark.axis for mark in marks.get(output, NO_MARKS)} - step.row_axes(output)
        if all(output.shape) and math.prod(output.shape[axis] for axis in axes) >= _FEWEST_UNITS:
            yield UnitWatch(node, axes)


def _is_relu(step: Subject, node: Node) -> bool:
    """One between two layers. A hinge loss is meant to be zero."""
    output = node.outputs[0]
    has_zero = any(origin(value, PASSING).number == 0 for value in node.inputs)
    if not (has_zero and output.is_float and step.sources(output) & step.weight_bits):
        return False
    after = descendants([output], lambda each: each.is_forward and each.name not in PRODUCTS)
    products = [user for user in users_of(after) if user.name in PRODUCTS and user.is_forward]
    return any(all(map(step.sources, product.inputs)) for product in products)


def dead_units(step: Subject, watches: Sequence[UnitWatch]) -> Iterator[Fault]:
    starved: set[Value] = set()  # by a dead layer before them
    for watch in watches:
        share = watch.dead_share(step) if watch.seen else 0.0
        if share >= _DEAD_SHARE and watch.node.outputs[0] not in starved:
            starved |= descendants(watch.node.outputs, lambda node: node.is_forward)
            yield Fault(
                "dead-units",
                f"{share:.0%} of this layer's units are zero for every row, in the last "
                f"{min(len(watch.seen), _LAST_STEPS)} of {len(watch.seen)} steps.",
                "No gradient passes them, so they stay that way. Look at the layer's first weights "
                "and bias, at the mean of its inputs, and at the learning rate.",
                step.frames(watch.node),
                [step.names[leaf] for leaf in _weights_of_layer(step, watch.node)],
            )


def _weights_of_layer(step: Subject, relu: Node) -> list[Value]:
    """The leaves that enter after the product before it, or in that product."""
    near = ancestors(relu.inputs, lambda node: node.name not in (*PRODUCTS, "max"))
    products = [x.node for x in near if x.node is not None and x.node.name in PRODUCTS]
    near |= {origin(x, (*PASSING, "item")) for node in products for x in node.inputs}
    return [leaf for leaf in step.state if leaf in near and leaf.is_float]
