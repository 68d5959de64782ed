"""CIFAR-10 and its shifts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from lightning.pytorch.utilities import rank_zero_warn
from torchvision import transforms as T

from lightning_xai.core.shift import Shift
from lightning_xai.data.base import ShiftDataModule, corruption_shifts, split_rows
from lightning_xai.data.images import Images
from lightning_xai.data.sources import SIDE, CorruptedSource, Source, open_source
from lightning_xai.shifts.loaded import Novel, Paired

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
SIZES = {"train": 50_000, "test": 10_000}
NOVEL = ("cifar100", "svhn")


class CIFAR10DataModule(ShiftDataModule):
    """CIFAR-10, with corruptions as paired shifts and CIFAR-100 and SVHN as novel ones.

    Args:
        root: Holds torchvision's downloads, or the folders cifar10, cifar100 and svhn of Parquet files.
        download: Whether to fetch the official archives that are missing.
        corruptions: Conditions such as "gaussian_noise_3".
        ladder: All 15 corruptions at 5 severities, in place of `corruptions`.
        cifar10_c: The folder of the official CIFAR-10-C files. Testing then reads its corruptions from them.
        novel: The data sets of other classes to audit on.
        val_fraction: The share of the training set that is held out for validation.
        split_seed: Chooses the held-out rows, apart from the training seed.
        augment: Whether to train with crops, flips and RandAugment.
        batch_size: Images in a batch.
        num_workers: Loader processes. By default none on a CPU, and up to 12 for a GPU.
    """

    mean = (0.4914, 0.4822, 0.4465)
    std = (0.2470, 0.2435, 0.2616)

    def __init__(
        self,
        root: str = "data",
        download: bool = True,
        corruptions: Sequence[str] = ("gaussian_noise_3", "defocus_blur_3", "contrast_3"),
        ladder: bool = False,
        cifar10_c: str | None = None,
        novel: Sequence[Literal["cifar100", "svhn"]] = ("cifar100", "svhn"),
        val_fraction: float = 0.1,
        split_seed: int = 0,
        augment: bool = True,
        batch_size: int = 128,
        num_workers: int | None = None,
    ) -> None:
        super().__init__(batch_size, num_workers)
        if not set(novel) <= set(NOVEL):
            raise ValueError(f"`novel` takes a list from {list(NOVEL)}, not {novel!r}.")
        self.root, self.download = Path(root).expanduser(), download
        self.corruptions = corruption_shifts(corruptions, ladder)
        self.cifar10_c = Path(cifar10_c).expanduser() if cifar10_c else None
        self.novel = list(novel)
        self.val_fraction, self.split_seed = val_fraction, split_seed
        self.holdout = {"source": "cifar10", "val_fraction": val_fraction, "split_seed": split_seed}
        self.classes = list(CLASSES)
        plain = [T.ToTensor(), T.Normalize(self.mean, self.std)]
        varied = [T.RandomCrop(SIDE, padding=4), T.RandomHorizontalFlip(), T.RandAugment(num_ops=2)]
        self.transform = T.Compose(plain)
        self.train_transform = T.Compose(varied + plain) if augment else self.transform
        self._sources: dict[tuple[str, str], Source] = {}

    def prepare_data(self) -> None:
        # One process fetches what is missing, before the other ranks look for it.
        for name in ("cifar10", *self.novel):
            if self.download and not (self.root / name).is_dir():
                self._source(name, "test")

    def setup(self, stage: str | None = None) -> None:
        self.dataset("test" if stage == "test" else "val")
        _ = self.shifts  # Missing files are reported now, not after an epoch.

    def _source(self, name: str, split: str) -> Source:
        if (name, split) not in self._sources:
            source = open_source(self.root, name, split, self.download)
            if name == "cifar10" and not set(source.labels) <= set(range(len(CLASSES))):
                raise ValueError(f"{source.where} has labels outside 0 to 9, so it is not CIFAR-10.")
            if name == "cifar10" and len(source.labels) != SIZES[split]:
                rank_zero_warn(f"{source.where} holds {len(source.labels):,} images, not {SIZES[split]:,}.")
            self._sources[name, split] = source
        return self._sources[name, split]

    def dataset(self, split: str) -> Images:
        source = self._source("cifar10", "test" if split == "test" else "train")
        rows = list(range(len(source.labels)))
        if split != "test":
            rows = split_rows(len(rows), self.split_seed, val_fraction=self.val_fraction)[split == "val"]
        transform = self.train_transform if split == "train" else self.transform
        return Images(source, rows, [source.labels[row] for row in rows], transform)

    @property
    def shifts(self) -> dict[str, Shift]:
        # The official files are twins of the test set only.
        official = self.cifar10_c if self.audited_split == "test" else None
        shifts = self.official_corruptions(official) if official else dict(self.corruptions)
        for name in self.novel:
            source = self._source(name, "test")
            images = Images(source, range(len(source.labels)), source.labels, self.transform)
            shifts[name] = Novel(self.loader(images))
        return shifts

    def official_corruptions(self, folder: Path) -> dict[str, Shift]:
        """The chosen conditions from CIFAR-10-C's files, as twins of the test loader."""
        labels = self._source("cifar10", "test").labels
        shifts: dict[str, Shift] = {}
        for condition, corruption in self.corruptions.items():
            assert corruption.rung is not None
            name, severity = corruption.rung
            rows = range((severity - 1) * len(labels), severity * len(labels))
            images = Images(CorruptedSource(Path(folder), name, labels), rows, labels, self.transform)
            shifts[condition] = Paired(self.loader(images), rung=corruption.rung)
        return shifts
