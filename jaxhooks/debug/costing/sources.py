"""The user's line, module and phase of a compiled operation."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from jaxhooks.jaxprs.graph import Graph, Node, makers_of, users_of
from jaxhooks.jaxprs.sites import CompiledSite, Site

Phase = Literal["forward", "backward", "optimizer", "other"]

# When XLA rewrites one of these operations, it may drop its line. They come from these primitives.
PRIMITIVES = {
    "dot": ("dot_general",),
    "convolution": ("conv_general_dilated",),
    "reduce-window": (
        *("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "select_and_scatter_add"),
        *("reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum"),
    ),
    **dict.fromkeys(("all-gather", "all-gather-start"), ("sharding_constraint", "reshard")),
}


class Source(NamedTuple):
    """Where an operation comes from. `file` and `line` are the user's innermost, if it has one."""

    file: str | None = None
    line: int | None = None
    module: str | None = None
    phase: Phase = "other"


NO_SOURCE = Source()


class StepSources:
    """Tells the sources of a compiled step's operations, with the help of its jaxpr."""

    def __init__(self, jaxpr: Any) -> None:
        self._graph = Graph(jaxpr)
        self._of_nodes: dict[Node, Source] = {}

    def of(self, site: CompiledSite | Site) -> Source:
        frames = site.frames() if site.is_users() else []
        file, line = (frames[0].file_name, frames[0].line_num) if frames else (None, None)
        phase: Phase = "other"
        if site.is_under("transpose"):
            phase = "backward"
        elif site.is_under("jvp"):
            phase = "forward"
        elif site.is_in_optimizer() or (file, line) in self._lines_of_update:
            phase = "optimizer"
        return Source(file, line, site.module(), phase)

    def guess(self, opcode: str, sizes: Sequence[int], beside: Collection[Source]) -> Source:
        """For an operation that has lost its line: the equation that it must be, if one stands out.

        `sizes` are those of its result and its operands, and `beside` the sources of its
        neighbours.
        """
        nodes = [node for node in self._graph.named(*PRIMITIVES[opcode]) if _fits(node, sizes)]
        scores: dict[Source, int] = {}
        for node in nodes:
            near = {*map(self._of_node, [node, *makers_of(node.inputs), *users_of(node.outputs)])}
            source = self._of_node(node)
            scores[source] = max(scores.get(source, 0), len(near.intersection(beside)))
        best = [source for source, score in scores.items() if score == max(scores.values())]
        return best[0] if len({source[:2] for source in best}) == 1 else NO_SOURCE

    def _of_node(self, node: Node) -> Source:
        if node not in self._of_nodes:
            self._of_nodes[node] = self.of(node.site)
        return self._of_nodes[node]

    @functools.cached_property
    def _lines_of_update(self) -> set[tuple[str, int]]:
        """The user's lines that compute after a backward pass, outside any derivative."""
        nodes = self._graph.nodes
        first = next((node.order for node in nodes if node.is_backward), len(nodes))
        later = (node for node in nodes[first:] if not node.context.derivatives)
        return {
            (at.file_name, at.line_num) for node in later for at in node.site.users_frames()[:1]
        }


def _fits(node: Node, sizes: Sequence[int]) -> bool:
    """Whether the sizes can be those of one device's share of the equation's arrays."""
    result, *operands = (math.prod(value.shape) for value in (node.outputs[0], *node.inputs))
    ways = result / max(sizes[0], 1), max(operands) / max(*sizes[1:], 1)
    if node.name in PRIMITIVES["reduce-window"]:  # a long sum becomes windows too, which shrink it
        return ways[0] == ways[1] and ways[0].is_integer()
    return all(each.is_integer() for each in ways)
