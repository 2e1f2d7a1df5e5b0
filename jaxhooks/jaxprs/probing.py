"""Traces a jaxpr again with probes in the place of some equations, which collect values."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxhooks.jaxprs.control_flow import Collected, Results, with_bodies
from jaxhooks.jaxprs.interpreting import bind, interpret
from jaxhooks.jaxprs.structure import Place, bodies_of

# Gives an equation's results for its operands, and what it collects.
Probe = Callable[[JaxprEqn, list[Any]], Results]

_ONLY_EFFECTS = ("tap", "debug_print", "debug_callback", "io_callback")


def run_probed(jaxpr: Any, probes: Mapping[Place, Probe], *args: Any) -> Results:
    """Traces `jaxpr` on `args`, less its prints and the callbacks that return nothing."""
    collected: dict[str, Collected] = {}
    by_equation = _by_first_index(probes)

    def equation(index: int, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        inside = by_equation.get(index, {})
        with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
            if () in inside:
                outputs, found = inside[()](eqn, inputs)
            elif has_only_an_effect(eqn):
                return []
            elif not bodies_of(eqn) or not (eqn.effects or inside):
                return bind(eqn.primitive, eqn.params, inputs)
            else:
                by_body = _by_first_index(inside)
                bodies = [
                    partial(run_probed, body, by_body.get(number, {}))
                    for number, body in enumerate(bodies_of(eqn))
                ]
                outputs, found = with_bodies(eqn, bodies, inputs)
        collected.update(found)
        return outputs

    return interpret(jaxpr, args, equation, lambda array, _: array), collected


def has_only_an_effect(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _ONLY_EFFECTS and not eqn.outvars


def _by_first_index(probes: Mapping[Place, Probe]) -> Mapping[int, Mapping[Place, Probe]]:
    groups: dict[int, dict[Place, Probe]] = {}
    for place, probe in probes.items():
        groups.setdefault(place[0], {})[place[1:]] = probe
    return groups
