"""A job's place in its data, and what that place knows of the source that it was reached with.

Checkpoints hold the fields of these classes. A new field needs a default, for those that lack it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from jaxhooks.data.cuts import Cut
from jaxhooks.data.orders import MOST_PERMUTED
from jaxhooks.exact_json import Json

RESTART = (
    "To keep the step and read these batches from their beginning, give the job a new workdir and "
    'start_from=jh.Fork(old_workdir, data="restart").'
)
_SAMPLED_ROWS = 16


@dataclass(frozen=True)
class Bookmark:
    """An iterator's own state, encoded, after `batches` batches.

    Attributes:
        is_portable: any process can take it over, since it counts batches and holds no rows.
    """

    batches: int
    state: Json
    is_portable: bool = False


@dataclass(frozen=True)
class Sizes:
    """The numbers of rows, over all processes, of some consecutive batches.

    Attributes:
        last: that of the last batch.
        usual: that of all but single shorter batches, or 0 if they vary more.
        count: how many batches had the usual number.
    """

    last: int = 0
    usual: int = 0
    count: int = 0

    def after(self, rows: int, batches: int = 1) -> "Sizes":
        """The sizes after that many more batches of `rows` rows."""
        if rows == self.usual or not self.count:
            return Sizes(rows, rows, self.count + batches)
        is_short_one = batches == 1 and rows < self.usual == self.last
        return Sizes(rows, self.usual if is_short_one else 0, self.count)


@dataclass(frozen=True)
class Position:
    """How many batches were trained on, and a bookmark before the last of them.

    Attributes:
        cut: for `jh.epochs`, what tells the row at which those batches end.
        sizes: those of the batches so far, if they are known.
        share: the index and the count of the share of the data that the process reads.
        first_rows: `sample_of` the rows of the first batch.
        first_columns: `sample_of` those of each of its arrays, if it has several.
        first_step: the step at which the job began to read this data.
        most_permuted: which of the `orders` the job gets from `jh.epochs`, even through a wrapper.
    """

    batches: int = 0
    bookmark: Bookmark | None = None
    cut: Cut | None = None
    sizes: Sizes | None = None
    share: list[int] | None = None
    first_rows: list[int] = field(default_factory=list)
    first_columns: list[list[int]] = field(default_factory=list)
    first_step: int = 0
    most_permuted: int | None = MOST_PERMUTED

    @property
    def step(self) -> int:
        """The job's step, if each batch that a rollback has skipped counts as one."""
        return self.first_step + self.batches

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        position = replace(cls(**saved), most_permuted=saved.get("most_permuted"))  # none in 0.1.0
        if saved.get("cut"):
            position = replace(position, cut=Cut(**saved["cut"]))
        if saved.get("sizes"):
            position = replace(position, sizes=Sizes(**saved["sizes"]))
        if saved["bookmark"]:
            fields = dict(saved["bookmark"])
            rows = fields.pop("rows", None)  # where older checkpoints have a steady batch size
            sizes = Sizes().after(rows) if rows else position.sizes
            position = replace(position, bookmark=Bookmark(**fields), sizes=sizes)
        return position


def sample_of(digests: Sequence[int] | np.ndarray) -> list[int]:
    """The smallest digests of some rows. Those of the shares' samples are the whole batch's."""
    return [int(row) for row in np.unique(np.asarray(digests, np.uint64))[:_SAMPLED_ROWS]]


def fits_sample(digests: np.ndarray, sample: list[int]) -> bool:
    """Whether rows with these digests may be among those of which `sample` was taken."""
    is_complete = len(sample) < _SAMPLED_ROWS
    return all(row in sample for row in sample_of(digests) if is_complete or row <= sample[-1])
