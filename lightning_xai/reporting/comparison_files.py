"""A comparison as tables, written as a page, as Markdown and as CSV."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_xai.core.shapes import CLEAN
from lightning_xai.reporting.comparison import Comparison
from lightning_xai.reporting.store import write_atomically
from lightning_xai.reporting.summary import unlogged_splits
from lightning_xai.reporting.words import FAILED_MARK, interval, number, printable, shorten, split_name

TOP_CLASSES = 5
HOW_TO_READ = (
    "Cells give the mean over a model's runs ± their standard deviation. "
    "For a model with one run, brackets hold that run's 95% interval."
)
Cell = tuple[str, str]  # A value, and its spread.


@dataclass(frozen=True)
class ComparisonTable:
    title: str
    caption: str
    names: list[str]  # The heads of the columns that name a row.
    heads: list[str]
    rows: list[tuple[list[str], list[Cell]]]


@dataclass(frozen=True)
class Chapter:
    title: str
    guide: str
    tables: list[ComparisonTable]


def write(comparison: Comparison, folder: Path) -> None:
    from lightning_xai.reporting.page import fill

    page = fill("comparison.html", comparison=comparison, chapters=_chapters(comparison), how=HOW_TO_READ)
    files = {
        "comparison.html": page,
        "comparison.md": markdown(comparison),
        "comparison.csv": _csv(comparison.stats),
        "predictions.csv": _csv(comparison.predictions),
    }
    for name, text in files.items():
        write_atomically(folder / name, text.encode())


def markdown(comparison: Comparison) -> str:
    blocks = ["# Comparison of runs", HOW_TO_READ]
    blocks += [f"**Warning.** {_escape(warning)}" for warning in comparison.warnings]
    for chapter in _chapters(comparison):
        blocks += [f"## {_escape(chapter.title)}", _escape(chapter.guide)]
        for table in chapter.tables:
            blocks += [
                f"### {_escape(table.title)}" if table.title else "",
                _escape(table.caption),
                _pipes(table),
            ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _chapters(comparison: Comparison) -> list[Chapter]:
    stats = comparison.stats[comparison.stats["headline"].astype(bool)]
    sections = [section for run in comparison.runs for section in run.report.sections]
    chapters = []
    for audit, found in stats.groupby("audit", sort=False):
        alike = [section for section in sections if section.name == audit]
        readings = {name: reading for section in alike for name, reading in section.headline.items()}
        tables = [
            _stat_table(name, reading, found[found["stat"] == name])
            for name, reading in readings.items()
            if name in set(found["stat"])
        ]
        chapters.append(Chapter(f"{alike[0].title} ({audit})", alike[0].guide, tables))
    # The ladder's conditions are left to the CSV files.
    unlogged = {split for section in sections for split in unlogged_splits(section)}
    splits = comparison.predictions.groupby("split", sort=False)
    if tables := [_class_table(str(split), found) for split, found in splits if split not in unlogged]:
        guide = (
            f"The {TOP_CLASSES} classes that each model predicts most often. Counts are means over its runs."
        )
        chapters.append(Chapter("Predicted classes", guide, tables))
    return [*chapters, Chapter("Runs", "", [_run_table(comparison)])]


def _stat_table(name: str, reading: str, found: pd.DataFrame) -> ComparisonTable:
    splits = sorted(found["split"].unique(), key=lambda split: split != CLEAN)
    explained = bool(found["explainer"].any())
    rows = []
    for explainer, of_explainer in found.groupby("explainer", sort=False):
        for (model, settings), of_model in of_explainer.groupby(["model", "settings"], sort=False):
            cells = {row["split"]: _cell(row, of_model["runs"].max()) for row in of_model.to_dict("records")}
            names = [f"{model} with {shorten(settings, 80)}" if settings else model]
            if explained:
                failed = of_model.filter(like="failed_").any(axis=None)
                names.insert(0, f"{explainer} {FAILED_MARK}" if failed else explainer)
            counted = (str(of_model["runs"].max()), "")
            rows.append((names, [*(cells.get(split, ("", "")) for split in splits), counted]))
    heads = [*map(split_name, splits), "runs"]
    return ComparisonTable(name, reading, ["explainer", "model"] if explained else ["model"], heads, rows)


def _cell(row: dict[str, Any], runs: int) -> Cell:
    spread = f"± {number(row['sd'])}" if row["runs"] > 1 else ""
    if pd.notna(row["low"]):
        spread = interval(row["low"], row["high"])
    return number(row["mean"]), spread if row["runs"] == runs else f"{spread} ({row['runs']} of {runs})"


def _class_table(split: str, found: pd.DataFrame) -> ComparisonTable:
    rows = []
    for row in found.groupby("model", sort=False).head(TOP_CLASSES).to_dict("records"):
        count = f"{row['count']:,.1f}".removesuffix(".0")
        spread = f"± {row['sd']:.1%}" if row["runs"] > 1 else ""
        rows.append(([row["model"], row["class"]], [(count, ""), (f"{row['share']:.1%}", spread)]))
    return ComparisonTable(split_name(split), "", ["model", "class"], ["count", "share"], rows)


def _run_table(comparison: Comparison) -> ComparisonTable:
    facts = {"train_seed": "seed", "stage": "stage", "epoch": "epoch"}
    rows = []
    for run in comparison.runs:
        values = [run.report.about.get(fact) for fact in facts]
        rows.append(([run.model, run.name], [("" if value is None else str(value), "") for value in values]))
    return ComparisonTable("", "", ["model", "run"], list(facts.values()), rows)


def _pipes(table: ComparisonTable) -> str:
    """Padded, so that it reads in a terminal too."""
    lines = [[_escape(head) for head in table.names + table.heads]]
    lines += [
        [*map(_escape, names), *(" ".join(cell).strip() for cell in cells)] for names, cells in table.rows
    ]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _escape(text: str) -> str:
    # An underscore inside a word starts no emphasis.
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _csv(table: pd.DataFrame) -> str:
    """A spreadsheet would run a name that starts like a formula. An apostrophe keeps it text."""

    def safe(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell

    return table.map(safe).to_csv(index=False)
