"""Draws charts with Matplotlib, as SVG for a page that is light or dark.

A drawing holds only numbers. Names and marks are the page's, whose templates escape them.
"""

import contextlib
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.figure import Figure

from jaxhooks.summaries.outlines import RangedCurve, has_range, outline_of

# They can be told apart on white and on black.
COLORS = ("#3b82d6", "#e8802c", "#2da06b", "#d9508a", "#9270e0", "#1aa7b8", "#b39515", "#a5714f")
GREY = "#8a8f98"
WIDE = (1000, 300)
NARROW = (330, 190)

_INK = "#010203"  # which becomes the colour of the page's text
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 14, 20, 22  # the margins
_LARGEST = 1e100  # beyond it, the arithmetic of an axis overflows
_WIDE_SPREAD = 50  # from this ratio on, an axis is logarithmic
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxhooks",
    "font.size": 11,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.12,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 6,
    "axes.edgecolor": GREY,
    **dict.fromkeys(["text.color", "xtick.color", "ytick.color", "grid.color"], _INK),
}


class Line(NamedTuple):
    """One curve of a chart.

    Attributes:
        band: what its range is, if it is drawn: of the "steps" up to each point, or of "members".
        is_stepped: each value holds until the next.
        may_leave: only its least value need fit the axes, as when it has diverged.
        origin: the step after which the steps of its first point begin.
    """

    label: str
    curve: RangedCurve
    color: str
    band: str | None = None
    is_stepped: bool = False
    may_leave: bool = False
    origin: int = 0


@dataclass(frozen=True)
class Drawing:
    """The inside of an `<svg>` of that size, whose x-axis runs from `first` to `last`."""

    markup: Markup
    width: int
    height: int
    first: float
    last: float
    is_logarithmic: bool = False

    top = _TOP

    @property
    def bottom(self) -> int:
        return self.height - _BOTTOM

    def x_of(self, step: float) -> float:
        share = (step - self.first) / (self.last - self.first)
        return round(_LEFT + share * (self.width - _LEFT - _RIGHT), 1)


def draw_curves(
    lines: Sequence[Line],
    size: tuple[int, int],
    reach: Sequence[int] = (),
    *,
    is_whole: bool = False,
) -> Drawing:
    """The x-axis also covers the steps in `reach`. With `is_whole`, values are whole numbers."""
    with _axes(size) as axes:
        ends = [*reach]
        shown = []
        for line in sorted(lines, key=lambda line: line.color != GREY):
            is_grey = line.color == GREY
            most = size[0] // (8 if is_grey else 1 + len(lines) // 4)
            steps, *columns = outline_of(line.curve, max(most, 40))
            if not len(steps):
                continue
            values, lows, highs = map(_drawable, columns)
            axes.plot(
                steps,
                values,
                color=line.color,
                linewidth=0.7 if is_grey else 1.6,
                alpha=0.45 if is_grey else 1,
                marker="o" if len(steps) <= (1 if is_grey else size[0] // 30) else "",
                markersize=3.5,
                markeredgewidth=0,
                drawstyle="steps-post" if line.is_stepped else "default",
            )
            drawn = [values]
            ends += [steps[0], steps[-1]]
            if line.band and has_range(line.curve):
                ends.append(_shade(axes, line, steps, lows, highs))
                drawn += [lows, highs]
            shown += [np.fmin.reduce(values, keepdims=True)] if line.may_leave else drawn
        is_logarithmic = _scale(axes, np.concatenate([[], *shown]), is_whole=is_whole)
        first = min(ends, default=0)
        last = max(ends, default=1)
        margin = 0.01 * (last - first) or 1
        axes.set_xlim(first - margin, last + margin)
        steps_of_ticks = ticker.MaxNLocator(max(4, size[0] // 90), integer=True, steps=[1, 2, 5])
        axes.xaxis.set_major_locator(steps_of_ticks)
        return Drawing(_markup(axes), *size, first - margin, last + margin, is_logarithmic)


def draw_histogram(counts: np.ndarray, edges: np.ndarray, size: tuple[int, int]) -> Drawing:
    edges = _drawable(edges)
    if edges[0] == edges[-1]:
        edges = edges[0] + np.array([-0.5, 0.5]) * (abs(edges[0]) or 1)
    with _axes(size) as axes:
        axes.stairs(counts, edges, fill=True, color=COLORS[0], alpha=0.8)
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        return Drawing(_markup(axes), *size, edges[0], edges[-1])


@contextlib.contextmanager
def _axes(size: tuple[int, int]) -> Iterator[Any]:
    """Apart from pyplot, which would show it again in a notebook, and from the user's style."""
    width, height = size
    defaults: Any = {**matplotlib.rcParamsDefault, **_STYLE}
    del defaults["backend"]
    with matplotlib.rc_context(defaults):
        figure = Figure(figsize=(width / 72, height / 72))
        inner = (width - _LEFT - _RIGHT) / width, (height - _TOP - _BOTTOM) / height
        axes = figure.add_axes((_LEFT / width, _BOTTOM / height, *inner))
        axes.xaxis.set_major_formatter(_tick)
        axes.yaxis.set_major_formatter(_tick)
        yield axes


def _shade(axes: Any, line: Line, steps: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> int:
    """Draws a line's band, and returns the step at which that begins."""
    style = {"color": line.color, "alpha": 0.22, "linewidth": 0}
    if line.band == "members":
        axes.fill_between(steps, lows, highs, **style)
        return int(steps[0])
    first = min(line.origin, int(steps[0]))
    # An outline keeps the spike of a single step in sight.
    if len(steps) > 200:
        style |= {"linewidth": 0.8, "alpha": 0.4}
    edges = np.append(first, steps)
    axes.fill_between(
        edges, np.append(lows[0], lows), np.append(highs[0], highs), step="pre", **style
    )
    return first


def _drawable(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), np.clip(values, -_LARGEST, _LARGEST), np.nan)


def _scale(axes: Any, values: np.ndarray, *, is_whole: bool) -> bool:
    """Fits the y-axis to `values`, and returns whether it is logarithmic."""
    values = values[np.isfinite(values)]
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, integer=is_whole, steps=[1, 2, 5]))
    if not values.size or values.min() == values.max():
        return False
    low = values.min()
    high = values.max()
    usual = np.quantile(abs(values), 0.75)
    is_logarithmic = not is_whole
    if is_logarithmic and low > 1 / _LARGEST and high > _WIDE_SPREAD * np.quantile(values, 0.1):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(numticks=6))
    elif is_logarithmic and usual > 1 / _LARGEST and max(high, -low) > _WIDE_SPREAD * usual:
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(usual)))
        axes.yaxis.get_major_locator().set_params(numticks=7)
    else:
        is_logarithmic = False
    axes.yaxis.set_major_formatter(_tick)
    axes.minorticks_off()
    transform = axes.yaxis.get_transform()
    bottom, top = transform.transform(np.array([low, high]))
    margin = 0.05 * (top - bottom)
    axes.set_ylim(*transform.inverted().transform(np.array([bottom - margin, top + margin])))
    return is_logarithmic


def _tick(value: float, _: object = None) -> str:
    for unit, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if 10_000 <= abs(value) < 1e12 and abs(value) >= unit:
            return f"{value / unit:.6g}{letter}"
    return re.sub(r"e\+?(-?)0?", r"e\1", f"{value:.5g}")


def _markup(axes: Any) -> Markup:
    file = io.StringIO()
    axes.figure.savefig(file, format="svg", transparent=True)
    svg = file.getvalue()
    svg = svg[svg.index('<g id="figure_1">') : svg.rindex("</svg>")]
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)  # they would repeat in each drawing of a page
    svg = re.sub(r"font: [^;]*;", "", svg)
    svg = re.sub(r' d="[^"]*"', lambda path: re.sub(r"(\.\d)\d+", r"\1", path[0]), svg)
    svg = re.sub(r"\s+", " ", svg).replace("xlink:href", "href")
    return Markup(svg.replace(_INK, "currentColor"))
