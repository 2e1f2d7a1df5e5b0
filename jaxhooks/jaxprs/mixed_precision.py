"""Runs a function on rounded inputs, and rounds no more than makes its products fast."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxhooks.jaxprs.interpreting import call_again, can_call_again, in_place_of, interpret, rebind
from jaxhooks.jaxprs.primitives import ELEMENTWISE, MOVES
from jaxhooks.jaxprs.rewriting import rewritten, with_first
from jaxhooks.jaxprs.sources import Sources, follow, one_each, union
from jaxhooks.jaxprs.structure import bodies_of, equations_in, scan_inputs

# The beginnings of their names. What a custom kernel does is not known.
_PRODUCTS = (
    *("conv_general_dilated", "ragged_dot", "dot_product_attention", "scaled_"),
    *("pallas_call", "ffi_call", "custom_partitioning"),
)
_ARITHMETIC = {*ELEMENTWISE, "max", "min", "clamp", "eq", "ne", "lt", "le", "gt", "ge"}
_IN_ANY_FLOAT = {
    *_ARITHMETIC,
    *MOVES,
    *("neg", "abs", "sign", "floor", "ceil", "round", "tanh", "logistic", "select_n", "cumsum"),
    *("reduce_sum", "reduce_max", "reduce_min"),
}
_KEEP_NOTHING = ("gather", "broadcast_in_dim", "tile", "add", "sub")  # no float, for the gradient
_DATA, _PARAMETERS = 1, 2


def reaching_products(jaxpr: Any) -> list[bool]:
    """For each input, whether floats that are computed from it enter a product or convolution."""
    inputs, reached = one_each(len(jaxpr.in_avals)), 0

    def visit(eqn: JaxprEqn, sources: list[Sources]) -> None:
        nonlocal reached
        if _is_product(eqn):
            reached |= union(sources)

    follow(jaxpr, inputs, visit, floats_only=True)
    return [bool(each & reached) for each in inputs]


def with_products_of(narrow: Any, jaxpr: Any) -> Any:
    """`jaxpr`, with each product in the dtype that it has in another trace, `narrow`.

    Flax promotes a layer's input and kernel to the dtype of its bias.
    """
    ours, theirs = (list(filter(_is_product, equations_in(x.jaxpr))) for x in (jaxpr, narrow))
    if list(map(_shapes, ours)) != list(map(_shapes, theirs)):
        return jaxpr  # the function has taken another path for the other dtypes
    models = {id(eqn): model for eqn, model in zip(ours, theirs, strict=True)}

    def rule(eqn: JaxprEqn) -> list[JaxprEqn]:
        model = models.get(id(eqn), eqn)
        before, after, operands, results = [], [], list(eqn.invars), list(eqn.outvars)
        for place, (var, like) in enumerate(zip(eqn.invars, model.invars, strict=True)):
            if _is_narrow(like.aval) and not _is_narrow(var.aval):
                before.append(_from(var, jnp.bfloat16, eqn))
                operands[place] = before[-1].outvars[0]
        if not before:
            return [eqn]
        for place, (var, like) in enumerate(zip(eqn.outvars, model.outvars, strict=True)):
            if _is_narrow(like.aval) and not _is_narrow(var.aval):
                after.append(_to(var, jnp.bfloat16, eqn))
                results[place] = after[-1].invars[0]
        return [*before, eqn.replace(invars=operands, outvars=results, params=model.params), *after]

    return rewritten(jaxpr, rule)


def _shapes(eqn: JaxprEqn) -> tuple[Any, ...]:
    return eqn.primitive, *(_aval(var).shape for var in eqn.invars)


def _is_product(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "dot_general":
        return eqn.primitive.name.startswith(_PRODUCTS)
    # An outer product sums nothing. If neither side has a dimension of its own, it is a weighted
    # sum, as of the rows' losses.
    (summed, _), (batched, _) = eqn.params["dimension_numbers"]
    operands: list[Any] = list(eqn.invars)
    return bool(summed) and any(each.aval.ndim > len(summed) + len(batched) for each in operands)


# Gradients that are sums of many terms


def with_wide_sums(jaxpr: Any, is_data: Sequence[bool]) -> Any:
    """The same function, whose gradient adds up look-ups, broadcasts and a loop's turns in float32.

    In 16 bits such a sum stops growing after a few hundred terms. `is_data` marks the inputs that
    are not parameters.
    """
    repeating: set[int] = set()

    def visit(eqn: JaxprEqn, sources: list[Sources]) -> None:
        if eqn.outvars and _is_narrow(eqn.outvars[0].aval) and _repeats(eqn, sources):
            repeating.add(id(eqn))

    def rule(eqn: JaxprEqn) -> JaxprEqn | list[JaxprEqn]:
        if id(eqn) not in repeating:
            return _with_wide_constants(eqn) if eqn.primitive.name == "scan" else eqn
        return _widened(eqn) if eqn.primitive.name in _KEEP_NOTHING else _widened_in_remat(eqn)

    follow(jaxpr, [_DATA if each else _PARAMETERS for each in is_data], visit)
    return rewritten(jaxpr, rule)


def _repeats(eqn: JaxprEqn, sources: list[Sources]) -> bool:
    """Whether the equation may use an element of a parameter many times."""
    size = _aval(eqn.outvars[0]).size
    if eqn.primitive.name == "gather":
        # Picking a few of an activation's elements would only cost memory.
        return not sources[0] & _DATA or size > _aval(eqn.invars[0]).size
    if eqn.primitive.name not in (*_KEEP_NOTHING, "mul", "div", "pow", "max", "min"):
        return False
    operands = zip(eqn.invars, sources, strict=True)
    return any(source == _PARAMETERS and _aval(var).size < size for var, source in operands)


def _widened(eqn: JaxprEqn) -> list[JaxprEqn]:
    """The equation in float32, between conversions."""
    before, operands = [], list(eqn.invars)
    for place, var in enumerate(eqn.invars):
        if _is_narrow(var.aval):
            before.append(_from(var, jnp.float32, eqn))
            operands[place] = before[-1].outvars[0]
    after = _to(eqn.outvars[0], jnp.float32, eqn)
    return [*before, eqn.replace(invars=operands, outvars=after.invars), after]


def _widened_in_remat(eqn: JaxprEqn) -> Any:
    """The equation in float32, for which the gradient keeps only the operands in bfloat16."""

    def wide(*operands: Any) -> Any:
        (result,) = rebind(eqn, [_as(jnp.float32, each, eqn) for each in operands])
        return _as(jnp.bfloat16, result, eqn)

    trace = jax.make_jaxpr(jax.checkpoint(wide, prevent_cse=False))
    with eqn.ctx.manager:
        (remat,) = trace(*map(_aval, eqn.invars)).eqns
    return remat.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)


def _with_wide_constants(scan: JaxprEqn) -> JaxprEqn | list[JaxprEqn]:
    (body,), operands = bodies_of(scan), list(scan.invars)
    constants = scan_inputs(scan, operands)[0]
    places = [place for place, each in enumerate(constants) if _is_narrow(each.aval)]
    if not places:
        return scan
    before = [_from(operands[place], jnp.float32, scan) for place in places]
    for place, widen in zip(places, before, strict=True):
        operands[place] = widen.outvars[0]
    body = with_first(body, places, lambda var: _to(var, jnp.float32, scan))
    return [*before, scan.replace(invars=operands, params=scan.params | {"jaxpr": body})]


def _from(var: Any, dtype: Any, beside: JaxprEqn) -> Any:
    """An equation that converts `var` to a new variable of that dtype."""
    return _conversion(beside, var.aval, dtype).replace(invars=[var])


def _to(var: Any, dtype: Any, beside: JaxprEqn) -> Any:
    """An equation that converts a new variable of that dtype to `var`."""
    operand = var.aval.update(dtype=jnp.dtype(dtype))
    return _conversion(beside, operand, var.aval.dtype).replace(outvars=[var])


def _conversion(beside: JaxprEqn, aval: Any, dtype: Any) -> Any:
    with beside.ctx.manager:
        (eqn,) = jax.make_jaxpr(lambda x: jax.lax.convert_element_type(x, dtype))(aval).eqns
    return eqn.replace(source_info=beside.source_info)


# Data that is both a model's input and its target


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Operand:
    """An array as the function's trace has it.

    Attributes:
        exact: what it was rounded from, if it is data.
        is_data: no parameter and no product has gone into it.
    """

    array: Any
    exact: Any = None
    is_data: bool = field(default=True, metadata={"static": True})


def with_exact_numbers(jaxpr: Any, is_data: Sequence[bool], trace_wide: Callable[[], Any]) -> Any:
    """`jaxpr`, in which data meets the program's numbers unrounded, as in `x - 2003.0`.

    JAX has rounded them while it traced, so they come from `trace_wide()`, which may give None.
    """
    ours = _with_numbers(jaxpr, is_data)
    if not any(_is_narrow(eqn.outvars[0].aval) for eqn in ours):
        return jaxpr
    wide = trace_wide()
    theirs = [] if wide is None else _with_numbers(wide, is_data)
    if list(map(_shapes, ours)) != list(map(_shapes, theirs)):
        return jaxpr
    models = {id(eqn): model for eqn, model in zip(ours, theirs, strict=True)}

    def rule(eqn: JaxprEqn) -> JaxprEqn | list[JaxprEqn]:
        if id(eqn) not in models or not _is_narrow(eqn.outvars[0].aval):
            return eqn
        operands = list(eqn.invars)
        for place, number in enumerate(models[id(eqn)].invars):
            if _rounds_to(number, operands[place]):
                operands[place] = number
        return _widened(eqn.replace(invars=operands))

    return rewritten(jaxpr, rule)


def _with_numbers(jaxpr: Any, is_data: Sequence[bool]) -> list[JaxprEqn]:
    """The arithmetic between data and a number."""
    found: dict[int, JaxprEqn] = {}

    def visit(eqn: JaxprEqn, sources: list[Sources]) -> Sources:
        has_number = any(isinstance(each, Literal) for each in eqn.invars)
        is_arithmetic = eqn.primitive.name in ("add", "sub", "mul", "div")
        if is_arithmetic and has_number and union(sources) == _DATA:
            found[id(eqn)] = eqn
        return _PARAMETERS if _is_product(eqn) else 0  # its result is no longer data

    follow(jaxpr, [_DATA if each else _PARAMETERS for each in is_data], visit)
    return list(found.values())


def _rounds_to(number: Any, rounded: Any) -> bool:
    if not (isinstance(number, Literal) and isinstance(rounded, Literal)):
        return False
    value = np.asarray(number.val).astype(jnp.bfloat16)
    return _aval(number).dtype == jnp.float32 and np.array_equal(value, rounded.val)


def run_on_exact_data(jaxpr: Any, inputs: Sequence[Operand]) -> list[Any]:
    """The outputs of `jaxpr`, in which data is rounded only when it meets the model.

    Until then it is computed with in its own precision, and so is the operation in which they meet,
    such as `prediction - target`. The bodies of loops and of custom derivatives get it rounded.
    """
    return [output.array for output in _run(jaxpr, *inputs)]


def _run(jaxpr: Any, *inputs: Operand) -> list[Operand]:
    return interpret(jaxpr, inputs, _equation, lambda array, _: Operand(array))


def _equation(_: int, eqn: JaxprEqn, inputs: list[Operand]) -> list[Operand]:
    name, is_data = eqn.primitive.name, all(each.is_data for each in inputs)
    is_exact = any(each.exact is not None for each in inputs)
    has_data = is_exact or any(each.is_data and jnp.ndim(each.array) for each in inputs)
    if has_data and can_call_again(eqn):
        return call_again(eqn, functools.partial(_run, *bodies_of(eqn)), inputs)
    if name == "convert_element_type" and is_data:
        return [_converted(eqn, inputs[0])]
    if is_exact and name in (_IN_ANY_FLOAT if is_data else _ARITHMETIC):
        results = _in_float32(eqn, inputs)
        return results if is_data else [Operand(each.array, is_data=False) for each in results]
    if is_exact and is_data and name == "dot_general" and not _is_product(eqn):
        params = eqn.params | {"preferred_element_type": jnp.dtype(jnp.float32)}
        return _in_float32(eqn.replace(params=params), inputs)
    arrays = rebind(eqn, [each.array for each in inputs])
    return [Operand(array, is_data=is_data and not _is_product(eqn)) for array in arrays]


def _converted(eqn: JaxprEqn, operand: Operand) -> Operand:
    best = operand.array if operand.exact is None else operand.exact
    (array,) = rebind(eqn, [best])
    has_lost = _is_narrow(eqn.outvars[0].aval) and not _is_narrow(jax.typeof(best))
    return Operand(array, _as(jnp.float32, best, eqn) if has_lost else None)


def _in_float32(eqn: JaxprEqn, inputs: list[Operand]) -> list[Operand]:
    def wide(operand: Operand, var: Any) -> Any:
        if operand.exact is not None:
            return operand.exact
        return _as(jnp.float32, operand.array, eqn) if _is_narrow(var.aval) else operand.array

    results = rebind(eqn, list(map(wide, inputs, eqn.invars)))
    return [
        Operand(_as(jnp.bfloat16, result, eqn), result) if _is_narrow(var.aval) else Operand(result)
        for result, var in zip(results, eqn.outvars, strict=True)
    ]


def _as(dtype: Any, array: Any, eqn: JaxprEqn) -> Any:
    with in_place_of(eqn):
        return jax.lax.convert_element_type(array, dtype)


def _aval(var: Any) -> Any:
    return var.aval


def _is_narrow(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype == jnp.bfloat16
