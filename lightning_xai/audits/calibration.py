"""Top-label calibration over equal-width bins `(low, high]`, pooled over all samples."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from lightning_xai.audits.figures import by_split, dots, predicted_classes
from lightning_xai.audits.sentences import above, fallen, risen, samples, told, worst_of
from lightning_xai.core import checks
from lightning_xai.core.probe import Probe
from lightning_xai.core.seeding import generator
from lightning_xai.core.shapes import CLEAN, Curve, Finding, Series, Shape, Stat
from lightning_xai.engine.rows import Rows, means, stat
from lightning_xai.engine.run import Run
from lightning_xai.engine.settings import setting
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import intervals
from lightning_xai.metrics.intervals import Estimate
from lightning_xai.trainer.callback import Audit

SIMULATIONS = 32
# In standard errors.
CLEAR_GAP = 3
# An ECE above this that chance could explain shows a lack of samples, not a calibrated model.
MAX_CLEARED_ECE = 0.1


@dataclass(eq=False, repr=False)
class Calibration(Audit):
    """Whether the model's confidence matches how often it is right.

    Example:
        >>> import torch
        >>> import lightning_xai as xai
        >>> model, inputs = torch.nn.Linear(4, 3), torch.randn(32, 4)
        >>> loader = [(inputs, model(inputs).argmax(1))]
        >>> report = xai.evaluate(model, loader, [xai.Calibration(bins=10)], shifts={})
        >>> report.scalars()["calibration/id/accuracy"]
        1.0

    Args:
        bins: Equal-width confidence bins of the expected calibration error.
    """

    bins: int = setting(15, checks.whole, 1, 1000)

    prefix = "calibration"
    title = "Calibration"
    guide = (
        "Is the model right as often as it is confident? Under shift it often stays sure while it goes wrong."
    )
    headline = {
        "accuracy": "The share of predictions that are right.",
        "confidence": "The mean probability of the predicted class; it should fall when accuracy does.",
        "ece": "The mean gap between confidence and accuracy; lower is better.",
    }

    def prepare(self, run: Run) -> None:
        run.task.need_classes("Calibration")

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        quality = {} if probe.labels is None else probe.task.quality(probe.outputs, probe.labels)
        return {"confidence": probe.task.confidence(probe.outputs), **quality}

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        for split, rows in summary.rows.items():
            yield from means(split, rows, {"confidence": (0, 1), **summary.run.task.ranges}.get)
            confidence, correct = _judged(rows)
            if len(correct):
                rng = generator(summary.run.seed, "calibrated")
                yield from stat(split, "ece", ece(confidence, correct, self.bins))
                yield from stat(split, "ece_if_calibrated", calibrated_ece(confidence, self.bins, rng))

    def describe(self, summary: Summary) -> Iterable[Shape]:
        yield from _findings(summary, self.bins)
        series = dots("accuracy", summary.across("accuracy")) + dots(
            "confidence", summary.across("confidence")
        )
        caption = "Where confidence stands above accuracy, the model is overconfident."
        yield from by_split("confidence", "Accuracy and confidence", caption, "share", series)
        series = dots("ECE", summary.across("ece"))
        series += dots("a calibrated model", summary.across("ece_if_calibrated"), control=True)
        caption = (
            "Lower is better. With this many samples even a perfectly calibrated model reads above zero."
        )
        yield from by_split("ece", "Expected calibration error", caption, "ECE", series)
        for split, rows in summary.shown.items():
            if "accuracy" in rows:
                yield from _reliability(split, *_judged(rows), self.bins)
        yield from predicted_classes(summary)


def bin_of(confidence: np.ndarray, bins: int) -> np.ndarray:
    # Edges in the confidences' own precision, so that a float32 0.8 is not above the edge 0.8.
    edges = (np.arange(1, bins) / bins).astype(confidence.dtype)
    return np.searchsorted(edges, confidence, side="left")


def _signed_errors(confidence: np.ndarray, correct: np.ndarray, bins: int) -> np.ndarray:
    """Each sample's error in the direction of its bin's. Their mean is the ECE."""
    which, error = bin_of(confidence, bins), correct.astype(float) - confidence
    return np.where(np.bincount(which, error)[which] < 0, -error, error)


def ece(confidence: np.ndarray, correct: np.ndarray, bins: int) -> Estimate | None:
    """The interval is for the ECE of endless samples, so it reaches down by the bias of these few."""
    signed, which = _signed_errors(confidence, correct, bins), bin_of(confidence, bins)
    found = intervals.mean(signed, -1, 1)
    if found is None or found.low is None:
        return found
    # A bin with no mistake yet still has a calibrated model's noise.
    variances = np.bincount(which, signed**2), np.bincount(which, confidence * (1 - confidence))
    noise = np.sqrt(np.maximum(*variances))
    # Noise adds its mean size to a bin's gap, unless the gap is so clear that noise cannot turn its sign.
    bias = math.sqrt(2 / math.pi) * noise[np.bincount(which, signed) < CLEAR_GAP * noise].sum() / found.n
    return found._replace(low=max(0.0, found.low - float(bias)))


def calibrated_ece(confidence: np.ndarray, bins: int, rng: np.random.Generator) -> Estimate:
    """What a perfectly calibrated model would read with these confidences: ECE is biased upward."""
    which, n = bin_of(confidence, bins), len(confidence)
    errors = ((rng.random(n) < confidence) - confidence for _ in range(SIMULATIONS))
    draws = np.array([np.abs(np.bincount(which, error)).sum() / n for error in errors])
    # The range in which such a model's reading falls, not the error of the simulation. It allows for
    # one mistake, which the simulation of a sure model may never draw.
    centre, half = float(draws.mean()), max(2 * float(draws.std(ddof=1)), 1 / n)
    return Estimate(centre, max(0.0, centre - half), min(1.0, centre + half), n)


def _judged(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Confidence and correctness of the predictions that are known to be right or wrong."""
    known = np.isfinite(rows["_correct"])
    return rows["confidence"][known], rows["_correct"][known]


def _reliability(split: str, confidence: np.ndarray, correct: np.ndarray, count: int) -> Iterable[Curve]:
    bins = bin_of(confidence, count)
    if filled := [bins == number for number in np.unique(bins)]:
        shares: Any = [intervals.share(correct[rows]) for rows in filled]
        y, low, high, _ = map(list, zip(*shares, strict=True))
        model = Series("model", [float(confidence[rows].mean()) for rows in filled], y, low, high)
        series = [model, Series("calibrated", [0.0, 1.0], [0.0, 1.0], control=True)]
        caption = "Points below the diagonal are overconfident, and points above it underconfident."
        yield Curve("reliability", "Reliability", caption, "confidence", "accuracy", series, panel=split)


def _miscalibrated(summary: Summary, error: Stat) -> bool:
    floor = summary.get(error.split, "ece_if_calibrated")
    return floor is None or error.value > (floor.high or 0)


def _ece_terms(bins: int, rows: Rows) -> np.ndarray:
    terms = rows["_correct"].astype(float)
    terms[np.isfinite(terms)] = _signed_errors(*_judged(rows), bins)
    return terms


def _findings(summary: Summary, bins: int) -> Iterable[Finding]:
    names = ("accuracy", "confidence", "ece", "ece_if_calibrated")
    accuracy, confidence, error, floor = (summary.get(CLEAN, name) for name in names)
    if accuracy and (worst := worst_of(fallen(summary, "accuracy"), ".1%")):
        change = f"from {told(accuracy, '.1%')} on clean data to {worst.value}"
        yield Finding("warning", f"Accuracy falls on {worst.splits}: {change}.")
    if error and floor and accuracy and confidence:
        numbers = (
            f"ECE {told(error, '.3f')}, where a calibrated model would read {floor.value:.3f} from "
            f"{samples(error.n)}"
        )
        if _miscalibrated(summary, error):
            side = "overconfident" if confidence.value > accuracy.value else "underconfident"
            yield Finding("note", f"On clean data the model is {side}: {numbers}.")
        elif error.value > MAX_CLEARED_ECE:
            yield Finding("note", f"On clean data the samples are too few to judge calibration: {numbers}.")
        else:
            yield Finding("ok", f"On clean data no miscalibration shows: {numbers}.")
    novel = {name for name, shift in summary.shifts.items() if shift.novel}
    worse = [s for s in risen(summary, "ece", terms=partial(_ece_terms, bins)) if s.split not in novel]
    # A smaller split reads a higher ECE for that reason alone, so it must also pass its own floor.
    if worst := worst_of([s for s in worse if _miscalibrated(summary, s)], ".3f", badness=abs):
        yield Finding("warning", f"Calibration worsens on {worst.splits}: ECE reaches {worst.value}.")
    sure = [s for s in summary.across("confidence") if s.split in novel and above(s, 0.5)]
    if worst := worst_of(sure, ".0%", badness=abs):
        yield Finding(
            "warning",
            f"On {worst.splits} every prediction is wrong, since the classes are new, yet the model's "
            f"mean confidence is {worst.value}.",
        )
