"""Run the model with other tensors than its own, while the model itself stays untouched."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

IN_PLACE = re.compile(r".*[a-z]_|__(setitem|iadd|isub|imul)__")


class Swap(TorchFunctionMode):
    """Passes every tensor argument of every operation through `convert`."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.convert = convert

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self.convert, (args, kwargs or {}))
        return func(*args, **kwargs)


def cast(source: torch.dtype, target: torch.dtype) -> Swap:
    """Runs a model stored in `source` as if it were stored in `target`. Weights are cast once."""
    weights: dict[int, tuple[Tensor, Tensor]] = {}

    def convert(tensor: Tensor) -> Tensor:
        if tensor.dtype != source:
            return tensor
        if not isinstance(tensor, nn.Parameter):
            return tensor.to(target)
        if id(tensor) not in weights:
            weights[id(tensor)] = tensor, tensor.detach().to(target)
        return weights[id(tensor)][1]

    return Swap(convert)


def thaw() -> Swap:
    """Lets autograd use tensors made under inference mode: lazy weights, or what a step has cached."""
    return Swap(lambda tensor: tensor.clone() if tensor.is_inference() else tensor)


class NoticeNoGrad(TorchFunctionMode):
    """Notes whether the model switches gradients off for a part of itself."""

    noticed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        switches_off = func is torch._C._set_grad_enabled and not args[0]
        self.noticed |= switches_off or torch.is_inference_mode_enabled()
        return func(*args, **(kwargs or {}))


class KeepGraph(TorchFunctionMode):
    """Lets gradients through a backbone that is frozen by `no_grad`, `inference_mode` or `detach`."""

    def __init__(self, model: nn.Module, through_detach: bool) -> None:
        super().__init__()
        self.own = {id(tensor) for tensor in chain(model.parameters(), model.buffers())}
        self.detaches = (Tensor.detach, torch.detach) if through_detach else ()
        # Inference mode cannot be overruled for a single operation, so it is never entered.
        self._patch = mock.patch.object(torch._C, "_InferenceMode", lambda mode: nullcontext())

    def __enter__(self) -> "KeepGraph":
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._patch.stop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.detaches and args[0].grad_fn is not None:
            return args[0].clone()
        # What the model does to its own weights and statistics must stay out of the graph.
        in_place = args and IN_PLACE.fullmatch(getattr(func, "__name__", ""))
        if func is torch._C._set_grad_enabled or (in_place and id(args[0]) in self.own):
            return func(*args, **(kwargs or {}))
        with torch.enable_grad():
            return func(*args, **(kwargs or {}))
