"""Which samples are audited, in what order, and on which rank.

Samples are a prefix of one seeded order over all of a loader's samples. Ranks take neighbouring pairs of
that order in turn, so that results depend on neither the loader's batch size nor the number of ranks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils import data

from lightning_xai.core.inputs import Inputs
from lightning_xai.core.private import unsharded
from lightning_xai.core.seeding import derive, seed_globals
from lightning_xai.engine.ranks import Ranks

# From a loader's raw batch to its inputs, on the device, and its labels as they came.
ReadBatch = Callable[[Any], tuple[Inputs, Any]]


@dataclass
class Batch:
    inputs: Inputs
    labels: Any
    index: np.ndarray  # Into the dataset, or the stream.
    position: np.ndarray  # In the seeded order.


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
    cut_short = False

    def __len__(self) -> int:
        raise NotImplementedError

    def batches(self, positions: Sequence[np.ndarray], share: int = 1) -> Iterator[Batch]:
        """`share` is how many loaders are read side by side, and so split the workers."""
        raise NotImplementedError

    def first_raw(self, count: int) -> Any:
        """A batch as the loader gives it, of about `count` samples."""
        raise NotImplementedError

    def first(self, count: int) -> Batch:
        return next(self.batches([np.arange(min(count, len(self)))]))


def is_indexable(loader: Any) -> bool:
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return False
    # A loader with its own `__iter__` may change the batches, so it is read as it is.
    return loader.batch_sampler is not None and type(loader).__iter__ is data.DataLoader.__iter__


def _keys(sampler: Any) -> Sequence[Any]:
    """Every dataset key that a sampler can give, once."""
    if isinstance(sampler, data.DistributedSampler):
        sampler = unsharded(sampler)
    if isinstance(sampler, range):
        return sampler
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, data.WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    listed = sampler.indices if isinstance(sampler, data.SubsetRandomSampler) else sampler
    keys = list(dict.fromkeys(key.item() if hasattr(key, "item") else key for key in listed))
    return keys if hasattr(listed, "__getitem__") else sorted(keys)


class _Seeded(data.Dataset[Any]):
    """Gives a whole batch at a time. A random transform draws the same for a sample in any batch."""

    def __init__(self, loader: data.DataLoader[Any], seed: int) -> None:
        self.dataset, self.collate, self.seed = loader.dataset, loader.collate_fn, seed

    def __getitem__(self, keys: list[Any]) -> Any:
        if type(self.dataset) is data.TensorDataset and self.collate is data.default_collate:
            return [tensor[keys] for tensor in self.dataset.tensors]
        items = []
        for key in keys:
            seed_globals(self.seed, "load", key)
            items.append(self.dataset[key])
        return self.collate(items)


def _as_it_is(batch: Any) -> Any:
    return batch


class Indexed(Samples):
    """Reads a map-style dataset directly, so that only the chosen samples are decoded."""

    def __init__(self, loader: data.DataLoader[Any], read: ReadBatch, seed: int, salt: str) -> None:
        self.loader, self.read, self.seed = loader, read, seed
        batcher: Any = loader.batch_sampler
        seed_globals(seed, "sampler")
        if hasattr(batcher, "sampler"):
            self.keys = _keys(batcher.sampler)
        else:
            self.keys = sorted(_keys([key for keys in batcher for key in keys]))
        self.total = len(self.keys)
        self.order = np.argsort(priority(np.arange(self.total), seed, salt))

    def __len__(self) -> int:
        return self.total

    def first_raw(self, count: int) -> Any:
        return next(self._raw([np.arange(min(count, self.total))]))

    def _raw(self, positions: Sequence[np.ndarray], share: int = 1) -> Iterator[Any]:
        keys = [[self.keys[slot] for slot in self.order[batch]] for batch in positions]
        dataset = _Seeded(self.loader, self.seed)
        workers = min(self.loader.num_workers // share, len(keys) - 1)
        if workers < 1 and not (self.loader.worker_init_fn and self.loader.num_workers):
            return (dataset[batch] for batch in keys)
        same = {name: getattr(self.loader, name) for name in ("worker_init_fn", "multiprocessing_context")}
        options = {"collate_fn": _as_it_is, "num_workers": max(workers, 1), **same}
        return iter(data.DataLoader(dataset, batch_size=None, sampler=keys, **options))

    def batches(self, positions: Sequence[np.ndarray], share: int = 1) -> Iterator[Batch]:
        for position, raw in zip(positions, self._raw(positions, share), strict=True):
            inputs, labels = self.read(raw)
            if len(inputs) != len(position):
                raise ValueError(
                    f"The loader turned {len(position)} samples into {len(inputs)} inputs, so they cannot be "
                    "told apart. Pass its batches as a list, `list(loader)`, or a loader that gives one "
                    "input per sample."
                )
            slots = self.order[position]
            numbered = isinstance(self.keys[0], int)
            index = np.array([self.keys[slot] for slot in slots]) if numbered else slots
            yield Batch(inputs, labels, index, position)
