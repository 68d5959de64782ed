"""Snow, frost, fog and brightness."""

import torch
from torch import Tensor

from lightning_xai.shifts.corruptions.draws import Draws
from lightning_xai.shifts.corruptions.filters import mean_zoom, streak
from lightning_xai.shifts.corruptions.pixels import luminance, to_levels, truncate
from lightning_xai.shifts.corruptions.recipe import recipe
from lightning_xai.shifts.corruptions.textures import ice, plasma


@recipe(
    cifar=(
        (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
        (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
        (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
        (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
        (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
    ),
    imagenet=(
        (0.1, 0.3, 3, 0.5, 10, 4, 0.8),
        (0.2, 0.3, 2, 0.5, 12, 4, 0.7),
        (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
        (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65),
        (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55),
    ),
    needs_colour=True,
)
def snow(
    images: Tensor,
    draws: Draws,
    mean: float,
    spread: float,
    flake_size: float,
    threshold: float,
    radius: int,
    sigma: float,
    clarity: float,
) -> Tensor:
    field = mean_zoom(draws.normal(1, *images.shape[-2:]).mul_(spread).add_(mean), [flake_size])
    flakes = truncate(field * (field >= threshold))
    flakes = to_levels(streak(flakes, radius, sigma, draws.uniform(-135, -45))).div_(255)
    glare = images.maximum(1.5 * luminance(images) + 0.5)
    return images.mul_(clarity).add_(glare.mul_(1 - clarity)).add_(flakes + flakes.flip(2, 3))


@recipe(
    cifar=((1, 0.2, 5), (1, 0.3, 5), (0.9, 0.4, 5), (0.85, 0.4, 5), (0.75, 0.45, 5)),
    imagenet=((1, 0.4, 1), (0.8, 0.6, 1), (0.7, 0.7, 1), (0.65, 0.7, 1), (0.6, 0.75, 1)),
    needs_colour=True,
)
def frost(images: Tensor, draws: Draws, clarity: float, cover: float, shrink: int) -> Tensor:
    height, width = images.shape[-2:]
    layer = ice(draws, height, width, shrink)
    return images.mul_(clarity).add_(cover * (layer if images.shape[1] == 3 else luminance(layer)))


@recipe(
    cifar=((0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)),
    imagenet=((1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)),
)
def fog(images: Tensor, draws: Draws, density: float, decay: float) -> Tensor:
    height, width = images.shape[-2:]
    peak = images.amax((1, 2, 3), keepdim=True)
    return images.add_(density * plasma(draws, height, width, decay)).mul_(peak / (peak + density))


@recipe(cifar=(0.05, 0.1, 0.15, 0.2, 0.3), imagenet=(0.1, 0.2, 0.3, 0.4, 0.5), needs_colour=True)
def brightness(images: Tensor, draws: Draws, lift: float) -> Tensor:
    # Raising the value in HSV scales a pixel's channels alike. Black has no hue, and turns grey.
    value = images.amax(1, keepdim=True)
    return torch.where(value > 0, images / value, 1.0).mul_((value + lift).clamp_(max=1))
