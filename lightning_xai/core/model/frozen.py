"""Gradients through the parts of a model that it freezes.

A *cut* stops gradients: `no_grad`, `inference_mode`, a reentrant checkpoint, or a `detach`. One that freezes
a branch must be opened, or maps would miss that branch. One that makes a straight-through estimator, as in
`x + (x.round() - x).detach()`, must stay closed. The model's measured response tells them apart.
"""

import re
from collections.abc import Callable, Collection
from itertools import chain, combinations, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_xai.core.model import graphs, modes
from lightning_xai.core.model.isolation import is_out_of_memory
from lightning_xai.core.private import SET_GRAD_ENABLED, base_of, tree_map_only

IN_PLACE = re.compile(r".*[a-z]_|__(setitem|iadd|isub|imul)__")
DETACHES = (Tensor.detach, torch.detach, Tensor.detach_, torch.tensor, Tensor.data.__get__)  # type: ignore[attr-defined]
NEED_NO_GRAPH = (Tensor.numpy, Tensor.__array__, Tensor.__deepcopy__)
SET_FLAG = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
# Cuts are opened by kind. This is one kind, and a detach's kind is the operation that made its tensor.
NO_GRAD = "no_grad"
MOST_CHOICES = 16
PATH_STEPS = 8


def blocks_gradients(error: RuntimeError) -> bool:
    """Whether the error comes from a model that runs, but that plain autograd cannot follow."""
    return "numpy()" in str(error) or "use_reentrant" in str(error)


def _cut(func: Any, args: Any) -> str | None:
    """The kind of cut that an operation makes, if any."""
    if func in DETACHES and args and isinstance(args[0], Tensor) and args[0].grad_fn:
        return args[0].grad_fn.name()
    switched_off = (func is SET_GRAD_ENABLED and not args[0]) or torch.is_inference_mode_enabled()
    return NO_GRAD if switched_off else None


class NoticeCuts(TorchFunctionMode):
    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= _cut(func, args) is not None
        return func(*args, **(kwargs or {}))


class OpenCuts(TorchFunctionMode):
    """For one call, lets gradients through every cut but those of the `closed` kinds."""

    def __init__(self, model: nn.Module, closed: Collection[str] = ()) -> None:
        super().__init__()
        self.closed, self.kinds = closed, set[str]()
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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kind := _cut(func, args):
            self.kinds.add(kind)
        off = not torch.is_grad_enabled()
        if kind in self.closed or (NO_GRAD in self.closed and (off or func is SET_GRAD_ENABLED)):
            return func(*args, **(kwargs or {}))
        if func is SET_GRAD_ENABLED:
            return None
        in_function = off and not torch.is_inference_mode_enabled()
        with torch.inference_mode(False):
            args, kwargs = tree_map_only(Tensor, self.reattached, (args, kwargs or {}))
            # A graph that a tensor came with may be waiting for the training step's backward pass.
            earlier = {id(arg) for arg in args if isinstance(arg, Tensor) and arg.grad_fn}
            result = self._run(func, args, kwargs)
            for made in (*args[:1], *(result if isinstance(result, tuple) else [result])):
                if isinstance(made, Tensor) and made.grad_fn:
                    if id(made) not in earlier:
                        graphs.note(made)
                    if in_function:
                        self._inside[id(made)] = made, made.view_as(made)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if _cut(func, args):
            tensor = args[0].to(func(*args, **kwargs), copy=True) if func is torch.tensor else args[0]
            return tensor if func is Tensor.detach_ else tensor.view_as(tensor)
        # The model takes these tensors to have no graph.
        if func in NEED_NO_GRAPH:
            return func(args[0].detach(), *args[1:], **kwargs)
        if func in SET_FLAG and args[0].grad_fn:
            return args[0]
        # What the model does to its own weights and statistics must stay out of the graph.
        target = args[0] if args and IN_PLACE.fullmatch(getattr(func, "__name__", "")) else kwargs.get("out")
        own = isinstance(target, Tensor) and (id(target) in self._own or id(base_of(target)) in self._own)
        with torch.set_grad_enabled(not own):
            return func(*args, **kwargs)


def cuts_to_keep(
    model: nn.Module, call: Callable[[Tensor, OpenCuts | None], Tensor], leaf: Tensor
) -> frozenset[str] | None:
    """The kinds of cut to leave closed so that gradients follow the response. None means plain autograd."""
    kinds: set[str] = set()

    def slope(point: Tensor, closed: frozenset[str] | None) -> Tensor:
        cuts, point = None if closed is None else OpenCuts(model, closed), point.clone().requires_grad_()
        try:
            with graphs.dropping_graphs(model), torch.enable_grad(), modes.save_copies():
                return torch.autograd.grad(_mixed(call(point, cuts)).sum(), point)[0].nan_to_num(0, 0, 0)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return torch.zeros_like(leaf)
        finally:
            kinds.update(cuts.kinds if cuts else ())

    def follows_better(first: frozenset[str] | None, second: frozenset[str] | None) -> bool:
        """Walks the way that the two gradients differ, far enough to cross an estimator's steps."""
        gap = (slopes[first] - slopes[second]).reshape(len(leaf), -1)
        way = (gap / gap.square().mean(1, keepdim=True).sqrt()).nan_to_num().clamp(-1, 1).view_as(leaf)
        span = way * (leaf.std(0) if len(leaf) > 1 else leaf.std(correction=0))
        with torch.no_grad():
            change = _mixed(call(leaf + span / 2, None)) - _mixed(call(leaf - span / 2, None))
        points = [leaf + span * ((step + 0.5) / PATH_STEPS - 0.5) for step in range(PATH_STEPS)]
        means = (torch.stack([slope(point, one) for point in points]).mean(0) for one in (first, second))
        a, b = (((mean * span).reshape(len(leaf), -1).sum(1) - change).norm() for mean in means)
        # Where the response cannot tell, a branch adds to the gradient and an opened estimator takes from it.
        return bool(a < b if min(a, b) < 0.7 * max(a, b) else slopes[first].norm() > slopes[second].norm())

    slopes = {closed: slope(leaf, closed) for closed in (None, frozenset[str]())}
    subsets = (frozenset(part) for size in range(len(kinds)) for part in combinations(sorted(kinds), size))
    best = None
    # Those that open least come first, and win a tie.
    for closed in reversed(list(islice(subsets, MOST_CHOICES))):
        slopes[closed] = found = slope(leaf, closed) if closed else slopes[closed]
        differs = found.any() and (found - slopes[best]).norm() > 1e-5 * found.norm()
        if differs and (not slopes[best].any() or follows_better(closed, best)):
            best = closed
    return best


def _mixed(outputs: Tensor) -> Tensor:
    """One number for each sample that depends on all of its outputs, also where they sum to 1."""
    rows = outputs.flatten(1).nan_to_num(0, 0, 0)
    return rows @ torch.arange(1, rows.shape[1] + 1).cos().to(rows)
