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
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.lines import Line2D
from PIL import Image

from lightning_xai.core.shapes import Curve
from lightning_xai.reporting.figures import INK, Figure
from lightning_xai.reporting.panels import (
    FONT,
    LETTER,
    SOFT,
    draw_curve,
    draw_grid,
    height_of,
    line_style,
    width_of,
)
from lightning_xai.reporting.words import printable, shorten

STYLE = {
    "text.parse_math": False,  # A `$` in a user's name is a dollar.
    "font.size": FONT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#b6bdc8",
    "axes.axisbelow": True,
    "grid.color": "#e8ebf0",
    "text.color": INK,
    "xtick.color": "#b6bdc8",
    "xtick.labelcolor": SOFT,
    "ytick.labelcolor": SOFT,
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
            height = height_of(curve, figure)
            canvas = matplotlib.figure.Figure((width / 72, height / 72), dpi=72)
            draw_curve(canvas, (0, 0, width, height), curve, figure)
            text = io.StringIO()
            canvas.savefig(text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
            svgs.append(text.getvalue())
    return svgs


def picture(figure: Figure[Any]) -> Image.Image:
    """The whole figure, with its title, caption and legend."""
    panels = figure.panels
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    cell_width = max(max(map(width_of, panels)), 520 // columns)
    cell_height = max(height_of(panel, figure) for panel in panels) + 28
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
            if isinstance(panel, Curve):
                draw_curve(canvas, box, panel, figure)
            else:
                draw_grid(canvas, box, panel, figure)
        if labels:
            handles = [Line2D([], [], **line_style(look)) for look in figure.legend.values()]
            # Labels are set afterwards: Matplotlib may drop those that start with an underscore.
            legend = canvas.legend(
                handles, ["-"] * len(labels), loc="lower left", ncols=across, frameon=False
            )
            for text, label in zip(legend.get_texts(), labels, strict=True):
                text.set_text(label)
        pixels = FigureCanvasAgg(canvas)
        pixels.draw()
        return Image.fromarray(np.asarray(pixels.buffer_rgba())).convert("RGB")
