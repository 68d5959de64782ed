"""A short description of an image's texture and tone."""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 8
# The band of each of a block's frequencies. Pooled bands are less noisy than single coefficients.
BANDS = (0, 1, 1, 2, 2, 3, 3, 4)
# As a share of the image's spread: a flat block has no finite log.
FLOOR = 1e-3


def _band_logs(planes: Tensor, floor: Tensor) -> Tensor:
    """The log size of each band of the cosine transform, averaged over 8 x 8 blocks."""
    # Autocast and TF32 leave float64 alone. Their rounding would swamp the highest bands.
    planes = planes if planes.is_mps else planes.double()
    steps = torch.arange(BLOCK).to(planes)
    cosines = torch.cos(torch.pi * (steps + 0.5) * steps[:, None] / BLOCK) * (2 / BLOCK) ** 0.5
    pool = F.one_hot(torch.tensor(BANDS)).to(planes)
    pool = pool / pool.sum(0)
    blocks = planes.unfold(2, BLOCK, BLOCK).unfold(3, BLOCK, BLOCK)
    bands = pool.T @ (cosines @ blocks @ cosines.T).abs().mean(1) @ pool
    return (bands.flatten(3).flatten(1, 2) + floor[:, None, None]).log().mean(1)


def _floor(images: Tensor) -> Tensor:
    return FLOOR * images.std((1, 2, 3), correction=0) + 1e-6


def texture(images: Tensor) -> Tensor:
    """The spectrum of brightness in 25 bands, and as many of colour where there is any."""
    floor, (height, width) = _floor(images), images.shape[2:]
    images = F.pad(images, (0, max(0, BLOCK - width), 0, max(0, BLOCK - height)), mode="replicate")
    brightness = images.mean(1, keepdim=True)
    planes = [brightness, images - brightness] if images.shape[1] > 1 else [brightness]
    return torch.cat([_band_logs(plane, floor) for plane in planes], 1)


def tone(images: Tensor) -> Tensor:
    """Each channel's mean, log spread, least and greatest value."""
    spread = (images.std((2, 3), correction=0) + _floor(images)[:, None]).log()
    return torch.cat([images.mean((2, 3)), spread, images.amin((2, 3)), images.amax((2, 3))], 1)
