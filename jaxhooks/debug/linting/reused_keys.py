"""Finds a key that feeds two draws: `reused-key`.

Noise may be tied on purpose: an image and its mask get one flip, or a perturbation is made again
to save memory. Such draws are alike, and neither lands on what the other has made.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from jaxhooks.debug.linting.draws import Draw, draws_in
from jaxhooks.debug.linting.findings import Fault, line_of, where
from jaxhooks.debug.linting.subject import PASSING, Subject
from jaxhooks.jaxprs.equality import Equality
from jaxhooks.jaxprs.graph import Node, Region, Value, ancestors, descendants, origin, users_of
from jaxhooks.jaxprs.sources import Sources, union

_WHY = "Numbers that should be independent are the same, or tied to each other."


def reused_keys(step: Subject) -> Iterator[Fault]:
    draws = [draw for draw in draws_in(step) if not draw.is_constant]
    if not draws:
        return
    keys = Equality(step.graph, lambda node: bool(node.outputs) and not node.outputs[0].is_float)
    by_key: dict[int, list[Draw]] = {}
    for draw in draws:
        by_key.setdefault(keys.number(draw.key), []).append(draw)
    judge = _Judge(step)
    reported: set[Any] = set()  # the expressions of draws, each of which may be traced many times
    for group in by_key.values():
        pair = judge.unmeant_pair(group) if len(group) > 1 else None
        if (
            pair
            and not _is_one_call_of_a_package(*pair)
            and reported.isdisjoint(_lines(step, pair[0]))
        ):
            reported.update(_lines(step, pair[0]))
            yield _of_two_draws(step, *pair)
    for draw in draws if step.graph.loops else ():
        loops = [] if draw.node.site.called_package() else _loops_around(step, draw)
        if any(_repeats_in(step, draw, loop) for loop in loops):
            yield _of_loop(step, draw)


class _Judge:
    def __init__(self, step: Subject) -> None:
        self._step = step

    def unmeant_pair(self, draws: list[Draw]) -> tuple[Draw, Draw] | None:
        """Of draws with one key, two that are not tied on purpose."""
        first = draws[0]
        for draw in draws[1:]:
            is_alike = (draw.function, draw.size) == (first.function, first.size)
            if not is_alike and not _exclude_each_other(first, draw):
                return first, draw
        # Tied dropout in a loop over time meets the same weights again, and so do its last draws.
        is_recurrent = len(draws) > 2 and self._weights(draws[-1]) == self._weights(draws[-2])
        for one, other in itertools.pairwise(draws[:4]):
            if _exclude_each_other(one, other):
                continue
            if self._are_twins(one, other) or (not is_recurrent and _are_in_series(one, other)):
                return one, other
        return None

    def _weights(self, draw: Draw) -> Sources:
        return union(map(self._step.sources, draw.targets)) & self._step.weight_bits

    @functools.cached_property
    def _equality(self) -> Equality:
        return Equality(self._step.graph)

    def _are_twins(self, one: Draw, other: Draw) -> bool:
        """Whether an operation gets the same value from each, as two views of a batch may be."""
        of_one, of_other = (descendants([d.result], _is_not_backward) for d in (one, other))

        def numbers(node: Node, among: set[Value]) -> set[int]:
            inputs = (origin(x, PASSING) for x in node.inputs if x in among)
            return set(map(self._equality.number, inputs))

        only_one, only_other = of_one - of_other, of_other - of_one
        return any(
            numbers(node, only_one) & numbers(node, only_other)
            for node in users_of(only_one)
            if node.name not in ("select_n", "branches") and not node.is_backward
        )


def _is_not_backward(node: Node) -> bool:
    return not node.is_backward


def _is_one_call_of_a_package(one: Draw, other: Draw) -> bool:
    """What a library does with the key that it is given is its design, as in a Brownian tree."""
    sites = one.node.site, other.node.site
    callers = [list(map(line_of, site.users_frames()[:1])) for site in sites]
    return all(site.called_package() for site in sites) and callers[0] == callers[1]


def _exclude_each_other(one: Draw, other: Draw) -> bool:
    """Whether they lie in different branches of a cond, or on the two sides of a `where`."""
    for node in one.uses:
        sides = node.inputs[1:] if node.name == "select_n" else ()
        if not (one.noise.isdisjoint(sides) or other.noise.isdisjoint(sides)):
            return True
    pairs = zip(one.node.context.regions, other.node.context.regions, strict=False)
    return any(a is not b and a.site is b.site and a.kind == "cond" for a, b in pairs)


def _are_in_series(one: Draw, other: Draw) -> bool:
    """Whether the second is applied to activations that have been through the first."""

    def keeps_activations(node: Node) -> bool:
        # A loss or a gradient ends the pass. What is drawn after that is meant to be the same.
        is_total = node.name == "reduce_sum" and not node.outputs[0].shape
        return not (node.is_backward or is_total)

    if any(node.name == "sub" for node in other.uses):  # the noise itself is the target
        return False
    if one.node.is_forward != other.node.is_forward:
        return False
    return not descendants([one.result], keeps_activations).isdisjoint(other.targets)


def _loops_around(step: Subject, draw: Draw) -> list[Region]:
    """The scans in which the draw was written, and whose turns do not change its key.

    Differentiation moves such a draw out of its loop, but it still has the body's stack.
    """
    loops = [region for region in draw.node.context.regions if region.kind == "scan"]
    function = draw.node.site.traced_function()
    for node in draw.uses:
        innermost = node.context.regions[-1:]
        if function and node.site.traced_function() is function:
            loops += [region for region in innermost if region.kind == "scan"]
    loops = [loop for loop in loops if loop.site.eqn.params["length"] != 1]
    behind = ancestors([draw.key]) if loops else set()
    return [loop for loop in loops if behind.isdisjoint(_changing_in(loop))]


def _changing_in(loop: Region) -> list[Value]:
    carries = [x for x in loop.carries if x.node and origin(x.node.inputs[1], PASSING) is not x]
    return [*carries, *loop.items]


def _repeats_in(step: Subject, draw: Draw, loop: Region) -> bool:
    """Whether the same noise at each turn is a bug, and not one mask for a whole sequence."""
    behind = ancestors(draw.targets)
    scanned = {item: item.node.inputs[0] for item in loop.items if item.node and item in behind}
    if any(0 in step.row_axes(whole) for whole in scanned.values()):  # micro-batches
        return True
    if draw.is_mask:  # a loop over layers
        return any(origin(whole, PASSING) in step.changed for whole in scanned.values())
    return not behind.isdisjoint(loop.carries)


def _lines(step: Subject, draw: Draw) -> list[tuple[str, int]]:
    return list(map(line_of, step.frames(draw.node)[:1]))


def _of_two_draws(step: Subject, first: Draw, second: Draw) -> Fault:
    earlier, later = step.frames(first.node), step.frames(second.node)
    # Where one function draws twice, the line that matters is the one that calls it again.
    common = 0
    for a, b in zip(earlier, later, strict=False):
        if line_of(a) != line_of(b):
            break
        common += 1
    if common == min(len(earlier), len(later)):
        common = 0
    frames = later[common:]
    place = where(earlier[common:], seen_from=frames)
    return Fault(
        "reused-key",
        f"This call of {second} gets the key that {first} has had {place}.",
        f"{_WHY} Give each draw a key of its own: first, second = jax.random.split(key).",
        frames,
        step.names_behind(second.key, step.state),
        [*earlier, *later],
    )


def _of_loop(step: Subject, draw: Draw) -> Fault:
    return Fault(
        "reused-key",
        f"This call of {draw} gets the same key at each turn of its scan.",
        f"{_WHY} Scan over jax.random.split(key, length), or split a key in the carry. Flax's "
        "scan does that with split_rngs.",
        step.frames(draw.node),
        step.names_behind(draw.key, step.state),
    )
