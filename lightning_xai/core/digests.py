"""A short text for any setting, which is the same in every run and differs where the setting does."""

import hashlib
from collections.abc import Callable, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai.core.objects import BACK_REFERENCES, held_by

# A layer that has been found in a model is known by its name there, since its weights differ between seeds.
NAMES: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
DEEPEST = 12


def digest(value: Any, layer: Callable[[nn.Module], list[Any]] | None = None) -> str:
    """`layer` gives what tells one module from another. By default that is its name, or else its weights."""
    # Holds each object, so that a temporary one's id is not used again.
    seen: dict[int, tuple[int, Any]] = {}

    def text(value: Any, depth: int) -> str:
        if isinstance(value, str | bytes | int | float | complex | None):
            return repr(value)
        if isinstance(value, Tensor):
            dtype = torch.promote_types(value.dtype, torch.float64)
            value = value.detach().cpu().to_dense().to(dtype).numpy()
        if isinstance(value, np.ndarray) and value.dtype != object:
            return f"{value.dtype}{value.shape}{hashlib.blake2b(value.tobytes()).hexdigest()}"
        if depth > DEEPEST:
            return "..."
        if id(value) in seen:
            return f"@{seen[id(value)][0]}"
        if not isinstance(value, tuple):
            seen[id(value)] = len(seen), value
        own = (layer or _identity)(value) if isinstance(value, nn.Module) else _parts(value)
        parts = [text(part, depth + 1) for part in own]
        unordered = isinstance(value, Mapping | set | frozenset)
        return f"{type(value).__qualname__}({', '.join(sorted(parts) if unordered else parts)})"

    return hashlib.blake2b(text(value, 0).encode(), digest_size=6).hexdigest()


def _identity(layer: nn.Module) -> list[Any]:
    # Two layers without weights differ only in which they are.
    return [NAMES[layer]] if layer in NAMES else [repr(layer), layer.state_dict() or id(layer)]


def without_weights(module: nn.Module) -> list[Any]:
    """For a shift: an attack on the audited model is the same shift at every epoch."""
    if next(module.parameters(), None) is not None:
        return []
    own = [value for name, value in vars(module).items() if not name.startswith("_") and name != "training"]
    return [*own, *module.children(), *module.buffers(recurse=False)]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | set | frozenset | np.ndarray):
        return list(value)
    if isinstance(value, type | ModuleType):
        return [getattr(value, "__module__", ""), value.__name__]

    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__kwdefaults__, *held_by(value)]
    if isinstance(value, torch.Generator):
        return [value.initial_seed()]
    if isinstance(value, np.random.Generator):
        return [repr(value.bit_generator.seed_seq)]
    text, address, _ = repr(value).partition(" at 0x")
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ()) if address]
    own = {name: one for name, one in getattr(value, "__dict__", {}).items() if name not in BACK_REFERENCES}
    return [own or text, slots]
