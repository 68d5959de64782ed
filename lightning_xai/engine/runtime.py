"""Where a pass runs: in a Trainer, or by itself."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_xai.core.private import stand_in_trainer
from lightning_xai.detect.adapter import Adapter
from lightning_xai.engine.progress import Bar, hidden
from lightning_xai.engine.ranks import Ranks


@dataclass
class Runtime:
    """The device, the ranks and the limits under which a pass runs.

    Attributes:
        transfer: Takes a batch and its loader to what a validation step would be given.
        training: Whether the weights are still changing.
        rehearsal: Whether only to try every setting on a few samples. The report then holds only notes.
        most_samples: A cap on every audit, for a quick trial run.
        settle: Adds to an adapter what the validation step has shown. It is also given the audit's own data.
        most_batches: How far validation reads a stream, which may never end.
    """

    device: torch.device
    transfer: Callable[[Any, Any], Any] | None = None
    datamodule: Any = None
    precision: str | None = None
    ranks: Ranks = field(default_factory=Ranks)
    progress: Bar = hidden
    training: bool = False
    rehearsal: bool = False
    most_samples: int | None = None
    most_batches: int | None = None
    train_loader: Callable[[], Any] | None = None
    settle: Callable[[Adapter, Any], Adapter] = lambda stated, data: stated
    about: dict[str, Any] = field(default_factory=dict)


TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def transfer_hooks(
    model: nn.Module, datamodule: Any, device: torch.device, loaders: list[Any]
) -> Callable[[Any, Any], Any] | None:
    """Lightning's batch hooks, where the user has written any: some normalise there."""
    owners = [next((o for o in (datamodule, model) if _overrides(o, hook)), None) for hook in TRANSFER_HOOKS]
    if all(owner is None for owner in owners):
        return None
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)

    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

    def transfer(batch: Any, loader: Any) -> Any:
        before, move, after = (model if owner is None else owner for owner in owners)
        number = next((i for i, known in enumerate(loaders) if known is loader), 0)
        # Copied, since a hook may work in place on a batch that the user keeps.
        batch = apply_to_collection(batch, Tensor, copy, allow_frozen=True)
        with stand_in_trainer(model):
            batch = before.on_before_batch_transfer(batch, number)  # type: ignore[operator]
            batch = move.transfer_batch_to_device(batch, device, number)  # type: ignore[operator]
            return after.on_after_batch_transfer(batch, number)  # type: ignore[operator]

    return transfer


def _overrides(owner: Any, hook: str) -> bool:
    method = getattr(owner, hook, None)
    return method is not None and not getattr(method, "__qualname__", "").startswith("DataHooks.")
