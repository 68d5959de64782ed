"""Spatial filters that several corruptions share.

None uses ``conv2d`` or ``matmul``: TF32 and autocast would lower those enough to move pixels by a level.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import next_fast_len
from torch import Tensor

# As numpy.pad names them. Unlike torch's, its padding may be wider than the image.
Border = Literal["edge", "reflect", "symmetric"]
# For each output line, the input lines that it sums and their weights.
Taps = tuple[np.ndarray, np.ndarray]


def bell(offsets: Tensor, sigma: float) -> Tensor:
    """Gaussian weights that sum to one."""
    return (-0.5 * (offsets / sigma) ** 2).softmax(0)


def correlate(images: Tensor, kernel: Tensor, border: Border) -> Tensor:
    """Filter by FFT with a centred kernel of odd size: ``(h, w)``, or ``(B, 1, h, w)`` for one per image."""
    height, width = images.shape[-2:]
    rows = _padded_positions(height, kernel.shape[-2] // 2, border).to(images.device)
    columns = _padded_positions(width, kernel.shape[-1] // 2, border).to(images.device)
    padded = images.gather(-1, columns.expand(*images.shape[:-1], -1)).index_select(-2, rows)
    size = padded.shape[-2:]
    spectrum = torch.fft.rfft2(padded).mul_(torch.fft.rfft2(kernel.to(images), size).conj())
    return torch.fft.irfft2(spectrum, size)[..., :height, :width]


def _padded_positions(length: int, radius: int, border: Border) -> Tensor:
    after = next_fast_len(length + 2 * radius, real=True) - length - radius
    return torch.from_numpy(np.pad(np.arange(length), (radius, after), border))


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


def gaussian_blur(images: Tensor, sigma: float, border: Border = "edge", reach: float = 4.0) -> Tensor:
    """Blur with a Gaussian that is cut off at ``reach`` standard deviations."""
    radius = int(reach * sigma + 0.5)
    if radius == 0:
        return images
    weights = bell(torch.arange(-radius, radius + 1), sigma).numpy()

    def taps(length: int) -> Taps:
        sources = sliding_window_view(np.pad(np.arange(length), radius, border), len(weights))
        return sources, np.broadcast_to(weights, sources.shape)

    return _mean_of_separable(images, [(taps(images.shape[2]), taps(images.shape[3]))])


def mean_zoom(images: Tensor, factors: Sequence[float]) -> Tensor:
    """Average the bilinear enlargements of each image about its centre, keeping the size."""
    height, width = images.shape[-2:]
    return _mean_of_separable(images, [(_zoom_taps(height, by), _zoom_taps(width, by)) for by in factors])


def _zoom_taps(length: int, factor: float) -> Taps:
    """Enlarge the middle of an axis, with its end points pinned as in ``scipy.ndimage.zoom``."""
    kept = math.ceil(length / factor)
    grown = round(kept * factor)
    positions = np.linspace(0, kept - 1, grown)[(grown - length) // 2 :][:length] + (length - kept) // 2
    past = positions % 1
    return np.stack([np.floor(positions), np.ceil(positions)], 1), np.stack([1 - past, past], 1)


def _mean_of_separable(images: Tensor, filters: Sequence[tuple[Taps, Taps]]) -> Tensor:
    """Average the results of filters that each mix rows and then columns."""
    by_row = images.permute(2, 0, 1, 3).flatten(1).contiguous()
    batch, channels, height, width = images.shape
    total = images.new_zeros(width, height * batch * channels)
    for rows, columns in filters:
        total += _mix_lines(_mix_lines(by_row, rows).view(-1, width).T.contiguous(), columns)
    return total.div_(len(filters)).view(width, height, batch, channels).permute(2, 3, 1, 0).contiguous()


def _mix_lines(lines: Tensor, taps: Taps) -> Tensor:
    # An embedding bag is a weighted sum of whole lines: several times faster than `interpolate` or an FFT.
    sources, weights = torch.tensor(taps[0], dtype=torch.long, device=lines.device), lines.new_tensor(taps[1])
    return F.embedding_bag(sources, lines, per_sample_weights=weights, mode="sum")
