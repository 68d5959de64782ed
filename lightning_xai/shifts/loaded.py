"""Shifts that are read from a loader."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from lightning_xai.core.shift import Shift


class Loaded(Shift):
    """The base of the three kinds. A bare loader is given this class, and its labels are not used."""

    labelled = False

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = check_loader(f"`{type(self).__name__}`", loader)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Loaded) and type(other) is type(self) and other.loader is self.loader

    def __hash__(self) -> int:
        return id(self.loader)

    def describe(self) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return "Undeclared" if type(self) is Loaded else type(self).__name__


class Paired(Loaded):
    """A loader with a twin of each clean sample, in the same order."""

    paired = True
    labelled = True

    def __init__(self, loader: Iterable[Any], rung: tuple[str, int] | None = None) -> None:
        super().__init__(loader)
        self.rung = rung


class Unpaired(Loaded):
    """Other samples of the model's classes, with or without labels."""

    labelled = True


class Novel(Loaded):
    """Samples of classes that the model does not have, so that every prediction is wrong."""

    novel = True


def check_loader(owner: str, loader: Any) -> Iterable[Any]:
    unbatched = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
    if unbatched or isinstance(loader, str | Tensor | dict) or not isinstance(loader, Iterable):
        raise TypeError(
            f"{owner} takes a DataLoader or another iterable of batches, not {type(loader).__name__}."
            + (" Wrap the dataset: `DataLoader(dataset, batch_size=64)`." if unbatched else "")
        )
    return loader
