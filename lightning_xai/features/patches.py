"""Images divide into square patches. A masked pixel is zero after normalisation."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai import checks
from lightning_xai.features.base import Features, widen
from lightning_xai.features.inputs import Inputs

MAX_REGRESSORS = 4096


def default_patch_size(height: int, width: int) -> int:
    """4 pixels at 32 px and 16 at 224 px, as in the stability paper."""
    side = max(height, width)
    return math.ceil(side / (14 if side >= 112 else 8))


def check_patch_size(size: int | None) -> int | None:
    return None if size is None else checks.whole("patch_size", size, 1, 4096)


def resize(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """(B, C, h, w) maps at another size."""
    return maps if maps.shape[2:] == size else F.interpolate(maps, size, mode="bilinear")


class Patches(Features):
    kind = "image"
    unit = "pixels"

    def __init__(
        self, shape: tuple[int, ...], size: int | None = None, grid: tuple[int, int] | None = None
    ) -> None:
        """`shape` is the clean images' (C, H, W). Give the patches' `size`, or their `grid`."""
        self.channels, self.height, self.width = shape
        self.size = size or default_patch_size(self.height, self.width)
        self.grid = grid

    def _cells(self, like: Tensor) -> tuple[Tensor, int]:
        """The patch of each pixel, and the number of patches. Edge patches may be smaller."""
        lines, counts = [], []
        for axis, length in enumerate(like.shape[-2:]):
            size = math.ceil(length / self.grid[axis]) if self.grid else self.size
            count = self.grid[axis] if self.grid else math.ceil(length / size)
            pixels = torch.arange(length, device=like.device)
            # Equal patches of that size may fill fewer cells than the grid has.
            lines.append(pixels // size if math.ceil(length / size) == count else pixels * count // length)
            counts.append(count)
        return lines[0][:, None] * counts[1] + lines[1], counts[0] * counts[1]

    def valid(self, inputs: Inputs) -> Tensor:
        return inputs.values.new_ones(len(inputs), self._cells(inputs.values)[1], dtype=torch.bool)

    def pool(self, attribution: Tensor) -> Tensor:
        cells, count = self._cells(attribution)
        # In float64, so that the order of a GPU's atomic additions cannot reorder the patches.
        pixels = attribution.sum(1).flatten(1).double()
        return (
            pixels.new_zeros(len(pixels), count).index_add_(1, cells.flatten(), pixels).to(attribution.dtype)
        )

    def spread(self, scores: Tensor, inputs: Inputs) -> Tensor:
        cells, count = self._cells(inputs.values)
        area = torch.bincount(cells.flatten(), minlength=count)
        return (scores / area)[:, cells].unsqueeze(1)

    def mask(self, inputs: Inputs, keep: Tensor) -> Inputs:
        pixels = keep[:, self._cells(inputs.values)[0]].unsqueeze(1)
        return inputs.with_values(torch.where(pixels, inputs.values, 0))

    def magnitude(self, attribution: Tensor) -> Tensor:
        return attribution.abs().sum(1)

    def comparable(
        self, inputs: Inputs, maps: Tensor, other: Inputs, other_maps: Tensor
    ) -> tuple[Tensor, Tensor]:
        return super().comparable(inputs, maps, other, resize(other_maps[:, None], maps.shape[1:]))

    def _design_size(self) -> tuple[int, int]:
        step = math.ceil(math.sqrt(self.channels * self.height * self.width / MAX_REGRESSORS))
        return math.ceil(self.height / step), math.ceil(self.width / step)

    def design(self, inputs: Inputs) -> Tensor:
        return F.adaptive_avg_pool2d(widen(inputs.values), self._design_size()).flatten(1)

    def coarser(self, design: Tensor, level: int) -> Tensor | None:
        if not level:
            return design
        height, width = self._design_size()
        if max(height, width) >> level < 2:
            return None
        images = design.view(-1, self.channels, height, width)
        return F.avg_pool2d(images, min(2**level, height, width), ceil_mode=True).flatten(1)
