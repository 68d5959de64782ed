"""The few shapes that audits produce and outputs draw. No output knows a particular audit."""

from dataclasses import dataclass, field
from typing import Any, Literal

CLEAN = "id"


@dataclass(frozen=True)
class Stat:
    """One number with its 95% interval. Counts, and means of one sample, have no interval."""

    split: str
    explainer: str  # Empty where none is involved.
    stat: str
    value: float
    low: float | None = None
    high: float | None = None
    n: int = 0
    logged: bool = True  # False for the ladder's conditions, which would flood a logger.

    @property
    def path(self) -> str:
        return "/".join(part for part in (self.split, self.explainer, self.stat) if part)


@dataclass(frozen=True)
class Series:
    """Points of one colour. A control is what the others are to be compared with."""

    label: str
    x: list[float] | list[str]
    y: list[float]
    low: list[float | None] = field(default_factory=list)
    high: list[float | None] = field(default_factory=list)
    control: bool = False
    explainer: str = ""


@dataclass(frozen=True)
class Curve:
    """Lines over a numeric x, or dots over named categories.

    Curves, or grids, that share a key are the panels of one figure.
    """

    key: str
    title: str
    caption: str  # One sentence on how to read it.
    x_label: str
    y_label: str
    series: list[Series]
    panel: str = ""
    explainer: str = ""
    levels: dict[str, float] = field(default_factory=dict)  # Chance and other reference values of y.


@dataclass(frozen=True)
class Grid:
    """A coloured table, or with no row and column names a heat map."""

    key: str
    title: str
    caption: str
    values: list[list[float | None]]
    rows: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    panel: str = ""
    explainer: str = ""


@dataclass(frozen=True)
class View:
    """One cell of an example: a picture, a map to lay over it, or weighted tokens or columns."""

    label: str
    image: str = ""  # Base64 PNG.
    heat: str = ""  # Base64 grey PNG, scaled to its own range.
    words: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)  # One for each word or column, in [0, 1].
    explainer: str = ""


@dataclass(frozen=True)
class Example:
    """One sample to look at. Each group keeps, for each split, the few of lowest rank."""

    group: Literal["gallery", "worst"]
    split: str
    index: int
    rank: float
    views: list[View]
    facts: dict[str, str | float] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Finding:
    """A plain sentence that follows from the numbers and their intervals."""

    level: Literal["warning", "ok", "note"]
    text: str


@dataclass(frozen=True)
class Failed:
    """An explainer that failed a check. Outputs mark it wherever its numbers appear."""

    explainer: str
    reason: str
    check: str = (
        "sanity"  # The kind of check. Tables mark the explainer's rows in the column `failed_<check>`.
    )


Shape = Stat | Curve | Grid | Example | Finding | Failed


@dataclass
class Section:
    """All that one audit found in one pass."""

    name: str  # The key prefix.
    title: str
    guide: str  # What the audit asks, in a sentence or two.
    headline: dict[str, str]  # The stats that summaries show, each with a sentence on how to read it.
    settings: dict[str, Any]  # Plain JSON values. Results are comparable only where these are equal.
    epoch: int | None = None
    stats: list[Stat] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    grids: list[Grid] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    failed: list[Failed] = field(default_factory=list)

    def add(self, shape: Shape) -> None:
        kinds = (Stat, Curve, Grid, Example, Finding, Failed)
        lists: Any = (self.stats, self.curves, self.grids, self.examples, self.findings, self.failed)
        lists[kinds.index(type(shape))].append(shape)
