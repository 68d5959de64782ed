"""The model's answers on masked inputs, packed into full batches across samples."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core.modality import Modality
from lightning_xai.core.probe import Probe


@dataclass
class Masked:
    """`rows` says which sample each keep-mask is for. Only one chunk of masked inputs exists at a time."""

    probe: Probe
    modality: Modality
    target: Tensor

    @torch.no_grad()
    def read(self, rows: Tensor, keep: Tensor, read: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """`read(outputs, rows)` of each chunk, so that wide outputs are never all held."""
        subject, inputs = self.probe.subject, self.probe.inputs
        rows, keep = rows.to(subject.device), keep.to(subject.device)
        chunks = ((rows[at], keep[at]) for at in subject.chunks(len(rows)))
        return torch.cat([read(subject.call(self.modality.mask(inputs[r], k)), r) for r, k in chunks])

    def scores(self, rows: Tensor, keep: Tensor) -> Tensor:
        return self.read(rows, keep, lambda outputs, own: self.probe.task.score(outputs, self.target[own]))

    def predictions(self, rows: Tensor, keep: Tensor) -> Tensor:
        """-1 where the output is not finite."""

        def predict(outputs: Tensor, own: Tensor) -> Tensor:
            task = self.probe.task
            return task.predict(outputs, self.target[own]).long().masked_fill(~task.finite(outputs), -1)

        return self.read(rows, keep, predict)
