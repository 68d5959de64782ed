"""Run the model with other tensors than its own, while the model itself stays untouched."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from lightning_xai.core.private import tree_map_only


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


def save_copies() -> saved_tensors_hooks:
    """Lets autograd pass frozen code that overwrites what the backward pass needs, as in `f /= f.norm()`."""
    return saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor)
