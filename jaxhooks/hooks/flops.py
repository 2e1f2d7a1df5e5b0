"""The compiler's count of the FLOPs in one step."""

import contextlib
import math

from jaxhooks.engine.program import Program
from jaxhooks.log import logger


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
        # The same rule makes the engine's own loop count as one step.
        if program.traced.primitives & {"scan", "while"}:
            return "the step has a loop, whose body the compiler counts only once"
        flops = 0.0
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
