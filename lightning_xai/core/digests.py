"""A short text for any setting, which is the same in every run and differs where the setting does."""

import hashlib
from collections.abc import Mapping
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

# A layer that has been found in a model is known by its name there, since its weights differ between seeds.
NAMES: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
DEEPEST = 12


def digest(value: Any) -> str:
    return hashlib.blake2b(_text(value, ()).encode(), digest_size=6).hexdigest()


def _text(value: Any, within: tuple[int, ...]) -> str:
    if isinstance(value, str | bytes | int | float | complex | None):
        return repr(value)
    if isinstance(value, Tensor):
        value = value.detach().cpu().to_dense().to(torch.promote_types(value.dtype, torch.float64)).numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return f"{value.dtype}{value.shape}{hashlib.blake2b(value.tobytes()).hexdigest()}"
    if id(value) in within or len(within) > DEEPEST:
        return "..."
    parts = [_text(part, (*within, id(value))) for part in _parts(value)]
    unordered = isinstance(value, Mapping | set | frozenset)
    return f"{type(value).__qualname__}({', '.join(sorted(parts) if unordered else parts)})"


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | set | frozenset | np.ndarray):
        return list(value)
    if isinstance(value, type | ModuleType):
        return [getattr(value, "__module__", ""), value.__name__]
    if isinstance(value, nn.Module):
        if value in NAMES:
            return [NAMES[value]]
        # Two layers without weights differ only in which they are.
        return [repr(value), value.state_dict() or id(value)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        named = map(value.__globals__.get, value.__code__.co_names)
        plain = [one for one in named if isinstance(one, str | int | float | tuple | Tensor | np.ndarray)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, plain]
    if isinstance(value, torch.Generator):
        return [value.initial_seed()]
    if isinstance(value, np.random.Generator):
        return [repr(value.bit_generator.seed_seq)]
    text, address, _ = repr(value).partition(" at 0x")
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ()) if address]
    return [getattr(value, "__dict__", None) or text, slots]
