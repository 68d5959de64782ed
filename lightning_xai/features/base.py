"""What every kind of input must say about its features."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from lightning_xai.features.inputs import Inputs


def widen(tensor: Tensor) -> Tensor:
    """At least float32: sums and softmaxes in 16 bits would show in the results."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Features(ABC):
    """How inputs divide into the n features that are selected and masked."""

    kind: str
    unit: str  # What one entry of `magnitude` is, for sentences.

    @abstractmethod
    def valid(self, inputs: Inputs) -> Tensor:
        """(B, n): the features that may be selected or masked."""

    @abstractmethod
    def pool(self, attribution: Tensor) -> Tensor:
        """(B, n): the signed attribution of each feature."""

    @abstractmethod
    def spread(self, scores: Tensor, inputs: Inputs) -> Tensor:
        """An attribution that gives each feature its score."""

    @abstractmethod
    def mask(self, inputs: Inputs, keep: Tensor) -> Inputs:
        """The inputs with only the features in `keep` (B, n) left."""

    @abstractmethod
    def magnitude(self, attribution: Tensor) -> Tensor:
        """The map by which explanations are compared: (B, H, W) for images, otherwise (B, n)."""

    @abstractmethod
    def design(self, inputs: Inputs) -> Tensor:
        """(B, d): the regressors of a linear surrogate."""

    def coarser(self, design: Tensor, level: int) -> Tensor | None:
        """The design pooled `level` times, or None where it cannot be pooled that often."""
        return None if level else design

    def baseline(self, values: Tensor) -> Tensor:
        """What stands for an absent feature."""
        return torch.zeros_like(values)

    def comparable(
        self, inputs: Inputs, maps: Tensor, other: Inputs, other_maps: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`other_maps` laid over the features of `maps`, and which entries count. Both are flat."""
        return other_maps.flatten(1), torch.ones_like(maps, dtype=torch.bool).flatten(1)
