"""What a job has done besides steps on consecutive batches, which a later replay must know."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Self

from jaxhooks.exact_json import Json

_MOST_REPLACEMENTS = 100


@dataclass
class Course:
    """Its fields are part of the checkpoint format. What a rollback has undone is not in it.

    Attributes:
        forked_at: the step at which it took over from another job, if it did.
        jumps: for each rollback, its step and the number of batches after which it went on there.
        replaced_at: the latest steps after which a hook has replaced the state.
        skip_on, unwatched: the metrics for which it has skipped updates, and the leaves that did
            not count for that.
        uncounted, born_at: what forks have done to its optimizers, as in a `CountHistory`.
    """

    forked_at: int | None = None
    jumps: list[list[int]] = field(default_factory=list)
    replaced_at: list[int] = field(default_factory=list)
    skip_on: list[str] = field(default_factory=list)
    unwatched: list[str] = field(default_factory=list)
    uncounted: dict[str, int] = field(default_factory=dict)
    born_at: dict[str, dict[str, int]] = field(default_factory=dict)

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        """Of a checkpoint that has none, nothing is known."""
        return cls(**saved or {})

    def to_json(self) -> Json:
        return asdict(self)

    def take_over(self, saved: Json) -> None:
        vars(self).update(vars(self.from_json(saved)))

    def jump(self, step: int, batches: int) -> None:
        self.jumps = [*(jump for jump in self.jumps if jump[0] < step), [step, batches]]

    def replace_state(self, step: int) -> None:
        self.replaced_at = sorted({*self.replaced_at, step})[-_MOST_REPLACEMENTS:]

    def skip(self, metrics: Iterable[str], unwatched: Iterable[str]) -> None:
        self.skip_on = sorted({*self.skip_on, *metrics})
        self.unwatched = sorted({*self.unwatched, *unwatched})
