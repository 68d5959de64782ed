"""A batch of model inputs in one standard form, whatever form the model takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAIN_KEYS = (
    "pixel_values",
    "input_ids",
    "image",
    "images",
    "img",
    "x",
    "input",
    "inputs",
    "features",
    "data",
)
Layout = Literal["as_is", "channels_last", "no_channel"]


@dataclass(frozen=True)
class Inputs:
    """The tensor to explain, and whatever else the model is given with it.

    Attributes:
        values: Images as (B, C, H, W), token ids as (B, n), anything else as it came.
        extras: Further per-sample tensors, such as `attention_mask`.
        key: The name of `values` where the model takes a mapping.
        embedded: For tokens, embeddings to use in place of the looked-up ones.
    """

    values: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)
    key: str | None = None
    layout: Layout = "as_is"
    embedded: Tensor | None = None

    @classmethod
    def of(cls, native: Any) -> "Inputs":
        key, extras = None, {}
        if isinstance(native, Mapping):
            extras = {name: value for name, value in native.items() if isinstance(value, Tensor)}
            key = find_key(extras, MAIN_KEYS) or next(iter(extras), None)
            native = extras.pop(key) if key is not None else native
        if not isinstance(native, Tensor) or native.ndim == 0:
            raise TypeError(
                "The model's input must be a batched tensor or a mapping of them, not "
                f"{type(native).__name__}. Say how to split a batch: "
                "`adapter=Adapter(unpack=lambda batch: (inputs, labels))`."
            )
        extras = {name: value for name, value in extras.items() if value.shape[:1] == native.shape[:1]}
        layout: Layout = "as_is"
        if native.ndim == 4 and native.shape[3] in (1, 3, 4) and min(native.shape[1:3]) > 4:
            layout = "channels_last"
        elif native.ndim == 3 and native.is_floating_point() and native.shape[1] == native.shape[2] >= 8:
            layout = "no_channel"
        inputs = cls(native, extras, key, layout)
        return inputs.with_values(inputs.arrange(native))

    def arrange(self, native: Tensor) -> Tensor:
        """From the model's axes to ours."""
        if self.layout == "channels_last":
            return native.movedim(-1, -3)
        return native.unsqueeze(-3) if self.layout == "no_channel" else native

    def restore(self, values: Tensor) -> Tensor:
        """From our axes to the model's."""
        if self.layout == "channels_last":
            return values.movedim(1, -1).contiguous()
        return values.squeeze(1) if self.layout == "no_channel" else values

    def native(self) -> Tensor | dict[str, Tensor]:
        values = self.restore(self.values)
        return values if self.key is None else {self.key: values, **self.extras}

    @property
    def is_image(self) -> bool:
        return self.values.ndim == 4

    @property
    def is_text(self) -> bool:
        return self.values.ndim == 2 and self.values.dtype in (torch.int32, torch.int64)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor) -> "Inputs":
        return replace(
            self,
            values=self.values[rows],
            extras={name: value[rows] for name, value in self.extras.items()},
            embedded=None if self.embedded is None else self.embedded[rows],
        )

    def with_values(self, values: Tensor) -> "Inputs":
        return replace(self, values=values)

    def to(self, device: torch.device) -> "Inputs":
        extras = {name: value.to(device) for name, value in self.extras.items()}
        return replace(self, values=self.values.to(device), extras=extras)

    @staticmethod
    def join(parts: Sequence["Inputs"], pad_id: int) -> "Inputs":
        """One batch from several. Texts are padded to the longest, under a zero attention mask."""
        first = parts[0]

        def cat(tensors: list[Tensor], fill: int = 0) -> Tensor:
            if first.is_text and tensors[0].ndim == 2:
                width = max(tensor.shape[1] for tensor in tensors)
                tensors = [F.pad(tensor, (0, width - tensor.shape[1]), value=fill) for tensor in tensors]
            return torch.cat(tensors)

        extras = {name: cat([part.extras[name] for part in parts]) for name in first.extras}
        return replace(first, values=cat([part.values for part in parts], pad_id), extras=extras)


def padding_id(model: nn.Module) -> int:
    """A decoder finds its last token by this id, not by the attention mask."""
    stated = (getattr(getattr(part, "config", None), "pad_token_id", None) for part in model.modules())
    return next((token for token in stated if isinstance(token, int)), 0)


def find_key(batch: Mapping[str, Any], usual: Sequence[str]) -> str | None:
    """The batch's key for the first of the usual names that it has, in any case of letters."""
    by_lower = {str(name).lower(): name for name in batch}
    return next((by_lower[name] for name in usual if name in by_lower), None)
