"""Tables, and any other input that is neither image nor text: each number is a feature."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_xai.features.base import Features, widen
from lightning_xai.features.inputs import Inputs


class Columns(Features):
    kind = "table"
    unit = "columns"

    def __init__(self, sample: Tensor, names: Sequence[str] = (), from_sample: bool = True) -> None:
        """A masked column takes its mean over `sample`, or zero."""
        sample = widen(sample)
        self.means = sample.nanmean(0) if from_sample else torch.zeros_like(sample[0])
        spread = (sample - self.means).square().nanmean(0).sqrt()
        # A constant column's spread is rounding error, which must not be scaled up.
        self.scale = torch.where(spread > 1e-6 * self.means.abs(), spread, 1)
        count = self.means.numel()
        self.names = (
            [str(name) for name in names] if len(names) == count else [f"column {i}" for i in range(count)]
        )

    def valid(self, inputs: Inputs) -> Tensor:
        return inputs.values.new_ones(len(inputs), self.means.numel(), dtype=torch.bool)

    def pool(self, attribution: Tensor) -> Tensor:
        return attribution.reshape(len(attribution), -1)

    def spread(self, scores: Tensor, inputs: Inputs) -> Tensor:
        return scores.view_as(inputs.values)

    def baseline(self, values: Tensor) -> Tensor:
        return self.means.to(values).expand_as(values)

    def mask(self, inputs: Inputs, keep: Tensor) -> Inputs:
        values = inputs.values
        return inputs.with_values(torch.where(keep.view(values.shape), values, self.baseline(values)))

    def magnitude(self, attribution: Tensor) -> Tensor:
        return self.pool(attribution).abs()

    def design(self, inputs: Inputs) -> Tensor:
        # Standardised, so that one ridge penalty suits columns of any unit.
        return self.pool((widen(inputs.values) - self.means) / self.scale)
