"""Between the model's normalised images and pixels in [0, 1]."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core.inputs import widen

# Resampling a tensor overshoots a little.
SLACK = 0.1


@dataclass(frozen=True)
class Normalisation:
    """`values = (pixels - mean) / std`, with one number for all channels or one for each."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def _like(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return images.new_tensor(self.mean).view(-1, 1, 1), images.new_tensor(self.std).view(-1, 1, 1)

    def undo(self, values: Tensor) -> Tensor:
        values = widen(values)
        mean, std = self._like(values)
        return values * std + mean

    def apply(self, pixels: Tensor) -> Tensor:
        mean, std = self._like(pixels)
        return (pixels - mean) / std

    def explains(self, values: Tensor) -> bool:
        """Whether undoing it gives pixels. Non-finite values are counted elsewhere."""
        if not {len(self.mean), len(self.std)} <= {1, values.shape[1]}:
            return False
        pixels = torch.nan_to_num(self.undo(values), nan=0.0, posinf=0.0, neginf=0.0)
        return bool(((pixels - 0.5).abs() <= 0.5 + SLACK).all())
