"""Training with the loop left to the engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from jaxhooks.engine.hook import Hook
from jaxhooks.engine.session import Result, Session
from jaxhooks.engine.settings import StepFunction, StepsPerRun, WorkdirLike
from jaxhooks.storage.writer import Writer
from jaxhooks.training.arguments import settings_from


def train(
    step_fn: StepFunction,
    state: Any,
    batches: Any,
    *,
    steps: int | None = None,
    workdir: WorkdirLike | None = None,
    hooks: Iterable[Hook] = (),
    default_hooks: bool = True,
    mesh: Mesh | None = None,
    sharding: Any = None,
    steps_per_run: StepsPerRun = "auto",
    seed: int | None = None,
    constants: Mapping[str, Any] | None = None,
    writers: Sequence[Writer] = (),
    clock: Callable[[], float] | None = None,
) -> Result:
    """Trains until `steps`, the end of `batches`, or a hook's request to stop.

    Args:
        step_fn: a pure function `(state, batch) -> (state, metrics)`. It is jitted, sharded and
            donated for you. The metrics are a dict of scalars or small arrays.
        state: any pytree, which stays usable, or a function of no arguments that builds one.
        batches: a sequence or iterable of pytrees of arrays, `epochs(...)`, a function from the
            number of batches done to an iterable, or None.
        steps: the last step, in total for this workdir.
        workdir: where checkpoints and logs go. Training resumes if it holds a checkpoint.
        hooks: called in this order, before the defaults. One replaces a default of its class.
        default_hooks: whether to add the defaults.
        mesh: by default all devices on one "data" axis, over which batches are split.
        sharding: of the state: "fsdp", partition specs, or rules by leaf path. By default each
            leaf keeps what it has, or else is replicated.
        steps_per_run: how many steps are dispatched together. It changes only speed.
        seed: if given, `step_fn` also gets `key=`, derived from it and the step.
        constants: keywords for `step_fn` that are never donated, copied or saved.
        writers: trackers that get all summaries too.
        clock: gives the time in seconds, in place of `time.monotonic`, for tests of timed hooks.

    Raises:
        KeyboardInterrupt: on Ctrl-C, after saving. Its `result` is what would have been returned.
        SystemExit: on SIGTERM, after saving, with status 143.
    """
    settings = settings_from(
        step_fn=step_fn,
        steps=steps,
        workdir=workdir,
        hooks=hooks,
        default_hooks=default_hooks,
        mesh=mesh,
        sharding=sharding,
        steps_per_run=steps_per_run,
        seed=seed,
        constants=constants,
        writers=writers,
        clock=clock,
    )
    with Session.running(settings, state, batches) as session:
        del state  # a checkpoint may stand in for it
        session.train()
    assert session.result is not None
    return session.result
