"""Which figures a section has, and how each line in them looks. Nothing is drawn here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from lightning_xai.core.shapes import CLEAN, Curve, Grid, Section, Series
from lightning_xai.reporting.report import Report
from lightning_xai.reporting.words import marked, number, split_name

Panel = TypeVar("Panel", Curve, Grid)

INK, SLATE, GREY = "#1f2937", "#5b6472", "#8a93a0"
# The first six stay apart under the common kinds of colour blindness.
COLOURS = (
    *("#2a6fdb", "#e2711d", "#12956f", "#c2439a", "#c9a100", "#45b3e0", "#7a4fd0", "#c1272d"),
    *("#7c9a1e", "#8a5a36", "#f08fb0", "#0d5c75", "#f4b36b", "#a99be8", "#74d0a8"),
)
MARKERS = "osD^v"
DASHES = ((4.0, 2.0), (1.0, 1.6), (6.0, 1.6, 1.0, 1.6), (2.0, 3.0))


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str = ""
    dashes: tuple[float, ...] = ()


@dataclass(frozen=True)
class Figure(Generic[Panel]):
    """Panels under one title. `legend` gives each series and level the same look in all of them."""

    key: str
    title: str
    caption: str
    panels: list[Panel]
    legend: dict[str, Look]


def curve_figures(report: Report, curves: Sequence[Curve]) -> list[Figure[Curve]]:
    """Curves as figures, with the names of failed explainers marked."""
    failed = report.failed()
    figures = []
    for panels in _by_key([curve for curve in curves if any(series.y for series in curve.series)]):
        panels = [
            replace(
                curve,
                panel=marked(split_name(curve.panel), curve.explainer, failed),
                series=[_named(series, curve, failed) for series in curve.series if series.y],
            )
            for curve in panels
        ]
        first = panels[0]
        figures.append(Figure(first.key, first.title, first.caption, panels, _legend(report, panels)))
    return figures


def grid_figures(report: Report, grids: Sequence[Grid]) -> list[Figure[Grid]]:
    """Grids as figures, with the names of failed explainers marked."""
    failed = report.failed()
    named = [
        replace(
            grid,
            panel=marked(split_name(grid.panel), grid.explainer, failed),
            rows=[marked(split_name(name), name, failed) for name in grid.rows],
            columns=[marked(split_name(name), name, failed) for name in grid.columns],
        )
        for grid in grids
        if any(value is not None for row in grid.values for value in row)
    ]
    figures = []
    for panels in _by_key(named):
        first, (low, high) = panels[0], value_range(panels)
        scale = "" if first.rows or first.columns else f" Dark is {number(low)} and bright is {number(high)}."
        figures.append(Figure(first.key, first.title, first.caption + scale, panels, {}))
    return figures


def trend_curves(report: Report, section: Section) -> list[Curve]:
    """The headline stats over a fit, a panel for each stat and explainer and a line for each split."""
    rows = [row for row in report.history if row["audit"] == section.name]
    steps, epochs = ({row[clock] for row in rows} for clock in ("step", "epoch"))
    if len(steps) < 2:
        return []
    clock = "epoch" if len(epochs) == len(steps) else "step"  # Validation may run several times an epoch.
    panels: dict[tuple[str, str], dict[str, list[dict]]] = {}
    for stat in section.headline:
        for row in rows:
            if row["stat"] == stat:
                panels.setdefault((stat, row["explainer"]), {}).setdefault(row["split"], []).append(row)

    def line(split: str, points: list[dict]) -> Series:
        x, y, low, high = ([point[part] for point in points] for part in (clock, "value", "low", "high"))
        return Series(split, x, y, low, high)

    return [
        Curve(
            key="trend",
            title=section.title,
            caption="",
            x_label=clock,
            y_label=stat,
            series=[line(split, points) for split, points in lines.items()],
            panel=", ".join(filter(None, (stat, explainer))),
            explainer=explainer,
        )
        for (stat, explainer), lines in panels.items()
    ]


def value_range(grids: Iterable[Grid]) -> tuple[float, float]:
    values = [value for grid in grids for row in grid.values for value in row if value is not None]
    return min(values), max(values)


def _by_key(shapes: list[Panel]) -> list[list[Panel]]:
    groups: dict[str, list[Panel]] = {}
    for shape in shapes:
        groups.setdefault(shape.key, []).append(shape)
    return list(groups.values())


def _named(series: Series, curve: Curve, failed: dict[str, str]) -> Series:
    explainer = "" if series.explainer == curve.explainer else series.explainer  # Else the panel is marked.
    series = replace(series, label=marked(split_name(series.label), explainer, failed))
    if isinstance(series.x[0], str):
        return replace(series, x=[marked(split_name(str(name)), str(name), failed) for name in series.x])
    return series


def _is_bare(series: Series) -> bool:
    """Dense lines, and controls that were not measured, such as a diagonal, get no markers."""
    if isinstance(series.x[0], str) or len(series.x) == 1:
        return False
    return len(series.x) > 16 or (series.control and not series.low)


def _legend(report: Report, panels: list[Curve]) -> dict[str, Look]:
    """A split or an explainer keeps its colour throughout a report, wherever the figure allows."""
    stats = [stat for section in report.sections for stat in section.stats if stat.logged]
    failed = report.failed()
    splits = dict.fromkeys(stat.split for stat in stats if stat.split != CLEAN)
    explainers = dict.fromkeys(marked(s.explainer, s.explainer, failed) for s in stats if s.explainer)
    usual = {
        split_name(CLEAN): INK,
        **dict(zip(splits, COLOURS, strict=False)),
        **dict(zip(explainers, COLOURS, strict=False)),
    }
    series = [series for curve in panels for series in curve.series]
    labels = list(dict.fromkeys(s.label for s in series if not s.control))
    colours: dict[str, str] = {}
    for label in labels:
        if label in usual and usual[label] not in colours.values():
            colours[label] = usual[label]
    spare = [colour for colour in COLOURS if colour not in colours.values()] or [GREY]
    for place, label in enumerate(label for label in labels if label not in colours):
        colours[label] = spare[place % len(spare)]
    bare = {s.label for s in series if _is_bare(s)}

    def marker(place: int, label: str) -> str:
        return "" if label in bare else MARKERS[place % len(MARKERS)]

    legend = {label: Look(colours[label], marker(i, label)) for i, label in enumerate(labels)}

    controls = dict.fromkeys(s.label for s in series if s.control and s.label not in legend)
    levels = dict.fromkeys(name for curve in panels for name in curve.levels if name not in legend)
    for i, label in enumerate(controls | levels):
        dashes = DASHES[i % len(DASHES)]
        legend[label] = Look(GREY, marker(i, label), dashes) if label in controls else Look(SLATE, "", dashes)
    return legend
