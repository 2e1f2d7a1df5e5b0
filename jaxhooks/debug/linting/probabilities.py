"""Finds probabilities that go in where logits belong: `double-softmax`.

It goes by the arithmetic, so a softmax that is written by hand counts too.
"""

from collections.abc import Iterator

from jaxhooks.debug.linting.findings import Fault, where
from jaxhooks.debug.linting.subject import PASSING, Subject
from jaxhooks.jaxprs.graph import Node, Value, descendants, makers_of, origin, users_of

_BEFORE_LOG = {*PASSING, "add", "sub", "max", "min"}  # in a cross-entropy that is written by hand
_MOVING = {*PASSING, "slice", "dynamic_slice", "items", "item"}


def double_softmaxes(step: Subject) -> Iterator[Fault]:
    for node in step.graph.named("div", "exp", "logistic"):
        first = None if node.is_backward else _kind_of_probabilities(node)
        if first is None:
            continue
        moved = descendants(node.outputs, _keeps_within_one)
        for user in users_of(moved):
            second = None if user.is_backward else _kind_of_logits(user, moved, node)
            if second and (user.is_forward or user.outputs[0] in step.live):
                yield _fault(step, node, first, user, second)
                break


def _keeps_within_one(node: Node) -> bool:
    """A temperature above 1 does. With one below, the probabilities may be sharpened on purpose."""
    if node.name == "div":
        return (node.inputs[1].number or 0) >= 1
    return node.name in _MOVING


def _kind_of_probabilities(node: Node) -> str | None:
    if node.name == "logistic":
        is_derivative = any(eqn.params.get("name") == "softplus" for eqn in node.site.outwards())
        return None if is_derivative else "sigmoid"
    if node.name == "div":
        numerator, total = node.inputs[0], origin(node.inputs[1], PASSING).node
        is_total = total is not None and total.name == "reduce_sum" and total.inputs[0] is numerator
        return "softmax" if is_total and numerator.is_made_by("exp") else None
    shift = origin(node.inputs[0], PASSING).node  # the exponential of a log_softmax
    if shift is None or shift.name != "sub":
        return None
    logarithm = origin(shift.inputs[1], PASSING).node
    return "softmax" if logarithm and shift.inputs[0] in _normalised_by(logarithm) else None


def _normalised_by(logarithm: Node) -> list[Value]:
    """`[x]`, if the operation is the logarithm of a sum of `exp(x)`."""
    total = origin(logarithm.inputs[0], PASSING).node if logarithm.name == "log" else None
    power = total.inputs[0].node if total and total.name == "reduce_sum" else None
    return power.inputs if power and power.name == "exp" else []


def _kind_of_logits(node: Node, probabilities: set[Value], made: Node) -> str | None:
    """The function for which the operation takes them as its logits."""
    names = {eqn.params.get("name") for eqn in node.site.outwards()}
    if "log_sigmoid" in names:
        return "log_sigmoid"
    if node.name == "logistic":
        after = users_of(descendants(node.outputs, lambda each: each.name in _BEFORE_LOG))
        return "sigmoid" if any(each.name == "log" for each in after) else None
    if node.name == "add":
        makers = makers_of(origin(value, PASSING) for value in node.inputs)
        is_sampled = any(each.params.get("name") == "_gumbel" for each in makers)
        return "jax.random.categorical" if is_sampled else None
    powers = [node] if node.name == "exp" else []
    if node.name == "sub" and _is_maximum(node.inputs[1], probabilities):
        powers = [user for user in node.outputs[0].users if user.name == "exp"]
    totals = [n for n in users_of(n.outputs[0] for n in powers) if n.name == "reduce_sum"]
    after = users_of(
        descendants((n.outputs[0] for n in totals), lambda n: n.name in (*PASSING, "abs"))
    )
    if any(each.name == "log" for each in after):
        return "log_softmax"
    # A softmax may well normalise a sigmoid's gates, or another softmax's other axis.
    axes = {total.params["axes"] for total in totals}
    is_again = made.name == "div" and axes == {_total_of(made).params["axes"]}
    return "softmax" if is_again and any(each.name == "div" for each in after) else None


def _total_of(softmax: Node) -> Node:
    total = origin(softmax.inputs[1], PASSING).node
    assert total is not None
    return total


def _is_maximum(value: Value, of: set[Value]) -> bool:
    maxima = [node.outputs[0] for node in users_of(of) if node.name == "reduce_max"]
    return value in descendants(maxima, lambda node: node.name in (*PASSING, "max", "select_n"))


def _fault(step: Subject, made: Node, first: str, taken: Node, second: str) -> Fault:
    frames, others = step.frames(made), step.frames(taken)
    return Fault(
        "double-softmax",
        f"The probabilities from this {first} go into {second} {where(others, seen_from=frames)}, "
        "which takes logits.",
        "Logits between 0 and 1 give nearly even odds, so the model can never be confident. Pass "
        f"the values from before the {first}.",
        frames,
        (),
        others,
    )
