"""Times a job at several run lengths, one after another, so that only one state is alive."""

import contextlib
import itertools
import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import click
import jax
import jax.numpy as jnp
import numpy as np

import jaxhooks as jh
from jaxhooks.data.epochs import Epochs
from jaxhooks.data.positions import Position
from jaxhooks.data.sources import Source
from jaxhooks.data.splitting import Splitting
from jaxhooks.hooks.defaults import checked_hooks
from jaxhooks.programs.metrics import flatten_metrics
from jaxhooks.programs.tracing import StepCall
from jaxhooks.training import mesh_of_job
from jaxhooks.trees import Skeleton

_KINDS = {
    "stepping": "dispatching and waiting for the device",
    "data": "waiting for data with the device idle",
    "hooks": "in hooks, partly while the device works",
    "saving": "saving",
}
_SCAN_BYTES = 64 << 20
_LONGEST_SCAN = 1024
_WARM_UP = 1 / 3  # of the time that is measured
_QUEUED = 16  # more can deadlock several CPU devices


class _Quiet(jh.ProgressBarHook):
    def after_run(self, ctx: jh.Context, run: jh.Run) -> None:
        pass


class _Mark(NamedTuple):
    time: float
    step: int
    examples: int
    spent: dict[Any, float]


class _Marks(jh.Hook):
    """Marks the ends of two runs, `seconds` apart, between which batches are made as they are used.

    Batches that were read ahead would count as free. So the loader waits while the step compiles,
    and a warm-up uses what it has made on its own meanwhile.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._examples = 0
        self._began, self._is_warm = 0.0, False
        self._may_read = threading.Event()
        self.marks: list[_Mark] = []

    def held_back(self, job: dict[str, Any]) -> dict[str, Any]:
        """`job`, with a loader that gives one batch and then waits for the first step."""
        if job.get("batches") is None or isinstance(job["batches"], Epochs):
            return job
        splitting = Splitting(mesh_of_job(job), job.get("batch_sharding"))
        source = Source(job["batches"], splitting)

        def batches(done: int) -> Iterator[Any]:
            with contextlib.closing(source.open(Position(done))) as reader:
                rest = itertools.islice(reader.iterator, reader.skip, None)
                yield from itertools.islice(rest, 1)
                self._may_read.wait()
                yield from rest

        return job | {"batches": batches}

    def begin(self, ctx: jh.Context) -> None:
        ctx.pause_before(1)

    def before_step(self, ctx: jh.Context, call: StepCall) -> None:
        self._began = ctx.now()
        self._may_read.set()

    def after_run(self, ctx: jh.Context, run: jh.Run) -> None:
        self._examples += run.examples
        # Only once a later mark is at hand, so that a short job is timed too.
        if self.marks and not self._is_warm:
            self._is_warm = self.marks[-1].time - self._began >= self._seconds * _WARM_UP
            if self._is_warm:
                del self.marks[:-1]
        self.marks[1:] = [_Mark(ctx.now(), ctx.step, self._examples, ctx.activity.seconds())]
        if self._is_warm and self.marks[-1].time - self.marks[0].time >= self._seconds:
            ctx.request_stop()

    def close(self) -> None:
        self._may_read.set()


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
        watch = _Marks(seconds)
        reason = _train(watch.held_back(make_job()), watch, length)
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


def bare_rates(call: StepCall, seconds: float) -> dict[str, float]:
    """Steps a second on a copy of the state, with the batch and keywords of `call` repeated."""
    skeleton, state = Skeleton.split(call.state)
    others, keywords = Skeleton.split(call.keywords)

    def step(state: Any, batch: Any, keywords: Any) -> Any:
        new, metrics = call.fn(skeleton.fill(state), batch, **others.fill(keywords))
        return Skeleton.split(new)[1], flatten_metrics(metrics)

    def scan(state: Any, batches: Any, keywords: Any) -> Any:
        return jax.lax.scan(lambda s, b: step(s, b, keywords), state, batches, length)

    def dispatch(state: Any) -> Any:
        for _ in range(_QUEUED):
            state, _ = jitted(state, call.batch, keywords)
        return state

    def by_hand(state: Any) -> Any:
        state, metrics = jitted(state, on_host, keywords)
        np.asarray(metrics.get("loss", 0))
        return state

    def rate(advance: Callable[[Any], Any], steps: int) -> float:
        current = jax.block_until_ready(advance(advance(jax.tree.map(jnp.copy, state))))
        began, done = time.perf_counter(), 0
        while not done or time.perf_counter() - began < seconds:
            current, done = jax.block_until_ready(advance(current)), done + steps
        return done / (time.perf_counter() - began)

    with jax.set_mesh(call.mesh):
        jitted, scanned = jax.jit(step, donate_argnums=0), jax.jit(scan, donate_argnums=0)
        on_host = jax.device_get(call.batch)
        rates = {"loop that reads the loss": rate(by_hand, 1)}
        rates["plain dispatch, data resident"] = plain = rate(dispatch, _QUEUED)
        fitting = _SCAN_BYTES // max(1, sum(leaf.nbytes for leaf in jax.tree.leaves(call.batch)))
        length = max(2, min(fitting, _LONGEST_SCAN, math.ceil(plain * seconds / 10)))
        batches = jax.tree.map(lambda x: jnp.broadcast_to(x, (length, *x.shape)), call.batch)
        rates["one scan, data resident"] = rate(lambda s: scanned(s, batches, keywords)[0], length)
    return rates
