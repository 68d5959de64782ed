"""Estimates with 95% intervals. `benchmarks/interval_coverage.py` measures their coverage."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats

Z = 1.959963984540054
TAIL = 0.025
# The weight of the extreme value that the samples may have missed. At 1 a share gets Clopper and Pearson's
# interval, which is wider than it need be; at 1/2 a rare value is missed too often.
UNSEEN = 0.6
# With no limit known, that value is at most 1 + REACH / sqrt(n) times as far out as the farthest one seen.
REACH = 16
MIN_UNLIMITED = 8
# An AUROC needs this many samples on each side.
MIN_RANKED = 5
# The least and the most that a score can be. Its interval keeps within them.
Range = tuple[float, float]


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None
    n: int


def mean(
    values: np.ndarray, low: float = -math.inf, high: float = math.inf, plausible: float = -math.inf
) -> Estimate | None:
    """The mean of the finite values, or None if there are none.

    `low` and `high` are the score's limits. Where it has no upper one, `plausible` is a high value that it
    can take though none was seen.
    """
    values = np.asarray(values, dtype=float)
    values = values[np.isfinite(values)]
    if not (n := len(values)):
        return None
    value = float(values.mean())
    if (low, high) == (0, 1) and ((values == 0) | (values == 1)).all():
        count = int(values.sum())
        return Estimate(value, _least_rate(count, n), 1 - _least_rate(n - count, n), n)
    # A few values, or equal ones, say nothing of how far a score with no limit spreads.
    equal = np.ptp(values) <= 1e-6 * abs(value) and plausible <= value
    if n < 2 or (math.isinf(high - low) and (equal or n < MIN_UNLIMITED)):
        return Estimate(value, None, None, n)
    fall, rise = (
        _margin(value - values, value - low),
        _margin(values - value, high - value, plausible - value),
    )
    return Estimate(value, min(value, max(low, value - fall)), max(value, min(high, value + rise)), n)


def share(values: np.ndarray) -> Estimate | None:
    """The mean of values in [0, 1]."""
    return mean(values, 0, 1)


def around(value: float, influence: np.ndarray, plausible: float = -math.inf) -> Estimate:
    """For a statistic that moves, to first order, as the mean of `influence` does."""
    found = mean(influence - influence.mean() + value, plausible=value + plausible)
    return (found or Estimate(value, None, None, 0))._replace(value=value)


def mapped(estimate: Estimate, function: Callable[[float], float]) -> Estimate:
    """The estimate of a rising or falling function of the same quantity."""
    if estimate.low is None or estimate.high is None:
        return estimate._replace(value=function(estimate.value))
    low, high = sorted(map(function, (estimate.low, estimate.high)))
    return Estimate(function(estimate.value), low, high, estimate.n)


def _margin(centred: np.ndarray, limit: float, plausible: float = 0) -> float:
    """How far above the mean the true one may lie: the Bayesian bootstrap, with one extreme value added.

    Student's interval fails where a rare value carries the mean, since the runs that miss it also
    underrate the spread.
    """
    n, tail = len(centred), TAIL
    if math.isinf(limit):
        up, down = centred.max(), -centred.min()
        # The more lopsided the samples are, the further their tail is taken to go on.
        beyond = min(max(1, (up / down) ** 2) if down > 0 else 1, 1 + REACH / math.sqrt(n))
        limit = max(plausible, beyond * up)
        # That limit is itself a guess from the samples, as Student's spread is.
        tail = special.ndtr(special.stdtrit(n - 1, TAIL))
    total = n + UNSEEN
    shift = UNSEEN * limit / total
    away, far = centred - shift, limit - shift
    variance = (away @ away + UNSEEN * far**2) / (total * (total + 1))
    if not variance:
        return 0.0
    third = 2 * ((away * away) @ away + UNSEEN * far**3) / (total * (total + 1) * (total + 2))
    # The bootstrap's quantile, from the gamma distribution that has its first three moments.
    skew = third / variance**1.5
    shape = 4 / max(skew**2, 1e-6)
    quantile = (special.gammainccinv if skew > 0 else special.gammaincinv)(shape, tail)
    return float(shift + abs(quantile - shape) * math.sqrt(variance / shape))


def _least_rate(count: int, n: int) -> float:
    """Wilson's lower limit. For a count of 3 or less that is too high, and the exact one takes its place."""
    wilson = (count + Z**2 / 2 - Z * math.sqrt(count * (n - count) / n + Z**2 / 4)) / (n + Z**2)
    if count > 3:
        return wilson
    return min(wilson, float(special.betaincinv(count, n - count + 1, 2 * TAIL))) if count else 0.0


def auroc(negatives: np.ndarray, positives: np.ndarray) -> Estimate | None:
    """The chance that a positive scores above a negative, or None where either kind is too few."""
    negatives, positives = negatives[np.isfinite(negatives)], positives[np.isfinite(positives)]
    m, n = len(negatives), len(positives)
    if min(m, n) < MIN_RANKED:
        return None
    ranks = stats.rankdata(np.concatenate([negatives, positives]))
    # It is the mean of either side's placements among the other, and their errors add as in DeLong's method.
    sides = (ranks[m:] - stats.rankdata(positives)) / m, 1 - (ranks[:m] - stats.rankdata(negatives)) / n
    value = float(sides[0].mean())
    fall = math.hypot(*(_margin(value - side, value) for side in sides))
    rise = math.hypot(*(_margin(side - value, 1 - value) for side in sides))
    return Estimate(value, max(0.0, value - fall), min(1.0, value + rise), m + n)
