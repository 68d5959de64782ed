"""Pieces of figures and sentences that several audits use."""

from collections.abc import Iterable

from lightning_xai.reporting.shapes import CLEAN, Series, Stat


def dots(label: str, stats: Iterable[Stat], control: bool = False) -> list[Series]:
    """One stat across splits with its intervals, or nothing if no split has it."""
    stats = list(stats)
    if not stats:
        return []
    low, high = [stat.low for stat in stats], [stat.high for stat in stats]
    return [
        Series(
            label, [s.split for s in stats], [s.value for s in stats], low, high, control, stats[0].explainer
        )
    ]


def above(a: Stat | None, b: Stat | float | None) -> bool:
    """Whether `a` is clearly above `b`: their intervals do not meet."""
    limit = b.high if isinstance(b, Stat) else b
    return a is not None and a.low is not None and limit is not None and a.low > limit


def below(a: Stat | None, b: Stat | float | None) -> bool:
    limit = b.low if isinstance(b, Stat) else b
    return a is not None and a.high is not None and limit is not None and a.high < limit


def told(stat: Stat, form: str = ".2f") -> str:
    """A value with its interval, for a sentence."""
    interval = "" if stat.low is None else f" [{stat.low:{form}}, {stat.high:{form}}]"
    return f"{stat.value:{form}}{interval}"


def place(split: str) -> str:
    return "clean data" if split == CLEAN else split


def listed(names: Iterable[str], most: int = 4) -> str:
    names = [place(name) for name in names]
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
