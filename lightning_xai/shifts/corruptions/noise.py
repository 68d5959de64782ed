"""Gaussian, shot and impulse noise."""

from functools import cache

import numpy as np
import torch
from scipy.special import pdtr
from torch import Tensor

from lightning_xai.shifts.corruptions.draws import Draws
from lightning_xai.shifts.corruptions.pixels import to_levels
from lightning_xai.shifts.corruptions.recipe import recipe

_QUANTILES = 4096


@recipe(cifar=(0.04, 0.06, 0.08, 0.09, 0.10), imagenet=(0.08, 0.12, 0.18, 0.26, 0.38))
def gaussian_noise(images: Tensor, draws: Draws, sigma: float) -> Tensor:
    return images.add_(draws.normal(*images.shape[1:]).mul_(sigma))


@recipe(cifar=(500, 250, 100, 75, 50), imagenet=(60, 25, 12, 5, 3))
def shot_noise(images: Tensor, draws: Draws, photons: int) -> Tensor:
    # A Poisson sampler uses up a number of draws that depends on the pixel, so one pixel's value would
    # change the noise of all later ones. Looking up a quantile takes one draw, and is faster.
    cells = to_levels(images).int().mul_(_QUANTILES).add_(draws.integers(0, _QUANTILES, *images.shape[1:]))
    counts = _poisson_quantiles(photons).to(images.device).index_select(0, cells.flatten())
    return counts.view_as(images).to(images.dtype).div_(photons)


@cache
def _poisson_quantiles(photons: int) -> Tensor:
    """Evenly spaced quantiles of the photon count at each 8-bit level, capped at white, in one flat table."""
    cdfs = pdtr(np.arange(photons), np.linspace(0, photons, 256)[:, None])
    shares = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    return torch.from_numpy(np.concatenate([cdf.searchsorted(shares) for cdf in cdfs]).astype(np.int16))


@recipe(cifar=(0.01, 0.02, 0.03, 0.05, 0.07), imagenet=(0.03, 0.06, 0.09, 0.17, 0.27))
def impulse_noise(images: Tensor, draws: Draws, share: float) -> Tensor:
    chance = draws.uniform(0, 1, *images.shape[1:])
    return images.masked_fill_(chance < share, 0).masked_fill_(chance < share / 2, 1)
