"""Tests of whether two sets of per-sample scores differ."""

import numpy as np
from scipy import stats

# Twins that agree this closely differ by rounding, which may well have a steady sign.
ROUNDING = 1e-4


def paired_p(clean: np.ndarray, twins: np.ndarray) -> float | None:
    """Wilcoxon's signed-rank test, over the pairs in which both are finite."""
    both = np.isfinite(clean) & np.isfinite(twins)
    if not both.any():
        return None
    change = twins[both] - clean[both]
    change = change[np.abs(change) > ROUNDING * np.abs(clean[both])]
    return float(stats.wilcoxon(change).pvalue) if len(change) else 1.0


def unpaired_p(clean: np.ndarray, other: np.ndarray) -> float | None:
    """The Kolmogorov-Smirnov test, which notices a change of spread as well as of level."""
    clean, other = clean[np.isfinite(clean)], other[np.isfinite(other)]
    return float(stats.ks_2samp(clean, other).pvalue) if len(clean) and len(other) else None


def any_p(p_values: list[float]) -> float:
    """Bonferroni's p-value that any of several tests finds something, at any correlation."""
    return min(1.0, min(p_values) * len(p_values))
