"""Estimates with 95% intervals."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special, stats

Z = 1.959963984540054
# The least and the most that a score can be. Its interval keeps within them.
Range = tuple[float, float]


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None
    n: int


def around(value: float, influence: np.ndarray, low: float = -math.inf, high: float = math.inf) -> Estimate:
    """A t-interval for a statistic that moves, to first order, as the mean of `influence` does."""
    n = len(influence)
    if n < 2:
        return Estimate(float(value), None, None, n)
    half = special.stdtrit(n - 1, 0.975) * influence.std(ddof=1) / math.sqrt(n)
    return Estimate(float(value), float(max(low, value - half)), float(min(high, value + half)), n)


def mean(values: np.ndarray, low: float = -math.inf, high: float = math.inf) -> Estimate | None:
    """The mean of the finite values, or None if there are none. `low` and `high` bound the interval."""
    values = np.asarray(values, dtype=float)
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    if (low, high) == (0, 1) and np.isin(values, (0, 1)).all():
        return _wilson(float(values.mean()), len(values))
    return around(values.mean(), values, low, high)


def share(values: np.ndarray) -> Estimate | None:
    """The mean of values in [0, 1]."""
    return mean(values, 0, 1)


def _wilson(rate: float, n: int) -> Estimate:
    # Unlike a t-interval, it keeps a width when every sample agrees.
    centre = (rate + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * math.sqrt(rate * (1 - rate) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return Estimate(rate, max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half)), n)


def auroc(negatives: np.ndarray, positives: np.ndarray) -> Estimate | None:
    """The chance that a positive scores above a negative, with DeLong's interval."""
    negatives, positives = negatives[np.isfinite(negatives)], positives[np.isfinite(positives)]
    m, n = len(negatives), len(positives)
    if not m or not n:
        return None
    ranks = stats.rankdata(np.concatenate([negatives, positives]))
    beaten = (ranks[m:] - stats.rankdata(positives)) / m
    beating = (ranks[:m] - stats.rankdata(negatives)) / n
    value = float(beaten.mean())
    if min(m, n) < 2:
        return Estimate(value, None, None, m + n)
    if value in (0, 1):
        # DeLong's interval has no width where the two are fully apart, however few the samples.
        return _wilson(value, min(m, n))._replace(n=m + n)
    half = Z * math.sqrt(beaten.var(ddof=1) / n + beating.var(ddof=1) / m)
    return Estimate(value, max(0.0, value - half), min(1.0, value + half), m + n)
