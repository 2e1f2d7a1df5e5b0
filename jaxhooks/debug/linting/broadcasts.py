"""Finds rows that meet all other rows by an unmeant broadcast: `outer-broadcast`.

A pairwise loss adds its axes by hand, or treats the pairs unalike: it masks them, takes the
diagonal, or normalises along one side.
"""

from collections.abc import Iterator

from jaxhooks.debug.linting.findings import Fault
from jaxhooks.debug.linting.subject import PASSING, Subject
from jaxhooks.jaxprs.graph import Node, Value, ancestors, back_from, origin
from jaxhooks.jaxprs.primitives import COMPARISONS, EACH_BY_ITSELF

_JOINING = ("add", "sub", "mul", "div", "max", "min", "select_n", "pow", *COMPARISONS)
_NEW_AXES = ("broadcast_in_dim", "reshape")


def outer_broadcasts(step: Subject) -> Iterator[Fault]:
    told: set[Value] = set()
    for node in step.graph.named(*_JOINING):
        if len(step.row_axes(node.outputs[0])) != 2:
            continue
        sides = _sides(step, node)
        if sides and not _is_meant(step, node, *sides) and _is_summed_alike(step, node):
            causes = {origin(side, PASSING) for side in sides}
            if told.isdisjoint(causes):
                yield _fault(step, node, *sides)
            told |= causes


def _sides(step: Subject, node: Node) -> tuple[Value, Value] | None:
    """A column of rows, and an operand that lacked an axis and so was turned across it."""
    operands = [value for value in node.inputs if step.row_axes(value)]
    if any(len(step.row_axes(value)) > 1 for value in operands):
        return None
    operands.sort(key=lambda value: min(step.row_axes(value)))
    column, across = (_broadcasts_for(node, value) for value in (operands[0], operands[-1]))
    if 1 not in column[-1].shape[min(step.row_axes(column[-1]), default=0) :]:
        return None
    axis = min(step.row_axes(operands[0]))
    for value in across[:-1]:
        assert value.node is not None
        kept = value.node.params.get("broadcast_dimensions", range(len(value.shape)))
        if axis not in kept:
            return column[-1], across[-1]
        axis = kept.index(axis)
    return None


def _broadcasts_for(node: Node, operand: Value) -> list[Value]:
    """The operand, and what it was before each adaptation by JAX. The last is as it was written."""
    expression, found = node.site.expression(), []
    for value in back_from(operand, ("broadcast_in_dim", "convert_element_type", "pvary")):
        found.append(value)
        if value.node is None or value.node.site.expression() != expression:
            break
    return found


def _is_meant(step: Subject, node: Node, column: Value, across: Value) -> bool:
    if origin(column, PASSING) is origin(across, PASSING):
        return True
    if not _is_made_by_hand(step, column):
        return False
    # The user has made the column. That is a slip only where it holds targets, and meets others.
    data = [step.sources(side) & step.batch_bits for side in (column, across)]
    return node.name in COMPARISONS or _is_trained(step, column) or data[0] == data[1]


def _is_made_by_hand(step: Subject, column: Value) -> bool:
    """Whether the user has added its axis of size 1, and not a layer, a batch or `keepdims`."""
    behind = ancestors([column], lambda node: node.name in EACH_BY_ITSELF)
    firsts = [x for x in behind if step.row_axes(x) and not x.is_made_by(*EACH_BY_ITSELF)]
    for value in firsts:
        if value.node is None or value.node.name not in _NEW_AXES:
            return False
        before = value.node.inputs[0].node
        if before and before.site.expression() == value.node.site.expression():
            return False
    return True


def _is_trained(step: Subject, value: Value) -> bool:
    behind = ancestors([value], lambda node: node.name != "stop_gradient" and node.is_forward)
    return any(step.sources(x) & step.weight_bits and not step.row_axes(x) for x in behind)


def _is_summed_alike(step: Subject, birth: Node) -> bool:
    """Whether the pairs are summed over both sides, with nothing to tell one pair from another."""
    alike = {birth.outputs[0]}
    pending = [birth.outputs[0]]
    while pending:
        value = pending.pop()
        for node in value.users:
            if node.is_backward or not node.outputs or node.outputs[0] in alike:
                continue
            output = node.outputs[0]
            if node.name == "reduce_sum" and not step.row_axes(output):
                if _is_used(step, node):
                    return True
            elif _treats_alike(step, node, value):
                alike.add(output)
                pending.append(output)
    return False


def _is_used(step: Subject, total: Node) -> bool:
    """`jax.grad` returns no loss, but has computed it."""
    return total.is_forward or total.outputs[0] in step.live


def _treats_alike(step: Subject, node: Node, pairs: Value) -> bool:
    axes = step.row_axes(pairs)
    if node.name in PASSING or node.name == "reduce_sum":
        return True
    if node.name not in EACH_BY_ITSELF:
        return False
    if len(axes) == 1:  # one side is summed, and any other function of that sum weighs the pairs
        return node.name in ("mul", "div", "neg", "add", "sub")
    others = [x for x in node.inputs if x is not pairs and len(x.shape) == len(pairs.shape)]
    return not any(_is_mask(step, other, axes) for other in others)


def _is_mask(step: Subject, value: Value, axes: set[int]) -> bool:
    """Whether it tells the pairs apart: it is data with a value for each, or a product of rows."""
    behind = ancestors([value], lambda node: node.name in (*EACH_BY_ITSELF, "transpose"))
    if any(x.is_made_by("dot_general") and len(step.row_axes(x)) == 2 for x in behind):
        return True
    source = origin(value, ("broadcast_in_dim", "convert_element_type"))
    if any(value.shape[axis] == 1 for axis in axes) or len(source.shape) < 2:
        return False
    return not step.sources(value) & step.weight_bits


def _fault(step: Subject, node: Node, column: Value, across: Value) -> Fault:
    shapes = [step.shape_of(value) for value in (column, across, node.outputs[0])]
    return Fault(
        "outer-broadcast",
        f"Shapes {shapes[0]} and {shapes[1]} broadcast to {shapes[2]}, so each row of the batch "
        "meets every other, and all pairs are then summed alike.",
        "No prediction is compared with its own target alone, so the model can learn only the "
        "batch's mean. Give both sides one shape, as with x[:, 0] or y[:, None].",
        step.frames(node),
        step.names_behind(node.outputs[0], step.batch),
    )
