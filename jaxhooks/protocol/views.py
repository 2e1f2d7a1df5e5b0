"""The read-only views that hooks get, and the stopwatch behind that of the activity."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxhooks.programs.program import ProgramCache
from jaxhooks.programs.strategies import Strategy
from jaxhooks.programs.tracing import StepCall, TracedStep

_MOST_NAMES = 5
ActivityKind = Literal["starting", "compiling", "stepping", "data", "saving", "hooks", "caller"]


@dataclass(frozen=True, slots=True)
class Run:
    """Consecutive steps that the device has finished.

    Attributes:
        steps: their numbers.
        metrics: host arrays, with a row a step.
        due: those of `steps` that the hook's schedule picks. `at_end` adds the job's last step
            if it is known to be the last by now; `Hook.end` is the sure place to finish.
        skipped: those of `steps` whose update was dropped because of a hook's `skip_on`.
        examples: the rows of their batches, over all processes.
        finished_at: about when the device finished them. `ctx.now()` can be a run later.
        batch_sizes: the rows of each step's batch, over all processes.
    """

    steps: np.ndarray
    metrics: Mapping[str, np.ndarray]
    due: np.ndarray
    skipped: np.ndarray
    examples: int
    finished_at: float
    batch_sizes: tuple[int, ...] = ()


class Program:
    """The step, traced for one shape of batch."""

    __slots__ = ("_cache", "_members", "_strategy", "_traced")

    def __init__(
        self, traced: TracedStep, strategy: Strategy, cache: ProgramCache, members: int = 0
    ) -> None:
        self._traced, self._strategy, self._cache, self._members = traced, strategy, cache, members

    @property
    def metrics(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and dtype of each metric, by name."""
        return {
            name: spec.update(shape=(self._members, *spec.shape[1:])) if self._members else spec
            for name, spec in self._traced.metrics.items()
        }

    @property
    def call(self) -> StepCall:
        """The step, with a `ShapeDtypeStruct` in the place of each array."""
        return self._traced.abstract_call()

    @property
    def batch_types(self) -> str:
        """In words, such as `batch['x']: float32[32,4]`."""
        return self._traced.layout.name

    @property
    def batch_size(self) -> int:
        """Over all processes. 0 if the batch has no rows."""
        return self._traced.layout.rows

    @property
    def jaxpr(self) -> ClosedJaxpr:
        """The operations of one step."""
        return self._traced.jaxpr

    @property
    def fused(self) -> bool:
        """Whether many steps share a dispatch."""
        return self._strategy.is_fused

    @property
    def lowered(self) -> jax.stages.Lowered | None:
        """JAX's stage. None until every hook's `on_compile` has returned."""
        return self._cache.lowered.get(self._traced.layout)

    @property
    def compiled(self) -> jax.stages.Compiled | None:
        """JAX's stage. None until the compiler has finished."""
        return self._cache.compiled.get(self._traced.layout)


@dataclass(frozen=True)
class Halt:
    """The step at which training halted, and one of three causes.

    Attributes:
        metrics: the `halt_on` metrics that are not finite at this step, with their values.
        leaves: the leaves that a save or the stop found not finite, such as `state['w']`. They may
            have been so for some steps.
        reason: what a hook gave `ctx.request_halt`.
        mismatch: after `ctx.rewind`, how the replay differed from the first time, if it did.
        member: in a population, the one that has failed. The others are at `ctx.step` by now.
    """

    step: int
    metrics: Mapping[str, Any] = field(default_factory=dict)
    leaves: tuple[str, ...] = ()
    reason: str = ""
    mismatch: str = ""
    member: int | None = None

    def __str__(self) -> str:
        causes = [f"the metric {name!r} is {value}" for name, value in self.metrics.items()]
        if self.leaves:
            named = ", ".join(self.leaves[:_MOST_NAMES])
            if len(self.leaves) > _MOST_NAMES:
                named += f" and {len(self.leaves) - _MOST_NAMES} more leaves"
            causes.append(f"NaN or infinity was found in {named}")
        return f"At step {self.step} {self.reason or ' and '.join(causes)}."


class Stopwatch:
    """Splits wall time by kind. Only the training thread switches it."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.kind: ActivityKind = "starting"
        self.detail = "restoring and placing the state"
        self._clock = clock
        self._since = clock()
        self._seconds: dict[ActivityKind, float] = dict.fromkeys(get_args(ActivityKind), 0.0)
        self._outer: list[tuple[ActivityKind, str]] = []

    def seconds(self) -> dict[ActivityKind, float]:
        seconds = dict(self._seconds)
        seconds[self.kind] += self._clock() - self._since
        return seconds

    def switch(self, kind: ActivityKind, detail: str) -> None:
        if kind != self.kind:
            now = self._clock()
            self._seconds[self.kind] += now - self._since
            self.kind, self._since = kind, now
        self.detail = detail

    def __call__(self, kind: ActivityKind, detail: str) -> Self:
        """Switches for the length of a `with` block."""
        self._outer.append((self.kind, self.detail))
        self.switch(kind, detail)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.switch(*self._outer.pop())


class Activity:
    """What the training thread is doing, and where its time has gone. Any thread may read it."""

    __slots__ = ("_stopwatch",)

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch

    @property
    def kind(self) -> ActivityKind:
        """What it does now. Waiting for a batch is "data" only if the device is idle."""
        return self._stopwatch.kind

    @property
    def detail(self) -> str:
        """The same in words, such as "EvalHook.at_pause"."""
        return self._stopwatch.detail

    def seconds(self) -> dict[ActivityKind, float]:
        """The time spent on each kind since this start."""
        return self._stopwatch.seconds()
