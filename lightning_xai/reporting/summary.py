"""The headline stats of a section, laid out as a table."""

from dataclasses import dataclass

from lightning_xai.reporting.shapes import CLEAN, Section, Stat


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
    return [stat for stat in section.stats if stat.logged and stat.stat in section.headline]


def headline_table(section: Section) -> tuple[list[str], list[Row]]:
    """The stats that have a value, and a row for each explainer and split, the clean split first."""
    stats = headline_stats(section)
    cells: dict[tuple[str, str], dict[str, Stat]] = {}
    for stat in stats:
        cells.setdefault((stat.split, stat.explainer), {})[stat.stat] = stat
    explainers = list(dict.fromkeys(stat.explainer for stat in stats))
    rows = [Row(split, explainer, found) for (split, explainer), found in cells.items()]
    rows.sort(key=lambda row: (explainers.index(row.explainer), row.split != CLEAN))
    return [name for name in section.headline if any(name in row.stats for row in rows)], rows
