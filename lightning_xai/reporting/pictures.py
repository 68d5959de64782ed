"""Samples and their maps as 8-bit pictures."""

import base64
import io
import textwrap

import matplotlib
import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from PIL import Image, ImageDraw, ImageFont

from lightning_xai.core.shapes import View
from lightning_xai.reporting.words import printable

HEAT = matplotlib.colormaps["inferno"]
SHADES = LinearSegmentedColormap.from_list("shades", ["#f3f7fd", "#9fc1f0", "#1b4a9b"])
TILE = 128
LINE = 14
LONGEST_SIDE = 256


def ink_on(share: float) -> str:
    """The colour of text that reads on this shade."""
    return "#ffffff" if share > 0.72 else "#111827"


def coloured(shares: np.ndarray) -> Image.Image:
    """A map of values in [0, 1], dark to bright."""
    return Image.fromarray(HEAT(shares, bytes=True)[..., :3])


def view_picture(view: View) -> Image.Image:
    """The picture, the map, or the map over a grey copy of the picture."""
    if not view.heat:
        picture = _decode(view.image).convert("RGB")
    else:
        picture = coloured(np.asarray(_decode(view.heat).convert("L")) / 255)
        if view.image:
            ground = _decode(view.image).convert("L").convert("RGB")
            picture = Image.blend(ground, picture.resize(ground.size, Image.Resampling.NEAREST), 0.72)
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return picture


def data_url(picture: Image.Image) -> str:
    """Small pictures stay exact. Larger ones would make a page of many megabytes as PNG."""
    content = io.BytesIO()
    kind = "png" if max(picture.size) <= 64 else "jpeg"
    picture.save(content, kind, quality=88)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def strip(views: list[View], tiles: int) -> Image.Image:
    """The views side by side, each over its label."""
    sheet = Image.new("RGB", ((TILE + 6) * tiles, TILE + 6 + 3 * LINE), "white")
    for place, view in enumerate(views):
        picture = view_picture(view)
        size = [max(1, round(side * TILE / max(picture.size))) for side in picture.size]
        left = 3 + place * (TILE + 6)
        sheet.paste(picture.resize((size[0], size[1]), Image.Resampling.NEAREST), (left, 3))
        _write(sheet, left, TILE + 5, textwrap.wrap(printable(view.label), 20)[:3])
    return sheet


def stack(strips: list[tuple[Image.Image, str]]) -> Image.Image:
    """One picture below another, each under its caption."""
    width = max(picture.width for picture, _ in strips)
    captions = [textwrap.wrap(printable(caption), width // 7) for _, caption in strips]
    height = sum(picture.height for picture, _ in strips) + LINE * sum(map(len, captions))
    sheet = Image.new("RGB", (width, height), "white")
    top = 0
    for (picture, _), lines in zip(strips, captions, strict=True):
        _write(sheet, 3, top, lines)
        top += LINE * len(lines)
        sheet.paste(picture, (0, top))
        top += picture.height
    return sheet


def _write(sheet: Image.Image, left: int, top: int, lines: list[str]) -> None:
    font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", 11)
    for place, line in enumerate(lines):
        ImageDraw.Draw(sheet).text((left, top + place * LINE), line, "#1f2937", font)


def _decode(png: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(png)))
