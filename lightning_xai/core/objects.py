"""What the user's loaders, datasets and functions refer to."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

MAX_OBJECTS = 2000
MAX_ITEMS = 64
# Do not follow `.trainer`: it reaches other loaders, whose normalisation may differ.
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
