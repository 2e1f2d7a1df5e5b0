"""`train` and `Loop`: training with the loop left to the engine, or to the user."""

import contextlib
import dataclasses
import importlib
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType, TracebackType
from typing import Any, Self

import jax
from jax.sharding import Mesh, PartitionSpec

from jaxhooks.checkpointing.folders import refuse_mistaken_workdir
from jaxhooks.config import plain_config
from jaxhooks.data.sources import Batches
from jaxhooks.devices.mesh import choose_mesh
from jaxhooks.engine.blueprint import PUSHED
from jaxhooks.engine.forks import Fork, fork_of
from jaxhooks.engine.pushed import PushedTrainer
from jaxhooks.engine.result import Result
from jaxhooks.engine.session import Session, running
from jaxhooks.engine.shield import is_debugging_nans
from jaxhooks.engine.trainer import Phase, Trainer
from jaxhooks.hooks.defaults import checked_hooks, with_defaults, with_guard
from jaxhooks.members import MemberConfig, checked_members
from jaxhooks.programs.reuse import CompilerOptions
from jaxhooks.programs.strategies import Fuse
from jaxhooks.protocol.hook import Hook, Settings, StepFunction, StepsPerRun
from jaxhooks.summaries.writer import Writer
from jaxhooks.trees import PyTree
from jaxhooks.workdir.paths import PathLike, resolve_workdir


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
    seed: int | None = None,
    constants: Mapping[str, PyTree] | None = None,
    config: Any = None,
    members: Iterable[MemberConfig] | None = None,
    start_from: Result | Fork | None = None,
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
        mesh: by default the one that the shardings name or the state is on, or else the ambient
            one, or else all devices on one "data" axis, over which batches are split.
        sharding: of the state: "fsdp", partition specs, or rules by leaf path. By default each
            leaf keeps what it has, or else is replicated.
        batch_sharding: of the batches, in the forms of `sharding`. By default axis 0 is split over
            "data". `P()` leaves a batch whole.
        steps_per_run: how many steps' metrics hooks get at a time. It changes only speed.
        fuse: whether steps share a program. "auto" goes by the platform and the step's work.
        compiler_options: XLA's options for the step's program.
        seed: if given, `step_fn` also gets `key=`, derived from it and the step.
        constants: keywords for `step_fn` that are never donated, copied or saved.
        config: the job's settings, as a mapping or a dataclass. They are only recorded: for
            `history`, TensorBoard and trackers, and so that a resume can say which have changed.
        members: trains a population, with a member for each of these dicts of numbers, such as
            `grid` gives. `state` then gets the settings that it names, and `step_fn` gets them as
            `member` if it takes that. All members see the same batches, whole.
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
    job = running(Trainer, *job_from(locals()))
    del state, start_from  # so that their arrays can be freed
    with job as session, session.trainer.shielded():
        session.trainer.train()
    assert session.result is not None
    return session.result


class Loop:
    """`train` for those who make each batch themselves, with the same arguments less `batches`.

    Leaving the `with` block stops training, saves, and ends the hooks.

    Examples:
        >>> def step(total, batch):
        ...     return total + batch.sum(), {"loss": batch.mean()}
        >>> with jh.Loop(step, 0.0, steps=3) as loop:
        ...     while not loop.should_stop:
        ...         metrics = loop.advance(np.ones(8))
        >>> float(loop.state)
        24.0
    """

    def __init__(
        self,
        step_fn: StepFunction,
        state: PyTree,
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
        seed: int | None = None,
        constants: Mapping[str, PyTree] | None = None,
        config: Any = None,
        members: Iterable[MemberConfig] | None = None,
        start_from: Result | Fork | None = None,
        writers: Sequence[Writer] = (),
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._running = running(PushedTrainer, *job_from(locals() | {"batches": PUSHED}))
        self._stack = contextlib.ExitStack()
        self._entered: Session[PushedTrainer] | None = None

    def __enter__(self) -> Self:
        if self._entered is not None:
            raise RuntimeError("This Loop has been used. Make a new one to go on or to resume.")
        with contextlib.ExitStack() as stack:
            self._entered = stack.enter_context(self._running)
            self._stack = stack.pop_all()
        self._keep_up(self._entered.trainer.catch_up)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._stack.__exit__(kind, error, traceback)

    @property
    def should_stop(self) -> bool:
        """Whether the last step is done, or a hook has stopped training."""
        trainer = self._session.trainer
        if trainer.has_requests and trainer.phase < Phase.STOPPED:
            self._keep_up(trainer.catch_up)
        return trainer.phase >= Phase.STOPPED

    @property
    def step(self) -> int:
        """How many steps are done, those of earlier starts included."""
        trainer = self._session.trainer
        return trainer.step if trainer.phase >= Phase.STOPPED else trainer.runner.step

    @property
    def state(self) -> PyTree:
        """The state after `step` steps. The next `advance` donates its arrays."""
        trainer, result = self._session.trainer, self._session.result
        if result is not None:
            return result.state
        if trainer.is_closed:
            raise RuntimeError("Training ended in an error. Use jh.restore(workdir) for its state.")
        return trainer.runner.signature.refs.state.with_refs(trainer.state())

    @property
    def result(self) -> Result | None:
        """After the `with` block, what `train` would have returned."""
        return self._session.result

    def advance(self, batch: PyTree = None) -> dict[str, jax.Array]:
        """Takes one step, and returns its metrics as device arrays without waiting for them."""
        trainer = self._session.trainer
        if trainer.phase >= Phase.STOPPED:
            raise RuntimeError(
                f"Training has stopped at step {trainer.step}, for the reason "
                f"{trainer.stop_reason!r}. Call advance only while loop.should_stop is false."
            )
        self._keep_up(trainer.step_on, trainer.push(batch))
        return trainer.runner.exposed

    def save(self) -> None:
        """Saves a checkpoint of `step`, and returns when it is committed."""
        trainer = self._session.trainer
        if trainer.workdir is None:
            raise ValueError("loop.save() needs a place for checkpoints. Give the Loop a workdir.")
        if trainer.is_closed:
            raise RuntimeError("This Loop has ended. Call loop.save() inside its `with` block.")
        self._keep_up(trainer.save_now)

    @property
    def _session(self) -> Session[PushedTrainer]:
        if self._entered is None:
            raise RuntimeError("This Loop has not begun. Write: with jh.Loop(...) as loop:")
        return self._entered

    def _keep_up(self, work: Callable[..., None], *arguments: object) -> None:
        """Has the trainer do `work`, and ends here if the job must raise."""
        trainer = self._session.trainer
        try:
            with trainer.shielded():
                work(*arguments)
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        if trainer.phase >= Phase.STOPPED and not trainer.ends_in_order:
            self._stack.close()
        trainer.leave_to_caller()


def job_from(arguments: dict[str, Any]) -> tuple[Settings, PyTree, Batches, Fork | None]:
    """From `train`'s arguments by name. It takes the states out, so that they can be freed."""
    workdir, hooks = resolve_workdir(arguments["workdir"]), checked_hooks(arguments["hooks"])
    if workdir is not None:
        refuse_mistaken_workdir(workdir)  # before the lock, or a start would be on record there
    if arguments["default_hooks"]:
        hooks = with_defaults(hooks, has_workdir=workdir is not None)
    elif is_debugging_nans():
        hooks = with_guard(hooks)
    given = {field.name: arguments[field.name] for field in dataclasses.fields(Settings)}
    given.update(workdir=workdir, hooks=hooks, clock=arguments["clock"] or time.monotonic)
    given.update(config=plain_config(arguments["config"]))
    given.update(members=checked_members(arguments["members"]), mesh=mesh_of_job(arguments))
    if given["members"] and given["batch_sharding"] is None:
        given.update(batch_sharding=PartitionSpec())
    settings = Settings(**given)
    fork = fork_of(arguments.pop("start_from"), workdir)
    return settings, arguments.pop("state"), arguments["batches"], fork


def mesh_of_job(arguments: Mapping[str, Any]) -> Mesh:
    """The mesh on which `train(**arguments)` runs."""
    arrays = arguments.get("state"), arguments.get("constants")
    shardings = arguments.get("sharding"), arguments.get("batch_sharding")
    return choose_mesh(arguments.get("mesh"), arrays, shardings)


class _Moved(ModuleType):
    """A pickled `TrainState` may name modules that were once below this one."""

    def __getattr__(self, name: str) -> object:
        if name not in ("TrainState", "Roles"):
            raise AttributeError(name)
        return getattr(importlib.import_module("jaxhooks.steps.train_state"), name)


sys.modules.update({f"{__name__}.{old}": _Moved(old) for old in ("train_state", "parameters")})
