"""A batch of the model's inputs, as named tensors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The name of a tensor that the model takes by itself, outside any mapping.
BARE = ""


def widen(tensor: Tensor) -> Tensor:
    """At least float32: sums and softmaxes in 16 bits would show in the results."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _padding_id(model: nn.Module) -> int:
    """A decoder finds its last token by this id, not by the attention mask."""
    stated = (getattr(getattr(part, "config", None), "pad_token_id", None) for part in model.modules())
    return next((token for token in stated if isinstance(token, int)), 0)


@dataclass(frozen=True)
class Inputs:
    """Everything that the model is given, with a row for each sample.

    Attributes:
        tensors: By name. The first is the one that is explained.
        embedded: Vectors to use in place of those that the model would look up, under what puts them there.
        draws: Each sample's seed, for a model that is random in evaluation.
    """

    tensors: Mapping[str, Tensor]
    embedded: Mapping[Callable[..., AbstractContextManager[Any]], Tensor] = field(default_factory=dict)
    draws: Tensor | None = None

    @property
    def key(self) -> str:
        return next(iter(self.tensors))

    @property
    def values(self) -> Tensor:
        """The tensor that is explained. On a probe, images are (B, C, H, W) whatever the model takes."""
        return self.tensors[self.key]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor) -> "Inputs":
        tensors = {name: tensor[rows] for name, tensor in self.tensors.items()}
        embedded = {key: vectors[rows] for key, vectors in self.embedded.items()}
        return Inputs(tensors, embedded, None if self.draws is None else self.draws[rows])

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        """Of one sample. Samples can share a batch where these are equal."""
        return tuple(tensor.shape[1:] for tensor in self.tensors.values())

    def equals(self, other: "Inputs", tolerance: float = 0) -> bool:
        pairs = zip(self.tensors.values(), other.tensors.values(), strict=False)
        close = (a.allclose(b.to(a), tolerance, tolerance / 100, equal_nan=True) for a, b in pairs)
        return self.shapes == other.shapes and all(close)

    def copy(self) -> "Inputs":
        return self[torch.arange(len(self))]

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Inputs":
        return replace(self, tensors={**self.tensors, **tensors})

    def with_values(self, values: Tensor) -> "Inputs":
        return self.with_tensors({self.key: values})

    def to(self, device: torch.device) -> "Inputs":
        return self.with_tensors({name: tensor.to(device) for name, tensor in self.tensors.items()})

    def native(self) -> Tensor | dict[str, Tensor]:
        """As the user's code takes them: a tensor, or a dict of tensors."""
        return self.values if self.key == BARE else dict(self.tensors)

    @staticmethod
    def join(parts: Sequence["Inputs"], model: nn.Module) -> "Inputs":
        """One batch from several. Rows of ids are padded to the longest, and their masks with zeros."""
        first = parts[0]

        def cat(name: str) -> Tensor:
            tensors = [part.tensors[name] for part in parts]
            if len({tensor.shape[1:] for tensor in tensors}) > 1:
                width = max(tensor.shape[-1] for tensor in tensors)
                fill = _padding_id(model) if name == first.key else 0
                tensors = [F.pad(tensor, (0, width - tensor.shape[-1]), value=fill) for tensor in tensors]
            return torch.cat(tensors)

        return Inputs({name: cat(name) for name in first.tensors})
