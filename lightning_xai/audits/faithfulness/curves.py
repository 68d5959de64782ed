"""Deletion, insertion and SaCo. Rows are samples; a feature's place is 0 if it is the most salient."""

import torch
from torch import Tensor

SACO_GROUPS = 10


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
