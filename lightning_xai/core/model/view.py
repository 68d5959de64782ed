"""A faster view of a convolutional network: BatchNorm folded away, and kernels channels-last.

It swaps the arguments of single operations, so the model is neither copied nor changed, and its hooks fire.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_xai.core.inputs import widen
from lightning_xai.core.private import tree_leaves

# Below this many weights, building the view costs more than it saves.
MIN_WEIGHTS = 100_000
KINKS = ("relu", "max_pool", "hardtanh", "hardswish", "hardsigmoid", "threshold", "amax", "maximum")


def pays(model: nn.Module) -> bool:
    """Without BatchNorm, `benchmarks/view.py` measures no gain."""
    weights = (weight for weight in model.parameters() if not nn.parameter.is_lazy(weight))
    large = sum(weight.numel() for weight in weights if weight.ndim == 4) >= MIN_WEIGHTS
    return large and any(hasattr(part, "running_var") for part in model.modules())


@dataclass(frozen=True, eq=False)
class Norm:
    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float


def _norm(args: Any, kwargs: Any) -> Norm | None:
    named = dict(
        zip(("input", "running_mean", "running_var", "weight", "bias", "training"), args, strict=False)
    )
    named |= kwargs
    if named.get("training") or named["running_mean"] is None:
        return None
    return Norm(named["running_mean"], named["running_var"], named["weight"], named["bias"], named["eps"])


def _own_weights(args: Any) -> bool:
    """Whether a convolution uses stored weights, rather than ones computed on the way."""
    return len(args) > 2 and isinstance(args[1], nn.Parameter) and isinstance(args[2], nn.Parameter | None)


class Survey(TorchFunctionMode):
    """Watches one call: which convolutions feed only a BatchNorm, and whether the model has kinks."""

    def __init__(self) -> None:
        super().__init__()
        self.kinked = False
        # Weight and output, which keeps their ids unique.
        self.convolutions: list[tuple[Tensor, Tensor]] = []
        self._norms: dict[int, Norm] = {}
        self._uses: Counter[int] = Counter()
        self._last: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            return result
        self.kinked |= any(kink in getattr(func, "__name__", "") for kink in KINKS)
        outputs = {id(output) for _, output in self.convolutions}
        self._uses.update(id(leaf) for leaf in tree_leaves((args, kwargs)) if id(leaf) in outputs)
        if func is F.batch_norm and args[0] is self._last and (norm := _norm(args, kwargs or {})):
            self._norms[id(args[0])] = norm
        self._last = None
        if func is F.conv2d and _own_weights(args):
            self.convolutions.append((args[1], result))
            self._last = result
        return result

    def folds(self) -> dict[int, Norm]:
        """The norm to fold into each weight, by the weight's id."""
        calls = Counter(id(weight) for weight, _ in self.convolutions)
        return {
            id(weight): self._norms[id(output)]
            for weight, output in self.convolutions
            if calls[id(weight)] == 1 and self._uses[id(output)] == 1 and id(output) in self._norms
        }


class OtherPath(Exception):
    """The model took a path that the survey did not see, so the view does not hold."""


class FasterView(TorchFunctionMode):
    def __init__(self, folds: dict[int, Norm], channels_last: bool) -> None:
        super().__init__()
        self.folds, self.channels_last = folds, channels_last
        self.dtype = torch.float32
        self._weights: dict[tuple[int, int, torch.dtype], tuple[Tensor, Tensor | None]] = {}
        self._awaited: tuple[Tensor, Norm] | None = None

    def at(self, dtype: torch.dtype) -> "FasterView":
        self.dtype, self._awaited = dtype, None
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if error[0] is None:
            self._check_settled()

    def _check_settled(self) -> None:
        """A folded convolution must be followed by its BatchNorm, which is then skipped."""
        if self._awaited is not None:
            raise OtherPath

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        awaited = self._awaited
        if awaited and func is F.batch_norm and args[0] is awaited[0] and args[1] is awaited[1].mean:
            self._awaited = None
            return args[0]
        if func is F.conv2d and _own_weights(args):
            self._check_settled()
            dtype = self.dtype
            if not torch.is_autocast_enabled(args[0].device.type):
                # A model may keep a part of itself out of mixed precision.
                dtype = torch.promote_types(dtype, args[0].dtype)
            result = func(args[0], *self._prepared(args[1], args[2], dtype), *args[3:], **(kwargs or {}))
            if norm := self.folds.get(id(args[1])):
                self._awaited = result, norm
            return result
        result = func(*args, **(kwargs or {}))
        if self._awaited and isinstance(result, Tensor):
            raise OtherPath
        return result

    def _prepared(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        key = id(weight), id(bias), dtype
        if key not in self._weights:
            norm = self.folds.get(id(weight))
            weight, bias = weight.detach(), None if bias is None else bias.detach()
            if norm:
                with torch.no_grad():
                    gain = 1 if norm.weight is None else norm.weight
                    scale = (widen(norm.variance) + norm.eps).rsqrt() * gain
                    bias = ((0 if bias is None else bias) - widen(norm.mean)) * scale
                    bias = bias if norm.bias is None else bias + norm.bias
                    weight = weight * scale.view(-1, 1, 1, 1)
            layout = torch.channels_last if self.channels_last else torch.preserve_format
            bias = None if bias is None else bias.to(dtype)
            self._weights[key] = weight.to(dtype, memory_format=layout), bias
        return self._weights[key]
