"""`Loop`: a job whose caller makes each batch, and takes the trainer's turns."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import jax
from jax.sharding import Mesh

from jaxhooks.data.blocks import Block
from jaxhooks.data.stream import PushedStream
from jaxhooks.engine.blueprint import PUSHED
from jaxhooks.engine.job import Job
from jaxhooks.engine.result import Result
from jaxhooks.engine.session import Session
from jaxhooks.engine.trainer import Phase
from jaxhooks.forks import Fork
from jaxhooks.population.members import MemberConfig
from jaxhooks.programs.compile_cache import CacheChoice
from jaxhooks.programs.reuse import CompilerOptions
from jaxhooks.programs.strategies import Fuse
from jaxhooks.protocol.hook import Hook, Lint, StepFunction, StepsPerRun
from jaxhooks.protocol.requests import AttentionRequest
from jaxhooks.summaries.writer import Writer
from jaxhooks.training import session_for
from jaxhooks.trees import PyTree
from jaxhooks.workdir.paths import PathLike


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
        compile_cache: CacheChoice = "auto",
        lint: Lint = "auto",
        seed: int | None = None,
        constants: Mapping[str, PyTree] | None = None,
        config: Any = None,
        members: Iterable[MemberConfig] | None = None,
        start_from: Result | Fork | None = None,
        writers: Sequence[Writer] = (),
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._running = session_for(locals() | {"batches": PUSHED})
        self._stack = contextlib.ExitStack()
        self._entered: Session | None = None

    def __enter__(self) -> Self:
        if self._entered is not None:
            raise RuntimeError("This Loop has been used. Make a new one to go on or to resume.")
        with contextlib.ExitStack() as stack:
            self._entered = stack.enter_context(self._running)
            self._stack = stack.pop_all()
        self._work(_catch_up)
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
        session = self._session
        if _has_requests(session.job) and not _has_stopped(session):
            self._work(_catch_up)
        return _has_stopped(session)

    @property
    def step(self) -> int:
        """How many steps are done, those of earlier starts included."""
        job = self._session.job
        return job.step if _has_stopped(self._session) else job.runner.step

    @property
    def state(self) -> PyTree:
        """The state after `step` steps. The next `advance` donates its arrays."""
        job, result = self._session.job, self._session.result
        if result is not None:
            return result.state
        if job.is_closed:
            raise RuntimeError("Training ended in an error. Use jh.restore(workdir) for its state.")
        return job.runner.signature.refs.state.with_refs(job.state())

    @property
    def result(self) -> Result | None:
        """After the `with` block, what `train` would have returned."""
        return self._session.result

    def advance(self, batch: PyTree = None) -> dict[str, jax.Array]:
        """Takes one step, and returns its metrics as device arrays without waiting for them."""
        session = self._session
        job, batches = session.job, session.job.stepper.batches
        if _has_stopped(session):
            raise RuntimeError(
                f"Training has stopped at step {job.step}, for the reason "
                f"{job.stepper.stop_reason!r}. Call advance only while loop.should_stop is false."
            )
        assert isinstance(batches, PushedStream)
        self._work(_step_on, batches.push(batch, job.runner.leaves))
        return job.runner.exposed

    def save(self) -> None:
        """Saves a checkpoint of `step`, and returns when it is committed."""
        job = self._session.job
        if job.workdir is None:
            raise ValueError("loop.save() needs a place for checkpoints. Give the Loop a workdir.")
        if job.is_closed:
            raise RuntimeError("This Loop has ended. Call loop.save() inside its `with` block.")
        self._work(_save)

    @property
    def _session(self) -> Session:
        if self._entered is None:
            raise RuntimeError("This Loop has not begun. Write: with jh.Loop(...) as loop:")
        return self._entered

    def _work(self, work: Callable[..., None], *arguments: object) -> None:
        """Calls `work(session, *arguments)`, and ends here if the job must raise."""
        session = self._session
        session.notices.make_current()
        try:
            with session.job.isolated():
                work(session, *arguments)
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        if _has_stopped(session) and not session.job.stepper.ends_in_order:
            self._stack.close()
        session.job.stopwatch.switch("caller", "between calls of Loop.advance")


def _has_stopped(session: Session) -> bool:
    return session.trainer.phase is not Phase.TRAINING or session.job.is_closed


def _has_requests(job: Job) -> bool:
    run = job.runner.newest_run
    if run and run.has_raised:
        job.control.request(AttentionRequest())
    return job.control.has_requests


def _step_on(session: Session, block: Block) -> None:
    """Trains on the batch that was just pushed, and leaves its metrics with the runner."""
    job = session.job
    runner, step = job.runner, job.runner.step + 1
    job.stopwatch.switch("stepping", "dispatching steps")
    if _has_requests(job) or not session.trainer.step_in_open_run(block):
        _catch_up(session)
    run = runner.newest_run
    if run and run.may_be_made_up:
        run.wait_for_callbacks()
        if job.control.is_so_anywhere("a callback's error", run.has_raised):
            job.control.request(AttentionRequest())
            job.control.agree("a pause for a callback's error")
        _catch_up(session)
    if _has_stopped(session) and job.step < step:  # it has gone back to an earlier one
        runner.blank_exposed()


def _catch_up(session: Session) -> None:
    """Trains on the batches that were pushed, and serves what is then due."""
    job, trainer = session.job, session.trainer
    batches = job.stepper.batches
    if job.control.is_alone:  # several learn of requests together, in their next turn
        job.control.agree("the caller's requests")
    while trainer.phase is Phase.TRAINING and (
        batches.position < batches.received or trainer.must_pause()
    ):
        delivered = job.step
        trainer.advance()
        if job.step != delivered:
            job.control.agree("what after_run has asked for")  # so that it is due now
    job.stepper.plan_open_run()


def _save(session: Session) -> None:
    session.trainer.save_now()
    _catch_up(session)
    session.trainer.wait_for_save()
    _catch_up(session)
