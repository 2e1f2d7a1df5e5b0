"""Finds leaves that an optimizer updates with a gradient that is always zero: `no-gradient`.

JAX knows when no differentiable path exists, and makes the zeros itself. Those that a user or an
optimizer makes to freeze a leaf are other equations, and `stop_gradient` is taken as meant.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxhooks.debug.linting.findings import Fault, line_of
from jaxhooks.debug.linting.subject import PASSING, Subject
from jaxhooks.jaxprs.graph import Node, Value, ancestors, descendants, origin, users_of
from jaxhooks.jaxprs.primitives import MOVES, PRODUCTS
from jaxhooks.jaxprs.sources import union

_NOT_ZERO, _FROM_GRADIENT = 1, 3  # what is known of a float. The second includes the first.
_KEEP_ZERO = {
    *MOVES,
    *PASSING,
    *("add", "add_any", "sub", "neg", "conj", "select_n", "reduce_sum", "square", "scatter-add"),
    *("psum", "psum_invariant", "carry", "item", "items", "branches", "dynamic_update_slice"),
}
_STEPS = ("round", "floor", "ceil", "sign")
_NEVER = "Training changes them at most by weight decay."
_NOT_DIFFERENTIATED = "The loss depends on these leaves, but their gradient is always zero."


def missing_gradients(step: Subject) -> Iterator[Fault]:
    zeros = list(_zero_gradients(step))
    if not zeros:
        return
    kinds = _kinds(step)
    starved = _starved_leaves(step, zeros, kinds)
    losses = _losses(step)
    behind_loss = ancestors(losses)
    is_all = not any(kinds.get(new) == _FROM_GRADIENT for new in step.changed.values())
    faults = [_explain(step, leaf, losses, behind_loss, is_all=is_all) for leaf in starved]
    of_closure = [fault for fault in faults if fault and fault.fact == _NOT_DIFFERENTIATED]
    shared = _shared_frames([fault.frames for fault in of_closure])
    for fault in filter(None, faults):
        yield fault._replace(frames=shared) if shared and fault in of_closure else fault


def _shared_frames(stacks: list[Sequence[Any]]) -> list[Any]:
    """The outer frames that all have in common: the call that gets all those leaves."""
    levels = zip(*map(reversed, stacks), strict=False)
    shared = itertools.takewhile(lambda level: len(set(map(line_of, level))) == 1, levels)
    return [level[0] for level in shared][::-1]


def _zero_gradients(step: Subject) -> Iterator[Value]:
    for node in step.graph.named("broadcast_in_dim"):
        output = node.outputs[0]
        if node.is_forward or node.inputs[0].number != 0 or not output.is_float:
            continue
        # Each relu's backward pass has such zeros, for the side that gets no gradient.
        is_for_select = all(user.name == "select_n" and user.is_backward for user in output.users)
        if not is_for_select and (node.is_backward or node.site.is_within("instantiate_zeros")):
            yield output
    for node in step.graph.named("mul"):  # a scalar's is a literal, which the optimizer scales
        is_update = not node.context.derivatives and not node.outputs[0].shape
        if is_update and any(value.is_float and value.number == 0 for value in node.inputs):
            yield node.outputs[0]


def _kinds(step: Subject) -> Mapping[Value, int]:
    """For each value that is not known to be zero, whether a gradient has a part in it."""
    kinds = dict.fromkeys(step.graph.inputs, _NOT_ZERO)

    def kind_of(value: Value) -> int:
        if value.constant is not None:
            return 0 if value.number == 0 else _NOT_ZERO
        return kinds.get(value, 0)

    def rule(node: Node) -> Iterable[int]:
        floats = [kind_of(value) for value in node.inputs if value.is_float]
        if node.name in ("mul", *PRODUCTS):
            is_zero = not all(floats)
        elif node.name == "div":
            is_zero = not all(floats[:1])
        else:
            is_zero = node.name in _KEEP_ZERO and bool(floats) and not any(floats)
        if is_zero:
            return ()
        kind = _FROM_GRADIENT if node.is_backward and floats else union([_NOT_ZERO, *floats])
        return itertools.repeat(kind, len(node.outputs))

    return step.graph.spread(kinds, rule)


def _starved_leaves(step: Subject, zeros: list[Value], kinds: Mapping[Value, int]) -> list[Value]:
    """The weights that those zeros update, and no gradient does. Their moments are left out."""

    def has_no_gradient(node: Node) -> bool:
        return not node.is_forward and all(
            x.is_float and kinds.get(x) != _FROM_GRADIENT for x in node.outputs
        )

    old_of = {new: old for old, new in step.changed.items()}
    starved = set()
    for zero in zeros:
        reached = [old_of[x] for x in descendants([zero], has_no_gradient) if x in old_of]
        weights = [leaf for leaf in reached if _is_weight(step, leaf)]
        if not weights and zero.shape:
            added_to = [leaf for leaf in reached if _is_added_to(leaf, step.changed[leaf])]
            weights = sorted(added_to, key=lambda leaf: _likeliest_first(step.names[leaf]))[:1]
        starved.update(weights)
    return [leaf for leaf in step.state if leaf in starved]


def _is_weight(step: Subject, leaf: Value) -> bool:
    """The model also depends on a moment, where a step updates more than once."""
    copies = descendants([leaf], lambda node: node.name in (*PASSING, "carry", "item"))
    is_operand = any(node.is_forward for node in users_of(copies))
    return is_operand or (step.is_read_by_model(leaf) and _is_added_to(leaf, step.changed[leaf]))


def _is_added_to(old: Value, new: Value) -> bool:
    node = origin(new, PASSING).node
    if node is None or node.name not in ("add", "sub"):
        return False
    return any(origin(value, PASSING) is old for value in node.inputs)


def _likeliest_first(name: str) -> tuple[bool, bool, str]:
    return "opt" in name, "ema" in name, name


def _named_losses(step: Subject) -> list[Value]:
    return [value for name, value in step.metrics.items() if "loss" in name.lower()]


def _losses(step: Subject) -> list[Value]:
    """The metrics that are named as losses, or else all scalar results of a forward pass."""
    return _named_losses(step) or [
        value
        for node in step.graph.nodes
        if node.is_forward
        for value in node.outputs
        if value.is_float and not value.shape and not any(u.is_forward for u in value.users)
    ]


def _blocks(node: Node) -> bool:
    return node.name in _STEPS or not all(value.is_float for value in node.outputs)


def _explain(
    step: Subject, leaf: Value, losses: list[Value], behind_loss: set[Value], *, is_all: bool
) -> Fault | None:
    def fault(node: Node | None, fact: str, cure: str) -> Fault:
        own = step.frames(node)
        advice = f"{_NEVER} {cure}"
        return Fault("no-gradient", fact, advice, own, [step.names[leaf]], own)

    def is_open(node: Node) -> bool:
        return node.name != "stop_gradient" and not node.is_backward

    unstopped = descendants([leaf], is_open)
    smooth = descendants([leaf], lambda node: is_open(node) and not _blocks(node))
    readers = [node for node in users_of(smooth) if node.is_forward]
    first = next((node for node in readers if node.name not in PASSING), None)
    if first and first.context.derivatives > 1:
        step.pass_over("no-gradient", first, "the loss holds a derivative of the model")
        return None

    stops = [node for node in users_of(smooth) if node.name == "stop_gradient"]
    is_frozen = not is_all and any(node.outputs[0] in step.for_state for node in stops)
    # The loss that it is frozen in may be none that the step reports.
    if is_frozen and not (_named_losses(step) and leaf in behind_loss):
        return None
    if not smooth.isdisjoint(losses):
        if first and first.site.is_in_custom_vjp():
            fact = "The backward rule of this custom_vjp returns no gradient for these leaves."
            return fault(first, fact, "Have it return one for each argument that is trained.")
        return fault(
            first,
            _NOT_DIFFERENTIATED,
            "The function that is differentiated must read them from its argument, and not from "
            "an outer variable.",
        )
    if not unstopped.isdisjoint(losses):
        on_the_way = ancestors(losses, is_open)
        cuts = [n for n in users_of(smooth) if _blocks(n) and not on_the_way.isdisjoint(n.outputs)]
        cut = next((node for node in cuts if is_open(node)), None)
        return fault(
            cut,
            f"These leaves reach the loss only through {_in_words(cut)}, whose gradient is zero.",
            "Compute the loss from the values before it, or pass the gradient straight through: "
            "x + jax.lax.stop_gradient(hard - x).",
        )
    if leaf in behind_loss:
        stops = [node for node in stops if node.outputs[0] in behind_loss]
        if not (is_all and stops):
            return None
        return fault(
            stops[-1],
            "Every leaf that the step trains reaches the loss only through stop_gradient.",
            "Apply it to the targets alone.",
        )
    frozen = "To leave them as they are, name them in make_state(frozen=...)."
    if first:
        fact = "The step computes with these leaves, but the result never reaches the loss."
        return fault(first, fact, f"Use that result. {frozen}")
    loss = next((node for node in reversed(step.graph.nodes) if node.is_forward), None)
    fact = "The optimizer updates these leaves, but the loss never reads them."
    return fault(loss, fact, f"Use them in the model, or remove them. {frozen}")


def _in_words(node: Node | None) -> str:
    if node is None:
        return "an operation"
    if node.name == "convert_element_type":
        return f"a cast to {node.outputs[0].dtype}"
    return "a random draw" if node.name == "draw" else f"`{node.name}`"
