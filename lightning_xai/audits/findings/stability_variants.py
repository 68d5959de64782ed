"""Figures and findings on each sample's certificate, on hard certificates and on smoothing."""

from collections.abc import Iterable, Sequence

import numpy as np

from lightning_xai.audits.findings.figures import dots, told
from lightning_xai.audits.findings.stability import line
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import intervals
from lightning_xai.metrics.plans import Guarantee
from lightning_xai.reporting.shapes import CLEAN, Curve, Finding, Grid, Shape

MAX_ROWS = 12


def describe(
    summary: Summary, explainers: list[str], radii: Sequence[int], guarantee: Guarantee
) -> Iterable[Shape]:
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
        yield Curve(
            "smoothing_cost", "What smoothing costs", caption, x_label="", y_label=stat, series=series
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
    title = "Soft and hard certificates"
    return Curve(
        "soft_and_hard",
        title,
        caption,
        x_label="features added, at most",
        y_label="share",
        series=series,
        panel=name,
        explainer=name,
    )


def _smoothing(summary: Summary, name: str, radii: Sequence[int]) -> Iterable[Shape]:
    rate = f"rate_r{radii[-1]}"
    before, after = summary.get(CLEAN, rate, name), summary.get(CLEAN, f"smoothed_{rate}", name)
    if before is None or after is None:
        return
    yield Curve(
        key="smoothing",
        title="What smoothing buys",
        caption="The same clean explanations, certified for the model and for its mildly smoothed version.",
        x_label="features added, at most",
        y_label="stability rate",
        series=[
            *line(summary, "model", CLEAN, name, "rate", radii, control=True),
            *line(summary, "mildly smoothed", CLEAN, name, "smoothed_rate", radii),
        ],
        panel=name,
        explainer=name,
    )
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


def _change(differences: np.ndarray) -> str:
    change = intervals.mean(differences, -1, 1)
    if change is None or change.low is None:
        return ""
    return f" (change {change.value:+.2f} [{change.low:+.2f}, {change.high:+.2f}])"
