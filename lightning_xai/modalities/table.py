"""Tables, and any other input that is neither image nor text: each number is a feature."""

import math
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from lightning_xai.core.inputs import Inputs, widen
from lightning_xai.core.modality import Modality
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import View
from lightning_xai.core.subject import Subject
from lightning_xai.metrics.maps import of_largest
from lightning_xai.modalities.embedded import Embedded

# Column means come from as many clean rows as make this many numbers, within these bounds.
MEAN_NUMBERS, MIN_ROWS, MAX_ROWS = 2**20, 64, 20_000
MAX_DRAWN_COLUMNS = 12


class Table(Modality):
    """A masked column takes its mean over the clean data, or its commonest code; with no clean data, zero.

    Where the model embeds category codes, gradients are taken at each column's number and vectors together.
    """

    name = "table"
    unit = "columns"
    # Whether the model is given integers as they are, rather than as floats.
    integers = False
    _embedded: Embedded | None = None
    _checked = False

    def prepare(self, given: Inputs) -> Inputs:
        return given if self.integers else super().prepare(given)

    def settle(self, subject: Subject) -> None:
        embedded = Embedded(subject)
        self._embedded = embedded if embedded.slots or self.integers else None
        vars(self).pop("_moments", None)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        """Each column's usual value and scale."""
        count = max(MIN_ROWS, min(MAX_ROWS, MEAN_NUMBERS // math.prod(self.shape)))
        rows = widen((self.prepare(self.clean(count)) if self.clean else self.sample).values)
        rows = torch.where(rows.isfinite(), rows, torch.nan)
        means = rows.nanmean(0) if self.clean else torch.zeros_like(rows[0])
        if self.clean and self._embedded:
            # The mean of codes is no code.
            commonest, codes = rows.cpu().mode(0).values.to(means), self._embedded.entries.view(self.shape)
            means = commonest if self.integers else torch.where(codes, commonest, means)
        spread = (rows - means).square().nanmean(0).sqrt()
        # A constant column's spread is rounding error, which must not be scaled up.
        return means, torch.where(spread > 1e-6 * means.abs(), spread, 1)

    def check_leaf(self, subject: Subject) -> None:
        if self._embedded and not self._checked:
            other = subject.sample.with_values(subject.sample.values.roll(1, 0))
            self._embedded.check(subject, other, self.without_gradients)
            self._checked = True

    def leaf(self, subject: Subject, inputs: Inputs) -> Tensor:
        if self._embedded is None:
            return inputs.values
        self.check_leaf(subject)
        vectors = self._embedded.vectors(subject, inputs)
        return vectors if self.integers else torch.cat([vectors, inputs.values[..., None]], -1)

    def with_leaf(self, inputs: Inputs, leaf: Tensor) -> Inputs:
        if self._embedded is None:
            return inputs.with_values(leaf)
        return self._embedded.given(inputs if self.integers else inputs.with_values(leaf[..., -1]), leaf)

    def leaf_baseline(self, subject: Subject, leaf: Tensor, given: Tensor | None) -> Tensor:
        if self._embedded is None:
            return super().leaf_baseline(subject, leaf, given)
        one = subject.sample.values[:1]
        rows = self.baseline(one) if given is None else given.to(one) + torch.zeros_like(one)
        return self.leaf(subject, subject.sample[torch.zeros(len(rows), dtype=torch.long)].with_values(rows))

    def per_input(self, maps: Tensor) -> Tensor:
        return maps.sum(-1) if maps.ndim > len(self.shape) + 1 else maps

    def is_map(self, maps: Tensor, inputs: Inputs) -> bool:
        return (self.per_input(maps) if self._embedded else maps).shape == inputs.values.shape

    def with_patch_size(self, size: int | None) -> Modality:
        return self

    def valid(self, inputs: Inputs) -> Tensor:
        return inputs.values.new_ones(len(inputs), inputs.values[0].numel(), dtype=torch.bool)

    def pool(self, attribution: Tensor) -> Tensor:
        return self.per_input(attribution).reshape(len(attribution), -1)

    def spread(self, scores: Tensor, inputs: Inputs) -> Tensor:
        return scores.view_as(inputs.values)

    def baseline(self, values: Tensor) -> Tensor:
        means = self._moments[0].to(values)
        # Sequences may differ in length, and then their steps have no means of their own.
        axes = [axis for axis, length in enumerate(self.shape) if length != values.shape[axis + 1]]
        return (means.mean(axes, keepdim=True) if axes else means).expand_as(values)

    def _fitted(self, values: Tensor) -> Tensor:
        """In the first samples' shape: a longer sequence is cut short, and a shorter one filled up."""
        if values.shape[1:] == self.shape:
            return widen(values)
        shared = tuple(
            slice(min(pair)) for pair in zip((len(values), *self.shape), values.shape, strict=True)
        )
        fitted = self._moments[0].expand(len(values), *self.shape).clone()
        fitted[shared] = values[shared].to(fitted)
        return fitted

    def mask(self, inputs: Inputs, keep: Tensor) -> Inputs:
        values = inputs.values
        return inputs.with_values(torch.where(keep.view(values.shape), values, self.baseline(values)))

    def magnitude(self, attribution: Tensor) -> Tensor:
        return self.pool(attribution.abs())

    def draw(self, probe: Probe, row: int, maps: Mapping[str, Tensor], label: str) -> list[View]:
        views = []
        for name, own in maps.items():
            top = own[row].nan_to_num().topk(min(MAX_DRAWN_COLUMNS, own.shape[1])).indices.sort().values
            named = len(self.feature_names) == own.shape[1]
            columns = [self.feature_names[at] if named else f"column {at}" for at in top.tolist()]
            weights = of_largest(own[row, top])
            views.append(View(f"{label}: {name}", columns=columns, weights=weights, explainer=name))
        return views

    def statistics(self, inputs: Inputs) -> dict[str, Tensor]:
        return super().statistics(inputs.with_values(self._fitted(inputs.values)))

    def design(self, inputs: Inputs) -> Tensor:
        # Standardised, so that one ridge penalty suits columns of any unit.
        means, scale = self._moments
        return self.pool((self._fitted(inputs.values) - means) / scale)
