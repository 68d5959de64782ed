"""Mild smoothing as a model of its own."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.audits.stability.smoothing import MAX_VOTES, VOTES, bernoulli_masks
from lightning_xai.core import checks
from lightning_xai.core.modality import Modality
from lightning_xai.core.seeding import generator
from lightning_xai.detect import outputs
from lightning_xai.detect.adapter import Adapter
from lightning_xai.detect.batches import as_inputs
from lightning_xai.detect.model import Evidence, modality_of
from lightning_xai.tasks import Classification


class Smoothed(nn.Module):
    """A classifier that gives each class's share of the model's votes on randomly masked copies of the input.

    Call it as you call the model. The masks follow from the seed alone, so an input gets the same answer in
    any batch. Votes have no gradient, so explain it with `Lime` or `KernelShap`.

    Args:
        smoothing: The chance that a patch, column or token is kept. Masked pixels and columns are zero.
        votes: The masked copies, and so the model calls.
        patch_size: The side of an image's patches. By default 4 at 32 px and 16 at 224 px.
        output: For a model with one output, whether that is `logits` or `probabilities`.
    """

    def __init__(
        self,
        model: nn.Module,
        smoothing: float = 0.75,
        votes: int = VOTES,
        patch_size: int | None = None,
        seed: int = 0,
        output: str = "logits",
    ) -> None:
        super().__init__()
        self.model, self.seed = model, seed
        self.output = checks.one_of("output", output, ("logits", "probabilities"))
        self.smoothing = checks.between("smoothing", smoothing, 0.01, 1)
        self.votes = checks.whole("votes", votes, 1, MAX_VOTES)
        self.patch_size = checks.patch_size("patch_size", patch_size)

    @torch.no_grad()
    def forward(self, inputs: Tensor | Mapping[str, Any] | None = None, **named: Any) -> Tensor:
        """(B, classes) probabilities; NaN where the model's output is not finite."""
        given = named if inputs is None else inputs
        if isinstance(given, Tensor) and "attention_mask" in named:
            return self.forward(input_ids=given, **named)
        batch, votes = as_inputs(given), []
        modality = modality_of(self.model, Adapter(), Evidence(batch)).with_patch_size(self.patch_size)
        for keep in self._masks(modality):
            masked = modality.mask(modality.sample, keep)
            noisy: Any = modality.native(masked.with_values(masked.values.to(batch.values.dtype)))
            if inputs is None:
                votes.append(self._vote(self.model(**named | noisy), len(batch)))
            else:
                whole = {**inputs, **noisy} if isinstance(inputs, Mapping) else noisy
                votes.append(self._vote(self.model(whole, **named), len(batch)))
        return torch.stack(votes).mean(0)

    def _vote(self, output: Any, count: int) -> Tensor:
        found = outputs.candidates(output, count)
        if len(heads := outputs.heads_among(found, count)) > 1:
            raise ValueError(f"The model has the outputs {heads}. Give `Smoothed` a module that returns one.")
        rows = found[heads[0]].reshape(count, -1)
        task = Classification(rows.shape[1:], self.output)
        votes = F.one_hot(task.target(rows), task.classes).float()
        return votes.masked_fill(~task.finite(rows)[:, None], torch.nan)

    def _masks(self, modality: Modality) -> Tensor:
        """(votes, B, n) keep-masks."""
        ids, (samples, count) = modality.sample.values, modality.valid(modality.sample).shape
        drawn = bernoulli_masks(count, self.smoothing, self.votes, generator(self.seed, "smoothing"))
        masks = torch.from_numpy(drawn).to(ids.device)
        if (present := modality.present(modality.sample)) is None:
            return masks[:, None].expand(-1, samples, -1)
        # Counted from each text's own start, so that padding does not move the noise.
        first = present.int().argmax(1, keepdim=True)
        last = count - 1 - present.flip(1).int().argmax(1, keepdim=True)
        framing = (ids == ids.gather(1, first)) | (ids == ids.gather(1, last))
        return masks[:, (torch.arange(count, device=ids.device) - first).clamp(min=0)] | framing
