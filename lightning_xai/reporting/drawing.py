"""Draw figures with Matplotlib: single panels as SVG for the page, whole figures as pictures for loggers.

Only `Figure` objects are used, so pyplot and the user's backend are never involved.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.figure
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator
from PIL import Image

from lightning_xai.reporting.figures import INK, Figure, Look, value_range
from lightning_xai.reporting.pictures import HEAT, SHADES, ink_on
from lightning_xai.reporting.shapes import Curve, Grid, Series
from lightning_xai.reporting.words import number, printable, shorten

# Lengths are in points, which the page shows as CSS pixels.
FONT = 12
LETTER = 0.56 * FONT
STYLE = {
    "text.parse_math": False,  # A `$` in a user's name is a dollar.
    "font.size": FONT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#b6bdc8",
    "axes.labelcolor": "#4b5563",
    "axes.axisbelow": True,
    "grid.color": "#e8ebf0",
    "text.color": INK,
    "xtick.color": "#b6bdc8",
    "xtick.labelcolor": "#4b5563",
    "ytick.labelcolor": "#4b5563",
    "ytick.left": False,
    "svg.fonttype": "none",  # The browser sets the text, in any script.
    "svg.hashsalt": "lightning_xai",
}
PAGE_FONTS = {"font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"]}


@contextmanager
def _style(extra: dict[str, Any]) -> Iterator[None]:
    with matplotlib.style.context(["default", STYLE, extra]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing")
        yield


def panel_svgs(figure: Figure[Curve], width: int) -> list[str]:
    """Each panel as a picture of its own, so that a page can reflow them."""
    svgs = []
    with _style(PAGE_FONTS):
        for curve in figure.panels:
            height = _height(curve)
            canvas = matplotlib.figure.Figure((width / 72, height / 72), dpi=72)
            _draw_curve(canvas, (0, 0, width, height), curve, figure)
            text = io.StringIO()
            canvas.savefig(text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
            svgs.append(text.getvalue())
    return svgs


def picture(figure: Figure[Curve] | Figure[Grid]) -> Image.Image:
    """The whole figure, with its title, caption and legend."""
    panels = figure.panels
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    cell_width = max(max(map(_width, panels)), 520 // columns)
    cell_height = max(map(_height, panels)) + 28
    width = columns * cell_width + 24
    caption = textwrap.wrap(printable(figure.caption), int(width / LETTER) - 6)
    labels = [shorten(label, 48) for label in figure.legend]
    across = max(1, int(width / (LETTER * max(map(len, labels), default=0) + 70)))
    top = 40 + 16 * len(caption)
    foot = 19 * math.ceil(len(labels) / across) + 14
    height = top + cell_height * math.ceil(len(panels) / columns) + foot
    with _style({}):
        canvas = matplotlib.figure.Figure((width / 72, height / 72), dpi=96)

        def write(x: float, y: float, text: str, weight: str = "normal", size: int = FONT) -> None:
            canvas.text(x / width, 1 - y / height, text, va="top", weight=weight, size=size)

        write(12, 10, printable(figure.title), "bold", FONT + 3)
        write(12, 32, "\n".join(caption))
        for place, panel in enumerate(panels):
            x, y = 12 + place % columns * cell_width, top + place // columns * cell_height
            write(x, y + 8, shorten(panel.panel, int(cell_width / LETTER / 1.15)), "bold")
            box = (x, height - y - cell_height, cell_width, cell_height - 28)
            (_draw_curve if isinstance(panel, Curve) else _draw_grid)(canvas, box, panel, figure)  # type: ignore[operator]
        if labels:
            handles = [Line2D([], [], **_line(look)) for look in figure.legend.values()]
            # Labels are set afterwards: Matplotlib may drop those that start with an underscore.
            legend = canvas.legend(
                handles, ["-"] * len(labels), loc="lower left", ncols=across, frameon=False
            )
            for text, label in zip(legend.get_texts(), labels, strict=True):
                text.set_text(label)
        pixels = FigureCanvasAgg(canvas)
        pixels.draw()
        return Image.fromarray(np.asarray(pixels.buffer_rgba())).convert("RGB")


Box = tuple[float, float, float, float]


def _axes(canvas: matplotlib.figure.Figure, box: Box, left: float, bottom: float, right: float = 16) -> Axes:
    """Fixed margins, since Matplotlib's layout engines would draw everything twice."""
    x, y, width, height = box
    whole_x, whole_y = canvas.get_size_inches() * 72
    return canvas.add_axes(
        ((x + left) / whole_x, (y + bottom) / whole_y, (width - left - right) / whole_x, (height - bottom - 8) / whole_y)
    )  # fmt: skip


def _categories(curve: Curve) -> list[str]:
    return list(dict.fromkeys(x for series in curve.series for x in series.x if isinstance(x, str)))


def _height(panel: Curve | Grid) -> int:
    if isinstance(panel, Grid):
        return 24 * len(panel.rows) + 80 if panel.rows else 240
    if names := _categories(panel):
        return 56 + len(names) * max(24, 8 * len(panel.series) + 10)
    return 220


def _width(panel: Curve | Grid) -> int:
    return max(340, 170 + 48 * len(panel.columns)) if isinstance(panel, Grid) else 340


def _line(look: Look) -> dict[str, Any]:
    return {
        "color": look.colour,
        "linestyle": (0, look.dashes) if look.dashes else "-",
        "linewidth": 1.3 if look.dashes else 1.9,
        "marker": look.marker,
        "markersize": 4.5,
        "markerfacecolor": "white" if look.dashes else look.colour,
    }


def _bounds(series: Series) -> np.ndarray:
    """Lower and upper ends, `(2, n)`. NaN where a point has no interval."""
    if not series.low:
        return np.full((2, len(series.y)), np.nan)
    return np.array([series.low, series.high], dtype=float)


def _limits(curve: Curve, figure: Figure[Curve]) -> tuple[float, float]:
    """Panels that show the same quantity share its scale, or they could not be compared by eye."""
    alike = [panel for panel in figure.panels if panel.y_label == curve.y_label]
    parts = [np.ravel([s.y, *_bounds(s)]) for panel in alike for s in panel.series]
    values = np.concatenate([*parts, *(list(panel.levels.values()) for panel in alike)])
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0, 1)
    margin = 0.06 * (high - low) or 0.05 * abs(high) or 0.05
    return low - margin, high + margin


def _tick(value: float, _place: int | None = None) -> str:
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e4, "k")):
        if abs(value) >= size:
            return f"{value / (1e3 if unit == 'k' else size):g}{unit}"
    return f"{round(value, 12) + 0.0:.5g}"


def _draw_curve(canvas: matplotlib.figure.Figure, box: Box, curve: Curve, figure: Figure[Curve]) -> None:
    if names := _categories(curve):
        labels = [_wrap(name, int(0.42 * box[2] / LETTER)) for name in names]
        longest = max(len(line) for label in labels for line in label.splitlines() or [""])
        axes = _axes(canvas, box, left=LETTER * longest + 14, bottom=42)
        _dots(axes, curve, names, figure.legend)
        axes.set_yticks(range(len(names)), labels, linespacing=0.95)
        axes.set(xlim=_limits(curve, figure), ylim=(len(names) - 0.5, -0.5))
        values, level = axes.xaxis, axes.axvline
    else:
        axes = _axes(canvas, box, left=58, bottom=42)
        _lines(axes, curve, figure.legend)
        axes.set(ylim=_limits(curve, figure), xlabel=printable(curve.x_label))
        values, level = axes.yaxis, axes.axhline  # type: ignore[assignment]
        values.set_label_coords(-44 / (box[2] - 74), 0.5)
    axes.xaxis.set_label_coords(0.5, -24 / (box[3] - 50))
    values.set_label_text(printable(curve.y_label))
    values.set_major_locator(MaxNLocator(4 if names else 5, steps=[1, 2, 5, 10], min_n_ticks=3))
    values.set_major_formatter(FuncFormatter(_tick))
    values.grid(True)
    for name, value in curve.levels.items():
        level(value, **_line(figure.legend[name]) | {"marker": ""}, zorder=1.5)


def _wrap(name: str, width: int) -> str:
    lines = [name] if len(name) <= width else name.rsplit(" (", 1)
    return "\n(".join(shorten(line, width) for line in lines)


def _dots(axes: Axes, curve: Curve, names: list[str], legend: dict[str, Look]) -> None:
    for place in range(1, len(names), 2):
        axes.axhspan(place - 0.5, place + 0.5, color="#f4f6f9", linewidth=0, zorder=0)
    for series in curve.series:
        places = []
        for name in series.x:
            sharing = [other for other in curve.series if name in other.x]
            offset = sharing.index(series) - (len(sharing) - 1) / 2
            places.append(names.index(str(name)) + offset * 0.8 / max(len(curve.series), 3))
        look = legend[series.label]
        axes.hlines(places, *_bounds(series), color=look.colour, linewidth=1.5)
        axes.plot(series.y, places, **_line(look) | {"linestyle": "", "markersize": 5.5})


def _lines(axes: Axes, curve: Curve, legend: dict[str, Look]) -> None:
    for series in curve.series:
        look = legend[series.label]
        x = np.array(series.x, dtype=float)
        if len(x) == 1:
            axes.vlines(x, *_bounds(series), color=look.colour, linewidth=1.5)
        elif series.low:
            axes.fill_between(x, *_bounds(series), color=look.colour, alpha=0.11, linewidth=0)
        bare = len(x) > 16 or (series.control and len(x) > 1)
        style = _line(look) | ({"marker": ""} if bare else {})
        axes.plot(x, series.y, **style, zorder=2 if series.control else 3)
    xs = sorted({float(x) for series in curve.series for x in series.x})
    whole = all(x.is_integer() for x in xs)
    if whole and len(xs) <= 6 and min(np.diff(xs), default=1) >= (xs[-1] - xs[0]) / 20 and xs != [0, 1]:
        axes.set_xticks(xs)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole and xs != [0, 1]))
    axes.xaxis.set_major_formatter(FuncFormatter(_tick))


def _draw_grid(canvas: matplotlib.figure.Figure, box: Box, grid: Grid, figure: Figure[Grid]) -> None:
    values = np.array(grid.values, dtype=float)
    scale = Normalize(*value_range(figure.panels))
    if not (grid.rows or grid.columns):
        axes = _axes(canvas, box, left=0, bottom=8)
        axes.imshow(values, cmap=HEAT, norm=scale, interpolation="nearest")
        axes.set_axis_off()
        return
    axes = _axes(canvas, box, left=150, bottom=72)
    axes.imshow(values, cmap=SHADES, norm=scale, aspect="auto")
    slanted = {"rotation": 35, "ha": "right"} if any(len(name) > 6 for name in grid.columns) else {}
    axes.set_xticks(range(len(grid.columns)), [shorten(name, 16) for name in grid.columns], **slanted)
    axes.set_yticks(range(len(grid.rows)), [_wrap(name, 20) for name in grid.rows])
    for (row, column), value in np.ndenumerate(values):
        if np.isfinite(value):
            axes.text(
                column,
                row,
                number(value),
                ha="center",
                va="center",
                size=FONT - 1,
                color=ink_on(scale(value)),
            )
