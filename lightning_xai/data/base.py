"""What the datamodules share."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_warn, suggested_max_num_workers
from torch.utils.data import DataLoader, Dataset

from lightning_xai.core.shift import Shift
from lightning_xai.shifts.pixel import Corruption, corruption_ladder

MAX_WORKERS = 12


class ShiftDataModule(LightningDataModule):
    """Makes loaders for the splits "train", "val" and "test" from a subclass's `dataset`."""

    def __init__(self, batch_size: int, num_workers: int | None) -> None:
        super().__init__()
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
        self.batch_size = batch_size
        self.num_workers = num_workers
        # What decides the held-out samples: the data's `source`, and the settings that divide it.
        self.holdout: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"holdout": self.holdout}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        trained = state_dict["holdout"]
        if trained.get("source") == self.holdout.get("source") and trained != self.holdout:
            rank_zero_warn(
                f"The checkpoint was trained with {trained}, but the data now has {self.holdout}. Held-out "
                "scores may include training samples: give the data the settings of the training run."
            )

    def dataset(self, split: str) -> Dataset:
        raise NotImplementedError

    @property
    def audited_split(self) -> str:
        """The clean split that the shifts stand beside."""
        return "test" if self.trainer is not None and self.trainer.testing else "val"

    def loader(self, dataset: Dataset, training: bool = False) -> DataLoader:
        workers = self.num_workers
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        if workers is None:
            # On a CPU the model needs the cores more than the loader does.
            devices = self.trainer.num_devices if self.trainer else 1
            workers = min(MAX_WORKERS, suggested_max_num_workers(devices)) if on_gpu else 0
        return DataLoader(
            dataset,
            self.batch_size,
            shuffle=training,
            # BatchNorm cannot train on a last batch of one.
            drop_last=training and len(dataset) % self.batch_size == 1,  # type: ignore[arg-type]
            num_workers=workers,
            persistent_workers=training and workers > 0,
            pin_memory=on_gpu,
        )

    def train_dataloader(self) -> DataLoader:
        return self.loader(self.dataset("train"), training=True)

    def val_dataloader(self) -> DataLoader:
        return self.loader(self.dataset("val"))

    def test_dataloader(self) -> DataLoader:
        return self.loader(self.dataset("test"))


def corruption_shifts(conditions: Sequence[str], ladder: bool = False) -> dict[str, Shift]:
    """Shifts for conditions such as "gaussian_noise_3", or the whole ladder."""
    if ladder:
        return dict(corruption_ladder())
    shifts: dict[str, Shift] = {}
    for condition in conditions:
        name, _, severity = condition.rpartition("_")
        if not severity.isdigit():
            raise ValueError(f"{condition!r} needs a severity from 1 to 5, as in 'gaussian_noise_3'.")
        shifts[condition] = Corruption(name, int(severity))
    return shifts


def split_rows(count: int, seed: int, **fractions: float) -> list[list[int]]:
    """Disjoint row numbers: the rows left to train on, then a seeded share for each named fraction."""
    for name, fraction in fractions.items():
        if not 0 < fraction < 1:
            raise ValueError(f"{name} must lie between 0 and 1, not {fraction}.")
    sizes = [max(1, round(count * fraction)) for fraction in fractions.values()]
    if count - sum(sizes) < 2:
        raise ValueError(
            f"{count} rows leave too few to train on. Add rows, or lower {' or '.join(fractions)}."
        )
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return [sorted(part.tolist()) for part in order.split([count - sum(sizes), *sizes])]
