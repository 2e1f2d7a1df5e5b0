"""Guards against NaN and infinity: names their origin, and stops, skips or rolls back."""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from jaxhooks import checks
from jaxhooks.errors import NanLossDuringTrainingError
from jaxhooks.hooks.rollbacks import Rollbacks
from jaxhooks.jaxprs.cost import working_bytes
from jaxhooks.notices import notice
from jaxhooks.patterns import LeafChoice, Patterns
from jaxhooks.population.members import label
from jaxhooks.population.parentage import Parentage
from jaxhooks.protocol.hook import Context, Hook, state_as_values
from jaxhooks.protocol.views import Program, Run
from jaxhooks.trees import PyTree, Skeleton, slash_name

if TYPE_CHECKING:
    from jaxhooks.debug.nan.diagnosis import Findings

_MOST_ORIGINS = 3  # of a population's members
_SEARCH_SECS = 600
_PLACE = ("operation", "file", "line", "module", "phase", "leaf")  # the fields of an origin


class NanTensorHook(Hook):
    """Acts at the first step where one of `metrics`, or the state, is NaN or infinite.

    In a population that member is retired, and the origin is looked for in the first three.
    Those with the same origin share one report.

    `metrics=()` watches only the state. With "stop" the replay has no time limit. Ctrl-C ends a
    replay or a search. A replay compares the checksums of batches that it reads again, and the
    metrics of the last three runs, and the report names the first difference.

    A job that may roll back keeps its `every_secs` timers through a resume, or it might never reach
    a save. A change of the state in a hook's `begin` is saved, and no rollback undoes it. With no
    workdir it gets a temporary one, and saves there at the start and every 600 s.

    Args:
        metrics: The metrics to watch; `"loss"` if none are named.
        action: `"raise"` a `NanLossDuringTrainingError` that names the origin; `"stop"` with the
            last good state; `"skip"` that update; or `"rollback"` to the last checkpoint, and go on
            with the batch after the bad one.
        ignore: Leaves of the state that may become NaN or infinite: one or more regular
            expressions, searched for in names such as `buffer/priority`, or a function of a name.
        max_skips: How many steps in a row may be skipped. The next one raises.
        max_rollbacks: How many times a workdir's job may roll back. The next time it raises.
        time_limit: The seconds that the replay and the search for the origin may take together.
            With 0 the origin is not looked for. By default the replay has no limit, and the search
            has 600.

    Attributes:
        skips: How many updates it has dropped, counting from the job's first start.
        rollbacks: How often it has rolled back, counted likewise.
        stops: How often it has stopped the job, counted likewise.

    Examples:
        >>> def step(total, batch):
        ...     return total + batch.mean(), {"loss": batch.mean()}
        >>> batches = [np.ones(8), np.full(8, np.nan), np.ones(8)]
        >>> guard = jh.NanTensorHook(action="skip")
        >>> float(jh.train(step, 0.0, batches, hooks=[guard]).state), guard.skips
        (2.0, 1)
    """

    def __init__(
        self,
        metrics: str | Iterable[str] | None = None,
        action: Literal["raise", "stop", "skip", "rollback"] = "raise",
        *,
        ignore: Patterns = (),
        max_skips: int = 10,
        max_rollbacks: int = 3,
        time_limit: float | None = None,
    ) -> None:
        checks.one_of("action", action, ("raise", "stop", "skip", "rollback"))
        self._metrics = checks.names("metrics", "loss" if metrics is None else metrics)
        if not self._metrics and action != "raise":
            raise ValueError(f"action={action!r} needs a metric to watch, but metrics is empty.")
        self._action = action
        self.may_roll_back = action == "rollback"
        self.needs_workdir = self.may_roll_back
        self._choice = LeafChoice("ignore", ignore) if ignore != () else None
        self._ignored: list[str] = []
        self._loss_is_optional = metrics is None and action == "raise"
        self._max_skips = checks.whole_number("max_skips", max_skips)
        self._rollbacks = Rollbacks(max_rollbacks, "nan/rollbacks")
        self._time_limit: float = _SEARCH_SECS
        if time_limit is not None:
            self._time_limit = 0 if time_limit == 0 else checks.seconds("time_limit", time_limit)
        self._limits_replay = time_limit is not None and action != "stop"
        if action == "skip":
            self.skip_on = self._metrics
        else:
            self.halt_on = self._metrics
        self.skips = 0
        self.stops = 0
        self._skips_in_a_row = 0
        self._origins: dict[int, Any] = {}  # by member, in plain form, or None if none was found
        self._programs: list[Program] = []

    @property
    def rollbacks(self) -> int:
        return self._rollbacks.count

    def begin(self, ctx: Context) -> None:
        if ctx.population:
            self._begin_with_members(ctx)
        if self._loss_is_optional:
            self.halt_on = self._metrics  # an earlier job may have had no loss
        if self._choice:
            names = _names_in(state_as_values(ctx)[0])
            chosen = self._choice.among([("state", name) for name in names.values()], "leaf")
            self._ignored = [leaf for leaf, name in names.items() if ("state", name) in chosen]
            ctx.allow_non_finite(self._ignored)
        if self._action == "rollback":
            self.schedule = self._rollbacks.begin(ctx)

    def at_pause(self, ctx: Context) -> None:
        ctx.request_save()

    def on_compile(self, ctx: Context, program: Program) -> None:
        self._programs.append(program)
        if self._loss_is_optional and self.halt_on and "loss" not in program.metrics:
            self.halt_on = ()
            notice(
                "no-loss",
                "The step returns no metric named 'loss' to watch, so a NaN is found only when the "
                "state is saved or training stops. Name yours in NanTensorHook(metrics=...), or "
                "give metrics=() to watch only the state.",
            )

    def after_run(self, ctx: Context, run: Run) -> None:
        self._rollbacks.after_run(ctx, run)
        if self._action == "skip":
            self._count_skips(ctx, run)

    def on_halt(self, ctx: Context) -> None:
        if ctx.step < ctx.halt.step:
            return  # another guard has dealt with it
        if ctx.halt.member is not None:
            self._explain_member(ctx, ctx.halt.member)
            return
        lead = str(ctx.halt)
        if self._action == "rollback":
            obstacle = self._rollbacks.roll_back(ctx)
            if obstacle is None:
                return
            lead += f" {obstacle}"

        stops = self._action == "stop"
        findings = self._investigate(ctx, lead, must_rewind=stops)
        if not (stops and findings.is_rewound):
            raise NanLossDuringTrainingError(findings.report, ctx.halt.step, findings.origin)
        self.stops += 1
        message = f"{findings.report}\n\nStopping with the state of step {ctx.step}."
        ctx.writer.scalars(ctx.step, {"nan/stops": self.stops})
        notice("non-finite", message)
        ctx.request_stop("nan")

    def close(self) -> None:
        self._programs.clear()

    def get_state(self) -> Any:
        state = {
            "skips": self.skips,
            "rollbacks": self.rollbacks,
            "stops": self.stops,
            "skips_in_a_row": self._skips_in_a_row,
            "losses": [],  # unused, but a stored format loses no field
            "last_rollback": list(self._rollbacks.last),
        }
        if self._origins:
            state["origins"] = self._origins
        return state

    def set_state(self, saved: Any) -> None:
        self.skips = saved["skips"]
        self.stops = saved["stops"]
        self._skips_in_a_row = saved["skips_in_a_row"]
        self._rollbacks.count = saved["rollbacks"]
        self._rollbacks.last = tuple(saved.get("last_rollback", (None, False)))
        self._origins = saved.get("origins", {})

    def _state_for_members(self, saved: Any, parentage: Parentage) -> Any:
        return saved | {"origins": parentage.by_heir(saved.get("origins", {}))}

    def _after_copy(self, sources: Mapping[int, int]) -> None:
        self._origins |= dict.fromkeys(self._origins.keys() & sources.keys())  # they still count

    def _investigate(
        self, ctx: Context, lead: str, *, must_rewind: bool = False, keeps_step: bool = True
    ) -> "Findings":
        from jaxhooks.debug.nan.diagnosis import Watched, investigate  # a healthy job never does

        if ctx.halt.leaves:
            name = _names_in(state_as_values(ctx)[0])[ctx.halt.leaves[0]] or "state"
            lead += (
                f" If that is on purpose, give NanTensorHook(ignore={f'^{re.escape(name)}$'!r})."
            )
        watched = Watched(self.halt_on or self.skip_on, self._ignored)
        compiled = [program.compiled for program in self._programs if program.compiled]
        return investigate(
            ctx,
            lead,
            watched,
            working_bytes=max(map(working_bytes, compiled), default=0),
            time_limit=self._time_limit,
            limits_replay=self._limits_replay,
            must_rewind=must_rewind,
            keeps_step=keeps_step,
        )

    def _begin_with_members(self, ctx: Context) -> None:
        from jaxhooks.debug.nan.origin import from_plain

        if self._action != "raise":
            raise ValueError(
                f"NanTensorHook has action={self._action!r}, which would act on all members for "
                "the sake of one. A member that is not finite is retired: leave action out."
            )
        for member, plain in self._origins.items():
            if plain is not None:
                ctx.keep_origin(member, from_plain(plain))

    def _explain_member(self, ctx: Context, member: int) -> None:
        from jaxhooks.debug.nan.origin import as_plain

        assert ctx.population is not None
        if len(self._origins) < _MOST_ORIGINS and self._time_limit:
            lead = f"In {label(member, ctx.population.configs[member])}: {ctx.halt}"
            findings = self._investigate(ctx, lead, keeps_step=not self._origins)
            if findings.origin or not ctx.is_signalled:  # or it is left for a later member
                self._origins[member] = findings.origin and as_plain(findings.origin)
            if findings.origin:
                ctx.keep_origin(member, findings.origin)
            self._report_member(member, findings.report)

    def _report_member(self, member: int, report: str) -> None:
        """Gives the report, unless an earlier member's has told of the same place."""
        places = {
            each: [plain[field] for field in _PLACE]
            for each, plain in self._origins.items()
            if plain is not None
        }
        if member not in places:
            notice("non-finite", report, once=True, about="a member with no origin")
            return
        first = next(each for each, place in places.items() if place == places[member])
        if first == member:
            notice("non-finite", report)
        else:
            notice(
                "non-finite",
                f"Member {member} went bad in the same place as member {first}, so the report is "
                f"not repeated. Its own is result.members[{member}].origin.",
                once=True,
                about=f"the origin of member {first}",
            )

    def _count_skips(self, ctx: Context, run: Run) -> None:
        previous = int(run.steps[0]) - 1
        for step in run.skipped.tolist():
            self._skips_in_a_row = self._skips_in_a_row + 1 if step == previous + 1 else 1
            previous = step
            if self._skips_in_a_row > self._max_skips:
                reason = f"{self._skips_in_a_row} updates in a row were not finite"
                ctx.request_halt(step, f"{reason}, which is more than max_skips={self._max_skips}")
                return
            self.skips += 1
            message = (
                f"Skipped the update of step {step}, which was not finite ({self.skips} so far)."
            )
            ctx.writer.scalars(step, {"nan/skips": self.skips})
            notice("non-finite", message)
        if previous != run.steps[-1]:
            self._skips_in_a_row = 0


def _names_in(state: PyTree) -> dict[str, str]:
    """Maps each leaf's name in a halt to the name that patterns are searched for in."""
    skeleton, _ = Skeleton.split(state)
    return dict(zip(skeleton.names("state"), map(slash_name, skeleton.traced_paths), strict=True))
