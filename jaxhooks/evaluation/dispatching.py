"""Takes an evaluation's batches through the devices, in runs so short that it can give up soon."""

import time
from collections.abc import Callable, Iterator

from jaxhooks.cluster.peers import Peers
from jaxhooks.data.blocks import Block
from jaxhooks.data.layouts import Layout
from jaxhooks.data.stream import NO_OFFER, BatchStream
from jaxhooks.errors import Interrupted
from jaxhooks.programs.program import StepProgram
from jaxhooks.programs.runner import FinishedRun, Runner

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
        layout, since, dispatches = None, 0.0, 0
        while turn := self._next_turn(stream, peers, is_interrupted):
            block, length, may_overflow = turn
            if block.layout is not layout:
                layout, program = block.layout, prepare(block.layout)
                runner.end_run()
                since = time.monotonic()
            step_bytes = max(1, layout.nbytes + program.tables.row_bytes)
            length = min(length, max(1, _RUN_BYTES // step_bytes))
            room = max(1, length - (runner.open_run.steps if runner.open_run else 0))
            count = min(block.end - stream.position, program.most_steps, room)
            if may_overflow or block.overflows:  # one process takes a block that is still growing
                with peers.raising_together(ValueError):
                    program.refuse_overflows(block)
            dispatches = 1 + (dispatches if runner.open_run else 0)
            runner.dispatch(block, stream.position, count)
            stream.advance(block, count)
            stream.drop_before(stream.position)
            # A fused dispatch returns whole tables, however few steps a slow source has given it.
            rows = program.most_steps if program.strategy.is_fused else 1
            if count == room or dispatches * rows * program.tables.row_bytes >= _RUN_BYTES:
                runner.end_run()
            while len(runner.ended_runs) > 1:
                oldest, run = runner.ended_runs[0], runner.collect_together(peers)
                secs, since = time.monotonic() - since, time.monotonic()
                fitting = oldest.steps * _RUN_SECS / max(secs, 1e-6)
                most = min(_GROWTH * oldest.steps, _MOST_STEPS)
                self._lengths[oldest.program.layout] = max(1, min(int(fitting), most))
                yield run
        runner.end_run()
        while runner.ended_runs:
            yield runner.collect_together(peers)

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
