"""A job's curves, as arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxhooks import extras
from jaxhooks.config import Config
from jaxhooks.trees import some_of


@dataclass(frozen=True, eq=False)
class Series:
    """One curve: its `steps`, ascending and each once, and the float64 `values` there."""

    steps: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.steps)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Series)
            and np.array_equal(self.steps, other.steps)
            and np.array_equal(self.values, other.values, equal_nan=True)
        )


def series_of(steps: Any, values: Any) -> Series:
    """From points in the order of their writing. Of those at one step, the last counts."""
    unique, latest = np.unique(np.asarray(steps, np.int64)[::-1], return_index=True)
    return Series(unique, np.asarray(values, np.float64)[::-1][latest])


class History(Mapping[str, Series]):
    """From the name of each curve, such as "loss" or "eval/loss", to its `Series`.

    Attributes:
        config: the job's, as it was last given. Empty if it never was.
    """

    def __init__(self, series: Mapping[str, Series], config: Config) -> None:
        self._series = {name: series[name] for name in sorted(series, key=_rank) if series[name]}
        self.config = config

    def __getitem__(self, name: str) -> Series:
        if name not in self._series:
            raise KeyError(f"There is no curve {name!r}. The curves are: {some_of(self, 30)}.")
        return self._series[name]

    def __contains__(self, name: object) -> bool:
        return name in self._series

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

    def plot(self, *names: str) -> Any:
        """A Matplotlib figure of those curves, by default of all but the job's timings.

        Curves such as "loss" and "eval/loss" share their axes.
        """
        from jaxhooks.summaries import charts

        return charts.of_history(self, names or [n for n in self if not is_timing(n)] or [*self])

    def to_pandas(self) -> Any:
        """A `DataFrame` with a row a step and a column a curve, and NaN where one has no point."""
        extras.require("pandas", "plot", "History.to_pandas")
        import pandas as pd

        columns = {name: pd.Series(each.values, each.steps) for name, each in self.items()}
        return pd.DataFrame(columns).rename_axis("step")

    def __repr__(self) -> str:
        last = max((each.steps[-1] for each in self.values()), default=0)
        return f"<History up to step {last}: {some_of(self)}>"

    def _repr_html_(self) -> str:
        from jaxhooks.summaries import charts

        return charts.as_html(self, self.config)


def is_timing(name: str) -> bool:
    return name.startswith(("goodput/", "hosts/")) or name.endswith("/sec") or name == "utilisation"


def _rank(name: str) -> tuple[bool, bool, bool, str]:
    return is_timing(name), name != "loss", not name.endswith("/loss"), name
