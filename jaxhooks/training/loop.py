"""Training with the loop left to the user."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import jax
from jax.sharding import Mesh

from jaxhooks.engine.hook import Hook
from jaxhooks.engine.job import PUSHED
from jaxhooks.engine.session import Result, Session
from jaxhooks.engine.settings import StepFunction, StepsPerRun, WorkdirLike
from jaxhooks.storage.writer import Writer
from jaxhooks.training.arguments import settings_from


class Loop:
    """`train` for those who make each batch themselves, with the same arguments less `batches`.

    Leaving the `with` block stops training, saves, and ends the hooks.
    """

    def __init__(
        self,
        step_fn: StepFunction,
        state: Any,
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
    ) -> None:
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
        self._running = Session.running(settings, state, PUSHED)
        self._stack = contextlib.ExitStack()
        self._entered: Session | None = None

    def __enter__(self) -> Self:
        if self._entered is not None:
            raise RuntimeError("This Loop has been used. Make a new one to go on or to resume.")
        with contextlib.ExitStack() as stack:
            self._entered = stack.enter_context(self._running)
            self._stack = stack.pop_all()
        self._keep_up(self._entered.catch_up)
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
        job = self._session.job
        if job.agreement.has_requests and not job.stopped:
            self._keep_up(self._session.catch_up)
        return job.stopped

    @property
    def step(self) -> int:
        """How many steps are done, those of earlier starts included."""
        job = self._session.job
        return job.step if job.stopped else job.runner.step

    @property
    def state(self) -> Any:
        """The state after `step` steps. The next `advance` donates its arrays."""
        session = self._session
        if session.result is not None:
            return session.result.state
        if session.job.runner.is_released:
            raise RuntimeError("Training ended in an error. Use jh.restore(workdir) for its state.")
        return session.job.runner.state()

    @property
    def result(self) -> Result | None:
        """After the `with` block, what `train` would have returned."""
        return self._session.result

    def advance(self, batch: Any = None) -> dict[str, jax.Array]:
        """Takes one step, and returns its metrics as device arrays without waiting for them."""
        job = self._session.job
        if job.stopped:
            raise RuntimeError(
                f"Training has stopped at step {job.step}, for the reason {job.stop_reason!r}. "
                "Call advance only while loop.should_stop is false."
            )
        block = job.tape.push(batch, job.runner.leaves)
        self._keep_up(functools.partial(self._session.step_on, block))
        return job.runner.exposed

    def save(self) -> None:
        """Saves a checkpoint of `step`, and returns when it is committed."""
        job = self._session.job
        if job.workdir is None:
            raise ValueError("loop.save() needs a place for checkpoints. Give the Loop a workdir.")
        if job.runner.is_released:
            raise RuntimeError("This Loop has ended. Call loop.save() inside its `with` block.")
        self._keep_up(self._session.save)

    @property
    def _session(self) -> Session:
        if self._entered is None:
            raise RuntimeError("This Loop has not begun. Write: with jh.Loop(...) as loop:")
        return self._entered

    def _keep_up(self, work: Callable[[], None]) -> None:
        """Has the engine do `work`, and ends here if the job must raise."""
        session = self._session
        try:
            work()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        if session.job.stopped and not session.job.ends_in_order:
            self._stack.close()
        session.job.activity.switch("caller", "between calls of Loop.advance")
