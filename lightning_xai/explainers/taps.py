"""Reading a layer's output during one call."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.explainers.layouts import Layout


@dataclass(frozen=True)
class Layer:
    """One call of one module: a ReLU or a convolution may be called more than once."""

    name: str
    module: nn.Module
    call: int
    layout: Layout
    ends_in_convolution: bool = False

    def grid(self, activation: Tensor) -> Tensor:
        """A view as (B, C, rows, columns)."""
        return self.layout.grid(activation)


@contextmanager
def watching(
    modules: Iterable[nn.Module], see: Callable[[nn.Module, int, Tensor], Tensor | None]
) -> Iterator[None]:
    """Call `see(module, call number, output)` on each output. What it returns, if anything, replaces it."""
    calls: Counter[nn.Module] = Counter()

    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        calls[module] += 1
        first = output[0] if type(output) is tuple and output else output
        if not isinstance(first, Tensor) or not first.is_floating_point():
            return None
        replaced = see(module, calls[module] - 1, first)
        return replaced if replaced is None or first is output else (replaced, *output[1:])

    with ExitStack() as stack:
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(hook))
        yield


def keep(output: Tensor) -> tuple[Tensor, Tensor]:
    """The tensor to keep, and a copy for the model to go on with, which it may overwrite in place."""
    kept = output if output.requires_grad else output.detach().requires_grad_()
    with torch.enable_grad():
        return kept, kept.clone()


@contextmanager
def tapped(layers: Iterable[Layer]) -> Iterator[dict[Layer, Tensor]]:
    """The layers' outputs during one call of the model, each ready to take a gradient."""
    by_call = {(layer.module, layer.call): layer for layer in layers}
    activations: dict[Layer, Tensor] = {}

    def see(module: nn.Module, call: int, output: Tensor) -> Tensor | None:
        if (module, call) not in by_call:
            return None
        activations[by_call[module, call]], copy = keep(output)
        return copy

    with watching({module for module, _ in by_call}, see):
        yield activations


def plain_name(name: str) -> str:
    """The same whether or not the model is compiled."""
    return name.replace("_orig_mod.", "")


def find_module(model: nn.Module, layer: str | nn.Module) -> nn.Module:
    """A module given as itself, by its full name, or by an end of its name that no other shares."""
    modules = {plain_name(name): m for name, m in model.named_modules(remove_duplicate=False)}
    if isinstance(layer, nn.Module):
        if not any(module is layer for module in modules.values()):
            raise ValueError("The `layer` is not a part of the audited model. Give it by name.")
        return layer
    layer = plain_name(layer)
    matches = [layer] if layer in modules else [name for name in modules if name.endswith(f".{layer}")]
    if len(matches) != 1:
        choices = matches or [name for name in modules if name and name.count(".") < 2]
        raise ValueError(
            f"{layer!r} does not name one layer of the model. Choose from: {', '.join(choices[-40:])}."
        )
    return modules[matches[0]]
