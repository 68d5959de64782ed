"""What an audit summarises: its gathered rows, and then its stats."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_xai.core.shapes import CLEAN, Finding, Shape, Stat
from lightning_xai.engine import ladder
from lightning_xai.engine.rows import Rows, public
from lightning_xai.engine.run import Run


class Summary:
    """What an audit is given in `summarise` and `describe`.

    Attributes:
        rows: For each split, the clean one first, each score of `observe` as an array over the samples.
        shifts: The shift of each split but the clean one.
        ladder: The splits that are conditions of a ladder, with their corruption and severity.
        stats: By split, explainer and name. Empty until `describe`.
    """

    def __init__(self, run: Run, rows: dict[str, Rows], shown: list[Any]) -> None:
        self.run, self.rows, self.shifts, self._shown = run, rows, run.shifts, shown
        self.ladder = ladder.rungs(run.shifts)
        self.stats: dict[tuple[str, str, str], Stat] = {}

    def get(self, split: str, stat: str, explainer: str = "") -> Stat | None:
        return self.stats.get((split, explainer, stat))

    def across(self, stat: str, explainer: str = "", clean: bool = True) -> list[Stat]:
        """One stat on every split that has it, with a ladder as its means by severity."""
        found = [s for s in self.stats.values() if (s.stat, s.explainer) == (stat, explainer) and s.logged]
        return [s for s in found if clean or s.split != CLEAN]

    def parts(self, split: str) -> list[str]:
        """The splits whose rows a stat rests on: its own, or the conditions of a ladder's mean."""
        conditions = [name for name, (_, level) in self.ladder.items() if ladder.mean_name(level) == split]
        return [split] if split in self.rows else conditions

    @property
    def shown(self) -> dict[str, Rows]:
        """The splits that get a figure of their own."""
        return {split: rows for split, rows in self.rows.items() if split not in self.ladder}

    def first_to_show(self, figure: str) -> bool:
        """For a figure or sentence that several audits can give: whether none has yet, of these splits."""
        first = (figure, self.shifts) not in self._shown
        self._shown.append((figure, self.shifts))
        return first

    def non_finite(self) -> Iterator[Shape]:
        for column in public(self.rows[CLEAN]):
            counts = {split: int(np.isinf(rows.get(column, 0)).sum()) for split, rows in self.rows.items()}
            if counts[split := max(counts, key=counts.__getitem__)]:
                place = f'{counts[split]} of the samples in "{split}"'
                yield Finding(
                    "warning", f"The score {column} is infinite for {place}, so it has no mean there."
                )
        where = []
        for split, rows in self.rows.items():
            if count := int((~rows["_finite"]).sum()):
                yield Stat(split, "", "non_finite", count, n=len(rows["_finite"]), logged=split in self.shown)
                where.append(f'{count} in "{split}"')
        if where:
            where[5:] = [f"and some in {len(where) - 5} more splits"] * (len(where) > 5)
            text = "Samples with a NaN or an infinity in their input or output were left out: "
            text += f"{', '.join(where)}."
            if self.first_to_show(text):
                yield Finding("warning", text)
