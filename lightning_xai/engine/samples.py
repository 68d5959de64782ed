"""Which samples are audited, in what order, and on which rank.

Samples are a prefix of one seeded order over all of a loader's samples. Ranks take neighbouring pairs of
that order in turn, so that results depend on neither the loader's batch size nor the number of ranks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai.core.inputs import Inputs
from lightning_xai.core.seeding import derive
from lightning_xai.engine.ranks import Ranks

# From a loader's raw batch to its inputs, on the device, and its labels as they came.
ReadBatch = Callable[[Any], tuple[Inputs, Any]]
# Whether the model gives a batch the outputs that it gives the same samples one by one.
SameOutputs = Callable[[Inputs, list[Inputs]], bool]
# The samples on which padding and a collate function are tried.
TRIAL = 16


@dataclass
class Batch:
    """Samples of one shape."""

    inputs: Inputs
    labels: Any
    index: np.ndarray  # Into the dataset, or the stream.
    position: np.ndarray  # In the seeded order.

    def __getitem__(self, rows: Any) -> "Batch":
        """A copy of some rows. A view would keep the whole batch alive."""
        at = torch.as_tensor(rows)
        labels = self.labels[at] if isinstance(self.labels, Tensor) else self.labels
        return Batch(self.inputs[at], labels, self.index[rows], self.position[rows])

    def to(self, device: torch.device) -> "Batch":
        labels = self.labels.to(device) if isinstance(self.labels, Tensor) else self.labels
        return Batch(self.inputs.to(device), labels, self.index, self.position)

    @staticmethod
    def join(parts: Sequence["Batch"], model: nn.Module) -> "Batch":
        labels = [part.labels for part in parts]
        return Batch(
            Inputs.join([part.inputs for part in parts], model),
            torch.cat(labels) if isinstance(labels[0], Tensor) else labels[0],
            np.concatenate([part.index for part in parts]),
            np.concatenate([part.position for part in parts]),
        )


def priority(slots: np.ndarray, seed: int, salt: str) -> np.ndarray:
    """A seeded hash (SplitMix64), so that a stream can be ordered before its length is known."""
    start = np.uint64(derive(seed, salt))
    mixed = (slots.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + start
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def shard(count: int, size: int, ranks: Ranks) -> list[np.ndarray]:
    """This rank's positions below `count`, in batches of an even `size`."""
    positions = np.arange(count)
    mine = positions[positions // 2 % ranks.size == ranks.rank]
    return [mine[start : start + size] for start in range(0, len(mine), size)]


class Samples:
    """A loader's samples in the seeded order. `total` counts them all, and `len` those within reach."""

    total: int
    model: nn.Module
    cut_short = False
    # Whether texts with an attention mask may be padded to one length. `check` settles it.
    pads = True

    def __len__(self) -> int:
        raise NotImplementedError

    def batches(self, positions: Sequence[np.ndarray], share: int = 1) -> Iterator[list[Batch]]:
        """For each array of positions, its samples in as few batches as their shapes allow.

        `share` is how many loaders are read side by side, and so split the workers.
        """
        raise NotImplementedError

    def first_raw(self, count: int) -> Any:
        """A batch as the loader gives it, of at most about `count` samples."""
        raise NotImplementedError

    def _first(self, count: int) -> list[Batch]:
        return next(self.batches([np.arange(min(count, len(self)))]))

    def first(self, count: int) -> Batch:
        """Those of the first samples that have the commonest shape."""
        return max(self._first(count), key=lambda batch: len(batch.inputs))

    def check(self, same_outputs: SameOutputs) -> None:
        """From now on, put samples together only in ways that leave the model's outputs as they are."""
        self.pads = False
        groups = sorted(self._first(4 * TRIAL), key=lambda batch: batch.inputs.values[0].numel())
        if len(groups) > 1 and _has_mask(groups[0]):
            # The shortest gain the most padding, beside the longest.
            tried = [group.inputs[:1] for group in (*groups[:-1][:3], groups[-1])]
            self.pads = same_outputs(Inputs.join(tried, self.model), tried)

    def _grouped(self, singles: Iterable[Batch]) -> list[Batch]:
        groups: defaultdict[object, list[Batch]] = defaultdict(list)
        for one in singles:
            groups[None if self.pads and _has_mask(one) else one.inputs.shapes].append(one)
        return [Batch.join(group, self.model) for group in groups.values()]


def _has_mask(batch: Batch) -> bool:
    ids = batch.inputs.values
    return ids.ndim == 2 and not ids.is_floating_point() and "attention_mask" in batch.inputs.tensors
