"""What a checkpoint holds beside the state. Its JSON form is part of the checkpoint format."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from jaxhooks.engine.sources import Bookmark, Position
from jaxhooks.storage import records


@dataclass(frozen=True)
class Record:
    """Attributes:
    data: each process's position, as `position_to_json` gives it.
    hooks: each hook's encoded state, by key.
    pauses: by hook key, the steps that it has asked to pause "at" and "before".
    metrics: those of the checkpoint's step.
    unwatched: the names of the leaves that did not begin finite.
    """

    data: list[Any]
    hooks: dict[str, Any]
    pauses: dict[str, dict[str, list[int]]]
    metrics: dict[str, Any]
    unwatched: list[str]

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"metrics": records.encode(self.metrics, "ctx.metrics")}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(**saved | {"metrics": records.decode(saved["metrics"])})

    def position(self, process: int, processes: int) -> Position:
        if len(self.data) != processes and any(entry["bookmark"] for entry in self.data):
            raise ValueError(
                f"The checkpoint holds the iterator states of {len(self.data)} processes, which "
                f"{processes} cannot take over. Resume on {len(self.data)}, or start a new workdir "
                "from jh.restore(...)."
            )
        entry = self.data[process if len(self.data) == processes else 0]
        return Position(entry["batches"], entry["bookmark"] and Bookmark(**entry["bookmark"]))


def position_to_json(position: Position) -> dict[str, Any]:
    return asdict(position)
