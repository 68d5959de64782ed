"""Measures of a model's quality that are pooled from one term for each sample."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lightning_xai.metrics import intervals
from lightning_xai.metrics.intervals import Estimate


class Metric(NamedTuple):
    name: str  # In keys.
    label: str  # In sentences.
    term: str  # What one sample's term is called.
    pooled: Callable[[np.ndarray], Estimate | None]
    gap: Callable[
        [np.ndarray, np.ndarray], Estimate | None
    ]  # The first less the second, on the same samples.


def _root_mean(squares: np.ndarray) -> tuple[float, np.ndarray]:
    """The value, and each sample's influence on it."""
    value = float(np.sqrt(squares.mean()))
    return value, squares / (2 * value or 1)


def _rmse_gap(first: np.ndarray, second: np.ndarray) -> Estimate:
    (a, of_a), (b, of_b) = _root_mean(first), _root_mean(second)
    return intervals.around(a - b, of_a - of_b)


ACCURACY = Metric(
    "accuracy", "accuracy", "accuracy", intervals.share, lambda a, b: intervals.mean(a - b, -1, 1)
)
RMSE = Metric("rmse", "RMSE", "squared_error", lambda x: intervals.around(*_root_mean(x), low=0), _rmse_gap)
