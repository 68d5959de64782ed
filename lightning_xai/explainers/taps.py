"""Reading a layer's output during one call."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

Order = Literal["channels_first", "channels_last", "tokens", "tokens_first", "channel_tokens"]


@dataclass(frozen=True)
class Layout:
    """How an activation lies over the image."""

    order: Order
    rows: int
    columns: int
    prefix: int = 0  # Class, distillation and register tokens.

    def grid(self, activation: Tensor) -> Tensor:
        """As (B, C, rows, columns)."""
        if self.order == "channels_first":
            return activation
        if self.order == "channels_last":
            return activation.permute(0, 3, 1, 2)
        axes = {"tokens": (0, 2, 1), "tokens_first": (1, 2, 0), "channel_tokens": (0, 1, 2)}[self.order]
        tokens = activation.permute(axes)[:, :, self.prefix :]
        if tokens.shape[2] != self.rows * self.columns:
            raise ValueError(
                f"These images give {tokens.shape[2]} patches where the clean ones give {self.rows} x {self.columns}. "
                "Resize every split to one size."
            )
        return tokens.unflatten(2, (self.rows, self.columns))


@dataclass(frozen=True)
class Layer:
    """One call of one module: a ReLU or a convolution may be called more than once."""

    name: str
    module: nn.Module
    call: int
    layout: Layout
    ends_in_convolution: bool = False

    def grid(self, activation: Tensor) -> Tensor:
        return self.layout.grid(activation)


@contextmanager
def watching(
    modules: Iterable[nn.Module], see: Callable[[nn.Module, int, Tensor], Tensor | None]
) -> Iterator[None]:
    """Call `see(module, call number, output)` on each output. What it returns, if anything, takes its place."""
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
    by_call = {(layer.module, layer.call): layer for layer in layers}
    activations: dict[Layer, Tensor] = {}

    def see(module: nn.Module, call: int, output: Tensor) -> Tensor | None:
        if (module, call) not in by_call:
            return None
        activations[by_call[module, call]], copy = keep(output)
        return copy

    with watching({module for module, _ in by_call}, see):
        yield activations
