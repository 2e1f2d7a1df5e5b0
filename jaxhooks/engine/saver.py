"""Takes a job's checkpoints and resumes from them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxhooks.engine.errors import ReplayError
from jaxhooks.engine.record import Record, position_to_json
from jaxhooks.storage.checkpoints import CheckpointInfo, Checkpoints, Retention

if TYPE_CHECKING:
    import jax

    from jaxhooks.engine.job import Job


class Saver:
    """Attributes:
    retentions: what hooks want kept. With none, only what is asked for is saved, and all is kept.
    unsaved: something has changed since the last checkpoint.
    """

    def __init__(self, job: Job) -> None:
        self.retentions: list[Retention] = []
        self.unsaved = True
        self._job = job
        self._checkpoints = job.workdir and Checkpoints(job.workdir)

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

    @property
    def may_save(self) -> bool:
        """After a failure the last good step is saved, if this start has done any."""
        agreement = self._job.agreement
        return agreement.may_save and (self._job.has_trained or not agreement.failure)

    def save(self) -> bool:
        """Starts a save of the paused job. Whether it did: a failure fails the job."""
        job, agreement = self._job, self._job.agreement
        assert self._checkpoints is not None
        with job.activity("saving", f"saving step {job.step}"):
            try:
                record = self._record().to_json()
            except Exception as error:
                record = None
                agreement.fail(error, may_save=False)
            records = job.agree(record if agreement.is_chief else record and record["data"])
            if not self.may_save:
                return False
            record = records[0] | {"data": records[0]["data"] + [data for (data,) in records[1:]]}
            job.summaries.flush()  # so that no curve is behind the checkpoint
            keep = self._keep if self.retentions else None
            try:
                self._checkpoints.save(
                    job.step, job.runner.state(), record, metrics=self._scalars(), keep=keep
                )
            except Exception as error:
                agreement.fail(error, may_save=False)
            self.unsaved = False
            job.agree()
            return agreement.may_save

    def check(self) -> None:
        """Fails the job if a save has failed in the background."""
        if self._checkpoints is not None:
            try:
                self._checkpoints.check()
            except Exception as error:
                self._job.agreement.fail(error, may_save=False)

    def wait(self) -> None:
        """Returns when the last save is committed, or has failed the job."""
        if self._checkpoints is not None:
            with self._job.activity("saving", "waiting for a checkpoint to be committed"):
                try:
                    self._checkpoints.wait()
                except Exception as error:
                    self._job.agreement.fail(error, may_save=False)

    def close(self) -> None:
        if self._checkpoints is not None:
            try:
                if not self._job.agreement.abandoned:
                    self.wait()
            finally:
                self._checkpoints.close(wait=False)

    def _record(self) -> Record:
        job = self._job
        names = job.runner.leaf_names() if job.runner.unwatched else []
        return Record(
            data=[position_to_json(job.tape.position(job.runner.position))],
            hooks=job.roster.get_states(),
            pauses={
                key: {"at": sorted(agenda.asked_at), "before": sorted(agenda.asked_before)}
                for key, agenda in zip(job.roster.keys, job.planner.agendas, strict=True)
                if agenda.asked_at or agenda.asked_before
            },
            metrics=job.metrics,
            unwatched=[names[index] for index in sorted(job.runner.unwatched)],
        )

    def _scalars(self) -> dict[str, float]:
        return {name: float(v) for name, v in self._job.metrics.items() if _is_scalar(v)}

    def _keep(self, checkpoints: Sequence[CheckpointInfo]) -> Collection[int]:
        return {step for retention in self.retentions for step in retention(checkpoints)}


def _is_scalar(value: Any) -> bool:
    return np.ndim(value) == 0 and np.can_cast(np.asarray(value).dtype, np.float64, "same_kind")
