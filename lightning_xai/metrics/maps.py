"""The shape of non-negative maps: (B, H, W), or (B, n) where `valid` marks the entries that count."""

import torch
import torch.nn.functional as F
from torch import Tensor

CORNERS = ("top left", "top right", "bottom left", "bottom right")
EDGE_PIXELS = 0.2
# Half of the highest frequency, in cycles per pixel.
HIGH_FREQUENCY = 0.25


def resize(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """(B, C, h, w) maps at another size."""
    return maps if maps.shape[2:] == size else F.interpolate(maps, size, mode="bilinear")


def of_largest(values: Tensor) -> list[float]:
    """Each value as a share of the largest, for display."""
    return [round(share, 3) for share in (values / values.max()).nan_to_num().tolist()] if len(values) else []


def moments(maps: Tensor, valid: Tensor) -> dict[str, Tensor]:
    """Mean, variance, and the Gini index: 0 for an even map, 1 where one entry holds it all."""
    maps, count = maps.double().masked_fill(~valid, 0), valid.sum(1)
    mean = maps.sum(1) / count
    # The invalid entries sort to the front, where they weigh nothing.
    from_top = torch.arange(maps.shape[1] - 1, -1, -1, device=maps.device)
    spread = (maps.sort(1).values * (count[:, None] - 1 - 2 * from_top)).sum(1)
    return {
        "mean": mean,
        "variance": ((maps - mean[:, None]) * valid).square().sum(1) / count,
        "sparsity": spread / (maps.sum(1) * (count - 1)),
    }


def share(maps: Tensor, region: Tensor) -> Tensor:
    """The share of each map's mass in a region: (H, W), or one for each map."""
    return (maps * region).sum((1, 2)) / maps.sum((1, 2))


def border(maps: Tensor) -> Tensor:
    """The outer eighth of each side."""
    rows, columns = (max(1, side // 8) for side in maps.shape[1:])
    region = torch.ones_like(maps[0], dtype=torch.bool)
    region[rows:-rows, columns:-columns] = False
    return region


def corners(maps: Tensor) -> Tensor:
    """(4, H, W): a quarter of each side, in the order of `CORNERS`."""
    rows, columns = (max(1, side // 4) for side in maps.shape[1:])
    first = torch.zeros_like(maps[0], dtype=torch.bool)
    first[:rows, :columns] = True
    return torch.stack([first, first.flip(1), first.flip(0), first.flip(0, 1)])


def edges(images: Tensor) -> Tensor:
    """(B, H, W): the fifth of each image's pixels where the Sobel gradient is largest. Ties stay out."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    across, down = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
    across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    down = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    strength = (across.square() + down.square()).sum(1)
    flat = strength.flatten(1)
    limit = flat.kthvalue(max(1, round((1 - EDGE_PIXELS) * flat.shape[1])), 1).values
    return strength > limit[:, None, None]


def centre_bias(maps: Tensor) -> Tensor:
    """1 for all mass at the centre, 0 for an even map, and negative for one that leans outward."""
    rows, columns = ((torch.arange(side).to(maps) + 0.5) / side - 0.5 for side in maps.shape[1:])
    distance = rows[:, None].hypot(columns)
    return 1 - share(maps, distance) / distance.mean()


def high_frequency(maps: Tensor) -> Tensor:
    """The share of the map's variance in detail of under four pixels a cycle. White noise has about 0.8."""
    maps = maps / maps.amax((1, 2), keepdim=True)
    centred = maps - maps.mean((1, 2), keepdim=True)
    # Mirrored, since a Fourier transform would read a jump between opposite sides as detail.
    for axis in (1, 2):
        centred = torch.cat([centred, centred.flip(axis)], axis)
    rows, columns = (torch.fft.fftfreq(side, device=maps.device) for side in centred.shape[1:])
    return share(torch.fft.fft2(centred).abs().square(), rows[:, None].hypot(columns) > HIGH_FREQUENCY)


def layout(maps: Tensor, images: Tensor) -> dict[str, Tensor]:
    return {
        "centre_bias": centre_bias(maps),
        "border_share": share(maps, border(maps)),
        "edge_overlap": share(maps, edges(images)),
        "high_frequency": high_frequency(maps),
    }
