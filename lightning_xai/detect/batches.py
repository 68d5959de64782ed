"""Which parts of a batch are the inputs and the labels, and which input is explained."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core.checks import UNPACK_LINE
from lightning_xai.core.inputs import BARE, Inputs

# The usual names, the likeliest first.
INPUT_KEYS = "pixel_values input_ids image images img x input inputs features data".split()
LABEL_KEYS = (
    "labels label target targets y class cls class_id fine_label label_ids class_label y_true".split()
)


def split(batch: Any, unpack: Callable[[Any], Any] | None) -> tuple[Inputs, Any]:
    parts = (unpack or usual_parts)(batch)
    if not isinstance(parts, tuple | list) or len(parts) != 2:
        raise TypeError("The adapter's `unpack` must return `(inputs, labels)`, with None for no labels.")
    inputs, labels = parts
    listed = isinstance(labels, list | tuple) and all(isinstance(label, Real) for label in labels)
    if listed or (isinstance(labels, np.ndarray) and labels.dtype.kind in "biuf"):
        labels = torch.tensor(np.array(labels))
    return as_inputs(inputs), labels


def checked_labels(labels: Any, count: int) -> Tensor | None:
    if labels is not None and (not isinstance(labels, Tensor) or labels.shape[:1] != (count,)):
        found = getattr(labels, "shape", type(labels).__name__)
        raise TypeError(
            f"Labels must be a tensor with a row for each sample, not {found}. "
            f"Convert them, or give None, with {UNPACK_LINE}."
        )
    return labels


def as_inputs(native: Any) -> Inputs:
    """A tensor or a mapping of them. The one with a usual name is explained, or else the first."""
    named = native if isinstance(native, Mapping) else {BARE: native}
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor) and value.ndim}
    if not tensors:
        raise TypeError(
            f"The model's input must be a batched tensor or a mapping of them, not {type(native).__name__}. "
            f"Say how to split a batch: {UNPACK_LINE}."
        )
    key = _find_key(tensors, INPUT_KEYS) or next(iter(tensors))
    inputs = Inputs({key: tensors[key]} | {k: v for k, v in tensors.items() if len(v) == len(tensors[key])})
    # Autograd refuses a tensor that was made in inference mode, but not a copy of it.
    return inputs.copy() if inputs.values.is_inference() else inputs


def usual_parts(batch: Any) -> tuple[Any, Any]:
    """The `unpack` for batches of the usual forms."""
    batch = vars(batch) if is_dataclass(batch) else batch
    if isinstance(batch, Mapping):
        return _of_mapping(batch)
    return _of_sequence(list(batch)) if isinstance(batch, tuple | list) and batch else (batch, None)


def _find_key(batch: Mapping[str, Any], usual: Sequence[str]) -> str | None:
    """The batch's key for the first of the usual names that it has, in any case of letters."""
    by_lower = {str(name).lower(): name for name in batch}
    return next((by_lower[name] for name in usual if name in by_lower), None)


def _of_mapping(batch: Mapping[str, Any]) -> tuple[Any, Any]:
    label = _find_key(batch, LABEL_KEYS)
    rest = {name: value for name, value in batch.items() if name != label}
    tensors = {name: value for name, value in rest.items() if isinstance(value, Tensor) and value.ndim}
    if not tensors:
        tensors = next((dict(value) for value in rest.values() if isinstance(value, Mapping)), {})
    elif _find_key(tensors, INPUT_KEYS) is None:
        # The largest comes first, and so is the one that is explained.
        tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].numel()))
    return tensors, None if label is None else batch[label]


def _of_sequence(parts: list[Any]) -> tuple[Any, Any]:
    # An index, a weight or a path may come before the inputs.
    at = next((i for i, part in enumerate(parts) if not _is_identifier(part)), 0)
    at = 0 if len(parts) == 2 and isinstance(parts[0], Tensor) and parts[0].is_floating_point() else at
    inputs, after = parts[at], parts[at + 1 :]
    if after and _is_attention_mask(after[0], inputs):
        inputs, after = {"input_ids": inputs, "attention_mask": after[0]}, after[1:]
        if len(after) > 1 and _is_attention_mask(after[0], parts[at]):
            inputs["token_type_ids"] = after.pop(0)
    for part in after + parts[:at]:
        if isinstance(part, Mapping) and (key := _find_key(part, LABEL_KEYS)):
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
