"""Finds the checkpoint with the best value of a metric."""

import math
import os
from contextlib import suppress

from jaxhooks import checks
from jaxhooks.checkpointing.folders import CheckpointFolders
from jaxhooks.checkpointing.manifest import Manifest
from jaxhooks.errors import DamagedCheckpointError
from jaxhooks.workdir.paths import resolve_path


def best_checkpoint(
    workdir: str | os.PathLike[str], metric: str = "eval/loss", *, best: str = "min"
) -> int:
    """The step of the complete checkpoint with the least `metric`, or with "max" the greatest.

    The earliest wins a tie, and NaN never wins. Raises if no checkpoint has the metric, since
    `restore(step=None)` would quietly give the newest.
    """
    checks.one_of("best", best, ("min", "max"))
    folders, saved = CheckpointFolders(resolve_path(workdir)), {}
    for step in folders.steps():
        with suppress(DamagedCheckpointError):
            saved[step] = Manifest.read_complete(folders.folder(step)).metrics
    if not saved:
        raise FileNotFoundError(f"{folders.root.parent} has no checkpoint. Check the path.")
    scores = {
        step: metrics[metric] if best == "min" else -metrics[metric]
        for step, metrics in saved.items()
        if not math.isnan(metrics.get(metric, math.nan))
    }
    if not scores:
        names = sorted({name for metrics in saved.values() for name in metrics} - {metric})
        raise ValueError(
            f"No checkpoint in {folders.root.parent} has a number for the metric {metric!r}. They "
            f"have: {', '.join(map(repr, names)) or 'none'}. Name one of those, or train with "
            f"CheckpointSaverHook(keep_best={metric!r})."
        )
    return min(scores, key=scores.__getitem__)
