"""What the user's own objects say about the data: its normalisation, its names, its tokenizer."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from lightning_xai.engine.adapter import numbers
from lightning_xai.features.base import widen
from lightning_xai.features.pixels import Normalisation

MAX_OBJECTS = 2000
# Through these, one split's objects lead to every other split's.
BACK_REFERENCES = ("trainer", "_trainer")


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that a function names, also in its comprehensions."""
    inner = [name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part)]
    return [name for name in [*code.co_names, *inner] if name not in BACK_REFERENCES]


def _neighbours(thing: Any) -> list[Any]:
    if isinstance(thing, FunctionType):
        named = [thing.__globals__.get(name) for name in _names(thing.__code__)]
        cells = [cell.cell_contents for cell in thing.__closure__ or () if _is_filled(cell)]
        return [*named, *cells, *(thing.__defaults__ or ())]
    if isinstance(thing, MethodType):
        # Only what the method names: its owner may also hold another split's transform.
        names = _names(thing.__func__.__code__) if isinstance(thing.__func__, FunctionType) else ()
        owned = getattr(thing.__self__, "__dict__", {})
        return [thing.__func__, *map((owned | owned.get("_modules", {})).get, names)]
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, Mapping):
        return list(islice(thing.values(), 64)) if isinstance(thing, dict) else []
    if isinstance(thing, list | tuple):
        return list(thing[:32])
    if isinstance(thing, type | ModuleType | Tensor):
        return []
    own = {**vars(type(thing)), **getattr(thing, "__dict__", {})}
    # Class attributes too, but not the methods, which lead to all that their module imports.
    found = [
        value
        for name, value in own.items()
        if name not in BACK_REFERENCES
        and (
            name in getattr(thing, "__dict__", {}) or not (name.startswith("_") or hasattr(value, "__get__"))
        )
    ]
    return [*found, type(thing).__getitem__] if isinstance(thing, torch.utils.data.Dataset) else found


def reachable(*roots: Any) -> Iterator[Any]:
    """The objects that these refer to, nearest first."""
    queue = list(roots)
    seen: set[int] = set()
    for thing in queue:
        if thing is None or isinstance(thing, str | bytes | int | float) or id(thing) in seen:
            continue
        if len(seen) == MAX_OBJECTS:
            return
        seen.add(id(thing))
        yield thing
        queue.extend(_neighbours(thing))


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
    if any(
        not isinstance(value, float | Sequence | Tensor) and not hasattr(value, "shape")
        for value in (mean, std)
    ):
        return None
    return Normalisation(numbers(mean), numbers(std))


def find_normalisation(loader: Any, datamodule: Any, values: Tensor) -> Normalisation | None:
    """The normalisation that turns these images back into pixels, if the data's objects state one."""
    roots = (getattr(loader, "dataset", loader), getattr(loader, "collate_fn", None))
    raw = Normalisation()
    finite = values[values.isfinite()]
    unscaled = bool(((finite >= -1e-3) & (finite <= 1 + 1e-3)).all())
    direct = [getattr(dataset, "transform", None) for dataset in _datasets(loader)]
    candidates = [_stated(thing, False) for thing in reachable(*direct)]
    if not unscaled:
        # Objects further off may hold a normalisation that these images have not been through.
        candidates += [_stated(thing, False) for thing in reachable(*roots)]
        candidates += [_stated(datamodule, True), *(_stated(thing, False) for thing in reachable(datamodule))]
    if found := next((known for known in candidates if known and known.explains(values)), None):
        return found
    if unscaled:
        return raw
    levels = bool(((finite >= 0) & (finite <= 255) & (finite == finite.round())).all())
    return Normalisation((0.0,), (1 / 255,)) if levels else None


def fit_normalisation(pixels: Tensor, values: Tensor) -> Normalisation | None:
    """The normalisation that a batch hook applied, from regressing each channel's pixels on its values."""
    if pixels.shape != values.shape:
        return None
    keep = (pixels.isfinite() & values.isfinite()).flatten(1).all(1)
    y, x = (widen(images[keep]).transpose(0, 1).flatten(1) for images in (pixels, values))
    centred = x - x.mean(1, keepdim=True)
    std = (centred * y).sum(1) / centred.square().sum(1)
    mean = y.mean(1) - std * x.mean(1)
    exact = bool(((x * std[:, None] + mean[:, None] - y).abs() < 0.01).all())
    return Normalisation(numbers(mean), numbers(std)) if exact else None


def find_names(attributes: Sequence[str], count: int, loader: Any, datamodule: Any) -> list[str]:
    """A list of `count` names under one of these attributes of the datamodule or the dataset."""
    for owner in [datamodule, *_datasets(loader)]:
        for attribute in attributes:
            names: Any = getattr(owner, attribute, None)
            if hasattr(names, "__len__") and not isinstance(names, str | Mapping) and len(names) == count:
                return [str(name) for name in names]
    return []


def find_tokenizer(*roots: Any) -> Any:
    return next((thing for thing in reachable(*roots) if hasattr(type(thing), "convert_ids_to_tokens")), None)
