"""Tells which values of a graph are computed in the same way, and so are equal."""

import math
from collections.abc import Callable, Hashable

import numpy as np

from jaxhooks.jaxprs.graph import Graph, Node, Value

_MOST_COMPARED = 8  # elements of a constant
_SAME = {"copy", "name", "stop_gradient", "pvary", "random_wrap", "random_unwrap", "reshard"}
_EACH_ITS_OWN = {"carry", "item", "items", "io_callback", "random_clone"}


class Equality:
    """Gives equal values one number. Only operations that pass `among` are compared."""

    def __init__(self, graph: Graph, among: Callable[[Node], bool] = lambda node: True) -> None:
        self._numbers: dict[Value, int] = {}
        self._known: dict[Hashable, int] = {}
        for node in filter(among, graph.nodes):
            if node.name in _SAME:
                self._numbers[node.outputs[0]] = self.number(node.inputs[0])
            elif node.name not in _EACH_ITS_OWN:
                operation = node.name, _settings(node), *map(self.number, node.inputs)
                for position, output in enumerate(node.outputs):
                    self._numbers[output] = self._number_for((operation, position))

    def number(self, value: Value) -> int:
        if value not in self._numbers:
            self._numbers[value] = self._number_for(_identity(value))
        return self._numbers[value]

    def _number_for(self, description: Hashable) -> int:
        return self._known.setdefault(description, len(self._known))


def _settings(node: Node) -> Hashable:
    if node.name == "random_split":  # a longer split begins with the keys of a shorter one
        return None
    if node.name == "draw":
        return node.params.get("name"), node.outputs[0].shape
    return tuple(node.params.items())


def _identity(value: Value) -> Hashable:
    if value.constant is None:
        return value
    if value.is_key or math.prod(value.shape) > _MOST_COMPARED:
        return id(value.constant)
    return value.shape, str(value.dtype), np.asarray(value.constant).tobytes()
