"""The result of an audit, from which every output is made."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from lightning_xai.reporting.shapes import Section

TABLE_COLUMNS = ["audit", "split", "explainer", "stat", "value", "low", "high", "n"]
SAMPLE_COLUMNS = ["audit", "split", "index", "label", "prediction", "explainer", "stat", "value"]


@dataclass(eq=False, repr=False)
class Report:
    """What the audits found.

    Attributes:
        sections: One for each audit.
        samples: Per-sample scores in long form, with the columns `SAMPLE_COLUMNS`.
        about: The run: `model`, `parameters`, `hyperparameters`, `task`, `input`, `classes`, `device`,
            `versions`, `created`, `seconds`; in a Trainer also `stage`, `epoch`, `step`, `train_seed`.
        notes: What was left out, and why.
        history: Headline stats of each pass of a fit: `epoch`, `step`, `audit`, `split`, `explainer`,
            `stat`, `value`, `low`, `high`.
    """

    sections: list[Section] = field(default_factory=list)
    samples: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=SAMPLE_COLUMNS))
    about: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)

    def scalars(self) -> dict[str, float]:
        """Every stat under its key, `<audit>/<split>[/<explainer>]/<stat>`."""
        return {f"{section.name}/{s.path}": s.value for section in self.sections for s in section.stats}

    def table(self) -> pd.DataFrame:
        """Every stat with its 95% interval and its number of samples."""
        rows = [
            (section.name, s.split, s.explainer, s.stat, s.value, s.low, s.high, s.n)
            for section in self.sections
            for s in section.stats
        ]
        return pd.DataFrame(rows, columns=TABLE_COLUMNS).astype({"low": float, "high": float})
