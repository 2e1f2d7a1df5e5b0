"""Starts a job, and ends it so that nothing is lost and nothing is left running."""

import contextlib
import signal
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from etils import epath

from jaxhooks.devices.peers import Peers
from jaxhooks.engine.engine import Engine
from jaxhooks.engine.errors import NanLossDuringTrainingError, PeerError
from jaxhooks.engine.finite import FiniteCheck
from jaxhooks.engine.job import Job
from jaxhooks.engine.schedule import Schedule
from jaxhooks.engine.settings import Settings
from jaxhooks.engine.signals import Signals
from jaxhooks.log import logger, root_logger_held
from jaxhooks.storage.workdir import Tenancy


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

    def __init__(self, job: Job) -> None:
        self.job = job
        self.engine = Engine(job)

    def turn(self) -> None:
        try:
            self.engine.turn()
        except BaseException:  # the engine lets through only what leaves the state unusable
            self.job.stopped = True
            raise

    @classmethod
    @contextlib.contextmanager
    def running(cls, settings: Settings, state: Any, batches: Any) -> Iterator["Session"]:
        with root_logger_held(), _joined() as peers:
            session = cls(Job(settings, state, batches, _workdir(settings, peers), peers))
            del state  # a checkpoint may stand in for it, and the caller may let go of it
            job, signals = session.job, Signals(session.job.agreement)
            with signals, _recorded(job) as tenancy:
                try:
                    session._begin(tenancy)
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

    def _begin(self, tenancy: Tenancy | None) -> None:
        job, runner = self.job, self.job.runner
        job.roster.start_afresh()
        self._restore_or_build()
        if tenancy is not None:
            tenancy.record_start(job.step)
        job.summaries.rewind(job.step)
        for index in job.roster.overriding["begin"]:
            job.roster.call(index, "begin")
            job.agree()
            if job.agreement.failure:
                raise job.agreement.failure
        if not job.resumed:
            runner.unwatched = set(FiniteCheck(runner.leaves).spoiled())

        overriding = job.roster.overriding
        for index, hook in enumerate(job.settings.hooks):
            if not isinstance(hook.schedule, Schedule | None):
                raise TypeError(
                    f"{type(hook).__name__}.schedule is {hook.schedule!r}, but must be None or a "
                    "Schedule, such as jh.Schedule(every_steps=100)."
                )
            agenda = job.planner.agendas[index]
            agenda.schedule = hook.schedule
            agenda.pauses = index in overriding["at_pause"]
            agenda.inspects = index in overriding["before_step"]
        job.rewind_points.enabled = bool(overriding["on_halt"])
        job.agree()
        job.planner.start_at(job.step, job.agreement.now, served=job.resumed)
        job.activity.switch("stepping", "dispatching steps")

    def _restore_or_build(self) -> None:
        job, runner = self.job, self.job.runner
        initial, job.initial = job.initial, None
        assert initial is not None
        found = job.saver.load()
        if found is None:
            runner.load(initial.build(), 0, 0)
            job.rewind_points.set(initial.build, {})
            return
        step, leaves, record = found
        position = record.position(job.agreement.process, job.agreement.processes)
        job.tape.start_at(position)
        runner.load(leaves, step, position.batches)
        runner.unwatched = {
            index for index, name in enumerate(runner.leaf_names()) if name in record.unwatched
        }
        runner.check_finite()  # compiled now, and not in the middle of training
        job.take_over(step, record)
        job.resumed, job.saver.unsaved = True, False
        if job.agreement.is_chief:
            logger.info("Resuming from step %d in %s.", step, job.workdir)

    def _finish(self) -> None:
        job = self.job
        job.tape.stop_pushing()
        while not job.stopped:
            self.turn()
        job.activity.switch("hooks", "stopping")
        job.saver.wait()
        job.agree()
        reason = job.stop_reason
        if job.ends_in_order:
            job.roster.call_all("end")
            job.agree()
        if reason is not None and job.runner.leaves:
            self.result = Result(job.runner.state(), job.step, job.metrics, reason)

    def _close(self) -> None:
        job, agreement = self.job, self.job.agreement
        job.stopped = True
        with contextlib.ExitStack() as stack:  # each runs, last first, whatever the others raise
            stack.callback(job.rewind_points.clear)
            stack.callback(job.runner.release)
            stack.callback(
                job.tape.close, 0 if agreement.abandoned else 1 if agreement.signal else 10
            )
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


@contextlib.contextmanager
def _joined() -> Iterator[Peers]:
    peers = Peers()
    try:
        yield peers
    except BaseException as error:
        if not isinstance(error, PeerError):
            peers.report_failure(error)
        raise
    finally:
        peers.close()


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
def _recorded(job: Job) -> Iterator[Tenancy | None]:
    """Holds the workdir's lock, and notes there why the job stopped."""
    if job.workdir is None or not job.agreement.is_chief:
        yield None
        return
    with contextlib.closing(Tenancy(job.workdir)) as tenancy:
        try:
            yield tenancy
        except BaseException as error:
            reason = "nan" if isinstance(error, NanLossDuringTrainingError) else "error"
            reason = "SIGINT" if job.agreement.abandoned else reason
            tenancy.record_stop(job.step, reason, f"{type(error).__name__}: {error}")
            raise
        tenancy.record_stop(job.step, job.stop_reason or "error")
