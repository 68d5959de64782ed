"""The few samples of each split that a report shows."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from lightning_xai.engine.probe import Probe
from lightning_xai.reporting.shapes import Example

PER_SPLIT = 3


class Gallery:
    def __init__(self) -> None:
        self.kept: defaultdict[tuple[str, str, str], list[Example]] = defaultdict(list)
        self.quota: dict[str, int] = {}
        self.figures: list[object] = []  # Those that audits share, once one has drawn them.

    def offer(
        self, audit: str, group: str, probe: Probe, ranks: np.ndarray, build: Callable[[int], Example]
    ) -> None:
        """Keep the samples of lowest rank. `build(row)` draws one, and is called only if it is kept."""
        kept, quota = self.kept[audit, group, probe.split], self.quota.get(probe.split, PER_SPLIT)
        for row in np.lexsort((probe.index, ranks))[:quota].tolist():
            if np.isfinite(ranks[row]) and (
                len(kept) < quota or (ranks[row], probe.index[row]) < _order(kept[-1])
            ):
                kept[:] = sorted([*kept, build(row)], key=_order)[:quota]

    def merged(self, audit: str, ranks: Iterable[dict[tuple[str, str, str], list[Example]]]) -> list[Example]:
        groups: defaultdict[tuple[str, str], list[Example]] = defaultdict(list)
        for kept in ranks:
            for (owner, group, split), examples in kept.items():
                groups[group, split] += examples if owner == audit else []
        return [
            example
            for (_, split), examples in groups.items()
            for example in sorted(examples, key=_order)[: self.quota.get(split, PER_SPLIT)]
        ]


def _order(example: Example) -> tuple[float, int]:
    return example.rank, example.index
