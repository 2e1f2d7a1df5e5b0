"""Draws the results of `benchmarks.peers`."""

from pathlib import Path
from typing import Any

import numpy as np

COLOURS = {
    "hand loop": "#9aa0a6",
    "Keras": "#e8b48a",
    "Keras, fused": "#c9702a",
    "jh.epochs": "#1a5fb4",
}
LABELS = {"jh.epochs": "jaxhooks"}


def draw(results: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    counts = sorted({result["devices"] for result in results})
    figure = Figure(figsize=(5.2 * len(counts), 4.4), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(counts), sharey=True, squeeze=False)[0]
    for panel, count in zip(panels, counts, strict=True):
        rows = [result for result in results if result["devices"] == count]
        names = [name for name in COLOURS if name in rows[0]["ratios"]]
        for place, name in enumerate(names):
            medians = [row["ratios"][name]["median"] for row in rows]
            centres = np.arange(len(rows)) + (place - (len(names) - 1) / 2) * 0.21
            bars = panel.barh(
                centres, medians, 0.2, color=COLOURS[name], label=LABELS.get(name, name)
            )
            panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
        panel.axvline(1, color="black", linewidth=0.6, zorder=0)
        panel.set_yticks(range(len(rows)), [row["work"] for row in rows])
        panel.set_title(f"{count} × {rows[0]['device']}")  # noqa: RUF001
        panel.set_xlabel("step time, relative to bare JAX (lower is faster)")
        panel.margins(x=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[0].legend(frameon=False, loc="center right")
    figure.savefig(path)
