"""Serves a halt: lets hooks look, rewind or roll back, and leaves the job fit to go on or stop."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax

from jaxhooks import checks
from jaxhooks.engine.replay import Replay
from jaxhooks.errors import NanLossDuringTrainingError, ReplayError
from jaxhooks.programs.signature import StepCall
from jaxhooks.protocol.views import Halt

if TYPE_CHECKING:
    from jaxhooks.engine.job import Job


class Recovery:
    """One halt, from when it is found until it is served.

    The device may have run past the halt. Its state is then brought back only if someone needs it.
    """

    def __init__(self, job: Job, halt: Halt, requester: int | None = None) -> None:
        self.halt = halt
        self._job = job
        self._requester = requester
        self._rolled_back = False
        runner = job.runner
        self._position = job.tape.position(halt.step + runner.position - runner.step)
        stood_still = halt.metrics and all(p.halts for p in runner.programs.values())
        self._settled = False
        if stood_still or runner.step == halt.step:
            self._load(runner.leaves, halt.step)
        job.runs.clear()

    def serve(self) -> None:
        job, halt = self._job, self.halt
        handlers = self._handlers()
        job.halts.add(halt.step)
        for hook in handlers:
            if not (self._rolled_back or job.agreement.failure):
                job.roster.call(hook, "on_halt")
                job.agree()
        if job.agreement.failure:
            job.stopped = True
            return
        self.settle()
        job.recovery = None
        must_be_mended = halt.leaves and not job.agreement.stop_reason
        if not handlers or (must_be_mended and job.runner.check_finite().spoiled()):
            raise NanLossDuringTrainingError(str(halt), halt.step)
        if job.step < halt.step:
            job.planner.start_at(job.step, job.agreement.now, served=True)
            job.saver.unsaved = True
            if not job.agreement.stop_reason:
                job.summaries.rewind(job.step)

    def settle(self, leaves: list[jax.Array] | None = None) -> None:
        """Makes the state that of the halted step: by a replay, or by taking `leaves` for it."""
        if not self._settled:
            if leaves is None:
                Replay(self._job, self.halt.step).go_to(self.halt.step)
            self._job.tape.seek(self._position)
            self._load(leaves or self._job.runner.leaves, self.halt.step)

    def rewind(self, time_limit: float | None) -> StepCall:
        job = self._job
        if time_limit is not None:
            checks.seconds("time_limit", time_limit)
        with job.activity("hooks", f"replaying the steps before step {self.halt.step}"):
            replay = Replay(job, self.halt.step, time_limit)
            self._settled = False
            replay.go_to_last_good()
            block, _ = replay.next_block()
        self._settled = True
        job.step, job.metrics = job.runner.step, replay.metrics
        return job.runner.next_call(block)

    def roll_back(self, requester: int) -> None:
        job, runner = self._job, self._job.runner
        runner.leaves, self._settled = [], False  # there may be no room for two states
        found = job.saver.load(at_most=self.halt.step - 1)
        if found is None:
            raise ReplayError("there is no checkpoint to roll back to")
        step, leaves, record = found
        job.tape.seek(self._position)
        self._load(leaves, step)
        job.take_over(step, record, but=requester)
        self._rolled_back = True

    def _load(self, leaves: list[jax.Array], step: int) -> None:
        """Has training go on at `step`, with the batch after the halt."""
        self._job.runner.load(leaves, step, self._position.batches)
        self._settled = True

    def _handlers(self) -> list[int]:
        roster = self._job.roster
        able = roster.overriding["on_halt"]
        if self._requester is not None:
            return [hook for hook in able if hook == self._requester]
        if self.halt.leaves:
            return able
        return [
            hook
            for hook in able
            if self.halt.metrics.keys() & set(checks.names("halt_on", roster.hooks[hook].halt_on))
        ]
