from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai import checks
from lightning_xai.audits.base import ExplainerAudit, means, stat
from lightning_xai.audits.findings import drift as findings
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.rows import Rows
from lightning_xai.engine.run import Run
from lightning_xai.engine.summary import Summary
from lightning_xai.explainers.base import Explainer
from lightning_xai.features.columns import Columns
from lightning_xai.metrics import intervals, overlap
from lightning_xai.reporting.shapes import Shape
from lightning_xai.shifts.kinds import Shift


class AttributionDrift(ExplainerAudit):
    """How far attribution maps move between clean samples and their shifted twins.

    Splits with no twins are compared with unrelated clean samples, beside the same comparison within the
    clean split.

    Args:
        explainers: Explainers or their names. By default saliency, and what suits the architecture.
        top_fraction: The share of features whose overlap is the IoU.
    """

    prefix = "drift"
    title = "Attribution drift"
    guide = "Does the explanation of a sample stay the same when the sample is shifted?"
    default_samples = 256
    follows_twin = True

    def __init__(
        self, explainers: Sequence[str | Explainer] | None = None, top_fraction: float = 0.2, **common: Any
    ) -> None:
        super().__init__(explainers, **common)
        self.top_fraction = checks.between("top_fraction", top_fraction, 0.001, 0.999)

    @property
    def headline(self) -> Mapping[str, str]:
        return {
            "iou": "The overlap of the top features of a sample's map and its twin's; 1 is no drift.",
            "spearman": "The rank correlation of a sample's map and its twin's; 1 is no drift.",
            "error_auroc": "How well a twin's drift predicts that its prediction is wrong; 0.5 is chance.",
            "unpaired_iou": "The overlap with maps of unrelated clean samples; read it against that of id.",
        }

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "top_fraction": self.top_fraction}

    def observes(self, run: Run, split: str, shift: Shift) -> bool:
        if run.sample.is_text and not shift.paired:
            run.note(
                f"Drift is not measured on {split!r}: unrelated texts share no positions, so it needs twins."
            )
        return shift.paired or not run.sample.is_text

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        target, scores, maps = self.target(probe), {}, {}
        for explainer in self.active:
            maps[explainer.name] = own = (
                self._maps(probe, explainer) if target is None else probe.magnitude(explainer, target)
            )
            for name, score in self._compare(probe, explainer, own).items():
                scores[f"{explainer.name}/{name}"] = score
            if isinstance(probe.features, Columns) and own.shape[1] <= findings.MAX_NAMED_COLUMNS:
                scores[f"_{explainer.name}/shares"] = own / own.sum(1, keepdim=True)
        if target is not None and probe.subject.reading.classifies:
            scores["_held"] = probe.predictions == target
        clean_maps = (
            {e.name: self._maps(probe.clean, e) for e in self.active} if probe.paired and probe.clean else {}
        )
        findings.offer_examples(self.name, probe, maps, clean_maps, scores)
        return scores

    def _maps(self, probe: Probe, explainer: Explainer) -> Tensor:
        return probe.remember(("magnitude", explainer.key), lambda: probe.magnitude(explainer))

    def _ranked(self, probe: Probe, explainer: Explainer) -> overlap.Ranked:
        def rank() -> overlap.Ranked:
            maps = self._maps(probe, explainer).flatten(1)
            return overlap.rank(maps, probe.counted(maps), self.top_fraction)

        return probe.remember(("ranked", explainer.key, self.top_fraction), rank)

    def _compare(self, probe: Probe, explainer: Explainer, own: Tensor) -> dict[str, Tensor]:
        """Each sample's scores against its partner, and whether a map was constant or not finite."""
        if probe.shift is None:
            ranked = self._ranked(probe, explainer)
            scores = {} if probe.inputs.is_text else _control(ranked)
            return {**scores, "degenerate": ~ranked.usable}
        if probe.clean is None:
            return {"degenerate": ~self._ranked(probe, explainer).usable}
        clean = probe.clean.head(len(probe))
        pairs, theirs = len(clean), self._maps(clean, explainer)
        aligned, valid = probe.features.comparable(clean.inputs, theirs, probe.inputs[:pairs], own[:pairs])
        # A text is ranked on the tokens that it shares with this twin, so afresh for each twin.
        first = (
            overlap.rank(theirs, valid, self.top_fraction)
            if probe.inputs.is_text
            else self._ranked(clean, explainer)
        )
        second = overlap.rank(aligned, valid, self.top_fraction)
        scores = overlap.compare(first, second)
        if probe.paired:
            return {**scores, "degenerate": scores["iou"].isnan()}
        usable = overlap.usable(own.flatten(1), torch.ones_like(own, dtype=torch.bool).flatten(1))
        unpaired = {
            f"unpaired_{k}": torch.cat([v, v.new_full((len(own) - pairs,), torch.nan)])
            for k, v in scores.items()
        }
        return {**unpaired, "degenerate": ~usable}

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        for split, rows in summary.rows.items():
            yield from means(split, rows, lambda name: (0, 1) if name.endswith("iou") else (-1, 1))
            for explainer in self.active if "_held" in rows else ():
                yield from _by_outcome(split, explainer.name, rows)

    def describe(self, summary: Summary) -> Iterable[Shape]:
        return findings.describe(summary, [explainer.name for explainer in self.active], self.top_fraction)


def _control(ranked: overlap.Ranked) -> dict[str, Tensor]:
    """Each clean sample at an even place against the next. None is in two pairs, so pairs are independent."""
    end = len(ranked.top) // 2 * 2
    first, second = (overlap.Ranked(*(part[start:end:2] for part in ranked)) for start in (0, 1))
    scores = {}
    for name, score in overlap.compare(first, second).items():
        scores[f"unpaired_{name}"] = score.new_full((len(ranked.top),), torch.nan)
        scores[f"unpaired_{name}"][:end:2] = score
    return scores


def _by_outcome(split: str, explainer: str, rows: Rows) -> Iterable[Shape]:
    iou, held, correct = rows[f"{explainer}/iou"], rows["_held"], rows["_correct"]
    yield from stat(split, f"{explainer}/iou_held", intervals.mean(iou[held], 0, 1))
    yield from stat(split, f"{explainer}/iou_flipped", intervals.mean(iou[~held], 0, 1))
    drift = np.negative(iou)
    yield from stat(
        split, f"{explainer}/error_auroc", intervals.auroc(drift[correct == 1], drift[correct == 0])
    )
