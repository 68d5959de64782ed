"""Texts divide into tokens. A masked token loses its attention mask."""

import re
from collections.abc import Mapping
from difflib import SequenceMatcher
from functools import cached_property

import torch
from torch import Tensor

from lightning_xai.core.checks import NotApplicable
from lightning_xai.core.inputs import Inputs
from lightning_xai.core.modality import Modality
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import View
from lightning_xai.core.subject import Subject
from lightning_xai.metrics.maps import of_largest
from lightning_xai.modalities.embedded import Embedded

BUCKETS = 4096
MAX_DRAWN_TOKENS = 96


class Text(Modality):
    name = "text"
    unit = "tokens"
    shares_positions = False
    shape = ()
    without_gradients = (
        "Use `lime` or `kernel_shap`, on batches with an `attention_mask` that the model reads."
    )
    _embedded: Embedded | None = None
    _checked = False
    # What marks padding where there is no attention mask.
    _pad_id: int | None = None

    def embedded(self, subject: Subject) -> Embedded:
        self._embedded = self._embedded or Embedded(subject)
        return self._embedded

    def settle(self, subject: Subject) -> None:
        if "attention_mask" in self.sample.tensors:
            return
        configs = [getattr(part, "config", None) for part in subject.model.modules()]
        stated = [getattr(self.tokenizer, "pad_token_id", None)]
        stated += [table.padding_idx for table in self.embedded(subject).slots]
        stated += [getattr(config, "pad_token_id", None) for config in configs]
        ids = [one for one in (*stated, _only_at_an_end(self.sample.values)) if isinstance(one, int)]
        self._pad_id = next((one for one in ids if (self.sample.values == one).any()), next(iter(ids), None))
        vars(self).pop("_special", None)

    def holds_codes(self, subject: Subject) -> bool:
        """Whether the ids are a table's category codes after all."""
        ids, (key, *others) = self.sample.values, self.sample.tensors.items()
        name = key[0].lower()
        if self.tokenizer is not None or "attention_mask" in dict(others) or name == "input_ids":
            return False
        if self.embedded(subject).by_column or re.search("(^|[^a-z])cat", name):
            return True
        if re.search("text|tok|word|seq|sent", name) or _only_at_an_end(ids) is not None:
            return False
        # Codes for one shared table keep to a range of their own in each column.
        ranged = len(ids) >= 8 and ids.shape[1] > 1 and bool((ids.amax(0)[:-1] < ids.amin(0)[1:]).all())
        numbers = [own for other, own in others if own.is_floating_point() and "mask" not in other]
        return ranged or any(own.ndim == 2 for own in numbers)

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
        if mask is None and self._pad_id is not None:
            return inputs.values != self._pad_id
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

    def check_leaf(self, subject: Subject) -> None:
        if self._checked:
            return
        ids, words = subject.sample.values, self.valid(subject.sample)
        # An id that every text holds equally often may be a separator, which the model is free to look for.
        texts = self.sample.values[:64]
        counts = (texts[:, :, None] == (candidates := texts[0].unique())).sum(1)
        if len(texts) > 1:
            words &= ~torch.isin(ids, candidates[(counts == counts[0]).all(0)])
        other = subject.sample.with_values(ids.masked_scatter(words, ids[words].roll(1)))
        self.embedded(subject).check(subject, other, self.without_gradients)
        self._checked = True

    def leaf(self, subject: Subject, inputs: Inputs) -> Tensor:
        """The tokens' embeddings."""
        self.check_leaf(subject)
        return self.embedded(subject).vectors(subject, inputs)

    def with_leaf(self, inputs: Inputs, leaf: Tensor) -> Inputs:
        assert self._embedded is not None
        return self._embedded.given(inputs, leaf)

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
                "mask on, as in `adapter=Adapter(forward=lambda model, inputs: model(**inputs))`. If the "
                "model takes only ids, turn masked tokens into its padding: `forward=lambda model, inputs: "
                'model(inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, pad_id))`.'
            )

    def masking_notes(self, subject: Subject) -> list[str]:
        """Padding before a text changes the output of a head that reads the first position."""
        if not (lead := self.present(self.sample).int().argmax(1)).any():
            return []
        padded, shift = self.sample[lead.argmax()[None]], -int(lead.max())
        moved = {k: v.roll(shift, 1) for k, v in padded.tensors.items() if v.shape == padded.values.shape}
        texts = padded, padded.with_tensors(moved)
        before, after = (subject.task.filled(subject.outputs(one, exact=True)) for one in texts)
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


def _only_at_an_end(ids: Tensor) -> int | None:
    """The id, if any, that fills up texts at one end and is found nowhere else."""
    for rows in (ids, ids.flip(1)):
        repeated = rows[(rows[:, -3:] == rows[:, -1:]).all(1), -1] if rows.shape[1] > 3 else rows[:0, 0]
        if len(repeated):
            marked = rows == (pad_id := int(repeated.mode().values))
            if not (marked[:, :-1] & ~marked[:, 1:]).any():
                return pad_id
    return None
