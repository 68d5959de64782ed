"""Gradients through the parts of a model that it freezes.

A *cut* stops gradients: `no_grad`, `inference_mode`, a reentrant checkpoint, or a `detach`. A call is made
with all of them open, and `branches.py` then closes those that freeze no branch.
"""

import re
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from lightning_xai.core.model import branches, graphs
from lightning_xai.core.private import SET_GRAD_ENABLED, base_of, tree_map_only

IN_PLACE = re.compile(r".*[a-z]_|__(setitem|iadd|isub|imul)__")
DETACHES = (Tensor.detach, torch.detach, Tensor.detach_, torch.tensor, Tensor.data.__get__)  # type: ignore[attr-defined]
NEED_NO_GRAPH = (Tensor.numpy, Tensor.__array__, Tensor.__deepcopy__)
SET_FLAG = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


def blocks_gradients(error: RuntimeError) -> bool:
    """Whether the error comes from a model that runs, but that plain autograd cannot follow."""
    return "numpy()" in str(error) or "use_reentrant" in str(error)


def _detaches(func: Any, args: Any) -> bool:
    return func in DETACHES and bool(args) and isinstance(args[0], Tensor) and args[0].grad_fn is not None


class NoticeCuts(TorchFunctionMode):
    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        switched_off = (func is SET_GRAD_ENABLED and not args[0]) or torch.is_inference_mode_enabled()
        self.found |= switched_off or _detaches(func, args)
        return func(*args, **(kwargs or {}))


class OpenCuts(TorchFunctionMode):
    """Lets the gradients of one call through every cut."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._detaches: set[Any] = set()
        # The nodes made while the model had switched gradients off, and whether it has now.
        self._frozen: set[Node] = set()
        self._off = False
        # The tensors are held, so that no other takes one of their ids.
        self._own = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
        # What was made inside an autograd Function, each with a view of it.
        self._inside: dict[int, tuple[Tensor, Tensor]] = {}

    def reattached(self, tensor: Tensor) -> Tensor:
        """A reentrant checkpoint replaces its output's graph. A view that was taken before still has it."""
        if id(tensor) not in self._inside or "CheckpointFunction" not in type(tensor.grad_fn).__name__:
            return tensor
        _, view = self._inside[id(tensor)]
        # Copied once, since the model may go on to change it in place.
        self._inside[id(tensor)] = tensor, view if base_of(view) is None else view.clone()
        return self._inside[id(tensor)][1]

    def keep_branches_only(self, outputs: Tensor) -> None:
        if outputs.grad_fn:
            branches.close_others(outputs.grad_fn, self._detaches, self._frozen)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The switch is overruled, so gradients are off only in inference mode or in an autograd Function.
        inference = torch.is_inference_mode_enabled()
        in_function = not torch.is_grad_enabled() and not inference
        if func is SET_GRAD_ENABLED:
            self._off = not args[0] if torch.is_grad_enabled() else self._off
            return None
        with torch.inference_mode(False):
            args, kwargs = tree_map_only(Tensor, self.reattached, (args, kwargs or {}))
            # Only graphs that are made here are noted. An older one may wait for training's backward pass.
            earlier = {id(arg) for arg in args if isinstance(arg, Tensor) and arg.grad_fn}
            result = self._run(func, args, kwargs)
            for made in (*args[:1], *(result if isinstance(result, tuple) else [result])):
                if isinstance(made, Tensor) and made.grad_fn:
                    if id(made) not in earlier:
                        graphs.note(made)
                    if (self._off or inference) and (id(made) not in earlier or made is result):
                        self._frozen.add(made.grad_fn)
                    if in_function:
                        self._inside[id(made)] = made, made.view_as(made)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if _detaches(func, args):
            tensor = args[0].to(func(*args, **kwargs), copy=True) if func is torch.tensor else args[0]
            # A node of its own. That of a view would be replaced by the next operation in place.
            marked = tensor.add_(0) if func is Tensor.detach_ else tensor.clone()
            self._detaches.add(marked.grad_fn)
            return marked
        # The model expects a tensor with no graph here, and ours would raise.
        if func in NEED_NO_GRAPH:
            return func(args[0].detach(), *args[1:], **kwargs)
        if func in SET_FLAG and args[0].grad_fn:
            return args[0]
        # What the model does to its own weights and statistics must stay out of the graph.
        target = args[0] if args and IN_PLACE.fullmatch(getattr(func, "__name__", "")) else kwargs.get("out")
        own = isinstance(target, Tensor) and (id(target) in self._own or id(base_of(target)) in self._own)
        with torch.set_grad_enabled(not own):
            return func(*args, **kwargs)
