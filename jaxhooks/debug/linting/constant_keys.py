"""Finds noise that is the same at every step: `constant-key`, and `unchanged-state` for a key.

A fixed draw is healthy where it stands for weights, as random features do. It is a bug where it
stands for data: a number for each row, a dropout mask, or a single number.
"""

from collections.abc import Iterator, Mapping

from jaxhooks.debug.linting.draws import Draw, draws_in
from jaxhooks.debug.linting.findings import Fault, where
from jaxhooks.debug.linting.subject import ROWS, Subject
from jaxhooks.jaxprs.axes import NO_MARKS, Marks, aligned, follow_axes, whole_axes
from jaxhooks.jaxprs.graph import Node, Value, ancestors, makers_of, users_of
from jaxhooks.jaxprs.primitives import EACH_BY_ITSELF

_WHY = "The model learns that one sample of the noise, and not its distribution."


def constant_keys(step: Subject) -> Iterator[Fault]:
    draws = [draw for draw in draws_in(step) if draw.is_constant]
    if not draws:
        return
    seeds = {draw.result: whole_axes(draw.result, draw) for draw in draws}
    marks = follow_axes(step.graph, step.row_seeds | seeds)
    causes = set()
    for draw in draws:
        cause = step.sources(draw.key) or _first_operation(draw)
        if cause not in causes and _stands_for_data(step, draw, marks):
            causes.add(cause)
            yield _fault(step, draw)


def _stands_for_data(step: Subject, draw: Draw, marks: Mapping[Value, Marks]) -> bool:
    if draw.size == 1 or draw.node.site.is_in_dropout():
        return True
    if _drops_a_key(step, draw) and step.leaves_behind(draw.key, step.state):
        return True
    if _shakes_the_update(step, draw):
        return True
    carriers = [x for x, own in marks.items() if any(mark.label is draw for mark in own)]
    users = [node for node in users_of(carriers) if not node.is_backward]
    if any(_meets_rows(node, draw, marks) for node in users):
        return True
    if any(mark.label == ROWS for x in carriers for mark in marks[x]):
        return False  # its axes lie across the rows, as those of weights do
    row_counts = {mark.size for own in step.row_seeds.values() for mark in own}
    averaged = {
        mark.size
        for node in users
        if node.name == "reduce_sum"
        for mark in marks[node.inputs[0]]
        if mark.label is draw and mark.axis in node.params["axes"]
    }
    if row_counts:  # such as a generator's inputs
        return bool(averaged & row_counts)
    # With no batch, a step makes its own data. Fixed points to fit are as likely as a bug.
    has_fresh_data = not all(each.is_constant for each in draws_in(step))
    is_meant_to_vary = step.traced.signature.seed is not None or _drops_a_key(step, draw)
    return not has_fresh_data and (draw.is_discrete or is_meant_to_vary)


def _shakes_the_update(step: Subject, draw: Draw) -> bool:
    """Whether it is added to a gradient or to what is made of one, as in Langevin dynamics."""
    is_added = any(node.name in ("add", "sub") and not node.is_forward for node in draw.uses)
    return is_added and any(value in step.from_gradients for value in draw.targets)


def _meets_rows(node: Node, draw: Draw, marks: Mapping[Value, Marks]) -> bool:
    """Whether the operation pairs the draw's numbers with the batch's rows, or picks rows."""
    if node.name == "gather":
        operand, indices = (marks.get(value, NO_MARKS) for value in node.inputs)
        indexed = node.params["dimension_numbers"].start_index_map
        picks_rows = any(mark.label == ROWS and mark.axis in indexed for mark in operand)
        return picks_rows and any(mark.label is draw for mark in indices)
    if node.name not in (*EACH_BY_ITSELF, "concatenate"):
        return False
    rows: set[int] = set()
    drawn: set[int] = set()
    for own in aligned(node, node.outputs[0], marks):
        own_rows = {mark.axis for mark in own if mark.label == ROWS}
        rows |= own_rows
        drawn |= {mark.axis for mark in own if mark.label is draw} - own_rows
    return bool(rows & drawn - {node.params.get("dimension")})


def _drops_a_key(step: Subject, draw: Draw) -> bool:
    """Whether the key was split, and a part that was taken from the split goes nowhere."""
    splits = [x for x in ancestors([draw.key]) if x.is_made_by("random_split")]
    splits += [x for node in users_of(splits) if node.name == "random_unwrap" for x in node.outputs]
    return any(part not in step.live for node in users_of(splits) for part in node.outputs)


def _first_operation(draw: Draw) -> Node:
    """The one that makes the key, or else the first that uses it."""
    makers = makers_of(ancestors([draw.key]))
    return next((node for node in makers if any(x.is_key for x in node.outputs)), draw.node)


def _fault(step: Subject, draw: Draw) -> Fault:
    frames, of_draw = step.frames(_first_operation(draw)), step.frames(draw.node)
    same = f"{draw} {where(of_draw, seen_from=frames)} gives the same numbers at every step"
    kept = [leaf for leaf in step.leaves_behind(draw.key, step.state) if leaf not in step.changed]
    if kept:
        return Fault(
            "unchanged-state",
            f"The step returns its key as it came, so {same}.",
            f"{_WHY} Write key, subkey = jax.random.split(key), draw with subkey, and return key "
            "in the new state. With NNX, return the model's rngs along with its parameters.",
            frames,
            [step.names[leaf] for leaf in kept],
            of_draw,
        )
    return Fault(
        "constant-key",
        f"This key never changes, so {same}.",
        f"{_WHY} Give the job a seed and draw with the step's key=, or fold the number of the "
        "step into this key with jax.random.fold_in.",
        frames,
        step.names_behind(draw.key, [*step.state, *step.constants]),
        of_draw,
    )
