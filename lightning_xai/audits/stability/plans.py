"""When to stop drawing, so that |estimate - rate| <= epsilon with probability 1 - delta."""

import math
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, get_args

import numpy as np
from scipy import special

from lightning_xai.core import checks

Sampling = Literal["sequential", "fixed"]

TOLERANCE = 1e-9
# The exact sum is quadratic in the draws. Past this the paper's rule is used.
MAX_SEQUENTIAL_DRAWS = 5000
# Up to this many sets are drawn without replacement, by a plan made for their number. More gain little.
MAX_POPULATION = 256


@dataclass(frozen=True, eq=False)
class Plan:
    """`stops[i][k]` says whether to stop after `looks[i]` draws of which k agreed.

    With a `population`, the draws are without replacement from that many sets; otherwise independent.
    """

    looks: tuple[int, ...]
    stops: tuple[np.ndarray, ...]
    population: int | None = None
    _next: dict[tuple[int, int], int] = field(default_factory=dict, repr=False)

    def next_look(self, drawn: int, agreed: int) -> int:
        """The first look at which a stop is still possible: `drawn` itself if this is a stop."""
        if (drawn, agreed) not in self._next:
            self._next[drawn, agreed] = next(
                look
                for look, stops in zip(self.looks, self.stops, strict=True)
                if look >= drawn and stops[agreed : agreed + look - drawn + 1].any()
            )
        return self._next[drawn, agreed]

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
        """Summed exactly, at every rate that can be the worst."""
        draws, agreed, paths = self.endings()
        estimates = agreed / draws
        if self.population:
            agreeing = np.arange(self.population + 1)[:, None]
            rates, path = agreeing / self.population, _log_path(self.population, agreeing, draws, agreed)
        else:
            # Coverage jumps only where a rate is epsilon from an estimate: check both sides.
            edges = np.unique(estimates)[:, None] + np.array([-1, 1]) * (epsilon + 10 * TOLERANCE)
            rates = np.concatenate([edges.ravel(), np.linspace(0, 1, 201)])
            rates = rates[(rates > 0) & (rates < 1), None]
            path = agreed * np.log(rates) + (draws - agreed) * np.log1p(-rates)
        return float((np.exp(paths + path) * (np.abs(estimates - rates) <= epsilon + TOLERANCE)).sum(1).min())


@dataclass(frozen=True)
class Guarantee:
    """With probability 1 - delta an estimate is within epsilon of its rate, by either way of sampling."""

    epsilon: float
    delta: float
    sampling: Sampling = "sequential"

    def __post_init__(self) -> None:
        # Below these one certificate takes hundreds of thousands of model passes.
        checks.between("epsilon", self.epsilon, 0.005, 0.5)
        checks.between("delta", self.delta, 1e-6, 0.5)
        if self.sampling not in get_args(Sampling):
            raise ValueError(f'`sampling` must be "sequential" or "fixed", not {self.sampling!r}.')

    def plan(self, sets: int) -> Plan:
        """The plan for a rate over this many sets. They are all listed if that costs about as little."""
        fixed = self.sampling == "fixed" or hoeffding_draws(self.epsilon, self.delta) > MAX_SEQUENTIAL_DRAWS
        if fixed:
            plan = fixed_plan(hoeffding_draws(self.epsilon, self.delta))
        else:
            plan = sequential_plan(self.epsilon, self.delta)
        if sets <= max(plan.next_look(0, 0), plan.looks[-1] // 2):
            return fixed_plan(sets, sets)
        return plan if fixed or sets > MAX_POPULATION else sequential_plan(self.epsilon, self.delta, sets)


def hoeffding_draws(epsilon: float, delta: float) -> int:
    """The paper's number of draws. It is enough with or without replacement."""
    return math.ceil(math.log(2 / delta) / (2 * epsilon**2))


@cache
def fixed_plan(draws: int, population: int | None = None) -> Plan:
    return Plan((draws,), (np.ones(draws + 1, dtype=bool),), population)


def _log_path(
    population: int, agreeing: np.ndarray, draws: np.ndarray | int, agreed: np.ndarray
) -> np.ndarray:
    """The log chance of one order of outcomes, drawn without replacement."""
    factorials = special.gammaln(np.arange(population + 1) + 1)

    def falling(top: np.ndarray | int, steps: np.ndarray | int) -> np.ndarray:
        return np.where(top >= steps, factorials[top] - factorials[np.maximum(top - steps, 0)], -np.inf)

    return (
        falling(agreeing, agreed)
        + falling(population - agreeing, draws - agreed)
        - falling(population, draws)
    )


def _tails(look: int, epsilon: float, population: int | None) -> np.ndarray:
    """For each count: the chance of so few at a rate epsilon higher, plus of so many at one epsilon lower."""
    agreed = np.arange(look + 1)
    above, below = agreed / look + epsilon, agreed / look - epsilon
    if population is None:
        too_high = np.where(above < 1, special.bdtr(agreed, look, above.clip(0, 1)), 0)
        return too_high + np.where(below > 0, special.bdtrc(agreed - 1, look, below.clip(0, 1)), 0)
    agreeing = np.arange(population + 1)[:, None]
    rates = agreeing / population
    chance = special.comb(look, agreed) * np.exp(_log_path(population, agreeing, look, agreed))
    at_most = chance.cumsum(1)
    too_high = (at_most * (rates > above + TOLERANCE)).max(0)
    return too_high + ((1 - at_most + chance) * (rates < below - TOLERANCE)).max(0)


@cache
def sequential_plan(epsilon: float, delta: float, population: int | None = None) -> Plan:
    """Stop once both exact tails beyond the estimate plus and minus epsilon sum to at most gamma.

    Gamma is the largest that bisection finds whose exact worst-case coverage meets delta.
    """
    most = min(hoeffding_draws(epsilon, delta), population or MAX_SEQUENTIAL_DRAWS)
    stride = max(2, most // 75)
    looks = [*range(stride, most, stride), most]
    tails = [_tails(look, epsilon, population) for look in looks[:-1]]

    def plan(gamma: float) -> Plan:
        stops = [tail <= gamma for tail in tails] + [np.ones(most + 1, dtype=bool)]
        last = next(i for i, stop in enumerate(stops) if stop.all())
        return Plan(tuple(looks[: last + 1]), tuple(stops[: last + 1]), population)

    best, low, high = fixed_plan(most, population), 0.0, 2 * delta
    for _ in range(10):
        gamma = (low + high) / 2
        candidate = plan(gamma)
        if candidate.worst_coverage(epsilon) >= 1 - delta:
            best, low = candidate, gamma
        else:
            high = gamma
    return best
