"""Top-label calibration over equal-width bins `(low, high]`, pooled over all samples."""

import numpy as np

from lightning_xai.metrics.intervals import Estimate, around

SIMULATIONS = 32


def bin_of(confidence: np.ndarray, bins: int) -> np.ndarray:
    # Edges in the confidences' own precision, so that a float32 0.8 is not above the edge 0.8.
    edges = (np.arange(1, bins) / bins).astype(confidence.dtype)
    return np.searchsorted(edges, confidence, side="left")


def ece(confidence: np.ndarray, correct: np.ndarray, bins: int) -> Estimate:
    which = bin_of(confidence, bins)
    error = correct.astype(float) - confidence
    signed = np.sign(np.bincount(which, error, bins))[which] * error
    return around(signed.mean(), signed, 0, 1)


def calibrated_ece(confidence: np.ndarray, bins: int, rng: np.random.Generator) -> Estimate:
    """What a perfectly calibrated model would read with these confidences: ECE is biased upward."""
    which, n = bin_of(confidence, bins), len(confidence)
    draws = np.array(
        [
            np.abs(np.bincount(which, (rng.random(n) < confidence) - confidence)).sum() / n
            for _ in range(SIMULATIONS)
        ]
    )
    # The range in which such a model's reading falls, not the error of the simulation.
    centre, half = float(draws.mean()), 2 * float(draws.std(ddof=1))
    return Estimate(centre, max(0.0, centre - half), min(1.0, centre + half), n)
