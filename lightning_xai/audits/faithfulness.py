from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai import checks
from lightning_xai.audits.base import ExplainerAudit, means
from lightning_xai.audits.findings import faithfulness as findings
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.run import Run
from lightning_xai.engine.summary import Summary
from lightning_xai.explainers.base import Explainer
from lightning_xai.explainers.random_attribution import RandomAttribution
from lightning_xai.features.masking import Masked, check_maskable
from lightning_xai.metrics import faithfulness, overlap
from lightning_xai.reporting.shapes import Shape

CONTROL = RandomAttribution()
# Samples are masked in groups with about this many mask entries in all.
MASK_ENTRIES = 2**24


class Faithfulness(ExplainerAudit):
    """Whether the features that an explanation ranks first are those that the model's answer depends on.

    Args:
        explainers: Explainers or their names. By default saliency, and what suits the architecture.
        steps: The steps in which the deletion and insertion curves go through the features.
        saco: Whether to measure SaCo too, at up to 10 more model passes for each sample and order.
    """

    prefix = "faithfulness"
    title = "Faithfulness"
    guide = (
        "Take features away, or put them back, in the order that an explanation ranks them. "
        "Does the model's answer move faster than in a random order?"
    )
    default_samples = 48

    def __init__(
        self,
        explainers: Sequence[str | Explainer] | None = None,
        steps: int = 10,
        saco: bool = True,
        **common: Any,
    ) -> None:
        super().__init__(explainers, **common)
        self.steps = checks.whole("steps", steps, 2, 1024)
        self.saco = saco

    @property
    def headline(self) -> Mapping[str, str]:
        return {
            "deletion": "The area under the curve as top features are removed; it should be below random.",
            "insertion": "The area under the curve as top features are put back; it should be above random.",
            "saco": "Whether more salient groups of features matter more; 1 is always and 0 is chance.",
        }

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "steps": self.steps, "saco": self.saco}

    def prepare(self, run: Run) -> None:
        super().prepare(run)
        check_maskable(run.subject, run.features)
        if not run.sample.is_text and run.features.valid(run.sample[:1]).shape[1] < 2:
            raise checks.NotApplicable("Faithfulness ranks features, so it needs at least two.")

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        values = {e.name: probe.features.pool(probe.attribution(e)) for e in (CONTROL, *self.active)}
        if not probe.subject.reading.classifies:
            # A regressor has no side to be on: any change of its output counts.
            values = {name: value.abs() for name, value in values.items()}
        entries = values[CONTROL.name].shape[1] * len(values) * (2 * self.steps + faithfulness.SACO_GROUPS)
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
        valid = probe.features.valid(probe.inputs[rows]).cpu().repeat(len(values), 1)
        sample = rows.repeat(len(values))
        usable = overlap.usable(own, valid) & probe.finite.cpu()[sample]
        # Ties fall in the random order, so that no corner of the input is favoured.
        place = faithfulness.places(own, valid, values[CONTROL.name].cpu()[sample])
        cut, bounds = faithfulness.cuts(valid, self.steps), faithfulness.cuts(valid, faithfulness.SACO_GROUPS)
        top, groups = faithfulness.leading(place, cut), faithfulness.leading(place, bounds).diff(dim=1)
        groups = groups if self.saco else groups[:, :0]
        keep = torch.cat([~top, top, ~groups], 1) | ~valid[:, None]
        answers = torch.full(keep.shape[:2], torch.nan, dtype=torch.float64)
        if usable.any():
            owners = sample[usable].repeat_interleave(keep.shape[1])
            answers[usable] = _answers(probe, owners, keep[usable].flatten(0, 1)).view(-1, keep.shape[1])
        deletion, insertion, without = answers.split([self.steps + 1, self.steps + 1, groups.shape[1]], 1)
        salience = (groups * own.masked_fill(~valid, 0)[:, None]).sum(2)
        columns = {
            "{}/deletion": faithfulness.area(deletion, cut),
            "{}/insertion": faithfulness.area(insertion, cut),
            "{}/saco": faithfulness.saco(salience, deletion[:, :1] - without, groups.any(2)),
            "{}/degenerate": ~answers.isfinite().all(1),
            "_{}/deletion": faithfulness.resampled(deletion, cut).float(),
            "_{}/insertion": faithfulness.resampled(insertion, cut).float(),
        }
        return {
            column.format(name): part
            for column, scores in columns.items()
            for name, part in zip(values, scores.split(len(rows)), strict=True)
        }

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        area = findings.bounds(summary)
        bounds = {"deletion": area, "insertion": area, "saco": (-1.0, 1.0), "gain": (-np.inf, np.inf)}
        for split, rows in summary.rows.items():
            yield from means(split, rows, bounds.get)

    def describe(self, summary: Summary) -> Iterable[Shape]:
        names = [explainer.name for explainer in self.active if explainer.name != CONTROL.name]
        return findings.describe(summary, names, CONTROL.name)


def _answers(probe: Probe, rows: Tensor, keep: Tensor) -> Tensor:
    """How much of each sample's answer is left under each mask. No input reaches the model twice."""
    whole, source = probe.outputs, rows
    if not probe.inputs.is_text and not probe.inputs.extras:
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
        masked = Masked(probe.subject, probe.features, probe.inputs).outputs(source[new], keep[new])
        outputs[partial] = masked[inverse]
    # In float64, where a confident model's probabilities do not all round to 1.
    outputs, reading = outputs.cpu().double(), probe.subject.reading
    if not reading.classifies:
        return -(outputs[:, 0] - whole.cpu()[rows, 0]).abs()
    return reading.logits(outputs).softmax(1).gather(1, probe.predictions.cpu()[rows, None])[:, 0]
