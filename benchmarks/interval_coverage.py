"""How often each kind of 95% interval holds the true value, on simulated scores whose truth is known.

    python benchmarks/interval_coverage.py [--runs 2000]

Each cell gives the coverage, and the median width over that of the range which holds 95% of the estimates.
"""

import argparse
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from lightning_xai.audits import calibration
from lightning_xai.audits.fidelity.ridge import linearity
from lightning_xai.metrics import intervals
from lightning_xai.metrics.quality import ACCURACY, RMSE


class Case(NamedTuple):
    """`draw(rng, n)` gives columns of scores, and `estimate(*columns)` the product's stat."""

    draw: Callable
    estimate: Callable
    sizes: tuple[int, ...]  # Small, the audit's default, and large.
    truth: float | None = None  # By default the estimate from a whole population.


def mean_of(draw, sizes, *limits):
    return Case(lambda rng, n: [draw(rng, n)], lambda values: intervals.mean(values, *limits), sizes)


def mixed(share, rare, usual):
    return lambda rng, n: np.where(rng.random(n) < share, rare(rng, n), usual(rng, n))


def beta(a, b):
    return lambda rng, n: rng.beta(a, b, n)


def constant(value):
    return lambda rng, n: np.full(n, value)


def rates(a, b):
    """Each sample's own rate, as a certificate estimates it."""
    return lambda rng, n: rng.binomial(40, rng.beta(a, b, n)) / 40


def ece(gap, confidences=(5, 1), bins=15):
    """Accuracy is `gap(confidence)` below the confidence."""

    def draw(rng, n):
        confidence = 0.25 + 0.75 * rng.beta(*confidences, n)
        return confidence, rng.random(n) < confidence - gap(confidence)

    grid = 0.25 + 0.75 * stats.beta.ppf((np.arange(20_000) + 0.5) / 20_000, *confidences)
    truth = np.abs(np.bincount(calibration.bin_of(grid, bins), gap(grid))).sum() / len(grid)
    return Case(draw, lambda *columns: calibration.ece(*columns, bins), CLASSIFIED, truth)


def nll(spread, sharpened=1.0, noise=0.0):
    """Two classes. The model's logit is `sharpened` times the true one, and `noise` of the labels flip."""

    def draw(rng, n):
        margin = np.abs(rng.normal(spread, spread / 2, n))
        right = (rng.random(n) < special.expit(margin)) ^ (rng.random(n) < noise)
        return np.logaddexp(0, sharpened * np.where(right, -margin, margin)), np.logaddexp(
            0, sharpened * margin
        )

    return Case(draw, lambda own, wrong: intervals.mean(own, 0, math.inf, wrong.mean()), CLASSIFIED)


def auroc(distance, share=0.5, spread=1.0):
    def draw(rng, n):
        positives = max(intervals.MIN_RANKED, round(share * n))
        return rng.normal(size=n - positives), rng.normal(distance, spread, positives)

    return Case(draw, intervals.auroc, MAPS, stats.norm.cdf(distance / math.hypot(1, spread)))


def normal(rng, n):
    return rng.normal(size=n)


def heavy(rng, n):
    return rng.standard_t(5, n)


def surrogate(miss):
    """The model is a line plus `miss(x)`, and the surrogate is that line."""

    def draw(rng, n):
        x = rng.normal(size=n)
        return (x + (missed := miss(rng, x)))[:, None], missed**2

    return Case(draw, linearity, CLASSIFIED)


def errors(noise):
    """The squared errors of a surrogate and of its model."""

    def draw(rng, n):
        own = noise(rng, n)
        return (own + 0.5 * noise(rng, n)) ** 2, own**2

    return draw


def answers(lost, won):
    def draw(rng, n):
        chance = rng.random(n)
        return 1.0 * (chance > lost), 1.0 * (chance < 1 - won)

    return Case(draw, ACCURACY.gap, CLASSIFIED, won - lost)


CERTIFIED, MASKED, MAPS, CLASSIFIED = (8, 24, 256), (8, 48, 512), (16, 256, 2000), (32, 2000, 10_000)
UNIT, POSITIVE = (0, 1), (0, math.inf)
CASES = {
    "share, 0.5": mean_of(lambda rng, n: rng.random(n) < 0.5, CERTIFIED, *UNIT),
    "share, 0.993": mean_of(lambda rng, n: rng.random(n) < 0.993, CERTIFIED, *UNIT),
    "ECE, calibrated": ece(lambda c: 0 * c),
    "ECE, calibrated and sure": ece(lambda c: 0 * c, (10, 0.2)),
    "ECE, calibrated, 100 bins": ece(lambda c: 0 * c, (1, 1), 100),
    "ECE, 0.01 off": ece(lambda c: 0.012 * c),
    "ECE, 0.04 off": ece(lambda c: 0.05 * c),
    "ECE, 0.04 off and sure": ece(lambda c: 0.04 * c, (10, 0.2)),
    "ECE, off both ways": ece(lambda c: 0.3 * (c - 0.7), (2, 1)),
    "ECE, 0.3 off": ece(lambda c: 0.35 * c),
    "NLL, calibrated": nll(3),
    "NLL, overconfident": nll(5, 3),
    "NLL, 1% of labels wrong": nll(10, noise=0.01),
    "stability, 0.7": mean_of(rates(1.4, 0.6), CERTIFIED, *UNIT),
    "stability, 0.95": mean_of(rates(2, 0.1), CERTIFIED, *UNIT),
    "stability, 0.99": mean_of(rates(3, 0.03), CERTIFIED, *UNIT),
    "stability, 1 but for 9% near 0": mean_of(mixed(0.09, beta(1, 9), constant(1.0)), CERTIFIED, *UNIT),
    "IoU, 0.2": mean_of(beta(8, 32), MAPS, *UNIT),
    "IoU, 0.9 but 5% wiped out": mean_of(mixed(0.05, constant(0.0), beta(45, 5)), MAPS, *UNIT),
    "correlation": mean_of(lambda rng, n: 2 * rng.beta(8, 0.7, n) - 1, MAPS, -1, 1),
    "AUROC, 0.5": auroc(0),
    "AUROC, 0.8 from few mistakes": auroc(1.2, 0.03),
    "AUROC, 0.98": auroc(3),
    "AUROC, 0.95 with unlike spreads": auroc(7, 0.1, 4),
    "linearity, normal residuals": surrogate(lambda rng, x: 0.5 * rng.normal(size=len(x))),
    "linearity, heavy tails": surrogate(lambda rng, x: 0.3 * heavy(rng, len(x))),
    "linearity, a missed square": surrogate(lambda rng, x: 0.3 * (x**2 - 1)),
    "RMSE, normal": Case(errors(normal), lambda _, own: RMSE.pooled(own), CLASSIFIED, 1),
    "RMSE, heavy tails": Case(errors(heavy), lambda _, own: RMSE.pooled(own), CLASSIFIED, math.sqrt(5 / 3)),
    "RMSE gap, normal": Case(errors(normal), RMSE.gap, CLASSIFIED),
    "RMSE gap, heavy tails": Case(errors(heavy), RMSE.gap, CLASSIFIED),
    "accuracy gap, common": answers(0.2, 0.05),
    "accuracy gap, rare": answers(0.03, 0.001),
    "deletion": mean_of(beta(0.7, 3), MASKED, *UNIT),
    "SaCo": mean_of(lambda rng, n: 2 * rng.beta(3, 0.6, n) - 1, MASKED, -1, 1),
    "gain, normal": mean_of(normal, MASKED),
    "gain, skewed": mean_of(lambda rng, n: rng.exponential(size=n) + 0.3 * normal(rng, n), MASKED),
    "map sparsity": mean_of(beta(30, 30), MAPS, *UNIT),
    "map mean, log-normal": mean_of(lambda rng, n: rng.lognormal(0, 0.75, n), MAPS, *POSITIVE),
    "map variance, log-normal": mean_of(lambda rng, n: rng.lognormal(0, 1.5, n), MAPS, *POSITIVE),
}


def simulate(case, sizes, runs, population=1_000_000):
    """For each size, the share of intervals that hold the truth, and their relative width."""
    rng = np.random.default_rng(0)
    truth = case.estimate(*case.draw(rng, population)).value if case.truth is None else case.truth
    for n in sizes:
        value, low, high, _ = np.array([case.estimate(*case.draw(rng, n)) for _ in range(runs)], float).T
        needed = np.ptp(np.quantile(value, [0.025, 0.975]))
        yield np.mean((low <= truth) & (truth <= high)), np.nanmedian(high - low) / (needed or math.nan)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    runs = parser.parse_args().runs
    print("| Stat | Samples | Small | Default | Large |\n| --- | --- | --- | --- | --- |")
    for name, case in CASES.items():
        cells = [f"{covered:.1%} ({width:.1f})" for covered, width in simulate(case, case.sizes, runs)]
        print("|", " | ".join([name, ", ".join(map(str, case.sizes)), *cells]), "|", flush=True)
