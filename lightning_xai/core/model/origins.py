"""Follows each entry of a model's input to the embedding tables, where autograd cannot: ids have no graph."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_xai.core.private import tree_leaves, tree_map_only

# These rearrange the entries of their first argument.
MOVES = set(
    "getitem cat concat concatenate stack hstack vstack column_stack index_select gather take_along_dim flip "
    "fliplr roll pad pad_sequence pack_padded_sequence masked_select repeat tile repeat_interleave reshape "
    "flatten contiguous".split()
)
# These make each entry from the same entry of their arguments. Of the first group, only the first counts.
CASTS = set("to type type_as long int float double clone cpu cuda bucketize".split())
ENTRYWISE = CASTS | set(
    "add radd iadd sub rsub isub mul rmul imul div truediv floordiv floor_divide mod remainder fmod clamp "
    "clip clamp_min clamp_max minimum maximum abs round floor ceil nan_to_num where masked_fill".split()
)
NONE, MIXED = 0, -1


class Origins(TorchFunctionMode):
    """For one call, gives each tensor that is made from `source` a shadow that says where its entries were.

    A shadow holds 1 plus the index in the flattened source, or `NONE`, or `MIXED`. It mirrors the tensor's
    whole storage, so views need no following.

    Args:
        blank: Look up row 0 for the ids that are followed, since their vectors will be replaced.

    Attributes:
        lookup: The ids of the latest lookup in a table, and their shadow. None if they have none.
    """

    def __init__(self, source: Tensor, blank: bool = False) -> None:
        super().__init__()
        self.blank = blank
        self.lookup: tuple[Tensor, Tensor] | None = None
        # The tensors are held, so that no other takes one of their addresses.
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}
        self._made(source).copy_(torch.arange(1, source.numel() + 1).view(source.shape))

    def _of(self, tensor: Any) -> Tensor | None:
        found = self._shadows.get(_address(tensor))
        return found and found[1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _or_none(self, tensor: Tensor) -> Tensor:
        found = self._of(tensor)
        return torch.zeros_like(tensor, dtype=torch.long) if found is None else found

    def _made(self, tensor: Tensor) -> Tensor:
        if (address := _address(tensor)) and address not in self._shadows:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._shadows[address] = tensor, torch.zeros(size, dtype=torch.long, device=tensor.device)
        return self._or_none(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if func is F.embedding or (name == "getitem" and isinstance(args[0], torch.nn.Parameter)):
            at = int(func is not F.embedding)
            shadow = self._of(args[at])
            self.lookup = None if shadow is None else (args[at], shadow)
            if self.blank and shadow is not None:
                args = (*args[:at], args[at].masked_fill(shadow > NONE, 0), *args[at + 1 :])
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if name in ("setitem", "copy") and any(self._of(one) is not None for one in (args[0], args[-1])):
            value = self._or_none(args[-1]) if isinstance(args[-1], Tensor) else NONE
            self._made(args[0])[args[1] if name == "setitem" else ...] = value
        elif name in MOVES and args:
            self._move(name, func, args, kwargs, result)
        elif name in ENTRYWISE and _address(result):
            self._merge(args[:1] if name in CASTS else args, result)
        return result

    def _move(self, name: str, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        made = result[0] if isinstance(result, tuple) else result
        if self._of(made) is None and any(self._of(part) is not None for part in tree_leaves(args[0])):
            source, rest = tree_map_only(Tensor, self._or_none, args[0]), args[1:]
            if name in ("pad", "pad_sequence"):
                # What is padded with is no position.
                rest, kwargs = rest[:2], {k: v for k, v in kwargs.items() if "value" not in k}
            moved = func(source, *rest, **kwargs)
            self._made(made).copy_(moved[0] if isinstance(moved, tuple) else moved)

    def _merge(self, args: Any, result: Tensor) -> None:
        if shadows := [shadow for shadow in map(self._of, args) if shadow is not None]:
            merged = shadows[0]
            for other in shadows[1:]:
                agree = (merged == other) | (other == NONE)
                merged = torch.where(merged == NONE, other, merged.where(agree, MIXED))
            if self._of(result) is None or len(shadows) > 1:
                self._made(result).copy_(merged)


def _address(tensor: Any) -> int:
    """0 for what is not followed. A truth value is a mask, and no id."""
    plain = isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage().data_ptr() if plain and tensor.dtype != torch.bool else 0
