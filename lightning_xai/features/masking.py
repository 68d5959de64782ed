"""The model's answers on masked inputs, packed into full batches across samples."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_xai.checks import NotApplicable
from lightning_xai.features.base import Features
from lightning_xai.features.inputs import Inputs
from lightning_xai.features.patches import Patches
from lightning_xai.features.tokens import attended

if TYPE_CHECKING:
    from lightning_xai.engine.model.subject import Subject


class Masked:
    """`rows` says which sample each keep-mask is for. Only one chunk of masked inputs exists at a time."""

    def __init__(self, subject: "Subject", features: Features, inputs: Inputs) -> None:
        self.subject, self.features, self.inputs = subject, features, inputs

    @torch.no_grad()
    def _each(self, rows: Tensor, keep: Tensor, read: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """`read(outputs, rows)` of each chunk, so that wide outputs are never all held."""
        rows, keep = rows.to(self.subject.device), keep.to(self.subject.device)
        return torch.cat(
            [
                read(self.subject.call(self.features.mask(self.inputs[rows[at]], keep[at])), rows[at])
                for at in self.subject.chunks(len(rows))
            ]
        )

    def outputs(self, rows: Tensor, keep: Tensor) -> Tensor:
        return self._each(rows, keep, lambda outputs, _: outputs)

    def scores(self, rows: Tensor, keep: Tensor, target: Tensor) -> Tensor:
        """The score of each sample's `target` class."""
        scores = self.subject.reading.scores
        return self._each(rows, keep, lambda outputs, own: scores(outputs).gather(1, target[own, None])[:, 0])

    def predictions(self, rows: Tensor, keep: Tensor) -> Tensor:
        """The classes, and -1 where the output is not finite."""
        classes = self.subject.reading.predictions
        return self._each(
            rows, keep, lambda outputs, _: classes(outputs).masked_fill(~outputs.isfinite().all(1), -1)
        )


def with_patch_size(features: Features, size: int | None) -> Features:
    if not isinstance(features, Patches) or size is None:
        return features
    return Patches((features.channels, features.height, features.width), size)


def check_maskable(subject: "Subject", features: Features) -> None:
    """A text model that is never handed the attention mask would read as perfectly stable."""
    if not subject.sample.is_text:
        return
    one = subject.sample[features.valid(subject.sample).sum(1).argmax()[None]]
    valid = features.valid(one)
    if valid.sum() < 2:
        return
    first = valid & (valid.cumsum(1) == 1)
    whole, masked = (subject.outputs(features.mask(one, keep), exact=True) for keep in (valid, first))
    if torch.equal(whole, masked) and bool(whole.any()):
        raise NotApplicable(
            "Masking tokens does not change the model's output, so it ignores `attention_mask`. Pass the "
            "mask on, as in `adapter=Adapter(forward=lambda model, inputs: model(**inputs))`."
        )


def moved_by_left_padding(subject: "Subject", sample: Inputs) -> bool:
    """Whether padding before a text changes its output, as where the head reads the first position."""
    if not sample.is_text or not (lead := attended(sample).int().argmax(1)).any():
        return False
    padded, shift = sample[lead.argmax()[None]], -int(lead.max())
    extras = {
        name: extra.roll(shift, 1) if extra.shape == padded.values.shape else extra
        for name, extra in padded.extras.items()
    }
    moved = replace(padded, values=padded.values.roll(shift, 1), extras=extras)
    before, after = (subject.outputs(inputs, exact=True) for inputs in (padded, moved))
    return bool((before - after).norm() > 1e-3 * before.norm())
