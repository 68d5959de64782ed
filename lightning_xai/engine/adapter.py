"""How to split a batch, for the batches that need no adapter, and the adapter for those that do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from lightning_xai.features.inputs import MAIN_KEYS, Inputs, find_key
from lightning_xai.features.pixels import Normalisation

Output = Literal["logits", "probabilities", "regression"]
LABEL_KEYS = (
    "labels",
    "label",
    "target",
    "targets",
    "y",
    "class",
    "cls",
    "class_id",
    "fine_label",
    "label_ids",
    "class_label",
    "y_true",
)


@dataclass(frozen=True)
class Adapter:
    """Says what cannot be read from the model and the data. Ordinary models need none.

    Args:
        forward: `lambda model, inputs: output`, or the name of the model's method or submodule to call.
        unpack: `lambda batch: (inputs, labels)`. Inputs are a tensor or a dict of them; labels may be None.
        output: What the output is: `logits`, `probabilities` or `regression`.
        mean: The mean that images were normalised by, one number or one for each channel.
        std: Likewise their standard deviation.
    """

    forward: str | Callable[..., Any] | None = None
    unpack: Callable[..., Any] | None = None
    output: Output | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.output not in (None, *get_args(Output)):
            raise ValueError(f"`output` must be one of {', '.join(get_args(Output))}, not {self.output!r}.")
        if (self.mean is None) != (self.std is None):
            raise ValueError("Give the adapter both `mean` and `std`, or neither.")
        if self.mean is not None:
            object.__setattr__(self, "mean", numbers(self.mean))
            object.__setattr__(self, "std", numbers(self.std))
            if min(numbers(self.std)) <= 0:
                raise ValueError(f"The adapter's `std` must be positive, not {self.std}.")

    @property
    def normalisation(self) -> Normalisation | None:
        return None if self.mean is None else Normalisation(numbers(self.mean), numbers(self.std))

    def split(self, batch: Any) -> tuple[Inputs, Any]:
        parts = (self.unpack or _unpack)(batch)
        if not isinstance(parts, tuple | list) or len(parts) != 2:
            raise TypeError("The adapter's `unpack` must return `(inputs, labels)`, with None for no labels.")
        inputs, labels = parts
        listed = isinstance(labels, list | tuple) and all(isinstance(label, Real) for label in labels)
        if listed or (isinstance(labels, np.ndarray) and labels.dtype.kind in "biuf"):
            labels = torch.tensor(np.array(labels))
        return Inputs.of(inputs), labels


def numbers(values: Any) -> tuple[float, ...]:
    return tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist())


def _unpack(batch: Any) -> tuple[Any, Any]:
    if is_dataclass(batch):
        batch = vars(batch)
    if isinstance(batch, Mapping):
        return _unpack_mapping(batch)
    if isinstance(batch, tuple | list) and batch:
        return _unpack_sequence(list(batch))
    return batch, None


def _unpack_mapping(batch: Mapping[str, Any]) -> tuple[Any, Any]:
    label = find_key(batch, LABEL_KEYS)
    rest = {name: value for name, value in batch.items() if name != label}
    tensors = {name: value for name, value in rest.items() if isinstance(value, Tensor) and value.ndim}
    if not tensors:
        tensors = next((dict(value) for value in rest.values() if isinstance(value, Mapping)), {})
    elif find_key(tensors, MAIN_KEYS) is None:
        # With no usual name, the first key is the one that is explained.
        tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].numel()))
    return tensors, None if label is None else batch[label]


def _unpack_sequence(parts: list[Any]) -> tuple[Any, Any]:
    # An index, a weight or a path may come before the inputs.
    at = next((i for i, part in enumerate(parts) if not _is_identifier(part)), 0)
    at = 0 if len(parts) == 2 and isinstance(parts[0], Tensor) and parts[0].is_floating_point() else at
    inputs, after = parts[at], parts[at + 1 :]
    if after and _is_attention_mask(after[0], inputs):
        inputs, after = {"input_ids": inputs, "attention_mask": after[0]}, after[1:]
        if len(after) > 1 and _is_attention_mask(after[0], parts[at]):
            inputs["token_type_ids"] = after.pop(0)
    for part in after + parts[:at]:
        if isinstance(part, Mapping) and (key := find_key(part, LABEL_KEYS)):
            return inputs, part[key]
        if isinstance(part, Tensor) and part[:1].squeeze().ndim <= 1:
            return inputs, part
    return inputs, after[0] if after else None


def _is_identifier(part: Any) -> bool:
    if isinstance(part, Tensor):
        return part.ndim == 1
    return isinstance(part, list | tuple) and all(isinstance(name, str | int) for name in part)


def _is_attention_mask(mask: Any, ids: Any) -> bool:
    if not isinstance(mask, Tensor) or not isinstance(ids, Tensor) or ids.is_floating_point():
        return False
    return ids.ndim == 2 and mask.shape == ids.shape and bool(((mask == 0) | (mask == 1)).all())
