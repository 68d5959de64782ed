"""Mean and spread over the seeds of each model, with the models side by side."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from lightning_xai.core.shapes import Failed, Section, Stat
from lightning_xai.reporting.report import Report
from lightning_xai.reporting.runs import (
    ComparedRun,
    cautions,
    conditions,
    describe,
    differences,
    load_runs,
    who_has,
)
from lightning_xai.reporting.words import class_name

KEY = ["audit", "split", "explainer", "stat"]
STAT_COLUMNS = ["model", "settings", *KEY, "mean", "sd", "low", "high", "runs", "n", "headline"]
PREDICTION_COLUMNS = ["model", "split", "class", "count", "share", "sd", "runs"]


@dataclass(eq=False, repr=False)
class Comparison:
    """Several runs, compared.

    Attributes:
        runs: The runs, each with the model that it is a seed of.
        stats: A row for each model and stat. `sd` is the sample standard deviation over its runs. A lone
            run has none, and keeps its own interval in `low` and `high`. `settings` is empty unless runs
            measured the stat differently; such runs are never averaged. `n` is the least of any run.
        predictions: How often each model predicts each class on each split, averaged over its runs.
        warnings: Why runs cannot be compared, or only with care.
    """

    runs: list[ComparedRun]
    stats: pd.DataFrame
    predictions: pd.DataFrame
    warnings: list[str]

    def save(self, folder: str | Path) -> None:
        """Write `comparison.html`, `comparison.md`, `comparison.csv` and `predictions.csv`."""
        from lightning_xai.reporting.comparison_files import write

        write(self, Path(folder))

    def __repr__(self) -> str:
        from lightning_xai.reporting.comparison_files import markdown

        return markdown(self)


def compare(runs: Sequence[str | Path | Report], out: str | Path | None = None) -> Comparison:
    """Compare runs, given as their folders or their reports, and save the result in `out` if given."""
    loaded = load_runs(runs)
    stats, warnings = _stats(loaded)
    comparison = Comparison(loaded, stats, _predictions(loaded), warnings + cautions(loaded))
    if out is not None:
        comparison.save(out)
    return comparison


def _stats(runs: list[ComparedRun]) -> tuple[pd.DataFrame, list[str]]:
    measured: dict[tuple[str, ...], list[tuple[ComparedRun, Section, Stat]]] = {}
    for run in runs:
        for section in run.report.sections:
            for s in section.stats:
                measured.setdefault((section.name, s.split, s.explainer, s.stat), []).append(
                    (run, section, s)
                )
    # The usual kind of check always has its column, so that every comparison has the same ones.
    marks = list(
        dict.fromkeys([f"failed_{Failed.check}", *(c for run in runs for c in run.report.failed_columns())])
    )
    rows = []
    conflicts: dict[tuple[str, str], dict[str, None]] = {}
    for key, entries in measured.items():
        settings = [conditions(*entry) for entry in entries]
        differing = differences(settings)
        for name in differing:
            values = who_has(
                (run, each.get(name)) for (run, _, _), each in zip(entries, settings, strict=True)
            )
            conflicts.setdefault((name, values), {})[key[0]] = None
        groups: dict[tuple[str, str], list[tuple[ComparedRun, Section, Stat]]] = {}
        for entry, each in zip(entries, settings, strict=True):
            groups.setdefault((entry[0].model, describe(each, differing)), []).append(entry)
        rows += [(*label, *key, *_pool(group, marks)) for label, group in groups.items()]
    warnings = [
        f"Not comparable in {', '.join(audits)}: the setting {name} differs ({values}). "
        "These runs are shown apart and not averaged."
        for (name, values), audits in conflicts.items()
    ]
    table = pd.DataFrame(rows, columns=STAT_COLUMNS + marks)
    return table.astype(dict.fromkeys(["mean", "sd", "low", "high"], float)), warnings


def _pool(group: list[tuple[ComparedRun, Section, Stat]], marks: list[str]) -> tuple:
    values = [stat.value for _, _, stat in group]
    _, section, first = group[0]
    spread = (statistics.stdev(values), None, None) if len(group) > 1 else (None, first.low, first.high)
    return (
        statistics.fmean(values),
        *spread,
        len(group),
        min(stat.n for _, _, stat in group),
        first.logged and first.stat in section.headline,
        *(
            any(first.explainer in run.report.failed_columns().get(mark, ()) for run, _, _ in group)
            for mark in marks
        ),
    )


def _predictions(runs: list[ComparedRun]) -> pd.DataFrame:
    counts: dict[tuple[str, str], list[pd.Series]] = {}
    for run in runs:
        about = run.report.about
        if not about.get("classes"):
            continue
        # Each sample appears once for every score that any audit gave it.
        samples = run.report.samples.drop_duplicates(["split", "index"])
        for split, predicted in samples.groupby("split", sort=False, observed=True)["prediction"]:
            tally = predicted.value_counts().rename(lambda value, about=about: class_name(value, about))
            if not (tally := tally.groupby(level=0).sum()).empty:
                counts.setdefault((run.model, str(split)), []).append(tally)
    rows = []
    for (model, split), tallies in counts.items():
        table = pd.concat(tallies, axis=1, ignore_index=True).fillna(0)  # A class that a run never predicts.
        shares = table / table.sum()
        columns = [table.mean(axis=1), shares.mean(axis=1), shares.std(axis=1)]
        summary = pd.concat(columns, axis=1).sort_values(1, ascending=False, kind="stable")
        rows += [(model, split, *row, len(tallies)) for row in summary.itertuples()]
    return pd.DataFrame(rows, columns=PREDICTION_COLUMNS)
