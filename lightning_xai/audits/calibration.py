from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai import checks
from lightning_xai.audits.base import Audit, need_classifier, stat
from lightning_xai.audits.figures import above, below, dots, listed, place, samples, told, which
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.rows import Rows
from lightning_xai.engine.run import Run
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import calibration, intervals
from lightning_xai.reporting.shapes import CLEAN, Curve, Finding, Grid, Series, Shape, Stat
from lightning_xai.seeding import generator

MOST_CLASSES_SHOWN = 12
# An ECE above this that chance could explain shows a lack of samples, not a calibrated model.
MAX_CLEARED_ECE = 0.1


class Calibration(Audit):
    """Whether the model's confidence matches how often it is right.

    Args:
        bins: Equal-width confidence bins of the expected calibration error.
    """

    prefix = "calibration"
    title = "Calibration"
    guide = (
        "Is the model right as often as it is confident? Under shift it often stays sure while it goes wrong."
    )

    def __init__(self, bins: int = 15, **common: Any) -> None:
        super().__init__(**common)
        self.bins = checks.whole("bins", bins, 1, 1000)

    @property
    def headline(self) -> Mapping[str, str]:
        return {
            "accuracy": "The share of predictions that are right.",
            "confidence": "The mean probability of the predicted class; it should fall when accuracy does.",
            "ece": "The mean gap between confidence and accuracy; lower is better.",
        }

    def settings(self) -> dict[str, Any]:
        return {"bins": self.bins}

    def prepare(self, run: Run) -> None:
        need_classifier(run, "Calibration")

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        logs = probe.logits.log_softmax(1)
        probabilities = logs.exp()
        if probe.subject.reading.kind == "probabilities":
            # As given: through a logarithm and back, one that lies on a bin's edge could cross it.
            probabilities = probe.subject.reading.scores(probe.outputs)
        scores = {"confidence": probabilities.amax(1)}
        if probe.labels is not None:
            truth = probe.labels.clamp(min=0)[:, None]
            unlabelled = torch.where(probe.labels < 0, torch.nan, 0)
            errors = probabilities - torch.zeros_like(probabilities).scatter_(1, truth, 1)
            scores["accuracy"] = probe.correct
            scores["nll"] = unlabelled - logs.gather(1, truth)[:, 0]
            scores["brier"] = unlabelled + errors.square().sum(1)
        return scores

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        for split, rows in summary.rows.items():
            yield from stat(split, "confidence", intervals.share(rows["confidence"]))
            if "accuracy" in rows:
                yield from stat(split, "accuracy", intervals.share(rows["accuracy"]))
                yield from stat(split, "nll", intervals.mean(rows["nll"], low=0))
                yield from stat(split, "brier", intervals.mean(rows["brier"], 0, 2))
            confidence, correct = _judged(rows)
            if len(correct):
                floor = calibration.calibrated_ece(
                    confidence, self.bins, generator(summary.run.seed, "calibrated")
                )
                yield from stat(split, "ece", calibration.ece(confidence, correct, self.bins))
                yield from stat(split, "ece_if_calibrated", floor)

    def describe(self, summary: Summary) -> Iterable[Shape]:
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
                    "Lower is better. "
                    "With this many samples even a perfectly calibrated model reads above zero."
                ),
                x_label="",
                y_label="ECE",
                series=errors + dots("a calibrated model", summary.across("ece_if_calibrated"), control=True),
            )
        for split, rows in summary.shown.items():
            if "accuracy" in rows:
                yield from self._reliability(split, *_judged(rows))
        yield from predicted_classes(summary)

    def _reliability(self, split: str, confidence: np.ndarray, correct: np.ndarray) -> Iterable[Curve]:
        bins = calibration.bin_of(confidence, self.bins)
        filled = [
            (float(confidence[bins == b].mean()), intervals.share(correct[bins == b]))
            for b in np.unique(bins)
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


def _judged(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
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
