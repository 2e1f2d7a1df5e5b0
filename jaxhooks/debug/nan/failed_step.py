"""Loads the step that went bad, to be run alone."""

from dataclasses import dataclass
from typing import Any

from etils import epath

from jaxhooks import checks
from jaxhooks.checkpointing.failed_steps import FORMAT, kept_spikes, spike_folder
from jaxhooks.checkpointing.folders import CheckpointFolders
from jaxhooks.checkpointing.loading import load_checked
from jaxhooks.checkpointing.manifest import RECORD, Manifest, addresses, fill, read_part
from jaxhooks.checkpointing.reading import latest_checkpoint
from jaxhooks.checkpointing.restoring import restore
from jaxhooks.trees import PyTree, is_builder, with_weak_type
from jaxhooks.workdir.failure_reports import NAN
from jaxhooks.workdir.paths import PathLike, resolve_path


@dataclass(frozen=True, kw_only=True)
class FailedStep:
    """The arguments with which `step_fn(state, batch, **keywords)` went bad.

    Attributes:
        step: Its number.
        state: The last good state, that of `step - 1`.
        batch: The rows of all processes.
        keywords: The key and what hooks fed. The job's `constants` are not kept.
    """

    step: int
    state: PyTree
    batch: PyTree
    keywords: dict[str, Any]


def load_failed_step(
    workdir: PathLike, like: PyTree = None, *, batch_like: PyTree = None, step: int | None = None
) -> FailedStep:
    """The step whose NaN or error last ended the job in `workdir`, or else its last spike.

    `step` names one of the steps that were kept, such as an earlier spike.

    `like` gives the state its classes and shardings, as for `jh.restore`, and `batch_like` the
    batch. Without them both are nested dicts, lists and tuples.
    """
    folder, step = _find(resolve_path(workdir), step)
    saved = CheckpointFolders(folder).folder(step)
    FORMAT.decode(read_part(saved, RECORD), f"The failed step in {folder}", dict)
    parts = {}
    for name, model in {"state": like, "batch": batch_like, "keywords": None}.items():
        parts[name] = _plain(saved, name) if model is None else _like(folder, step, name, model)
    return FailedStep(step=step, **parts)


def _find(workdir: epath.Path, step: int | None) -> tuple[epath.Path, int]:
    step = None if step is None else checks.whole_number("step", step)
    kept = []
    for name in (NAN, *map(spike_folder, kept_spikes(workdir)[::-1])):
        if (found := latest_checkpoint(workdir / name)) is not None:
            if step in (None, found):
                return workdir / name, found
            kept.append(found)
    if kept:
        raise FileNotFoundError(
            f"{workdir} has kept the steps {sorted(kept)}, and not step {step}. "
            "jh.debug.replay goes to any step."
        )
    raise FileNotFoundError(
        f"{workdir} holds no failed step. One is kept when a NaN or a step's error ends a job, and "
        "by a SpikeHook, if training can be replayed up to it."
    )


def _plain(saved: epath.Path, name: str) -> Any:
    manifest = Manifest.read(saved)
    outline = manifest.outline[name]
    read = load_checked(saved, manifest, dict.fromkeys(addresses(outline).values()))
    leaves = [
        with_weak_type(read[number], leaf.weak_type) if number in read else None
        for number, leaf in enumerate(manifest.leaves)
    ]
    return fill(outline, leaves)


def _like(folder: epath.Path, step: int, name: str, like: PyTree) -> Any:
    wrapped = (lambda: {name: like()}) if is_builder(like) else {name: like}
    return restore(folder, wrapped, step)[name]
