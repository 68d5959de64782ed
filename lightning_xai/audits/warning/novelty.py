"""How unusual samples are beside clean ones, and p-values that hold at any sample size."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core.seeding import generator

NEIGHBOUR = 5
RIDGE = 2.0
PERMUTATIONS = 999
# Further samples add little power to the permutation test, and much memory.
MAX_WINDOW = 4096
# Beyond this share of the clean scores too few are left to count, and their tail is taken as exponential.
TAIL = 0.05
MIN_TAIL = 12
# In standard deviations. It keeps squares finite when a column that was constant moves.
FARTHEST = 1e6


class Gaussian(NamedTuple):
    """A mean and a shrunk covariance, as the standardised data's principal axes."""

    mean: Tensor
    scale: Tensor
    axes: Tensor  # (width, k), the widest first.
    variances: Tensor  # Along each axis, with the ridge.
    ridge: Tensor  # The variance of every direction that the axes do not span.

    @classmethod
    def fit(cls, rows: Tensor) -> "Gaussian":
        """The ridge grows with width over length, as the covariance's error does."""
        mean, spread = rows.mean(0), rows.std(0)
        # A constant column's spread is rounding error, which must not be scaled up.
        scale = torch.maximum(spread, 1e-4 * mean.abs()).clamp(min=1e-6)
        _, singular, axes = torch.linalg.svd((rows - mean) / scale, full_matrices=False)
        added = rows.new_tensor(RIDGE * rows.shape[1] / len(rows))
        return cls(mean, scale, axes.T.contiguous(), singular.square() / len(rows) + added, added)

    def standardise(self, rows: Tensor) -> Tensor:
        return ((rows - self.mean) / self.scale).clamp(-FARTHEST, FARTHEST)

    def whiten(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The coordinates along the axes at unit variance, and the squared Mahalanobis distance."""
        standard = self.standardise(rows)
        along = standard @ self.axes
        beside = (standard.square().sum(1) - along.square().sum(1)).clamp(min=0)
        white = along / self.variances.sqrt()
        return white, white.square().sum(1) + beside / self.ridge

    def left_out(self, rows: Tensor) -> Tensor:
        """Each fitted row's distance from the fit to the others, by the Sherman-Morrison formula."""
        n, distance = len(rows), self.whiten(rows)[1]
        return (n / (n - 1)) ** 2 * distance / (1 - distance / (n - 1)).clamp(min=1e-12)


def neighbour_distance(rows: Tensor, bank: Tensor, own: bool = False) -> Tensor:
    """The distance to the bank's fifth nearest row. With `own` the rows are the bank, and skip themselves."""
    rank = min(NEIGHBOUR, len(bank) - 1) + own
    return torch.cdist(rows, bank).topk(rank, largest=False).values[:, -1]


def surprise(scores: Tensor, clean: Tensor) -> Tensor:
    """Minus the log of the share of the sorted clean scores that are as high. It keeps rising beyond them."""
    n = len(clean)
    start = n - max(min(n // 2 + 1, MIN_TAIL), round(TAIL * n))
    knee = clean[start]
    # Where the highest scores are tied, rounding must not read as a surprise.
    least = max(0.05 * float(knee - clean[n // 4]), 1e-3 * float(knee.abs()), 1e-6)
    # From the median, which one wild clean sample cannot move.
    scale = ((clean[start:] - knee).quantile(0.5) / np.log(2)).clamp(min=least)
    # Linear between clean scores, so that rounding causes no jump.
    shares = -np.log1p(-np.arange(start + 1) / n)
    body = np.interp(scores.numpy(), clean[: start + 1].numpy(), shares)
    return torch.from_numpy(body) + ((scores - knee) / scale).clamp(min=0)


def conformal(scores: Tensor, clean: Tensor) -> Tensor:
    """P-values against sorted clean scores: for a clean sample, P(p <= a) <= a. Ties count as clean."""
    as_high = len(clean) - torch.searchsorted(clean, scores.contiguous())
    return (1 + as_high).double() / (1 + len(clean))


@lru_cache(maxsize=2)
def _labellings(count: int, total: int) -> Tensor:
    """Rows that pick `count` of `total` samples: first the true ones, then at random."""
    picked = np.tile(np.arange(total) < count, (PERMUTATIONS + 1, 1))
    picked[1:] = generator("permutations", count, total).permuted(picked[1:], axis=1)
    return torch.from_numpy(picked)


def shift_p_value(window: Tensor, clean: Tensor, blocks: list[int]) -> float:
    """A permutation test of whether two sets of rows have one mean.

    Each block of columns gives the squared distance between the means, standardised over the permutations.
    The statistic is the largest, so that a shift in one block is not diluted by the others.
    """
    pooled = torch.cat([window, clean]).double()
    pooled = pooled - pooled.mean(0)
    sums = _labellings(len(window), len(pooled)).double() @ pooled
    # The cube root makes a chi-square nearly normal, so that narrow and wide blocks compete fairly.
    distances = torch.stack([part.square().sum(1) for part in sums.split(blocks, 1)], 1) ** (1 / 3)
    statistic = ((distances - distances.mean(0)) / distances.std(0).clamp(min=1e-4)).amax(1)
    return float((statistic >= statistic[0] - 1e-6).double().mean())
