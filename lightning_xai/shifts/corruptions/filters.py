"""Spatial filters that several corruptions share."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

# As numpy.pad names them.
Border = Literal["edge", "reflect", "symmetric"]


def correlate(images: Tensor, kernel: Tensor, border: Border) -> Tensor:
    """Filter with a centred kernel of odd size: ``(h, w)``, or ``(B, 1, h, w)`` for one per image.

    An FFT costs the same for any kernel and, unlike ``conv2d``, is never lowered to TF32 or by autocast.
    """
    height, width = images.shape[-2:]
    rows = _padded_positions(height, kernel.shape[-2] // 2, border).to(images.device)
    columns = _padded_positions(width, kernel.shape[-1] // 2, border).to(images.device)
    padded = images.index_select(-2, rows)
    padded = padded.gather(-1, columns.expand(*padded.shape[:-1], -1))
    size = padded.shape[-2:]
    spectrum = torch.fft.rfft2(padded).mul_(torch.fft.rfft2(kernel.to(images), size).conj())
    return torch.fft.irfft2(spectrum, size)[..., :height, :width]


def _padded_positions(length: int, radius: int, border: Border) -> Tensor:
    # Unlike torch's, numpy's padding may be wider than the image.
    after = next_fast_len(length + 2 * radius, real=True) - length - radius
    return torch.from_numpy(np.pad(np.arange(length), (radius, after), border))


def bell(offsets: Tensor, sigma: float) -> Tensor:
    """Gaussian weights that sum to one."""
    return (-0.5 * (offsets / sigma) ** 2).softmax(0)


def gaussian_blur(images: Tensor, sigma: float, border: Border = "edge", reach: float = 4.0) -> Tensor:
    """Blur with a Gaussian that is cut off at ``reach`` standard deviations."""
    radius = int(reach * sigma + 0.5)
    if radius == 0:
        return images
    weights = bell(torch.arange(-radius, radius + 1), sigma)
    if 4 * radius < min(images.shape[-2:]):
        return correlate(images, weights.outer(weights), border)
    # Padding both axes at once for a wide kernel would multiply the area.
    return correlate(correlate(images, weights[:, None], border), weights[None], border)


def streak(images: Tensor, radius: int, sigma: float, degrees: Tensor) -> Tensor:
    """Smear each image along its own angle, with the one-sided Gaussian of ImageMagick's motion blur."""
    length = min(2 * radius, math.ceil(5 * sigma))
    steps = torch.arange(length + 1)
    # On the host, so that every device rounds the path to the same pixels.
    angle = degrees.cpu().double().deg2rad()[:, None]
    rows, columns = ((steps * along - 0.5).ceil().long() + length for along in (angle.sin(), angle.cos()))
    side = 2 * length + 1
    kernels = torch.zeros(len(images), side * side, dtype=torch.float32)
    kernels.scatter_add_(1, rows * side + columns, bell(steps.float(), sigma).expand(len(images), -1))
    return correlate(images, kernels.view(-1, 1, side, side), "edge")


def mean_zoom(images: Tensor, factors: Sequence[float]) -> Tensor:
    """Average the bilinear enlargements of each image about its centre, keeping the size."""
    # Mixing whole rows, with the axis being stretched outermost, is faster than `interpolate`.
    by_row = images.permute(2, 0, 1, 3).contiguous()
    total = by_row.new_zeros(by_row.transpose(0, 3).shape)
    for factor in factors:
        total += _stretch(_stretch(by_row, factor).transpose(0, 3).contiguous(), factor)
    return total.div_(len(factors)).permute(1, 2, 3, 0).contiguous()


def _stretch(lines: Tensor, factor: float) -> Tensor:
    """Enlarge the middle of the first axis, with its end points pinned as in ``scipy.ndimage.zoom``."""
    if factor == 1:
        return lines
    length = len(lines)
    kept = math.ceil(length / factor)
    grown = round(kept * factor)
    positions = np.linspace(0, kept - 1, grown)[(grown - length) // 2 :][:length] + (length - kept) // 2
    before, after = (
        lines.index_select(0, torch.from_numpy(rounded.astype(np.int64)).to(lines.device))
        for rounded in (np.floor(positions), np.ceil(positions))
    )
    return after.sub_(before).mul_(lines.new_tensor(positions % 1).view(-1, 1, 1, 1)).add_(before)
