"""`diff`: where two jobs first part."""

import contextlib
import linecache
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxhooks import checks
from jaxhooks.debug.nan.origin import NoOrigin
from jaxhooks.debug.nan.tape import Operation
from jaxhooks.debug.past.comparing import Unequal, named_leaves, unequal_leaves, unequal_steps
from jaxhooks.debug.past.lines import Line, line_of, parting_operations
from jaxhooks.debug.past.rerunning import Guide, JobToReplay, ReplayedJob
from jaxhooks.devices.transfers import moving_data, to_devices
from jaxhooks.engine.journal import Journal
from jaxhooks.hooks.progress_bar import ProgressBarHook
from jaxhooks.log import logger
from jaxhooks.patterns import LeafChoice, Patterns
from jaxhooks.programs.tracing import StepCall
from jaxhooks.protocol.views import Run
from jaxhooks.trees import Skeleton, slash_name, spec_of

_LONGEST_STRIDE = 16_384
_DRIFT = "small differences have added up"
_SKIPPING = "look at their NanTensorHooks: the two jobs' hooks skip updates for different metrics"
_ROUNDING = (
    "the compiler has rounded them differently, as it may for other devices, fuse= or "
    "compiler_options=. To allow that, give rtol="
)


@dataclass(frozen=True)
class Difference:
    """The first difference between two jobs. `str` of it is a report.

    Attributes:
        step: 0 for the initial state.
        leaf: such as `state['w']`, `batch['image']`, `key` or `metrics['loss']`, by job a's names.
        cause: what differs: the "initial state", the step's "batch" or "keywords", or what the
            "step" makes of the same arguments.
        lines: for a step, the `(file, line)` in each job at which their values part, if found.
    """

    step: int
    leaf: str
    cause: Literal["initial state", "batch", "keywords", "step"]
    lines: tuple[Line | None, Line | None] | None = None
    report: str = field(default="", repr=False)

    def __str__(self) -> str:
        return self.report


def diff(
    job_a: Mapping[str, Any],
    job_b: Mapping[str, Any],
    steps: int = 1000,
    rtol: float = 0,
    *,
    ignore: Patterns = (),
) -> Difference | None:
    """Trains two jobs side by side, and returns their first difference, or None if they agree.

    It compares the metrics that both have at every step, and their states at growing strides. It
    then bisects the stride in which they part. Neither job reads or writes its workdir, and of
    the hooks only what they feed and guard is used.

    The strides double up to 16,384 steps, so it misses a difference that reaches no metric and is
    gone by the end of one. The line that it blames is that of the first operation whose result the
    other job never computes and that leads to the difference, so a reordering or a renaming is not
    blamed.

    Args:
        job_a: a dict of `train`'s arguments.
        job_b: the same for the other job.
        steps: the last step to compare, unless the jobs stop before.
        rtol: a leaf differs if the norm of the difference is more than this share of its own.
            Whole numbers in the state and the batch must be equal in any case.
        ignore: leaves and metrics to leave out: regular expressions, searched for in names such as
            `state/opt_state/0/mu/w` and `metrics/loss`, or a function from a name to a bool.

    Examples:
        >>> def job(limit):
        ...     def step(count, batch):
        ...         return jnp.minimum(count + 1, limit), {"loss": 0.0}
        ...
        ...     return {"step_fn": step, "state": 0, "batches": None}
        >>> jh.debug.diff(job(100), job(37), steps=50).step
        38
    """
    checks.whole_number("steps", steps)
    if isinstance(rtol, bool) or not isinstance(rtol, numbers.Real) or not 0 <= float(rtol) < 1:
        raise ValueError(f"rtol must be at least 0 and below 1, such as 1e-4, but is {rtol!r}.")
    choice = LeafChoice("ignore", ignore)
    originals = [_job_to_replay(job, name) for job, name in ((job_a, "job_a"), (job_b, "job_b"))]
    if isinstance(originals[0].batches, Iterator) and originals[0].batches is originals[1].batches:
        raise ValueError(
            "Both jobs have the same iterator as their batches, so each would get every other "
            "batch. Give each its own, or a list."
        )
    last = min(steps, *(original.settings.steps or steps for original in originals))
    with contextlib.ExitStack() as stack:
        sides = [
            _Side(original, stack, shows_progress=original is originals[0])
            for original in originals
        ]
        return _Comparison(sides, float(rtol), choice).first_difference(last)
    raise AssertionError("A job has stopped, and its session has not said why.")


def _job_to_replay(job: object, name: str) -> JobToReplay:
    if not isinstance(job, Mapping):
        raise TypeError(
            f"{name} must be a dict of jh.train's arguments, but is {job!r:.80}. Write "
            "dict(step_fn=step, state=init, batches=data)."
        )
    return JobToReplay(job, name)


class _Side:
    """One of the jobs, with its metrics since they were last compared."""

    def __init__(
        self, original: JobToReplay, stack: contextlib.ExitStack, *, shows_progress: bool
    ) -> None:
        self._runs: list[Run] = []
        guide = Guide(original.settings.hooks, Journal(), self._runs.append, halts=False)
        self.guide, hooks = guide, [ProgressBarHook()] * shows_progress
        self.replayed: ReplayedJob = stack.enter_context(
            original.started(original.fork, guide, hooks)
        )

    def take_metrics(self) -> dict[str, np.ndarray]:
        """Those that every run has in one shape."""
        runs, self._runs[:] = [run.metrics for run in self._runs], []
        forms = [{(name, rows.shape[1:]) for name, rows in run.items()} for run in runs]
        names = {name for name, _ in set.intersection(*forms)} if runs else set()
        return {n: np.concatenate([run[n] for run in runs]) for n in sorted(names)}


class _Comparison:
    def __init__(self, sides: Sequence[_Side], rtol: float, ignore: LeafChoice) -> None:
        self._sides, self._jobs = sides, [side.replayed for side in sides]
        self._rtol, self._ignore = rtol, ignore
        self._ignored: set[tuple[str, str]] = set()

    def first_difference(self, last: int) -> Difference | None:
        a, b = self._jobs
        if a.step != b.step:
            raise ValueError(
                f"The jobs start from the steps {a.step} and {b.step}. Fork them alike."
            )
        self._choose_ignored()
        if unequal := next(self._unequal_states(), None):
            return _difference(a.step, "initial state", unequal)
        stride = 1
        a.job.expect(last)
        while (good := a.step) < last:
            end = min(
                last,
                good + stride,
                *(good + replayed.job.timeline.pin() for replayed in self._jobs),
            )
            a_has_more, b_has_more = (replayed.train_to(end) for replayed in self._jobs)
            end = min(a.step, b.step)
            odd_step, odd_metrics = self._first_unequal_metrics(good, end)
            if odd_metrics or a.step != b.step or any(self._unequal_states()):
                return self._bisect(good, odd_step or end + (a.step != b.step), odd_metrics)
            if not (a_has_more and b_has_more):
                break
            stride = min(2 * stride, _LONGEST_STRIDE)
        if a.job.is_chief:
            logger.info("The jobs agree up to step %d.", a.step)
        return None

    def _choose_ignored(self) -> None:
        names: list[tuple[str, str]] = []
        for replayed in self._jobs:
            names += [("state", name) for name in named_leaves("", replayed.job.state())]
            if replayed.next_call():
                [program] = replayed.job.runner.programs.ready.values()
                names += [("metrics", name) for name in program.traced.metrics]
        self._ignored = set(self._ignore.among(dict.fromkeys(names), "leaf or metric"))

    def _unequal_states(self) -> Iterator[Unequal]:
        trees = (named_leaves("state", replayed.job.runner.state()) for replayed in self._jobs)
        a, b = ({k: v for k, v in t.items() if ("state", k) not in self._ignored} for t in trees)
        return unequal_leaves(a, b, self._rtol)

    def _first_unequal_metrics(self, good: int, end: int) -> tuple[int | None, dict[str, Unequal]]:
        a, b = (side.take_metrics() for side in self._sides)
        names = [name for name in a if name in b and ("metrics", name) not in self._ignored]
        odd = {n: unequal_steps(a[n][: end - good], b[n][: end - good], self._rtol) for n in names}
        if not any(steps.any() for steps in odd.values()):
            return None, {}
        row = min(int(steps.argmax()) for steps in odd.values() if steps.any())
        names = [name for name in names if odd[name][row]]
        a_row, b_row = ({n: (f"metrics[{n!r}]", each[n][row]) for n in names} for each in (a, b))
        return good + row + 1, dict(zip(names, unequal_leaves(a_row, b_row, 0), strict=True))

    def _bisect(self, good: int, bad: int, odd_metrics: dict[str, Unequal]) -> Difference:
        """The states are alike after `good`. Something differs at `bad`, or a job has ended."""
        while bad - good > 1:
            self._go_to(middle := (good + bad) // 2)
            if any(self._unequal_states()):
                bad, odd_metrics = middle, {}
            else:
                self._go_to(good := middle, for_good=True)
        if ended := [name for name, t in zip("ab", self._jobs, strict=True) if t.step < bad]:
            ends = Unequal(("batch", "batch"), f"the batches of job {ended[0]} have ended")
            return _difference(bad, "batch", ends)
        self._go_to(bad)
        leaves = [*self._unequal_states()]
        self._go_to(good)
        calls = [replayed.revisited_call() for replayed in self._jobs]
        return self._unequal_arguments(calls) or self._blame_step(calls, leaves, odd_metrics)

    def _go_to(self, step: int, *, for_good: bool = False) -> None:
        for replayed in self._jobs:
            replayed.revisit(step, for_good=for_good)

    def _unequal_arguments(self, calls: Sequence[StepCall]) -> Difference | None:
        """Only what both steps get counts, since a refactoring may rename or add an argument."""
        batches = [named_leaves("batch", call.batch) for call in calls]
        keywords = [
            {
                f"{k}/{n}": x
                for k, tree in call.keywords.items()
                for n, x in named_leaves(k, tree).items()
            }
            for call in calls
        ]
        causes: list[Any] = ["batch", "keywords"]
        for cause, (a, b) in zip(causes, (batches, keywords), strict=True):
            a, b = ({key: each[key] for key in a if key in b} for each in (a, b))
            if unequal := next(unequal_leaves(a, b, self._rtol), None):
                return _difference(calls[0].step, cause, unequal)
        return None

    def _blame_step(
        self, calls: Sequence[StepCall], leaves: list[Unequal], metrics: dict[str, Unequal]
    ) -> Difference:
        if not (everything := [*leaves, *metrics.values()]):
            notice = "Replayed, they agree, so at least one is not reproducible"
            return _difference(calls[0].step, "step", Unequal(("state", "state"), notice))
        found = _difference(calls[0].step, "step", everything[0])
        lines = [found.report]
        if others := [each.names[0] for each in everything[1:]]:
            lines.append(f"These differ too: {', '.join(others[:3])}")
            lines[-1] += f" and {len(others) - 3} more." if others[3:] else "."
        names = [
            [*(leaf.names[side] for leaf in leaves), *(f"the metric {n!r}" for n in metrics)]
            for side in (0, 1)
        ]
        try:
            operations = parting_operations(self._on_one_state(calls), names, self._rtol)
        except NoOrigin as error:
            return replace(found, report="\n".join([*lines, f"The line is unknown: {error}."]))
        if not any(operations):
            a_skips, b_skips = (set(side.guide.skip_on) for side in self._sides)
            why = _SKIPPING if a_skips != b_skips else _DRIFT if self._rtol else _ROUNDING
            lines.append(f"Run one operation at a time on the same state they agree, so {why}.")
            return replace(found, report="\n".join(lines))
        a, b = map(line_of, operations)
        lines += ["", "Their values part here:"]
        for name, operation, line in zip("ab", operations, (a, b), strict=True):
            lines += ["", *_in_words(name, operation, line)]
        if calls[0].mesh.size != calls[1].mesh.size and not self._rtol:
            lines += [
                "",
                "Another number of devices rounds differently. To allow that, give rtol=.",
            ]
        return replace(found, lines=(a, b), report="\n".join(lines))

    def _on_one_state(self, calls: Sequence[StepCall]) -> list[StepCall]:
        """So that what was within `rtol` before the step is not blamed on one of its lines."""
        if not self._rtol:
            return list(calls)
        theirs, (skeleton, leaves) = (
            named_leaves("", calls[0].state),
            Skeleton.split(calls[1].state),
        )
        with moving_data():
            for index, (path, own) in enumerate(zip(skeleton.traced_paths, leaves, strict=True)):
                is_exact = not jnp.issubdtype(own.dtype, jnp.inexact)  # so it is equal already
                if not is_exact and ("state", key := slash_name(path)) not in self._ignored:
                    placed = jax.device_put(theirs[key][1].astype(own.dtype), own.sharding)
                    leaves[index] = to_devices(placed, spec_of(own, own.sharding))
        return [calls[0], replace(calls[1], state=skeleton.fill(leaves))]


def _difference(step: int, cause: Any, unequal: Unequal) -> Difference:
    leads = {
        "initial state": "The jobs start from different states",
        "batch": f"The jobs get different batches at step {step}",
        "keywords": f"The jobs' steps get different keywords at step {step}",
        "step": f"The jobs first differ at step {step}",
    }
    leaf = unequal.names[0]
    return Difference(step, leaf, cause, report=f"{leads[cause]}, in {leaf}: {unequal.how}.")


def _in_words(job: str, operation: Operation | None, line: Line | None) -> list[str]:
    if operation is None:
        return [f"  {job}  computes nothing there"]
    site, where = operation.site, "{}:{}".format(*line) if line else "(no source)"
    facts = [operation.name, site.module() and f"in {site.module()}"]
    facts += ["in the backward pass"] * site.is_under("transpose")
    source = [f"       {linecache.getline(*line).strip()}"] if line else []
    return [f"  {job}  {where}", *source, f"     {' '.join(filter(None, facts))}"]
