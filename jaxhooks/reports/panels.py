"""Chooses a page's charts: which curves share one, in which colours, and in what order."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxhooks.population.members import SET_CURVES, Change, Population
from jaxhooks.reports.comparison import Comparison, Row, RowGroup, labels_of
from jaxhooks.reports.drawing import COLORS, GREY, NARROW, WIDE, Drawing, Line, draw_curves
from jaxhooks.reports.facts import Facts
from jaxhooks.summaries.outlines import has_range
from jaxhooks.summaries.series import Series, is_event, is_timing, panels_of

MOST_PANELS = 19
_MOST_COMPARED = 7  # panels with many lines
_MOST_GREY = 32  # lines in a panel
_LONG_NUMBER = re.compile(r"(?<==)-?\d+\.\d{8,}(e-\d+)?")
_COUNTS = ("nan/", "spikes/", "goodput/")  # which the page tells of in other ways


class Panel(NamedTuple):
    """`note` says what its bands are, or what it leaves out."""

    title: str
    lines: Sequence[Line]
    drawing: Drawing
    note: str = ""


def of_job(facts: Facts, reach: Sequence[int]) -> tuple[list[Panel], int]:
    """A lone job's panels, the first of them wide, and how many more there would be."""
    history = facts.history
    names = [name for name in history if not name.startswith(_COUNTS)]
    names = [x for x in names if not (is_event(x) and x.removeprefix(SET_CURVES) in history)]
    by_title = panels_of(history, names)
    main = facts.main_curve

    def rank(title: str) -> tuple[bool, ...]:
        has_score = any(map(facts.is_score, by_title[title]))
        return main not in by_title[title], is_timing(title), not has_score, is_event(title)

    titles = sorted(by_title, key=rank)
    panels: list[Panel] = []
    for title in titles[:MOST_PANELS]:
        curves = [*by_title[title].items()][: len(COLORS)]
        is_stepped = title.startswith(SET_CURVES)
        lines = [
            Line(name, _held(curve, reach), color, is_stepped=True)
            if is_stepped
            else Line(name, curve, color, "steps", origin=facts.first_step)
            for (name, curve), color in zip(curves, COLORS, strict=False)
        ]
        note = "" if panels else _of_bands(lines)
        drawing = draw_curves(lines, NARROW if panels else WIDE, reach)
        panels.append(Panel(title, lines, drawing, note))
    return panels, len(titles) - len(panels)


def of_rows(
    comparison: Comparison, ranked: Sequence[Row], jobs: Mapping[str, Facts], reach: Sequence[int]
) -> tuple[list[Panel], int]:
    """A line for each job or member. The first few of `ranked` get colours."""
    is_one_job = len({row.workdir for row in ranked}) == 1
    band = "steps" if len(ranked) <= len(COLORS) else None
    chosen = _colored(len(ranked))

    def lines_of(metric: str) -> list[Line]:
        lines = []
        for place, color in chosen.items():
            row = ranked[place]
            curve = comparison.histories[row].get(metric)
            label = f"member {row.member}" if is_one_job else str(row)
            has_failed = comparison.has_failed(row)
            origin = jobs[row.workdir].first_step
            if curve is not None:
                label += " (failed)" * has_failed
                lines.append(Line(label, curve, color, band, may_leave=has_failed, origin=origin))
        return lines

    return _compared(comparison, lines_of, _left_out(len(ranked), len(chosen)), reach)


def of_groups(
    comparison: Comparison, ranked: Sequence[RowGroup], over: Sequence[str], reach: Sequence[int]
) -> tuple[list[Panel], int]:
    """A median and quartiles for each group. The first few of `ranked` get colours."""
    labels = [_LONG_NUMBER.sub(lambda x: f"{float(x[0]):.4g}", each) for each in labels_of(ranked)]
    if len(ranked) == 1:
        labels = [f"all {len(ranked[0].rows)}"]
    chosen = _colored(len(ranked))

    def lines_of(metric: str) -> list[Line]:
        lines = []
        for place, color in chosen.items():
            band = comparison.band(ranked[place], metric)
            label = f"{labels[place]} ({band.lacks})" if band.lacks else labels[place]
            has_failures = any(map(comparison.has_failed, ranked[place].rows))
            shading = None if color == GREY else "members"
            lines.append(Line(label, band, color, shading, may_leave=has_failures))
        return lines

    notes = [f"median and quartiles over {', '.join(over)}", _left_out(len(ranked), len(chosen))]
    return _compared(comparison, lines_of, "; ".join(filter(None, notes)), reach)


def of_lineages(population: Population, ranked: Sequence[int], reach: Sequence[int]) -> list[Panel]:
    """Which member each has descended from over time, and each setting that has changed."""
    lineages = {member: population.lineages.get(member, ()) for member in ranked}
    changes = [change for lineage in lineages.values() for change in lineage]
    numbers = [name for name, value in population.given[0].items() if not isinstance(value, str)]
    settings = [
        name
        for name in numbers
        if any(np.ptp(_along(population, *each, name, reach).values) for each in lineages.items())
    ]
    chosen = {ranked[place]: color for place, color in _colored(len(ranked), 1).items()}

    def panel(title: str, setting: str | None) -> Panel:
        lines = []
        for member, color in chosen.items():
            curve = _along(population, member, lineages[member], setting, reach)
            lines.append(Line(f"member {member}", curve, color, is_stepped=True))
        return Panel(title, lines, draw_curves(lines, NARROW, reach, is_whole=setting is None))

    panels = [panel(name, name) for name in settings[: _MOST_COMPARED - 2]]
    has_copies = any(change.source is not None for change in changes)
    return [panel("ancestor", None), *panels] if has_copies else panels


def _along(
    population: Population,
    member: int,
    lineage: Sequence[Change],
    setting: str | None,
    reach: Sequence[int],
) -> Series:
    """A setting along a member's lineage, or with None the number of its ancestor."""
    founder = member
    if lineage:
        founder = lineage[0].member if lineage[0].source is None else lineage[0].source
    steps = [min(reach), *(change.step for change in lineage)]
    values: list[object] = [founder, *(change.member for change in lineage)]
    if setting is not None:
        values = [population.given[founder][setting], *(x.config[setting] for x in lineage)]
    return _held(Series(np.array(steps), np.array(values, np.float64)), reach)


def _held(curve: Series, reach: Sequence[int]) -> Series:
    """With its last value again at the end of the job."""
    end = max([*reach, curve.steps[-1]])
    return Series(np.append(curve.steps, end), np.append(curve.values, curve.values[-1]))


def _compared(
    comparison: Comparison, lines_of: Callable[[str], list[Line]], note: str, reach: Sequence[int]
) -> tuple[list[Panel], int]:
    names = [x for x in comparison.curve_names if not (is_event(x) or x.startswith(_COUNTS))]
    names.sort(key=lambda name: (name not in comparison.metrics, name != "loss", is_timing(name)))
    panels: list[Panel] = []
    for name in names[:_MOST_COMPARED]:
        lines = lines_of(name)
        if all(line.may_leave for line in lines):
            lines = [line._replace(may_leave=False) for line in lines]
        is_wide = not panels or name == "loss"
        drawing = draw_curves(lines, WIDE if is_wide else NARROW, reach)
        panels.append(Panel(name, lines, drawing, (note or _of_bands(lines)) if is_wide else ""))
    return panels, len(names) - len(panels)


def _of_bands(lines: Sequence[Line]) -> str:
    has_band = any(line.band and has_range(line.curve) for line in lines)
    return "band: lowest to highest step" if has_band else ""


def _colored(count: int, most: int = len(COLORS)) -> dict[int, str]:
    """By place in a ranking: the first few, and in grey an even sample of the others."""
    others = np.linspace(most, count - 1, max(0, min(count - most, _MOST_GREY))).astype(int)
    return dict(enumerate(COLORS[: min(count, most)])) | dict.fromkeys(others.tolist(), GREY)


def _left_out(count: int, drawn: int) -> str:
    if count <= len(COLORS):
        return ""
    sample = f"{drawn - len(COLORS)} of " if drawn < count else ""
    return f"the first {len(COLORS)} of the table in colour, and {sample}the others in grey"
