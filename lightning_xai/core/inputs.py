"""A batch of the model's inputs, as named tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The name of a tensor that the model takes by itself, outside any mapping.
BARE = ""


def widen(tensor: Tensor) -> Tensor:
    """At least float32: sums and softmaxes in 16 bits would show in the results."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@dataclass(frozen=True)
class Inputs:
    """Everything that the model is given, with a row for each sample.

    Attributes:
        tensors: By name. The first is the one that is explained.
        embedded: For each embedding layer, vectors to use in place of those that it would look up.
    """

    tensors: Mapping[str, Tensor]
    embedded: Mapping[nn.Module, Tensor] = field(default_factory=dict)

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
        return Inputs(tensors, {layer: vectors[rows] for layer, vectors in self.embedded.items()})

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
        # A decoder finds its last token by this id, not by the attention mask.
        stated = (getattr(getattr(part, "config", None), "pad_token_id", None) for part in model.modules())
        pad_id = next((token for token in stated if isinstance(token, int)), 0)

        def cat(name: str) -> Tensor:
            tensors, fill = [part.tensors[name] for part in parts], pad_id if name == first.key else 0
            if tensors[0].ndim == 2 and not first.values.is_floating_point():
                width = max(tensor.shape[1] for tensor in tensors)
                tensors = [F.pad(tensor, (0, width - tensor.shape[1]), value=fill) for tensor in tensors]
            return torch.cat(tensors)

        return Inputs({name: cat(name) for name in first.tensors})
