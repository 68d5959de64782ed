"""A dataset over pictures, wherever they are stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch.utils.data import Dataset


@dataclass(eq=False, repr=False)
class Images(Dataset):
    """Decodes one picture at a time, so that start-up is quick and random access cheap.

    Attributes:
        read: Gives the picture for a key.
        keys: A row number or a path for each sample.
        labels: A label for each sample, or None for unlabelled pictures.
        transform: Turns a picture into the model's input.
    """

    read: Callable[[Any], Image.Image]
    keys: Sequence[Any]
    labels: Sequence[int] | None
    transform: Callable[[Image.Image], Any]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        inputs = self.transform(self.read(self.keys[index]))
        return (inputs,) if self.labels is None else (inputs, self.labels[index])
