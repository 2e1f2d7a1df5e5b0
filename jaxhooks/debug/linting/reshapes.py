"""Finds a reshape that mixes the batch's rows with another axis: `scrambled-rows`.

Rows may be merged with tokens and cut into any groups, as long as that is undone or done to both
sides. The bug is a reshape that stands for a transpose, or one whose rows then meet others.
"""

import itertools
from collections.abc import Iterator

from jaxhooks.debug.linting.findings import Fault, where
from jaxhooks.debug.linting.subject import ROWS, Subject
from jaxhooks.jaxprs.axes import NO_MARKS, Mark, Scrambled, aligned, has_rule
from jaxhooks.jaxprs.graph import Node, Value, ancestors, makers_of

_CURE = (
    "Values from different examples end up in one row. A reshape never reorders elements: move "
    "the axes with jnp.transpose or jnp.swapaxes, and reshape only neighbours."
)


def scrambled_rows(step: Subject) -> Iterator[Fault]:
    reshapes = step.graph.named("reshape")
    marks = {mark for node in reshapes for mark in step.rows.get(node.outputs[0], NO_MARKS)}
    scrambling = {mark.label.reshape for mark in marks if isinstance(mark.label, Scrambled)}
    if not scrambling and all(mark.inner == 1 for mark in marks):
        return
    told: set[Node] = set()
    for reshape, meeting in [*_meetings(step), *_transposes(step, scrambling)]:
        # What follows a scrambling is scrambled too, and a second reshape may only show that.
        behind = makers_of(ancestors(reshape.inputs))
        if reshape not in told and told.isdisjoint(behind):
            yield _fault(step, reshape, meeting)
        told.add(reshape)


def note_unfollowed_rows(step: Subject) -> None:
    """Tells where the rows are lost from sight."""
    for node in step.graph.nodes:
        has_rows = not node.is_backward and any(map(step.row_axes, node.inputs))
        if has_rows and node.outputs and node.name != "draw" and not has_rule(node):
            reason = f"the rows are not followed through `{node.name}`"
            step.pass_over("outer-broadcast and scrambled-rows", node, reason)


def _meetings(step: Subject) -> Iterator[tuple[Node, Node | None]]:
    """Each reshape whose order of rows differs from another operand's, with that operation."""
    for node in step.graph.nodes:
        if node.is_backward or len(node.inputs) < 2 or not node.outputs:
            continue
        output = node.outputs[0]
        if len(step.rows.get(output, NO_MARKS)) < 2:
            continue
        sides = zip(node.inputs, aligned(node, output, step.rows), strict=True)
        marked = [(value, mark) for value, marks in sides for mark in marks]
        for (one, a), (other, b) in itertools.permutations(marked, 2):
            if one is other or a.axis != b.axis or a.size != b.size or b.label != ROWS:
                continue
            if isinstance(a.label, Scrambled):
                yield a.label.reshape, node
            elif a.inner < b.inner and _are_rivals(step, node, (one, a), (other, b)):
                reshape = _flattening(step, one, a) or _flattening(step, other, b)
                if reshape:
                    yield reshape, node


def _are_rivals(step: Subject, node: Node, *sides: tuple[Value, Mark]) -> bool:
    """Not where all pairs of rows are listed, with one side repeated and the other tiled."""
    mark = sides[0][1]
    is_all_pairs = node.outputs[0].shape[mark.axis] % mark.size**2 == 0
    return not is_all_pairs and all(len(step.rows[value]) == 1 for value, _ in sides)


def _flattening(step: Subject, value: Value, mark: Mark) -> Node | None:
    """The last reshape that has merged the rows with another axis."""

    def has_it(each: Value) -> bool:
        own = step.rows.get(each, NO_MARKS)
        return any(m[2:] == mark[2:] and m.size < each.shape[m.axis] for m in own)

    behind = ancestors([value], lambda node: any(map(has_it, node.outputs)))
    merging = [
        node
        for node in makers_of(behind)
        if node.name == "reshape" and has_it(node.outputs[0]) and not has_it(node.inputs[0])
    ]
    return merging[-1] if merging else None


def _transposes(step: Subject, scrambling: set[Node]) -> Iterator[tuple[Node, Node | None]]:
    """Those that only put the sizes in another order, and that no later reshape takes back."""
    undone = set()
    for node in step.graph.named("reshape"):
        before, after = (step.rows.get(x, NO_MARKS) for x in (*node.inputs[:1], *node.outputs))
        lost = {mark.label for mark in before} - {mark.label for mark in after}
        undone |= {label.reshape for label in lost if isinstance(label, Scrambled)}
    for node in step.graph.named("reshape"):
        if node in scrambling and node not in undone:
            old, new = node.inputs[0].shape, node.outputs[0].shape
            if sorted(size for size in old if size > 1) == sorted(size for size in new if size > 1):
                yield node, None


def _fault(step: Subject, reshape: Node, meeting: Node | None) -> Fault:
    frames = step.frames(reshape)
    old, new = step.shape_of(reshape.inputs[0]), step.shape_of(reshape.outputs[0])
    fact = f"The reshape from {old} to {new} mixes the batch's rows with another axis"
    others = step.frames(meeting) if meeting else []
    if meeting:
        fact += f", and {where(others, seen_from=frames)} they meet rows in another order"
    leaves = step.names_behind(reshape.inputs[0], step.batch)
    return Fault("scrambled-rows", f"{fact}.", _CURE, frames, leaves, others)
