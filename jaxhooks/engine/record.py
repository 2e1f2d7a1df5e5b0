"""What a checkpoint holds beside the state. Its JSON form is part of the checkpoint format."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any, Self

from jaxhooks import exact_json
from jaxhooks.data.sources import Bookmark, Position


@dataclass(frozen=True)
class Record:
    """A new field needs a default, for the checkpoints that lack it.

    Attributes:
        data: each process's `Position`, as a dict.
        hooks: each hook's encoded state, by key.
        pauses: by hook key, what `Agenda.get_state` gave.
        metrics: those of the checkpoint's step.
        unwatched: the names of the leaves that did not begin finite.
        failed: by key, the schedules of the hooks that raised at this step's pause.
        stop_reason, stop_at: what hooks had asked for, and the job did not get to.
    """

    data: list[Any]
    hooks: dict[str, Any]
    pauses: dict[str, Any]
    metrics: dict[str, Any]
    unwatched: list[str]
    failed: dict[str, str] = field(default_factory=dict)
    stop_reason: str | None = None
    stop_at: int | None = None

    def to_json(self) -> dict[str, Any]:
        metrics = {}
        for name, value in self.metrics.items():
            with contextlib.suppress(TypeError):  # a hook's odd value must not cost the checkpoint
                metrics[str(name)] = exact_json.encode(value)
        return vars(self) | {"metrics": metrics}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        metrics = {name: exact_json.decode(value) for name, value in saved["metrics"].items()}
        return replace(cls(**saved), metrics=metrics)

    def position(self, process: int, processes: int) -> Position:
        if len(self.data) != processes and any(entry["bookmark"] for entry in self.data):
            raise ValueError(
                f"The checkpoint holds the iterator states of {len(self.data)} processes, which "
                f"{processes} cannot take over. Resume on {len(self.data)}, or start a new workdir "
                "from jh.restore(...)."
            )
        entry = self.data[process if len(self.data) == processes else 0]
        return Position(entry["batches"], entry["bookmark"] and Bookmark(**entry["bookmark"]))
