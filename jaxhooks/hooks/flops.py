"""The count of the FLOPs in one step."""

import contextlib
import math
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxhooks.log import logger
from jaxhooks.programs.program import Program


class CompilerCount:
    """Counts over all devices, when first asked. Where it would be far off, it says so once."""

    def __init__(self, devices: int) -> None:
        self._devices = devices
        self._uncounted: list[Program] = []
        self._by_rows: dict[int, float] = {}
        self._has_failed = False

    def add(self, program: Program) -> None:
        self._uncounted.append(program)

    def of(self, rows: int) -> float:
        """The count for a batch of that many rows, or NaN."""
        while self._uncounted and not self._has_failed:
            if obstacle := self._count(self._uncounted.pop()):
                self._has_failed = True
                logger.info(
                    "Utilisation is not reported, because %s. To have it, give "
                    "StepCounterHook your own flops_per_step.",
                    obstacle,
                )
        return math.nan if self._has_failed else self._by_rows[rows]

    def _count(self, program: Program) -> str | None:
        """What stood in the way, if anything did."""
        # The compiler counts a loop's body once: right for the engine's loop, wrong for the step's.
        has_loop = program.traced.primitives & {"scan", "while"}
        flops = _product_flops(program.traced.jaxpr.jaxpr) if has_loop else 0.0
        if flops == math.inf:
            return "the step multiplies matrices in a while_loop, whose length is not known"
        # The compiled program is one device's part, less what it leaves to libraries such as
        # cuBLAS. The lowered one is whole, but not every backend can count it.
        for stage, copies in (("compiled", self._devices), ("lowered", 1)):
            with contextlib.suppress(Exception):
                flops = max(flops, getattr(program, stage).cost_analysis()["flops"] * copies)
        if not flops:
            return "the compiler gives no count of the step's FLOPs"
        if not math.isclose(
            self._by_rows.setdefault(program.layout.rows, flops), flops, rel_tol=0.01
        ):
            return "batches with the same number of rows take different work"
        return None


def _product_flops(jaxpr: Jaxpr) -> float:
    """Of matrix products and convolutions, over all turns of loops. Infinite if that is unknown."""
    return sum(map(_equation_flops, jaxpr.eqns))


def _equation_flops(equation: JaxprEqn) -> float:
    name, params = equation.primitive.name, equation.params
    if name in ("dot_general", "conv_general_dilated"):
        arrays: list[Any] = [*equation.invars, *equation.outvars]
        left, right, result = (array.aval.shape for array in arrays)
        if name == "dot_general":
            (contracted, _), _ = params["dimension_numbers"]
            return float(2 * math.prod(result) * math.prod(left[axis] for axis in contracted))
        window = math.prod(right[axis] for axis in params["dimension_numbers"].rhs_spec[1:])
        return float(2 * math.prod(result) * window / math.prod(params["lhs_dilation"]))

    bodies = [_product_flops(body) for body in jaxprs_in_params(params)]
    if not any(bodies):
        return 0.0
    if name == "while":
        return math.inf
    if name == "cond":
        return max(bodies)
    repeats = 1
    if name == "scan":
        repeats = params["length"]
    elif name == "shard_map":  # its body has one device's shapes
        repeats = math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
    return repeats * sum(bodies) if repeats else 0.0
