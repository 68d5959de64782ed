"""How far maps move under a shift, and the samples that show it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lightning_xai.audits.base import ExplainerAudit
from lightning_xai.audits.figures import by_split, column_shares, dots, observe_columns
from lightning_xai.audits.sentences import above, below, listed, place, told, which, worst_of
from lightning_xai.core import checks
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import CLEAN, Example, Finding, Shape
from lightning_xai.engine.ladder import FLOOR
from lightning_xai.engine.rows import Rows, means, stat
from lightning_xai.engine.run import Run
from lightning_xai.engine.settings import setting
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import intervals, overlap
from lightning_xai.metrics import maps as map_shape
from lightning_xai.metrics.overlap import chance_iou

# A region dominates where the odds that weight falls on it are this many times those of an even map.
DOMINANT_ODDS = 2.5
# The share of a map's variance above which it is mostly fine detail.
MOSTLY = 0.5
# The share of a split's maps that may be wiped out, or left out, with no finding.
NOTABLE = 0.05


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
            own = self._maps(probe, explainer) if target is None else probe.magnitude(explainer, target)
            scores |= {f"{name}/{key}": score for key, score in self._compare(probe, explainer, own).items()}
            maps[name] = own
            scores |= observe_columns(probe, name, own)
        if probe.clean and target is not None:
            answers = probe.task.predict(probe.outputs, target)
            scores["_held"] = probe.task.agree(answers, probe.clean.predictions)
            clean_maps = {explainer.name: self._maps(probe.clean, explainer) for explainer in self.active}
        _offer_examples(probe, maps, clean_maps, scores)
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
            # Nothing is left of a map that the shift made constant.
            wiped = first.usable & ~second.usable & aligned.masked_fill(~valid, 0).isfinite().all(1)
            scores = {name: score.masked_fill(wiped, 0) for name, score in scores.items()}
            lost = scores["iou"].isnan()
            return {**scores, "wiped": torch.where(lost, torch.nan, wiped), "degenerate": lost}
        usable = overlap.usable(own.flatten(1), probe.counted(own))
        unpaired = {
            f"unpaired_{k}": torch.cat([v, v.new_full((len(own) - pairs,), torch.nan)])
            for k, v in scores.items()
        }
        return {**unpaired, "degenerate": ~usable}

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        for split, rows in summary.rows.items():
            yield from means(split, rows, lambda name: (0, 1) if name.endswith(("iou", "wiped")) else (-1, 1))
            for name in self.explainer_names if "_held" in rows else ():
                yield from _by_outcome(split, name, rows)

    def describe(self, summary: Summary) -> Iterable[Shape]:
        return _describe(summary, self.explainer_names, self.top_fraction)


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
    auroc = intervals.auroc(-iou[correct == 1], -iou[correct == 0])
    yield from stat(split, f"{explainer}/error_auroc", auroc)


def _describe(summary: Summary, explainers: list[str], fraction: float) -> Iterable[Shape]:
    modality = summary.run.modality
    entries = prod(modality.grid or modality.shape)
    levels = {"chance": chance_iou(entries, fraction)} if modality.shares_positions else {}
    for name in explainers:
        yield from _findings(summary, name, fraction)
        control = summary.get(CLEAN, "unpaired_iou", name)
        outcomes = {"all twins": "iou", "prediction held": "iou_held", "prediction flipped": "iou_flipped"}
        series = [one for label, stat in outcomes.items() for one in dots(label, summary.across(stat, name))]
        caption, marks = "Higher is steadier.", dict(levels)
        if control:
            caption += " At the level of unrelated samples, nothing is left."
            marks["unrelated clean samples"] = control.value
        yield from by_split(
            "paired", "Overlap with the clean twin's map", caption, "IoU", series, marks, name, name
        )
        if series := dots("shifted", summary.across("unpaired_iou", name, clean=False)):
            series = dots("control", [control] if control else [], control=True) + series
            caption = "These samples have no twins, so only a gap from the control says anything about shift."
            title = "Overlap with unrelated clean maps"
            yield from by_split("unpaired", title, caption, "IoU", series, levels, name, name)
        yield from column_shares(summary, name)


def _findings(summary: Summary, name: str, fraction: float) -> Iterable[Finding]:
    control = summary.get(CLEAN, "unpaired_iou", name)
    counts = (summary.get(split, "degenerate", name) for split in summary.rows)
    lost = [stat for stat in counts if stat and stat.value > NOTABLE * stat.n]
    # Twins that are in no mean cannot be said to survive.
    unknown = any(stat.split != CLEAN and summary.shifts[stat.split].paired for stat in lost)
    if paired := [stat for stat in summary.across("iou", name) if stat.split != FLOOR]:
        conditions = (summary.get(split, "iou", name) for split in summary.ladder)
        worst = min([*paired, *filter(None, conditions)], key=lambda stat: stat.value)
        # An IoU of a third means that half of the top features are the same.
        moved = [stat.split for stat in dict.fromkeys([*paired, worst]) if below(stat, 1 / 3)]
        numbers = f"IoU {told(worst)}{which(worst.split, moved)}"
        if control:
            numbers += f"; unrelated samples give {control.value:.2f}"
        top = f"top {fraction:.0%} of {summary.run.modality.unit}"
        if moved:
            yield Finding(
                "warning", f"On {listed(moved)}, most of the {top} in {name} maps change ({numbers})."
            )
        elif control and above(control, 1 / 3) and not above(worst, control):
            yield Finding(
                "note",
                f"The {name} maps of twins are no more alike than those of unrelated samples ({numbers}).",
            )
        elif not unknown and all(above(stat, 1 / 3) for stat in (*paired, worst)):
            yield Finding(
                "ok", f"Most of the {top} in {name} maps survive every paired shift (lowest {numbers})."
            )
        else:
            yield Finding(
                "note",
                f"It is unclear whether most of the {top} in {name} maps survive the hardest shift "
                f"({numbers}).",
            )
    unpaired = summary.across("unpaired_iou", name, clean=False)
    differing = [stat for stat in unpaired if above(stat, control) or below(stat, control)]
    if control and (furthest := worst_of(differing, badness=lambda value: abs(value - control.value))):
        yield Finding(
            "note",
            f"On {furthest.splits}, {name} maps overlap with clean ones differently than clean ones do with "
            f"each other: IoU {furthest.value} against {told(control)}.",
        )
    shares = (summary.get(split, "wiped", name) for split in summary.shifts)
    if most := worst_of([stat for stat in shares if stat and stat.value > NOTABLE], ".0%", badness=abs):
        yield Finding(
            "warning",
            f"On {most.splits}, the shift wipes out {name} maps: the share that turn constant is "
            f"{most.value}. Each counts as an IoU of 0.",
        )
    if lost:
        worst = max(lost, key=lambda stat: stat.value / stat.n)
        yield Finding(
            "warning",
            f"On {place(worst.split)}, {worst.value:.0f} of {worst.n} samples were left out because their "
            f"{name} maps were constant or not finite.",
        )


def _offer_examples(
    probe: Probe, maps: dict[str, Tensor], clean_maps: dict[str, Tensor], scores: Mapping[str, Tensor]
) -> None:
    """The first samples of each split, and its worst: those that drift most, or else its surest mistakes."""
    ious = {name: scores[f"{name}/iou"].cpu().numpy() for name in clean_maps}

    def build(group: Literal["gallery", "worst"], ranks: np.ndarray, row: int) -> Example:
        draw = probe.modality.draw
        views = draw(probe.clean, row, clean_maps, "clean") if probe.clean and clean_maps else []
        views += draw(probe, row, maps, "clean" if probe.shift is None else "shifted")
        facts = _facts(probe, row) | {f"{name} IoU": float(iou[row]) for name, iou in ious.items()}
        tags = ["degenerate map"] if any(scores[f"{name}/degenerate"][row] for name in maps) else []
        if any(scores[f"{name}/wiped"][row] == 1 for name in clean_maps):
            tags.append("map wiped out")
        for name, own in maps.items() if group == "worst" else ():
            tags += causes(name, own[row], probe.inputs.values[row])
        if "_held" in scores and scores["_held"][row] == 0:
            tags.append("prediction flipped")
        known = {name: value for name, value in facts.items() if value == value}
        return Example(group, probe.split, int(probe.index[row]), float(ranks[row]), views, known, tags)

    if ious:
        worst = np.nan_to_num(list(ious.values())).mean(0)
    else:
        worst = -probe.task.mistake(probe.outputs, probe.labels).cpu().numpy()
    first = probe.position.astype(float)
    probe.offer("gallery", first, partial(build, "gallery", first))
    probe.offer("worst", worst, partial(build, "worst", worst))


def _facts(probe: Probe, row: int) -> dict[str, str | float]:
    twin = {"clean prediction": probe.clean.predictions} if probe.paired and probe.clean else {}
    answers = {"label": probe.truth, **twin, "prediction": probe.predictions}
    facts = {name: probe.task.name_of(float(values[row])) for name, values in answers.items()}
    return facts | {"confidence": float(probe.task.confidence(probe.outputs[row : row + 1]))}


def causes(name: str, magnitude: Tensor, image: Tensor) -> list[str]:
    """What may be wrong with an (H, W) map, each beside the value that an even or a noisy map has."""
    one, flat = magnitude[None], magnitude.reshape(1, -1)
    if magnitude.ndim != 2 or not overlap.usable(flat, torch.ones_like(flat, dtype=torch.bool)):
        return []
    found = []
    for cause, region in (("border", map_shape.border(one)), ("edge", map_shape.edges(image[None]))):
        share, even = float(map_shape.share(one, region)), float(region.float().mean())
        if even < 1 and share * (1 - even) > DOMINANT_ODDS * even * (1 - share):
            found.append(f"{cause} dominance ({name}: {share:.0%}, an even map {even:.0%})")
    if (detail := float(map_shape.high_frequency(one))) > MOSTLY:
        found.append(f"high-frequency texture ({name}: {detail:.0%}, white noise 80%)")
    return found
