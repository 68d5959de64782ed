"""What the user's own objects say about the data: its normalisation, its names, its tokenizer."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.core.inputs import widen
from lightning_xai.core.pixels import Normalisation
from lightning_xai.detect.adapter import numbers

MAX_OBJECTS = 2000
MAX_ITEMS = 64
# Through these, one split's objects lead to every other split's.
BACK_REFERENCES = ("trainer", "_trainer")


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that a function names, also in its comprehensions."""
    inner = [name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part)]
    return [name for name in [*code.co_names, *inner] if name not in BACK_REFERENCES]


def _held_by(thing: Any) -> list[Any]:
    """An object's attributes or items. Of a function, such as a `collate_fn`, the objects that it names."""
    if isinstance(function := thing.__func__ if isinstance(thing, MethodType) else thing, FunctionType):
        # Only what a method names, since its owner may also hold another split's transform.
        owner = getattr(thing, "__self__", None)
        scope = function.__globals__ | getattr(owner, "__dict__", {})
        scope |= dict(owner.named_children()) if isinstance(owner, nn.Module) else {}
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        return [*map(scope.get, _names(function.__code__)), *cells, *(function.__defaults__ or ())]
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, list | tuple | dict):
        return list(islice(thing.values() if isinstance(thing, dict) else thing, MAX_ITEMS))
    if isinstance(thing, type | ModuleType | Tensor):
        return []
    public = {name: value for name, value in vars(type(thing)).items() if not name.startswith("_")}
    shared = {name: value for name, value in public.items() if not hasattr(value, "__get__")}
    found = [v for k, v in (shared | getattr(thing, "__dict__", {})).items() if k not in BACK_REFERENCES]
    return [*found, type(thing).__getitem__] if isinstance(thing, torch.utils.data.Dataset) else found


def _reachable(*roots: Any) -> Iterator[Any]:
    """The objects that these refer to, the nearest first."""
    queue = list(roots)
    seen: set[int] = set()
    for thing in queue:
        plain = isinstance(thing, str | bytes | int | float | None)
        if not plain and id(thing) not in seen and len(seen) < MAX_OBJECTS:
            seen.add(id(thing))
            yield thing
            queue.extend(_held_by(thing))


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
    candidates = [_stated(thing, False) for thing in _reachable(*direct)]
    if not unscaled:
        # Objects further off may hold a normalisation that these images have not been through.
        candidates += [*(_stated(thing, False) for thing in _reachable(*roots)), _stated(datamodule, True)]
        candidates += [_stated(thing, False) for thing in _reachable(datamodule)]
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
    near = _reachable(stated, getattr(model, "tokenizer", None), *owners, datamodule)
    return next((thing for thing in near if hasattr(type(thing), "convert_ids_to_tokens")), None)
