"""The few samples of each split that a report shows."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import Example

PER_SPLIT = 3


class Examples:
    """One audit's examples, by group and split. `quota` holds the splits that get fewer than usual."""

    def __init__(self, quota: dict[str, int]) -> None:
        self.kept: defaultdict[tuple[str, str], list[Example]] = defaultdict(list)
        self.quota = quota

    def collect(self, probe: Probe) -> None:
        """Of what the audit has offered on this probe, keep the samples of lowest rank."""
        quota = self.quota.get(probe.split, PER_SPLIT)
        while probe.offers:
            group, ranks, build = probe.offers.pop(0)
            kept = self.kept[group, probe.split]
            for row in np.lexsort((probe.index, ranks))[:quota].tolist():
                has_room = len(kept) < quota or (ranks[row], probe.index[row]) < _order(kept[-1])
                if has_room and np.isfinite(ranks[row]):
                    kept[:] = sorted([*kept, build(row)], key=_order)[:quota]


def merged(ranks: list[Examples]) -> Iterator[Example]:
    for key in dict.fromkeys(key for own in ranks for key in own.kept):
        examples = sorted((example for own in ranks for example in own.kept[key]), key=_order)
        yield from examples[: ranks[0].quota.get(key[1], PER_SPLIT)]


def _order(example: Example) -> tuple[float, int]:
    return example.rank, example.index
