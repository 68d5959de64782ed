"""The samples that the report shows, and what their maps say about why they fail."""

from collections.abc import Mapping
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import Example
from lightning_xai.metrics import maps as map_shape
from lightning_xai.metrics import overlap

# A region dominates where the odds that weight falls on it are this many times those of an even map.
DOMINANT_ODDS = 2.5
# The share of a map's variance above which it is mostly fine detail.
MOSTLY = 0.5


def offer(
    probe: Probe, maps: dict[str, Tensor], clean_maps: dict[str, Tensor], scores: Mapping[str, Tensor]
) -> None:
    """The first samples of each split, and its worst: those that drift most, or else its surest mistakes."""
    ious = {name: scores[f"{name}/iou"].cpu().numpy() for name in clean_maps}

    def build(group: Literal["gallery", "worst"], ranks: np.ndarray, row: int) -> Example:
        views = (
            probe.modality.draw(probe.clean, row, clean_maps, "clean") if probe.clean and clean_maps else []
        )
        views += probe.modality.draw(probe, row, maps, "clean" if probe.shift is None else "shifted")
        facts = _facts(probe, row) | {f"{name} IoU": float(iou[row]) for name, iou in ious.items()}
        tags = ["degenerate map"] if any(scores[f"{name}/degenerate"][row] for name in maps) else []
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
