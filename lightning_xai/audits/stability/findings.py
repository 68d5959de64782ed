"""The stability audit's figures and findings."""

from collections.abc import Iterable, Sequence

import numpy as np

from lightning_xai.audits.figures import by_split, dots
from lightning_xai.audits.sentences import below, fallen, told, worst_of
from lightning_xai.audits.stability.plans import Guarantee
from lightning_xai.core.shapes import CLEAN, Curve, Finding, Grid, Series, Shape
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import differences, intervals

MAX_ROWS = 12
RADII = "features added, at most"


def describe(
    summary: Summary, explainers: list[str], control: str, radii: Sequence[int], guarantee: Guarantee
) -> Iterable[Shape]:
    for name in explainers:
        yield from _findings(summary, name, control, radii[-1])
    names = [*explainers, control]
    caption = (
        "Higher is steadier. An explanation is worth something only where it stands above the random one."
    )
    for split in dict.fromkeys(stat.split for name in names for stat in summary.across("sufficiency", name)):
        series = [
            s for name in names for s in line(summary, name, split, name, "rate", radii, name == control)
        ]
        yield Curve("curves", "Stability over radii", caption, RADII, "stability rate", series, panel=split)
    series = [s for name in names for s in dots(name, summary.across("sufficiency", name), name == control)]
    caption = "How often the selected features alone give the model's prediction."
    yield from by_split("sufficiency", "Sufficiency", caption, "share of samples", series)
    for name in explainers:
        if summary.get(CLEAN, f"rate_r{radii[-1]}", name):
            yield _least_stable(summary, name, radii, guarantee)
            yield _soft_and_hard(summary, name, radii, guarantee)
            yield from _smoothing(summary, name, radii)
    if summary.across("smoothed_agreement") or summary.across("mus_agreement"):
        # With no labels, the cost shows as predictions that change.
        stat = "accuracy" if summary.across("accuracy") else "agreement"
        models = {"model": stat, "mildly smoothed": f"smoothed_{stat}", "MuS-smoothed": f"mus_{stat}"}
        series = [s for label, own in models.items() for s in dots(label, summary.across(own), own == stat)]
        caption = "Smoothing makes another classifier, and its certificates are about that one."
        yield from by_split("smoothing_cost", "What smoothing costs", caption, stat, series)


def line(
    summary: Summary,
    label: str,
    split: str,
    name: str,
    kind: str,
    radii: Sequence[int],
    control: bool = False,
) -> list[Series]:
    """The stats `<kind>_r<radius>` over the radii, or nothing if there are none."""
    stats = {float(r): stat for r in radii if (stat := summary.get(split, f"{kind}_r{r}", name))}
    y, low, high = ([getattr(stat, part) for stat in stats.values()] for part in ("value", "low", "high"))
    return [Series(label, list(stats), y, low, high, control, name)] if stats else []


def _findings(summary: Summary, name: str, control: str, radius: int) -> Iterable[Finding]:
    column = f"rate_r{radius}"
    rate, chance = summary.get(CLEAN, column, name), summary.get(CLEAN, column, control)
    if rate is None:
        return
    rows = summary.rows[CLEAN]
    if chance:
        gain = differences.direction(rows[f"{name}/{column}"] - rows[f"{control}/{column}"], intervals.Z)
        numbers = f"rate {told(rate)} against {chance.value:.2f} at radius {radius}, from {rate.n} samples"
        if gain > 0:
            yield Finding(
                "ok", f"On clean data, {name} explanations are more stable than random ones ({numbers})."
            )
        elif gain < 0:
            yield Finding(
                "warning", f"On clean data, {name} explanations are less stable than random ones ({numbers})."
            )
        else:
            yield Finding(
                "note",
                f"On clean data, the stability of {name} cannot be told from a random explanation's "
                f"({numbers}).",
            )
    if worst := worst_of(fallen(summary, column, name)):
        change = f"from {told(rate)} to {worst.value}, at radius {radius}"
        yield Finding("warning", f"The stability of {name} falls on {worst.splits}: {change}.")
    if (enough := summary.get(CLEAN, "sufficiency", name)) and below(enough, 0.5):
        yield Finding(
            "warning",
            f"With only the features that {name} selects, the model keeps its prediction for "
            f"{told(enough, '.0%')} of clean samples. For the rest, the rate is about another class.",
        )


def _least_stable(summary: Summary, name: str, radii: Sequence[int], guarantee: Guarantee) -> Grid:
    rows = summary.rows[CLEAN]
    rates = np.stack([rows[f"{name}/rate_r{r}"] for r in radii], 1).astype(float)
    order = [row for row in rates.mean(1).argsort(kind="stable")[:MAX_ROWS] if np.isfinite(rates[row]).all()]
    return Grid(
        key="certificates",
        title="The least stable clean samples",
        caption=(
            f"Each rate is within {guarantee.epsilon:g} of the truth "
            f"with probability {1 - guarantee.delta:g}."
        ),
        values=rates[order].tolist(),
        rows=[f"sample {index}" for index in rows["_index"][order]],
        columns=[f"r = {r}" for r in radii],
        panel=name,
        explainer=name,
    )


def _soft_and_hard(summary: Summary, name: str, radii: Sequence[int], guarantee: Guarantee) -> Curve:
    kinds = {
        "soft: mean rate": "rate",
        "SCA-hard: share certified": "hard",
        "MuS: share certified": "mus_hard",
    }
    series = [s for label, kind in kinds.items() for s in line(summary, label, CLEAN, name, kind, radii)]
    caption = (
        f"On clean data. SCA-hard certifies that at most {100 * guarantee.epsilon:g}% of additions change "
        "the prediction"
        + ("; MuS that none changes the smoothed model's." if summary.across("mus_agreement") else ".")
    )
    return Curve("soft_and_hard", "Soft and hard certificates", caption, RADII, "share", series, name, name)


def _smoothing(summary: Summary, name: str, radii: Sequence[int]) -> Iterable[Shape]:
    rate = f"rate_r{radii[-1]}"
    before, after = summary.get(CLEAN, rate, name), summary.get(CLEAN, f"smoothed_{rate}", name)
    if before is None or after is None:
        return
    series = line(summary, "model", CLEAN, name, "rate", radii, control=True)
    series += line(summary, "mildly smoothed", CLEAN, name, "smoothed_rate", radii)
    caption = "The same clean explanations, certified for the model and for its mildly smoothed version."
    yield Curve("smoothing", "What smoothing buys", caption, RADII, "stability rate", series, name, name)
    rows, cost = summary.rows[CLEAN], ""
    accuracy, smoothed = summary.get(CLEAN, "accuracy"), summary.get(CLEAN, "smoothed_accuracy")
    if accuracy and smoothed:
        change = _change(rows["smoothed_accuracy"] - rows["accuracy"])
        cost = f", and accuracy from {accuracy.value:.2f} to {smoothed.value:.2f}{change}"
    elif agreement := summary.get(CLEAN, "smoothed_agreement"):
        cost = f", and keeps {told(agreement, '.0%')} of the predictions"
    change = _change(rows[f"{name}/smoothed_{rate}"] - rows[f"{name}/{rate}"])
    yield Finding(
        "note",
        f"On {after.n} clean samples, smoothing takes the stability of {name} at radius {radii[-1]} from "
        f"{before.value:.2f} to {after.value:.2f}{change}{cost}.",
    )


def _change(changes: np.ndarray) -> str:
    change = intervals.mean(changes, -1, 1)
    if change is None or change.low is None:
        return ""
    return f" (change {change.value:+.2f} [{change.low:+.2f}, {change.high:+.2f}])"
