"""Measures of a model's quality that are pooled from one term for each sample."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lightning_xai.metrics import intervals
from lightning_xai.metrics.intervals import Estimate

# With fewer, the interval of a gap in RMSE holds the true one in under 90% of runs.
MIN_GAP_SAMPLES = 16


class Metric(NamedTuple):
    name: str  # In keys.
    label: str  # In sentences.
    term: str  # What one sample's term is called.
    pooled: Callable[[np.ndarray], Estimate | None]
    gap: Callable[
        [np.ndarray, np.ndarray], Estimate | None
    ]  # The first less the second, on the same samples.


def _rmse(squares: np.ndarray) -> Estimate | None:
    found = intervals.mean(squares, low=0)
    return found and intervals.mapped(found, math.sqrt)


def _rmse_gap(first: np.ndarray, second: np.ndarray) -> Estimate:
    gap = math.sqrt(first.mean()) - math.sqrt(second.mean())
    if len(first) < MIN_GAP_SAMPLES:
        return Estimate(gap, None, None, len(first))
    # By the jackknife: among few samples, a derivative underrates the influence of the largest error.
    a, b = (np.sqrt((squares.sum() - squares) / (len(squares) - 1)) for squares in (first, second))
    return intervals.around(gap, (len(a) - 1) * (b - a))


ACCURACY = Metric(
    "accuracy", "accuracy", "accuracy", intervals.share, lambda a, b: intervals.mean(a - b, -1, 1)
)
RMSE = Metric("rmse", "RMSE", "squared_error", _rmse, _rmse_gap)
