from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_xai import checks
from lightning_xai.audits.base import Audit, need_classifier, stat
from lightning_xai.audits.findings import calibration as findings
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.run import Run
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import calibration, intervals
from lightning_xai.reporting.shapes import Shape
from lightning_xai.seeding import generator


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
            confidence, correct = findings.judged(rows)
            if len(correct):
                floor = calibration.calibrated_ece(
                    confidence, self.bins, generator(summary.run.seed, "calibrated")
                )
                yield from stat(split, "ece", calibration.ece(confidence, correct, self.bins))
                yield from stat(split, "ece_if_calibrated", floor)

    def describe(self, summary: Summary) -> Iterable[Shape]:
        return findings.describe(summary, self.bins)
