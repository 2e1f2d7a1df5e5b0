"""Finds a replicated leaf whose update differs by device: `unreduced-gradient`.

JAX checks this itself, unless a `shard_map` has `check_vma=False`.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxhooks.debug.linting.findings import Fault
from jaxhooks.debug.linting.subject import Subject
from jaxhooks.jaxprs.graph import Node, Value, ancestors, descendants, makers_of
from jaxhooks.jaxprs.structure import manual_axes

Axes = frozenset[str]

_AGREEING = ("psum", "psum_invariant", "pmax", "pmin", "all_gather", "all_gather_invariant")
_DIFFERING = ("axis_index", "reduce_scatter", "all_to_all")


def unreduced_gradients(step: Subject) -> Iterator[Fault]:
    results = [node for node in step.graph.named("shards") if _axes_claimed_alike(node)]
    if not results:
        return
    differing = _differing_axes(step)
    by_map: dict[Any, list[Node]] = {}
    for node in results:
        unreduced = differing.get(node.inputs[0], frozenset()) & _axes_claimed_alike(node)
        unreduced -= _passed_round(step, node) if unreduced else frozenset()
        if unreduced and node.outputs[0].is_float and node.outputs[0] in step.for_state:
            by_map.setdefault(node.place, []).append(node)
    for nodes in by_map.values():
        # Only through arithmetic outside any derivative, as a loss also reaches its own gradient.
        reached = descendants([n.outputs[0] for n in nodes], lambda n: not n.context.derivatives)
        leaves = [old for old, new in step.changed.items() if new in reached and old.is_float]
        if leaves:
            yield _fault(step, nodes, leaves, differing)


def _axes_claimed_alike(result: Node) -> Axes:
    """Those along which `out_specs` says that the devices agree, and nothing checks it."""
    eqn = result.site.eqn
    if eqn.params["check_vma"] or result.context.derivatives:
        return frozenset()
    axes = {axis for axis in manual_axes(eqn) if eqn.params["mesh"].shape[axis] > 1}
    return frozenset(axes) - _named_in(result.params["spec"])


def _passed_round(step: Subject, result: Node) -> Axes:
    """The axes along which it has been through a `ppermute`. A ring of those may be a sum."""
    rings = step.graph.named("ppermute")
    behind = ancestors(result.inputs) if rings else set()
    return _named_in([node.params["axis_name"] for node in rings if node.outputs[0] in behind])


def _named_in(entries: Any) -> Axes:
    """The mesh axes in a partition spec, or in a collective's parameter."""
    if isinstance(entries, str):
        return frozenset([entries])
    parts = entries if isinstance(entries, Iterable) else ()
    return frozenset().union(*map(_named_in, parts))


def _differing_axes(step: Subject) -> dict[Value, Axes]:
    """For each value within a shard_map, the mesh axes along which the devices' copies differ."""
    known: dict[Value, Axes] = {}

    def rule(node: Node) -> list[Axes]:
        axes = frozenset[str]().union(*(known.get(value, ()) for value in node.inputs))
        own = _named_in(node.params.get("axes", node.params.get("axis_name")))
        if node.name == "shard":
            axes |= _named_in(node.params["spec"])
        elif node.name == "shards":
            axes -= {*manual_axes(node.site.eqn)}
        elif node.name in _AGREEING:
            axes -= own
        elif node.name in _DIFFERING:
            axes |= own
        return [axes] * len(node.outputs)

    return step.graph.spread(known, rule)


def _fault(
    step: Subject, results: list[Node], leaves: list[Value], differing: dict[Value, Axes]
) -> Fault:
    first = results[0]
    axis = min(differing[first.inputs[0]] & _axes_claimed_alike(first))
    behind = ancestors(
        [node.inputs[0] for node in results],
        lambda node: any(axis in differing.get(value, ()) for value in node.outputs),
    )
    makers = makers_of(value for value in behind if axis in differing.get(value, ()))
    has_gradient = any(node.is_backward for node in makers)
    frames = _line_of_gradient(step, makers) if has_gradient else step.frames(makers[-1])
    what = "gradient" if has_gradient else "value"
    return Fault(
        "unreduced-gradient",
        f"Each device along {axis!r} has a {what} of its own, but shard_map returns the result as "
        "if all had the same.",
        "The copies of these leaves drift apart, each trained on a part of the batch, and a "
        f"checkpoint keeps only one. Average it first: jax.lax.pmean({what}, {axis!r}).",
        frames or step.frames(first),
        [step.names[leaf] for leaf in leaves],
        step.frames(first),
    )


def _line_of_gradient(step: Subject, makers: list[Node]) -> list[Any] | None:
    """The first line that uses the unreduced gradient, or else the one that takes it."""
    taken = (node.site.differentiating_frames() for node in reversed(makers) if node.is_forward)
    for node in makers:
        is_update = not node.context.derivatives and node.name not in ("shards", "carry")
        if is_update and node.outputs[0] in step.from_gradients:
            return step.frames(node)
    return next(filter(None, taken), None)
