"""Random textures for fog and frost."""

import torch
from torch import Tensor

from lightning_xai.shifts.corruptions.draws import Draws


def plasma(draws: Draws, height: int, width: int, decay: float) -> Tensor:
    """Diamond-square clouds in [0, 1], ``(B, 1, H, W)``. Each finer octave is ``decay ** 2`` times weaker."""
    octaves = max(1, (max(height, width) - 1).bit_length())
    noise = draws.uniform(-1, 1, 4**octaves)
    grid = torch.zeros_like(noise[:, :1, None])
    for octave in range(octaves):
        side = 2**octave
        bumps = noise[:, side**2 : 4 * side**2].unflatten(1, (3, side, side)) / decay ** (2 * octave)
        across, down = grid + grid.roll(-1, 2), grid + grid.roll(-1, 1)
        centres = (across + across.roll(-1, 1)) / 4 + bumps[:, 0]
        finer = grid.new_empty(len(grid), 2 * side, 2 * side)
        finer[:, ::2, ::2] = grid
        finer[:, 1::2, 1::2] = centres
        finer[:, ::2, 1::2] = (across + centres + centres.roll(1, 1)) / 4 + bumps[:, 1]
        finer[:, 1::2, ::2] = (down + centres + centres.roll(1, 2)) / 4 + bumps[:, 2]
        grid = finer
    low, high = grid.amin((1, 2), keepdim=True), grid.amax((1, 2), keepdim=True)
    return ((grid[:, :height, :width] - low) / (high - low))[:, None]


def ice(draws: Draws, height: int, width: int, scale: float) -> Tensor:
    """A frosted pane in [0, 1], ``(B, 3, H, W)``."""
    haze = 0.4 + 0.4 * plasma(draws, height, width, 1.2)
    return haze * haze.new_tensor([0.9, 1.0, 1.05])[:, None, None]
