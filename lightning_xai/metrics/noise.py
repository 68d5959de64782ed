"""The keep-masks of smoothing. A feature's noise does not depend on how many features follow it."""

import numpy as np

from lightning_xai import checks

MUS_MASKS = 64
VOTES = 32
MAX_VOTES = 4096


def check_smoothing(keep: float, votes: int) -> tuple[float, int]:
    return checks.between("smoothing", keep, 0.01, 1), checks.whole("votes", votes, 1, MAX_VOTES)


def check_mus(keep: float) -> float:
    if not (checks.between("mus", keep, 1 / MUS_MASKS, 0.5) * MUS_MASKS).is_integer():
        raise ValueError(f"`mus` must be a multiple of 1/{MUS_MASKS}, such as 0.125 or 0.25, not {keep!r}.")
    return float(keep)


def bernoulli(count: int, keep: float, votes: int, rng: np.random.Generator) -> np.ndarray:
    """(votes, count): each mask keeps each feature with chance `keep`."""
    return keep > rng.random((count, votes)).T


def mus(count: int, keep: float, rng: np.random.Generator) -> np.ndarray:
    """(64, count): each feature is kept by exactly the share `keep` of the masks, and can sway no others."""
    offsets = rng.integers(MUS_MASKS, size=count)
    places = (offsets + np.arange(MUS_MASKS)[:, None]) % MUS_MASKS
    return places / MUS_MASKS < keep
