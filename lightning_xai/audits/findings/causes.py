"""Why a sample's map may be bad, each cause measured against a reference that needs no other sample."""

import torch
from torch import Tensor

from lightning_xai.metrics import maps, overlap

# A region dominates where the odds that weight falls on it are this many times those of an even map.
DOMINANT_ODDS = 2.5
# The share of a map's variance above which it is mostly fine detail.
MOSTLY = 0.5


def tags(name: str, magnitude: Tensor, image: Tensor) -> list[str]:
    """The causes that one explainer's (H, W) map of a (C, H, W) image shows, each with its numbers."""
    one, flat = magnitude[None], magnitude.reshape(1, -1)
    if not overlap.usable(flat, torch.ones_like(flat, dtype=torch.bool)):
        return []
    found = []
    for cause, region in {
        "border dominance": maps.border(one),
        "edge dominance": maps.edges(image[None]),
    }.items():
        share, even = float(maps.share(one, region)), float(region.float().mean())
        if even < 1 and share * (1 - even) > DOMINANT_ODDS * even * (1 - share):
            found.append(f"{cause} ({name}: {share:.0%}, an even map {even:.0%})")
    if (detail := float(maps.high_frequency(one))) > MOSTLY:
        found.append(f"high-frequency texture ({name}: {detail:.0%}, white noise 80%)")
    return found
