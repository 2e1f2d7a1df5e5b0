"""Evaluates a job's checkpoints from another process, as they appear."""

import contextlib
import hashlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath
from jax.sharding import Mesh

from jaxhooks import checks
from jaxhooks.checkpointing.folders import CheckpointFolders
from jaxhooks.checkpointing.manifest import Manifest, record_in
from jaxhooks.checkpointing.reading import read_newest
from jaxhooks.checkpointing.restoring import restore
from jaxhooks.cluster.peers import Peers, joined
from jaxhooks.data.sources import Batches
from jaxhooks.devices.mesh import choose_mesh
from jaxhooks.errors import CheckpointError, DamagedCheckpointError
from jaxhooks.evaluation.evaluator import Evaluation, Evaluator, check_series_name, report
from jaxhooks.evaluation.held_out import HeldOut
from jaxhooks.evaluation.log_claims import EVALUATED, require_free_for_evaluator
from jaxhooks.evaluation.totals import EvalFunction, Reduce, Scores
from jaxhooks.log import logger
from jaxhooks.notices import notice, of_job
from jaxhooks.population.members import population_in
from jaxhooks.programs.state import InitialState
from jaxhooks.refs import Refs
from jaxhooks.summaries.fan_out import Summaries
from jaxhooks.trees import PyTree
from jaxhooks.workdir import files
from jaxhooks.workdir.claims import trainer_is_live
from jaxhooks.workdir.documents import DamagedDocument, Format
from jaxhooks.workdir.lock import last_start
from jaxhooks.workdir.paths import PathLike, resolve_path

_FORMAT = Format(1)
_SKIPPED: Any = object()


class Evaluated:
    """A checkpoint is known by its step and a digest of its state: a step can be trained anew."""

    def __init__(self, workdir: epath.Path, name: str) -> None:
        self._folders = CheckpointFolders(workdir)
        self._workdir = workdir
        self._name = name
        self._path = workdir / "logs" / name / EVALUATED
        self._digests = self._read()
        self._seen: set[str] = set()

    def take_new(self) -> list[tuple[int, str]]:
        """The step and digest of each checkpoint after the last one done, oldest first.

        A save is given out only once, even if nobody could read it.
        """
        require_free_for_evaluator(self._workdir, self._name)
        found = []
        for step in reversed(self._folders.steps()):
            try:
                manifest = Manifest.read(self._folders.folder(step))
            except DamagedCheckpointError:  # or half written, or half deleted
                continue
            if manifest.is_recovery:
                continue
            digest = _digest([leaf.checksum for leaf in manifest.leaves])
            if self._digests.get(step) == digest:
                break
            save = _digest([str(step), *manifest.files])  # Orbax names its files at random
            if save not in self._seen:
                self._seen.add(save)
                found.append((step, digest))
        return found[::-1]

    def reaches(self, step: int) -> bool:
        """Whether the log may hold scores of `step` or later ones."""
        return max(self._digests, default=-1) >= step

    def record(self, step: int, digest: str | None) -> None:
        """Notes `step` as done, or with None as being written. Later steps are forgotten."""
        require_free_for_evaluator(self._workdir, self._name)  # a trainer may have started since
        self._digests = {s: d for s, d in self._digests.items() if s < step} | {step: digest}
        files.write(self._path, _FORMAT.encode({"checkpoints": self._digests}))

    def _read(self) -> dict[int, str | None]:
        def by_step(fields: dict[str, Any]) -> dict[int, str | None]:
            return {int(step): digest for step, digest in fields["checkpoints"].items()}

        try:
            return _FORMAT.read(self._path, by_step)
        except FileNotFoundError:
            return {}
        except DamagedDocument as error:
            raise RuntimeError(
                f"{self._path} is damaged. Delete its folder to evaluate all checkpoints again. "
                f"The cause: {error}."
            ) from None


def _digest(words: list[str]) -> str:
    return hashlib.sha256(" ".join(words).encode()).hexdigest()


def evaluate_checkpoints(
    eval_fn: EvalFunction,
    like: PyTree,
    batches: Batches,
    workdir: PathLike,
    *,
    steps: int | None = None,
    name: str = "eval",
    reduce: Reduce = "mean",
    weight: str | None = None,
    batch_sharding: Any = None,
    mesh: Mesh | None = None,
    sharding: Any = None,
    constants: Mapping[str, Any] | None = None,
    time_limit: float | None = 3600,
) -> dict[int, Scores]:
    """Evaluates each checkpoint in `workdir` once, as it appears, until training has ended.

    Writes the scores to logs/`name`, and returns those of this call by step. Called again, it goes
    on where it was. `name` must differ from that of each `EvalHook` of the job. The other
    arguments are those of `evaluate`.

    It waits for a job that has not started, or that a signal, a kill or an error has interrupted.
    So to extend a finished job, start training first. Its record is `logs/<name>/evaluated.json`:
    delete that folder to score all again. A checkpoint that is damaged, or deleted before it is
    read, is skipped, though an evaluator of several processes may fail at one that is deleted
    during the read. A step that is trained again to another result is scored again. It refuses a
    population.

    Args:
        like: as for `restore`: the state, the part that `eval_fn` needs, or a function to build it.
        sharding: of the restored state, as for `train`.
        time_limit: raise a `TimeoutError` after this many seconds with no new checkpoint. None
            waits for ever.
    """
    held_out = HeldOut(batches, steps, recurs=True)
    evaluation = Evaluation(eval_fn, held_out, reduce, weight, batch_sharding)
    checks.constants(constants, "eval_fn")
    check_series_name(name)
    time_limit = None if time_limit is None else checks.seconds("time_limit", time_limit)
    folder = resolve_path(workdir)
    arrays = like, dict(constants or {})
    mesh = choose_mesh(mesh, arrays, (sharding, batch_sharding), may_be_local=True)
    refs = Refs.of(None, constants)
    if like is not None:
        form = InitialState.of(like, sharding, mesh)
        refs = Refs(form.refs, refs.constants)
        like = form.skeleton.fill(form.specs)
        del form  # it holds the caller's arrays
    evaluator = Evaluator.of(evaluation.with_refs(refs), mesh)
    if like is not None:
        evaluator.rehearse(like, constants or {})

    results = {}
    with of_job(), joined(mesh) as peers:
        evaluated = Evaluated(folder, name) if peers.is_chief else None
        with contextlib.closing(Summaries(folder if peers.is_chief else None, ())) as summaries:
            writer = summaries.writer(name)
            for step, digest in _new_checkpoints(folder, evaluated, time_limit, peers):
                state = _restored(folder, like, step, peers)
                if state is _SKIPPED:
                    continue
                results[step] = evaluator.run(state, constants or {}).scores()
                del state  # before the next one is read
                if evaluated is not None:
                    if evaluated.reaches(step):  # training went back, or an evaluator was killed
                        summaries.rewind(step - 1)
                    evaluated.record(step, None)
                    report(writer, name, step, results[step])
                    summaries.flush()
                    evaluated.record(step, digest)
    return results


def _new_checkpoints(
    workdir: epath.Path, evaluated: Evaluated | None, time_limit: float | None, peers: Peers
) -> Iterator[tuple[int, str]]:
    """The step and digest of each, once. The chief, which has `evaluated`, looks for all."""
    idle_since = time.monotonic()
    while True:
        news: Any = None
        if evaluated is not None:
            ended = _has_ended(workdir)  # first, so that no last checkpoint can come unseen
            late = time_limit is not None and time.monotonic() - idle_since >= time_limit
            news = evaluated.take_new(), ended, late
        pending, ended, late = peers.exchange(news)[0]
        for step, digest in pending:
            yield step, digest
            idle_since = time.monotonic()
        if pending:  # what was known of the trainer is stale by now
            continue
        if ended:
            return
        if late:
            raise TimeoutError(
                f"{workdir} has had no new checkpoint for {time_limit:g} s, and "
                f"{_trainer(workdir)}. Check the path and that training runs and saves, or raise "
                "time_limit."
            )
        time.sleep(files.system_of(workdir).poll_secs)


def _has_ended(workdir: epath.Path) -> bool:
    start = last_start(workdir)
    return start is not None and start.has_finished and not trainer_is_live(workdir)


def _trainer(workdir: epath.Path) -> str:
    start = last_start(workdir)
    if start is None:
        return "no trainer has started there"
    if start.reason is None:
        return "its trainer has not ended"
    return f"its trainer was interrupted ({start.reason})"


def _restored(workdir: epath.Path, like: PyTree, step: int, peers: Peers) -> Any:
    """The state of `step`, or `_SKIPPED` if any process cannot read it."""
    try:
        if population := population_in(read_newest(workdir, step, record_in)):
            raise ValueError(
                f"{workdir} holds a population of {len(population)}, but evaluate_checkpoints "
                "scores one model. Give the job an EvalHook, which scores each member, or give "
                "jh.restore(workdir, like, step, member=i) to jh.evaluate."
            )
        state = restore(workdir, like, step)
    except (FileNotFoundError, CheckpointError) as error:
        state = _SKIPPED
        peers.report_failure(error)  # the others may be stuck in a collective
        if isinstance(error, FileNotFoundError):
            logger.info("The checkpoint of step %d was deleted before it could be read.", step)
        else:
            notice("checkpoint-damaged", f"{error} It is not evaluated.", on_every_process=True)
    if any(peers.exchange(state is _SKIPPED)):
        peers.failure_agreed()
        return _SKIPPED
    return state
