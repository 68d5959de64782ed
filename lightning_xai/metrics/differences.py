"""Tests of whether two sets of per-sample scores differ."""

import numpy as np
from scipy import stats

from lightning_xai.metrics.intervals import Z

# Twins that agree this closely differ by rounding, which may well have a steady sign.
ROUNDING = 1e-4
# In standard errors: as strict as asking that two independent 95% intervals do not meet.
CLEAR = 2**0.5 * Z


def direction(changes: np.ndarray, level: float = CLEAR) -> int:
    """1 where the finite changes are clearly above zero on average, -1 where below, and else 0.

    They are judged against the spread of their sum under random signs. For yes-or-no scores that is
    McNemar's test, and unlike Student's it is not swayed by a few equal changes.
    """
    changes = changes[np.isfinite(changes)].astype(float)
    return int(np.sign(changes.sum())) if abs(changes.sum()) > level * np.linalg.norm(changes) else 0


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
