"""Handwritten digits that ship with scikit-learn, for the demo."""

from collections.abc import Sequence

import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from lightning_xai.core.shift import Shift
from lightning_xai.data.base import ShiftDataModule, corruption_shifts, split_rows
from lightning_xai.shifts.loaded import Novel

SIDE = 32  # The size that the corruptions' constants were chosen for.
KNOWN = 7


class DigitsDataModule(ShiftDataModule):
    """The digits 0 to 6 as 32-pixel grey images in [0, 1], with 7, 8 and 9 as a novel shift.

    Args:
        corruptions: Conditions such as "gaussian_noise_3".
        split_seed: Chooses the fifth of the images for validation and the fifth for testing.
        batch_size: Images in a batch.
    """

    def __init__(
        self,
        corruptions: Sequence[str] = ("gaussian_noise_3", "contrast_2"),
        split_seed: int = 0,
        batch_size: int = 32,
    ) -> None:
        from sklearn.datasets import load_digits  # Slow to import, and no other data needs it.

        super().__init__(batch_size, num_workers=0)
        self.corruptions = corruption_shifts(corruptions)
        self.holdout = {"source": "digits", "split_seed": split_seed}
        self.classes = [str(digit) for digit in range(KNOWN)]
        digits = load_digits()
        small = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
        self._images = F.interpolate(small, size=SIDE, mode="bicubic").clamp(0, 1)
        self._labels = torch.tensor(digits.target, dtype=torch.long)
        known = (self._labels < KNOWN).nonzero()[:, 0]
        parts = split_rows(len(known), split_seed, val=0.2, test=0.2)
        self._rows = {split: known[rows] for split, rows in zip(("train", "val", "test"), parts, strict=True)}
        self._rows["novel"] = (self._labels >= KNOWN).nonzero()[:, 0]

    def dataset(self, split: str) -> TensorDataset:
        return TensorDataset(self._images[self._rows[split]], self._labels[self._rows[split]])

    @property
    def shifts(self) -> dict[str, Shift]:
        return {**self.corruptions, "unseen_digits": Novel(self.loader(self.dataset("novel")))}
