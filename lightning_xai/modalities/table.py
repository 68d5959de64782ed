"""Tables, and any other input that is neither image nor text: each number is a feature."""

import math
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from lightning_xai.core.inputs import Inputs
from lightning_xai.core.modality import Modality
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import View
from lightning_xai.metrics.maps import of_largest

# Column means come from as many clean rows as make this many numbers, within these bounds.
MEAN_NUMBERS, MIN_ROWS, MAX_ROWS = 2**20, 64, 20_000
MAX_DRAWN_COLUMNS = 12


class Table(Modality):
    """A masked column takes its mean over the clean data, or zero where there is none."""

    name = "table"
    unit = "columns"

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        """Each column's mean and scale."""
        count = max(MIN_ROWS, min(MAX_ROWS, MEAN_NUMBERS // math.prod(self.shape)))
        rows = (self.prepare(self.clean(count)) if self.clean else self.sample).values
        rows = torch.where(rows.isfinite(), rows, torch.nan)
        means = rows.nanmean(0) if self.clean else torch.zeros_like(rows[0])
        spread = (rows - means).square().nanmean(0).sqrt()
        # A constant column's spread is rounding error, which must not be scaled up.
        return means, torch.where(spread > 1e-6 * means.abs(), spread, 1)

    def with_patch_size(self, size: int | None) -> Modality:
        return self

    def valid(self, inputs: Inputs) -> Tensor:
        return inputs.values.new_ones(len(inputs), math.prod(self.shape), dtype=torch.bool)

    def pool(self, attribution: Tensor) -> Tensor:
        return attribution.reshape(len(attribution), -1)

    def spread(self, scores: Tensor, inputs: Inputs) -> Tensor:
        return scores.view_as(inputs.values)

    def baseline(self, values: Tensor) -> Tensor:
        return self._moments[0].to(values).expand_as(values)

    def mask(self, inputs: Inputs, keep: Tensor) -> Inputs:
        values = inputs.values
        return inputs.with_values(torch.where(keep.view(values.shape), values, self.baseline(values)))

    def magnitude(self, attribution: Tensor) -> Tensor:
        return self.pool(attribution).abs()

    def draw(self, probe: Probe, row: int, maps: Mapping[str, Tensor], label: str) -> list[View]:
        views = []
        for name, own in maps.items():
            top = own[row].nan_to_num().topk(min(MAX_DRAWN_COLUMNS, own.shape[1])).indices.sort().values
            columns, weights = [self.feature_names[at] for at in top.tolist()], of_largest(own[row, top])
            views.append(View(f"{label}: {name}", columns=columns, weights=weights, explainer=name))
        return views

    def design(self, inputs: Inputs) -> Tensor:
        # Standardised, so that one ridge penalty suits columns of any unit.
        means, scale = self._moments
        return self.pool((inputs.values - means) / scale)
