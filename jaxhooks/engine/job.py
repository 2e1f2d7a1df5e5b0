"""A job's parts, put together, and what a hook's `Context` does with them."""

import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from etils import epath

from jaxhooks.checkpointing.bests import scalars_of
from jaxhooks.checkpointing.scores import ExtremeScores
from jaxhooks.checkpointing.store import Retention
from jaxhooks.cluster.peers import Peers
from jaxhooks.data.blocks import Block
from jaxhooks.data.stream import BatchStream, PrefetchedStream, PushedStream
from jaxhooks.devices.isolation import isolation_for
from jaxhooks.engine.blueprint import Blueprint, fixed_run, with_choice
from jaxhooks.engine.checkpointer import Checkpointer
from jaxhooks.engine.control import Control
from jaxhooks.engine.halts import FailingStepSearch, Halts
from jaxhooks.engine.hook_set import HookSet, overrides
from jaxhooks.engine.journal import (
    ChangedMembers,
    Event,
    ReplacedState,
    SetHookStates,
    SetValues,
    SkippedBatches,
)
from jaxhooks.engine.planner import Agenda, Planner
from jaxhooks.engine.stepper import Stepper
from jaxhooks.engine.timeline import Timeline
from jaxhooks.escaping import printable
from jaxhooks.exact_json import Json
from jaxhooks.jaxprs.fingerprints import text_digest
from jaxhooks.log import logger
from jaxhooks.population.changes import MemberChange, MemberValues, to_copy
from jaxhooks.population.members import SET_CURVES, Population, curve_name, plain_setting
from jaxhooks.population.runner import PopulationRunner
from jaxhooks.population.status import MemberStatus, Status
from jaxhooks.programs.chosen_parts import Choice
from jaxhooks.programs.compile_cache import CompileCache
from jaxhooks.programs.forked_optimizers import ForkedOptimizers
from jaxhooks.programs.hyperparameters import Hyperparameters
from jaxhooks.programs.runner import FinishedRun, Runner
from jaxhooks.programs.scalars import Scalars
from jaxhooks.programs.snapshots import Record, Snapshot, encoded_metrics
from jaxhooks.programs.state import InitialState
from jaxhooks.programs.strategies import Guards, Strategy
from jaxhooks.programs.tracing import StepCall, TracedStep
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.requests import LastStepRequest, Request, SaveRequest, UndoableRequest
from jaxhooks.protocol.schedule import Schedule, in_steps
from jaxhooks.protocol.views import Activity, Halt, Program, Stopwatch
from jaxhooks.summaries.curves import write_metrics
from jaxhooks.summaries.fan_out import Summaries
from jaxhooks.summaries.memory import MemoryWriter
from jaxhooks.trees import PyTree
from jaxhooks.workdir.lock import WorkdirLock

_MOST_HOOK_STATE_BYTES = 1024  # in the journal, for one step


class InternalHook(Hook):
    """A hook that every job has and no user lists. It may use the whole `Job`."""

    def before_read(self, job: "Job", record: Record) -> None:
        """A resume is about to read the arrays that go with `record`. They may be damaged."""

    def after_load(self, job: "Job", initial: InitialState, snapshot: Snapshot | None) -> None:
        """The runner has the snapshot's state, or else `initial`. No hook has begun."""

    def after_trace(self, job: "Job", traced: TracedStep) -> None:
        """No other hook has seen it yet. If this changes the step, that is traced again."""

    def while_compiling(self, job: "Job", traced: TracedStep, block: Block) -> None:
        """The compiler is at work on the step for that block's batches. It may raise."""

    def on_idle_start(self, job: "Job") -> None:
        """The job has resumed or forked, and has no step to take. It may raise."""

    def on_failure(self, job: "Job", error: BaseException) -> None:
        """The job is closed, and is about to raise that error. It may add a note."""


def job_of(ctx: Context) -> "Job":
    """For built-in hooks."""
    assert isinstance(ctx._job, Job)
    return ctx._job


class Job:
    """No part is given this object or the trainer, and none assigns to another's attributes.

    Attributes:
        is_resumed: it goes on from an earlier start, its own or a parent's.
        is_replay: it takes another job's steps again, to look at them.
        description: what its checkpoints say of it, for the next start to compare.
        initial_signature: it has the state as a checkpoint does, before any leaf is promoted.
        micro_batches: the number that it has chosen for `make_step(micro_batches="auto")`.
        optimizers: those of a job that is resumed.
        isolated: gives the context in which all its work must be done.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        workdir: epath.Path | None,
        lock: WorkdirLock,
        peers: Peers,
        *,
        cache: CompileCache,
        internal_hooks: Sequence[InternalHook],
        is_replay: bool,
    ) -> None:
        self.settings = settings = blueprint.settings
        self.workdir = workdir
        self.lock = lock
        self.peers = peers
        self.internal_hooks = internal_hooks
        self.is_chief = peers.is_chief
        self.is_replay = is_replay
        self.is_resumed = False
        self.is_fork = False
        self.is_closed = False
        self.description: Json = None
        self.micro_batches: int | None = None
        self.optimizers: ForkedOptimizers | None = None
        self.isolated = isolation_for(blueprint.signature.mesh)
        self.stopwatch = Stopwatch(settings.clock)
        self.activity = Activity(self.stopwatch)
        self.scores = ExtremeScores()
        self.initial_signature = blueprint.saved_signature
        self.hyperparameters = Hyperparameters(self.initial_signature)
        self.summaries = _summaries(blueprint, workdir, lock, is_chief=peers.is_chief)
        self._shown_last_step = 0
        self._copied_metrics: dict[str, tuple[Any, Any]] = {}  # before and after members' copies

        self.runner, self.status = _runner_and_status(blueprint, self.summaries)
        runner, hooks = self.runner, [*settings.hooks, *internal_hooks]
        self.planner = Planner(list(map(_agenda, hooks)), settings.steps, fixed_run(settings))
        self.control = Control(peers, settings.clock, lambda: runner.step, self.planner.grant)
        contexts = [Context(self, index) for index in range(len(hooks))]
        self.hooks = HookSet(hooks, contexts, self.control, self.stopwatch)
        self.stepper = Stepper(
            blueprint,
            runner,
            _batches(blueprint),
            cache=cache,
            planner=self.planner,
            control=self.control,
            peers=peers,
            stopwatch=self.stopwatch,
            is_fed=bool(self.hooks.overriding["feed"]),
        )
        looks_back = any(hook.looks_back for hook in hooks)
        may_replay = looks_back or workdir is not None or bool(self.hooks.overriding["on_halt"])
        self.timeline = Timeline(
            self.stepper,
            self.status,
            self.hooks,
            self.control,
            may_replay=may_replay,
            looks_back=looks_back,
        )
        self.halts = Halts(
            self.timeline,
            self.status,
            hooks=self.hooks,
            control=self.control,
            stopwatch=self.stopwatch,
        )
        self.error_search = FailingStepSearch(
            self.timeline, self.halts, self.status, control=self.control, lock=lock, workdir=workdir
        )
        self.checkpointer = Checkpointer(
            workdir,
            lock,
            self.stepper,
            self.hyperparameters,
            control=self.control,
            stopwatch=self.stopwatch,
            may_roll_back=self.hooks.may_roll_back and not settings.members,
        )

    @property
    def has_checkpoint(self) -> bool:
        """Whether this start began from one of the job's own."""
        return self.is_resumed and not self.is_fork

    @property
    def can_resume(self) -> bool:
        """Whether a stop is saved where the next start will look."""
        return self.settings.workdir is not None and self.checkpointer.saves_at_ends

    # The state of all parts

    def get_state(self, hook_states: dict[str, Json], metrics: Mapping[str, Any]) -> Record:
        """With this process's position alone. The checkpointer adds its own fields."""
        hooks, planner, step = self.hooks, self.planner, self.step
        non_finite = sorted(self.runner.non_finite_at_first)
        leaf_names = self.runner.signature.leaf_names if non_finite else []
        # A job that is interrupted more often than its saver is due would have nothing to roll back
        # to, or make no regular save at all.
        keeps_timers = hooks.may_roll_back or self.checkpointer.is_saving_for_recovery
        now = self.control.now if keeps_timers else None
        # A resume takes back all that is written for later steps.
        pauses = planner.get_states(step, now, inspects_again=self.summaries.furthest > step)
        is_finished, stop_at = self.stepper.ends_in_order, planner.lasting_stop
        return {
            "data": [asdict(self.stepper.batches.resume_point())],
            "hooks": hook_states,
            "pauses": {key: state for key, state in zip(hooks.keys, pauses, strict=True) if state},
            "failed": {
                hooks.keys[h]: repr(planner.schedule(h)) for h in hooks.failed_in("at_pause")
            },
            "metrics": encoded_metrics(metrics),
            "unwatched": [leaf_names[index] for index in non_finite],
            "stop_reason": None if is_finished else self.control.decision.stop_reason,
            "stop_at": None if is_finished and stop_at == step else stop_at,
            "course": self.timeline.journal.get_state(),
            "scores": self.scores.get_state(),
            "hyperparameters": self.hyperparameters.get_state(),
            "members": self.status.get_state(),
            "job": self.description,
            "micro_batches": self.micro_batches,
        }

    def set_state(self, record: Record, *, except_hook: int | None = None) -> None:
        """Gives the parts the state that they had at the timeline's step."""
        step = self.step
        self.timeline.journal.set_state(record["course"])
        self.scores.set_state(record["scores"])
        self.hooks.set_states(record["hooks"], except_hook=except_hook)
        self.planner.set_states(step, [record["pauses"].get(key, {}) for key in self.hooks.keys])
        if record["stop_at"] is not None:
            self.control.request(LastStepRequest(record["stop_at"], is_lasting=True, cause=step))

    @property
    def may_save(self) -> bool:
        """After a failure the last good step is saved, if this start has done any."""
        decision = self.control.decision
        return decision.may_save and (self.stepper.has_trained or not decision.failure)

    def snapshot_to_save(self) -> Snapshot | None:
        """From now on, a replay starts from its checkpoint. None if the job may no longer save."""
        with self.stopwatch("saving", f"saving step {self.step}"):
            record = self.get_state(self.hooks.get_states(), self.metrics)
            self.peers.post("positions", record["data"][0])
            self.control.agree("the record of a checkpoint")
            if not self.may_save:
                return None
            if self.is_chief:  # which alone writes the record
                record["data"] = self.peers.posts("positions")
            self.summaries.flush()  # so that no curve is behind the checkpoint
        self.use_checkpoint_as_replay_start()
        return Snapshot(self.step, self.runner.state_leaves, self.metrics, record=record)

    def use_checkpoint_as_replay_start(self) -> None:
        self.timeline.set_replay_start(functools.partial(self.checkpointer.leaves_at, self.step))

    def describe(self, description: Json) -> None:
        self.description = description

    def use_micro_batches(self, count: int) -> None:
        self.micro_batches = count
        self.stepper.use_signature(with_choice(self.runner.signature, Choice(count)))

    # For the trainer

    def trace(self, block: Block) -> tuple[TracedStep, Strategy, Program]:
        """As `Stepper.trace`, once the internal hooks have had their say."""
        found = self.stepper.trace(block)
        for hook in self.internal_hooks:
            hook.after_trace(self, found[0])
        return found if self.runner.signature is found[0].signature else self.stepper.trace(block)

    def guards_for(self, traced: TracedStep) -> Guards:
        """What the hooks have the step watch, which the status and the journal must know too."""
        guards = self.hooks.checked_guards(traced.metrics, self.runner.unwatched)
        self.status.watch(guards.halt_on)
        if guards.skip_on:
            names = self.runner.signature.leaf_names
            unwatched = [names[index] for index in guards.unwatched]
            self.timeline.journal.note_skipping(guards.skip_on, unwatched)
        return guards

    def judge_idle_start(self) -> None:
        if self.has_checkpoint:
            self.lock.mark_idle()
        for hook in self.internal_hooks:
            hook.on_idle_start(self)

    def note_added_metrics(
        self, before: Mapping[str, Any], logged: Collection[str]
    ) -> dict[str, float]:
        """Returns the scalars that hooks have set at a pause, and logs the new ones among them.

        `logged` names those that the hooks have written themselves.
        """
        population, step = self.population, self.step
        metrics = self._metrics_before_copies()
        self._copied_metrics = {}
        changed = {name: x for name, x in metrics.items() if x is not before.get(name)}
        new = {name: value for name, value in changed.items() if name not in before}
        new_scalars = scalars_of(new, population, step)
        unlogged = {name: value for name, value in new_scalars.items() if name not in logged}
        if unlogged:
            write_metrics(self.summaries.writer("train"), step, unlogged)
        added = scalars_of(changed, population, step)
        self.scores.enter(step, added)
        return added

    def _metrics_before_copies(self) -> dict[str, Any]:
        """A member's curve shows what it has scored itself, and not what a copy has brought."""
        metrics = dict(self.metrics)
        for name, (before, after) in self._copied_metrics.items():
            if metrics.get(name) is after:
                metrics[name] = before
        return metrics

    def note_feeding_hooks(self, paused: Collection[int]) -> None:
        """A hook that has paused may feed the steps differently from now on."""
        feeding = [hook for hook in self.hooks.overriding["feed"] if hook in paused]
        if not feeding:
            return
        self.timeline.forget_snapshots()
        states = self.hooks.states_of(feeding)
        if states and len(json.dumps(states)) <= _MOST_HOOK_STATE_BYTES:
            self.timeline.journal.add(SetHookStates(self.step, states))

    def undo_later_steps(self, halted_at: int) -> None:
        """After a halt the job has gone back, so what later steps have caused no longer counts."""
        step = self.step
        self.halts.undo_after(step)
        self.control.undo_after(step)
        self.planner.undo_after(step)
        self.scores.forget_after(step)
        self.timeline.journal.undo_after(step)
        self.error_search.forget()  # another course of training may not raise that error
        if step < halted_at:
            self.planner.start_at(step, self.control.now, served=True)
            self.checkpointer.mark_unsaved()

    # For a `Context`: the rest of `JobAccess`

    @property
    def step(self) -> int:
        return self.timeline.step

    @property
    def metrics(self) -> dict[str, Any]:
        return self.timeline.metrics

    @property
    def delivered(self) -> FinishedRun | None:
        return self.timeline.delivered

    @property
    def last_step(self) -> int | None:
        return max(self._shown_last_step, self.step) if self.is_replay else self.planner.last_step

    def expect(self, step: int) -> None:
        """Tells a replay's hooks how far it will go, for a progress bar. It does not stop there."""
        self._shown_last_step = step

    @property
    def calling(self) -> str | None:
        return self.hooks.calling

    @property
    def halt(self) -> Halt:
        return self.halts.halt

    @property
    def stop_requested(self) -> bool:
        return self.control.stop_requested

    @property
    def is_signalled(self) -> bool:
        return self.control.is_signalled

    @property
    def population(self) -> Population | None:
        return self.status.population

    def request(self, request: Request) -> None:
        if isinstance(request, UndoableRequest):
            request = request._replace(cause=self._cause_in(self.hooks.calling_here))
        self.control.request(request)

    def _cause_in(self, method: str | None) -> int:
        """What is asked at the start, in a halt or from another thread is never undone."""
        if method == "after_run" and self.delivered:
            return self.delivered.first
        if method == "before_step":
            return self.step + 1
        return self.step if method in ("at_pause", "before_save", "after_save") else 0

    def keep_checkpoints(self, retention: Retention) -> None:
        self.checkpointer.add_retention(retention)

    def keep_best(self, metric: str, best: str | None) -> None:
        self.checkpointer.bests.add(metric, best)

    def direction(self, metric: str) -> str:
        return self.checkpointer.bests.direction(metric)

    def keep_origin(self, member: int, origin: Any) -> None:
        self.status.keep_origin(member, origin)

    def in_steps(self, schedule: Schedule) -> Schedule:
        if schedule.every_epochs is None:
            return schedule
        return in_steps(schedule, self.stepper.batches.epoch_ends(schedule.every_epochs))

    def state(self) -> PyTree:
        self.halts.recompute_halted_state()
        return self.runner.state()

    def replace_state(self, state: PyTree) -> None:
        complaint = "ctx.replace_state was given a state of another form"
        self.hooks.let_finish()
        # A replay sets a step's values before it changes its members.
        can_note = self.halts.has_state and not self.timeline.journal.changes_of_members(self.step)
        values = self.runner.small_changes(state, complaint) if can_note else None
        self._keep_through_rollbacks(values)
        if values is None:
            self.halts.replace_state(self.runner.leaves_to_donate(state, complaint))
            self.timeline.apply_and_record(ReplacedState(self.step))
        elif values:
            self.timeline.apply_and_record(SetValues(self.step, values))
        self.checkpointer.mark_unsaved()

    def set(self, values: Mapping[str, Any], member: int | None) -> None:
        plain = {name: plain_setting(value) for name, value in values.items()}
        where = "" if member is None else f" in member {member}"
        if not (values and self._agrees_on(f"setting {plain}{where}")):
            return
        event = self.event_to_set(values, member)
        if isinstance(event, ChangedMembers):
            self._change_members(event, {each.member: plain for each in event.changes})
        else:
            self._keep_through_rollbacks(event.values)
            self._change_course(event)
            self._write_what_is_set({None: plain})
        if self.is_chief:
            who = "" if member is None else f" in member {member}"
            listed = ", ".join(f"{name}={value!r}" for name, value in plain.items())
            logger.info("After step %d, set %s%s.", self.step, printable(listed), who)

    def copy_members(self, sources: Mapping[int, int]) -> None:
        """`sources` are by target."""
        population, journal = self.population, self.timeline.journal
        assert population is not None
        if not self._agrees_on(f"copying members, with the digest {text_digest(sources)}"):
            return
        changes = to_copy(population, sources)
        for source in population.stopped_at.keys() & sources.values():  # a replay must stop it too
            stop, step = MemberChange(source, stops=True), population.stopped_at[source]
            if stop not in journal.changes_of_members(step):
                journal.add(ChangedMembers(step, (stop,)))
        self.control.drop_stops_of(sources)  # they were meant for what the targets had been
        before = self._metrics_before_copies()
        self._change_course(ChangedMembers(self.step, changes))
        self._copied_metrics = {name: (before[name], x) for name, x in self.metrics.items()}
        for hook in self.settings.hooks:
            hook._after_copy(sources)

    def rewind(self, time_limit: float | None) -> StepCall:
        return self.halts.rewind(time_limit)

    def look_back(
        self, steps: Sequence[int], look: Callable[[StepCall], None], time_limit: float | None
    ) -> None:
        self.hooks.let_finish()  # a signal must not keep the state from coming back
        self.halts.look_back(steps, look, time_limit)

    def roll_back(self, requester: int) -> None:
        """Loads the checkpoint, gives the parts their state, and skips the batches up to the halt.

        A hook calls it in `on_halt`. Afterwards the trainer calls `undo_later_steps`.
        """
        read = functools.partial(self.checkpointer.read_for_rollback, before=self.halt.step)
        snapshot = self.halts.roll_back(read)
        self.set_state(snapshot.record, except_hook=requester)
        self.timeline.journal.add(SkippedBatches(self.step, self.stepper.batches.position))
        self.use_checkpoint_as_replay_start()
        self.summaries.rewind(self.step, "rollback")
        if self.step < self.checkpointer.newest:  # or a resume would take the later one
            self.control.request(SaveRequest())

    # Setting values

    @functools.cached_property
    def member_values(self) -> MemberValues:
        runner, built = self.runner, self.stepper.blueprint.built_scalars
        assert isinstance(runner, PopulationRunner) and built is not None
        return MemberValues(runner, self._scalars, built, self.hyperparameters.fixed)

    @functools.cached_property
    def _scalars(self) -> Scalars:
        has_members = bool(self.settings.members)
        return Scalars(self.runner, self.hyperparameters.scheduled, has_members=has_members)

    def event_to_set(
        self, values: Mapping[str, Any], member: int | None
    ) -> SetValues | ChangedMembers:
        """What `set` would do. It changes nothing, and raises if a value cannot be set."""
        if self.population is None:
            return SetValues(self.step, self._scalars.to_set(values))
        members = np.flatnonzero(self.population.alive).tolist() if member is None else [member]
        return ChangedMembers(self.step, self.member_values.to_set(dict.fromkeys(members, values)))

    def set_members(self, values: Mapping[int, Mapping[str, Any]]) -> None:
        """For a built-in hook, which gives all processes the same values for each member."""
        self._change_members(ChangedMembers(self.step, self.member_values.to_set(values)), values)

    def _change_members(
        self, event: ChangedMembers, asked: Mapping[int, Mapping[str, Any]]
    ) -> None:
        self._change_course(event)
        self._write_what_is_set(
            {c.member: {**c.settings, **asked[c.member]} for c in event.changes}
        )

    def _keep_through_rollbacks(self, values: Mapping[str, np.ndarray] | None) -> None:
        """Before a change of the state to `values`, or with None to any.

        No hook makes a change in `begin` again after a rollback, so none may go back to before it.
        """
        is_at_risk = self.calling == "begin" and self.has_checkpoint and self.hooks.may_roll_back
        if is_at_risk and (values is None or not self.runner.has_values(values)):
            self.control.request(SaveRequest())

    def _agrees_on(self, change: str) -> bool:
        """Raises unless all processes make that change. False if one of several has failed."""
        self.hooks.let_finish()
        self.control.agree(change)
        return self.control.is_alone or not self.control.decision.failure

    def _change_course(self, event: Event) -> None:
        self.halts.recompute_halted_state()
        self.timeline.apply_and_record(event)
        self.checkpointer.mark_unsaved()

    def _write_what_is_set(self, values: Mapping[Any, Mapping[str, Any]]) -> None:
        """`values` are by member, or under None in a lone job."""
        points = {
            SET_CURVES + (name if member is None else curve_name(name, member)): value
            for member, own in values.items()
            for name, value in own.items()
            if not isinstance(value, str)
        }
        self.summaries.writer("train").scalars(self.step, points)

    # Its start and its end

    def mark_resumed(self, optimizers: ForkedOptimizers, *, is_fork: bool) -> None:
        self.is_resumed = True
        self.is_fork = is_fork
        self.optimizers = optimizers

    def release(self) -> None:
        """Hooks may outlive the job, and must not keep its arrays alive."""
        self.is_closed = True
        self.hooks.release()
        self.stepper.release()
        self.timeline.forget_snapshots()


def _agenda(hook: Hook) -> Agenda:
    return Agenda(pauses=overrides(hook, "at_pause"), inspects=overrides(hook, "before_step"))


def _summaries(
    blueprint: Blueprint, workdir: epath.Path | None, lock: WorkdirLock, *, is_chief: bool
) -> Summaries:
    settings = blueprint.settings
    if not is_chief:
        return Summaries(None, (), lock.may_write, None)
    memory = MemoryWriter(len(settings.members or ())) if workdir is None else None
    return Summaries(workdir, settings.writers, lock.may_write, memory)


def _runner_and_status(blueprint: Blueprint, summaries: Summaries) -> tuple[Runner, Status]:
    runner = blueprint.runner(blueprint.signature)
    if isinstance(runner, PopulationRunner):
        return runner, MemberStatus(runner, summaries)
    return runner, Status(runner)


def _batches(blueprint: Blueprint) -> BatchStream:
    if blueprint.source is None:
        return PushedStream(blueprint.layouts)
    return PrefetchedStream(blueprint.source, blueprint.layouts, blueprint.gatherer)
