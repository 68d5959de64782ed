from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.audits.base import ExplainerAudit
from lightning_xai.audits.drift import examples, findings
from lightning_xai.audits.figures import observe_columns
from lightning_xai.core import checks
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import Shape
from lightning_xai.engine.rows import Rows, means, stat
from lightning_xai.engine.run import Run
from lightning_xai.engine.settings import setting
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import intervals, overlap


@dataclass(eq=False, repr=False)
class AttributionDrift(ExplainerAudit):
    """How far attribution maps move between clean samples and their shifted twins.

    Splits with no twins are compared with unrelated clean samples, beside the same comparison within the
    clean split.

    Example:
        >>> import torch
        >>> import lightning_xai as xai
        >>> audit = xai.AttributionDrift(["saliency"], shifts={"same": xai.Transform(torch.clone)})
        >>> report = xai.evaluate(torch.nn.Linear(10, 3), [torch.randn(8, 10)], [audit])
        >>> report.scalars()["drift/same/saliency/iou"]
        1.0

    Args:
        top_fraction: The share of features whose overlap is the IoU.
    """

    top_fraction: float = setting(0.2, checks.between, 0.001, 0.999)

    prefix = "drift"
    title = "Attribution drift"
    guide = "Does the explanation of a sample stay the same when the sample is shifted?"
    default_samples = 256
    follows_twin = True
    headline = {
        "iou": "The overlap of the top features of a sample's map and its twin's; 1 is no drift.",
        "spearman": "The rank correlation of a sample's map and its twin's; 1 is no drift.",
        "error_auroc": "How well a twin's drift predicts that its prediction is wrong; 0.5 is chance.",
        "unpaired_iou": "The overlap with maps of unrelated clean samples; read it against that of id.",
    }

    def prepare(self, run: Run) -> None:
        super().prepare(run)
        for split, shift in list(run.shifts.items()):
            if not shift.paired and not run.modality.shares_positions:
                run.note(
                    f"Drift is not measured on {split!r}: these inputs share no positions, so it needs twins."
                )
                del run.shifts[split]

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        target, scores, maps, clean_maps = probe.clean_target, dict[str, Tensor](), {}, {}
        for explainer in self.active:
            name = explainer.name
            maps[name] = (
                self._maps(probe, explainer) if target is None else probe.magnitude(explainer, target)
            )
            scores |= {
                f"{name}/{key}": score for key, score in self._compare(probe, explainer, maps[name]).items()
            }
            scores |= observe_columns(probe, name, maps[name])
        if probe.clean and target is not None:
            scores["_held"] = probe.task.agree(
                probe.task.predict(probe.outputs, target), probe.clean.predictions
            )
            clean_maps = {explainer.name: self._maps(probe.clean, explainer) for explainer in self.active}
        examples.offer(probe, maps, clean_maps, scores)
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
            scores = _control(ranked) if probe.modality.shares_positions else {}
            return {**scores, "degenerate": ~ranked.usable}
        if probe.clean is None:
            return {"degenerate": ~self._ranked(probe, explainer).usable}
        clean = probe.clean.head(len(probe))
        pairs, theirs = len(clean), self._maps(clean, explainer)
        aligned, valid = probe.modality.align(clean.inputs, theirs, probe.inputs[:pairs], own[:pairs])
        # Where positions differ, a map is ranked on what it shares with this twin, so afresh for each twin.
        fixed = probe.modality.shares_positions
        first = self._ranked(clean, explainer) if fixed else overlap.rank(theirs, valid, self.top_fraction)
        second = overlap.rank(aligned, valid, self.top_fraction)
        scores = overlap.compare(first, second)
        if probe.paired:
            return {**scores, "degenerate": scores["iou"].isnan()}
        usable = overlap.usable(own.flatten(1), probe.counted(own))
        unpaired = {
            f"unpaired_{k}": torch.cat([v, v.new_full((len(own) - pairs,), torch.nan)])
            for k, v in scores.items()
        }
        return {**unpaired, "degenerate": ~usable}

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        for split, rows in summary.rows.items():
            yield from means(split, rows, lambda name: (0, 1) if name.endswith("iou") else (-1, 1))
            for name in self.names if "_held" in rows else ():
                yield from _by_outcome(split, name, rows)

    def describe(self, summary: Summary) -> Iterable[Shape]:
        return findings.describe(summary, self.names, self.top_fraction)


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
    yield from stat(split, f"{explainer}/iou_held", intervals.mean(iou[held == 1], 0, 1))
    yield from stat(split, f"{explainer}/iou_flipped", intervals.mean(iou[held == 0], 0, 1))
    yield from stat(
        split, f"{explainer}/error_auroc", intervals.auroc(-iou[correct == 1], -iou[correct == 0])
    )
