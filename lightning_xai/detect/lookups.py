"""What the user's own objects say about the data: its normalisation, its names, its tokenizer."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_xai.core.inputs import widen
from lightning_xai.core.objects import reachable
from lightning_xai.core.pixels import Normalisation
from lightning_xai.detect.adapter import numbers


def _datasets(loader: Any) -> list[Any]:
    """The loader's dataset, and those that it wraps as a `Subset` does."""
    found = [loader]
    while (inner := getattr(found[-1], "dataset", None)) is not None and len(found) < 8:
        found.append(inner)
    return found[1:]


def _stated(thing: Any, by_any_owner: bool) -> Normalisation | None:
    if hasattr(type(thing), "preprocess") and getattr(thing, "do_normalize", False):  # Hugging Face.
        mean, std = thing.image_mean, thing.image_std
    elif by_any_owner or "Normalize" in type(thing).__name__:
        mean, std = getattr(thing, "mean", None), getattr(thing, "std", None)
    else:
        return None
    numeric = all(isinstance(value, float | Sequence) or hasattr(value, "shape") for value in (mean, std))
    return Normalisation(numbers(mean), numbers(std)) if numeric else None


def normalisation(loader: Any, datamodule: Any, values: Tensor) -> Normalisation | None:
    """The normalisation that turns these images back into pixels, if the data's objects state one."""
    roots = (getattr(loader, "dataset", loader), getattr(loader, "collate_fn", None))
    raw = Normalisation()
    finite = values[values.isfinite()]
    unscaled = bool(((finite >= -1e-3) & (finite <= 1 + 1e-3)).all())
    direct = [getattr(dataset, "transform", None) for dataset in _datasets(loader)]
    candidates = [_stated(thing, False) for thing in reachable(*direct)]
    if not unscaled:
        # Objects further off may hold a normalisation that these images have not been through.
        candidates += [*(_stated(thing, False) for thing in reachable(*roots)), _stated(datamodule, True)]
        candidates += [_stated(thing, False) for thing in reachable(datamodule)]
    if found := next((known for known in candidates if known and known.explains(values)), None):
        return found
    if unscaled:
        return raw
    levels = bool(((finite >= 0) & (finite <= 255) & (finite == finite.round())).all())
    return Normalisation((0.0,), (1 / 255,)) if levels else None


def hooks_normalisation(loader: Any, datamodule: Any, before: Tensor, values: Tensor) -> Normalisation | None:
    """The normalisation after a batch hook, from regressing each channel's pixels on its values."""
    known = normalisation(loader, datamodule, before.float()) if before.shape == values.shape else None
    if known is None:
        return None
    pixels = known.undo(before)
    keep = (pixels.isfinite() & values.isfinite()).flatten(1).all(1)
    y, x = (widen(images[keep]).transpose(0, 1).flatten(1) for images in (pixels, values))
    centred = x - x.mean(1, keepdim=True)
    std = (centred * y).sum(1) / centred.square().sum(1)
    mean = y.mean(1) - std * x.mean(1)
    exact = bool(((x * std[:, None] + mean[:, None] - y).abs() < 0.01).all())
    return Normalisation(numbers(mean), numbers(std)) if exact else None


def names(attributes: Sequence[str], count: int, loader: Any, datamodule: Any) -> list[str]:
    """A list of `count` names under one of these attributes of the datamodule or the dataset."""
    for owner in [datamodule, *_datasets(loader)]:
        for attribute in attributes:
            found: Any = getattr(owner, attribute, None)
            if hasattr(found, "__len__") and not isinstance(found, str | Mapping) and len(found) == count:
                return [str(name) for name in found]
    return []


def class_names(count: int, model: nn.Module, loader: Any, datamodule: Any) -> list[str]:
    tables = (getattr(getattr(part, "config", None), "id2label", None) for part in model.modules())
    table = next((t for t in tables if isinstance(t, dict) and set(t) == set(range(count))), {})
    listed = names(("classes", "class_names"), count, loader, datamodule)
    return listed or [str(table[number]) for number in sorted(table)]


def tokenizer(stated: Any, model: nn.Module, loader: Any, datamodule: Any) -> Any:
    owners = [getattr(loader, name, None) for name in ("collate_fn", "dataset")]
    near = reachable(stated, getattr(model, "tokenizer", None), *owners, datamodule)
    return next((thing for thing in near if hasattr(type(thing), "convert_ids_to_tokens")), None)
