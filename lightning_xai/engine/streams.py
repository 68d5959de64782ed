"""Loaders that can only be read from the start: the chosen samples are kept as they pass."""

import copy
import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from lightning_xai.core.private import unsharded, with_own_workers
from lightning_xai.core.seeding import CPU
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
    if (sampler := getattr(owner, "sampler", None)) is not None:
        # Through `vars`, since a DataLoader refuses changes. A copy, since a sampler may count its epochs.
        vars(owner)["sampler"] = (
            unsharded(sampler) if isinstance(sampler, DistributedSampler) else copy.copy(sampler)
        )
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

        kept: list[tuple[int, int, Batch]] = []
        self.total = 0
        for inputs, labels in chain(opening, batches):
            slots = (self.total + np.arange(len(inputs))) * stride + offset
            # Cut at a sample, not a batch, so that twins in batches of another size still line up.
            slots = slots[slots < self.limit]
            self.total += len(slots)
            whole = Batch(inputs, labels, slots, slots)
            for row, rank in enumerate(priority(slots, seed, salt).tolist()):
                if len(kept) < count or -rank > kept[0][0]:
                    push = heapq.heappush if len(kept) < count else heapq.heapreplace
                    push(kept, (-rank, int(slots[row]), whole[[row]].to(CPU)))
            if len(slots) < len(inputs):
                self.cut_short = True
                break
        if stride > 1:
            kept, self.total = list(chain(*ranks.gather(kept))), sum(ranks.gather(self.total))
            self.cut_short = any(ranks.gather(self.cut_short))
        ordered = enumerate(sorted(kept, key=lambda sample: -sample[0])[:count])
        self.kept = [replace(one, position=np.array([place])) for place, (_, _, one) in ordered]

    def __len__(self) -> int:
        return len(self.kept)

    def first_raw(self, count: int) -> Any:
        return self._opening[0]

    def batches(self, positions: Sequence[np.ndarray], share: int = 1) -> Iterator[list[Batch]]:
        for position in positions:
            yield [batch.to(self.device) for batch in self._grouped(self.kept[at] for at in position)]
