"""Loaders that can only be read from the start: the chosen samples are kept as they pass."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from lightning_xai.core.inputs import Inputs
from lightning_xai.core.private import unsharded, with_own_workers
from lightning_xai.core.seeding import CPU, seed_globals
from lightning_xai.engine.runtime import Runtime
from lightning_xai.engine.samples import Batch, ReadBatch, Samples, priority

# A stream may never end. Samples are drawn from this many at its start.
STREAM_LIMIT = 100_000


def _own_iterator(loader: Iterable[Any]) -> Iterator[Any]:
    """Over all ranks' samples, and apart from the persistent workers that validation is using."""
    if not isinstance(loader, DataLoader):
        return iter(loader)
    own = with_own_workers(loader)
    owner = own if own.batch_sampler is None else own.batch_sampler
    if isinstance(sampler := getattr(owner, "sampler", None), DistributedSampler):
        # Through `vars`, since a DataLoader refuses changes.
        vars(owner)["sampler"] = unsharded(sampler)
    return iter(own)


class Streamed(Samples):
    def __init__(
        self,
        loader: Iterable[Any],
        read: ReadBatch,
        seed: int,
        salt: str,
        count: int,
        limit: int,
        most_batches: int | None,
        runtime: Runtime,
        model: nn.Module,
    ) -> None:
        self.device, self.model, ranks = runtime.device, model, runtime.ranks
        seed_globals(seed, "stream")
        raw = _own_iterator(loader)
        self._opening = list(islice(raw, 1))
        batches = map(read, chain(self._opening, raw))
        opening = list(islice(batches, 1))
        # A stream that splits itself over the ranks opens differently on each.
        marks = ranks.gather([inputs.values.double().nan_to_num().sum().item() for inputs, _ in opening])
        stride, offset = (ranks.size, ranks.rank) if any(mark != marks[0] for mark in marks) else (1, 0)

        if most_batches:
            batch_size = max(ranks.gather(sum(len(inputs) for inputs, _ in opening)))
            limit = min(limit, most_batches * batch_size * stride)
        self.limit = max(limit, count)

        kept: list[tuple[int, int, Inputs, Any]] = []
        self.total = 0
        for inputs, labels in chain(opening, batches):
            slots = (self.total + np.arange(len(inputs))) * stride + offset
            # Cut at a sample, not a batch, so that twins in batches of another size still line up.
            slots = slots[slots < self.limit]
            self.total += len(slots)
            for row, (slot, rank) in enumerate(
                zip(slots.tolist(), priority(slots, seed, salt).tolist(), strict=True)
            ):
                if len(kept) < count or -rank > kept[0][0]:
                    # Indexed by a tensor, which copies: a view would keep the whole batch alive.
                    rows = torch.tensor([row])
                    label = labels[rows].cpu() if isinstance(labels, Tensor) else labels
                    push = heapq.heappush if len(kept) < count else heapq.heapreplace
                    push(kept, (-rank, slot, inputs[rows].to(CPU), label))
            if len(slots) < len(inputs):
                self.cut_short = True
                break
        if stride > 1:
            kept, self.total = list(chain(*ranks.gather(kept))), sum(ranks.gather(self.total))
            self.cut_short = any(ranks.gather(self.cut_short))
        self.kept = sorted(kept, key=lambda sample: -sample[0])[:count]

    def __len__(self) -> int:
        return len(self.kept)

    def first_raw(self, count: int) -> Any:
        return self._opening[0]

    def batches(self, positions: Sequence[np.ndarray], share: int = 1) -> Iterator[Batch]:
        for position in positions:
            _, slots, inputs, labels = zip(*(self.kept[at] for at in position), strict=True)
            joined = torch.cat(labels).to(self.device) if isinstance(labels[0], Tensor) else labels[0]
            yield Batch(Inputs.join(inputs, self.model).to(self.device), joined, np.array(slots), position)
