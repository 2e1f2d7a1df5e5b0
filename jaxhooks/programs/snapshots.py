"""`Snapshot`: a point in a job, from which it can go on."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from jaxhooks import exact_json
from jaxhooks.checkpointing.manifest import Address
from jaxhooks.data.positions import Position
from jaxhooks.exact_json import Json
from jaxhooks.trees import Leaves

Record = dict[str, Json]
"""The state of each part of a job, by name. It is part of the checkpoint format.

    data                    each process's `Position`
    hooks, pauses           by a hook's key: its state, and what `Agenda.get_state` gave
    failed                  by key, the schedules of the hooks that raised at this step's pause
    metrics                 those of the step
    unwatched               the names of the leaves that did not begin finite
    stop_reason, stop_at    what hooks had asked for, and the job did not get to
    rollback_to             the step that a rollback returns to from here on, if not this one
    save_wait               the `RecoveryTimer`'s `wait_secs`, before this save
    best, directions        `Directions.kept` and `Directions.sure`
    course                  the `Journal`
    scores                  the `ExtremeScores`
    hyperparameters         the `Hyperparameters`
    members                 a population's `MemberStatus`
    job                     the `Description` that the next start is compared with
    micro_batches           the number that `make_step(micro_batches="auto")` keeps
"""

# What a record has in the place of a field that is newer than its checkpoint.
_DEFAULTS: Record = {
    "failed": {},
    **dict.fromkeys(["stop_reason", "stop_at", "rollback_to", "best", "directions"]),
    **dict.fromkeys(["course", "scores", "hyperparameters", "members", "job", "save_wait"]),
    "micro_batches": None,
}


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint, a copy of the state, a fork's parent and a result all give one.

    Attributes:
        load: returns the state's leaves, in buffers that may be donated.
        metrics: those of `step`.
        position: where the batches go on. None leaves them where they are.
        record: it is empty in a copy for a replay, which changes no part of the job.
        bytes_used: the size of all batches up to `step`, in a copy for a replay.
        last_change: in such a copy, the journal's newest `SetValues`, which the leaves include.
        new_schedules: in a fork's, the counts that were set to the number of updates done.
        is_recovery: its checkpoint is a recovery save.
        is_adopted: it is a fork's, from a checkpoint that another program has saved.
        parents: in a fork's, the parent of each member, or None for a fresh one.
        overwritten: in a fork's, the numbers of the leaves whose initial values have no effect.
        settings_to_set: in a fork's, by member, the settings that it begins by changing.
    """

    step: int
    load: Callable[[], Leaves]
    metrics: dict[str, Any]
    position: Position | None = None
    record: Record = field(default_factory=dict)
    bytes_used: int = 0
    last_change: object = None
    new_schedules: Collection[Address] | None = None
    is_recovery: bool = False
    is_adopted: bool = False
    parents: Sequence[int | None] = ()
    overwritten: Collection[int] = ()
    settings_to_set: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def of_checkpoint(cls, step: int, leaves: Leaves, record: Record) -> Self:
        """It can be loaded once."""
        metrics = {name: exact_json.decode(value) for name, value in record["metrics"].items()}
        return cls(step, lambda: leaves, metrics, record=_DEFAULTS | record)


def no_leaves() -> Leaves:
    """The `load` of a snapshot that must not keep its arrays alive."""
    return []


def encoded_metrics(metrics: Mapping[str, Any]) -> dict[str, Json]:
    encoded = {}
    for name, value in metrics.items():
        with contextlib.suppress(TypeError):  # a hook's odd value must not cost the checkpoint
            encoded[str(name)] = exact_json.encode(value)
    return encoded
