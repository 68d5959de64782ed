"""Takes an audit's autograd graph off the tensors that a model, its hooks or its loggers have kept.

With a graph, such a tensor could not be turned into an array, or copied as weight averaging does.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from lightning_xai.core.private import base_of

_noted: ContextVar[WeakValueDictionary[int, Tensor]] = ContextVar("noted")


def note(tensor: Tensor) -> None:
    """For a tensor that the model may take to have no graph, and so may keep anywhere."""
    _noted.get()[id(tensor)] = tensor


def in_order(last: Any, known: Collection[Any] = ()) -> list[Any]:
    """The nodes of a graph up to its `last`, each after those that feed it. It stops at the `known` ones."""
    found: dict[Any, None] = {}
    stack = [(last, False)]
    while stack:
        node, ready = stack.pop()
        if ready:
            found[node] = None
        elif node is not None and node not in found and node not in known:
            stack += [(node, True), *((earlier, False) for earlier, _ in node.next_functions)]
    return list(found)


def _in_attributes(model: nn.Module) -> list[tuple[Any, Any, Tensor]]:
    """The tensors with a graph in the model's attributes, lists and dicts, each with its holder and key."""
    holders = [
        holder
        for module in model.modules()
        for holder in (vars(module), *vars(module).values())
        if isinstance(holder, list | dict) and holder
    ]
    return [
        (holder, key, value)
        for holder in holders
        for key, value in (enumerate(holder) if isinstance(holder, list) else holder.items())
        if isinstance(value, Tensor) and value.grad_fn
    ]


def _detach_in_place(tensor: Tensor) -> None:
    if base_of(tensor) is None:
        tensor.detach_()
    else:
        # `detach_` refuses a view. A swap is refused only while another graph still holds the view.
        with suppress(RuntimeError):
            torch.utils.swap_tensors(tensor, tensor.detach())


@contextmanager
def dropping_graphs(model: nn.Module) -> Iterator[None]:
    earlier = {id(tensor): tensor for _, _, tensor in _in_attributes(model)}
    token = _noted.set(WeakValueDictionary())
    try:
        yield
    finally:
        noted = list(_noted.get().values())
        _noted.reset(token)
        # Newest first, since their graphs hold the older ones.
        for tensor in reversed(noted):
            _detach_in_place(tensor)
        for holder, key, tensor in _in_attributes(model):
            if id(tensor) not in earlier:
                holder[key] = tensor.detach()
