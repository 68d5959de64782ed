"""Texts divide into tokens. A masked token loses its attention mask."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.core.checks import NotApplicable
from lightning_xai.core.inputs import Inputs, widen
from lightning_xai.core.modality import Modality
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import View
from lightning_xai.core.subject import Subject
from lightning_xai.metrics.maps import of_largest

BUCKETS = 4096
MAX_DRAWN_TOKENS = 96


class Text(Modality):
    name = "text"
    unit = "tokens"
    shares_positions = False
    shape = ()
    _embedding: nn.Module | None = None

    @cached_property
    def _special(self) -> Tensor:
        if self.tokenizer is not None:
            # An unknown word is still a word.
            special = set(self.tokenizer.all_special_ids) - {self.tokenizer.unk_token_id}
        else:
            # The ids that open every text or close every text.
            texts = zip(self.sample.values, self.present(self.sample), strict=True)
            rows = [ids[keep].tolist() for ids, keep in texts if keep.any()]
            ends = {row[0] for row in rows}, {row[-1] for row in rows}
            special = {next(iter(ids)) for ids in ends if len(ids) == 1}
        return torch.tensor(sorted(special), dtype=torch.long)

    def prepare(self, given: Inputs) -> Inputs:
        return given

    def chunk_size(self, device: torch.device) -> int:
        return 32 if device.type == "cpu" else 64

    def present(self, inputs: Inputs) -> Tensor:
        mask = inputs.tensors.get("attention_mask")
        return torch.ones_like(inputs.values, dtype=torch.bool) if mask is None else mask.bool()

    def valid(self, inputs: Inputs) -> Tensor:
        special = inputs.tensors.get("special_tokens_mask")
        if special is None:
            special = torch.isin(inputs.values, self._special.to(inputs.values))
        return self.present(inputs) & ~special.bool()

    def counted(self, inputs: Inputs, maps: Tensor) -> Tensor:
        return self.valid(inputs)

    def pool(self, attribution: Tensor) -> Tensor:
        return attribution.sum(2) if attribution.ndim == 3 else attribution

    def spread(self, scores: Tensor, inputs: Inputs) -> Tensor:
        return scores

    def mask(self, inputs: Inputs, keep: Tensor) -> Inputs:
        if "attention_mask" not in inputs.tensors:
            raise NotApplicable(
                "Tokens are masked through `attention_mask`, and the batch has none. Give batches as "
                "mappings with `input_ids` and `attention_mask`."
            )
        mask = inputs.tensors["attention_mask"] * (keep | ~self.valid(inputs))
        return inputs.with_tensors({"attention_mask": mask})

    def magnitude(self, attribution: Tensor) -> Tensor:
        return self.pool(attribution.abs())

    def is_map(self, maps: Tensor, inputs: Inputs) -> bool:
        return maps.ndim <= 3 and maps.shape[:2] == inputs.values.shape

    def draw(self, probe: Probe, row: int, maps: Mapping[str, Tensor], label: str) -> list[View]:
        shown = self.valid(probe.inputs[row : row + 1])[0].nonzero()[:MAX_DRAWN_TOKENS, 0]
        ids = probe.inputs.values[row, shown].tolist()
        words = self.tokenizer.convert_ids_to_tokens(ids) if self.tokenizer else [f"#{n}" for n in ids]
        return [
            View(f"{label}: {name}", words=words, weights=of_largest(own[row, shown]), explainer=name)
            for name, own in maps.items()
        ]

    @torch.no_grad()
    def leaf(self, subject: Subject, inputs: Inputs) -> Tensor:
        """The tokens' embeddings."""
        if self._embedding is None:
            self._embedding = _embedding_of_ids(subject)
        return widen(self._embedding.forward(inputs.values))

    def with_leaf(self, inputs: Inputs, leaf: Tensor) -> Inputs:
        assert self._embedding is not None
        return replace(inputs, embedded={self._embedding: leaf})

    def only_features(self, inputs: Inputs, changed: Tensor, original: Tensor) -> Tensor:
        valid = self.valid(inputs)
        return torch.where(valid[..., None] if original.ndim == 3 else valid, changed, original)

    def align(self, inputs: Inputs, maps: Tensor, other: Inputs, other_maps: Tensor) -> tuple[Tensor, Tensor]:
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

    def check_masking(self, subject: Subject) -> None:
        """A model that is never handed the attention mask would read as perfectly stable."""
        one = subject.sample[self.valid(subject.sample).sum(1).argmax()[None]]
        valid = self.valid(one)
        if valid.sum() < 2:
            return
        first = valid & (valid.cumsum(1) == 1)
        whole, masked = (subject.outputs(self.mask(one, keep), exact=True) for keep in (valid, first))
        if torch.equal(whole, masked) and bool(whole.any()):
            raise NotApplicable(
                "Masking tokens does not change the model's output, so it ignores `attention_mask`. Pass the "
                "mask on, as in `adapter=Adapter(forward=lambda model, inputs: model(**inputs))`."
            )

    def masking_notes(self, subject: Subject) -> list[str]:
        """Padding before a text changes the output of a head that reads the first position."""
        if not (lead := self.present(self.sample).int().argmax(1)).any():
            return []
        padded, shift = self.sample[lead.argmax()[None]], -int(lead.max())
        moved = {k: v.roll(shift, 1) for k, v in padded.tensors.items() if v.shape == padded.values.shape}
        before, after = (subject.outputs(one, exact=True) for one in (padded, padded.with_tensors(moved)))
        note = (
            "The texts are padded on the left, and that changes this model's output, so its results "
            'depend on the other texts in a batch. Tokenise with `padding_side="right"`.'
        )
        return [note] if (before - after).norm() > 1e-3 * before.norm() else []

    def design(self, inputs: Inputs) -> Tensor:
        """Token counts, with the vocabulary folded into a fixed number of buckets."""
        counts = torch.zeros(len(inputs), BUCKETS, device=inputs.values.device)
        return counts.scatter_add_(1, inputs.values.long() % BUCKETS, self.valid(inputs).float())

    def statistics(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"input": self.present(inputs).sum(1, keepdim=True).float().log1p()}


def _embedding_of_ids(subject: Subject) -> nn.Module:
    """The first embedding that one call hands the token ids."""
    found, ids = [], subject.sample.values

    def watch(module: nn.Module, args: Any) -> None:
        if args and args[0].shape == ids.shape and bool((args[0] == ids).all()):
            found.append(module)

    with ExitStack() as stack:
        for module in subject.model.modules():
            if isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_pre_hook(watch))
        subject.call(subject.sample, plain=True)
    if not found:
        raise NotApplicable(
            "Gradients on tokens need an `nn.Embedding` that takes the ids. Use `lime` instead."
        )
    return found[0]
