"""Takes the state back to an earlier step, by running forward again from a rewind point."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from jaxhooks.data.block import Block
from jaxhooks.data.stream import EndOfData
from jaxhooks.errors import ReplayError
from jaxhooks.programs.runs import read

if TYPE_CHECKING:
    from jaxhooks.engine.job import Job

_NOT_REPRODUCIBLE = "training is not reproducible"


class Replay:
    """Uses the job's own programs, so it gets the same bits. No hook sees its steps.

    Attributes:
        metrics: those of the step that it has reached.
    """

    def __init__(self, job: Job, halted_at: int, time_limit: float | None = None) -> None:
        point = job.rewind_points.latest()
        if point is None or point.step >= halted_at:
            raise ReplayError(
                "a hook has changed the state, or what it feeds, since the last checkpoint"
            )
        self.metrics: dict[str, Any] = {}
        self._job = job
        self._runner = job.runner
        self._point = point
        self._halted_at = halted_at
        self._loaded = False
        self._time_limit = time_limit or math.inf
        job.agree()
        self._began = job.agreement.now

    def go_to_last_good(self) -> None:
        """Looks in long strides, then step by step: each spoiled state means starting over."""
        good, bad = self._point.step, self._halted_at
        for stride in (math.isqrt(bad - good), 1):
            while (probe := good + stride) < bad:
                self.go_to(probe)
                good, bad = (good, probe) if self._runner.check_finite().spoiled() else (probe, bad)
        self.go_to(good)

    def go_to(self, step: int) -> None:
        runner, tape = self._runner, self._job.tape
        if not self._loaded or runner.step > step:
            tape.seek(self._point.position)
            runner.leaves = []  # there may be no room for two states
            runner.load(self._point.load(), self._point.step, self._point.position.batches)
            self.metrics, self._loaded = dict(self._point.metrics), True
        while runner.step < step:
            block, count = self.next_block()
            program = runner.programs[block.layout]
            stop = min([step, *(halt for halt in self._job.halts if halt > runner.step)])
            count = min(count, stop - runner.step, program.most_steps, self._job.pace.length)
            feeds = self._job.with_feed(functools.partial(runner.feeds, program, count))
            if feeds is None:
                raise ReplayError("a hook failed to feed a step again")
            run = read([runner.dispatch(block, count, feeds)])
            if run.halted_by:
                if run.last not in self._job.halts:
                    raise ReplayError(f"{_NOT_REPRODUCIBLE}: replayed, it halts at step {run.last}")
                runner.load(runner.leaves, runner.step, runner.position)  # goes on, as it did then
            self.metrics = run.metrics_at(run.last)
            if tape.seekable:
                tape.drop_before(runner.position)

    def next_block(self) -> tuple[Block, int]:
        """The block with the next batch, and how many batches all processes have ready in it."""
        job, position = self._job, self._runner.position
        limit = position + self._halted_at - self._runner.step
        while True:
            try:
                block = job.tape.next_block(position, limit)
                offer = block.end - position if block else 0
                if block and block.layout not in self._runner.programs:
                    raise EndOfData
            except EndOfData:
                offer = -1
            count = min(job.agree(offer))
            if job.agreement.failure or job.agreement.signal:
                raise ReplayError("the job was told to stop")
            if count < 0:
                raise ReplayError(f"{_NOT_REPRODUCIBLE}: `batches` gave others the second time")
            if job.agreement.now - self._began > self._time_limit:
                raise ReplayError(f"replaying took longer than the {self._time_limit:g} s allowed")
            if block and not block.is_intact():
                raise ReplayError("a batch was donated or deleted after its step")
            if block and count:
                return block, count
