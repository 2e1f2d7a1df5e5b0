"""Finds look-ups and labels that JAX clamps, drops or fills: `index-out-of-range`.

Padding is healthy. Either the step masks what it gives, or it is one value that an operation is
asked to ignore, such as -1 in a one-hot.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from jaxhooks.debug.linting.findings import Fault
from jaxhooks.debug.linting.subject import PASSING, Subject
from jaxhooks.debug.linting.trial import Measures, Watch
from jaxhooks.jaxprs.graph import Node, Value, ancestors, descendants, makers_of, users_of
from jaxhooks.jaxprs.interpreting import bind
from jaxhooks.jaxprs.primitives import COMPARISONS, SCATTERS

_LEAST, _MOST = np.iinfo(np.int32).min, np.iinfo(np.int32).max
# With these, a program makes indices that are meant to fall outside: a capacity, a share, a cutout.
_COUNTING = {"cumsum", "reduce_window_sum", "axis_index", "sub", "sort", "draw"}


class IndexWatch(Watch):
    """`sizes` are those of the indexed axes, which the last axis of a gather's indices lists."""

    def __init__(self, node: Node, position: int, sizes: Sequence[int]) -> None:
        super().__init__(node)
        self.position = position
        self.sizes = sizes

    @property
    def indices(self) -> Value:
        return self.node.inputs[self.position]

    def measure(self, eqn: JaxprEqn, inputs: list[Any], alters: Any) -> tuple[list[Any], Measures]:
        given = inputs[self.position]
        indices = jnp.asarray(given, jnp.int32)
        sizes = np.array(self.sizes if len(self.sizes) > 1 else self.sizes[0], np.int32)
        is_wrong = (indices < 0) | (indices >= sizes)
        measures = {
            "wrong": jnp.sum(is_wrong),
            "least": jnp.min(jnp.where(is_wrong, indices, _MOST)),
            "most": jnp.max(jnp.where(is_wrong, indices, _LEAST)),
            "size": jnp.max(jnp.where(is_wrong, sizes, 0)),
            "zeros": jnp.sum(indices == 0),
        }
        other_end = jnp.where(indices < 0, sizes - 1, 0).astype(self.indices.dtype)
        inputs = list(inputs)
        inputs[self.position] = jnp.where(alters & is_wrong, other_end, given)
        return bind(eqn.primitive, eqn.params, inputs), measures


def index_watches(step: Subject) -> Iterator[IndexWatch]:
    for node in step.graph.named("gather", "dynamic_slice", "one_hot", *SCATTERS):
        is_asked_for = node.params.get("mode") is GatherScatterMode.CLIP
        if node.is_backward or is_asked_for or node.outputs[0] not in step.live:
            continue
        watch = _watch(node)
        if watch and watch.indices.is_integer and all(watch.indices.shape) and watch.sizes:
            yield watch


def _watch(node: Node) -> IndexWatch | None:
    """None for a window of several elements, which is often meant to stop at the edge."""
    shape = node.inputs[0].shape
    if node.name == "one_hot":
        classes = math.prod(node.outputs[0].shape) // max(math.prod(shape), 1)
        return IndexWatch(node, 0, [classes])
    if node.name == "dynamic_slice":
        picked = [axis for axis, size in enumerate(node.params["slice_sizes"]) if size == 1]
        picked = [axis for axis in picked if node.inputs[1 + axis].constant is None]
        return IndexWatch(node, 1 + picked[0], [shape[picked[0]]]) if picked else None
    numbers = node.params["dimension_numbers"]
    if node.name == "gather":
        axes = numbers.start_index_map
        is_single = [node.params["slice_sizes"][axis] == 1 for axis in axes]
    else:
        axes = numbers.scatter_dims_to_operand_dims
        is_single = [axis in numbers.inserted_window_dims for axis in axes]
    if not any(is_single):
        return None
    pairs = zip(axes, is_single, strict=True)
    return IndexWatch(node, 1, [shape[axis] if single else _MOST for axis, single in pairs])


def indices_out_of_range(step: Subject, watches: Sequence[IndexWatch]) -> Iterator[Fault]:
    told = set()
    for watch in watches:
        if watch.matters and not _is_padding(step, watch):
            cause = step.sources(watch.indices), int(watch.all_of("size").max())
            if cause not in told:
                yield _fault(step, watch)
            told.add(cause)


def _clamps(node: Node) -> bool:
    is_filled = node.params.get("mode") is GatherScatterMode.FILL_OR_DROP
    return node.name in ("gather", "dynamic_slice") and not is_filled


def _is_padding(step: Subject, watch: IndexWatch) -> bool:
    if _clamps(watch.node):
        return False
    makers = {node.name for node in makers_of(ancestors([watch.indices]))}
    if makers & _COUNTING or step.sources(watch.indices) & step.weight_bits:
        return True
    if "iota" in makers and watch.node.name == "gather" and watch.node.params["fill_value"] == 0:
        return True  # a shift, padded with zeros
    least, most = watch.all_of("least").min(), watch.all_of("most").max()
    size = watch.all_of("size").max()
    if most < 0 or least == most != size:
        return True
    if least < most:
        return False
    # One past the end is a common padding, and also what labels that count from 1 give.
    count = len(watch.seen) * math.prod(watch.indices.shape)
    if count >= 8 * size and not watch.all_of("zeros").any():
        return False
    return watch.node.name != "one_hot" or _is_tested_for(step, watch.indices, int(size))


def _is_tested_for(step: Subject, indices: Value, number: int) -> bool:
    """Whether the step compares the indices' leaves with that number."""
    leaves = step.leaves_behind(indices, step.batch)
    users = users_of(descendants(leaves, lambda node: node.name in (*PASSING, "slice")))
    tests = [node for node in users if node.name in COMPARISONS]
    return any(value.number == number for node in tests for value in node.inputs)


def _fault(step: Subject, watch: IndexWatch) -> Fault:
    node = watch.node
    size, most = watch.all_of("size").max(), watch.all_of("most").max()
    wrong = next(int(np.sum(each["wrong"])) for each in watch.seen if np.any(each["wrong"]))
    found = f"reach {most}" if most >= 0 else "are negative"
    if node.name == "one_hot":
        fact = f"Labels {found}, but there are {size} classes. Their one-hot rows are all zeros"
    elif node.name in SCATTERS:
        fact = f"Indices {found}, but the axis has {size} places. JAX drops those updates"
    else:
        fate = "takes the nearest place instead" if _clamps(node) else "fills those results in"
        fact = f"Indices {found}, but the axis has {size} places. JAX {fate}"
    return Fault(
        "index-out-of-range",
        f"{fact}, {wrong} in one step.",
        "No mask hides that, so the model trains on other values than were meant. Count from 0, "
        "and make the axis as long as the greatest index needs. If those are padding, mask what "
        "they give.",
        step.frames(node),
        step.names_behind(watch.indices, step.batch),
    )
