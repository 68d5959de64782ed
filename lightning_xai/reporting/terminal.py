"""The report as plain text: findings, then the headline stats."""

import textwrap
from collections.abc import Container

from lightning_xai.core.shapes import Section, Stat
from lightning_xai.reporting.report import Report
from lightning_xai.reporting.summary import Row, headline_stats, pivot, unlogged_splits
from lightning_xai.reporting.words import interval, marked, number, printable, run_line, shorten

WIDTH = 100
GAP = "  "


def render(report: Report) -> str:
    failed = report.failed()
    title = f"Explanation audit of {report.about.get('model', 'a model')}"
    lines = [*_wrap("", ", ".join([title, *run_line(report.about)])), ""]
    for _, finding in report.findings():
        lines += _wrap(f"{finding.level.upper():<8}", finding.text)
    for note in report.notes:
        lines += _wrap("NOTE    ", note)
    for section in report.sections:
        if table := _table(section, failed):
            lines += ["", *_wrap("", f"{section.title} ({section.name})"), *table]
    lines += ["", "Brackets hold 95% intervals. The split named id is the clean data."]
    if rungs := {split for section in report.sections for split in unlogged_splits(section)}:
        lines.append(f"The ladder's {len(rungs)} conditions are averaged by severity; the page has each.")
    return "\n".join(lines)


def _wrap(lead: str, text: str) -> list[str]:
    return textwrap.wrap(printable(text), WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead))


def _cell(stat: Stat | None) -> str:
    return f"{number(stat.value)} {interval(stat.low, stat.high)}".strip() if stat else "-"


def _lines(names: list[str], rows: list[Row], failed: Container[str]) -> list[str]:
    rows = [Row(r.split, r.explainer, {n: r.stats[n] for n in names if n in r.stats}) for r in rows]
    rows = [row for row in rows if row.stats]
    columns = [
        ["explainer", *(marked(shorten(row.explainer, 20), row.explainer, failed) for row in rows)],
        ["split", *(shorten(row.split, 24) for row in rows)],
        *([shorten(name, 30), *(_cell(row.stats.get(name)) for row in rows)] for name in names),
        ["n", *(row.n for row in rows)],
    ]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns if any(column[1:])]
    return [(GAP + GAP.join(cells)).rstrip() for cells in zip(*padded, strict=True)]


def _table(section: Section, failed: Container[str]) -> list[str]:
    """As many stats side by side as fit; the rest continue below."""
    names, rows = pivot(headline_stats(section))
    lines: list[str] = []
    while names:
        count = len(names)
        while count > 1 and max(map(len, _lines(names[:count], rows, failed))) > WIDTH:
            count -= 1
        lines += [*([""] if lines else []), *_lines(names[:count], rows, failed)]
        names = names[count:]
    return lines
