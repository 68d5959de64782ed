"""When to stop drawing, so that |estimate - rate| <= epsilon with probability 1 - delta."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

from lightning_xai import checks

TOLERANCE = 1e-9
# The exact sum is quadratic in the draws. Past this the paper's rule is used.
MAX_SEQUENTIAL_DRAWS = 5000


@dataclass(frozen=True)
class Plan:
    """`stops[i][k]` says whether to stop after `looks[i]` draws of which k agreed."""

    looks: tuple[int, ...]
    stops: tuple[np.ndarray, ...]

    @property
    def most(self) -> int:
        return self.looks[-1]

    def next_look(self, drawn: int, agreed: int) -> int | None:
        """The first look at which a stop is still possible, or None if this is a stop."""
        for look, stops in zip(self.looks, self.stops, strict=True):
            if look >= drawn and stops[agreed : agreed + look - drawn + 1].any():
                return None if look == drawn else look
        raise AssertionError("The last look stops whatever was drawn.")

    def endings(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every way to stop: draws, agreements, and the log of the number of paths that end there."""
        alive, drawn, found = np.zeros(1), 0, []
        for look, stops in zip(self.looks, self.stops, strict=True):
            for _ in range(look - drawn):
                alive = np.logaddexp(np.append(alive, -np.inf), np.append(-np.inf, alive))
            agreed = np.flatnonzero(stops & (alive > -np.inf))
            found.append((np.full(len(agreed), look), agreed, alive[agreed]))
            alive, drawn = np.where(stops, -np.inf, alive), look
        draws, agreed, paths = (np.concatenate(column) for column in zip(*found, strict=True))
        return draws, agreed, paths

    def worst_coverage(self, epsilon: float) -> float:
        """Summed exactly. Coverage jumps only where a rate is epsilon from an estimate: check both sides."""
        draws, agreed, paths = self.endings()
        estimates = agreed / draws
        edges = np.unique(estimates)[:, None] + np.array([-1, 1]) * (epsilon + 10 * TOLERANCE)
        rates = np.concatenate([edges.ravel(), np.linspace(0, 1, 201)])
        rates = rates[(rates > 0) & (rates < 1), None]
        chance = np.exp(paths + agreed * np.log(rates) + (draws - agreed) * np.log1p(-rates))
        return float((chance * (np.abs(estimates - rates) <= epsilon + TOLERANCE)).sum(1).min())


def check_guarantee(epsilon: float, delta: float) -> None:
    # Below these one certificate takes hundreds of thousands of model passes.
    checks.between("epsilon", epsilon, 0.005, 0.5)
    checks.between("delta", delta, 1e-6, 0.5)


def hoeffding_draws(epsilon: float, delta: float) -> int:
    return math.ceil(math.log(2 / delta) / (2 * epsilon**2))


def hard_draws(epsilon: float, delta: float) -> int:
    """If this many draws all agree, at most a share epsilon of the sets disagrees, with confidence 1 - delta."""
    return math.ceil(math.log(delta) / math.log(1 - epsilon))


def fixed_plan(epsilon: float, delta: float) -> Plan:
    """The paper's rule."""
    draws = hoeffding_draws(epsilon, delta)
    return Plan((draws,), (np.ones(draws + 1, dtype=bool),))


@cache
def sequential_plan(epsilon: float, delta: float) -> Plan:
    """Stop once both binomial tails beyond the estimate plus and minus epsilon sum to at most gamma.

    Gamma is the largest that bisection finds whose exact worst-case coverage meets delta.
    """
    most = hoeffding_draws(epsilon, delta)
    if most > MAX_SEQUENTIAL_DRAWS:
        return fixed_plan(epsilon, delta)
    stride = max(2, most // 75)
    looks = [*range(stride, most, stride), most]
    tails = []
    for look in looks:
        agreed = np.arange(look + 1)
        above, below = agreed / look + epsilon, agreed / look - epsilon
        too_high = np.where(above < 1, special.bdtr(agreed, look, above.clip(0, 1)), 0)
        too_low = np.where(below > 0, special.bdtrc(agreed - 1, look, below.clip(0, 1)), 0)
        tails.append(too_high + too_low)

    def plan(gamma: float) -> Plan:
        stops = [tail <= gamma for tail in tails[:-1]] + [np.ones(most + 1, dtype=bool)]
        last = next(i for i, stop in enumerate(stops) if stop.all())
        return Plan(tuple(looks[: last + 1]), tuple(stops[: last + 1]))

    best, low, high = fixed_plan(epsilon, delta), 0.0, 2 * delta
    for _ in range(10):
        gamma = (low + high) / 2
        candidate = plan(gamma)
        if candidate.worst_coverage(epsilon) >= 1 - delta:
            best, low = candidate, gamma
        else:
            high = gamma
    return best
