"""Texts divide into tokens. A masked token loses its attention mask."""

from collections.abc import Callable, Collection
from dataclasses import replace
from difflib import SequenceMatcher

import torch
from torch import Tensor

from lightning_xai.checks import NotApplicable
from lightning_xai.features.base import Features
from lightning_xai.features.inputs import Inputs

BUCKETS = 4096


def attended(inputs: Inputs) -> Tensor:
    mask = inputs.extras.get("attention_mask")
    return torch.ones_like(inputs.values, dtype=torch.bool) if mask is None else mask.bool()


def framing_ids(sample: Inputs) -> set[int]:
    """Ids that open every text or close every text: the special tokens, where no tokenizer is at hand."""
    rows = [
        ids[keep].tolist() for ids, keep in zip(sample.values, attended(sample), strict=True) if keep.any()
    ]
    ends = ({row[0] for row in rows}, {row[-1] for row in rows})
    return {next(iter(ids)) for ids in ends if len(ids) == 1}


class Tokens(Features):
    kind = "text"
    unit = "tokens"

    def __init__(
        self, special: Collection[int], decode: Callable[[list[int]], list[str]] | None = None
    ) -> None:
        self.special = torch.tensor(sorted(special), dtype=torch.long)
        self.decode = decode or (lambda ids: [f"#{token}" for token in ids])

    def valid(self, inputs: Inputs) -> Tensor:
        special = inputs.extras.get("special_tokens_mask")
        if special is None:
            special = torch.isin(inputs.values, self.special.to(inputs.values))
        return attended(inputs) & ~special.bool()

    def pool(self, attribution: Tensor) -> Tensor:
        return attribution.sum(2) if attribution.ndim == 3 else attribution

    def spread(self, scores: Tensor, inputs: Inputs) -> Tensor:
        return scores

    def mask(self, inputs: Inputs, keep: Tensor) -> Inputs:
        if "attention_mask" not in inputs.extras:
            raise NotApplicable(
                "Tokens are masked through `attention_mask`, and the batch has none. Give batches as "
                "mappings with `input_ids` and `attention_mask`."
            )
        mask = inputs.extras["attention_mask"] * (keep | ~self.valid(inputs))
        return replace(inputs, extras={**inputs.extras, "attention_mask": mask})

    def magnitude(self, attribution: Tensor) -> Tensor:
        return self.pool(attribution.abs())

    def comparable(
        self, inputs: Inputs, maps: Tensor, other: Inputs, other_maps: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A typo or a dropped word moves every later token, so twins are aligned by content."""
        source = torch.full(maps.shape, -1)
        ours, theirs = self.valid(inputs).cpu(), self.valid(other).cpu()
        for row, (ids, other_ids) in enumerate(zip(inputs.values.cpu(), other.values.cpu(), strict=True)):
            here, there = ours[row].nonzero()[:, 0], theirs[row].nonzero()[:, 0]
            matcher = SequenceMatcher(None, ids[here].tolist(), other_ids[there].tolist(), autojunk=False)
            for _, start, end, other_start, other_end in matcher.get_opcodes():
                if end - start == other_end - other_start:
                    source[row, here[start:end]] = there[other_start:other_end]
        source = source.to(maps.device)
        return other_maps.gather(1, source.clamp(min=0)), source >= 0

    def design(self, inputs: Inputs) -> Tensor:
        """Token counts, with the vocabulary folded into a fixed number of buckets."""
        counts = torch.zeros(len(inputs), BUCKETS, device=inputs.values.device)
        return counts.scatter_add_(1, inputs.values.long() % BUCKETS, self.valid(inputs).float())
