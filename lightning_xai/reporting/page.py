"""The report as one self-contained page, with no script and nothing to fetch."""

import base64
import functools
import re
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup, escape
from matplotlib.colors import Normalize, to_hex

from lightning_xai.core.shapes import Curve, Grid, View
from lightning_xai.reporting import figures, pictures, summary, words
from lightning_xai.reporting.drawing import panel_svgs
from lightning_xai.reporting.report import Report

PANEL_WIDTHS = {1: 400, 2: 400, 3: 340, 4: 264}  # By the number of panels in a row.


def render(report: Report, *, framed: bool = False) -> str:
    trends = [
        figure
        for section in report.sections
        for figure in figures.curve_figures(report, figures.trend_curves(report, section))
    ]
    return fill("report.html", report=report, failed=report.failed(), trends=trends, framed=framed)


def fill(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def _panels(figure: figures.Figure[Curve]) -> dict[str, Any]:
    count = len(figure.panels)
    columns = count if count <= 4 else 3 if count in (5, 6, 9) else 4
    svgs = panel_svgs(figure, PANEL_WIDTHS[columns])
    urls = [f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}" for svg in svgs]
    return {"columns": columns, "width": PANEL_WIDTHS[columns], "urls": urls}


def _sentence(text: str) -> Markup:
    """Intervals are set quietly, so that the sentence can be read past them."""
    return Markup(re.sub(r"\[[-+\d.,%e]+, [-+\d.,%e]+\]", r"<small>\g<0></small>", str(escape(text))))


def _view_groups(views: list[View]) -> list[list[View]]:
    """A picture stays on one line with its maps."""
    groups: list[list[View]] = []
    for view in views:
        if not (groups and view.heat):
            groups.append([])
        groups[-1].append(view)
    return groups


def _shade(value: float, scale: Normalize) -> str:
    return f"background:{to_hex(pictures.SHADES(scale(value)))};color:{pictures.ink_on(scale(value))}"


def _heat_map(grid: Grid, scale: Normalize) -> str:
    return pictures.data_url(pictures.coloured(scale(np.array(grid.values, dtype=float))))


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_xai.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(
        figures=figures,
        pictures=pictures,
        summary=summary,
        words=words,
        panels_of=_panels,
        scale_of=lambda figure: Normalize(*figures.value_range(figure.panels)),
        sentence=_sentence,
        view_groups=_view_groups,
        shade=_shade,
        heat_map=_heat_map,
    )
    return templates
