"""Capture attention weights from any model, fused or not, with the model untouched."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_xai.core.inputs import widen
from lightning_xai.core.model.rows import without_copies

SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
FUSED_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


class Attention(TorchFunctionMode):
    """Collects each attention layer's (B, queries, keys) weights, averaged over heads.

    Args:
        unfused: Compute each fused layer's output from the captured weights, to show that they are its own.
    """

    def __init__(self, unfused: bool = False) -> None:
        super().__init__()
        self.unfused = unfused
        self.maps: list[Tensor] = []

    def _keep(self, weights: Tensor) -> None:
        self.maps.append(without_copies(weights)[0])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        with torch.no_grad():
            if func is F.scaled_dot_product_attention:
                named = dict(zip(FUSED_ARGUMENTS, args, strict=False)) | kwargs
                weights = _weights(named)
                self._keep(_over_heads(weights))
                if self.unfused:
                    values = _per_head(named["value"], named["query"]).to(weights.dtype)
                    return (weights @ values).to(result.dtype)
            elif func == F.multi_head_attention_forward:
                bound = MULTI_HEAD.bind(*args, **kwargs).arguments | {
                    "need_weights": True,
                    "average_attn_weights": True,
                }
                output, averaged = func(**bound)
                self._keep(widen(averaged))
                if self.unfused:
                    return output, result[1]
            elif func in SOFTMAXES and _over_keys(result, args[1] if len(args) > 1 else kwargs.get("dim")):
                self._keep(_over_heads(widen(result)))
        return result


def _over_heads(weights: Tensor) -> Tensor:
    return weights.flatten(1, -3).mean(1) if weights.ndim > 3 else weights.detach()


def _over_keys(result: Tensor, axis: int | None) -> bool:
    """Whether a softmax is attention, rather than class probabilities or a gate."""
    one_head = result.ndim == 3 and result.shape[1] == result.shape[2] > 1
    return (result.ndim > 3 or one_head) and axis in (-1, result.ndim - 1)


def _per_head(grouped: Tensor, query: Tensor) -> Tensor:
    """Keys or values that several heads share, once for each head."""
    return grouped.repeat_interleave(query.shape[-3] // grouped.shape[-3], -3)


def _weights(named: dict[str, Any]) -> Tensor:
    query, mask = widen(named["query"]), named.get("attn_mask")
    scale = named.get("scale") or query.shape[-1] ** -0.5
    scores = (query * scale) @ _per_head(widen(named["key"]), query).transpose(-1, -2)
    if named.get("is_causal"):
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    # A padded query may attend to nothing.
    return scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -torch.inf, 0)
