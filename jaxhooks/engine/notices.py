"""Tells of a job that would run, but probably not as it was meant to."""

from collections.abc import Sequence

import jax
from etils import epath

from jaxhooks.data.stream import BatchStream
from jaxhooks.engine.blueprint import Blueprint
from jaxhooks.engine.fates import Fates
from jaxhooks.log import logger, warn
from jaxhooks.programs.member_settings import HOW_TO_READ, refuse_twins, settings_of, settings_read
from jaxhooks.programs.program import StepProgram
from jaxhooks.programs.tracing import TracedStep
from jaxhooks.protocol.hook import may_read_settings
from jaxhooks.trees import some_of

_MANY_PROGRAMS = 4
_RESUME_DID_NO_STEP = (
    "The job in %(workdir)s had already stopped at step %(step)d, for the reason %(reason)r, so "
    "this start did no step, and its result is the checkpoint's. To train on, %(more)s. To start "
    "again, use a new workdir."
)
_FORK_DID_NO_STEP = (
    "This job starts from step %(step)d, and stops there for the reason %(reason)r. Its parent's "
    "steps count, and its hooks have the parent's state. To train on, %(more)s."
)


def warn_of_likely_mistakes(programs: Sequence[StepProgram], blueprint: Blueprint) -> None:
    """`programs` are a job's, of which the last was just compiled."""
    if len(programs) == 1 and not programs[0].traced.changes_state:
        warn(
            "The step function returns its state unchanged, so nothing is trained. "
            "Return the updated state."
        )
    if blueprint.settings.fuse is True and not programs[-1].strategy.is_fused:
        logger.warning(
            "fuse=True has no effect for (%s). Steps share a program only if `train` can stack "
            "their batches, which must be on the host and take at most 4 MiB each.",
            programs[-1].layout.name,
        )
    if len(programs) == _MANY_PROGRAMS:
        warn(
            f"The step has been compiled for {_MANY_PROGRAMS} shapes of batch, and each new "
            f"one recompiles it. The last two were ({programs[-2].layout.name}) and "
            f"({programs[-1].layout.name}). Pad batches to one shape, or to a few."
        )


def refuse_idle_fork(
    step: int, last_step: int | None, reason: str | None, batches: BatchStream
) -> None:
    """A fork stops at `step`, where it began. Raises if it was clearly meant to train."""
    problem = "so this fork would take no step, and return its parent's model."
    if last_step is not None and last_step < step:
        raise ValueError(
            f"The last step is to be {last_step}, but start_from is at step {step}, {problem} The "
            f"parent's steps count: for {last_step} more, write steps={step + last_step}."
        )
    if reason == "data" and batches.began_otherwise():
        raise ValueError(
            f"`batches` are not the parent's, and end within the {batches.position} that it has "
            f"trained on, {problem} To read them from their beginning, write "
            'start_from=jh.Fork(parent, data="restart").'
        )


def check_idle_settings(traced: TracedStep, blueprint: Blueprint, *, is_resumed: bool) -> None:
    """Refuses members that would be identical, and tells of other settings that nothing reads."""
    configs = blueprint.settings.members
    if not configs:
        return
    read = blueprint.built_from | settings_read(traced.jaxpr, settings_of(traced))
    # Members can also get their differences from a checkpoint, or from the host.
    may_differ = is_resumed or "io_callback" in traced.primitives
    if not (may_differ or any(map(may_read_settings, blueprint.settings.hooks))):
        refuse_twins(configs, read)
    varied = [name for name in configs[0] if len({config[name] for config in configs}) > 1]
    idle = [name for name in varied if name not in read]
    if idle and jax.process_index() == 0:
        logger.warning(
            "The members differ in %s, but neither the initial state nor the step depends on "
            "that, so it does not change their training. %s",
            some_of(idle),
            HOW_TO_READ,
        )


def warn_of_no_step(
    workdir: epath.Path | None, step: int, reason: str, fates: Fates | None
) -> None:
    """The job has resumed in `workdir`, or with None is a fork."""
    if jax.process_index() != 0 or reason == "data":  # of which the batches tell
        return
    more = "raise `steps`" if reason == "steps" else "change the hook that stops it"
    if fates and fates.stop_reason:
        more = "give a member's state to a job of its own, as all have stopped for good"
    logger.warning(
        _FORK_DID_NO_STEP if workdir is None else _RESUME_DID_NO_STEP,
        {"workdir": workdir, "step": step, "reason": reason, "more": more},
    )
