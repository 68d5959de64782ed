"""A function of the model's inputs as a shift."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_xai.core.inputs import BARE, Inputs
from lightning_xai.core.modality import Modality
from lightning_xai.core.probe import Probe
from lightning_xai.core.seeding import random_state, seed_globals
from lightning_xai.core.shift import Computed


@dataclass(frozen=True)
class Transform(Computed):
    """`fn` maps a batch of the model's inputs, already normalised, to their twins."""

    fn: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"`Transform` takes a function of the input batch, not {type(self.fn).__name__}.")

    def twin(self, clean: Probe) -> Inputs:
        device = clean.subject.device
        before = random_state(device)
        twins = self._call(clean.inputs, clean.modality)
        if random_state(device) == before:
            return twins
        # It drew random numbers. One sample at a time, each draws the same whatever batch it is in.
        parts = []
        for row, index in enumerate(clean.index.tolist()):
            seed_globals(clean.seed, "transform", index, device=device)
            parts.append(self._call(clean.inputs[row : row + 1], clean.modality))
        return Inputs.join(parts, clean.subject.model)

    @torch.no_grad()
    def _call(self, inputs: Inputs, modality: Modality) -> Inputs:
        # A copy, so that an in-place function cannot change the clean inputs.
        given = inputs.copy()
        given = given.with_values(modality.restore(given.values))
        shifted = self._apply(given)
        if isinstance(shifted, Mapping) and inputs.key in shifted:
            tensors = {name: value for name, value in shifted.items() if isinstance(value, Tensor)}
            twins = Inputs({inputs.key: tensors[inputs.key], **tensors})
        else:
            twins = inputs.with_values(shifted)
        if not isinstance(twins.values, Tensor) or twins.values.shape[:1] != (len(inputs),):
            found = tuple(twins.values.shape) if isinstance(twins.values, Tensor) else type(shifted).__name__
            raise ValueError(
                f"A `Transform` must return one twin for each input, but gave {found} for {len(inputs)}."
            )
        return modality.prepare(twins.to(inputs.values.device))

    def _apply(self, inputs: Inputs) -> Any:
        if inputs.key == BARE:
            return self.fn(inputs.values)
        # A function may be written for the dict or for its main tensor. Ids mean little without their mask.
        forms = [inputs.values, inputs.native()]
        first, second = forms if inputs.values.is_floating_point() else reversed(forms)
        try:
            return self.fn(first)
        except (TypeError, AttributeError, LookupError, ValueError):
            return self.fn(second)
