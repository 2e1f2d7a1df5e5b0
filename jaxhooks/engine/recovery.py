"""Going back: the last state that is known to be good, the halt, and the replay between them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxhooks.data.blocks import Block
from jaxhooks.data.sources import Position
from jaxhooks.data.stream import BatchStream
from jaxhooks.devices.finite import FiniteCheck
from jaxhooks.devices.transfers import copy_to_devices
from jaxhooks.errors import ReplayError
from jaxhooks.programs.runner import Runner
from jaxhooks.protocol.views import Halt
from jaxhooks.trees import Leaves, PyTree, bytes_a_device

SMALL_STATE_BYTES = 32 << 20  # on a device. There are at most two copies.
KEPT_BATCH_BYTES = 256 << 20  # of a source that cannot be read again
_BATCH_OVERHEAD_BYTES = 1024

# Copies are spaced at a hundred times a cautious guess of their cost.
_SECS_A_LEAF = 100 * 200e-6
_SECS_A_BYTE = 100 / 1e9
_LEAST_SECS = 1.0

_NOT_REPRODUCIBLE = "training is not reproducible"


@dataclass(frozen=True)
class RewindPoint:
    """A copy of the state on the devices, the last checkpoint or the initial state."""

    step: int
    position: Position
    metrics: dict[str, Any]
    load: Callable[[], Leaves]  # leaves that may be donated
    bytes_used: int


@dataclass
class Replay:
    """Runs forward again from a rewind point with the job's own programs, so it gets the same bits.

    No hook sees its steps. The trainer drives it, since the processes must agree on each dispatch.

    Attributes:
        metrics: those of the step that it has reached.
    """

    _runner: Runner
    _batches: BatchStream
    _point: RewindPoint
    _halted_at: Sequence[int]  # the last is the halt to reach
    _began: float
    _time_limit: float
    _has_started: bool = False
    metrics: dict[str, Any] = field(default_factory=dict)

    def search_for_last_good(self) -> Iterator[int]:
        """The steps to go to in turn, ending with the last one whose state is finite.

        It looks in long strides and then step by step, as each spoiled state means starting over.
        """
        good, bad = self._point.step, self._halted_at[-1]
        for stride in (math.isqrt(bad - good), 1):
            while (probe := good + stride) < bad:
                yield probe
                good, bad = (good, probe) if self._runner.check_finite().spoiled() else (probe, bad)
        yield good

    def start_over_if_past(self, step: int) -> None:
        if not self._has_started or self._runner.step > step:
            self._batches.seek(self._point.position)
            self._runner.unload()
            self._runner.load(self._point.load(), self._point.step)
            self.metrics, self._has_started = dict(self._point.metrics), True

    def steps_towards(self, step: int) -> int:
        """How many may be taken at once. The device stands still at each earlier halt."""
        now = self._runner.step
        return min([step, *(halt for halt in self._halted_at if halt > now)]) - now

    def offer(self) -> tuple[Block | None, int]:
        """The next block and its ready batches, or -1 if they are not those of the first time."""
        block, ready, has_ended = self._batches.offer(self._halted_at[-1] - self._runner.step)
        is_new = block is not None and block.layout not in self._runner.programs.ready
        return block, -1 if has_ended or is_new else ready

    def check(self, block: Block | None, ready: int, now: float) -> None:
        """Raises unless it can go on with what the processes have offered."""
        if ready < 0:
            raise ReplayError(f"{_NOT_REPRODUCIBLE}: `batches` gave others the second time")
        if now - self._began > self._time_limit:
            raise ReplayError(f"replaying took longer than the {self._time_limit:g} s allowed")
        if block and not block.is_intact():
            raise ReplayError("a batch was donated or deleted after its step")

    def take_steps(self, block: Block, count: int, feeds: Sequence[PyTree]) -> None:
        runner, batches = self._runner, self._batches
        runner.dispatch(block, batches.position, count, feeds)
        batches.advance(block, count)
        runner.end_run()
        run = runner.collect()
        if run.halted_by:
            if run.last not in self._halted_at:
                raise ReplayError(f"{_NOT_REPRODUCIBLE}: replayed, it halts at step {run.last}")
            runner.load(runner.leaves, runner.step)  # goes on, as it did then
        self.metrics = run.metrics_at(run.last)
        if batches.is_seekable:
            batches.drop_before(batches.position)


class Recovery:
    """Keeps a rewind point and the batches since it, within a budget, and the halt being served.

    Between `begin` and `end` it is the one that moves the runner and the batches.

    Attributes:
        halted_at: the step of each halt so far.
        requester: the hook that asked for this halt, if one did.
        is_past_halt: the runner does not have the state of this halt, or of a step before it.
    """

    def __init__(self, runner: Runner, batches: BatchStream, *, keeps_points: bool) -> None:
        self.halted_at: list[int] = []
        self.requester: int | None = None
        self.is_past_halt = self.is_rolled_back = False
        self._runner, self._batches = runner, batches
        self._halt: Halt | None = None
        self._after_halt = Position()

        specs = runner.signature.specs
        nbytes = bytes_a_device(specs)
        self._keeps_points = keeps_points
        self._copies = keeps_points and nbytes <= SMALL_STATE_BYTES
        self._every_secs = max(_LEAST_SECS, len(specs) * _SECS_A_LEAF + nbytes * _SECS_A_BYTE)
        self._next_copy: float | None = None
        self._good: RewindPoint | None = None
        # A copy counts only once its step is delivered without a halt, and it proves finite.
        self._candidate: tuple[RewindPoint, FiniteCheck] | None = None

    # Rewind points

    def set_point(self, load: Callable[[], Leaves], metrics: dict[str, Any]) -> None:
        """The state is good now, and `load` can make it again."""
        self._good, self._candidate = self._here(load, metrics), None

    def forget_points(self) -> None:
        """The state is no longer what a replay from an earlier point would give."""
        self._good = self._candidate = None
        self._next_copy = -math.inf

    def before_run(self, now: float, metrics: dict[str, Any]) -> None:
        """Copies a small state, if it is time to."""
        if not self._copies or self._candidate:
            return
        if self._next_copy is None:
            self._next_copy = now + self._every_secs
        if now >= self._next_copy or (self._kept_bytes() or 0) > KEPT_BATCH_BYTES // 3:
            specs = self._runner.signature.specs
            copy = copy_to_devices(self._runner.leaves, specs)
            point = self._here(lambda: copy_to_devices(copy, specs), metrics)
            self._candidate = point, FiniteCheck(copy, self._runner.unwatched)
            self._next_copy = now + self._every_secs

    def passed(self, step: int, metrics: dict[str, Any]) -> None:
        """No step up to `step` has halted, so what came before it can go."""
        if self._candidate and self._candidate[0].step <= step:
            (point, check), self._candidate = self._candidate, None
            if not check.spoiled():
                self._good = replace(point, metrics=metrics) if point.step == step else point
        keep_from, kept = step + self._batches.position - self._runner.step, self._kept_bytes()
        if self._good and kept is not None and kept <= KEPT_BATCH_BYTES:
            keep_from = min(keep_from, self._good.position.batches)
        self._batches.drop_before(keep_from)

    def _here(self, load: Callable[[], Leaves], metrics: dict[str, Any]) -> RewindPoint:
        position, used = self._batches.resume_point(), self._batches.bytes_used
        return RewindPoint(self._runner.step, position, dict(metrics), load, used)

    def _kept_bytes(self) -> int | None:
        """Of the batches since the point. None if they need not be kept, or are gone."""
        batches, good = self._batches, self._good
        if batches.is_seekable or not (
            self._keeps_points and good and batches.holds(good.position)
        ):
            return None
        count = batches.position - good.position.batches
        return batches.bytes_used - good.bytes_used + count * _BATCH_OVERHEAD_BYTES

    # The halt

    @property
    def halt(self) -> Halt:
        if self._halt is None:
            raise RuntimeError("Training has not halted. Use this in on_halt.")
        return self._halt

    def begin(self, halt: Halt, requester: int | None) -> None:
        runner = self._runner
        self._halt, self.requester = halt, requester
        self._after_halt = self._batches.resume_point(steps_ago=runner.step - halt.step)
        self.halted_at.append(halt.step)
        self.is_past_halt, self.is_rolled_back = True, False
        stood_still = halt.metrics and all(p.halts for p in runner.programs.ready.values())
        if stood_still or runner.step == halt.step:
            self.go_on_with(runner.leaves, halt.step)
        runner.forget_runs()

    def end(self) -> None:
        self._halt = None

    def go_on_with(self, leaves: Leaves, step: int) -> None:
        """Has training go on at `step`, with the batch after the halt."""
        self._batches.seek(self._after_halt)
        self._runner.load(leaves, step)
        self.is_past_halt = False

    def drop_state(self) -> None:
        self._runner.unload()
        self.is_past_halt = True

    def roll_back_to(self, leaves: Leaves, step: int) -> None:
        self.go_on_with(leaves, step)
        self.is_rolled_back = True

    def replace_state(self, leaves: Leaves) -> None:
        if self.is_past_halt:
            self.go_on_with(leaves, self.halt.step)
        else:
            self._runner.load(leaves, self._runner.step)
        self.forget_points()

    def begin_replay(self, now: float, time_limit: float | None) -> Replay:
        if self._good is None or self._good.step >= self.halt.step:
            raise ReplayError(
                "a hook has changed the state, or what it feeds, since the last checkpoint"
            )
        self.is_past_halt = True
        limit = time_limit or math.inf
        return Replay(self._runner, self._batches, self._good, (*self.halted_at,), now, limit)

    def keep_replayed_state(self) -> None:
        """Has training go on where the replay has stopped, with the batch that follows there."""
        self.is_past_halt = False
