"""How an activation may lie over the image, and the evidence that it does."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Order = Literal["channels_first", "channels_last", "tokens", "tokens_first", "channel_tokens"]
Size = tuple[int, ...]

MAX_EXTRA_TOKENS = 16
TOKEN_AXES = {"tokens": (0, 2, 1), "tokens_first": (1, 2, 0), "channel_tokens": (0, 1, 2)}


@dataclass(frozen=True)
class Layout:
    """The order of the axes, the grid, and how many class or register tokens lie before or after it."""

    order: Order
    rows: int
    columns: int
    prefix: int = 0
    suffix: int = 0

    @property
    def size(self) -> Size:
        return self.rows, self.columns

    @property
    def patches(self) -> slice:
        return slice(self.prefix, self.prefix + self.rows * self.columns)

    @property
    def tokens(self) -> int | None:
        """The length of the sequence, or None where rows and columns have axes of their own."""
        return self.patches.stop + self.suffix if self.order in TOKEN_AXES else None

    @property
    def channel_axis(self) -> int:
        return 1 if self.order in ("channels_first", "channel_tokens") else -1

    def halved(self) -> list["Layout"]:
        """What a step of stride 2 makes of it."""
        return [replace(self, rows=(self.rows + up) // 2, columns=(self.columns + up) // 2) for up in (1, 0)]

    def sequence(self, activation: Tensor) -> Tensor:
        """A view as (B, C, tokens)."""
        return activation.permute(TOKEN_AXES[self.order])

    def grid(self, activation: Tensor) -> Tensor:
        """A view as (B, C, rows, columns)."""
        if self.order in TOKEN_AXES:
            return self.sequence(activation)[:, :, self.patches].unflatten(2, self.size)
        return activation if self.order == "channels_first" else activation.permute(0, 3, 1, 2)


def layouts(shape: Size, image: Size) -> list[Layout]:
    """The layouts that the shape of one sample's activation allows."""
    found: list[Layout] = []
    if len(shape) == 4 and shape[0] == 1:
        found += [Layout("channels_first", *shape[2:4]), Layout("channels_last", *shape[1:3])]
    elif len(shape) == 3 and shape[0] == 1:
        found += _token_grids("tokens", shape[1], MAX_EXTRA_TOKENS, image)
        found += _token_grids("channel_tokens", shape[2], 0, image)
    elif len(shape) == 3 and shape[1] == 1:
        found += _token_grids("tokens_first", shape[0], MAX_EXTRA_TOKENS, image)
    return [
        layout
        for layout in found
        if layout.rows * layout.columns > 1
        and all(min(2, side) <= cells <= 2 * side for cells, side in zip(layout.size, image, strict=True))
    ]


def _token_grids(order: Order, count: int, most_extra: int, image: Size) -> Iterator[Layout]:
    for extra in range(min(most_extra, count - 1) + 1):
        cells = count - extra
        for rows in range(1, min(cells, 2 * image[0]) + 1):
            if cells % rows == 0 and proportioned((rows, cells // rows), image):
                yield Layout(order, rows, cells // rows, prefix=extra)
                if extra:
                    yield Layout(order, rows, cells // rows, suffix=extra)


def proportioned(grid: Size, image: Size) -> bool:
    """Whether equal strides along both axes could give this grid."""
    (rows, columns), (height, width) = grid, image
    if height == width:
        return rows == columns
    # A missing padding trims both sides alike, and rounding moves each by up to a cell.
    trimmed = abs((height - rows) - (width - columns)) <= 1
    return trimmed or abs(rows * width - columns * height) <= 1.5 * (height + width)


def halves(image: Size) -> Tensor:
    """(4, H, W) masks: top, bottom, left, right."""
    top, left = torch.meshgrid(*(torch.arange(side) < side / 2 for side in image), indexing="ij")
    return torch.stack([top, ~top, left, ~left])


def evidence(moved: Tensor) -> tuple[float, float]:
    """From how far each cell moved when each of the `halves` was disturbed: locality and sharpness.

    Sharpness is 1 where every cell follows one half alone, and 0 where all follow both alike. Locality is as
    high only if that half is the cell's own, along both axes.
    """
    contrast = ((moved[::2] - moved[1::2]) / (moved[::2] + moved[1::2])).nan_to_num(0, 0, 0)
    contrast = contrast - contrast.mean((1, 2), keepdim=True)
    sides = halves(moved.shape[1:])[::2] * 2.0 - 1
    long = torch.tensor(moved.shape[1:]) > 1
    return float((contrast * sides).mean((1, 2))[long].min()), float(contrast.abs().mean((1, 2))[long].min())
