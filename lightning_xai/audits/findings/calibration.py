"""The calibration audit's figures and findings."""

from collections.abc import Iterable

import numpy as np

from lightning_xai.audits.findings.figures import above, below, dots, listed, place, samples, told, which
from lightning_xai.engine.rows import Rows
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import calibration, intervals
from lightning_xai.reporting.shapes import CLEAN, Curve, Finding, Grid, Series, Shape, Stat

MOST_CLASSES_SHOWN = 12
# An ECE above this that chance could explain shows a lack of samples, not a calibrated model.
MAX_CLEARED_ECE = 0.1


def describe(summary: Summary, bins: int) -> Iterable[Shape]:
    yield from _findings(summary)
    yield Curve(
        key="confidence",
        title="Accuracy and confidence",
        caption="Where confidence stands above accuracy, the model is overconfident.",
        x_label="",
        y_label="share",
        series=dots("accuracy", summary.across("accuracy"))
        + dots("confidence", summary.across("confidence")),
    )
    if errors := dots("ECE", summary.across("ece")):
        yield Curve(
            key="ece",
            title="Expected calibration error",
            caption=(
                "Lower is better. With this many samples even a perfectly calibrated model reads above zero."
            ),
            x_label="",
            y_label="ECE",
            series=errors + dots("a calibrated model", summary.across("ece_if_calibrated"), control=True),
        )
    for split, rows in summary.shown.items():
        if "accuracy" in rows:
            yield from _reliability(split, *judged(rows), bins)
    yield from predicted_classes(summary)


def _reliability(split: str, confidence: np.ndarray, correct: np.ndarray, count: int) -> Iterable[Curve]:
    bins = calibration.bin_of(confidence, count)
    filled = [
        (float(confidence[bins == b].mean()), intervals.share(correct[bins == b])) for b in np.unique(bins)
    ]
    points = [(x, y) for x, y in filled if y]
    if points:
        x = [x for x, _ in points]
        y, low, high, _ = map(list, zip(*(y for _, y in points), strict=True))
        yield Curve(
            key="reliability",
            title="Reliability",
            caption="Points below the diagonal are overconfident, and points above it underconfident.",
            x_label="confidence",
            y_label="accuracy",
            series=[
                Series("model", x, y, low, high),
                Series("calibrated", [0.0, 1.0], [0.0, 1.0], control=True),
            ],
            panel=split,
        )


def judged(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Confidence and correctness of the predictions that are known to be right or wrong."""
    known = np.isfinite(rows["_correct"])
    return rows["confidence"][known], rows["_correct"][known]


def predicted_classes(summary: Summary) -> Iterable[Grid]:
    names = summary.run.classes
    if not names or not summary.first_to_show("predicted_classes"):
        return
    shares = {
        split: np.bincount(rows["_prediction"][rows["_finite"]], minlength=len(names))
        / max(1, rows["_finite"].sum())
        for split, rows in summary.shown.items()
    }
    shown = np.sort(np.argsort(-np.max(list(shares.values()), 0), kind="stable")[:MOST_CLASSES_SHOWN])
    yield Grid(
        key="predicted_classes",
        title="Predicted classes",
        caption="The share of each split that is given each class. "
        "A shift that piles up on a few classes shows a bias.",
        values=[[float(share[number]) for share in shares.values()] for number in shown],
        rows=[names[number] for number in shown],
        columns=list(shares),
    )


def _miscalibrated(summary: Summary, error: Stat) -> bool:
    floor = summary.get(error.split, "ece_if_calibrated")
    return floor is None or error.value > (floor.high or 0)


def _findings(summary: Summary) -> Iterable[Finding]:
    accuracy = summary.get(CLEAN, "accuracy")
    if accuracy and (fallen := [s for s in summary.across("accuracy", clean=False) if below(s, accuracy)]):
        worst, splits = min(fallen, key=lambda s: s.value), [s.split for s in fallen]
        yield Finding(
            "warning",
            f"Accuracy falls on {listed(splits)}: from {told(accuracy, '.1%')} on clean data to "
            f"{told(worst, '.1%')}{which(worst.split, splits)}.",
        )
    error, floor = summary.get(CLEAN, "ece"), summary.get(CLEAN, "ece_if_calibrated")
    confidence = summary.get(CLEAN, "confidence")
    if error and floor and accuracy and confidence:
        numbers = (
            f"ECE {told(error, '.3f')}, where a calibrated model would read {floor.value:.3f} from "
            f"{samples(error.n)}"
        )
        if _miscalibrated(summary, error):
            side = "overconfident" if confidence.value > accuracy.value else "underconfident"
            yield Finding("note", f"On {place(CLEAN)} the model is {side}: {numbers}.")
        elif error.value > MAX_CLEARED_ECE:
            yield Finding(
                "note", f"On {place(CLEAN)} the samples are too few to judge calibration: {numbers}."
            )
        else:
            yield Finding("ok", f"On {place(CLEAN)} no miscalibration shows: {numbers}.")
    novel = {name for name, shift in summary.shifts.items() if shift.novel}
    # A smaller split reads a higher ECE for that reason alone, so it must also pass its own floor.
    worse = [
        s
        for s in summary.across("ece", clean=False)
        if s.split not in novel and above(s, error) and _miscalibrated(summary, s)
    ]
    if worse:
        worst, splits = max(worse, key=lambda s: s.value), [s.split for s in worse]
        yield Finding(
            "warning",
            f"Calibration worsens on {listed(splits)}: "
            f"ECE reaches {told(worst, '.3f')}{which(worst.split, splits)}.",
        )
    if sure := [s for s in summary.across("confidence") if s.split in novel and above(s, 0.5)]:
        worst, splits = max(sure, key=lambda s: s.value), [s.split for s in sure]
        yield Finding(
            "warning",
            f"On {listed(splits)} every prediction is wrong, since the classes are new, yet the model's "
            f"mean confidence is {told(worst, '.0%')}{which(worst.split, splits)}.",
        )
