"""Batches that are filled up with copies for a model that needs more rows, and comparing rows of outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

# Outputs below this are masked classes, which say nothing of the others' scale.
MASKED = -1e4

_filled: ContextVar[tuple[int, int]] = ContextVar("filled", default=(1, 1))


@contextmanager
def filled(count: int, size: int) -> Iterator[None]:
    """While the model runs on `size` rows, of which only the first `count` were asked for."""
    token = _filled.set((count, size))
    try:
        yield
    finally:
        _filled.reset(token)


def without_copies(activation: Tensor) -> tuple[Tensor, int]:
    """The rows that were asked for, and the axis that holds them. Sequences may have it second."""
    count, size = _filled.get()
    axes = activation.shape[: 2 if activation.ndim == 3 else 1]
    if count == size or size not in axes:
        return activation, 0
    return activation.narrow(axis := axes.index(size), 0, count), axis


def alike(found: Tensor, wanted: Tensor, among: Tensor | None = None, slack: float = 0.01) -> bool:
    """Whether outputs agree, to within rounding and a small share of how far those `among` lie apart."""
    among = wanted if among is None else among
    usual = among.where(among.isfinite() & (among > MASKED), torch.nan)
    spread, size = (one.abs().nanmean().nan_to_num() for one in (usual - usual.roll(1, 0), usual))
    return found.shape == wanted.shape and torch.allclose(
        found, wanted, rtol=1e-4, atol=float(slack * spread + 1e-5 * size), equal_nan=True
    )
