"""Figures that several audits draw."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from lightning_xai.audits.sentences import place
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import CLEAN, Curve, Finding, Grid, Series, Shape, Stat
from lightning_xai.engine.rows import beside
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics.differences import direction

CLASSES_SHOWN = 12
COLUMNS_SHOWN = 15
MAX_NAMED_COLUMNS = 256
# Fewer samples than this give no standard error to speak of.
MIN_COLUMN_SAMPLES = 8


def dots(label: str, stats: Iterable[Stat], control: bool = False) -> list[Series]:
    """One stat across splits with its intervals, or nothing if no split has it."""
    if not (stats := list(stats)):
        return []
    x, y, low, high = ([getattr(stat, part) for stat in stats] for part in ("split", "value", "low", "high"))
    return [Series(label, x, y, low, high, control, stats[0].explainer)]


def by_split(
    key: str,
    title: str,
    caption: str,
    y_label: str,
    series: list[Series],
    levels: dict[str, float] | None = None,
    panel: str = "",
    explainer: str = "",
) -> list[Curve]:
    """A figure of `dots`, or nothing if there are none."""
    return [Curve(key, title, caption, "", y_label, series, panel, explainer, levels or {})] if series else []


def predicted_classes(summary: Summary) -> Iterable[Grid]:
    names = summary.run.task.class_names
    if not names or not summary.first_to_show("predicted_classes"):
        return
    shares = {}
    for split, rows in summary.shown.items():
        predicted = rows["_prediction"][rows["_finite"]].astype(int)
        shares[split] = np.bincount(predicted, minlength=len(names)) / max(1, len(predicted))
    shown = np.sort(_largest(shares, CLASSES_SHOWN))
    caption = "The share of each split that is given each class. Look for a shift that piles up on a few."
    values: list[list[float | None]] = [[float(share[row]) for share in shares.values()] for row in shown]
    yield Grid(
        "predicted_classes", "Predicted classes", caption, values, [names[n] for n in shown], list(shares)
    )


def _largest(shares: dict[str, np.ndarray], count: int) -> np.ndarray:
    return np.argsort(-np.max(list(shares.values()), 0), kind="stable")[:count]


def observe_columns(probe: Probe, explainer: str, maps: Tensor) -> dict[str, Tensor]:
    """The scores that `column_shares` draws, where the features have names."""
    named = 0 < len(probe.modality.feature_names) <= MAX_NAMED_COLUMNS
    return {f"_{explainer}/shares": maps / maps.sum(1, keepdim=True)} if named else {}


def column_shares(summary: Summary, name: str) -> Iterable[Shape]:
    names, key = summary.run.modality.feature_names, f"_{name}/shares"
    if key not in summary.rows[CLEAN] or not summary.first_to_show(key):
        return
    usable = {split: rows[key][np.isfinite(rows[key]).all(1)] for split, rows in summary.shown.items()}
    shares = {split: values.mean(0) for split, values in usable.items() if len(values)}
    if CLEAN not in shares:
        return
    shown = _largest(shares, COLUMNS_SHOWN)
    values: list[list[float | None]] = [[float(share[row]) for share in shares.values()] for row in shown]
    caption = (
        "Each column's mean share of the attribution. "
        "A row that changes is a column on which the model leans differently."
    )
    yield Grid(
        "columns",
        "Attribution by column",
        caption,
        values,
        [names[n] for n in shown],
        list(shares),
        name,
        name,
    )
    changes = [(abs(s[c] - shares[CLEAN][c]), split, c) for split, s in shares.items() for c in range(len(s))]
    change, split, column = max(changes)
    here, there = usable[CLEAN][:, column], usable[split][:, column]
    if min(len(here), len(there)) < MIN_COLUMN_SAMPLES:
        return
    # Four standard errors, since this is the largest of many changes.
    clear = change > 4 * np.sqrt(here.var() / len(here) + there.var() / len(there))
    if split != CLEAN and summary.shifts[split].paired:
        clean, twins = summary.rows[CLEAN], summary.rows[split]
        clear |= direction(beside(clean, twins, twins[key][:, column]) - clean[key][:, column], 4) != 0
    if clear and change > 0.05:
        yield Finding(
            "note",
            f'On {place(split)}, "{names[column]}" carries {there.mean():.0%} of the {name} '
            f"attribution, against {here.mean():.0%} on clean data.",
        )
