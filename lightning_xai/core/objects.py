"""What the user's loaders, datasets and functions refer to."""

import hashlib
from collections.abc import Iterator
from enum import Enum
from functools import partial
from itertools import islice
from numbers import Number
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

MAX_OBJECTS = 2000
MAX_ITEMS = 64
# Through these, one split's objects lead to every other split's.
BACK_REFERENCES = ("trainer", "_trainer")


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that a function names, also in its comprehensions."""
    inner = [name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part)]
    return [name for name in [*code.co_names, *inner] if name not in BACK_REFERENCES]


def held_by(thing: Any) -> list[Any]:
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


def reachable(*roots: Any) -> Iterator[Any]:
    """The objects that these refer to, the nearest first."""
    queue = list(roots)
    seen: set[int] = set()
    for thing in queue:
        plain = isinstance(thing, str | bytes | int | float | None)
        if not plain and id(thing) not in seen and len(seen) < MAX_OBJECTS:
            seen.add(id(thing))
            yield thing
            queue.extend(held_by(thing))


def fingerprint(thing: Any) -> str:
    """A few characters that differ where code or settings do, and are the same in every run."""
    digest, seen, queue = hashlib.sha256(), set[int](), [thing]
    for part in islice(queue, MAX_OBJECTS):
        function = part.__func__ if isinstance(part, MethodType) else part
        if isinstance(part, Tensor | np.ndarray):
            array = part.detach().cpu().double().numpy() if isinstance(part, Tensor) else part
            digest.update(b"" if array.dtype == object else array.tobytes())
        elif isinstance(part, CodeType):
            digest.update(part.co_code + repr(part.co_names).encode())
            queue += part.co_consts
        elif isinstance(part, str | bytes | Number | slice | range | Enum | PurePath | None):
            digest.update(repr(part).encode())
        elif id(part) not in seen:
            seen.add(id(part))
            digest.update(str(getattr(part, "__qualname__", type(part).__name__)).encode())
            queue += [function.__code__] if isinstance(function, FunctionType) else []
            queue += _settings_of(part) if isinstance(part, nn.Module) else held_by(part)
    return digest.hexdigest()[:8]


def _settings_of(module: nn.Module) -> list[Any]:
    """Not its weights: an attack on the audited model is the same shift at every epoch."""
    if next(module.parameters(), None) is not None:
        return []
    own = [value for name, value in vars(module).items() if not name.startswith("_") and name != "training"]
    return [*own, *module.children(), *module.buffers(recurse=False)]
