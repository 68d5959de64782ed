"""Judging stats by their intervals, and writing them into findings."""

from collections.abc import Callable, Iterable, Sequence
from operator import neg
from typing import NamedTuple

import numpy as np

from lightning_xai.core.shapes import CLEAN, Stat
from lightning_xai.engine.rows import Rows, beside
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics.differences import ROUNDING, direction

# For a stat that is no plain mean: a number for each sample, whose mean is the stat and moves as it does.
Terms = Callable[[Rows], np.ndarray]
# As a share of the clean value. Twins also prove changes that are far too small to matter.
LEAST_CHANGE = 0.005


def above(a: Stat | None, b: Stat | float | None) -> bool:
    """Whether `a` is clearly above `b`: their intervals do not meet."""
    limit = b.high if isinstance(b, Stat) else b
    return a is not None and a.low is not None and limit is not None and a.low > limit


def below(a: Stat | None, b: Stat | float | None) -> bool:
    limit = b.low if isinstance(b, Stat) else b
    return a is not None and a.high is not None and limit is not None and a.high < limit


def told(stat: Stat, form: str = ".2f") -> str:
    """A value with its interval, for a sentence."""
    if form.endswith(".2f") and 0 < abs(stat.value) < 0.005 and (above(stat, 0) or below(stat, 0)):
        # It is clearly not zero, and must not read as "0.00".
        form = form.replace("f", "g")
    interval = "" if stat.low is None else f" [{stat.low:{form}}, {stat.high:{form}}]"
    return f"{stat.value:{form}}{interval}"


def samples(count: int) -> str:
    return f"{count:,} sample" + "s" * (count != 1)


def place(split: str) -> str:
    return listed([split])


def listed(splits: Iterable[str], most: int = 4) -> str:
    """Splits as a sentence names them. A bare name would read as a word: "on high"."""
    splits = list(splits)
    names = [f'"{split}"' for split in splits if split != CLEAN]
    if len(names) > most:
        shifted = f"the {', '.join(names[: most - 1])} and {len(names) - most + 1} more splits"
    elif len(names) > 1:
        shifted = f"the {', '.join(names[:-1])} and {names[-1]} splits"
    else:
        shifted = f"the {names[0]} split" if names else ""
    return " and ".join(filter(None, ["clean data" * (CLEAN in splits), shifted]))


def fallen(summary: Summary, stat: str, explainer: str = "", terms: Terms | None = None) -> list[Stat]:
    """The stat on each shifted split where it is clearly below its clean value.

    On a paired split each twin is compared with its own clean sample, which finds far smaller falls. That
    needs the stat to be the mean of the score of its name, or else of `terms(rows)`.
    """
    return _moved(summary, stat, explainer, terms, -1)


def risen(summary: Summary, stat: str, explainer: str = "", terms: Terms | None = None) -> list[Stat]:
    """As `fallen`, where it is clearly above."""
    return _moved(summary, stat, explainer, terms, 1)


def _moved(summary: Summary, stat: str, explainer: str, terms: Terms | None, way: int) -> list[Stat]:
    if (clean := summary.get(CLEAN, stat, explainer)) is None:
        return []
    return [
        shifted
        for shifted in summary.across(stat, explainer, clean=False)
        if (above if way > 0 else below)(shifted, clean)
        or (
            way * (shifted.value - clean.value) > LEAST_CHANGE * abs(clean.value)
            and direction(_changes(summary, clean, shifted, terms)) == way
        )
    ]


def _changes(summary: Summary, clean: Stat, shifted: Stat, terms: Terms | None) -> np.ndarray:
    """Each sample's change, over all its twins. Empty where there are none, or the stat is not their mean."""
    column, nothing = "/".join(filter(None, [clean.explainer, clean.stat])), np.empty(0)
    splits = [one for one in summary.parts(shifted.split) if summary.get(one, clean.stat, clean.explainer)]
    if not splits or not all(one in summary.shifts and summary.shifts[one].paired for one in splits):
        return nothing
    tables = [summary.rows[one] for one in (CLEAN, *splits)]
    if terms is None and any(column not in rows for rows in tables):
        return nothing
    before, *after = (
        np.ma.masked_invalid(beside(tables[0], rows, terms(rows) if terms else rows[column]))
        for rows in tables
    )
    means = np.ma.stack([before, *after]).mean(1).filled(np.nan)
    if not np.allclose([means[0], means[1:].mean()], [clean.value, shifted.value], ROUNDING, 0):
        return nothing
    return (np.ma.stack(after).mean(0) - before).compressed()


class Worst(NamedTuple):
    stat: Stat
    splits: str  # Such as: the "fog" and "snow" splits
    value: str  # Such as: 0.41 [0.37, 0.45] on "snow"


def worst_of(
    stats: Sequence[Stat], form: str = ".2f", badness: Callable[[float], float] = neg
) -> Worst | None:
    """For a finding that names several splits and gives the worst one's number, by default the lowest."""
    if not stats:
        return None
    worst, splits = max(stats, key=lambda stat: badness(stat.value)), [stat.split for stat in stats]
    return Worst(worst, listed(splits), told(worst, form) + which(worst.split, splits))


def which(split: str, among: Iterable[str]) -> str:
    """Where a number is from, unless the sentence has named that split and no other."""
    return "" if list(among) == [split] else f' on "{split}"'
