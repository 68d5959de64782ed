"""Gradients through the parts of a model that it freezes with `no_grad`, `inference_mode` or `detach`."""

import re
from contextlib import nullcontext
from itertools import chain
from typing import Any, Literal
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

IN_PLACE = re.compile(r".*[a-z]_|__(setitem|iadd|isub|imul)__")
SUM = re.compile(r"_*i?(add|sub)_*")
DETACHES = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class NoticeCuts(TorchFunctionMode):
    """Notes whether the model switches gradients off for a part of itself, and whether it detaches."""

    no_grad = False
    detaches = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        switches_off = func is torch._C._set_grad_enabled and not args[0]
        self.no_grad |= switches_off or torch.is_inference_mode_enabled()
        self.detaches |= func in DETACHES
        return func(*args, **(kwargs or {}))


class KeepGraph(TorchFunctionMode):
    """Keeps gradients on, and lets them through no `detach`, all, or all but straight-through estimators."""

    def __init__(self, model: nn.Module, through: Literal["none", "branches", "all"]) -> None:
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
        name = getattr(func, "__name__", "")
        # What the model does to its own weights and statistics must stay out of the graph.
        if func is torch._C._set_grad_enabled or (
            args and IN_PLACE.fullmatch(name) and id(args[0]) in self.own
        ):
            return func(*args, **(kwargs or {}))
        with torch.enable_grad():
            if self.through != "none" and func in DETACHES and args[0].grad_fn is not None:
                kept = args[0].clone()
                kept.grad_fn.metadata["detached"] = args[0].grad_fn.name()
                return kept
            if self.through == "branches" and SUM.fullmatch(name):
                args = [
                    _unless_estimator(arg, place == 1 and "sub" in name) for place, arg in enumerate(args)
                ]
            return func(*args, **(kwargs or {}))


def _unless_estimator(term: Any, subtracted: bool) -> Any:
    """`x + (q - x).detach()` and `q + x - x.detach()` make a gradient; undoing them would cancel it."""
    node = getattr(term, "grad_fn", None)
    source = node and node.metadata.get("detached")
    return term.detach() if source and (subtracted or source.startswith("Sub")) else term
