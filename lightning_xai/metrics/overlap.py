"""How alike two attribution maps are. Maps are (B, n) rows; `valid` marks the entries that count."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import hypergeom
from torch import Tensor


class Ranked(NamedTuple):
    """A map prepared for comparison, so that one clean map is sorted once for all of its twins."""

    top: Tensor
    values: Tensor  # Centred and of unit length, so that a correlation is a dot product.
    ranks: Tensor  # Likewise.
    usable: Tensor


def top_count(fraction: float, valid: Tensor) -> Tensor:
    return (valid.sum(1) * fraction + 0.5).long().clamp(min=1)


def places(values: Tensor, valid: Tensor, tie_order: Tensor) -> Tensor:
    """Each feature's place by falling value, from 0, with the invalid ones last."""
    shuffle = tie_order.argsort(1)
    shuffled = values.masked_fill(~valid, -torch.inf).gather(1, shuffle)
    return shuffle.gather(1, shuffled.argsort(dim=1, descending=True, stable=True)).argsort(1)


def usable(maps: Tensor, valid: Tensor) -> Tensor:
    """Whether each map is finite and not constant, to within rounding."""
    high = maps.masked_fill(~valid, -torch.inf).amax(1)
    low = maps.masked_fill(~valid, torch.inf).amin(1)
    return high.isfinite() & low.isfinite() & (high - low > 1e-6 * torch.maximum(high.abs(), low.abs()))


def _unit(values: Tensor, valid: Tensor) -> Tensor:
    values = values.masked_fill(~valid, 0)
    # Scaled first: the squares of a saturated model's gradients underflow.
    values = values / values.abs().amax(1, keepdim=True)
    centred = (values - values.sum(1, keepdim=True) / valid.sum(1, keepdim=True)) * valid
    return centred / centred.norm(dim=1, keepdim=True)


def rank(maps: Tensor, valid: Tensor, fraction: float) -> Ranked:
    ordered, order = maps.masked_fill(~valid, -torch.inf).sort(dim=1, descending=True)
    places = torch.arange(maps.shape[1], device=maps.device).expand_as(order)
    changes = ordered[:, 1:] != ordered[:, :-1]
    edge = torch.ones_like(valid[:, :1])
    # The first and the last place of each entry's run of ties.
    first = (places * torch.cat([edge, changes], 1)).cummax(1).values
    last = places.masked_fill(~torch.cat([changes, edge], 1), maps.shape[1]).flip(1).cummin(1).values.flip(1)
    # A tie that straddles the threshold stays out, unless that leaves nothing.
    top = (last < top_count(fraction, valid)[:, None]) | (first == 0)
    ranks = torch.empty_like(maps).scatter_(1, order, -(first + last).to(maps.dtype))
    top = torch.empty_like(top).scatter_(1, order, top) & valid
    return Ranked(top, _unit(maps, valid), _unit(ranks, valid), usable(maps, valid))


def compare(a: Ranked, b: Ranked) -> dict[str, Tensor]:
    """IoU of the top features, Pearson and Spearman. NaN where either map is unusable."""
    scores = {
        "iou": (a.top & b.top).sum(1) / (a.top | b.top).sum(1),
        "pearson": (a.values * b.values).sum(1).clamp(-1, 1),
        "spearman": (a.ranks * b.ranks).sum(1).clamp(-1, 1),
    }
    return {name: score.masked_fill(~(a.usable & b.usable), torch.nan) for name, score in scores.items()}


def chance_iou(count: int, fraction: float) -> float:
    """The expected IoU of two random selections from `count` features."""
    k = max(1, int(count * fraction + 0.5))
    shared = np.arange(k + 1)
    return float((hypergeom.pmf(shared, count, k, k) * shared / (2 * k - shared)).sum())
