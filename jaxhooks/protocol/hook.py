"""The two sides of the protocol, `Hook` and `Context`, and the settings that list the hooks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import jax
from etils import epath
from jax.sharding import Mesh

from jaxhooks import checks
from jaxhooks.checkpointing.store import Retention
from jaxhooks.config import Config
from jaxhooks.errors import ReplayError
from jaxhooks.population.members import MemberConfig, Population, checked_member
from jaxhooks.programs.compile_cache import CachePlace
from jaxhooks.programs.reuse import CompilerOptions
from jaxhooks.programs.runner import FinishedRun, Runner
from jaxhooks.programs.strategies import Fuse
from jaxhooks.programs.tracing import StepCall
from jaxhooks.protocol.requests import (
    HaltRequest,
    LastStepRequest,
    MemberStopRequest,
    PauseRequest,
    Request,
    SaveRequest,
    StopRequest,
)
from jaxhooks.protocol.schedule import Schedule
from jaxhooks.protocol.views import Activity, Halt, Program, Run
from jaxhooks.refs import Refs
from jaxhooks.summaries.fan_out import Summaries
from jaxhooks.summaries.writer import Writer, check_writers
from jaxhooks.trees import PyTree
from jaxhooks.workdir.lock import WorkdirLock

StepFunction = Callable[..., tuple[PyTree, Mapping[str, Any]]]
Lint = Literal["auto", "raise", False]
StepsPerRun = int | Literal["auto"]


class Hook:
    """Declares what it needs and when, so that the engine can plan around it.

    Override what you need. Only `at_pause` and `before_step` make the device wait.

    With several processes, each has the same hooks and gets the same calls. A checkpoint holds the
    chief's state of each hook, under its class's name and its place among the hooks of that class,
    so the list may change between starts. An object that is used for a second job is first reset to
    the state that it had before its first. A hook that wraps another must forward every call.

    Training halts, and `on_halt` is called, when a metric in `halt_on` is not finite, when a save
    or the stop finds such a leaf, or after `ctx.request_halt`. If the leaves are still not finite
    afterwards, the job raises. When training goes back, the stops and pauses that were asked for
    during the undone steps are cancelled, but not those from `begin`, `on_halt` or another thread.

    In a population, metrics and `ctx.state` have an axis of members, which in `run.metrics` is the
    second. After a member's last step its metrics are NaN, or 0 for integers, and a failed member's
    state is zeros. A metric that a hook adds with a value for each member gets a curve for each.
    `on_halt` is called for each member that fails, which is retired whatever the hook does.
    `ctx.replace_state` also replaces the states of stopped members, but not their scores.

    Attributes:
        schedule: when the hook is due. Read once, after `begin`.
        halt_on: metrics that halt training at the first step where one is not finite. In a
            population they retire that member.
        skip_on: metrics that drop a step's update if one of them, or the new state, is not finite.
            Keeping the old state at hand slows every step.
        needs_workdir: the hook writes files, so a job with no workdir gets a temporary one.
            "or_writers" says that it writes only summaries, for which the job's `writers` will do.
        may_roll_back: its `on_halt`, if it has one, may call `ctx.roll_back`. The job then keeps
            the checkpoint to return to, whatever `keep` says.
        looks_back: it may call `ctx.look_back`. The job then keeps earlier copies of the state.

    Examples:
        >>> class PrintState(jh.Hook):
        ...     schedule = jh.Schedule(every_steps=2)
        ...
        ...     def at_pause(self, ctx):
        ...         print(ctx.step, ctx.state)
        >>> def step(x, batch):
        ...     return 2 * x, {"loss": 0.0}
        >>> result = jh.train(step, 1, None, steps=4, hooks=[PrintState()])
        2 4
        4 16
    """

    schedule: Schedule | None = None
    halt_on: tuple[str, ...] = ()
    skip_on: tuple[str, ...] = ()
    needs_workdir: bool | Literal["or_writers"] = False
    may_roll_back: bool = True
    looks_back: bool = False
    _shows_settings = False  # a built-in hook lets the user's code read the members' settings

    def begin(self, ctx: Context) -> None:
        """The state is restored and placed, and no step has run."""

    def on_compile(self, ctx: Context, program: Program) -> None:
        """The step was traced for a new shape of batch, and is about to be compiled.

        The place to check names against `program.metrics`, and the last to change `halt_on`.
        """

    def feed(self, step: int) -> Mapping[str, PyTree] | None:
        """Keyword arrays for that step, always of one shape. May be asked early or again.

        A replay asks too, so the result may depend only on the step and on what the hook changes at
        its own pauses.
        """
        return None

    def before_step(self, ctx: Context, call: StepCall) -> None:
        """A step that is due, or that `ctx.pause_before` named, is next. The device waits."""

    def after_run(self, ctx: Context, run: Run) -> None:
        """Gets each step's metrics once and in order, usually while the next run executes."""

    def at_pause(self, ctx: Context) -> None:
        """The hook is due, or asked with `ctx.pause_at`. The device waits at `ctx.step`.

        In a job of one process that saves, it is interrupted 5 s after a signal, and called again
        on the resume.
        """

    def after_pause(self, ctx: Context) -> None:
        """Other hooks have paused at `ctx.step`, and `ctx.metrics` has all that they added."""

    def on_halt(self, ctx: Context) -> None:
        """Training halted, for the reason in `ctx.halt`.

        Raise, request a stop or roll back. Otherwise training goes on from `ctx.step`.
        """

    def after_rewind(self, ctx: Context) -> None:
        """Training went back to `ctx.step` after a halt, so the later steps no longer count."""

    def before_save(self, ctx: Context) -> None:
        """A checkpoint of `ctx.step` is about to be taken."""

    def after_save(self, ctx: Context) -> None:
        """The checkpoint of `ctx.step` is committed. Overriding this makes saves synchronous.

        It is not called for a recovery save.
        """

    def end(self, ctx: Context) -> None:
        """Training stopped in order, not by an error or a signal. The last save is committed."""

    def close(self) -> None:
        """Always called last, even if `begin` was not."""

    def get_state(self) -> Any:
        """What to keep in the checkpoint, as JSON.

        It may hold dicts, lists, tuples, strings, bytes, numbers, None, arrays and random keys.
        Nothing is pickled.
        """
        return None

    def set_state(self, saved: Any) -> None:
        """Takes back what `get_state` gave: before `begin`, and on a rollback."""

    def _after_copy(self, sources: Mapping[int, int]) -> None:
        """For a built-in hook: these members, which are the keys, have become copies."""


class JobAccess(Protocol):
    """All that a `Context` may use of its job."""

    is_chief: bool
    is_resumed: bool
    is_closed: bool
    settings: Settings
    workdir: epath.Path | None
    activity: Activity
    runner: Runner
    summaries: Summaries
    lock: WorkdirLock

    @property
    def step(self) -> int: ...
    @property
    def metrics(self) -> dict[str, Any]: ...
    @property
    def delivered(self) -> FinishedRun | None: ...
    @property
    def last_step(self) -> int | None: ...
    @property
    def calling(self) -> str | None: ...  # the method of `Hook`
    @property
    def halt(self) -> Halt: ...
    @property
    def stop_requested(self) -> bool: ...
    @property
    def is_signalled(self) -> bool: ...
    @property
    def population(self) -> Population | None: ...
    def request(self, request: Request) -> None: ...
    def keep_checkpoints(self, retention: Retention) -> None: ...
    def keep_best(self, metric: str, best: str | None) -> None: ...
    def direction(self, metric: str) -> str: ...
    def keep_origin(self, member: int, origin: Any) -> None: ...
    def in_steps(self, schedule: Schedule) -> Schedule: ...
    def state(self) -> PyTree: ...
    def replace_state(self, state: PyTree) -> None: ...
    def set(self, values: Mapping[str, Any], member: int | None) -> None: ...
    def copy_members(self, sources: Mapping[int, int]) -> None: ...
    def rewind(self, time_limit: float | None) -> StepCall: ...
    def look_back(
        self, steps: Sequence[int], look: Callable[[StepCall], None], time_limit: float | None
    ) -> None: ...
    def roll_back(self, requester: int) -> None: ...


class Context:
    """One hook's view of the job. A request made on any process applies to all."""

    def __init__(self, job: JobAccess, hook: int) -> None:
        self._job = job
        self._hook = hook

    @property
    def step(self) -> int:
        """How many steps are done: the step of a pause, or the last of the run in `after_run`."""
        return self._job.step

    @property
    def last_step(self) -> int | None:
        """The step at which training will stop, if there is a limit."""
        return self._job.last_step

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics of `step`, on the host. Later hooks see what a hook adds at a pause."""
        return self._job.metrics

    @property
    def state(self) -> PyTree:
        """A fresh view of the state at `step`. Its arrays are donated later: copy what you keep.

        In `on_halt` it may take a replay, so there all processes must read it, or none.
        """
        values, refs = state_as_values(self)
        return refs.state.with_refs(values)

    @property
    def constants(self) -> dict[str, Any]:
        return self._job.runner.constants_for_hooks()

    @property
    def population(self) -> Population | None:
        """With `members`, which of them have failed or stopped so far."""
        return self._job.population

    @property
    def workdir(self) -> epath.Path | None:
        return self._job.workdir

    @property
    def owns_workdir(self) -> bool:
        """False once the workdir was deleted or taken. Ask before you write from a thread."""
        return self._job.lock.may_write()

    @property
    def mesh(self) -> Mesh:
        return self._job.runner.signature.mesh

    @property
    def settings(self) -> Settings:
        """The arguments that the job was given."""
        return self._job.settings

    @property
    def is_chief(self) -> bool:
        return self._job.is_chief

    @property
    def writer(self) -> Writer:
        """Takes scalars, histograms, images and text for logs/train. Does nothing off the chief."""
        return self.writer_for("train")

    def writer_for(self, name: str) -> Writer:
        """The writer for logs/`name`."""
        return self._job.summaries.writer(name)

    @property
    def activity(self) -> Activity:
        """What the training thread is doing, and where its time has gone."""
        return self._job.activity

    def in_steps(self, schedule: Schedule) -> Schedule:
        """`schedule`, with `every_steps` in the place of any `every_epochs`."""
        return self._job.in_steps(schedule)

    def now(self) -> float:
        """The time in seconds on the job's clock."""
        return self._job.settings.clock()

    @property
    def stop_requested(self) -> bool:
        """Whether a hook or a signal has asked to stop. A hook that blocks should watch this."""
        return self._job.stop_requested

    @property
    def is_signalled(self) -> bool:
        """Whether SIGTERM, Ctrl-C or Slurm's SIGUSR1 has come, so the job should save at once."""
        return self._job.is_signalled

    def request_stop(self, reason: str = "hook", *, member: int | None = None) -> None:
        """Stops training: at this step from a pause, within two runs from `after_run`.

        With `member` it stops only that one, and the job once none is alive.
        """
        if not isinstance(reason, str) or not reason:
            raise TypeError(f"A stop's reason must be some text, but is {reason!r}.")
        if member is None:
            self._job.request(StopRequest(reason))
        else:
            self._job.request(MemberStopRequest(self._checked(member), reason))

    def stop_at(self, step: int) -> None:
        """Lowers `last_step` to `step`."""
        step = checks.whole_number("step", step, minimum=0)
        self._job.request(LastStepRequest(step, self._job.calling != "begin"))

    def request_save(self) -> None:
        """Saves a checkpoint after this pause's hooks, or else as soon as the device can wait."""
        self._require_workdir("ctx.request_save()")
        self._refuse_at_end("ctx.request_save()")
        self._job.request(SaveRequest())

    def keep_checkpoints(self, retention: Retention) -> None:
        """Has the job save at a fresh start and at any stop, and prune what no retention keeps.

        `retention` gets the checkpoints, oldest first, and returns the steps to keep.
        """
        self._require_workdir("ctx.keep_checkpoints()")
        self._job.keep_checkpoints(retention)

    def keep_best(self, metric: str, best: str | None = None) -> None:
        """In `begin`, has a job that keeps checkpoints keep the one with the best `metric`.

        If a hook adds the metric at a pause, each new best is saved. A `best` of "min" or "max"
        becomes the job's `direction` for that metric.
        """
        if best is not None:
            checks.one_of("best", best, ("min", "max"))
        self._job.keep_best(metric, best)

    def direction(self, metric: str) -> str:
        """Whether "min" or "max" is best for `metric`. In `begin`, a later hook may yet change it.

        It is what a hook has given to `keep_best`, in this start, an earlier one or a fork's
        parent. Otherwise the last word of the name decides: `loss`, `error` and `perplexity` fall,
        and `accuracy`, `return` and `reward` rise. Any doubt is a ValueError.
        """
        return self._job.direction(metric)

    def allow_non_finite(self, leaves: Collection[str]) -> None:
        """In `begin`, lets these leaves be NaN or infinite. They are named as in `Halt.leaves`."""
        places = {name: i for i, name in enumerate(self._job.runner.signature.leaf_names)}
        if unknown := set(leaves) - places.keys():
            raise ValueError(
                f"The state has no leaf {min(unknown)!r}. Its names are such as "
                f"{next(iter(places), 'state')}."
            )
        self._job.runner.unwatch([places[name] for name in leaves])

    def pause_at(self, step: int) -> None:
        """Calls this hook's `at_pause` at `step`, also after a resume.

        From `after_run` the device may be past that step: the pause then comes as soon as it can.
        From `begin`, a step that an earlier start has passed is ignored.
        """
        self._request_pause("pause_at", step)

    def pause_before(self, step: int) -> None:
        """Calls this hook's `before_step` before `step`, on the terms of `pause_at`."""
        self._request_pause("pause_before", step)

    def replace_state(self, state: PyTree) -> None:
        """Goes on with a copy of `state`, which has the structure and types of `ctx.state`."""
        self._require_pause("ctx.replace_state()")
        self._refuse_at_end("ctx.replace_state()")
        self._job.replace_state(state)

    def set(self, values: Mapping[str, Any], member: int | None = None) -> None:
        """At a pause, sets single numbers for the steps to come. It needs no compilation.

        A name is a member's setting, or the end of the path of one scalar leaf of the state, such
        as `learning_rate`. In a population it sets `member`, or else all that are alive. All
        processes must make the same call. If a value is refused, none is set.

        A scalar leaf that the builder makes of a setting follows it, if it is an injected
        hyperparameter or still has the builder's value. A setting that has only shaped the initial
        state is refused.

        Examples:
            >>> def step(state, batch):
            ...     return state | {"x": state["x"] + state["speed"]}, {"loss": 0.0}
            >>> slower = jh.CallbackHook(lambda ctx: ctx.set({"speed": 1}), every_steps=2)
            >>> int(jh.train(step, {"x": 0, "speed": 10}, None, steps=4, hooks=[slower]).state["x"])
            22
        """
        self._require_change("ctx.set()")
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise TypeError(
                "ctx.set takes a dict from names to numbers, such as {'learning_rate': 1e-4}, but "
                f"is given {values!r:.80}."
            )
        self._job.set(values, None if member is None else self._checked(member))

    def copy_member(self, source: int, target: int) -> None:
        """At a pause, gives `target` the state, the settings and the last scores of `source`.

        A target that has failed or stopped trains again. All processes must make the same call.

        The target gets the source's keys and lineage, and keeps its own order of the data. The
        scores count for `keep_best`, but are not in its curves. Those show the copy as
        `copied_from` and `set/NAME`, and a revival as NaN in `failed_at` or `stopped_at`.
        """
        self._require_change("ctx.copy_member()")
        self._job.copy_members({self._checked(target): self._checked(source)})

    @property
    def halt(self) -> Halt:
        """In `on_halt`, why training halted."""
        return self._job.halt

    def request_halt(self, step: int, reason: str) -> None:
        """In `after_run`, halts at a step of that run, and calls this hook's `on_halt`."""
        run = self._job.delivered if self._job.calling == "after_run" else None
        if run is None or not run.first <= step <= run.last:
            raise ValueError(f"Step {step} is not of the run that after_run is being given.")
        self._job.request(HaltRequest(int(step), self._hook, reason))

    def rewind(self, time_limit: float | None = None) -> StepCall:
        """In `on_halt`, replays to just before the first step that went bad, and returns that step.

        `step`, `state` and `metrics` are then the last good ones. Raises `ReplayError`, with the
        reason, if that cannot be done or takes more than `time_limit` seconds. When a member has
        failed, it returns that member's step alone, and the job stays where it is.
        """
        if time_limit is not None:
            checks.seconds("time_limit", time_limit)
        return self._job.rewind(time_limit)

    def look_back(
        self,
        steps: Iterable[int],
        look: Callable[[StepCall], None],
        time_limit: float | None = None,
    ) -> None:
        """At a pause or in `on_halt`, replays to each of these steps, and calls `look` with it.

        Afterwards the job is where it was. Steps from before the oldest state that the job keeps
        are left out. Raises `ReplayError`, with the reason, if that is all of them or the time runs
        out.
        """
        self._require_pause("ctx.look_back()")
        listed = [checks.whole_number("Each of the steps", step) for step in steps]
        if not listed or max(listed) > self.step:
            raise ValueError(
                f"ctx.look_back() is given the steps {listed}, but training is at step "
                f"{self.step}. Name some that are done."
            )
        if time_limit is not None:
            checks.seconds("time_limit", time_limit)
        self._job.look_back(listed, look, time_limit)

    def roll_back(self) -> None:
        """In `on_halt`, returns to the last checkpoint, and goes on with the batch after the halt.

        A checkpoint that was saved only since the job was cut short does not count. The other
        hooks get back the state that they had there, and what later steps asked for is undone.
        """
        self._require_workdir("ctx.roll_back()")
        if self.population:
            raise ReplayError("a population never rolls back, as that would set back all members")
        self._job.roll_back(self._hook)

    def keep_origin(self, member: int, origin: Any) -> None:
        """Gives the result that member's `origin`. It is not saved: give it again in `begin`."""
        self._job.keep_origin(self._checked(member), origin)

    def _checked(self, member: int) -> int:
        return checked_member(member, len(self.population or ()), "the job")

    def _request_pause(self, kind: str, step: int) -> None:
        step = checks.whole_number("step", step, minimum=0)
        calling = self._job.calling
        if step <= self.step and calling != "after_run":
            if calling != "begin":
                raise ValueError(
                    f"ctx.{kind}({step}) names a step that is done: training is at step "
                    f"{self.step}. Name a later one."
                )
            if self._job.is_resumed:
                return
        self._job.request(PauseRequest(self._hook, step, kind == "pause_before"))

    def _require_pause(self, what: str) -> None:
        calling = self._job.calling
        if self._job.is_closed:
            raise RuntimeError(f"{what} is gone, as the job has ended. Use the result's state.")
        if calling == "after_run" or self._job.runner.has_runs:
            raise RuntimeError(
                f"{what} works only while the device waits, and in {calling or 'feed'} "
                "it may be ahead. Use it in at_pause, with a schedule or ctx.pause_at(step)."
            )

    def _require_change(self, what: str) -> None:
        self._require_pause(what)
        self._refuse_at_end(what)
        if self.population and self._job.calling == "on_halt":
            raise RuntimeError(
                f"{what} cannot change members in on_halt, whose step varies from one start to the "
                "next. Use it in at_pause, with a schedule."
            )

    def _refuse_at_end(self, what: str) -> None:
        if self._job.calling == "end":
            raise RuntimeError(
                f"{what} is too late in end, which follows the last save. "
                "Use it in at_pause, with Schedule(at_end=True)."
            )

    def _require_workdir(self, what: str) -> None:
        if self.workdir is None:
            raise ValueError(f"{what} needs a place for checkpoints. Give the job a workdir.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `train` under their own names. `hooks` and `mesh` have their defaults."""

    step_fn: StepFunction
    steps: int | None
    workdir: epath.Path | None
    hooks: Sequence[Hook]
    mesh: Mesh
    sharding: Any
    batch_sharding: Any = None
    steps_per_run: StepsPerRun
    fuse: Fuse
    compiler_options: CompilerOptions | None
    compile_cache: CachePlace = "auto"
    lint: Lint = "auto"
    seed: int | None
    constants: Mapping[str, PyTree] | None
    config: Config | None = None  # in plain form
    members: Sequence[MemberConfig] | None = None
    writers: Sequence[Writer]
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        checks.function("step_fn", self.step_fn)
        checks.function("clock", self.clock)
        check_writers(self.writers)
        if self.steps is not None:
            checks.whole_number("steps", self.steps)
        if self.seed is not None:
            checks.whole_number("seed", self.seed, minimum=0)
            if self.seed >= 2**63:
                raise ValueError(f"seed must be below 2**63, but is {self.seed}.")
        if jax.config.values["jax_disable_jit"]:
            raise RuntimeError(
                "Training always compiles the step, so it cannot run with jit disabled. "
                "To debug the step eagerly, call step_fn(state, batch) yourself."
            )
        if isinstance(self.steps_per_run, str) and self.steps_per_run != "auto":
            raise ValueError(
                f"steps_per_run must be 'auto' or a whole number, but is {self.steps_per_run!r}."
            )
        if self.steps_per_run != "auto":
            checks.whole_number("steps_per_run", self.steps_per_run)
        if not isinstance(self.fuse, bool | str) or self.fuse not in ("auto", True, False):
            raise ValueError(f"fuse must be 'auto', True or False, but is {self.fuse!r}.")
        if self.lint is not False and self.lint not in ("auto", "raise"):
            raise ValueError(f"lint must be 'auto', 'raise' or False, but is {self.lint!r}.")
        checks.compiler_options(self.compiler_options)
        checks.constants(self.constants, "the step")
        if self.members:
            self._check_population(self.members)

    def _check_population(self, members: Sequence[MemberConfig]) -> None:
        if self.seed is not None and "seed" in members[0]:
            raise ValueError(
                f"seed is {self.seed}, but each member has a seed of its own. Leave seed= out, or "
                "rename the members' setting if all are to get the same keys."
            )
        if self.sharding is not None:
            raise ValueError(
                f"sharding is {self.sharding!r:.80}, but a member's state lies whole on one "
                "device, and the members are spread over the mesh. Leave sharding= out."
            )
        for hook in self.hooks:
            if hook.skip_on:
                raise ValueError(
                    f"{type(hook).__name__} skips updates, which a population does not: a member "
                    "that is not finite is retired. Use NanTensorHook(), or to skip, "
                    "optax.apply_if_finite with NanTensorHook(metrics=())."
                )


def may_read_settings(hook: Hook) -> bool:
    """Whether code of the user's may get the members' settings through this hook."""
    return hook._shows_settings or not type(hook).__module__.startswith("jaxhooks.")


def state_as_values(ctx: Context) -> tuple[PyTree, Refs]:
    """For built-in hooks: `ctx.state` with arrays for its refs, which would be copies."""
    ctx._require_pause("ctx.state")
    return ctx._job.state(), ctx._job.runner.signature.refs


def keys_of(hooks: Sequence[Hook]) -> list[str]:
    """What each hook's state is saved under: its class's name and its occurrence."""
    seen: Counter[str] = Counter()
    keys = []
    for hook in hooks:
        name = type(hook).__name__
        keys.append(f"{name}/{seen[name]}")
        seen[name] += 1
    return keys
