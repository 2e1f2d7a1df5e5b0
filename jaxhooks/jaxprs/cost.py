"""How much work a step is, counted from its operations."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxhooks.jaxprs.structure import jaxprs_in, manual_axes, opened, primitives_in
from jaxhooks.trees import total_bytes

_CUDNN_PRODUCTS = ("dot_product_attention", "scaled_matmul")


def step_flops(jaxpr: Jaxpr, compiled: jax.stages.Compiled | None, devices: int) -> float:
    """A step's FLOPs on all devices. Raises `ValueError` if the count would be far off."""
    if any(name.startswith(_CUDNN_PRODUCTS) for name in primitives_in(jaxpr)):
        raise ValueError("the step calls cuDNN's attention or scaled products, which have no count")
    flops = product_flops(jaxpr)
    if flops == math.inf:
        raise ValueError("the step multiplies matrices in a while_loop, whose length is not known")
    # The compiler also counts the other operations, and work that devices duplicate. But it counts
    # a loop's body once and leaves out cuBLAS, and some backends give no count.
    with contextlib.suppress(Exception):
        costs: Any = compiled and compiled.cost_analysis()
        flops = max(flops, costs["flops"] * devices)
    if not flops:
        raise ValueError("the step has no matrix products, and the compiler gives no count")
    return flops


def product_flops(jaxpr: Jaxpr) -> float:
    """The FLOPs of products and convolutions, or infinity if a `while_loop` has any."""
    return _total(jaxpr, _flops)


def bytes_written(jaxpr: Jaxpr) -> float:
    """The bytes that all operations write before they are fused, or infinity with a while loop."""
    return _total(jaxpr, bytes_of_results)


def operation_count(jaxpr: Any) -> int:
    """About how many operations it runs, with a while loop's body once."""
    return sum(map(unrolled_size, opened(jaxpr).eqns))


def unrolled_size(equation: JaxprEqn) -> int:
    """About how many operations an equation becomes when its calls and scans are laid out flat."""
    inner = sum(map(operation_count, jaxprs_in(equation)))
    if equation.primitive.name == "scan":
        return int(equation.params["length"]) * inner
    return inner or 1


def _flops(equation: JaxprEqn) -> float:
    name = equation.primitive.name
    params = equation.params
    if name not in ("dot_general", "ragged_dot_general", "conv_general_dilated"):
        return 0
    arrays: list[Any] = [*equation.invars[:2], *equation.outvars]
    left, right, result = (array.aval.shape for array in arrays)
    if name == "conv_general_dilated":
        window = math.prod(right[axis] for axis in params["dimension_numbers"].rhs_spec[1:])
        return float(2 * math.prod(result) * window / math.prod(params["lhs_dilation"]))
    ragged = params.get("ragged_dot_dimension_numbers")
    (contracted, _), _ = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
    if ragged and set(ragged.lhs_ragged_dimensions) <= set(contracted):
        result = result[1:]  # one for each group, which share the contracted rows among them
    return float(2 * math.prod(result) * math.prod(left[axis] for axis in contracted))


def bytes_of_results(equation: JaxprEqn) -> int:
    results: list[Any] = [var.aval for var in equation.outvars]
    return total_bytes(aval for aval in results if hasattr(aval, "dtype"))


def _total(jaxpr: Jaxpr, weigh: Callable[[JaxprEqn], float]) -> float:
    """Sums `weigh` over all devices, all turns of loops, and each `cond`'s heaviest branch."""
    total = 0.0
    for equation in opened(jaxpr).eqns:
        bodies = [_total(body, weigh) for body in jaxprs_in(equation)]
        if not bodies:
            total += weigh(equation)
        elif equation.primitive.name == "cond":
            total += max(bodies)
        elif any(bodies) and _repeats(equation):  # zero times infinity is NaN
            total += _repeats(equation) * sum(bodies)
    return total


def _repeats(equation: JaxprEqn) -> float:
    params = equation.params
    match equation.primitive.name:
        case "while":
            return math.inf
        case "scan":
            return float(params["length"])
        case "shard_map":  # its body has one device's shapes
            return math.prod(params["mesh"].shape[axis] for axis in manual_axes(equation))
        case "pallas_call":
            return math.prod(n if type(n) is int else math.inf for n in params["grid_mapping"].grid)
    return 1


def working_bytes(compiled: jax.stages.Compiled) -> int:
    """What a program takes of each device's memory while it runs, beside its arguments."""
    memory: Any = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes  # less what is donated
    return int(results + memory.temp_size_in_bytes)
