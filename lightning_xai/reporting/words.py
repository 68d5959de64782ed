"""How names and numbers are written, in every output."""

import hashlib
import re
from collections.abc import Container, Iterable
from typing import Any

import pandas as pd

from lightning_xai.core.shapes import CLEAN

FAILED_MARK = "(failed check)"
HOW_TO_SEE = "Colour marks what mattered most; each map has its own scale."


def number(value: float) -> str:
    """Three decimals for scores; counts, prices and small p-values keep their meaning too."""
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    if 0 < abs(value) < 0.0005:
        return f"{value:.1e}"
    return f"{value + 0.0:.{3 if abs(value) < 10 else 1}f}"


def interval(low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return ""
    if high - low >= 0.01:  # An end that happens to lie near zero needs no more digits than the other.
        low, high = (0.0 if abs(end) < 0.0005 else end for end in (low, high))
    return f"[{number(low)}, {number(high)}]"


def plain(value: Any, digits: int = 3) -> str:
    """A setting, or a fact about a sample."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{digits}g}"
    if isinstance(value, dict):
        return "; ".join(f"{key}: {plain(each, digits)}" for key, each in value.items() if each != "")
    return ", ".join(plain(each, digits) for each in value) if isinstance(value, list | tuple) else str(value)


def split_name(split: str) -> str:
    return f"clean ({CLEAN})" if split == CLEAN else split


def marked(label: str, explainer: str, failed: Container[str]) -> str:
    """The label of something that comes from an explainer, marked if that failed a check."""
    return f"{label or explainer} {FAILED_MARK}" if explainer in failed else label


def mark_mentions(text: str, failed: Iterable[str]) -> str:
    """Mark each failed explainer where a sentence first names it, which "a random order" does not."""
    for explainer in failed:
        text = re.sub(
            rf"(?<!\w)(?<!\ba ){re.escape(explainer)}(?!\w)", rf"\g<0> {FAILED_MARK}", text, count=1
        )
    return text


def printable(text: str) -> str:
    """Control characters in a name would steer a terminal, or break an SVG file."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def shorten(text: str, width: int) -> str:
    """Cut out the middle, since names often differ only at their end."""
    text = printable(text)
    keep = (width - 3) // 2
    return text if len(text) <= width else f"{text[: width - 3 - keep]}...{text[-keep:]}"


def slug(name: str) -> str:
    """A name that is safe as part of a path. Different names stay different."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:48]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def run_line(about: dict[str, Any]) -> list[str]:
    """The few facts that say which run this is."""
    stage = {"val": "validation", "test": "test"}.get(about.get("stage", ""))
    parts = [
        f"{about['parameters']:,} parameters" if about.get("parameters") else None,
        stage and f"{stage} data",
        f"epoch {about['epoch']}" if about.get("step") else None,
        f"seed {about['train_seed']}" if about.get("train_seed") is not None else None,
    ]
    return [part for part in parts if part]


def class_name(value: Any, about: dict[str, Any]) -> str | None:
    """The name of a label or a prediction, or its number where the run knew no names."""
    if pd.isna(value) or value < 0:
        return None
    classes = about.get("classes") or []
    return str(classes[int(value)] if value < len(classes) else int(value))
