"""CIFAR-10, CIFAR-100, SVHN and CIFAR-10-C, in the forms that they are published in."""

import io
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from torchvision import datasets

SIDE = 32
SEVERITIES = 5
# The image and label columns of the Hugging Face hub's copies.
COLUMNS = {"cifar10": ("img", "label"), "cifar100": ("img", "fine_label"), "svhn": ("image", "label")}


class ParquetSource:
    """A split's `<split>*.parquet` files in a folder."""

    def __init__(self, folder: Path, split: str) -> None:
        self.where = folder.absolute() / f"{split}*.parquet"
        files = sorted(folder.rglob(f"{split}*.parquet"))
        if not files:
            raise FileNotFoundError(
                f"No file matches {self.where}. Put the Parquet files there, or remove the folder "
                f"{folder.name!r} to use the official download."
            )
        table = pa.concat_tables([self._table(file, COLUMNS[folder.name]) for file in files])
        self.encoded = table.column(0).combine_chunks().field("bytes")
        self.labels: list[int] = table.column(1).to_pylist()

    @staticmethod
    def _table(file: Path, columns: tuple[str, str]) -> pa.Table:
        try:
            table = pq.ParquetFile(file).read(columns=columns)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(
                f"{file.absolute()} is truncated or damaged ({error}). Copy it again."
            ) from error
        if tuple(table.column_names) != columns or not pa.types.is_struct(table.column(0).type):
            raise ValueError(
                f"{file.absolute()} needs the columns {columns[0]!r} (a struct with the encoded `bytes`) "
                f"and {columns[1]!r}, as in the Hugging Face hub's copy."
            )
        if not len(table):
            raise ValueError(f"{file.absolute()} has no rows. Copy it again.")
        return table

    def __call__(self, row: int) -> Image.Image:
        try:
            return Image.open(io.BytesIO(self.encoded[row].as_py())).convert("RGB")
        except OSError as error:
            raise ValueError(f"Row {row} of {self.where} is not a picture. Copy the files again.") from error


class OfficialSource:
    """A split of the authors' own archive, through torchvision."""

    def __init__(self, root: Path, name: str, split: str, download: bool) -> None:
        self.where = root.absolute()
        make = {
            "cifar10": partial(datasets.CIFAR10, train=split == "train"),
            "cifar100": partial(datasets.CIFAR100, train=split == "train"),
            "svhn": partial(datasets.SVHN, split=split),
        }[name]
        try:
            self.dataset = make(root, download=download)
        except (RuntimeError, OSError, EOFError) as error:
            cause = f"the download failed ({error})" if download else "download is off"
            way_out = "" if name == "cifar10" else f", or take {name!r} out of `novel`"
            raise FileNotFoundError(
                f"Found neither Parquet files in {self.where / name} nor a whole official copy of {name} "
                f"in {self.where}, and {cause}. Point `root` at the data, or run online with "
                f"download=True{way_out}."
            ) from error
        self.labels = [int(y) for y in (self.dataset.labels if name == "svhn" else self.dataset.targets)]

    def __call__(self, row: int) -> Image.Image:
        return self.dataset[row][0]


Source = ParquetSource | OfficialSource


def open_source(root: Path, name: str, split: str, download: bool) -> Source:
    """Parquet files where `root/name` is a folder, else the official archive."""
    if (root / name).is_dir():
        return ParquetSource(root / name, split)
    return OfficialSource(root, name, split, download)


def _mapped(file: Path) -> np.ndarray:
    if not file.is_file():
        raise FileNotFoundError(
            f"No file {file.absolute()}. Point `cifar10_c` at the unpacked CIFAR-10-C archive."
        )
    try:
        return np.load(file, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{file.absolute()} is truncated or damaged. Unpack CIFAR-10-C again.") from error


class CorruptedSource:
    """One CIFAR-10-C file, memory-mapped: the test set five times over, from severity 1 to 5."""

    def __init__(self, folder: Path, name: str, test_labels: list[int]) -> None:
        self.file = folder / f"{name}.npy"
        shape = (SEVERITIES * len(test_labels), SIDE, SIDE, 3)
        if self.pixels.shape != shape or self.pixels.dtype != np.uint8:
            raise ValueError(
                f"{self.file.absolute()} holds {self.pixels.dtype} {self.pixels.shape}, not uint8 {shape}, "
                "so it does not line up with the test set. Use the official files and the whole test set."
            )
        if not np.array_equal(_mapped(folder / "labels.npy"), np.tile(test_labels, SEVERITIES)):
            raise ValueError(
                f"The labels in {folder.absolute() / 'labels.npy'} do not line up with the test set's. "
                "CIFAR-10-C needs the test set in its official order: use the official download."
            )

    @cached_property
    def pixels(self) -> np.ndarray:
        return _mapped(self.file)

    def __getstate__(self) -> dict[str, Any]:
        return {"file": self.file}  # Pickling the map would copy the whole file to each worker.

    def __call__(self, row: int) -> Image.Image:
        return Image.fromarray(self.pixels[row])
