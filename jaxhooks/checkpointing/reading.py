"""Reads checkpoints from outside the trainer. It changes nothing, so it is safe beside one."""

import functools
import math
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from etils import epath

from jaxhooks import checks
from jaxhooks.checkpointing.folders import CheckpointFolders
from jaxhooks.checkpointing.loading import in_groups, load_checked
from jaxhooks.checkpointing.manifest import Manifest
from jaxhooks.checkpointing.scores import ExtremeScores
from jaxhooks.checkpointing.thinned import ThinnedFolders, members_in
from jaxhooks.cluster.peers import compile_alike
from jaxhooks.errors import CheckpointChanging, CheckpointError, DamagedCheckpointError
from jaxhooks.escaping import some_of
from jaxhooks.goal import Directions, Goal
from jaxhooks.notices import notice
from jaxhooks.population.members import (
    MEDIAN,
    checked_member,
    curve_name,
    population_in,
    split_curve_name,
)
from jaxhooks.summaries.json_lines import log_names
from jaxhooks.summaries.reading import read_logs
from jaxhooks.workdir import files
from jaxhooks.workdir.claims import trainer_is_live
from jaxhooks.workdir.paths import PathLike, resolve_path

ELEMENTS_AT_ONCE = 2**26

T = TypeVar("T")


def latest_checkpoint(workdir: PathLike) -> int | None:
    """The step of the newest complete checkpoint in `workdir`, or None."""
    folders = CheckpointFolders(resolve_path(workdir))
    while True:
        steps = folders.steps()
        latest = next(folders.complete(steps[::-1]), None)
        # A trainer may have deleted all of these, after it committed a newer one.
        if latest is not None or folders.steps() == steps:
            return None if latest is None else latest.step


def checkpoints(workdir: PathLike) -> list[int]:
    """The steps of the complete checkpoints in `workdir`, ascending. None is a thinned one."""
    folders = CheckpointFolders(resolve_path(workdir))
    return [manifest.step for manifest in folders.complete(folders.steps())]


def read_newest(
    workdir: PathLike,
    step: int | None,
    load: Callable[[epath.Path, Manifest], T],
    wait_secs: float | None = None,
    member: int | None = None,
) -> T:
    """What `load` makes of the folder of `step`, or else of the newest in which it finds no damage.

    With `step` and the one `member` that `load` reads, that may be a thinned checkpoint.

    Raises FileNotFoundError if there is no such checkpoint within `wait_secs`.
    """
    folders = CheckpointFolders(resolve_path(workdir))
    deadline = time.monotonic() + (wait_secs or 0)
    while True:
        steps = folders.steps()
        damage = []
        for candidate in steps[::-1] if step is None else {step} & {*steps}:
            try:
                compile_alike()
                read = functools.partial(load, folders.folder(candidate))
                state = folders.read_beside_trainer(candidate, read)
            except CheckpointChanging:
                continue
            except DamagedCheckpointError as error:
                damage.append(f"The checkpoint {folders.folder(candidate)} is damaged: {error}.")
                continue
            for report in damage:
                notice(
                    "checkpoint-damaged",
                    f"{report} Restoring step {candidate} instead.",
                    on_every_process=True,
                )
            return state
        if damage:
            raise CheckpointError("\n".join(damage))
        if step is not None:
            with suppress(CheckpointChanging):
                return _read_thinned(folders, step, member, load)
        if steps and folders.steps() != steps:
            continue
        if time.monotonic() >= deadline:
            which = "no checkpoint" if step is None else f"no checkpoint of step {step}"
            waited = f" after {wait_secs} s" if wait_secs else ""
            others = checkpoints(workdir)
            hint = f"It has the steps {others}." if others else "Check the path, or give wait_secs."
            raise FileNotFoundError(f"{folders.root.parent} has {which}{waited}. {hint}")
        # At random, so that many processes do not all ask at once.
        secs = files.system_of(folders.root).poll_secs * random.SystemRandom().uniform(0.5, 1)
        time.sleep(max(0, min(secs, deadline - time.monotonic())))


def _read_thinned(
    folders: CheckpointFolders,
    step: int,
    member: int | None,
    load: Callable[[epath.Path, Manifest], T],
) -> T:
    """Raises `CheckpointChanging` if that step has no thinned checkpoint, or none any more."""
    thinned = ThinnedFolders(folders.root)
    folder = thinned.folder(step)

    def manifest_with_member() -> Manifest:
        manifest = thinned.manifest(step)
        if manifest is None:
            raise CheckpointChanging
        kept = members_in(manifest)
        if member is None or checks.whole_number("member", member, minimum=0) not in kept:
            raise _lack_of_members(folders.root.parent, step, member, kept)
        return manifest

    try:
        with suppress(DamagedCheckpointError):  # a trainer may have dropped the member meanwhile
            return load(folder, manifest_with_member())
        return load(folder, manifest_with_member())
    except DamagedCheckpointError as error:
        raise CheckpointError(f"The checkpoint {folder} is damaged: {error}.") from None


def _lack_of_members(
    workdir: epath.Path, step: int, member: int | None, kept: list[int]
) -> FileNotFoundError:
    lacking = "no whole checkpoint" if member is None else f"no state of member {member}"
    return FileNotFoundError(
        f"{workdir} has {lacking} at step {step}. That checkpoint was thinned to the members whose "
        f"best step it is: {some_of(kept)}. Read one with jh.restore(workdir, "
        f"step={step}, member={kept[0]}), which a new job can take as its state. The steps "
        f"{checkpoints(workdir)} have all members, and can be forked. To keep more such steps, "
        "give CheckpointSaverHook keep= or keep_every=."
    )


def verify_arrays(folder: epath.Path, manifest: Manifest) -> None:
    """Reads all arrays, a few at a time. Raises `DamagedCheckpointError` if a checksum fails."""
    for group in in_groups(manifest, range(len(manifest.leaves)), ELEMENTS_AT_ONCE):
        load_checked(folder, manifest, dict.fromkeys(group))


def best_checkpoint(
    workdir: PathLike,
    metric: str = "eval/loss",
    *,
    best: str | None = None,
    member: int | None = None,
) -> int:
    """The step with the best `metric`, which must have a complete checkpoint.

    For a score that a hook adds, every evaluation counts, and a fork's parent's too. For a metric
    of the step function, only the saved steps compete.

    `best` is "min" or "max". By default it is the job's own direction for that metric, or else that
    of its name. The earliest checkpoint wins a tie, and NaN never wins. In a population, each
    `member` has its own, from before any failure. That checkpoint may have been thinned, so give
    `restore` the same `member`.

    A fork that resets, adds or drops a leaf outside `opt_state` holds another model, so its first
    checkpoint does not take the parent's scores.

    Raises:
        ValueError: if the best step has no checkpoint here, if no step has the metric, or if its
            direction is in doubt.
    """
    if best is not None:
        checks.one_of("best", best, ("min", "max"))
    folders = CheckpointFolders(resolve_path(workdir))
    while True:
        steps = folders.steps()
        try:
            return _best_of(folders, steps, metric, best, member)
        except ValueError:
            if folders.steps() == steps:  # or else a trainer has saved or deleted one meanwhile
                raise


def _best_of(
    folders: CheckpointFolders, steps: list[int], metric: str, best: str | None, member: int | None
) -> int:
    workdir = folders.root.parent
    manifests = list(folders.complete(steps))
    saved = {each.step: each.metrics for each in manifests if not each.is_recovery}
    if not saved:
        raise FileNotFoundError(f"{workdir} has no checkpoint. Check the path.")
    record = folders.newest_record([each.step for each in manifests])
    population = population_in(record)
    members = len(population or ())
    name = metric
    failed_at = math.inf
    if member is not None:
        member = checked_member(member, members, str(workdir))
        assert population is not None
        name = curve_name(metric, member)
        failed_at = population.failed_at.get(member, math.inf)
        # These come last, since a whole checkpoint goes only after its thinned one is there.
        thinned = ThinnedFolders(folders.root).with_member(member)
        saved = {each.step: each.metrics for each in thinned} | saved
    extremes = ExtremeScores.from_json(record.get("scores"))

    median = curve_name(metric, MEDIAN)
    is_per_member = extremes.best(Goal(median, "min")) or any(median in m for m in saved.values())
    if member is None and is_per_member:
        raise ValueError(
            f"Each of the {members} members in {workdir} has its own {metric!r}. "
            "Say whose best step you want, with member=."
        )

    logged = _logged_scores(workdir, name, max(saved))
    with_saves = {step: metrics[name] for step, metrics in saved.items() if name in metrics}
    if not (logged or with_saves or extremes.best(Goal(name, "min"))):
        raise _lack_of_scores(workdir, saved, metric)
    goal = Goal(name, Directions.of(record).goal(metric, best).best)
    values = logged | extremes.best(goal) | with_saves
    values = {step: value for step, value in values.items() if step < failed_at}
    scored = saved.keys() & values.keys()
    forked_at = (record.get("course") or {}).get("forked_at")
    if forked_at not in logged | with_saves:  # the fork has changed the model that had that score
        scored -= {forked_at}
    overall = goal.best_step({step: {name: value} for step, value in values.items()})
    found = goal.best_step({step: {name: values[step]} for step in sorted(scored)})
    if overall is None:
        raise _lack_of_scores(workdir, saved, metric)
    if found is not None and values[found] == values[overall]:
        return found

    problem = f"The best {name!r} in {workdir} is {values[overall]:.6g}, at step {overall}, but "
    if forked_at is not None and overall <= forked_at:
        problem += "that is a step of the job from which it was forked. Restore it from that job."
    else:
        problem += (
            "that step has no checkpoint: it was never saved, its save failed, or it was deleted. "
            f"To save each new best, train with CheckpointSaverHook(keep_best={metric!r})."
        )
    if found is not None:
        problem += f" For the best that is here, {values[found]:.6g}, restore step={found}."
    raise ValueError(problem)


def _lack_of_scores(
    workdir: epath.Path, saved: dict[int, dict[str, float]], metric: str
) -> ValueError:
    names = sorted({split_curve_name(n)[0] for each in saved.values() for n in each} - {metric})
    return ValueError(
        f"No checkpoint in {workdir} has a number for the metric {metric!r}. They "
        f"have: {', '.join(map(repr, names)) or 'none'}. Name one of those, or train with "
        f"CheckpointSaverHook(keep_best={metric!r})."
    )


def _logged_scores(workdir: epath.Path, name: str, newest: int) -> dict[int, float]:
    """The values by step of a curve outside logs/train, which holds no means of several steps.

    They cover what records lack: the steps after the `newest` checkpoint, and older workdirs.
    """
    logs = [log for log in log_names(workdir) if log != "train" and name.startswith(f"{log}/")]
    curve = read_logs(workdir).series.get(name) if logs else None
    if curve is None:
        return {}
    points = dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))
    if trainer_is_live(workdir):  # a later step may be on its way to storage
        return {step: value for step, value in points.items() if step <= newest}
    return points
