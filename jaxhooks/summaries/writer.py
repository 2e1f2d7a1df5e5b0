"""The protocol of everything that takes summaries, and the plain forms in which they get them."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from jaxhooks.config import Config
from jaxhooks.population.members import MemberConfig

BUCKETS = 30  # as many as TensorBoard draws
_EXACT_IN_A_FLOAT = 2**53

# By a curve's name, its least and its greatest value since its last point.
Ranges = Mapping[str, tuple[float, float]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Histogram:
    """How the finite values of an array are spread. With none, `counts` and `edges` are empty."""

    counts: np.ndarray
    edges: np.ndarray  # one more than `counts`, from the least value to the greatest
    sum: float
    sum_squares: float


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    """What a tracker is told at each start.

    Attributes:
        id: the same at every start in a workdir. A fork or a copy of the workdir has its own.
        config: in plain form, and empty if the job has none.
        step: the one from which this start goes on.
        members: a population's configs. Member 3's loss comes as `loss/member_3`.
    """

    id: str
    workdir: epath.Path | None
    config: Config
    step: int
    members: Sequence[MemberConfig] = ()


class Writer:
    """Takes summaries: hooks write to `ctx.writer`, and a subclass adds a tracker to `train`.

    Each method does nothing until it is overridden. `values` maps names to values. Hooks may give
    any kind of array; a tracker gets each value in one plain form, named below, on the chief only.

    Names from a log other than `train` have its prefix, as in `eval/loss`. Steps never decrease
    without a `rewind`.
    """

    def begin(self, info: JobInfo) -> None:
        """The job calls this first, once the state is restored."""

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        """Writes single numbers. A tracker gets floats, and integers beyond 2**53 as they are."""

    def histograms(self, step: int, values: Mapping[str, Any]) -> None:
        """Arrays of any shape, or `Histogram`s. A tracker gets `Histogram`s."""

    def images(self, step: int, values: Mapping[str, Any]) -> None:
        """Arrays of (height, width) or (height, width, 1, 3 or 4 channels).

        Floats go from 0 to 1 and integers from 0 to 255. A tracker gets uint8 with three axes.
        """

    def text(self, step: int, values: Mapping[str, str]) -> None:
        """Strings, which TensorBoard shows as Markdown."""

    def rewind(self, step: int) -> None:
        """Forgets what came after `step`. Called at every start, and on a rollback."""

    def flush(self) -> None:
        """Stores what was written so far. Called before each save."""

    def end(self, reason: str) -> None:
        """The job calls this if it has called `begin`, however it ends, unless it is killed.

        `reason` is a result's `stop_reason`, "error", "nan", "spike", or a signal's name, such as
        "SIGTERM".
        """

    def close(self) -> None:
        """The job calls this once and last, however training ends."""


class RangeWriter(Writer):
    """One of jaxhooks' own writers, whose points may have ranges."""

    def points(self, step: int, values: Mapping[str, Any], ranges: Ranges) -> None:
        """As `scalars`, with the ranges of some of them."""
        raise NotImplementedError

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        self.points(step, values, {})


def check_writers(writers: object) -> None:
    if not isinstance(writers, Sequence) or not all(isinstance(one, Writer) for one in writers):
        raise TypeError(
            f"writers must be a list of jaxhooks.Writer objects, but is {writers!r}. "
            "Subclass jaxhooks.Writer, and pass writers=[YourWriter()]."
        )


def is_name(name: str) -> bool:
    """Whether a log can hold a series of that name. Event files take only UTF-8."""
    return bool(name) and (name.isascii() or name.encode(errors="ignore").decode() == name)


def in_plain_form(kind: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Converts `values` to the form in which the method `kind` of a file or a tracker gets them."""
    if type(values) is not dict and not isinstance(values, Mapping):
        raise TypeError(
            f"A writer takes a step and a dict from names to values, but got {_show(values)} for "
            "the dict. Write, for example, writer.scalars(step, {'loss': loss})."
        )
    converted = {}
    for name, value in values.items():
        if not isinstance(name, str) or not is_name(name):
            raise TypeError(f"A summary's name must be a string with text in it, but is {name!r}.")
        converted[name] = _CONVERSIONS[kind](name, value)
    return converted


def as_scalar(name: str, value: Any) -> float:
    if isinstance(value, (float, np.floating)):
        return float(value)
    if isinstance(value, int):
        return float(value) if abs(value) <= _EXACT_IN_A_FLOAT else value
    array = _real_array("scalar", name, value)
    if array.size != 1:
        raise ValueError(
            f"The scalar {name!r} must be one number, but has shape {array.shape}. "
            "Reduce it, or write it with writer.histograms."
        )
    return as_scalar(name, array.item())


def as_histogram(name: str, value: Any) -> Histogram:
    if isinstance(value, Histogram):
        return _plain_histogram(name, value)
    array = _real_array("histogram", name, value).astype(np.float64)
    finite = array[np.isfinite(array)]
    with np.errstate(over="ignore", invalid="ignore"):
        total = float(finite.sum())
        squares = float(finite @ finite)
    edges = bucket_edges(finite.min(), finite.max()) if finite.size else np.zeros(0)
    counts = np.histogram(finite, edges)[0] if finite.size else np.zeros(0, np.int64)
    return Histogram(counts=counts, edges=edges, sum=total, sum_squares=squares)


def _plain_histogram(name: str, given: Histogram) -> Histogram:
    counts, edges = (_real_array("histogram", name, part) for part in (given.counts, given.edges))
    if counts.ndim != 1 or (counts.size and edges.shape != (counts.size + 1,)):
        raise ValueError(
            f"The histogram {name!r} has counts of shape {counts.shape} and edges of shape "
            f"{edges.shape}. Give a row of counts, and one more edge than counts."
        )
    total = as_scalar(name, given.sum)
    squares = as_scalar(name, given.sum_squares)
    return Histogram(counts=counts, edges=edges, sum=total, sum_squares=squares)


def bucket_edges(low: float, high: float) -> np.ndarray:
    """The edges of equal buckets from `low` to `high`, or of a single one if those are equal."""
    share = np.linspace(0, 1, 2 if low == high else BUCKETS + 1)
    # `high - low` can overflow, and rounding can put close edges out of order.
    edges: np.ndarray = np.sort(np.clip(low * (1 - share) + high * share, low, high))
    return edges


def as_image(name: str, value: Any) -> np.ndarray:
    array = _real_array("image", name, value)
    image = array[..., None] if array.ndim == 2 else array
    if image.ndim != 3 or image.shape[2] not in (1, 3, 4) or not image.size:
        raise ValueError(
            f"The image {name!r} has shape {array.shape}, but must be (height, width) or "
            "(height, width, channels) with 1, 3 or 4 channels. Put the channels last, and give "
            "each image of a batch its own name."
        )
    scale = 1 if image.dtype.kind in "iu" else 255
    levels = np.clip(np.nan_to_num(image.astype(np.float64)), 0, 255 / scale) * scale
    pixels: np.ndarray = levels.round().astype(np.uint8)
    return pixels


def as_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(
            f"The text {name!r} must be a string, but is {_show(value)}. Decode or format it."
        )
    return value


def _real_array(kind: str, name: str, value: Any) -> np.ndarray:
    wanted = f"The {kind} {name!r} must be made of real numbers, but is"
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{wanted} {_show(value)}: {error}") from error
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{wanted} {_show(value)}. Give one number or array for each name.")
    return array


def _show(value: Any) -> str:
    return f"{reprlib.repr(value)} ({type(value).__name__})"


_CONVERSIONS = {
    "scalars": as_scalar,
    "histograms": as_histogram,
    "images": as_image,
    "text": as_text,
}
