"""A corruption's function together with its published constants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

SMALL_SIDE = 64


@dataclass(frozen=True)
class Recipe:
    """``apply(images, draws, *settings)`` may overwrite ``images``; its caller clips and truncates."""

    apply: Callable[..., Tensor]
    cifar: Sequence[Any]
    imagenet: Sequence[Any]
    needs_colour: bool

    def settings(self, severity: int, height: int, width: int) -> tuple[Any, ...]:
        row = (self.cifar if min(height, width) <= SMALL_SIDE else self.imagenet)[severity - 1]
        return row if isinstance(row, tuple) else (row,)


def recipe(
    cifar: Sequence[Any], imagenet: Sequence[Any], needs_colour: bool = False
) -> Callable[[Callable[..., Tensor]], Recipe]:
    """Attach the arguments for severities 1 to 5, from CIFAR-10-C and from ImageNet-C."""
    return lambda apply: Recipe(apply, cifar, imagenet, needs_colour)
