"""Defocus, glass, motion and zoom blur."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.shifts.corruptions.draws import Draws
from lightning_xai.shifts.corruptions.filters import bell, correlate, gaussian_blur, mean_zoom, streak
from lightning_xai.shifts.corruptions.pixels import to_levels, truncate
from lightning_xai.shifts.corruptions.recipe import recipe


@recipe(
    cifar=((0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)),
    imagenet=((3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)),
)
def defocus_blur(images: Tensor, draws: Draws, radius: float, softness: float) -> Tensor:
    # The published kernel leaves no margin round discs of radius 8 and more. Softening reflects their rim,
    # so they sum to about 1.01; that slight gain is part of ImageNet-C and is kept.
    half = min(int(radius) + 2, max(int(radius), 8))
    offsets = torch.arange(-half, half + 1)
    disc = (offsets[:, None] ** 2 + offsets**2 <= radius**2).float()
    weights = bell(torch.arange(-1, 2) if radius <= 8 else torch.arange(-2, 3), softness)
    return correlate(images, correlate(disc / disc.sum(), weights.outer(weights), "reflect"), "reflect")


@recipe(
    cifar=((0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)),
    imagenet=((0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)),
)
def glass_blur(images: Tensor, draws: Draws, sigma: float, reach: int, sweeps: int) -> Tensor:
    height, width = images.shape[-2:]
    pixels = truncate(gaussian_blur(images, sigma)).flatten(2)
    if min(height, width) > 2 * reach:
        for _ in range(sweeps):
            offsets = draws.integers(-reach, reach, 2, height - 2 * reach, width - 2 * reach)
            jumps = F.pad(offsets[:, 0] * width + offsets[:, 1], (reach + 1, reach - 1) * 2)
            pixels = pixels.gather(2, _sweep_sources(jumps.flatten(1))[:, None].expand_as(pixels))
    return gaussian_blur(pixels.view_as(images), sigma)


def _sweep_sources(jumps: Tensor) -> Tensor:
    """Where each value comes from when, from last to first, every pixel copies the one ``jumps`` away.

    A pixel that copies a later one gets what that one has already copied. Following these chains by
    pointer doubling takes a few steps in place of a loop over the pixels.
    """
    own = torch.arange(jumps.shape[1], device=jumps.device)
    copied = own + jumps
    end = copied.maximum(own)
    while not (further := end.gather(1, end)).equal(end):
        end = further
    return copied.gather(1, end)


@recipe(
    cifar=((6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)),
    imagenet=((10, 3), (15, 5), (15, 8), (15, 12), (20, 15)),
)
def motion_blur(images: Tensor, draws: Draws, radius: int, sigma: float) -> Tensor:
    # ImageMagick, which made the published images, rounds to the nearest level.
    return to_levels(streak(images, radius, sigma, draws.uniform(-45, 45))).div_(255)


@recipe(
    cifar=((1.06, 0.01), (1.11, 0.01), (1.16, 0.01), (1.21, 0.01), (1.26, 0.01)),
    imagenet=((1.11, 0.01), (1.16, 0.01), (1.21, 0.02), (1.26, 0.02), (1.31, 0.03)),
)
def zoom_blur(images: Tensor, draws: Draws, stop: float, step: float) -> Tensor:
    # Through float error `arange` includes `stop` for 1.06 and 1.11, as it did for the published images.
    return mean_zoom(images, [1, *np.arange(1, stop, step).tolist()])
