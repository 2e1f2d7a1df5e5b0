"""Times a job at several run lengths, one after another, so that only one state is alive."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import click

import jaxhooks as jh
from jaxhooks.cli.bench.bare import bare_rates
from jaxhooks.hooks.defaults import checked_hooks
from jaxhooks.programs.signature import StepCall

_KINDS = {
    "stepping": "dispatching and waiting for the device",
    "data": "waiting for data with the device idle",
    "hooks": "in hooks, partly while the device works",
    "saving": "saving",
}


class _Quiet(jh.ProgressBarHook):
    def after_run(self, ctx: jh.Context, run: jh.Run) -> None:
        pass


class _Mark(NamedTuple):
    time: float
    step: int
    examples: int
    spent: dict[Any, float]


class _Stopwatch(jh.Hook):
    """Marks the end of the first run, which also compiles, and the end of the last."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._examples = 0
        self.marks: list[_Mark] = []

    def after_run(self, ctx: jh.Context, run: jh.Run) -> None:
        self._examples += run.examples
        self.marks[1:] = [_Mark(ctx.now(), ctx.step, self._examples, ctx.activity.seconds())]
        if self.marks[-1].time - self.marks[0].time >= self._seconds:
            ctx.request_stop()


class _Bare(jh.Hook):
    schedule = jh.Schedule(every_steps=1)

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.rates: dict[str, float] = {}

    def before_step(self, ctx: jh.Context, call: StepCall) -> None:
        self.rates = bare_rates(call, self._seconds)
        ctx.request_stop()


def report(
    make_job: Callable[[], dict[str, Any]], lengths: Sequence[int], seconds: float
) -> Iterator[str]:
    bare = _Bare(seconds)
    _train(make_job(), bare, "auto")
    limit = max(bare.rates.values())
    yield f"{'':32}{'steps/s':>10}{'time over the limit':>22}"
    for name, rate in bare.rates.items():
        yield _row(name, rate, limit)

    for length in (*lengths, "auto"):
        watch = _Stopwatch(seconds)
        reason = _train(make_job(), watch, length)
        if len(watch.marks) < 2:
            fix = "Give it more batches" if reason == "data" else "Leave out the hook that stops it"
            raise click.ClickException(
                f"With steps_per_run={length} the job ended within its first run, which leaves "
                f"nothing to time. {fix}."
            )
        first, last = watch.marks
        secs = last.time - first.time
        yield _row(f"jaxhooks, steps_per_run={length}", (last.step - first.step) / secs, limit)

    yield f"\nWith auto, {(last.examples - first.examples) / secs:,.0f} examples/s. Its time:"
    for kind, words in _KINDS.items():
        yield f"  {(last.spent[kind] - first.spent[kind]) / secs:6.1%}  {words}"
    starting, compiling = last.spent["starting"], last.spent["compiling"]
    yield f"Before that, {starting:.1f} s to start and {compiling:.1f} s to compile."


def _train(job: dict[str, Any], hook: jh.Hook, steps_per_run: object) -> str:
    """Trains `job` with `hook` until it stops, and gives the reason."""
    with tempfile.TemporaryDirectory(prefix="jaxhooks-bench-") as workdir:
        hooks = [*checked_hooks(job.get("hooks", ())), _Quiet(), hook]
        job.update(steps=None, workdir=workdir, writers=(), hooks=hooks)
        job.update(steps_per_run=steps_per_run)
        return jh.train(**job).stop_reason


def _row(name: str, rate: float, limit: float) -> str:
    decimals = max(0, 2 - math.floor(math.log10(rate)))
    return f"{name:32}{rate:>10,.{decimals}f}{limit / rate:>22.2f}"
