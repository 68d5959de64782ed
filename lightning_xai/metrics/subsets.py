"""The sets of at most r out of m features, the empty one included, as boolean rows."""

import math
from functools import cache, lru_cache
from itertools import combinations

import numpy as np


@cache
def _sizes(m: int, radius: int) -> tuple[int, np.ndarray]:
    counts = [math.comb(m, size) for size in range(min(radius, m) + 1)]
    total = sum(counts)
    return total, np.cumsum([count / total for count in counts])


def count(m: int, radius: int) -> int:
    return _sizes(m, radius)[0]


@lru_cache(maxsize=64)
def every(m: int, radius: int) -> np.ndarray:
    sets = [chosen for size in range(min(radius, m) + 1) for chosen in combinations(range(m), size)]
    rows = np.zeros((len(sets), m), dtype=bool)
    for row, chosen in zip(rows, sets, strict=True):
        row[list(chosen)] = True
    rows.flags.writeable = False
    return rows


def draw(m: int, radius: int, draws: int, rng: np.random.Generator) -> np.ndarray:
    """Independent and uniform over all such sets: a size k with weight C(m, k), then a uniform k-subset."""
    uniform = rng.random((draws, m + 1))
    sizes = np.searchsorted(_sizes(m, radius)[1][:-1], uniform[:, 0], side="right")
    # A random permutation's entries below k lie at a uniform k-subset of places.
    return uniform[:, 1:].argsort(1) < sizes[:, None]
