"""How an activation may lie over the image, and the evidence that it does."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_xai.core.layers import Layout, Order, Size

MAX_EXTRA_TOKENS = 16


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
