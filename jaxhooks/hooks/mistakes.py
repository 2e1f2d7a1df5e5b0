"""Refuses or tells of a job that would run, but not as it was meant to."""

from dataclasses import replace

from jaxhooks.config import are_same
from jaxhooks.data.epochs import Epochs
from jaxhooks.engine.blueprint import Blueprint
from jaxhooks.engine.job import InternalHook, Job, job_of
from jaxhooks.escaping import some_of
from jaxhooks.notices import notice
from jaxhooks.population.members import label
from jaxhooks.population.settings import HOW_TO_READ, refuse_twins, settings_in_training
from jaxhooks.programs.snapshots import Snapshot, no_leaves
from jaxhooks.programs.state import InitialState
from jaxhooks.programs.tracing import TracedStep
from jaxhooks.protocol.hook import Context, may_read_settings
from jaxhooks.protocol.views import Program

_MANY_PROGRAMS = 4


class MistakesHook(InternalHook):
    _fork: Snapshot | None = None  # the job's first, if this start forks, without its leaves

    def after_load(self, job: Job, initial: InitialState, snapshot: Snapshot | None) -> None:
        self._fork = replace(snapshot, load=no_leaves) if snapshot and job.is_fork else None

    def on_compile(self, ctx: Context, program: Program) -> None:
        job, traced = job_of(ctx), program._traced
        if job.control.error is not None:
            return
        earlier = list(job.runner.programs.ready)
        if not earlier:
            _check_first_program(job, traced, self._fork)
        if job.settings.fuse is True and not program.fused:
            notice(
                "not-fused",
                f"fuse=True has no effect for ({traced.layout.name}). Steps share a program only "
                "if `train` can stack their batches, which must be on the host and take at most "
                "4 MiB each.",
            )
        source = job.stepper.blueprint.source
        are_scheduled = source is not None and isinstance(source.given, Epochs)
        if len(earlier) + 1 == _MANY_PROGRAMS and not are_scheduled:
            notice(
                "many-shapes",
                f"The step has been compiled for {_MANY_PROGRAMS} shapes of batch, and each new "
                f"one recompiles it. The last two were ({earlier[-1].name}) and "
                f"({traced.layout.name}). Pad batches to one shape, or to a few.",
            )

    def on_idle_start(self, job: Job) -> None:
        """Refuses a fork that was clearly meant to train."""
        if self._fork is None:
            return
        step, last_step, batches = job.step, job.last_step, job.stepper.batches
        problem = "so this fork would take no step, and return its parent's model."
        if last_step is not None and last_step < step:
            raise ValueError(
                f"The last step is to be {last_step}, but start_from is at step {step}, {problem} "
                f"The parent's steps count: for {last_step} more, write steps={step + last_step}."
            )
        if job.stepper.stop_reason == "data" and self._fork.is_adopted and batches.position:
            raise ValueError(
                f"start_from has done {step} steps, and `batches` has none after that many, "
                f"{problem} If its program went through them several times, pass "
                "jh.repeat(batches). To read them from their beginning, write "
                'jh.Fork(..., data="restart").'
            )
        if job.stepper.stop_reason == "data" and batches.began_otherwise():
            raise ValueError(
                f"`batches` are not the parent's, and end within the {batches.position} that it "
                f"has trained on, {problem} To read them from their beginning, write "
                'start_from=jh.Fork(parent, data="restart").'
            )

    def end(self, ctx: Context) -> None:
        job = job_of(ctx)
        reason = job.stepper.stop_reason
        if job.stepper.has_trained or not job.is_resumed or reason == "data":  # the batches tell
            return
        more = "raise `steps`" if reason == "steps" else "change the hook that stops it"
        if job.status.stop_reason:
            more = "name the members to revive in jh.Fork(..., members=[...]), as all have stopped"
        if job.is_fork:
            text = (
                f"This job starts from step {job.step}, and stops there for the reason {reason!r}. "
                f"Its parent's steps count, and its hooks have the parent's state. To train on, "
                f"{more}."
            )
        else:
            text = (
                f"The job in {job.workdir} had already stopped at step {job.step}, for the reason "
                f"{reason!r}, so this start did no step, and its result is the checkpoint's. To "
                f"train on, {more}. To start again, use a new workdir."
            )
        notice("no-step", text)


def _check_first_program(job: Job, traced: TracedStep, fork: Snapshot | None) -> None:
    if job.settings.members:
        _check_idle_settings(traced, job.stepper.blueprint, fork, is_resumed=job.is_resumed)
    if job.optimizers:
        job.optimizers.check(traced, job.runner.state_leaves)
    if not traced.changes_state:
        notice(
            "state-unchanged",
            "The step function returns its state unchanged, so nothing is trained. "
            "Return the updated state.",
        )


def _check_idle_settings(
    traced: TracedStep, blueprint: Blueprint, fork: Snapshot | None, *, is_resumed: bool
) -> None:
    """Refuses members that would be identical, and tells of other settings that nothing reads."""
    configs = blueprint.settings.members or ()
    read = settings_in_training(traced, blueprint.built_from) | _read_by_data(blueprint)
    # Members can also get their differences from a checkpoint, or from the host.
    hooks = blueprint.settings.hooks
    may_differ = "io_callback" in traced.primitives or any(map(may_read_settings, hooks))
    if not (may_differ or is_resumed):
        refuse_twins(configs, read)
    if fork and not may_differ:
        _refuse_twins_of_one_parent(traced, blueprint, fork)
    numbers = [name for name, value in configs[0].items() if not isinstance(value, str)]
    varied = [name for name in numbers if len({config[name] for config in configs}) > 1]
    if idle := [name for name in varied if name not in read]:
        notice(
            "idle-setting",
            f"The members differ in {some_of(idle)}, but neither the step nor a leaf that it reads "
            f"depends on that, so it does not change their training. {HOW_TO_READ}",
        )


def _read_by_data(blueprint: Blueprint) -> set[str]:
    """The settings on which the members' batches depend."""
    return {"seed"} if blueprint.member_orders else set()


def _refuse_twins_of_one_parent(traced: TracedStep, blueprint: Blueprint, fork: Snapshot) -> None:
    """Raises if two members go on from one, and differ only in what its state has overwritten."""
    configs = blueprint.settings.members or ()
    kept = {name: leaves - {*fork.overwritten} for name, leaves in blueprint.built_from.items()}
    read = sorted(settings_in_training(traced, kept) | _read_by_data(blueprint))
    firsts: dict[tuple[object, ...], int] = {}
    for member, (parent, config) in enumerate(zip(fork.parents, configs, strict=True)):
        first = firsts.setdefault((parent, *(config[name] for name in read)), member)
        idle = [name for name in config if not are_same(config[name], configs[first][name])]
        if idle and parent is not None:
            raise ValueError(
                f"{label(first, configs[first])} and {label(member, config)} would be identical. "
                f"They go on from one parent, whose state replaces all that the builder makes of "
                f"{some_of(idle)}. Read that from `member` in the step, or name the leaves that "
                "it sets in jh.Fork(..., reset=pattern)."
            )
