"""Follows marked axes, such as that of the batch's rows, through a graph's forward operations.

A mark is lost at an operation that has no rule here, so one that remains is true.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxhooks.jaxprs.graph import Graph, Node, Value
from jaxhooks.jaxprs.primitives import EACH_BY_ITSELF, REDUCTIONS, SCATTERS, SHIFTS


class Mark(NamedTuple):
    """Says that `axis` holds `size` labelled things, each of which takes `inner` places in a row.

    After a `(B, T)` is flattened, its one axis has the rows with a size of B and an inner of T.
    """

    label: Hashable
    axis: int
    size: int
    inner: int = 1


class Scrambled(NamedTuple):
    """The label of an axis that a reshape gave the size of a marked one, and other contents."""

    reshape: Node
    label: Hashable


Marks = frozenset[Mark]
NO_MARKS: Marks = frozenset()
_AxisMap = Sequence[int | None]  # for each axis of an operand, the result's, if it has that axis

# In these, each operand's axes are the result's, though one may change its size.
_IN_PLACE = {*EACH_BY_ITSELF, *SHIFTS, "carry", "branches", "shard", "shards"}


def whole_axes(value: Value, label: Hashable, axes: Iterable[int] | None = None) -> Marks:
    """Marks those axes of a value, or all. One of size 1 is never marked."""
    axes = range(len(value.shape)) if axes is None else axes
    return frozenset(Mark(label, axis, value.shape[axis]) for axis in axes if value.shape[axis] > 1)


def follow_axes(graph: Graph, seeds: Mapping[Value, Marks]) -> dict[Value, Marks]:
    """The marks of each value that has any."""
    marks = dict(seeds)

    def rule(node: Node) -> Iterator[Marks]:
        if node.is_backward or marks.keys().isdisjoint(node.inputs):
            return
        for output in node.outputs:
            yield seeds.get(output, NO_MARKS).union(*aligned(node, output, marks))

    return graph.spread(marks, rule) if any(seeds.values()) else marks


def aligned(node: Node, output: Value, marks: Mapping[Value, Marks]) -> list[Marks]:
    """The marks that each operand gives that result."""
    found = []
    for position, value in enumerate(node.inputs):
        own = marks.get(value, NO_MARKS)
        if not own or (node.name in _IN_PLACE and value.shape == output.shape):
            found.append(own)
        elif node.name == "reshape":
            found.append(NO_MARKS if node.params["dimensions"] else _reshaped(node, own))
        else:
            axes = _axis_map(node, position, len(output.shape))
            found.append(frozenset(_moved(node, own, axes, value.shape, output.shape)))
    return found


def has_rule(node: Node) -> bool:
    """Whether marks are followed through the operation."""
    return node.name == "reshape" or _axis_map(node, 0, len(node.outputs[0].shape)) is not None


def _moved(
    node: Node, marks: Marks, axes: _AxisMap | None, before: Sequence[int], after: Sequence[int]
) -> Iterator[Mark]:
    for mark in marks if axes is not None else ():
        assert axes is not None
        axis = axes[mark.axis]
        if axis is None:
            continue
        old, new = before[mark.axis], after[axis]
        is_repeated = node.name in ("concatenate", "tile") and all(
            each.shape[axis] == old for each in node.inputs
        )
        if old == new or is_repeated:
            yield mark._replace(axis=axis)
        elif mark.size == old and new > 1 and not isinstance(mark.label, Scrambled):
            yield Mark(mark.label, axis, new)


def _axis_map(node: Node, position: int, rank: int) -> _AxisMap | None:
    """`rank` is that of the result. None if the operation has no rule."""
    name, params = node.name, node.params
    shape = node.inputs[position].shape
    axes = range(len(shape))
    nowhere = [None] * len(shape)
    if name in _IN_PLACE:
        return axes if len(shape) == rank else nowhere
    if name in (*SCATTERS, "dynamic_update_slice"):
        return nowhere if position else axes
    if name == "broadcast_in_dim":
        return params["broadcast_dimensions"]  # type: ignore[no-any-return]
    if name == "transpose":
        return [params["permutation"].index(axis) for axis in axes]
    if name in REDUCTIONS:
        return _without(axes, params["axes"])
    if name == "squeeze":
        return _without(axes, params["dimensions"])
    if name in ("unstack", "item"):
        return _without(axes, [params.get("axis", 0)])
    if name in ("stack", "items"):
        return [axis + (axis >= params.get("axis", 0)) for axis in axes]
    if name == "one_hot":
        return axes if node.outputs[0].shape[:-1] == shape else nowhere
    if name == "dot_general":
        return _of_product(node, position)
    if name == "conv_general_dilated":
        numbers = params["dimension_numbers"]
        if position:  # the kernel's features
            return [numbers.out_spec[1] if axis == numbers.rhs_spec[0] else None for axis in axes]
        return [numbers.out_spec[0] if axis == numbers.lhs_spec[0] else None for axis in axes]
    if name == "gather":
        return _of_gather(node, position, rank)
    return None


def _without(axes: range, removed: Sequence[int]) -> _AxisMap:
    kept = [axis for axis in axes if axis not in removed]
    return [kept.index(axis) if axis in kept else None for axis in axes]


def _of_product(node: Node, position: int) -> _AxisMap:
    contracted, batch = node.params["dimension_numbers"]
    free = [
        [axis for axis in range(len(x.shape)) if axis not in (*contracted[side], *batch[side])]
        for side, x in enumerate(node.inputs)
    ]
    first_free = len(batch[0]) + (len(free[0]) if position else 0)
    places = {axis: place for place, axis in enumerate(batch[position])}
    places |= {axis: first_free + place for place, axis in enumerate(free[position])}
    return [places.get(axis) for axis in range(len(node.inputs[position].shape))]


def _of_gather(node: Node, position: int, rank: int) -> _AxisMap:
    numbers: Any = node.params["dimension_numbers"]
    of_indices = [axis for axis in range(rank) if axis not in numbers.offset_dims]
    if position:
        return [*of_indices, None]
    operand, result = node.inputs[0].shape, node.outputs[0].shape
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    sliced = [axis for axis in range(len(operand)) if axis not in dropped]
    places = dict(zip(sliced, numbers.offset_dims, strict=True))
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    places |= {axis: of_indices[other] for axis, other in pairs}
    if len(numbers.start_index_map) > 1 and of_indices:  # as in `logits[arange(n), labels]`
        first = numbers.start_index_map[0]
        if operand[first] == result[of_indices[-1]]:
            places.setdefault(first, of_indices[-1])
    return [places.get(axis) for axis in range(len(operand))]


def _reshaped(node: Node, marks: Marks) -> Marks:
    before, after = node.inputs[0].shape, node.outputs[0].shape
    found: list[Mark] = []
    for mark in marks:
        parts = _parts(mark, mark.inner * math.prod(before[mark.axis + 1 :]), after)
        is_whole = math.prod(part.size for part in parts) == mark.size
        is_pure = all(part.size == after[part.axis] for part in parts)
        if is_whole and (len(parts) == 1 or is_pure):
            found += parts
        elif mark.size == before[mark.axis] and not isinstance(mark.label, Scrambled):
            look_alikes = [axis for axis, size in enumerate(after) if size == mark.size]
            label = Scrambled(node, mark.label)
            found += [Mark(label, axis, mark.size) for axis in look_alikes[:1]]
    return frozenset(_joined(found))


def _parts(mark: Mark, stride: int, shape: Sequence[int]) -> list[Mark]:
    """Where a mark lies in another shape, given how far apart its things are in memory."""
    parts = []
    low = 1
    for axis in reversed(range(len(shape))):
        high = low * shape[axis]
        start, end = max(low, stride), min(high, stride * mark.size)
        if start < end:
            if start % low or start % stride or end % start or high % end:
                return []
            parts.append(Mark(mark.label, axis, end // start, start // low))
        low = high
    return parts


def _joined(marks: list[Mark]) -> Iterator[Mark]:
    """Parts with one label that lie next to each other in an axis are one mark again."""
    ends: dict[tuple[Hashable, int, int], Mark] = {}
    for mark in sorted(marks, key=lambda mark: mark.inner):
        lower = ends.pop((mark.label, mark.axis, mark.inner), None)
        whole = lower._replace(size=lower.size * mark.size) if lower else mark
        ends[whole.label, whole.axis, whole.inner * whole.size] = whole
    return iter(ends.values())
