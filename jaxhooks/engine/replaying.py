"""Takes all processes through a replay together."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxhooks.data.blocks import Block
from jaxhooks.engine.assembly import Parts
from jaxhooks.engine.feeding import Feeding
from jaxhooks.engine.replay import Replay
from jaxhooks.errors import ReplayError
from jaxhooks.log import logger
from jaxhooks.programs.tracing import StepCall


class Replaying:
    """Hooks are not told of these steps. They only feed them again."""

    def __init__(self, parts: Parts, feeding: Feeding) -> None:
        self._runner, self._recovery, self._pace = parts.runner, parts.recovery, parts.pace
        self._control, self._agreement = parts.control, parts.agreement
        self._feeding, self._doing = feeding, parts.stopwatch

    def bring_back_halted_state(self) -> None:
        """If the device ran past a halt, that takes a replay. So it is done only on demand."""
        if self._recovery.is_past_halt:
            step = self._recovery.halt.step
            replay = self.begin(None, range(step + 1, step + 2), is_optional=False)
            self.go_to(replay, step)
            if replay.mismatch and self._control.is_chief:
                logger.warning("Training goes on from a replay, but %s.", replay.mismatch)
            self._recovery.go_on_with(self._runner.leaves, step)

    def go_to_last_good(self, time_limit: float | None) -> tuple[StepCall, dict[str, Any]]:
        """The step that follows there, and the metrics of the one before it."""
        halt = self._recovery.halt
        with self._doing("hooks", f"replaying the steps before step {halt.step}"):
            replay = self.begin(time_limit, range(halt.step, halt.step + 1))
            for step in replay.search_for_last_good(halt):
                self.go_to(replay, step)
            block, _ = self._agree_on_batches(replay)
        self._recovery.keep_replayed_state(replay.mismatch)
        return self._feeding.next_call(block), replay.metrics

    def look_back(
        self, steps: Sequence[int], look: Callable[[StepCall], None], time_limit: float | None
    ) -> None:
        with self._doing("hooks", f"replaying step {max(steps)}"), self._recovery.detour():
            replay = self.begin(time_limit, range(min(steps), max(steps) + 1))
            steps = [step for step in steps if step >= replay.first_step]
            if steps != sorted(steps):
                self.go_to(replay, min(steps) - 1)
                replay.move_point_here()
            for step in steps:
                self.go_to(replay, step - 1)
                look(self.next_call(replay))

    def begin(self, time_limit: float | None, steps: range, *, is_optional: bool = True) -> Replay:
        self._agreement.reach()  # on the time
        return self._recovery.begin_replay(self._control.now, time_limit, steps, is_optional)

    def go_to(self, replay: Replay, step: int) -> None:
        replay.start_over_if_past(step)
        while self._runner.step < step:
            block, ready = self._agree_on_batches(replay)
            program = self._runner.programs.ready[block.layout]
            count = min(ready, replay.steps_towards(step), program.most_steps, self._pace.length)
            feeds = self._feeding.of_dispatches(program, count)
            if feeds is None:
                raise ReplayError("a hook failed to feed a step again")
            trouble = replay.take_steps(block, count, feeds)
            if self._agreement.is_so_anywhere(trouble is not None):
                raise ReplayError(trouble or "replayed, a step raises on another process")

    def next_call(self, replay: Replay) -> StepCall:
        return self._feeding.next_call(self._agree_on_batches(replay)[0])

    def _agree_on_batches(self, replay: Replay) -> tuple[Block, int]:
        while True:
            block, ready = replay.offer()
            ready = self._agreement.reach(ready).low[0]
            decision = self._control.decision
            if replay.is_optional and (decision.failure or decision.signal):
                raise ReplayError("the job was told to stop")
            replay.check(block, ready, self._control.now)
            if block and ready:
                return block, ready
