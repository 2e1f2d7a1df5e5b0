"""The main loop: plan a run, dispatch it, deliver the last one's metrics, serve a pause."""

import math
import warnings
from typing import Any

from jaxhooks.data.block import Block
from jaxhooks.data.layout import Layout
from jaxhooks.data.stream import EndOfData
from jaxhooks.engine.delivery import deliver, drain
from jaxhooks.engine.job import Job
from jaxhooks.engine.pause import serve_pause
from jaxhooks.engine.planner import NEVER
from jaxhooks.log import logger
from jaxhooks.programs.runs import Dispatched

_AUTO_RUN_BYTES = 32 << 20  # of batches: two runs are in flight, and hold theirs
_FIXED_RUN_BYTES = 256 << 20
_MANY_PROGRAMS = 4
_NOTHING_FED: list[Any] = [{}]


class Engine:
    """Drives a job, a turn at a time. `train` and `Loop` differ only in who takes the turns."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._auto = job.settings.fixed_run is None
        self._takes_short_cuts = job.agreement.processes == 1 and not job.roster.overriding["feed"]
        self._run_ends_at = 0

    @property
    def must_pause(self) -> bool:
        job = self._job
        return (
            job.runner.step >= job.planner.next_pause
            or job.runner.position == job.data_ends_at
            or job.agreement.wants_pause
            or job.recovery is not None
        )

    def turn(self) -> None:
        job = self._job
        if self.must_pause:
            drain(job)
            with job.activity("hooks", "serving a pause"):
                serve_pause(job)
            return
        block, ready = self._next_batches()
        if self.must_pause:
            return
        if block is None:
            self._catch_up()
        elif block.layout not in job.runner.programs:
            with job.activity("compiling", "compiling the step"):
                self._compile(block.layout)
        elif job.planner.next_inspection <= job.runner.step + 1:
            self._inspect(block)
        else:
            self._dispatch(block, ready)
            while len(job.runs.closed) > 1:
                deliver(job)
            if job.runs.closed and not job.runs.open and self._timer_ends_in_newest_run():
                deliver(job)

    def extend_run(self, block: Block) -> bool:
        """A short cut for a pushed batch that falls inside the open run. Whether it was one."""
        job, run = self._job, self._job.runs.open
        if (
            run is None
            or not self._takes_short_cuts
            or job.runner.step + 1 >= self._run_ends_at
            or job.agreement.has_requests
            or block.layout is not run.legs[0].program.layout
            or self._is_long(run, job.settings.clock())
        ):
            return False
        job.runs.add(job.runner.dispatch(block, 1, _NOTHING_FED), run.began)
        return True

    def _next_batches(self) -> tuple[Block | None, int]:
        """The next block, and how many of its batches all processes have ready."""
        job, position = self._job, self._job.runner.position
        last_step = job.planner.last_step
        limit = NEVER if last_step is None else position + last_step - job.runner.step
        block, ended = None, False
        try:
            block = job.tape.next_block(position, limit, self._note_wait_for_data)
        except EndOfData:
            ended = True
        except BaseException as error:
            job.agreement.fail(error)
        if job.activity.kind != "stepping":
            job.activity.switch("stepping", "dispatching steps")

        ready = block.end - position if block else 0
        offers = job.agree([ended, ready, block and block.layout.name])
        if len(offers) > 1 and not job.agreement.failure:
            ended, ready = self._common_offer(offers)
        if ended:
            job.data_ends_at = position
        return (block, ready) if ready else (None, 0)

    def _common_offer(self, offers: list[Any]) -> tuple[bool, int]:
        """Whether the batches of any process have ended, and how many all have ready."""
        job, (ends, counts, layouts) = self._job, zip(*offers, strict=True)
        if any(ends) and not all(ends) and job.agreement.is_chief:
            process, step = ends.index(True), job.runner.step
            logger.info("The batches of process %d end at step %d.", process, step)
        if all(counts) and len(set(layouts)) > 1:
            message = (
                f"The processes have different batches for step {job.runner.step + 1}: {layouts}. "
                "Give all the same shapes, and drop or pad a short last batch."
            )
            job.agreement.fail(ValueError(message))
            return False, 0
        return any(ends), min(counts)

    def _note_wait_for_data(self) -> None:
        if self._job.runs.device_is_busy():
            self._job.activity.switch("stepping", "dispatching steps")
        else:
            self._job.activity.switch("data", "waiting for a batch")

    def _catch_up(self) -> None:
        """No batch is ready, which must not hold back the metrics of those before it."""
        if self._auto:
            self._job.runs.close()
        while self._job.runs.closed:
            deliver(self._job)

    def _compile(self, layout: Layout) -> None:
        job, runner = self._job, self._job.runner
        try:
            program = runner.trace(layout)
            job.roster.call_all("on_compile", program)
            if job.agreement.error is None:
                program.compile(
                    halt_on=job.roster.watched("halt_on", program.metrics),
                    skip_on=job.roster.watched("skip_on", program.metrics),
                    unwatched=runner.unwatched,
                    expose_metrics=job.is_pushed,
                )
                runner.programs[layout] = program
                self._comment_on_programs()
        except Exception as error:
            job.agreement.fail(error)
        if job.saver.retentions and not (job.resumed or job.has_trained):
            job.agreement.request("save")  # only now, so that a wrong state leaves no checkpoint
        job.agree()

    def _comment_on_programs(self) -> None:
        programs = list(self._job.runner.programs.values())
        if len(programs) == 1 and not programs[0].traced.changes_state:
            warnings.warn(
                "The step function returns its state unchanged, so nothing is trained. "
                "Return the updated state.",
                stacklevel=2,
            )
        if len(programs) == _MANY_PROGRAMS:
            warnings.warn(
                f"The step has been compiled for {_MANY_PROGRAMS} shapes of batch, and each new "
                f"one recompiles it. The last two were ({programs[-2].layout.name}) and "
                f"({programs[-1].layout.name}). Pad batches to one shape, or to a few.",
                stacklevel=2,
            )

    def _inspect(self, block: Block) -> None:
        job = self._job
        drain(job)
        if self.must_pause:
            return
        for hook in job.planner.take_inspection(job.step + 1):
            if call := job.with_feed(lambda: job.runner.next_call(block)):
                job.roster.call(hook, "before_step", call)

    def _dispatch(self, block: Block, ready: int) -> None:
        """Starts as much of the current run as the block allows."""
        job = self._job
        runner, runs, now = job.runner, job.runs, job.agreement.now
        program = runner.programs[block.layout]
        if runs.open and runs.open.legs[0].program is not program:
            runs.close()
        first = runs.open.first if runs.open else runner.step + 1
        last = self._run_ends_at = job.planner.end_of_run(first, runner.step + 1, job.pace.length)
        count = min(ready, last - runner.step, program.most_steps)
        feeds = job.with_feed(lambda: runner.feeds(program, count))
        if feeds is None:
            return
        if runs.open is None:
            job.rewind_points.before_run(now, job.metrics)
        run = runs.add(runner.dispatch(block, count, feeds), now)
        job.has_trained = job.saver.unsaved = True
        if runner.step == last or self._is_long(run, now):
            runs.close()

    def _is_long(self, run: Dispatched, now: float) -> bool:
        if self._auto:
            return run.nbytes >= _AUTO_RUN_BYTES or now - run.began > self._job.pace.run_secs
        return run.nbytes >= _FIXED_RUN_BYTES

    def _timer_ends_in_newest_run(self) -> bool:
        """Then that run is waited for, so that a timed hook can have its state."""
        job = self._job
        if job.planner.next_deadline == math.inf:
            return False
        secs = job.runs.closed[0].steps * job.pace.step_secs
        if secs == math.inf and job.is_pushed:  # a first `advance` does not wait on a guess
            secs = 0.0
        return job.agreement.now + secs >= job.planner.next_deadline
