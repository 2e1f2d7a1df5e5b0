"""Takes a job's checkpoints and resumes from them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxhooks.checkpointing.store import CheckpointInfo, CheckpointStore, Retention
from jaxhooks.engine.record import Record
from jaxhooks.errors import ReplayError

if TYPE_CHECKING:
    from jaxhooks.engine.job import Job


class Saver:
    """A save that fails does not raise here: it fails the job, on all processes.

    Attributes:
        retentions: what hooks want kept. With none, only what is asked for is saved, and kept.
        unsaved: something has changed since the last checkpoint.
    """

    def __init__(self, job: Job) -> None:
        self.retentions: list[Retention] = []
        self.unsaved = True
        self._job = job
        self._checkpoints = None if job.workdir is None else CheckpointStore(job.workdir)

    @property
    def may_save(self) -> bool:
        """After a failure the last good step is saved, if this start has done any."""
        agreement = self._job.agreement
        return agreement.may_save and (self._job.has_trained or not agreement.failure)

    def load(self, at_most: int | None = None) -> tuple[int, list[jax.Array], Record] | None:
        """The step, traced leaves and record of the newest good checkpoint."""
        if self._checkpoints is None:
            return None
        form = self._job.runner.form
        found = self._checkpoints.resume(form.skeleton.fill(form.specs), at_most)
        return None if found is None else (found.step, found.leaves, Record.from_json(found.record))

    def reload(self, step: int) -> list[jax.Array]:
        """The leaves of exactly that checkpoint, for a replay."""
        found = self.load(at_most=step)
        if found is None or found[0] != step:
            raise ReplayError(f"the checkpoint of step {step} is gone")
        return found[1]

    def save(self) -> bool:
        """Starts a save of the paused job, and says whether that worked."""
        job = self._job
        assert self._checkpoints is not None
        with job.activity("saving", f"saving step {job.step}"):
            own = self._record().to_json()
            shared = job.agree(own if job.agreement.is_chief else {"data": own["data"]})
            if not self.may_save:
                return False
            record = shared[0] | {"data": [each["data"][0] for each in shared]}
            scalars = {name: float(v) for name, v in job.metrics.items() if _is_scalar(v)}
            keep = self._keep if self.retentions else None
            job.summaries.flush()  # so that no curve is behind the checkpoint
            with self._failing_the_job():
                state = job.runner.state()
                self._checkpoints.save(job.step, state, record, metrics=scalars, keep=keep)
            self.unsaved = False
            job.agree()
            return job.agreement.may_save

    def check(self) -> None:
        """Notices a save that has failed in the background."""
        if self._checkpoints is not None:
            try:
                self._checkpoints.check()
            except Exception as error:  # at every run, so without a context manager
                self._job.agreement.fail(error, may_save=False)

    def wait(self) -> None:
        """Returns when the last save is committed, or has failed."""
        if self._checkpoints is not None:
            waiting = self._job.activity("saving", "waiting for a checkpoint to be committed")
            with waiting, self._failing_the_job():
                self._checkpoints.wait()

    def close(self) -> None:
        if self._checkpoints is not None:
            try:
                if not self._job.agreement.abandoned:
                    self.wait()
            finally:
                self._checkpoints.close(wait=False)

    @contextlib.contextmanager
    def _failing_the_job(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._job.agreement.fail(error, may_save=False)

    def _record(self) -> Record:
        job, runner = self._job, self._job.runner
        names = runner.leaf_names() if runner.unwatched else []
        agendas = dict(zip(job.roster.keys, job.planner.agendas, strict=True))
        states = {key: agenda.get_state(job.step) for key, agenda in agendas.items()}
        finished = job.ends_in_order
        return Record(
            data=[asdict(job.tape.position(runner.position))],
            hooks=job.roster.get_states(),
            pauses={key: state for key, state in states.items() if state},
            metrics=job.metrics,
            unwatched=[names[index] for index in sorted(runner.unwatched)],
            failed={key: repr(agendas[key].schedule) for key in job.roster.failed_in("at_pause")},
            stop_reason=None if finished else job.agreement.stop_reason,
            stop_at=None
            if finished and job.agreement.stop_at == job.step
            else job.agreement.stop_at,
        )

    def _keep(self, checkpoints: Sequence[CheckpointInfo]) -> Collection[int]:
        return {step for retention in self.retentions for step in retention(checkpoints)}


def _is_scalar(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.ndim == 0 and np.can_cast(value.dtype, np.float64, "same_kind")
    return isinstance(value, int | float)
