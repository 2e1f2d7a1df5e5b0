"""Evaluates a job's checkpoints from another process, as they appear."""

import contextlib
import signal
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath
from jax.sharding import Mesh

from jaxhooks import checks
from jaxhooks.checkpointing.reading import restore
from jaxhooks.cluster.peers import Peers
from jaxhooks.devices.mesh import choose_mesh
from jaxhooks.errors import CheckpointError
from jaxhooks.evaluation.evaluated import Evaluated
from jaxhooks.evaluation.evaluator import EvalFunction, Evaluator, peers_on
from jaxhooks.evaluation.scoring import check_arguments, check_name, check_repeatable, report
from jaxhooks.evaluation.totals import Reduce, Scores
from jaxhooks.log import logger
from jaxhooks.programs.state import InitialState
from jaxhooks.summaries.fan_out import Summaries
from jaxhooks.workdir.files import is_remote
from jaxhooks.workdir.lock import last_start, trainer_is_live
from jaxhooks.workdir.paths import WorkdirLike, resolve_path

_LOCAL_POLL_SECS, _REMOTE_POLL_SECS = 0.2, 10.0
_INTERRUPTIONS = {None, "killed", "error", *signal.Signals.__members__}  # a new start may follow
_SKIPPED: Any = object()


def evaluate_checkpoints(
    eval_fn: EvalFunction,
    like: Any,
    batches: Any,
    workdir: WorkdirLike,
    *,
    steps: int | None = None,
    name: str = "eval",
    reduce: Reduce = "mean",
    mesh: Mesh | None = None,
    sharding: Any = None,
    constants: Mapping[str, Any] | None = None,
    time_limit: float | None = 3600,
) -> dict[int, Scores]:
    """Evaluates each checkpoint in `workdir` once, as it appears, until training has ended.

    Writes the scores to logs/`name`, and returns those of this call by step. Called again, it goes
    on where it was. The other arguments are those of `evaluate`.

    Args:
        like: as for `restore`: the state, the part that `eval_fn` needs, or a function to build it.
        sharding: of the restored state, as for `train`.
        time_limit: raise a `TimeoutError` after this many seconds with no new checkpoint. None
            waits for ever.
    """
    check_arguments(eval_fn, steps, reduce, constants)
    check_repeatable(batches, steps)
    check_name(name)
    time_limit = None if time_limit is None else checks.seconds("time_limit", time_limit)
    folder = resolve_path(workdir)
    mesh = choose_mesh(mesh, (like, dict(constants or {})))
    evaluator = Evaluator(eval_fn, batches, steps, reduce, mesh)
    if like is not None:
        form = InitialState(like, sharding, mesh)
        like = form.skeleton.fill(form.specs)
        del form  # it holds the caller's arrays
        evaluator.rehearse(like, constants or {})

    results = {}
    with peers_on(mesh) as peers:
        is_chief = peers is None or peers.index == 0
        evaluated = Evaluated(folder, name) if is_chief else None
        with contextlib.closing(Summaries(folder if is_chief else None, ())) as summaries:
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
    workdir: epath.Path, evaluated: Evaluated | None, time_limit: float | None, peers: Peers | None
) -> Iterator[tuple[int, str]]:
    """The step and digest of each, once. The chief, which has `evaluated`, looks for all."""
    idle_since = time.monotonic()
    while True:
        news: Any = None
        if evaluated is not None:
            ended = _has_ended(workdir)  # first, so that no last checkpoint can come unseen
            late = time_limit is not None and time.monotonic() - idle_since >= time_limit
            news = evaluated.take_new(), ended, late
        pending, ended, late = peers.exchange(news)[0] if peers else news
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
        time.sleep(_REMOTE_POLL_SECS if is_remote(workdir) else _LOCAL_POLL_SECS)


def _has_ended(workdir: epath.Path) -> bool:
    start = last_start(workdir)
    return start is not None and start.reason not in _INTERRUPTIONS and not trainer_is_live(workdir)


def _trainer(workdir: epath.Path) -> str:
    start = last_start(workdir)
    if start is None:
        return "no trainer has started there"
    if start.reason is None:
        return "its trainer has not ended"
    return f"its trainer was interrupted ({start.reason})"


def _restored(workdir: epath.Path, like: Any, step: int, peers: Peers | None) -> Any:
    """The state of `step`, or `_SKIPPED` if any process cannot read it."""
    try:
        state = restore(workdir, like, step)
    except (FileNotFoundError, CheckpointError) as error:
        state = _SKIPPED
        if peers:  # the others may be stuck in a collective, and then must not wait for ever
            peers.report_failure(error)
        if isinstance(error, FileNotFoundError):
            logger.info("The checkpoint of step %d was deleted before it could be read.", step)
        else:
            warnings.warn(f"{error} It is not evaluated.", stacklevel=3)
    if peers and any(peers.exchange(state is _SKIPPED)):
        peers.failure_agreed()
        return _SKIPPED
    return state
