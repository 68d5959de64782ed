"""A model's layers: how their outputs lie over the input, and reading them during one call."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.core.digests import NAMES
from lightning_xai.core.model.rows import without_copies
from lightning_xai.core.private import plain_name
from lightning_xai.metrics.maps import resize

Order = Literal["channels_first", "channels_last", "tokens", "tokens_first", "channel_tokens"]
Size = tuple[int, ...]

TOKEN_AXES = {"tokens": (0, 2, 1), "tokens_first": (1, 2, 0), "channel_tokens": (0, 1, 2)}


@dataclass(frozen=True)
class Layout:
    """The order of the axes, the grid, and how many class or register tokens lie before or after it."""

    order: Order
    rows: int
    columns: int
    prefix: int = 0
    suffix: int = 0

    @property
    def size(self) -> Size:
        return self.rows, self.columns

    @property
    def patches(self) -> slice:
        return slice(self.prefix, self.prefix + self.rows * self.columns)

    @property
    def tokens(self) -> int | None:
        """The length of the sequence, or None where rows and columns have axes of their own."""
        return self.patches.stop + self.suffix if self.order in TOKEN_AXES else None

    @property
    def channel_axis(self) -> int:
        return 1 if self.order in ("channels_first", "channel_tokens") else -1

    def halved(self) -> list["Layout"]:
        """What a step of stride 2 makes of it."""
        return [replace(self, rows=(self.rows + up) // 2, columns=(self.columns + up) // 2) for up in (1, 0)]

    def sequence(self, activation: Tensor) -> Tensor:
        """A view as (B, C, tokens)."""
        return activation.permute(TOKEN_AXES[self.order])

    def grid(self, activation: Tensor) -> Tensor:
        """A view as (B, C, rows, columns)."""
        if self.order in TOKEN_AXES:
            return self.sequence(activation)[:, :, self.patches].unflatten(2, self.size)
        return activation if self.order == "channels_first" else activation.permute(0, 3, 1, 2)


def check_size(images: Tensor, clean: Size) -> None:
    """A sequence of patches does not show its grid, so that is known only for images of the clean size."""
    if images.shape[2:] != clean:
        raise ValueError(
            f"These images are {tuple(images.shape[2:])} and the clean ones {clean}, so their patches lie "
            "differently. Resize every split to one size."
        )


@dataclass(frozen=True)
class Frame:
    """The part of the image that a grid covers, and which way up.

    Attributes:
        matrix: 3 x 2, by rows. It takes a pixel's (x, y, 1) to its place on the grid. Both run from -1 to 1.
    """

    matrix: tuple[float, ...] = (1, 0, 0, 1, 0, 0)

    def places(self, size: Size) -> Tensor:
        """(H, W, 2): where each pixel of an image lies on the grid."""
        theta = torch.tensor(self.matrix, dtype=torch.float64).view(1, 3, 2).mT
        return F.affine_grid(theta, [1, 1, *size], align_corners=False)[0]

    def enlarged(self, maps: Tensor, size: Size, clean: Size) -> Tensor:
        """Maps of the grid, laid over images of this size. What the model crops away is zero."""
        if self == WHOLE:
            return resize(maps, size)
        if size != clean and any(abs(entry) not in (0, 1) for entry in self.matrix):
            raise ValueError(
                f"The model crops its images, and these are {tuple(size)} where the clean ones are {clean}. "
                "Resize every split to one size."
            )
        places = self.places(size).to(maps.dtype).to(maps.device).expand(len(maps), -1, -1, -1)
        laid = F.grid_sample(maps, places, padding_mode="border", align_corners=False)
        return laid * (places.abs() <= 1).all(3)[:, None]


WHOLE = Frame()


@dataclass(frozen=True)
class Layer:
    """One call of one module: a ReLU or a convolution may be called more than once."""

    name: str
    module: nn.Module
    call: int
    layout: Layout
    ends_in_convolution: bool = False
    frame: Frame = WHOLE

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
        own, axis = without_copies(first)
        replaced = see(module, calls[module] - 1, own)
        if replaced is not None and own is not first:
            replaced = torch.cat([replaced, first.tensor_split([own.shape[axis]], axis)[1]], axis)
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


def find_module(model: nn.Module, layer: str | nn.Module) -> nn.Module:
    """A module given as itself, by its full name, or by an end of its name that no other shares."""
    modules = {plain_name(name): m for name, m in model.named_modules(remove_duplicate=False)}
    if isinstance(layer, nn.Module):
        if not any(module is layer for module in modules.values()):
            raise ValueError("The `layer` is not a part of the audited model. Give it by name.")
        NAMES[layer] = next(name for name, module in modules.items() if module is layer)
        return layer
    layer = plain_name(layer)
    matches = [layer] if layer in modules else [name for name in modules if name.endswith(f".{layer}")]
    if len(matches) != 1:
        choices = matches or [name for name in modules if name and name.count(".") < 2]
        raise ValueError(
            f"{layer!r} does not name one layer of the model. Choose from: {', '.join(choices[-40:])}."
        )
    return modules[matches[0]]
