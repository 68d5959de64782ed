"""What the outputs show of a section: its stats as a table, and its examples in order."""

import math
from dataclasses import dataclass

from lightning_xai.core.shapes import CLEAN, Example, Section, Stat

MOST_LADDER_SPLITS = 6


@dataclass(frozen=True)
class Row:
    split: str
    explainer: str
    stats: dict[str, Stat]

    @property
    def n(self) -> str:
        """One count, or their range where the stats rest on different samples."""
        counts = sorted({stat.n for stat in self.stats.values() if stat.n})
        return "-".join(f"{count:,}" for count in dict.fromkeys(counts[:1] + counts[-1:]))


def headline_stats(section: Section) -> list[Stat]:
    return [s for name in section.headline for s in section.stats if s.logged and s.stat == name]


def pivot(stats: list[Stat]) -> tuple[list[str], list[Row]]:
    """The names of the stats, and a row for each explainer and split, the clean split first."""
    cells: dict[tuple[str, str], dict[str, Stat]] = {}
    for stat in stats:
        cells.setdefault((stat.split, stat.explainer), {})[stat.stat] = stat
    explainers = list(dict.fromkeys(stat.explainer for stat in stats))
    rows = [Row(split, explainer, found) for (split, explainer), found in cells.items()]
    rows.sort(key=lambda row: (explainers.index(row.explainer), row.split != CLEAN))
    return list(dict.fromkeys(stat.stat for stat in stats)), rows


def unlogged_splits(section: Section) -> set[str]:
    """The conditions of a ladder, which summaries leave out."""
    return {s.split for s in section.stats} - {s.split for s in section.stats if s.logged}


def examples_by_split(section: Section, group: str) -> dict[str, list[Example]]:
    """A group's examples, shifted splits first. A ladder's are thinned to keep pages and uploads small."""
    splits: dict[str, list[Example]] = {}
    for example in section.examples:
        if example.group == group and example.views:
            splits.setdefault(example.split, []).append(example)
    unlogged = unlogged_splits(section)
    rungs = [split for split in splits if split in unlogged]
    shown = rungs[:: math.ceil(len(rungs) / MOST_LADDER_SPLITS) or 1]
    shown += sorted((split for split in splits if split not in unlogged), key=lambda split: split == CLEAN)
    return {split: sorted(splits[split], key=lambda example: example.rank) for split in shown}
