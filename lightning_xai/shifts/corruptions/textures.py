"""Random textures for fog and frost."""

import math
from functools import cache

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from lightning_xai.shifts.corruptions.draws import Draws

# A prime, so that reading every nth pixel does not repeat before it has crossed the pane n times.
_PANE_SIDE = 641
_CRYSTALS = 1500


def plasma(draws: Draws, height: int, width: int, decay: float) -> Tensor:
    """Diamond-square clouds in [0, 1], ``(B, 1, H, W)``. Each finer octave is ``decay ** 2`` times weaker."""
    octaves = max(1, (min(height, width) - 1).bit_length())
    rows, columns = math.ceil(height / 2**octaves), math.ceil(width / 2**octaves)
    noise = draws.uniform(-1, 1, rows * columns * 4**octaves)
    grid = noise.new_zeros(len(noise), rows, columns)
    for octave in range(octaves):
        cells = rows * columns
        bumps = noise[:, cells : 4 * cells].unflatten(1, (3, rows, columns)) / decay ** (2 * octave)
        across, down = grid + grid.roll(-1, 2), grid + grid.roll(-1, 1)
        centres = (across + across.roll(-1, 1)) / 4 + bumps[:, 0]
        rows, columns = 2 * rows, 2 * columns
        finer = grid.new_empty(len(grid), rows, columns)
        finer[:, ::2, ::2] = grid
        finer[:, 1::2, 1::2] = centres
        finer[:, ::2, 1::2] = (across + centres + centres.roll(1, 1)) / 4 + bumps[:, 1]
        finer[:, 1::2, ::2] = (down + centres + centres.roll(1, 2)) / 4 + bumps[:, 2]
        grid = finer
    low, high = grid.amin((1, 2), keepdim=True), grid.amax((1, 2), keepdim=True)
    return ((grid[:, :height, :width] - low) / (high - low))[:, None]


def ice(draws: Draws, height: int, width: int, stride: int) -> Tensor:
    """Every ``stride``-th pixel of a random part of a frosted pane, ``(B, 3, H, W)`` in [0, 1].

    Brightness, contrast and tint vary over the range of the benchmark's photographs, of which the
    darker ones tend to be bluer and harsher.
    """
    top, left = draws.integers(0, _PANE_SIDE, 2, 1).unbind(1)
    rows = (top + stride * torch.arange(height, device=top.device)) % _PANE_SIDE
    columns = (left + stride * torch.arange(width, device=top.device)) % _PANE_SIDE
    crystals = _pane().to(top.device)[rows[:, None, :, None], columns[:, None, None]]
    darkness = draws.uniform(0, 1, 1, 1, 1)
    colour = torch.cat([0.8 - 0.5 * darkness, 0.81 - 0.33 * darkness, 0.84 - 0.31 * darkness], 1)
    contrast = (0.06 + 0.055 * darkness) * draws.uniform(0.6, 1.4, 1, 1, 1)
    return (colour + contrast * crystals).clamp_(0, 1)


@cache
def _pane() -> Tensor:
    """Feathers of ice on an uneven haze, with mean 0 and deviation 1. The pane wraps round at its edges."""
    rng = np.random.default_rng(0)
    # Points are complex numbers. Axes: crystal, place along its stem, place along the barb there.
    root = rng.uniform(0, _PANE_SIDE, (_CRYSTALS, 1, 2)).view(complex)
    length = rng.uniform(10, 60, (_CRYSTALS, 1, 1))
    heading = np.exp(2j * np.pi * rng.random((_CRYSTALS, 1, 1)))
    along, out = np.linspace(0, 1, 60)[:, None], np.linspace(-1, 1, 25)
    barb = 0.4 * (1 - along) * rng.random((_CRYSTALS, 60, 1)) * (np.arange(60)[:, None] % 6 == 0)
    points = root + length * heading * (along + barb * np.abs(out) * np.exp(1j * np.sign(out)))
    rows, columns = (np.rint(part).astype(int).ravel() % _PANE_SIDE for part in (points.imag, points.real))
    feathers = np.zeros((_PANE_SIDE, _PANE_SIDE))
    feathers[rows, columns] = np.broadcast_to(rng.uniform(0.2, 1, length.shape), points.shape).ravel()

    pane = _standardise(gaussian_filter(feathers, 0.5, mode="wrap"))
    for size, weight in ((0.7, 0.35), (6, 0.3), (30, 0.4)):
        pane += weight * _standardise(gaussian_filter(rng.normal(size=pane.shape), size, mode="wrap"))
    return torch.from_numpy(_standardise(pane).astype(np.float32))


def _standardise(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std()
