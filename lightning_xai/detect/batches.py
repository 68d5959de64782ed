"""Which parts of a batch are the inputs and the labels, and which input is explained."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, permutations
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core.checks import UNPACK_LINE
from lightning_xai.core.inputs import BARE, Inputs
from lightning_xai.detect.parts import Parts, Place, children

# The usual names, the likeliest first.
INPUT_KEYS = "pixel_values input_ids image images img x input inputs features data".split()
LABEL_KEYS = (
    "labels label target targets y class cls class_id fine_label label_ids class_label y_true".split()
)


MOST_READINGS = 24
# Stands for the labels of a batch that has several candidates. Not every split needs its labels.
UNCLEAR = object()


class Argument(NamedTuple):
    """One that the model's `forward` takes a tensor for."""

    name: str
    required: bool


def split(batch: Any, unpack: Any) -> tuple[Inputs, Any]:
    parts = (unpack or readings(batch)[0])(batch)
    if not isinstance(parts, tuple | list) or len(parts) != 2:
        raise TypeError("The adapter's `unpack` must return `(inputs, labels)`, with None for no labels.")
    inputs, labels = parts
    listed = isinstance(labels, list | tuple) and all(isinstance(label, Real) for label in labels)
    if listed or (isinstance(labels, np.ndarray) and labels.dtype.kind in "biuf"):
        labels = torch.tensor(np.array(labels))
    return as_inputs(inputs), labels


def checked_labels(labels: Any, count: int) -> Tensor | None:
    if labels is UNCLEAR:
        raise ValueError(
            "A shift's batches have another form than the clean ones, and it is unclear which part holds "
            "their labels. Give both loaders one form, or read both with one function, such as "
            "`adapter=Adapter(unpack=lambda batch: (batch[0], batch[-1]))` if the labels come last in both."
        )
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


def readings(batch: Any, arguments: Sequence[Argument] = ()) -> list[Parts]:
    """The ways in which a batch of a usual form may hold its inputs and labels, the likeliest first."""
    if (parts := children(batch)) is None:
        return [Parts(((BARE, ()),), None)]
    if not isinstance(batch, tuple | list):
        return _of_mapping(parts, arguments)[:MOST_READINGS]
    found = list(dict.fromkeys(_of_sequence(batch, arguments)))[:MOST_READINGS]
    # A named tuple may say which part is the label.
    label = _find_key(names := getattr(batch, "_fields", ()), LABEL_KEYS)
    return [one for one in found if label and one.labels == (names.index(label),)] or found


def _find_key(batch: Iterable[Any], usual: Sequence[str]) -> str | None:
    """The batch's key for the first of the usual names that it has, in any case of letters."""
    by_lower = {str(name).lower(): name for name in batch}
    return next((by_lower[name] for name in usual if name in by_lower), None)


def _tensors(parts: Mapping[Any, Any], *within: Any) -> dict[Place, Tensor]:
    return {(*within, key): part for key, part in parts.items() if isinstance(part, Tensor) and part.ndim}


def _by_key(places: Iterable[Place]) -> tuple[tuple[str, Place], ...]:
    return tuple((place[-1], place) for place in places)


def _of_mapping(batch: Mapping[str, Any], arguments: Sequence[Argument]) -> list[Parts]:
    keys = [key for name in LABEL_KEYS if (key := _find_key(batch, [name]))]
    labels = keys[:1] + [
        key for key in keys[1:] if isinstance(batch[key], Tensor) and _label_in(batch[key], 0)
    ]
    found = [_with_label(batch, label) for label in labels] or [_with_label(batch, None)]
    return found + [renamed for parts in found for renamed in _renamed(parts, batch, arguments)]


def _renamed(parts: Parts, batch: Mapping[str, Any], arguments: Sequence[Argument]) -> list[Parts]:
    """A second input may have one name in the batch and another in `forward`."""
    inputs, names = dict(parts.inputs), [argument.name for argument in arguments]
    main = _find_key(inputs, INPUT_KEYS) or next(iter(inputs), None)
    empty = [argument for argument in arguments[1:] if argument.name not in inputs]
    floats = [key for key in inputs if key in batch and batch[key].is_floating_point()]
    spare = [key for key in floats if key != main and key not in names]
    wanted = [argument.name for argument in empty if argument.required]
    if not wanted and len(empty) == 1:
        wanted, spare = [empty[0].name], [key for key in spare if batch[key].ndim > 1]
    renames = (dict(zip(keys, wanted, strict=True)) for keys in permutations(spare, len(wanted)) if keys)
    return [
        Parts(tuple((new.get(key, key), at) for key, at in parts.inputs), parts.labels) for new in renames
    ]


def _with_label(batch: Mapping[str, Any], label: str | None) -> Parts:
    rest = {name: value for name, value in batch.items() if name != label}
    if not (tensors := _tensors(rest)):
        tensors = next((_tensors(v, key) for key, v in rest.items() if isinstance(v, Mapping)), {})
    elif _find_key([key for (key,) in tensors], INPUT_KEYS) is None:
        # The largest comes first, and so is the one that is explained.
        tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].numel()))
    return Parts(_by_key(tensors), None if label is None else (label,))


def _of_sequence(batch: Sequence[Any], arguments: Sequence[Argument]) -> list[Parts]:
    # An index, a weight or a path may come before the inputs.
    at = next((i for i, part in enumerate(batch) if not _is_identifier(part)), 0)
    at = 0 if len(batch) == 2 and isinstance(batch[0], Tensor) and batch[0].is_floating_point() else at
    first, after = batch[at], list(range(at + 1, len(batch)))
    inputs = _by_key(_tensors(first, at)) if isinstance(first, Mapping) else ((BARE, (at,)),)
    if isinstance(first, tuple | list) and 1 < len(first) <= len(arguments):
        inputs = tuple((arguments[i].name, (at, i)) for i in range(len(first)))
    if after and _is_attention_mask(batch[after[0]], first):
        inputs = (("input_ids", (at,)), ("attention_mask", (after.pop(0),)))
        if len(after) > 1 and _is_attention_mask(batch[after[0]], first):
            inputs += (("token_type_ids", (after.pop(0),)),)
    rest = after + list(range(at))
    labels = [place for i in rest if (place := _label_in(batch[i], i))] or [(i,) for i in after[:1]]
    tensors = [i for i in rest if isinstance(first, Tensor) and isinstance(batch[i], Tensor)]
    further = arguments[len(inputs) :] if isinstance(first, Tensor) else ()
    needed = sum(argument.required for argument in further)

    def with_inputs(more: Sequence[int], label: Place | None) -> Parts:
        if inputs[0][0] != BARE or not more:
            return Parts((*inputs, *((further[n].name, (i,)) for n, i in enumerate(more))), label)
        names = {i: arguments[n].name for n, i in enumerate(sorted([at, *more]))}
        return Parts(tuple((names[i], (i,)) for i in (at, *more)), label)

    found = []
    for label in labels:
        spare = [i for i in tensors if i != label[0]]
        found += [with_inputs(more, label) for more in combinations(spare, needed)]
        # An optional argument may be meant for another part, though hardly for an index after the labels.
        between = [i for i in spare if at < i and (i < label[0] or batch[i].ndim > 1)][: len(further)]
        found += [with_inputs(between[:count], label) for count in range(needed + 1, len(between) + 1)]
    found.sort(key=lambda parts: any(place[0] > (parts.labels or (0,))[0] > at for _, place in parts.inputs))
    unlabelled = [with_inputs(more, None) for more in combinations(tensors, needed)]
    return found or unlabelled or [Parts(inputs, labels[0] if labels else None)]


def _label_in(part: Any, index: int) -> Place | None:
    if isinstance(part, Mapping):
        return (index, key) if (key := _find_key(part, LABEL_KEYS)) else None
    if isinstance(part, Tensor | np.ndarray):
        return (index,) if part.ndim and sum(size > 1 for size in part.shape[1:]) <= 1 else None
    return (index,) if isinstance(part, list | tuple) and part and isinstance(part[0], Real) else None


def _is_identifier(part: Any) -> bool:
    if isinstance(part, Tensor):
        return part.ndim == 1
    return isinstance(part, list | tuple) and all(isinstance(name, str | int) for name in part)


def _is_attention_mask(mask: Any, ids: Any) -> bool:
    if not isinstance(mask, Tensor) or not isinstance(ids, Tensor) or ids.is_floating_point():
        return False
    return ids.ndim == 2 and mask.shape == ids.shape and bool(((mask == 0) | (mask == 1)).all())
