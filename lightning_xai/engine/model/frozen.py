"""Gradients through the parts of a model that it freezes with `no_grad`, `inference_mode` or `detach`."""

import re
import sys
from collections.abc import Collection
from contextlib import nullcontext
from functools import lru_cache
from itertools import chain
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_xai.engine.model import graphs

IN_PLACE = re.compile(r".*[a-z]_|__(setitem|iadd|isub|imul)__")
DETACHES = (Tensor.detach, torch.detach, Tensor.detach_, torch.tensor, Tensor.data.__get__)  # type: ignore[attr-defined]
NEED_NO_GRAPH = (Tensor.numpy, Tensor.__array__, Tensor.__deepcopy__)
SET_FLAG = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
# A place in the model's code, with its callers: one helper may detach for several purposes.
Site = tuple[tuple[CodeType, object], ...]


@lru_cache(1024)
def _position(code: CodeType, offset: int) -> object:
    """From Python 3.11 on, a call's offset changes once the interpreter has specialised it."""
    if sys.version_info >= (3, 11):
        return list(code.co_positions())[offset // 2]
    return offset


def site() -> Site:
    frames = []
    frame: Any = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__", "")) != f"{__package__}.invoker":
        # Torch's frames and ours change with the hooks and modes that are active.
        if not module.startswith(("torch.", "lightning_xai.engine.")):
            frames.append((frame.f_code, _position(frame.f_code, frame.f_lasti)))
        frame = frame.f_back
    return tuple(frames)


def _detaches(func: Any, args: Any) -> bool:
    return func in DETACHES and bool(args) and isinstance(args[0], Tensor)


def _switches_off(func: Any, args: Any) -> bool:
    return func is torch._C._set_grad_enabled and not args[0]


class NoticeCuts(TorchFunctionMode):
    """Notes whether the model switches gradients off for a part of itself, and whether it detaches."""

    no_grad = False
    detaches = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.no_grad |= _switches_off(func, args) or torch.is_inference_mode_enabled()
        self.detaches |= _detaches(func, args)
        return func(*args, **(kwargs or {}))


class KeepGraph(TorchFunctionMode):
    """Keeps gradients on, and lets them through the detaches at these sites. None means all."""

    def __init__(self, model: nn.Module, through: Collection[Site] | None) -> None:
        super().__init__()
        # The tensors are held, so that no other takes one of their ids.
        self.own = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
        self.through = through
        # Inference mode cannot be overruled for a single operation, so it is never entered.
        self._patch = mock.patch.object(torch._C, "_InferenceMode", lambda mode: nullcontext())

    def __enter__(self) -> "KeepGraph":
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._patch.stop()

    def _changes_own(self, func: Any, args: Any, kwargs: Any) -> bool:
        target = args[0] if args and IN_PLACE.fullmatch(getattr(func, "__name__", "")) else kwargs.get("out")
        return isinstance(target, Tensor) and (id(target) in self.own or id(target._base) in self.own)

    def attached(self, func: Any, tensor: Tensor) -> Tensor:
        """What stands in for the result of a detach."""
        return tensor if func is Tensor.detach_ else tensor.view_as(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A graph that a tensor came with may be waiting for the training step's backward pass.
        earlier = {id(arg) for arg in args if isinstance(arg, Tensor) and arg.grad_fn}
        result = self._run(func, args, kwargs or {})
        for made in (*args[:1], *(result if isinstance(result, tuple) else [result])):
            if isinstance(made, Tensor) and made.grad_fn and id(made) not in earlier:
                graphs.note(made)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is torch._C._set_grad_enabled:
            return None
        if _detaches(func, args) and args[0].grad_fn and (self.through is None or site() in self.through):
            tensor = args[0].to(func(*args, **kwargs), copy=True) if func is torch.tensor else args[0]
            return self.attached(func, tensor)
        # The model takes these tensors to have no graph.
        if func in NEED_NO_GRAPH:
            return func(args[0].detach(), *args[1:], **kwargs)
        if func in SET_FLAG and args[0].grad_fn:
            return args[0]
        # What the model does to its own weights and statistics must stay out of the graph.
        with torch.set_grad_enabled(not self._changes_own(func, args, kwargs)):
            return func(*args, **kwargs)
