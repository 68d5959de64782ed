"""Shifts of an image's pixels: the base, the common corruptions, and the noise floor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core.inputs import Inputs
from lightning_xai.core.pixels import Normalisation
from lightning_xai.core.probe import Probe
from lightning_xai.core.seeding import generator
from lightning_xai.core.shift import Computed, Shift
from lightning_xai.shifts import corruptions


class PixelShift(Computed):
    """A shift of images in [0, 1]. The model's normalisation is undone before it and applied after."""

    def apply(self, pixels: Tensor, index: list[int], seed: int) -> Tensor:
        """Shift a (B, C, H, W) batch. Key any randomness by `seed` and each sample's `index`."""
        raise NotImplementedError

    def twin(self, clean: Probe) -> Inputs:
        shifted = self.apply(clean.pixels(), clean.index.tolist(), clean.seed)
        normalisation = clean.modality.normalisation or Normalisation()
        return clean.inputs.with_values(normalisation.apply(shifted).to(clean.inputs.values.dtype))


@dataclass(frozen=True)
class Corruption(PixelShift):
    """One of the 15 common corruptions, at a severity from 1 to 5."""

    name: str
    severity: int = 3

    def __post_init__(self) -> None:
        corruptions.check(self.name, self.severity)
        object.__setattr__(self, "rung", (self.name, self.severity))

    def apply(self, pixels: Tensor, index: list[int], seed: int) -> Tensor:
        return corruptions.corrupt(pixels, self.name, self.severity, seed, index)


@dataclass(frozen=True)
class NoiseFloor(PixelShift):
    """Noise of one grey level: no person sees it, so drift counts only beyond what it causes."""

    def apply(self, pixels: Tensor, index: list[int], seed: int) -> Tensor:
        noise = [
            torch.from_numpy(generator(seed, "floor", i).standard_normal(pixels.shape[1:])) for i in index
        ]
        return (pixels + torch.stack(noise).to(pixels.dtype).to(pixels.device) / 255).clamp(0, 1)


def corruption_ladder() -> dict[str, Shift]:
    """The 15 corruptions at 5 severities."""
    return {f"{name}_{level}": Corruption(name, level) for name in corruptions.NAMES for level in range(1, 6)}
