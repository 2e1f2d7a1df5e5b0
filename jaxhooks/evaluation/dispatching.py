"""Takes an evaluation's batches through the devices, in runs so short that it can give up soon."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from jaxhooks.cluster.peers import Peers
from jaxhooks.data.blocks import Block
from jaxhooks.data.layouts import Layout
from jaxhooks.data.stream import NO_OFFER, BatchStream
from jaxhooks.errors import Interrupted
from jaxhooks.programs.program import StepProgram
from jaxhooks.programs.runner import FinishedRun, RunInFlight, Runner

_RUN_SECS = 0.1  # two runs are in flight, and a save waits behind them
_RUN_BYTES = 32 << 20  # of batches and metrics
_MOST_STEPS = 1024
_GROWTH = 8


class Dispatcher:
    """Learns how long a run of each layout may be, for all later evaluations too."""

    def __init__(self) -> None:
        self._lengths: dict[Layout, int] = {}

    def runs(
        self,
        runner: Runner,
        stream: BatchStream,
        prepare: Callable[[Layout], StepProgram],
        peers: Peers,
        is_interrupted: Callable[[], bool],
    ) -> Iterator[FinishedRun]:
        """Each run, once the one after it is dispatched."""
        programs: dict[Layout, StepProgram] = {}
        steps: defaultdict[RunInFlight, Counter[Layout]] = defaultdict(Counter)
        since = 0.0
        filled = 0.0  # the share of the open run, to which steps of several layouts may add
        while turn := self._next_turn(stream, peers, is_interrupted):
            block, length, may_overflow = turn
            layout = block.layout
            if layout not in programs:
                programs[layout] = prepare(layout)
                since = time.monotonic()
            program = programs[layout]
            if not runner.is_open_to(block):
                filled = 0.0
            step_bytes = max(1, layout.nbytes + program.tables.row_bytes)
            length = min(length, max(1, _RUN_BYTES // step_bytes))
            room = max(1, round((1 - filled) * length))
            count = min(block.end - stream.position, program.most_steps, room)
            if may_overflow or block.overflows:  # one process takes a block that is still growing
                with peers.raising_together(ValueError):
                    program.refuse_overflows(block)
            newest = runner.dispatch(block, stream.position, count)
            steps[newest][layout] += count
            filled += count / length
            stream.advance(block, count)
            stream.drop_before(stream.position)
            # A fused dispatch returns whole tables, however few steps a slow source has given it.
            if count == room or newest.metric_bytes >= _RUN_BYTES:
                runner.end_run()
            while len(runner.ended_runs) > 1:
                its_steps = steps.pop(runner.ended_runs[0])
                run = runner.collect_together(peers)
                self._learn(its_steps, secs=time.monotonic() - since)
                since = time.monotonic()
                yield run
        runner.end_run()
        while runner.ended_runs:
            yield runner.collect_together(peers)

    def _learn(self, steps: Counter[Layout], secs: float) -> None:
        """Takes note of a run. Any one of its layouts may have taken all of the time."""
        for layout, count in steps.items():
            fitting = count * _RUN_SECS / max(secs, 1e-6)
            self._lengths[layout] = max(1, min(int(fitting), _GROWTH * count, _MOST_STEPS))

    def _next_turn(
        self, stream: BatchStream, peers: Peers, is_interrupted: Callable[[], bool]
    ) -> tuple[Block, int, bool] | None:
        """The next block once every process has it, or None at the end.

        With it come its length of run, and whether it has overflows on any process. Whole blocks,
        the end and the source's errors come at the same positions on all of them.
        """
        while True:
            offer, error = NO_OFFER, None
            try:
                offer = stream.offer()
            except Exception as raised:
                error = raised
            block, length = offer.block, int(offer.has_ended or error is not None)
            if block is not None and (block.sealed or peers.count == 1):
                length = self._lengths.get(block.layout, 1)
            span = peers.span(length, bool(is_interrupted()), bool(block and block.overflows))
            length, (_, is_anywhere, may_overflow) = span.low[0], span.high
            if is_anywhere:
                raise Interrupted
            if not length:
                continue
            if error is not None:
                raise error
            return None if block is None else (block, length, bool(may_overflow))
