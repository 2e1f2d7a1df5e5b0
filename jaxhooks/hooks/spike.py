"""Catches a spike of the loss at any step, and explains it."""

import contextlib
import dataclasses
import functools
import time
from typing import TYPE_CHECKING, Any, Literal

from etils import epath

from jaxhooks import checks
from jaxhooks.checkpointing.failed_steps import (
    keep_failed_step,
    keep_report,
    kept_spikes,
    spike_folder,
)
from jaxhooks.cluster.peers import Peers
from jaxhooks.errors import ReplayError, SpikeError, summary_of
from jaxhooks.hooks.rollbacks import Rollbacks
from jaxhooks.hooks.spike_detector import Rise, SpikeDetector
from jaxhooks.log import logger
from jaxhooks.notices import notice
from jaxhooks.programs.tracing import StepCall
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.views import Program, Run
from jaxhooks.workdir import files

if TYPE_CHECKING:
    from jaxhooks.debug.spikes.explaining import Explainer

KEPT_STEPS = 3
_MOST_SPIKES = 1000  # in the hook's state


@dataclasses.dataclass(frozen=True)
class Spike:
    """One spike, and its cause as far as that was found. `str(spike)` is the report.

    Attributes:
        median: the metric's, in the 50 steps before.
        rows: those of the step's batch that caused it, the most to blame first, counted over all
            processes. Empty if the batch is not to blame.
        update: or else the earlier step whose update did.
        layers: the parameters whose gradients jumped, the most first. In a step that marks no
            gradients, the leaves of the state whose changes did.
        dataset_rows: where each of `rows` is in the arrays of `jh.epochs`, if the job reads those.
    """

    step: int
    value: float
    median: float
    rows: tuple[int, ...] = ()
    update: int | None = None
    layers: tuple[str, ...] = ()
    report: str = dataclasses.field(default="", repr=False)
    dataset_rows: tuple[int, ...] = ()

    def __str__(self) -> str:
        return self.report


class SpikeHook(Hook):
    """Acts when `metric` is over `factor` times its median of the last 50 steps.

    It sees every step. For each spike it replays the steps around it, to find the rows of the batch
    or the earlier update that caused it, and the line at which values first jump. The report goes
    to the log and to TensorBoard. The last three such steps are kept in the workdir, for
    `debug.load_failed_step`.

    It needs five steps of history, which its rollback clears, and suits losses that stay away from
    zero. A negative median must be exceeded by `factor - 1` times its magnitude. Of an array the
    greatest element counts. A gradient or a line's result has jumped if it is over three times its
    usual size.

    It finds rows by calling the step on mixtures of the batch's own: 22 calls for one among 256. It
    gives up after 64 calls, or a third of the rows if that is more. If the source gives other
    batches when it is read again, it names no cause. Nor does it if a NaN ends the job within a run
    or two: use `debug.replay` and `culprit_rows` then.

    Args:
        action: "report" leaves training as it is. "raise" raises a `SpikeError`. "stop" stops with
            the state that the step was given. "rollback" returns to the last checkpoint, and goes
            on with the batch after the spike.
        max_rollbacks: how many times a workdir's job may roll back. The next time it raises.
        time_limit: once explaining has taken this many seconds in one start, further spikes are
            only named. With 0 all are.

    Attributes:
        spikes: a `Spike` for each of the last 1,000, from the job's first start on. Consecutive
            steps count as one.

    Examples:
        >>> def step(count, batch):
        ...     return count + 1, {"loss": (batch**2).mean()}
        >>> batches = np.ones((80, 8))
        >>> batches[69, 5] = 100
        >>> hook = jh.SpikeHook()
        >>> result = jh.train(step, 0, list(batches), hooks=[hook])
        >>> [(spike.step, list(spike.rows)) for spike in hook.spikes]
        [(70, [5])]
    """

    def __init__(
        self,
        metric: str = "loss",
        factor: float = 10,
        action: Literal["report", "raise", "stop", "rollback"] = "report",
        *,
        max_rollbacks: int = 3,
        time_limit: float = 600,
    ) -> None:
        if not isinstance(metric, str):
            raise TypeError(f"metric must be the name of a metric, but is {metric!r}.")
        checks.one_of("action", action, ("report", "raise", "stop", "rollback"))
        self._metric = metric
        self._action = action
        self._detector = SpikeDetector(factor)
        self._rollbacks = Rollbacks(max_rollbacks, "spikes/rollbacks")
        self._time_limit = 0 if time_limit == 0 else checks.seconds("time_limit", time_limit)
        self.needs_workdir = action == "rollback"
        self.may_roll_back = self.needs_workdir
        self.looks_back = bool(self._time_limit)
        self.spikes: list[Spike] = []
        self._unexplained: list[Rise] = []
        self._high_at = -1  # the last step that was a spike

    def begin(self, ctx: Context) -> None:
        if ctx.population:
            raise ValueError(
                "SpikeHook follows one model, and this job has members. Leave it out. To look at a "
                "member's spike afterwards, use jh.debug.replay(..., member=i)."
            )
        self.schedule = self._rollbacks.begin(ctx) if self._action == "rollback" else None
        self._explainer: Explainer | None = None
        self._secs_left = self._time_limit

    def on_compile(self, ctx: Context, program: Program) -> None:
        checks.known_metrics(type(self).__name__, [self._metric], program.metrics)
        spec = program.metrics[self._metric]
        if spec.dtype.kind == "c" or not spec.size:
            raise TypeError(f"SpikeHook needs real numbers, but {self._metric!r} is {spec}.")

    def after_run(self, ctx: Context, run: Run) -> None:
        self._rollbacks.after_run(ctx, run)
        for rise in self._detector.find(run, self._metric):
            if self._action != "report":
                self._unexplained = [rise]
                ctx.request_halt(rise.step, rise.in_words(self._metric))
                return
            if rise.step != self._high_at + 1:
                self._note(ctx, rise)
            self._high_at = rise.step

    def at_pause(self, ctx: Context) -> None:
        if self._action == "rollback":
            ctx.request_save()
        while self._action == "report" and self._unexplained:
            spike = self._explain(ctx, self._unexplained.pop(0))
            self._announce(ctx, spike.step, spike.report)

    def on_halt(self, ctx: Context) -> None:
        if not ctx.halt.reason:
            return  # a state that is not finite, of which every hook is told
        spike = self._explain(ctx, self._unexplained.pop())
        report = spike.report
        if self._action == "rollback" and not (obstacle := self._rollbacks.roll_back(ctx)):
            self._detector.start_from([])  # the checkpoint's higher values would seem a spike
        elif self._action == "stop" and not (obstacle := self._stop(ctx, spike.step)):
            report += f"\nStopping with the state of step {ctx.step}."
        else:
            self._announce(ctx, ctx.step, report, is_logged=False)
            more = "" if self._action == "raise" else f"\n{obstacle}"
            raise SpikeError(report + more, spike.step)
        self._announce(ctx, ctx.step, report)

    def after_rewind(self, ctx: Context) -> None:
        self._detector.go_back_to(ctx.step)
        self._unexplained = [rise for rise in self._unexplained if rise.step <= ctx.step]
        if self._action == "report":
            self.spikes = [spike for spike in self.spikes if spike.step <= ctx.step]

    def close(self) -> None:
        """The job may have failed before their pause."""
        for rise in self._unexplained if self._action == "report" else ():
            notice("spike", f"{self._lead(rise)} The job has ended before that was explained.")

    def get_state(self) -> Any:
        return {
            "spikes": list(map(vars, self.spikes)),
            "unexplained": self._unexplained,
            "recent": [self._metric, self._detector.recent, self._high_at],
            "rollbacks": [self._rollbacks.count, self._rollbacks.last],
        }

    def set_state(self, saved: Any) -> None:
        self.spikes = [Spike(**fields) for fields in saved["spikes"]]
        self._unexplained = [Rise(*fields) for fields in saved["unexplained"]]
        metric, recent, self._high_at = saved["recent"]
        self._detector.start_from(recent if metric == self._metric else [])
        self._rollbacks.count, self._rollbacks.last = saved["rollbacks"]

    def _note(self, ctx: Context, rise: Rise) -> None:
        """Records a spike at once, since a NaN may end the job before the pause."""
        spike = Spike(*rise, report=self._lead(rise))
        self._add(spike)
        if self._secs_left > 0:
            self._unexplained.append(rise)
            ctx.pause_at(rise.step)  # a NaN may take the job back from later steps
            if ctx.is_chief:
                logger.info(
                    "Replaying to explain the spike to %g at step %d.", rise.value, rise.step
                )
        else:
            self._announce(ctx, rise.step, spike.report)

    def _add(self, spike: Spike) -> None:
        is_known = [each.step == spike.step and self._action != "rollback" for each in self.spikes]
        if any(is_known):
            self.spikes[is_known.index(True)] = spike
        else:
            self.spikes = [*self.spikes, spike][-_MOST_SPIKES:]

    def _lead(self, rise: Rise) -> str:
        return f"At step {rise.step} {rise.in_words(self._metric)}."

    def _explain(self, ctx: Context, rise: Rise) -> Spike:
        """Finds a spike's cause. A failure goes into the report, and never ends the job."""
        from jaxhooks.debug.spikes.explaining import Explainer, Explanation  # as few jobs need it

        found = Explanation("")
        began = time.monotonic()
        with contextlib.closing(Peers()) as peers:
            workdir = ctx.workdir if all(peers.exchange(ctx.owns_workdir)) else None
            if self._secs_left > 0:
                self._explainer = self._explainer or Explainer(self._metric)
                keep = functools.partial(self._keep, ctx, workdir)
                limits = rise.median, self._detector.threshold(rise.median)
                try:
                    found = self._explainer.explain(ctx, rise.step, *limits, keep, self._secs_left)
                except ReplayError as error:
                    found = Explanation(f"Its cause is unknown, because {error}.")
                except Exception as error:
                    found = Explanation(f"The search for its cause failed: {summary_of(error)}")
                self._secs_left -= max(peers.exchange(time.monotonic() - began))
                if self._secs_left <= 0:
                    last = "\nThat has used up time_limit, so further spikes are only named."
                    found = dataclasses.replace(found, text=found.text + last)
        report = "\n".join(filter(None, [self._lead(rise), found.text]))
        if workdir and ctx.is_chief and files.exists(workdir / spike_folder(rise.step)):
            keep_report(workdir, report, spike_folder(rise.step))
        spike = Spike(*rise, found.rows, found.update, found.layers, report, found.dataset_rows)
        self._add(spike)
        return spike

    def _keep(self, ctx: Context, workdir: epath.Path | None, call: StepCall) -> str:
        """Makes room first, so that the disk never has more than `KEPT_STEPS`."""
        if workdir and ctx.is_chief:
            with contextlib.suppress(OSError):  # keeping it meets the same fault, and says so
                order = {spike.step: place for place, spike in enumerate(self.spikes)}
                others = sorted(
                    set(kept_spikes(workdir)) - {call.step}, key=lambda s: order.get(s, -1)
                )
                for step in others[: 1 - KEPT_STEPS]:
                    files.remove(workdir / spike_folder(step))
        return keep_failed_step(workdir, call, ctx.constants, spike_folder(call.step))

    def _stop(self, ctx: Context, step: int) -> str | None:
        try:
            ctx.rewind()
        except ReplayError as error:
            return f"Training cannot stop before step {step}, because {error}."
        ctx.request_stop("spike")
        return None

    def _announce(self, ctx: Context, step: int, report: str, *, is_logged: bool = True) -> None:
        ctx.writer.text(step, {"spikes": "\n".join(f"    {x}" for x in report.splitlines())})
        if is_logged:
            notice("spike", report)
