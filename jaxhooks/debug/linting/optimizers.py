"""Finds an optimizer's state that the step advances, uses and drops: `unchanged-state`."""

import re
from collections.abc import Iterator

from jaxhooks.debug.linting.findings import Fault
from jaxhooks.debug.linting.subject import PASSING, Subject
from jaxhooks.jaxprs.graph import Node, Value, descendants, in_order, origin, users_of

_COUNT = re.compile(r"\b(count|step|t)\W*(value\W*)?$")
_WITHIN_OPTIMIZER = {*PASSING, "carry"}


def unchanged_optimizers(step: Subject) -> Iterator[Fault]:
    kept = [leaf for leaf in step.state if leaf not in step.changed and leaf in step.for_state]
    successors = {leaf: _successor(step, leaf) for leaf in kept}
    dropped = {leaf: node for leaf, node in successors.items() if node}
    if not dropped:
        return
    nodes = in_order(dropped.values())
    yield Fault(
        "unchanged-state",
        "The step computes the optimizer's next state here, and returns the old one.",
        "Every step is then the optimizer's first: its moments never build up, and a schedule "
        "never moves on. Put what the update returns into the new state.",
        step.frames(nodes[0]),
        [step.names[leaf] for leaf in dropped],
        [frame for node in nodes[1:] for frame in step.frames(node)],
    )


def _successor(step: Subject, leaf: Value) -> Node | None:
    """The operation that makes a count's or a moment's next value, if the leaf is one."""
    users = users_of(descendants([leaf], lambda node: node.name in _WITHIN_OPTIMIZER))
    if any(node.context.derivatives for node in users):  # the model reads it
        return None
    if leaf.is_integer:
        if not _COUNT.search(step.names[leaf]):
            return None
        increments = (n for n in users if n.name == "add" and any(x.number == 1 for x in n.inputs))
        # What only a key is made from is told of as that key.
        updates = any(node.name != "random_fold_in" and _is_for_floats(node) for node in users)
        return next(increments, None) if updates else None
    decayed = [n.outputs[0] for n in users if n.name == "mul" and _scales(n, leaf)]
    for node in users_of(decayed):
        if node.name in ("add", "sub") and node.outputs[0] in step.for_state:
            others = [value for value in node.inputs if value not in decayed]
            if any(value in step.from_gradients for value in others):
                return node
    return None


def _is_for_floats(node: Node) -> bool:
    integers = descendants(node.outputs, lambda each: all(not x.is_key for x in each.outputs))
    return any(value.is_float for value in integers)


def _scales(product: Node, leaf: Value) -> bool:
    """Whether it multiplies the leaf, an array, by a single number."""
    factors = [origin(value, PASSING) for value in product.inputs]
    return any(x is not leaf and len(x.shape) < max(len(leaf.shape), 1) for x in factors)
