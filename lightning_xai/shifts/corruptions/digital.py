"""Contrast, elastic transform, pixelation and JPEG compression."""

import io

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from lightning_xai.shifts.corruptions.draws import Draws
from lightning_xai.shifts.corruptions.filters import gaussian_blur
from lightning_xai.shifts.corruptions.pixels import to_levels
from lightning_xai.shifts.corruptions.recipe import recipe


@recipe(cifar=(0.75, 0.5, 0.4, 0.3, 0.15), imagenet=(0.4, 0.3, 0.2, 0.1, 0.05))
def contrast(images: Tensor, draws: Draws, factor: float) -> Tensor:
    mean = images.mean(3, keepdim=True).mean(2, keepdim=True)
    return images.sub_(mean).mul_(factor).add_(mean)


# The ripple's strength and smoothness are in pixels. The tilt is a share of the shorter side, since a
# fixed number of pixels would fold a smaller image over.
@recipe(
    cifar=((0, 0, 0.08), (1.6, 6.4, 0.07), (2.56, 1.92, 0.06), (3.2, 1.28, 0.05), (3.2, 0.96, 0.03)),
    imagenet=(
        (488, 170.8, 24.4 / 224),
        (488, 19.52, 48.8 / 224),
        (12.2, 2.44, 4.88 / 224),
        (17.08, 2.44, 4.88 / 224),
        (29.28, 2.44, 4.88 / 224),
    ),
)
def elastic_transform(images: Tensor, draws: Draws, strength: float, sigma: float, tilt: float) -> Tensor:
    height, width = images.shape[-2:]
    x = torch.arange(width, device=images.device, dtype=images.dtype)
    y = torch.arange(height, device=images.device, dtype=images.dtype)[:, None]
    side = min(height, width)
    nudges = draws.uniform(-tilt * side, tilt * side, 3, 2)
    tilted = _sample(images, *_affine_sources(x, y, nudges), align_corners=True)
    ripple = gaussian_blur(draws.uniform(-strength, strength, 2, height, width), sigma, "symmetric", reach=3)
    return _sample(tilted, x + ripple[:, 0], y + ripple[:, 1], align_corners=False)


def _affine_sources(x: Tensor, y: Tensor, nudges: Tensor) -> tuple[Tensor, Tensor]:
    """Invert the affine map that moves three corners of a central square by ``nudges``, ``(B, 3, 2)``."""
    half = max(1, min(len(x), len(y)) // 3)
    corner_x, corner_y = len(x) // 2 + half, len(y) // 2 - half
    below, corner, left = nudges[..., None, None].unbind(1)
    across, down = (corner - left) / (2 * half), (below - corner) / (2 * half)
    xx, yx, xy, yy = 1 + across[:, 0], across[:, 1], down[:, 0], 1 + down[:, 1]
    determinant = xx * yy - xy * yx
    x, y = (x - corner_x - corner[:, 0]) / determinant, (y - corner_y - corner[:, 1]) / determinant
    return corner_x + yy * x - xy * y, corner_y - yx * x + xx * y


def _sample(images: Tensor, x: Tensor, y: Tensor, align_corners: bool) -> Tensor:
    """Read at pixel coordinates, mirrored about the outer pixels' centres if aligned, else their edges."""
    height, width = images.shape[-2:]
    grid = [
        position * (2 / max(1, side - 1)) - 1 if align_corners else (position + 0.5) * (2 / side) - 1
        for position, side in ((x, width), (y, height))
    ]
    return F.grid_sample(images, torch.stack(grid, -1), "bilinear", "reflection", align_corners)


@recipe(cifar=(0.95, 0.9, 0.85, 0.75, 0.65), imagenet=(0.6, 0.5, 0.4, 0.3, 0.25))
def pixelate(images: Tensor, draws: Draws, scale: float) -> Tensor:
    # Pillow's box filter, which torch's "area" mode is not: each pixel falls wholly in one box.
    coarse = _shrink_rows(_shrink_rows(to_levels(images).mT, scale).mT, scale)
    height, width = images.shape[-2:]
    return _grow_rows(_grow_rows(coarse.mT, width).mT, height).div_(255)


def _shrink_rows(levels: Tensor, scale: float) -> Tensor:
    rows = levels.shape[2]
    boxes = max(1, int(rows * scale))
    box = (_scaled_centres(rows, boxes, levels.device) - 1) // (2 * rows)
    sums = levels.new_zeros(*levels.shape[:2], boxes, levels.shape[3]).index_add_(2, box, levels)
    return sums.div_(box.bincount()[:, None]).add_(0.5).floor_()


def _grow_rows(levels: Tensor, rows: int) -> Tensor:
    return levels.index_select(2, _scaled_centres(rows, levels.shape[2], levels.device) // (2 * rows))


def _scaled_centres(rows: int, boxes: int, device: torch.device) -> Tensor:
    """Each row's centre in units of ``1 / (2 * rows)`` boxes: whole numbers, so that ties are exact."""
    return (2 * torch.arange(rows, device=device) + 1) * boxes


@recipe(cifar=(80, 65, 58, 50, 40), imagenet=(25, 18, 15, 10, 7), needs_colour=True)
def jpeg_compression(images: Tensor, draws: Draws, quality: int) -> Tensor:
    # Pillow's codec, since torchvision's is deprecated. It runs on the host for every device.
    photos = to_levels(images).byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
    decoded = np.stack([_through_jpeg(photo, quality) for photo in photos])
    return torch.from_numpy(decoded).to(images.device).permute(0, 3, 1, 2).to(images.dtype).div_(255)


def _through_jpeg(photo: np.ndarray, quality: int) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(photo[..., 0] if photo.shape[2] == 1 else photo).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file, formats=["JPEG"])).reshape(photo.shape)
