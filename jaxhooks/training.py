"""`train`, and the job that its arguments describe."""

import dataclasses
import functools
import inspect
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from jax.sharding import Mesh, PartitionSpec

from jaxhooks.checkpointing.folders import refuse_mistaken_workdir
from jaxhooks.config import plain_config
from jaxhooks.data.sources import Batches
from jaxhooks.devices.isolation import is_debugging_nans
from jaxhooks.devices.mesh import choose_mesh
from jaxhooks.engine.result import Result
from jaxhooks.engine.session import Session, running
from jaxhooks.forks import Fork, fork_of, read_parent
from jaxhooks.hooks.changes.hook import ChangesHook
from jaxhooks.hooks.compile_ahead import CompileAheadHook
from jaxhooks.hooks.defaults import checked_hooks, with_defaults, with_guard
from jaxhooks.hooks.lint import LintHook
from jaxhooks.hooks.memory import MemoryHook
from jaxhooks.hooks.mistakes import MistakesHook
from jaxhooks.hooks.steering import SteeringHook
from jaxhooks.population.members import MemberConfig, checked_members
from jaxhooks.programs.compile_cache import CacheChoice, resolve_cache
from jaxhooks.programs.reuse import CompilerOptions
from jaxhooks.programs.strategies import Fuse
from jaxhooks.protocol.hook import Hook, Lint, Settings, StepFunction, StepsPerRun
from jaxhooks.summaries.writer import Writer
from jaxhooks.trees import PyTree
from jaxhooks.workdir.paths import PathLike, resolve_workdir

_INTERNAL_HOOKS = (MemoryHook, MistakesHook, ChangesHook, CompileAheadHook, SteeringHook, LintHook)


def train(
    step_fn: StepFunction,
    state: PyTree,
    batches: Batches,
    *,
    steps: int | None = None,
    workdir: PathLike | None = None,
    hooks: Iterable[Hook] = (),
    default_hooks: bool = True,
    mesh: Mesh | None = None,
    sharding: Any = None,
    batch_sharding: Any = None,
    steps_per_run: StepsPerRun = "auto",
    fuse: Fuse = "auto",
    compiler_options: CompilerOptions | None = None,
    compile_cache: CacheChoice = "auto",
    lint: Lint = "auto",
    seed: int | None = None,
    constants: Mapping[str, PyTree] | None = None,
    config: Any = None,
    members: Iterable[MemberConfig] | None = None,
    start_from: Result | Fork | None = None,
    writers: Sequence[Writer] = (),
    clock: Callable[[], float] | None = None,
) -> Result:
    """Trains until `steps`, the end of `batches`, or a hook's request to stop.

    Ints and floats of the state come back as weakly typed arrays, which are promoted as in
    `lax.scan`. A `jax.Ref` is trained, sharded and saved as its value: the step, hooks and the
    result each get new refs. An NNX variable in two places stays one, under the name of the first.
    A step that changes a static leaf in place, or writes to a ref outside the state, is refused.
    Leaves must have the device's default layout, and four-bit ones need a JAX newer than 0.10.2.

    Without `jax_enable_x64`, a 64-bit value that narrowing would change beyond rounding is an
    error, in the state or in any leaf that the step reads. The job stops before that step, and
    saves. The same holds for `evaluate`, `predict` and exports. Keys count steps from 1, and repeat
    after 2**32.

    By default a run takes about 0.2 s, or up to 1 s on a CPU with many hundreds of leaves. A number
    as `steps_per_run` counts from this start. A pause splits such a run, and so do 256 MB of
    batches or 16 MB of metrics. A change of the batches' shape does if the metrics change with it,
    if the step has a host callback, or if there are several processes. No length causes a
    compilation.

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
        mesh: by default the one that the shardings name or the state is on, or else the ambient
            one, or else all devices on one "data" axis, over which batches are split.
        sharding: of the state: "fsdp", partition specs, or rules by leaf path. By default each
            leaf keeps what it has, or else is replicated.
        batch_sharding: of the batches, in the forms of `sharding`. By default axis 0 is split over
            "data". `P()` leaves a batch whole.
        steps_per_run: how many steps' metrics hooks get at a time. It changes only speed.
        fuse: whether steps share a program. "auto" goes by the platform and the step's work.
        compiler_options: XLA's options for the step's program.
        compile_cache: the folder in which compiled programs are kept for later processes, or False.
            "auto" is JAX's cache if you have set one, or else a private folder of bounded size.
        lint: "auto" reads the step's program at a first start, and tells of bugs that give no
            error. "raise" also takes a few steps on a copy, and refuses a job with such a bug.
        seed: if given, `step_fn` also gets `key=`, derived from it and the step.
        constants: keywords for `step_fn` that are never donated, copied or saved.
        config: the job's settings, as a mapping or a dataclass. They are only recorded: for
            `history`, TensorBoard and trackers, and so that a resume can say which have changed.
        members: trains a population, with a member for each of these dicts of numbers, such as
            `grid` gives. `state` then gets the settings that it names, and `step_fn` gets them as
            `member` if it takes that. All members see the same batches, whole, unless those are
            `jh.epochs(..., seed="member")`.
        start_from: another job's result, or a `Fork`. It gives this job its step, its place in the
            data, its hooks' state and the leaves that it has. A checkpoint in `workdir` goes first.
        writers: trackers that get all summaries too.
        clock: gives the time in seconds, in place of `time.monotonic`, for tests of timed hooks.

    Raises:
        KeyboardInterrupt: on Ctrl-C, after saving. Its `result` is what would have been returned.
        SystemExit: on SIGTERM, after saving, with status 143.

    Examples:
        >>> def step(mean, batch):
        ...     return 0.5 * mean + 0.5 * batch.mean(), {"loss": (mean - 3) ** 2}
        >>> result = jh.train(step, 0.0, jh.epochs(np.full(64, 3.0), 16), steps=50, workdir="run")
        >>> result.step, float(result.state)
        (50, 3.0)
    """
    starting = session_for(locals())
    del state, start_from  # so that their arrays can be freed
    with starting as session, session.job.isolated():
        session.trainer.train()
    assert session.result is not None
    return session.result


def session_for(arguments: dict[str, Any]) -> AbstractContextManager[Session]:
    """The job that `train`'s arguments describe, which starts when it is entered.

    It takes the states out of `arguments`, so that they can be freed.
    """
    settings = settings_for(arguments)
    fork = fork_of(arguments.pop("start_from"), settings.workdir)
    return running(
        settings,
        arguments.pop("state"),
        arguments["batches"],
        functools.partial(read_parent, fork) if fork else None,
        internal_hooks=[hook() for hook in _INTERNAL_HOOKS],
    )


def with_all_arguments(job: Mapping[str, Any], asker: str) -> dict[str, Any]:
    """Those of `train`'s arguments, with the defaults of the others. Errors call them `asker`."""
    try:
        bound = inspect.signature(train).bind(**job)
    except TypeError as error:
        raise TypeError(f"{asker} must be the arguments of jh.train, but: {error}.") from None
    bound.apply_defaults()
    return bound.arguments


def settings_for(arguments: Mapping[str, Any]) -> Settings:
    """Checks `train`'s arguments, and fills in their defaults."""
    workdir, hooks = resolve_workdir(arguments["workdir"]), checked_hooks(arguments["hooks"])
    if workdir is not None:
        refuse_mistaken_workdir(workdir)  # before the lock, or a start would be on record there
    if arguments["default_hooks"]:
        hooks = with_defaults(hooks, has_workdir=workdir is not None)
    elif is_debugging_nans():
        hooks = with_guard(hooks)
    given = {field.name: arguments[field.name] for field in dataclasses.fields(Settings)}
    given.update(workdir=workdir, hooks=hooks, clock=arguments["clock"] or time.monotonic)
    given.update(compile_cache=resolve_cache(arguments["compile_cache"]))
    given.update(config=plain_config(arguments["config"]))
    given.update(members=checked_members(arguments["members"]), mesh=mesh_of_job(arguments))
    if given["members"] and given["batch_sharding"] is None:
        given.update(batch_sharding=PartitionSpec())
    return Settings(**given)


def mesh_of_job(arguments: Mapping[str, Any]) -> Mesh:
    """The mesh on which `train(**arguments)` runs."""
    arrays = arguments.get("state"), arguments.get("constants")
    shardings = arguments.get("sharding"), arguments.get("batch_sharding")
    return choose_mesh(arguments.get("mesh"), arrays, shardings)
