"""Loaders of map-style datasets, of which only the chosen samples are read."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data

from lightning_xai.core.inputs import Inputs
from lightning_xai.core.private import unsharded
from lightning_xai.core.seeding import OwnGenerators
from lightning_xai.engine.samples import TRIAL, Batch, ReadBatch, SameOutputs, Samples, priority


def is_indexable(loader: Any) -> bool:
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return False
    # A loader with its own `__iter__` may change the batches, so it is read as it is.
    return loader.batch_sampler is not None and type(loader).__iter__ is data.DataLoader.__iter__


def check_numbering(split: str, loader: Any, clean_loader: Any) -> None:
    """An ImageFolder numbers its own folders, so one that lacks a class gives later ones other numbers."""

    def numbering(loader: Any) -> dict[str, int]:
        dataset = getattr(loader, "dataset", None)
        while isinstance(dataset, data.Subset):
            dataset = dataset.dataset
        return {} if getattr(dataset, "target_transform", None) else getattr(dataset, "class_to_idx", {})

    clean = numbering(clean_loader)
    own = numbering(loader)
    for name, number in own.items():
        if clean.get(name, number) != number:
            # A class that the model lacks has no clean number, and -1 leaves its labels out.
            known = own.keys() <= clean.keys()
            lookup = "[shifted.classes[n]]" if known else ".get(shifted.classes[n], -1)"
            raise ValueError(
                f"The class {name!r} is number {number} in {split!r} and {clean[name]} in the clean data. "
                "Give the shifted dataset the clean numbers: "
                f"`shifted.target_transform = lambda n: clean.class_to_idx{lookup}`. "
                "Of a `Subset`, take its `.dataset`."
            )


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
    # A copy, since a sampler may count its epochs.
    listed = sampler.indices if isinstance(sampler, data.SubsetRandomSampler) else copy.copy(sampler)
    keys = list(dict.fromkeys(map(_plain, listed)))
    return keys if hasattr(listed, "__getitem__") else sorted(keys)


def _plain(key: Any) -> Any:
    return key.item() if hasattr(key, "item") else key


class _Request(NamedTuple):
    """Keys to collate together. With `apart`, each is also collated by itself."""

    keys: list[Any]
    apart: bool = False


class _Collated(data.Dataset[Any]):
    """Answers a list of requests at a time. A random transform draws the same for a sample in any batch."""

    def __init__(self, loader: data.DataLoader[Any], generators: OwnGenerators, seed: int) -> None:
        self.dataset: Any = loader.dataset
        self.collate = loader.collate_fn
        self.generators, self.seed = generators, seed
        self.sliced = type(self.dataset) is data.TensorDataset and self.collate is data.default_collate

    def __getitem__(self, requests: list[_Request]) -> list[list[Any]]:
        with self.generators.kept():
            return [self._answer(*request) for request in requests]

    def _answer(self, keys: list[Any], apart: bool) -> list[Any]:
        if self.sliced:
            return [[tensor[keys] for tensor in self.dataset.tensors]]
        items = []
        for key in keys:
            self.generators.seed(self.seed, "load", key)
            items.append(self.dataset[key])
        # Copies, since a collate function may pop from its items.
        singles = [self.collate([copy.copy(item)]) for item in items] if apart else []
        return [self.collate(items), *singles]


def _as_it_is(batch: Any) -> Any:
    return batch


class Indexed(Samples):
    """Collates the chosen samples together, or takes each from its own batch where that matters."""

    def __init__(
        self, loader: data.DataLoader[Any], read: ReadBatch, seed: int, salt: str, model: nn.Module
    ) -> None:
        self.loader, self.read, self.model = loader, read, model
        batcher: Any = loader.batch_sampler
        generators = OwnGenerators(batcher, loader.dataset, loader.collate_fn)
        self._collated, self._listed = _Collated(loader, generators, seed), dict[Any, list[Any]]()
        with generators.kept():
            generators.seed(seed, "sampler")
            self._size = batcher.batch_size if type(batcher) is data.BatchSampler else 0
            if self._size:
                self.keys = _keys(batcher.sampler)
            else:
                listed = (list(map(_plain, keys)) for keys in copy.copy(batcher))
                self._listed = {key: keys for keys in listed for key in keys}
                self.keys = _keys(batcher.sampler) if hasattr(batcher, "sampler") else sorted(self._listed)
        self.total = len(self.keys)
        self.order = np.argsort(priority(np.arange(self.total), seed, salt))
        self._plain = loader.collate_fn is data.default_collate
        # Samples that come one by one, or in batches that a sampler has chosen, may not go together.
        self._regroups = self._size > 1
        self._reorders = False
        # A batch and its samples collated alone, where they differ and so the model must be asked.
        self._trial: tuple[Inputs, list[Inputs]] | None = None
        if self.total > 1 and self._size != 1 and not self._collated.sliced:
            self._try_collate()

    def __len__(self) -> int:
        return self.total

    def _request(self, slots: np.ndarray) -> _Request:
        return _Request([self.keys[slot] for slot in slots], self._reorders)

    def _own_batch(self, slot: int) -> _Request:
        key, start = self.keys[slot], slot - slot % (self._size or 1)
        keys = self.keys[start : start + self._size] if self._size else self._listed.get(key, [key])
        # The default collate function only stacks, so a sample is the same without the rest of its batch.
        return _Request([key] if self._plain else list(keys), self._reorders)

    def _raw(self, requests: list[list[_Request]], share: int = 1) -> Iterator[list[list[Any]]]:
        """In workers if the loader has any. A file opened here would be shared by all later workers."""
        loader = self.loader
        if not loader.num_workers or not requests:
            return (self._collated[own] for own in requests)
        workers = max(1, min(loader.num_workers // share, len(requests)))
        same = {name: getattr(loader, name) for name in ("worker_init_fn", "multiprocessing_context")}
        options = {"collate_fn": _as_it_is, "num_workers": workers, **same}
        return iter(data.DataLoader(self._collated, batch_size=None, sampler=requests, **options))

    def first_raw(self, count: int) -> Any:
        request = self._request(self.order[:count]) if self._regroups else self._own_batch(self.order[0])
        return next(self._raw([[request]]))[0][0]

    def _try_collate(self) -> None:
        """Compare a batch with its samples collated one by one."""
        request = self._request(self.order[:TRIAL]) if self._regroups else self._own_batch(self.order[0])
        try:
            (inputs, labels), *singles = map(self.read, next(self._raw([[request._replace(apart=True)]]))[0])
        except Exception:
            # Then only the loader's own batches are safe. If they fail too, the error comes again.
            self._regroups = False
            return
        rows = _rows_of(inputs, labels, singles)
        self._reorders = rows is not None and rows != sorted(rows)
        if any(one.shapes != inputs.shapes for one, _ in singles) or rows is None:
            self._trial = inputs[torch.tensor(rows)] if rows else inputs, [one for one, _ in singles]

    def check(self, same_outputs: SameOutputs) -> None:
        if self._regroups and self._trial:
            self._regroups = same_outputs(*self._trial)
        self._trial = None
        if not self._regroups:
            super().check(same_outputs)

    def batches(self, positions: Sequence[np.ndarray], share: int = 1) -> Iterator[list[Batch]]:
        slots = [self.order[position] for position in positions]
        if self._regroups:
            requests = [[self._request(own)] for own in slots]
        else:
            requests = [[self._own_batch(slot) for slot in own] for own in slots]
        for position, own, asked, raws in zip(
            positions, slots, requests, self._raw(requests, share), strict=True
        ):
            keys = [self.keys[slot] for slot in own]
            index = np.array(keys) if isinstance(keys[0], int) else own
            if self._regroups:
                yield [self._pick(asked[0], raws[0], keys, index, position)]
            else:
                yield self._grouped(
                    self._pick(asked[at], raws[at], [key], index[[at]], position[[at]])
                    for at, key in enumerate(keys)
                )

    def _pick(self, request: _Request, raws: list[Any], keys: list[Any], *places: np.ndarray) -> Batch:
        """The rows of these keys, in their order."""
        (inputs, labels), *singles = map(self.read, raws)
        rows = _rows_of(inputs, labels, singles) if singles else list(range(len(inputs)))
        if rows is None or len(rows) != len(request.keys):
            raise ValueError(
                f"The loader turned {len(request.keys)} samples into {len(inputs)} inputs that cannot be "
                "matched with them. Pass its batches as a list, `list(loader)`, or a loader that gives one "
                "input per sample."
            )
        if keys != request.keys or singles:
            at = torch.tensor([rows[request.keys.index(key)] for key in keys])
            inputs, labels = inputs[at], labels[at] if isinstance(labels, Tensor) else labels
        return Batch(inputs, labels, *places)


def _rows_of(batch: Inputs, labels: Any, singles: list[tuple[Inputs, Any]]) -> list[int] | None:
    """Each sample's row in a batch that may be padded at either end and sorted. None if one is not there."""
    rows, free = {}, torch.ones(len(batch), dtype=torch.bool, device=batch.values.device)
    # The longest first, since a short text may be the start of a long one.
    for number, (one, label) in sorted(enumerate(singles), key=lambda item: -item[1][0].values.numel()):
        own = one.values
        if own.ndim != batch.values.ndim or len(own) != 1:
            return None
        start = (slice(None), *(slice(size) for size in own.shape[1:]))
        end = (slice(None), *(slice(-size, None) for size in own.shape[1:]))
        fits = free & (_equal_rows(batch.values[start], own) | _equal_rows(batch.values[end], own))
        if isinstance(labels, Tensor) and isinstance(label, Tensor) and labels.shape[:1] == free.shape:
            fits &= _equal_rows(labels, label)
        if not fits.any():
            return None
        rows[number] = number if number < len(fits) and fits[number] else int(fits.nonzero()[0])
        free[rows[number]] = False
    return [rows[number] for number in range(len(singles))] if len(batch) == len(singles) else None


def _equal_rows(rows: Tensor, one: Tensor) -> Tensor:
    if rows.shape[1:] != one.shape[1:]:
        return rows.new_zeros(len(rows), dtype=torch.bool)
    return torch.isclose(rows, one.to(rows), 0, 0, equal_nan=True).reshape(len(rows), -1).all(1)
