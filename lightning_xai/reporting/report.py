"""The result of an audit, from which every output is made."""

import html
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_xai.core.shapes import Finding, Section
from lightning_xai.reporting import store
from lightning_xai.reporting.words import mark_mentions

TABLE_COLUMNS = ["audit", "split", "explainer", "stat", "value", "low", "high", "n"]
SAMPLE_COLUMNS = ["audit", "split", "index", "label", "prediction", "explainer", "stat", "value"]


@dataclass(eq=False, repr=False)
class Report:
    """What the audits found.

    Attributes:
        sections: One for each audit.
        samples: Per-sample scores in long form, with the columns `SAMPLE_COLUMNS`.
        about: The run: `model`, `parameters`, `hyperparameters`, `task`, `input`, `classes`, `device`,
            `versions`, `created`, `seconds`, `adapter`; `adapters` for audits that read the model in another
            way; in a Trainer also `stage`, `epoch`, `step`, `train_seed`.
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
        """Every stat with its 95% interval and its number of samples.

        Where an explainer failed a check, a further column, `failed_<check>`, marks its rows.
        """
        rows = [
            (section.name, s.split, s.explainer, s.stat, s.value, s.low, s.high, s.n)
            for section in self.sections
            for s in section.stats
        ]
        table = pd.DataFrame(rows, columns=TABLE_COLUMNS).astype({"low": float, "high": float})
        return table.assign(
            **{name: table["explainer"].isin(own) for name, own in self.failed_columns().items()}
        )

    def failed_columns(self) -> dict[str, list[str]]:
        """For each kind of check that was failed, its column in tables and the explainers that it marks."""
        columns: dict[str, list[str]] = {}
        for failure in (failure for section in self.sections for failure in section.failed):
            columns.setdefault(f"failed_{failure.check}", []).append(failure.explainer)
        return columns

    def failed(self) -> dict[str, str]:
        """The explainers that failed a check, each with the reasons."""
        reasons: dict[str, list[str]] = {}
        for section in self.sections:
            for failure in section.failed:
                reasons.setdefault(failure.explainer, []).append(failure.reason.rstrip("."))
        return {explainer: "; ".join(parts) for explainer, parts in reasons.items()}

    def findings(self) -> list[tuple[Section, Finding]]:
        """Every finding with its section, warnings first. Failed explainers are marked in the text."""
        failed = self.failed()
        found = []
        for section in sorted(self.sections, key=lambda section: not section.failed):
            warned = " ".join(finding.text for finding in section.findings if finding.level == "warning")
            found += [
                (section, Finding("warning", f"Do not rely on {explainer}: {failed[explainer]}."))
                for explainer in dict.fromkeys(failure.explainer for failure in section.failed)
                if explainer not in warned
            ]
            marks = {} if section.failed else failed
            found += [(section, replace(f, text=mark_mentions(f.text, marks))) for f in section.findings]
        return sorted(found, key=lambda pair: ["warning", "ok", "note"].index(pair[1].level))

    def save(self, folder: str | Path) -> None:
        """Write `report.json` and a Parquet file of samples. A kill at any moment leaves a whole report."""
        store.write(Path(folder), vars(self))

    @classmethod
    def load(cls, folder: str | Path) -> "Report":
        """Read a saved report. Of a run's folder, read the test report, else the validation report."""
        return cls(**store.read(store.locate(Path(folder))[0]))

    def to_html(self, path: str | Path) -> None:
        """Write the report as one page that needs no server or network."""
        from lightning_xai.reporting.page import render

        store.write_atomically(Path(path), render(self).encode())

    def __repr__(self) -> str:
        from lightning_xai.reporting.terminal import render

        return render(self)

    def _repr_html_(self) -> str:
        from lightning_xai.reporting.page import render

        # A frame keeps the page's styles and the notebook's apart.
        return (
            f'<iframe title="Explanation audit" srcdoc="{html.escape(render(self, framed=True))}" '
            'style="width:100%;height:48rem;border:1px solid #d9dde3;border-radius:8px"></iframe>'
        )
