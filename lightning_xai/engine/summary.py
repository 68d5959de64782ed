"""From an audit's gathered rows to its section of the report."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from lightning_xai.engine import ladder
from lightning_xai.engine.rows import Rows
from lightning_xai.engine.run import Run
from lightning_xai.reporting.shapes import CLEAN, Example, Finding, Section, Shape, Stat
from lightning_xai.shifts.kinds import Shift

if TYPE_CHECKING:
    from lightning_xai.audits.base import Audit


class Summary:
    """What an audit has to summarise, and then the stats from which it draws its figures and findings.

    Attributes:
        rows: The per-sample scores of each split, the clean one first.
        shifts: The shift of each split but the clean one.
        ladder: The splits that are conditions of a ladder, with their corruption and severity.
    """

    def __init__(self, run: Run, rows: dict[str, Rows], shifts: Mapping[str, Shift]) -> None:
        self.run, self.rows, self.shifts = run, rows, shifts
        self.ladder = ladder.rungs(shifts)
        self.stats: dict[tuple[str, str, str], Stat] = {}

    def get(self, split: str, stat: str, explainer: str = "") -> Stat | None:
        return self.stats.get((split, explainer, stat))

    def across(self, stat: str, explainer: str = "", clean: bool = True) -> list[Stat]:
        """One stat on every split that has it, with a ladder as its means by severity."""
        found = [s for s in self.stats.values() if (s.stat, s.explainer) == (stat, explainer) and s.logged]
        return [s for s in found if clean or s.split != CLEAN]

    @property
    def shown(self) -> dict[str, Rows]:
        """The splits that get a figure of their own."""
        return {split: rows for split, rows in self.rows.items() if split not in self.ladder}

    def first_to_show(self, figure: str) -> bool:
        """For a figure or sentence that several audits can give: whether none has yet, of these splits."""
        claim, drawn = (figure, dict(self.shifts)), self.run.gallery.figures
        if claim in drawn:
            return False
        drawn.append(claim)
        return True


def section(
    audit: "Audit",
    run: Run,
    rows: dict[str, Rows],
    shifts: Mapping[str, Shift],
    count: int,
    examples: list[Example],
) -> Section:
    summary = Summary(run, rows, shifts)
    shapes = list(audit.summarise(summary))
    stats = [shape for shape in shapes if isinstance(shape, Stat) and math.isfinite(shape.value)]
    headline = audit.headline or {stat.stat: "" for stat in stats}
    settings = {
        **audit.settings(),
        "max_samples": count,
        "seed": run.seed,
        "precision": run.subject.precision.name,
        "shifts": {name: _describe(shift) for name, shift in shifts.items()},
    }
    result = Section(audit.name, audit.title or type(audit).__name__, audit.guide, dict(headline), settings)
    others = [shape for shape in shapes if not isinstance(shape, Stat)]
    for shape in [*ladder.summarise(stats, summary.ladder, result.title, headline), *others, *examples]:
        result.add(shape)
    for shape in _non_finite(summary):
        result.add(shape)
    summary.stats = {(stat.split, stat.explainer, stat.stat): stat for stat in result.stats}
    for shape in audit.describe(summary):
        result.add(shape)
    return result


def _describe(shift: Shift) -> str:
    """The same text in every run: a default `repr` holds an address."""
    fn = getattr(shift, "fn", None)
    if fn is not None:
        return f"Transform({getattr(fn, '__name__', type(fn).__name__)})"
    return type(shift).__name__ if " at 0x" in repr(shift) else repr(shift)


def _non_finite(summary: Summary) -> Iterable[Shape]:
    counts = {split: int((~rows["_finite"]).sum()) for split, rows in summary.rows.items()}
    for split, count in counts.items():
        if count:
            yield Stat(
                split,
                "",
                "non_finite",
                count,
                n=len(summary.rows[split]["_finite"]),
                logged=split in summary.shown,
            )
    if worst := [f'{count} in "{split}"' for split, count in counts.items() if count]:
        worst[5:] = [f"and some in {len(worst) - 5} more splits"] * (len(worst) > 5)
        text = (
            f"Samples with a NaN or an infinity in their input or output were left out: {', '.join(worst)}."
        )
        if summary.first_to_show(text):
            yield Finding("warning", text)
