"""Ways to run a workload's step in JAX. Each keeps its state from one round to the next."""

import abc
import functools
import itertools
import logging
import math
import queue
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxhooks as jh
from benchmarks.workloads import Workload


class Contender(abc.ABC):
    state: Any = None

    @abc.abstractmethod
    def train(self, passes: int) -> None:
        """Returns when the device has finished that many passes over the batches."""

    def finish(self) -> None:  # noqa: B027
        pass

    def seconds(self, passes: int) -> float:
        began = time.perf_counter()
        self.train(passes)
        return time.perf_counter() - began

    def timer(self, work: Workload, round_secs: float) -> Callable[[], float]:
        """A function that trains for about that long, and gives the seconds a step."""
        self.train(1)
        passes = max(1, round(round_secs / self.seconds(1)))
        return lambda: self.seconds(passes) / (passes * work.count)


def _put(tree: Any, mesh: Mesh, *axes: str | None) -> Any:
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec(*axes)))


class Scan(Contender):
    """One on-device scan over resident data."""

    def __init__(self, work: Workload, mesh: Mesh) -> None:
        self.state = _put(work.state, mesh)
        self._data = functools.cache(
            lambda passes: _put(
                tuple(np.concatenate([a] * passes) for a in work.arrays), mesh, None, "data"
            )
        )
        # Passing that many leaves costs several steps, so a whole round must be one scan.
        self._at_once = len(jax.tree.leaves(work.state)) >= 1000
        self._scan = jax.jit(lambda s, data: jax.lax.scan(work.step, s, data), donate_argnums=0)

    def train(self, passes: int) -> None:
        for length in [passes] if self._at_once else [1] * passes:
            self.state, metrics = self._scan(self.state, self._data(length))
        jax.block_until_ready(metrics)


class Dispatch(Contender):
    """A jitted step called on resident data, with nothing read."""

    def __init__(self, work: Workload, mesh: Mesh) -> None:
        self.state, self._batches = _put(work.state, mesh), _put(work.batches, mesh, "data")
        self._step = jax.jit(work.step, donate_argnums=0)
        # Several CPU devices deadlock if dozens of steps are queued.
        self._throttled = mesh.size > 1 and jax.default_backend() == "cpu"

    def train(self, passes: int) -> None:
        earlier = None
        for number, batch in enumerate(self._batches * passes):
            self.state, metrics = self._step(self.state, batch)
            if self._throttled and number % 8 == 0:
                _, earlier = jax.block_until_ready(earlier), metrics
        jax.block_until_ready(metrics)


class HandLoop(Contender):
    """What people write: host batches, the loss checked at each step, a log line now and then."""

    def __init__(self, work: Workload, mesh: Mesh) -> None:
        self.state, self._batches = _put(work.state, mesh), work.batches
        shardings = None, NamedSharding(mesh, PartitionSpec("data"))
        self._step = jax.jit(work.step, donate_argnums=0, in_shardings=shardings)

    def train(self, passes: int) -> None:
        for number, batch in enumerate(self._batches * passes):
            self.state, metrics = self._step(self.state, batch)
            loss = float(metrics["loss"])
            if not math.isfinite(loss):
                raise FloatingPointError(loss)
            if number % 100 == 0:
                logging.getLogger(__name__).info("step %d: loss = %g", number, loss)


class RoundClock:
    """Stands still between rounds, so that timed hooks fire as often as in a job by itself."""

    def __init__(self) -> None:
        self._stopped_at: float | None = None
        self._stopped_for = 0.0

    def __call__(self) -> float:
        return (self._stopped_at or time.monotonic()) - self._stopped_for

    def __enter__(self) -> None:
        self._stopped_for += time.monotonic() - (self._stopped_at or time.monotonic())
        self._stopped_at = None

    def __exit__(self, *_: object) -> None:
        self._stopped_at = time.monotonic()


class Train(Contender, jh.Hook):
    """One `jh.train` with a workdir and all default hooks, held at a pause between rounds.

    Its batches come from an iterator, unless others are given. It reads ahead during a pause, so
    rounds must be long beside three blocks for that head start not to count.
    """

    def __init__(
        self,
        work: Workload,
        mesh: Mesh,
        batches: Any = None,
        hooks: Iterable[jh.Hook] = (),
        **settings: Any,
    ) -> None:
        self._count, self._clock = work.count, RoundClock()
        self._orders: queue.Queue[int] = queue.Queue()
        self._reports: queue.Queue[BaseException | None] = queue.Queue()

        def endless(done: int) -> Iterable[Any]:
            return itertools.islice(itertools.cycle(work.batches), done % work.count, None)

        def job() -> None:
            try:
                with tempfile.TemporaryDirectory() as workdir:
                    given = {"workdir": workdir, "mesh": mesh, "clock": self._clock} | settings
                    jh.train(
                        work.step, work.state, batches or endless, hooks=[*hooks, self], **given
                    )
            except BaseException as error:
                self._reports.put(error)

        self._thread = threading.Thread(target=job, daemon=True)
        self._thread.start()

    def begin(self, ctx: jh.Context) -> None:
        self._await_order(ctx)

    def at_pause(self, ctx: jh.Context) -> None:
        self.state = ctx.state
        self._reports.put(None)
        self._await_order(ctx)

    def _await_order(self, ctx: jh.Context) -> None:
        if passes := self._orders.get():
            ctx.pause_at(ctx.step + passes * self._count)
        else:
            ctx.request_stop()

    def train(self, passes: int) -> None:
        with self._clock:
            self._orders.put(passes)
            if error := self._reports.get():
                raise error

    def finish(self) -> None:
        self._orders.put(0)
        self._thread.join()


class Advance(Contender):
    """`jh.Loop` with a workdir and all default hooks."""

    def __init__(self, work: Workload, mesh: Mesh) -> None:
        self._batches, self._clock = work.batches, RoundClock()
        self._workdir = tempfile.TemporaryDirectory()
        self._loop = jh.Loop(
            work.step, work.state, workdir=self._workdir.name, mesh=mesh, clock=self._clock
        ).__enter__()

    def train(self, passes: int) -> None:
        with self._clock:
            for batch in self._batches * passes:
                metrics = self._loop.advance(batch)
            jax.block_until_ready(metrics)
        self.state = self._loop.state

    def finish(self) -> None:
        self._loop.__exit__(None, None, None)
        self._workdir.cleanup()
