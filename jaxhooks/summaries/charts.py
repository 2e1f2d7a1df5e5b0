"""Draws curves: with Matplotlib, and with no library for a notebook."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxhooks.config import Config, as_text, flattened
from jaxhooks.escaping import printable
from jaxhooks.notices import notice
from jaxhooks.population.groups import Band
from jaxhooks.summaries.outlines import RangedCurve, has_range, outline_of

_MOST_PANELS = 12
_COLUMNS = 3
_MOST_ROWS = 50
_MOST_RANGES = 4  # in one panel. More would hide each other.
_COLORS = 10
_DASHES = ("-", "--", ":", "-.")
_MOST_LABELS = _COLORS * len(_DASHES)  # beyond these, lines look alike
_WIDTH = 240
_HEIGHT = 32


def limited_figure(
    panels: Mapping[str, Mapping[str, RangedCurve]], over: Sequence[str] = ()
) -> Any:
    """Draws a `figure` of only as many panels as can be read."""
    if len(panels) > _MOST_PANELS:
        notice(
            "metric-left-out",
            f"The plot shows {_MOST_PANELS} of {len(panels)} metrics. Name those that you want.",
            on_every_process=True,
        )
    return figure(dict([*panels.items()][:_MOST_PANELS]), over)


def figure(panels: Mapping[str, Mapping[str, RangedCurve]], over: Sequence[str] = ()) -> Any:
    """Axes for each title, with a line for each label. Any bands are over those settings."""
    from matplotlib import pyplot

    if not panels:
        raise ValueError("There is no curve to plot. A SummarySaverHook writes the step's metrics.")
    columns = min(len(panels), _COLUMNS)
    rows = -(-len(panels) // columns)
    most = max(len(each) if len(each) <= _MOST_LABELS else 0 for each in panels.values())
    is_crowded = most > 5 or bool(over)  # so that a legend would hide the curves
    labels = {title: [_label(*each) for each in panels[title].items()] for title in panels}
    width = 4.5 + is_crowded * (0.7 + 0.07 * max(len(x) for each in labels.values() for x in each))
    size = 1 + width * columns, max(3.5, 1 + 0.2 * most) * rows
    drawn = pyplot.figure(figsize=size, layout="constrained")
    beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if is_crowded else {}
    for place, (title, curves) in enumerate(panels.items(), 1):
        axes = drawn.add_subplot(rows, columns, place, xlabel="step")
        axes.set_title(title, parse_math=False)
        axes.grid(alpha=0.3)
        for index, (label, curve) in enumerate(curves.items()):
            marker = "." if len(curve.steps) <= (10 if isinstance(curve, Band) else 50) else ""
            dashes = _DASHES[index // _COLORS % len(_DASHES)]
            steps, values, lows, highs = outline_of(curve, 4000)
            (line,) = axes.plot(steps, values, marker=marker, linestyle=dashes, label=label)
            if len(curves) <= _MOST_RANGES and not isinstance(curve, Band) and has_range(curve):
                color = line.get_color()
                axes.fill_between(steps, lows, highs, step="pre", color=color, alpha=0.2)
        bands = [curve for curve in curves.values() if isinstance(curve, Band)]
        if bands:
            _shade(axes, bands)
        if [*curves] != [title] and len(curves) <= _MOST_LABELS:
            legend = axes.legend(axes.lines, labels[title], fontsize="small", **beside)
            if bands:
                heading = printable(f"over {', '.join(over)}")
                legend.set_title(f"median and quartiles\n{heading}")
                legend.get_title().set_fontsize("small")
            for text in (legend.get_title(), *legend.get_texts()):
                text.set_parse_math(False)
    return drawn


def _label(name: str, curve: RangedCurve) -> str:
    return f"{name} ({curve.lacks})" if isinstance(curve, Band) and curve.lacks else name


def _shade(axes: Any, bands: Sequence[Band]) -> None:
    """Draws the quartiles around each line. What has diverged may leave the axes."""
    for line, band in zip(axes.lines, bands, strict=True):
        color = line.get_color()
        axes.fill_between(band.steps, band.lows, band.highs, color=color, alpha=0.2, linewidth=0)
        if len(band.steps) == 1:  # which has no area
            axes.vlines(band.steps, band.lows, band.highs, color=color, alpha=0.4)
    extents = [value for band in bands for value in band.extent]
    if extents and min(extents) < max(extents):
        margin = 0.05 * (max(extents) - min(extents))
        axes.set_ylim(min(extents) - margin, max(extents) + margin)


def as_html(history: Mapping[str, RangedCurve], config: Config) -> str:
    rows = [
        f"<tr><th>{html.escape(name)}</th><td>{_sparkline(curve)}</td>"
        f"<td>{curve.values[-1]:.6g}</td><td>{curve.steps[-1]:,}</td></tr>"
        for name, curve in [*history.items()][:_MOST_ROWS]
    ]
    if len(history) > _MOST_ROWS:
        rows.append(f"<tr><td>and {len(history) - _MOST_ROWS:,} more</td></tr>")
    settings = ", ".join(f"{name}={as_text(value)}" for name, value in flattened(config).items())
    head = "<tr><th>curve</th><th></th><th>last</th><th>at step</th></tr>"
    return f"<p>{html.escape(settings[:2000])}</p><table>{head}{''.join(rows)}</table>"


def _sparkline(curve: RangedCurve) -> str:
    steps, values, _, _ = outline_of(curve, _WIDTH)
    finite = np.isfinite(values)
    xs = _scaled(steps[finite], _WIDTH)
    ys = _scaled(-values[finite], _HEIGHT)
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}">'
        f'<polyline points="{points}" fill="none" stroke="#1f77b4" stroke-width="1.5"/></svg>'
    )


def _scaled(values: np.ndarray, size: int) -> np.ndarray:
    if not values.size or values.min() == values.max():
        return np.full(len(values), size / 2)
    return np.asarray(np.interp(values / 2, (values.min() / 2, values.max() / 2), (1, size - 1)))
