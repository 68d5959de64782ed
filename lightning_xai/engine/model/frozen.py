"""Gradients through the parts of a model that it freezes with `no_grad`, `inference_mode` or `detach`."""

import re
import sys
from collections.abc import Collection
from contextlib import nullcontext
from itertools import chain
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

IN_PLACE = re.compile(r".*[a-z]_|__(setitem|iadd|isub|imul)__")
DETACHES = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
INPUT = "input"
# A place in the model's code.
Site = tuple[CodeType, int]


def _site() -> Site:
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def _in_place(func: Any, args: Any) -> bool:
    return bool(args and IN_PLACE.fullmatch(getattr(func, "__name__", "")))


class NoticeCuts(TorchFunctionMode):
    """Notes whether the model switches gradients off for a part of itself, and whether it detaches."""

    no_grad = False
    detaches = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        switches_off = func is torch._C._set_grad_enabled and not args[0]
        self.no_grad |= switches_off or torch.is_inference_mode_enabled()
        self.detaches |= func in DETACHES
        return func(*args, **(kwargs or {}))


class FindBranches(TorchFunctionMode):
    """Watches one call for each `detach` that lies on every path through some layer.

    Any other is left alone: it serves logging, or makes a gradient, as in `x + (x.round() - x).detach()`.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # For each tensor: its input and each layer call before it, with the sites that all their paths cross.
        self._cuts = WeakIdKeyDictionary(
            {tensor: {} for tensor in chain(model.parameters(), model.buffers())}
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        sources = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        cuts: dict[object, frozenset[Site]] = {}
        for source in sources:
            for layer, sites in self._cuts.get(source, {INPUT: frozenset()}).items():
                cuts[layer] = cuts.get(layer, sites) & sites
        if func in DETACHES:
            here = _site()
            cuts = {layer: sites | {here} for layer, sites in cuts.items()}
        if INPUT in cuts and any(isinstance(source, nn.Parameter) and source.ndim > 1 for source in sources):
            cuts[object()] = cuts[INPUT]
        from_floats = any(source.is_floating_point() for source in sources)
        for made in tree_leaves(args[0] if _in_place(func, args) else result):
            if isinstance(made, Tensor):
                # No gradient passes a comparison or an argmax.
                self._cuts[made] = {} if from_floats and not made.is_floating_point() else cuts
        return result

    def before(self, output: Tensor) -> frozenset[Site]:
        return frozenset().union(*self._cuts.get(output, {}).values())


class KeepGraph(TorchFunctionMode):
    """Keeps gradients on, and lets them through the detaches at these sites. None means all."""

    def __init__(self, model: nn.Module, through: Collection[Site] | None) -> None:
        super().__init__()
        self.own = {id(tensor) for tensor in chain(model.parameters(), model.buffers())}
        self.through = through
        # Inference mode cannot be overruled for a single operation, so it is never entered.
        self._patch = mock.patch.object(torch._C, "_InferenceMode", lambda mode: nullcontext())

    def __enter__(self) -> "KeepGraph":
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._patch.stop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._set_grad_enabled:
            return func(*args, **(kwargs or {}))
        # What the model does to its own weights and statistics must stay out of the graph.
        with torch.set_grad_enabled(not (_in_place(func, args) and id(args[0]) in self.own)):
            if func in DETACHES and args[0].grad_fn and (self.through is None or _site() in self.through):
                return args[0].view_as(args[0])
            return func(*args, **(kwargs or {}))
