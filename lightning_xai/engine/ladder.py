"""Many corruptions at several severities become grids and a few means, not thousands of keys."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from statistics import fmean

from lightning_xai.core.shapes import Grid, Shape, Stat
from lightning_xai.core.shift import Shift
from lightning_xai.shifts.pixel import NoiseFloor

MIN_CONDITIONS = 25
FLOOR = "severity_0"


def rungs(shifts: Mapping[str, Shift]) -> dict[str, tuple[str, int]]:
    """The splits that are conditions of a ladder. A few corruptions are just splits."""
    found = {name: shift.rung for name, shift in shifts.items() if shift.rung}
    return found if len(found) >= MIN_CONDITIONS else {}


def mean_name(severity: int) -> str:
    return f"severity_{severity}"


def with_floor(shifts: Mapping[str, Shift], can_corrupt: bool) -> Mapping[str, Shift]:
    return {FLOOR: NoiseFloor(), **shifts} if rungs(shifts) and can_corrupt else shifts


def summarise(
    stats: list[Stat],
    ladder: Mapping[str, tuple[str, int]],
    title: str,
    headline: Mapping[str, str],
    combine: Mapping[str, Callable[[list[float]], float]],
) -> Iterator[Shape]:
    by_measure: defaultdict[tuple[str, str], dict[tuple[str, int], Stat]] = defaultdict(dict)
    for stat in stats:
        if stat.split in ladder and stat.stat in headline:
            by_measure[stat.explainer, stat.stat][ladder[stat.split]] = stat
        yield replace(stat, logged=False) if stat.split in ladder else stat
    names = list(dict.fromkeys(name for name, _ in ladder.values()))
    levels = sorted({level for _, level in ladder.values()})
    floors = {(stat.explainer, stat.stat): stat.value for stat in stats if stat.split == FLOOR}
    for (explainer, measure), cells in by_measure.items():
        for level in levels:
            if column := [stat for (_, at), stat in cells.items() if at == level]:
                yield _mean(mean_name(level), column, combine.get(measure, fmean))
        floor = [floors[explainer, measure]] if (explainer, measure) in floors else []
        yield Grid(
            key=f"ladder_{measure}",
            title=f"{title}: {measure} by corruption and severity",
            caption=headline[measure] + (" Severity 0 is noise of one grey level." if floor else ""),
            values=[
                [*floor, *(cells[n, at].value if (n, at) in cells else None for at in levels)] for n in names
            ],
            rows=names,
            columns=["0"] * len(floor) + [str(level) for level in levels],
            panel=explainer,
            explainer=explainer,
        )


def _mean(split: str, stats: list[Stat], combine: Callable[[list[float]], float]) -> Stat:
    """The conditions share their images, so the intervals are averaged: that holds at any correlation."""

    def bound(values: Iterable[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if len(known) == len(stats) else None

    low, high = bound(stat.low for stat in stats), bound(stat.high for stat in stats)
    value, n = combine([stat.value for stat in stats]), min(stat.n for stat in stats)
    return Stat(split, stats[0].explainer, stats[0].stat, value, low, high, n)
