"""The step that is checked: its graph, and what several checks need to know of that."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from jaxhooks.debug.linting.findings import where
from jaxhooks.jaxprs.axes import NO_MARKS, Marks, follow_axes, whole_axes
from jaxhooks.jaxprs.graph import Graph, Node, Value, ancestors, descendants, origin
from jaxhooks.jaxprs.primitives import KEEP_ALL_VALUES
from jaxhooks.jaxprs.sites import a_users_line
from jaxhooks.jaxprs.sources import Sources, one_each, union
from jaxhooks.population.vectorised import MembersStep
from jaxhooks.programs.tracing import TracedStep

ROWS = "rows"  # the label of the batch's rows

# These pass their first operand on, at most in another dtype, shape or place.
PASSING = {*KEEP_ALL_VALUES, "convert_element_type", "name", "shard", "shards"}
_UNCHANGING = PASSING - {"transpose"} | {"random_wrap", "random_unwrap"}


class Subject:
    """A traced step, with its inputs told apart.

    Attributes:
        state, new_state, batch: their leaves.
        changed: each leaf of the state that is not returned as it came, with what is returned.
        names: those of the leaves of the state, the batch and the constants.
        passed_over: a sentence for each thing that a check could not follow.
    """

    def __init__(self, traced: TracedStep, passed_over: list[str]) -> None:
        signature = traced.signature
        self.traced = traced
        self.graph = graph = Graph(traced.jaxpr)
        self.passed_over = passed_over
        inputs = iter(graph.inputs)
        self.state = list(itertools.islice(inputs, len(signature.specs)))
        self.batch = list(itertools.islice(inputs, len(traced.layout.specs)))
        self.constants = list(itertools.islice(inputs, len(signature.constant_specs)))
        self._fed_and_counter = list(inputs)
        self.new_state = graph.outputs[: len(self.state)]
        self.metrics = dict(
            zip(sorted(traced.metrics), graph.outputs[len(self.state) :], strict=True)
        )
        pairs = zip(self.state, self.new_state, strict=True)
        self.changed = {old: new for old, new in pairs if not _is_same(old, new)}
        self._bits = dict(zip(graph.inputs, one_each(len(graph.inputs)), strict=True))

    @functools.cached_property
    def names(self) -> dict[Value, str]:
        signature = self.traced.signature
        constants = signature.constant_skeleton.names("constants")
        names = *signature.leaf_names, *self.traced.layout.leaf_names, *constants
        return dict(zip(self.graph.inputs, names, strict=False))

    # What is computed from what

    def bits(self, inputs: Iterable[Value]) -> Sources:
        return union(self._bits[value] for value in inputs)

    def sources(self, value: Value) -> Sources:
        """The bits of the inputs from which the value is computed."""
        return self._sources.get(value, 0)

    def leaves_behind(self, value: Value, among: Sequence[Value]) -> list[Value]:
        return [leaf for leaf in among if self._bits[leaf] & self.sources(value)]

    def names_behind(self, value: Value, among: Sequence[Value]) -> list[str]:
        return [self.names[leaf] for leaf in self.leaves_behind(value, among)]

    @functools.cached_property
    def _sources(self) -> dict[Value, Sources]:
        sources = dict(self._bits)

        def rule(node: Node) -> Iterable[Sources]:
            found = 0
            for value in node.inputs:
                found |= sources.get(value, 0)
            return itertools.repeat(found, len(node.outputs))

        return self.graph.spread(sources, rule)

    @functools.cached_property
    def batch_bits(self) -> Sources:
        return self.bits(self.batch)

    @functools.cached_property
    def weight_bits(self) -> Sources:
        """Those of the floats in the state that the step changes."""
        return self.bits(leaf for leaf in self.changed if leaf.is_float)

    @functools.cached_property
    def varying_bits(self) -> Sources:
        """Those of the inputs that can differ from step to step."""
        changing = [old for old, new in self.changed.items() if self.sources(new)]
        return self.bits([*changing, *self.batch, *self._fed_and_counter])

    def is_read_by_model(self, leaf: Value) -> bool:
        """Whether a function that is differentiated computes with that input."""
        return bool(self._bits[leaf] & self._bits_read_by_model)

    @functools.cached_property
    def _bits_read_by_model(self) -> Sources:
        forward = (x for node in self.graph.nodes if node.is_forward for x in node.inputs)
        return union(map(self.sources, forward))

    @functools.cached_property
    def for_state(self) -> set[Value]:
        """The values that have a part in the new state."""
        return ancestors(self.changed.values())

    @functools.cached_property
    def for_training(self) -> set[Value]:
        """Those that have a part in what gradients change. In a step with none, in any leaf."""
        trained = [new for new in self.changed.values() if new in self.from_gradients]
        return ancestors(trained) if trained else self.for_state

    @functools.cached_property
    def live(self) -> set[Value]:
        """The values that have a part in the new state or in a metric."""
        return self.for_state | ancestors(self.metrics.values())

    @functools.cached_property
    def from_gradients(self) -> set[Value]:
        """The values in which a backward pass has a part."""
        results = [x for node in self.graph.nodes if node.is_backward for x in node.outputs]
        return descendants(results, lambda node: True)

    # The batch's rows

    @functools.cached_property
    def row_seeds(self) -> dict[Value, Marks]:
        layout = self.traced.layout
        step_fn = self.traced.signature.fn
        has_slots = isinstance(step_fn, MembersStep) and step_fn.has_own_batches
        dims: Sequence[int | None] = layout.row_dims
        if has_slots or all(dim is None for dim in dims):
            first = int(has_slots)
            dims = [first if len(leaf.shape) > first else None for leaf in self.batch]
        pairs = zip(self.batch, dims, strict=True)
        return {leaf: whole_axes(leaf, ROWS, [dim]) for leaf, dim in pairs if dim is not None}

    @functools.cached_property
    def rows(self) -> dict[Value, Marks]:
        return follow_axes(self.graph, self.row_seeds)

    def row_axes(self, value: Value) -> set[int]:
        return {mark.axis for mark in self.rows.get(value, NO_MARKS) if mark.label == ROWS}

    # For the reports

    def frames(self, node: Node | None) -> list[Any]:
        """The user's stack at an operation, or else a line that stands for the whole step."""
        if node is not None and node.site.is_users():
            return node.site.frames()
        return a_users_line(each.site for each in self.graph.nodes)

    def shape_of(self, value: Value) -> tuple[int, ...]:
        """As the user's code sees it, less any axis that `vmap` has added for the members."""
        signature = self.traced.signature
        is_of_members = isinstance(signature.fn, MembersStep)
        has_axis = is_of_members and self.sources(value) & self.bits(self.state)
        return value.shape[1:] if has_axis else value.shape

    def pass_over(self, codes: str, node: Node, reason: str) -> None:
        self.passed_over.append(f"{codes}, {where(self.frames(node))}: {reason}.")


def _is_same(old: Value, new: Value) -> bool:
    new = origin(new, _UNCHANGING)
    if new.node is not None and new.node.name == "branches":
        return all(_is_same(old, each) for each in new.node.inputs[1:])
    if new.node is not None and new.node.name == "carry":
        first, later = new.node.inputs
        return origin(later, _UNCHANGING) is new and _is_same(old, first)
    return new is old
