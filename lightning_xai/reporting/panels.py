"""Draw one curve or grid into a box of a Matplotlib figure."""

from dataclasses import replace
from typing import Any

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lightning_xai.core.shapes import Curve, Grid, Series
from lightning_xai.reporting.figures import Figure, Look, value_range
from lightning_xai.reporting.pictures import HEAT, SHADES, ink_on
from lightning_xai.reporting.words import number, shorten

# Lengths are in points, which the page shows as CSS pixels.
FONT = 12
LETTER = 0.56 * FONT
FEW_POINTS = 6
SOFT = "#4b5563"

Box = tuple[float, float, float, float]


def _axes(canvas: matplotlib.figure.Figure, box: Box, left: float, bottom: float, right: float = 16) -> Axes:
    """Fixed margins, since Matplotlib's layout engines would draw everything twice."""
    x, y, width, height = box
    inner = [x + left, y + bottom, width - left - right, height - bottom - 8]
    return canvas.add_axes(tuple(inner / np.tile(canvas.get_size_inches() * 72, 2)))


def _categories(curve: Curve, figure: Figure[Curve]) -> list[str]:
    """A panel that lacks some of its neighbour's categories keeps their rows, so that the two line up."""

    def names(panel: Curve) -> list[str]:
        return list(dict.fromkeys(x for series in panel.series for x in series.x if isinstance(x, str)))

    own = names(curve)
    return own and max((each for each in map(names, figure.panels) if set(own) <= set(each)), key=len)


def height_of(panel: Curve | Grid, figure: Figure[Any]) -> int:
    if isinstance(panel, Grid):
        return 24 * len(panel.rows) + 80 if panel.rows else 240
    if names := _categories(panel, figure):
        return 56 + len(names) * max(26, 8 * max(len(each.series) for each in figure.panels) + 10)
    return 220


def width_of(panel: Curve | Grid) -> int:
    return max(340, 170 + 48 * len(panel.columns)) if isinstance(panel, Grid) else 340


def line_style(look: Look) -> dict[str, Any]:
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
    alike = [panel for panel in figure.panels if panel.y_label == curve.y_label] if curve.y_label else [curve]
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


def draw_curve(canvas: matplotlib.figure.Figure, box: Box, curve: Curve, figure: Figure[Curve]) -> None:
    if names := _categories(curve, figure):
        labels = [_wrap(name, int(0.42 * box[2] / LETTER)) for name in names]
        longest = max(len(line) for label in labels for line in label.splitlines() or [""])
        axes = _axes(canvas, box, left=LETTER * longest + 14, bottom=42)
        _dots(axes, curve, names, figure.legend)
        axes.set_yticks(range(len(names)), labels, linespacing=0.95)
        axes.set(xlim=_limits(curve, figure), ylim=(len(names) - 0.5, -0.5))
        across, values, level = curve.y_label, axes.xaxis, axes.axvline
    else:
        axes = _axes(canvas, box, left=58, bottom=42)
        _lines(axes, curve, figure.legend)
        axes.set(ylim=_limits(curve, figure))
        across, values, level = curve.x_label, axes.yaxis, axes.axhline  # type: ignore[assignment]
        _label(axes, curve.y_label, box, upright=True)
    _label(axes, across, box, upright=False)
    values.set_major_locator(
        MaxNLocator(5 if names and box[2] > 380 else 4 if names else 6, steps=[1, 2, 5, 10], min_n_ticks=3)
    )
    values.set_major_formatter(FuncFormatter(_tick))
    values.grid(True)
    for name, value in curve.levels.items():
        level(value, **line_style(figure.legend[name]), zorder=1.5)


def _label(axes: Axes, text: str, box: Box, *, upright: bool) -> None:
    """Centred on its axis where it fits. A long one moves over, then shrinks, and only then is cut."""
    left, bottom, width, height = box
    room = (height if upright else width) - 8
    text = shorten(text, int(room / (0.72 * LETTER)))
    scale = min(1.0, room / (LETTER * len(text) or 1))
    half = scale * LETTER * len(text) / 2
    points = 72 / axes.figure.dpi
    x, y = axes.transAxes.transform((0.5, 0.5)) * points
    if upright:
        x, y = left + 8, min(y, bottom + height - half)
    else:
        x, y = min(x, left + width - half), bottom + 10
    place = {
        "transform": axes.figure.dpi_scale_trans,
        "ha": "center",
        "va": "center",
        "rotation": 90 * upright,
    }
    axes.text(x / 72, y / 72, text, size=FONT * scale, color=SOFT).set(**place)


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
        (dots,) = axes.plot(series.y, places, **line_style(look))
        dots.set(linestyle="", markersize=5.5)


def _lines(axes: Axes, curve: Curve, legend: dict[str, Look]) -> None:
    xs = sorted({float(x) for series in curve.series for x in series.x})
    measured = [series for series in curve.series if series.low]
    for series in curve.series:
        look = legend[series.label]
        x = np.array(series.x, dtype=float)
        if series.low and (len(xs) <= FEW_POINTS or len(x) == 1):
            # Wide bands would run into one another, and so would bars unless set a little apart.
            gap = (xs[-1] - xs[0]) * 0.06 / max(4, len(measured))
            x += gap * (measured.index(series) - (len(measured) - 1) / 2)
            axes.vlines(x, *_bounds(series), color=look.colour, linewidth=1.2, alpha=0.6)
        elif series.low:
            axes.fill_between(x, *_bounds(series), color=look.colour, alpha=0.11, linewidth=0)
        style = line_style(look if len(x) > 1 else replace(look, marker=look.marker or "o"))
        axes.plot(x, series.y, **style, zorder=2 if series.control else 3)
    whole = all(x.is_integer() for x in xs)
    if (
        whole
        and len(xs) <= FEW_POINTS
        and min(np.diff(xs), default=1) >= (xs[-1] - xs[0]) / 20
        and xs != [0, 1]
    ):
        axes.set_xticks(xs)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole and xs != [0, 1]))
    axes.xaxis.set_major_formatter(FuncFormatter(_tick))


def draw_grid(canvas: matplotlib.figure.Figure, box: Box, grid: Grid, figure: Figure[Grid]) -> None:
    values = np.array(grid.values, dtype=float)
    scale = Normalize(*value_range(figure.panels))
    if not (grid.rows or grid.columns):
        axes = _axes(canvas, box, left=0, bottom=8)
        axes.imshow(values, cmap=HEAT, norm=scale, interpolation="nearest")
        axes.set_axis_off()
        return
    axes = _axes(canvas, box, left=150, bottom=72)
    axes.imshow(values, cmap=SHADES, norm=scale, aspect="auto")
    axes.set_xticks(range(len(grid.columns)), [shorten(name, 16) for name in grid.columns])
    if any(len(name) > 6 for name in grid.columns):
        for label in axes.get_xticklabels():
            label.set(rotation=35, ha="right")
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
