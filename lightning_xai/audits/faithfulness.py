"""Deletion, insertion and SaCo. A feature's place is 0 if it is the most salient."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.audits.base import ExplainerAudit, need_two_features
from lightning_xai.audits.figures import by_split, dots
from lightning_xai.audits.sentences import above, below, fallen, samples, told, worst_of
from lightning_xai.core import checks
from lightning_xai.core.masking import Masked
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import CLEAN, Curve, Finding, Series, Shape
from lightning_xai.engine.rows import means
from lightning_xai.engine.run import Run
from lightning_xai.engine.settings import setting
from lightning_xai.engine.summary import Summary
from lightning_xai.explainers.random_attribution import RandomAttribution
from lightning_xai.metrics import intervals, overlap

CONTROL = RandomAttribution()
# Samples are masked in groups with about this many mask entries in all.
MASK_ENTRIES = 2**24
CURVES = {
    "deletion": ("removed", "A faithful order falls faster than the random one."),
    "insertion": ("put back", "A faithful order rises faster than the random one."),
}
SACO_GROUPS = 10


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
        entries = values[CONTROL.name].shape[1] * len(values) * (2 * self.steps + SACO_GROUPS)
        groups = torch.arange(len(probe)).split(max(1, MASK_ENTRIES // entries))
        parts = [self._score(probe, rows, values) for rows in groups]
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
        cut, bounds = cuts(valid, self.steps), cuts(valid, SACO_GROUPS)
        top, groups = leading(place, cut), leading(place, bounds).diff(dim=1)
        groups = groups if self.saco else groups[:, :0]
        keep = torch.cat([~top, top, ~groups], 1) | ~valid[:, None]
        answers = torch.full(keep.shape[:2], torch.nan, dtype=torch.float64)
        if usable.any():
            owners = sample[usable].repeat_interleave(keep.shape[1])
            answers[usable] = _answers(probe, owners, keep[usable].flatten(0, 1)).view(-1, keep.shape[1])
        deletion, insertion, without = answers.split([self.steps + 1, self.steps + 1, groups.shape[1]], 1)
        salience = (groups * own.masked_fill(~valid, 0)[:, None]).sum(2)
        columns = {
            "{}/deletion": area(deletion, cut),
            "{}/insertion": area(insertion, cut),
            "{}/saco": saco(salience, deletion[:, :1] - without, groups.any(2)),
            "{}/degenerate": ~answers.isfinite().all(1),
            "_{}/deletion": resampled(deletion, cut).float(),
            "_{}/insertion": resampled(insertion, cut).float(),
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
        names = [name for name in self.explainer_names if name != CONTROL.name]
        return _describe(summary, names, CONTROL.name)


def _answers(probe: Probe, rows: Tensor, keep: Tensor) -> Tensor:
    """How much of each sample's answer is left under each mask. No input reaches the model twice."""
    whole, source = probe.outputs, rows
    if len(probe.inputs.tensors) == 1 and probe.modality.shares_positions:
        # With every feature gone, all samples are the same input.
        source = torch.where(keep.any(1), rows, rows[0])
    outputs = whole[rows]
    if len(partial := (~keep.all(1)).nonzero()[:, 0]):
        owners, masks = source[partial, None].numpy().view(np.uint8), np.packbits(keep[partial].numpy(), 1)
        # As one opaque value for each row, which is far quicker to sort.
        keys = np.hstack([owners, masks]).view(f"V{owners.shape[1] + masks.shape[1]}")[:, 0]
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        masked, new = Masked(probe, probe.modality, probe.target), partial[first]
        outputs[partial] = masked.read(source[new], keep[new], lambda found, _: found)[inverse]
    # In float64, where a confident model's probabilities do not all round to 1.
    return probe.task.retained(outputs.cpu().double(), whole.cpu()[rows].double(), probe.target.cpu()[rows])


def _describe(summary: Summary, explainers: list[str], control: str) -> Iterable[Shape]:
    task, names = summary.run.task, [*explainers, control]
    for name in explainers:
        yield from _findings(summary, name)
    for kind, (verb, caption) in CURVES.items():
        for split, rows in summary.shown.items():
            limits = task.retained_range
            if lines := [one for n in names for one in _line(n, rows[f"_{n}/{kind}"], n == control, limits)]:
                x_label = f"share of features {verb}"
                yield Curve(kind, kind.capitalize(), caption, x_label, task.retained_name, lines, panel=split)
    series = [one for name in names for one in dots(name, summary.across("saco", name), name == control)]
    caption = "At 1, the more salient of two groups of features always matters more."
    yield from by_split("saco", "Salience against effect (SaCo)", caption, "SaCo", series, {"chance": 0})


def _line(name: str, curves: np.ndarray, control: bool, limits: tuple[float, float]) -> list[Series]:
    curves = curves[np.isfinite(curves).all(1)]
    if not len(curves):
        return []
    points: Any = (intervals.mean(step, *limits) for step in curves.T)
    y, low, high, _ = map(list, zip(*points, strict=True))
    return [Series(name, np.linspace(0, 1, len(y)).tolist(), y, low, high, control, name)]


def _findings(summary: Summary, name: str) -> Iterable[Finding]:
    if (clean := summary.get(CLEAN, "gain", name)) is None:
        yield Finding(
            "warning", f"Faithfulness was not measured for {name}: its maps are constant or not finite."
        )
        return
    opening = f"On clean data, {name} ranks features"
    if above(clean, 0):
        yield Finding("ok", f"{opening} better than a random order (gain {told(clean)}).")
    elif below(clean, 0):
        yield Finding("warning", f"{opening} worse than a random order (gain {told(clean)}).")
    else:
        yield Finding(
            "note",
            f"On clean data, the order in which {name} ranks features cannot be told from a random one "
            f"(gain {told(clean)}, from {samples(clean.n)}).",
        )
    if worst := worst_of(fallen(summary, "gain", name)):
        change = f"its gain over a random order falls from {told(clean)} to {worst.value}"
        yield Finding("warning", f"On {worst.splits}, {name} is less faithful: {change}.")


def cuts(valid: Tensor, parts: int) -> Tensor:
    """(B, parts + 1): the places that divide the valid features into parts of about equal size."""
    return (valid.sum(1, keepdim=True) * torch.arange(parts + 1, device=valid.device) + parts // 2) // parts


def leading(place: Tensor, cut: Tensor) -> Tensor:
    """(B, cuts, n): the features that come before each cut."""
    return place[:, None] < cut[:, :, None]


def area(curve: Tensor, cut: Tensor) -> Tensor:
    """The area under a curve, over the share of features."""
    return torch.trapezoid(curve, cut.to(curve) / cut[:, -1:])


def resampled(curve: Tensor, cut: Tensor) -> Tensor:
    """The curve at evenly spaced shares, so that samples with other numbers of features can be averaged."""
    cut = cut.to(curve)
    wanted = torch.linspace(0, 1, cut.shape[1]).to(curve) * cut[:, -1:]
    right = torch.searchsorted(cut, wanted).clamp(1, cut.shape[1] - 1)
    start, end = cut.gather(1, right - 1), cut.gather(1, right)
    along = (wanted - start) / (end - start).clamp(min=1)
    return curve.gather(1, right - 1).lerp(curve.gather(1, right), along)


def saco(salience: Tensor, drops: Tensor, filled: Tensor) -> Tensor:
    """Whether the more salient of two groups has the larger drop, weighted by the gap in salience.

    Equal drops count neither way, or a model that ignores its input would score 1.
    """
    gaps = (salience[:, :, None] - salience[:, None]) * (filled[:, :, None] & filled[:, None])
    agreement = gaps * (drops[:, :, None] - drops[:, None]).sign()
    score = agreement.sum((1, 2)) / gaps.abs().sum((1, 2))
    return score.masked_fill(~drops.isfinite().all(1), torch.nan)
