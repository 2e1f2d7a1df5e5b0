"""Starts a job, and ends it so that nothing is lost and nothing is left running."""

import contextlib
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from etils import epath

from jaxhooks.cluster.consistency import require_alike, require_shared
from jaxhooks.cluster.peers import Peers
from jaxhooks.data.block import Block
from jaxhooks.engine.control import joined
from jaxhooks.engine.hook_set import close_all
from jaxhooks.engine.job import Job
from jaxhooks.engine.signals import Signals
from jaxhooks.engine.start import start
from jaxhooks.engine.trainer import Engine
from jaxhooks.errors import NanLossDuringTrainingError
from jaxhooks.log import root_logger_held
from jaxhooks.protocol.settings import Settings
from jaxhooks.workdir.lock import WorkdirLock

_AS_IT_IS = contextlib.nullcontext()


@dataclass(frozen=True)
class Result:
    """How training ended.

    Attributes:
        state: the state after `step` steps.
        metrics: those of that step, on the host, with what hooks added there.
        stop_reason: "steps", "data", "nan", or the reason that a hook gave.
    """

    state: Any
    step: int
    metrics: dict[str, Any]
    stop_reason: str


class Session:
    """A job from its start to its end. Leaving `running` trains on until the job stops."""

    result: Result | None = None

    def __init__(self, settings: Settings, state: Any, batches: Any, peers: Peers) -> None:
        require_alike(peers, settings.shared)
        workdir = _workdir(settings, peers)
        with jax.set_mesh(None):
            self.job = Job(settings, state, batches, workdir, peers)
        self._engine = Engine(self.job)
        # Under another mesh of the caller's, JAX would refuse any operation on the job's arrays.
        ambient = jax.sharding.get_mesh()
        self._hides_mesh = not ambient.empty and ambient != self.job.mesh

    @classmethod
    @contextlib.contextmanager
    def running(cls, settings: Settings, state: Any, batches: Any) -> Iterator["Session"]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(root_logger_held())
            peers = stack.enter_context(joined())
            try:
                session = cls(settings, state, batches, peers)
                del state  # so that the caller can let go of it
                job, signals = session.job, Signals(session.job.agreement)
                stack.enter_context(signals)
                lock = stack.enter_context(_recorded(job))
                require_shared(peers, job.workdir)
            except BaseException:
                close_all([*settings.hooks, *(settings.writers if peers.index == 0 else ())])
                raise
            try:
                with session._own_mesh():
                    start(job, lock)
                try:
                    yield session
                except BaseException as error:
                    if job.stopped:
                        raise
                    job.agreement.fail(error)
                session._finish()
            except BaseException as error:
                job.agreement.fail(error, may_save=False)
            finally:
                session._close()
            if failure := job.agreement.error or job.agreement.failure:
                raise failure
        session._honour(signals)

    def train(self) -> None:
        """Takes turns until the job stops."""
        while not self.job.stopped:
            self._guarded(self._engine.turn)

    def step_on(self, block: Block) -> None:
        """Trains on the batch that was just pushed."""
        self.job.activity.switch("stepping", "dispatching steps")
        if not self._guarded(self._engine.extend_run, block):
            self.catch_up()

    def catch_up(self) -> None:
        """Trains on the batches that were pushed, and serves what is then due."""
        job, engine = self.job, self._engine
        if job.agreement.processes == 1:  # several learn of requests together, in their next turn
            job.agree()
        while not job.stopped and (job.runner.position < job.tape.end or engine.must_pause):
            delivered = job.step
            self._guarded(self._engine.turn)
            if job.step != delivered:
                job.agree()  # on what `after_run` has asked, so that it is due now

    def save(self) -> None:
        """Saves the step that is dispatched, and waits until that is committed."""
        job = self.job
        job.agreement.request("save")
        job.agree()
        job.saver.unsaved, job.stopped = True, False  # a job at its stop pauses there once more
        self.catch_up()
        job.saver.wait()
        job.agree()
        self.catch_up()

    def _guarded(self, work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with self._own_mesh():
                return work(*arguments)
        except BaseException:  # the engine lets through only what leaves the state unusable
            self.job.stopped = True
            raise

    def _own_mesh(self) -> Any:
        return jax.set_mesh(None) if self._hides_mesh else _AS_IT_IS

    def _finish(self) -> None:
        job = self.job
        job.tape.stop_pushing()
        self.train()
        job.activity.switch("hooks", "stopping")
        job.saver.wait()
        job.agree()
        reason = job.stop_reason
        if job.ends_in_order:
            with self._own_mesh():
                job.call_all("end")
        if reason is not None and job.recovery is None:
            self.result = Result(job.runner.state(), job.step, job.metrics, reason)

    def _close(self) -> None:
        job, agreement = self.job, self.job.agreement
        job.stopped = True
        patience = 0 if agreement.abandoned else 1 if agreement.signal else 10
        with contextlib.ExitStack() as stack:  # each runs, last first, whatever the others raise
            stack.callback(job.rewind_points.clear)
            stack.callback(job.runner.release)
            stack.callback(job.tape.close, patience)
            stack.callback(job.summaries.close)
            stack.callback(job.roster.close)
            stack.callback(job.saver.close)

    def _honour(self, signals: Signals) -> None:
        number = self.job.agreement.signal or signals.received
        if signals.deferred is not None:
            raise signals.deferred
        if number == signal.SIGINT:
            interrupt = KeyboardInterrupt(f"Stopped at step {self.job.step}.")
            interrupt.result = self.result  # type: ignore[attr-defined]
            raise interrupt
        if number is not None:
            raise SystemExit(128 + number)


def _workdir(settings: Settings, peers: Peers) -> epath.Path | None:
    writing = [type(hook).__name__ for hook in settings.hooks if hook.needs_workdir]
    if settings.workdir is not None or not writing:
        return settings.workdir
    folder = peers.exchange(tempfile.mkdtemp(prefix="jaxhooks-") if peers.index == 0 else None)[0]
    warnings.warn(
        f"{writing[0]} writes files, but the job has no workdir. Using the temporary folder "
        f"{folder} for this start. Pass workdir= to keep them and to resume.",
        stacklevel=2,
    )
    return epath.Path(folder)


@contextlib.contextmanager
def _recorded(job: Job) -> Iterator[WorkdirLock | None]:
    """Holds the workdir's lock, and notes there why the job stopped."""
    if job.workdir is None or not job.agreement.is_chief:
        yield None
        return
    with contextlib.closing(WorkdirLock(job.workdir)) as lock:
        try:
            yield lock
        except BaseException as error:
            reason = "nan" if isinstance(error, NanLossDuringTrainingError) else "error"
            reason = "SIGINT" if job.agreement.abandoned else reason
            lock.record_stop(job.step, reason, f"{type(error).__name__}: {error}")
            raise
        lock.record_stop(job.step, job.stop_reason or "error")
