"""Finds arithmetic on the batch's narrow integers that wraps round: `integer-wrap`.

A hash is meant to wrap. Its result goes on into a remainder or into operations on bits.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxhooks.debug.linting.findings import Fault
from jaxhooks.debug.linting.subject import Subject
from jaxhooks.debug.linting.trial import Measures, Watch
from jaxhooks.jaxprs.graph import Node, descendants, users_of
from jaxhooks.jaxprs.interpreting import bind

_WORDS = {
    **dict.fromkeys(("add", "reduce_sum", "cumsum", "reduce_window_sum"), "sum"),
    **dict.fromkeys(("mul", "dot_general"), "product"),
    **dict.fromkeys(("integer_pow", "square"), "power"),
    "sub": "difference",
    "neg": "negation",
}
_ON_BITS = ("and", "or", "xor", "shift_left", "shift_right_logical", "shift_right_arithmetic")


class WrapWatch(Watch):
    def measure(self, eqn: JaxprEqn, inputs: list[Any], alters: Any) -> tuple[list[Any], Measures]:
        (result,) = bind(eqn.primitive, eqn.params, inputs)
        params = dict(eqn.params)
        for name in params.keys() & {"preferred_element_type", "out_dtype"}:
            params[name] = None
        (exact,) = bind(eqn.primitive, params, [jnp.asarray(x, jnp.float32) for x in inputs])
        limits = np.iinfo(result.dtype)
        is_wrong = (exact < limits.min) | (exact > limits.max)
        measures = {"wrong": jnp.sum(is_wrong), "least": jnp.min(exact), "most": jnp.max(exact)}
        nearest = jnp.clip(exact, limits.min, limits.max).astype(result.dtype)
        return [jnp.where(alters & is_wrong, nearest, result)], measures


def wrap_watches(step: Subject) -> Iterator[WrapWatch]:
    for node in step.graph.named(*_WORDS):
        result = node.outputs[0]
        is_narrow = result.is_integer and np.dtype(result.dtype).name[-2:] in ("t8", "16")
        if not is_narrow or node.is_backward or not all(result.shape) or result not in step.live:
            continue
        if step.sources(result) & step.batch_bits and not _is_for_bits(node):
            yield WrapWatch(node)


def _is_for_bits(node: Node) -> bool:
    def keeps_number(each: Node) -> bool:
        return each.name != "gather" and all(value.is_integer for value in each.outputs)

    narrow = node.outputs[0].dtype
    for user in users_of(descendants(node.outputs, keeps_number)):
        if not user.outputs or not user.outputs[0].is_integer:
            continue
        callers = {eqn.params.get("name") for eqn in user.site.outwards()}
        if user.name in _ON_BITS or (user.name == "rem" and "floor_divide" not in callers):
            return True
        before, after = user.inputs[0].dtype, user.outputs[0].dtype
        if before == narrow != after and narrow.itemsize == after.itemsize:  # the other signedness
            return True
    return False


def integer_wraps(step: Subject, watches: Sequence[WrapWatch]) -> Iterator[Fault]:
    wrapped = [watch for watch in watches if watch.matters]
    results = [watch.node.outputs[0] for watch in wrapped]
    later = descendants((x for user in users_of(results) for x in user.outputs), lambda node: True)
    for watch, result in zip(wrapped, results, strict=True):
        if result in later and watch is not wrapped[0]:
            continue
        limits = np.iinfo(result.dtype)
        least, most = watch.all_of("least").min(), watch.all_of("most").max()
        yield Fault(
            "integer-wrap",
            f"This {_WORDS[watch.node.name]} reaches {most if most > limits.max else least:.0f}, "
            f"but is computed in {result.dtype}, which holds {limits.min} to {limits.max}.",
            "It wraps round, so the step goes on with other numbers. Convert before the "
            "arithmetic: x.astype(jnp.float32) or x.astype(jnp.int32).",
            step.frames(watch.node),
            step.names_behind(result, step.batch),
        )
