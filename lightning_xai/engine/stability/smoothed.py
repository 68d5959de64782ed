"""Mild smoothing as a model of its own."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.engine.model.calling import output_reader
from lightning_xai.engine.model.reading import Reading
from lightning_xai.features.base import Features
from lightning_xai.features.columns import Columns
from lightning_xai.features.inputs import Inputs
from lightning_xai.features.patches import Patches, check_patch_size
from lightning_xai.features.tokens import Tokens, attended
from lightning_xai.metrics import noise
from lightning_xai.seeding import generator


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
        votes: int = noise.VOTES,
        patch_size: int | None = None,
        seed: int = 0,
        output: str = "logits",
    ) -> None:
        super().__init__()
        if output not in ("logits", "probabilities"):
            raise ValueError(f'`output` must be "logits" or "probabilities", not {output!r}.')
        self.model, self.seed, self.probabilities = model, seed, output == "probabilities"
        self.smoothing, self.votes = noise.check_smoothing(smoothing, votes)
        self.patch_size = check_patch_size(patch_size)

    @torch.no_grad()
    def forward(self, inputs: Tensor | Mapping[str, Any] | None = None, **named: Any) -> Tensor:
        """(B, classes) probabilities; NaN where the model's output is not finite."""
        given = named if inputs is None else inputs
        if isinstance(given, Tensor) and "attention_mask" in named:
            return self.forward(input_ids=given, **named)
        batch = Inputs.of(given)
        features, masks = self._masks(batch)
        votes = []
        for keep in masks:
            noisy: Any = features.mask(batch, keep).native()
            if inputs is None:
                votes.append(self._vote(self.model(**named | noisy), len(batch)))
            else:
                whole = {**inputs, **noisy} if isinstance(inputs, Mapping) else noisy
                votes.append(self._vote(self.model(whole, **named), len(batch)))
        return torch.stack(votes).mean(0)

    def _vote(self, output: Any, count: int) -> Tensor:
        pick, _ = output_reader(output, count, ())
        outputs = pick(output).reshape(count, -1)
        reading = Reading("probabilities" if self.probabilities else "logits", outputs.shape[1])
        votes = F.one_hot(reading.predictions(outputs), reading.classes).float()
        return votes.masked_fill(~outputs.isfinite().all(1, keepdim=True), torch.nan)

    def _masks(self, batch: Inputs) -> tuple[Features, Tensor]:
        """The features, and (votes, B, n) keep-masks."""
        ids = batch.values
        features: Features
        if batch.is_image:
            features = Patches(tuple(ids.shape[1:]), self.patch_size)
        else:
            features = Tokens(()) if batch.is_text else Columns(ids, from_sample=False)
        count = features.valid(batch).shape[1]
        drawn = noise.bernoulli(count, self.smoothing, self.votes, generator(self.seed, "smoothing"))
        masks = torch.from_numpy(drawn).to(ids.device)
        if not batch.is_text:
            return features, masks[:, None].expand(-1, len(batch), -1)
        # Counted from each text's own start, so that padding does not move the noise.
        present = attended(batch).int()
        first, last = present.argmax(1, keepdim=True), count - 1 - present.flip(1).argmax(1, keepdim=True)
        framing = (ids == ids.gather(1, first)) | (ids == ids.gather(1, last))
        return features, masks[:, (torch.arange(count, device=ids.device) - first).clamp(min=0)] | framing
