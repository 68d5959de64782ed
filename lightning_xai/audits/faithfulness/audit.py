from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_xai.audits.base import ExplainerAudit, need_two_features
from lightning_xai.audits.faithfulness import curves, findings
from lightning_xai.core import checks
from lightning_xai.core.masking import Masked
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import Shape
from lightning_xai.engine.rows import means
from lightning_xai.engine.run import Run
from lightning_xai.engine.settings import setting
from lightning_xai.engine.summary import Summary
from lightning_xai.explainers.random_attribution import RandomAttribution
from lightning_xai.metrics import overlap

CONTROL = RandomAttribution()
# Samples are masked in groups with about this many mask entries in all.
MASK_ENTRIES = 2**24


@dataclass(eq=False, repr=False)
class Faithfulness(ExplainerAudit):
    """Whether the features that an explanation ranks first are those that the model's answer depends on.

    Example:
        >>> import torch
        >>> import lightning_xai as xai
        >>> audit = xai.Faithfulness(["integrated_gradients"], steps=5, shifts={})
        >>> report = xai.evaluate(torch.nn.Linear(10, 3), [torch.randn(32, 10)], [audit])
        >>> report.scalars()["faithfulness/id/integrated_gradients/gain"] > 0
        True

    Args:
        steps: The steps in which the deletion and insertion curves go through the features.
        saco: Whether to measure SaCo too, at up to 10 more model passes for each sample and order.
    """

    steps: int = setting(10, checks.whole, 2, 1024)
    saco: bool = True

    prefix = "faithfulness"
    title = "Faithfulness"
    guide = (
        "Take features away, or put them back, in the order that an explanation ranks them. "
        "Does the model's answer move faster than in a random order?"
    )
    default_samples = 48
    headline = {
        "deletion": "The area under the curve as top features are removed; it should be below random.",
        "insertion": "The area under the curve as top features are put back; it should be above random.",
        "saco": "Whether more salient groups of features matter more; 1 is always and 0 is chance.",
    }

    def prepare(self, run: Run) -> None:
        super().prepare(run)
        run.modality.check_masking(run.subject)
        need_two_features(run.modality, "Faithfulness ranks features, so it needs at least two.")

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        pooled = {one.name: probe.modality.pool(probe.attribution(one)) for one in (CONTROL, *self.active)}
        values = {name: probe.task.importance(own) for name, own in pooled.items()}
        entries = values[CONTROL.name].shape[1] * len(values) * (2 * self.steps + curves.SACO_GROUPS)
        parts = [
            self._score(probe, rows, values)
            for rows in torch.arange(len(probe)).split(max(1, MASK_ENTRIES // entries))
        ]
        scores = {column: torch.cat([part[column] for part in parts]) for column in parts[0]}
        gaps = {name: scores[f"{name}/insertion"] - scores[f"{name}/deletion"] for name in values}
        control = gaps.pop(CONTROL.name)
        return scores | {f"{name}/gain": gap - control for name, gap in gaps.items()}

    def _score(self, probe: Probe, rows: Tensor, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Every explainer's masks go through the model together."""
        own = torch.cat([value[rows].cpu().double() for value in values.values()])
        valid = probe.modality.valid(probe.inputs[rows]).cpu().repeat(len(values), 1)
        sample = rows.repeat(len(values))
        usable = overlap.usable(own, valid) & probe.finite.cpu()[sample]
        # Ties fall in the random order, so that no corner of the input is favoured.
        place = overlap.places(own, valid, values[CONTROL.name].cpu()[sample])
        cut, bounds = curves.cuts(valid, self.steps), curves.cuts(valid, curves.SACO_GROUPS)
        top, groups = curves.leading(place, cut), curves.leading(place, bounds).diff(dim=1)
        groups = groups if self.saco else groups[:, :0]
        keep = torch.cat([~top, top, ~groups], 1) | ~valid[:, None]
        answers = torch.full(keep.shape[:2], torch.nan, dtype=torch.float64)
        if usable.any():
            owners = sample[usable].repeat_interleave(keep.shape[1])
            answers[usable] = _answers(probe, owners, keep[usable].flatten(0, 1)).view(-1, keep.shape[1])
        deletion, insertion, without = answers.split([self.steps + 1, self.steps + 1, groups.shape[1]], 1)
        salience = (groups * own.masked_fill(~valid, 0)[:, None]).sum(2)
        columns = {
            "{}/deletion": curves.area(deletion, cut),
            "{}/insertion": curves.area(insertion, cut),
            "{}/saco": curves.saco(salience, deletion[:, :1] - without, groups.any(2)),
            "{}/degenerate": ~answers.isfinite().all(1),
            "_{}/deletion": curves.resampled(deletion, cut).float(),
            "_{}/insertion": curves.resampled(insertion, cut).float(),
        }
        return {
            column.format(name): part
            for column, scores in columns.items()
            for name, part in zip(values, scores.split(len(rows)), strict=True)
        }

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        area = summary.run.task.retained_range
        bounds = {"deletion": area, "insertion": area, "saco": (-1.0, 1.0), "gain": (-np.inf, np.inf)}
        for split, rows in summary.rows.items():
            yield from means(split, rows, bounds.get)

    def describe(self, summary: Summary) -> Iterable[Shape]:
        names = [name for name in self.names if name != CONTROL.name]
        return findings.describe(summary, names, CONTROL.name)


def _answers(probe: Probe, rows: Tensor, keep: Tensor) -> Tensor:
    """How much of each sample's answer is left under each mask. No input reaches the model twice."""
    whole, source = probe.outputs, rows
    if len(probe.inputs.tensors) == 1 and probe.modality.shares_positions:
        # With every feature gone, all samples are the same input.
        source = torch.where(keep.any(1), rows, rows[0])
    outputs = whole[rows]
    if len(partial := (~keep.all(1)).nonzero()[:, 0]):
        keys = np.hstack(
            [source[partial, None].numpy().view(np.uint8), np.packbits(keep[partial].numpy(), 1)]
        )
        _, first, inverse = np.unique(
            keys.view(f"V{keys.shape[1]}")[:, 0], return_index=True, return_inverse=True
        )
        new = partial[first]
        masked = Masked(probe, probe.modality, probe.target).read(
            source[new], keep[new], lambda found, _: found
        )
        outputs[partial] = masked[inverse]
    # In float64, where a confident model's probabilities do not all round to 1.
    return probe.task.retained(outputs.cpu().double(), whole.cpu()[rows].double(), probe.target.cpu()[rows])
