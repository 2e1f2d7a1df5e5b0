"""Draws curves: with Matplotlib, and with no library for a notebook."""

import html
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from jaxhooks import extras
from jaxhooks.config import Config, as_text, flattened
from jaxhooks.notices import notice

_MOST_PANELS = 12
_COLUMNS = 3
_MOST_ROWS = 50
_COLORS = 10
_DASHES = ("-", "--", ":", "-.")
_MOST_LABELS = _COLORS * len(_DASHES)  # beyond these, lines look alike
_WIDTH = 240
_HEIGHT = 32


class Curve(Protocol):
    @property
    def steps(self) -> np.ndarray: ...
    @property
    def values(self) -> np.ndarray: ...


def of_history(history: Mapping[str, Curve], names: Sequence[str]) -> Any:
    panels: dict[str, dict[str, Curve]] = {}
    for name in sorted(names, key=lambda name: "/" in name):
        metric = name.rpartition("/")[2]  # "eval/loss" joins "loss", but a total has another scale
        is_kin = metric in panels and not name.startswith("total/")
        panels.setdefault(metric if is_kin else name, {})[name] = history[name]
    return limited_figure(panels)


def limited_figure(panels: Mapping[str, Mapping[str, Curve]]) -> Any:
    """Draws a `figure` of only as many panels as can be read."""
    if len(panels) > _MOST_PANELS:
        notice(
            "metric-left-out",
            f"The plot shows {_MOST_PANELS} of {len(panels)} metrics. Name those that you want.",
            on_every_process=True,
        )
    return figure(dict([*panels.items()][:_MOST_PANELS]))


def figure(panels: Mapping[str, Mapping[str, Curve]]) -> Any:
    """Axes for each title, with a line for each label."""
    extras.require("matplotlib", "plot", "A plot")
    from matplotlib import pyplot

    if not panels:
        raise ValueError("There is no curve to plot. A SummarySaverHook writes the step's metrics.")
    columns = min(len(panels), _COLUMNS)
    rows = -(-len(panels) // columns)
    most = max(len(each) if len(each) <= _MOST_LABELS else 0 for each in panels.values())
    is_crowded = most > 5  # so that a legend would hide the curves
    width = 4.5 + is_crowded * (0.7 + 0.07 * max(len(x) for each in panels.values() for x in each))
    size = 1 + width * columns, max(3.5, 1 + 0.2 * most) * rows
    drawn = pyplot.figure(figsize=size, layout="constrained")
    beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if is_crowded else {}
    for place, (title, curves) in enumerate(panels.items(), 1):
        axes = drawn.add_subplot(rows, columns, place, xlabel="step")
        axes.set_title(title, parse_math=False)
        axes.grid(alpha=0.3)
        for index, (label, curve) in enumerate(curves.items()):
            marker = "." if len(curve.steps) <= 50 else ""
            dashes = _DASHES[index // _COLORS % len(_DASHES)]
            axes.plot(*_outline(curve, 4000), marker=marker, linestyle=dashes, label=label)
        if [*curves] != [title] and len(curves) <= _MOST_LABELS:
            for text in axes.legend(axes.lines, [*curves], fontsize="small", **beside).get_texts():
                text.set_parse_math(False)
    return drawn


def as_html(history: Mapping[str, Curve], config: Config) -> str:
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


def _outline(curve: Curve, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Thins a curve to about `most` points, among them the ends and each stretch's extremes."""
    steps = curve.steps
    values = curve.values
    if len(steps) <= most:
        return steps, values
    width = -(-2 * len(steps) // most)
    rows = np.pad(values, (0, -len(steps) % width), "edge").reshape(-1, width)
    extremes = np.arange(len(rows)) * width + [rows.argmin(1), rows.argmax(1)]
    kept = np.unique(np.append(extremes, [0, len(steps) - 1]))
    return steps[kept], values[kept]


def _sparkline(curve: Curve) -> str:
    steps, values = _outline(curve, _WIDTH)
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
