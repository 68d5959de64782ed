"""The model's answers on masked inputs, packed into full batches across samples."""

import torch
from torch import Tensor

from lightning_xai.checks import NotApplicable
from lightning_xai.engine.subject import Subject
from lightning_xai.features.base import Features
from lightning_xai.features.inputs import Inputs


class Masked:
    """`rows` says which sample each keep-mask is for. Only one chunk of masked inputs exists at a time."""

    def __init__(self, subject: Subject, features: Features, inputs: Inputs) -> None:
        self.subject, self.features, self.inputs = subject, features, inputs

    @torch.no_grad()
    def outputs(self, rows: Tensor, keep: Tensor) -> Tensor:
        rows, keep = rows.to(self.subject.device), keep.to(self.subject.device)
        chunks = self.subject.chunks(len(rows))
        return torch.cat(
            [self.subject.call(self.features.mask(self.inputs[rows[at]], keep[at])) for at in chunks]
        )

    def predictions(self, rows: Tensor, keep: Tensor) -> Tensor:
        """The classes, and -1 where the output is not finite."""
        outputs = self.outputs(rows, keep)
        return self.subject.reading.predictions(outputs).masked_fill(~outputs.isfinite().all(1), -1)


def check_maskable(subject: Subject, features: Features) -> None:
    """A text model that is never handed the attention mask would read as perfectly stable."""
    one = subject.sample[:1]
    if not one.is_text:
        return
    valid = features.valid(one)
    if valid.sum() < 2:
        return
    first = valid & (valid.cumsum(1) == 1)
    whole, masked = (subject.outputs(features.mask(one, keep), exact=True) for keep in (valid, first))
    if torch.equal(whole, masked) and bool(whole.any()):
        raise NotApplicable(
            "Masking tokens does not change the model's output, so it ignores `attention_mask`. Pass the mask on, "
            "as in `adapter=Adapter(forward=lambda model, inputs: model(**inputs))`."
        )
