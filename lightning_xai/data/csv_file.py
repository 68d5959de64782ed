"""Reading a CSV file into numbers and text, with no silent guess."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from lightning_xai.data.class_names import plain_name

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 30
GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
NUMBER_GAPS = {"none", "-", "--", "."}  # In a column of text these can be real values.
# A number with a sign, a currency, a short unit or grouped digits.
NUMBER_LIKE = r"(?:[A-Z]{3}\s)?[^\w<>]*\d[\d\s.,'\u2019]*(?:[eE][-+]?\d+|\s[^\W\d]{1,3})?[^\w+]*"


def read_table(
    path: Path,
    target: str,
    split_by: str | None = None,
    categorical: Sequence[str] = (),
    drop: Sequence[str] = (),
    encoding: str = "utf-8",
    decimal: str | None = None,
) -> pd.DataFrame:
    """Columns of floats or of text, with NaN for gaps, indexed by line number."""
    cells = _cells(path, target, encoding)
    for name in (target, *([split_by] if split_by else []), *categorical, *drop):
        alike = [name] if name in cells else [own for own in cells if plain_name(own) == plain_name(name)]
        if len(alike) != 1:
            raise ValueError(f"{path} has no column {name!r}. It has {list(cells)}.")
        cells = cells.rename(columns={alike[0]: name})
    cells = cells.drop(columns=list(drop))
    decimal = decimal or _decimal_mark(cells.drop(columns=list(categorical), errors="ignore"))
    return pd.DataFrame({name: _column(cells[name], path, decimal, name in categorical) for name in cells})


def _cells(path: Path, target: str, encoding: str) -> pd.DataFrame:
    if not path.is_file():
        raise FileNotFoundError(f"No file {path.absolute()}. Give the path of a CSV file.")
    try:
        lines = io.StringIO(path.read_text(encoding).removeprefix("\ufeff")).readlines()
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text. Save it as 'CSV UTF-8', or give its `encoding`, such as cp1252 "
            "or utf-16."
        ) from error
    start, separator = _header(lines, target, path)
    rows = dict(_rows(lines, start, separator, path))
    names = rows.pop(min(rows))
    rows = {line: row for line, row in rows.items() if any(row) and row != names}
    if not rows:
        raise ValueError(f"{path} has a header but no rows.")
    named = max(index for index, name in enumerate(names) if name) + 1
    for line, row in rows.items():
        if len(row) < named or any(row[len(names) :]):
            raise ValueError(
                f"Line {line} of {path} has {len(row)} cell(s) where the header has {len(names)}. "
                f"Remove notes and cut-off rows, and put quotes around values that hold {separator!r}."
            )
    if any(re.fullmatch(r"(grand )?totals?:?|sum", cell, re.IGNORECASE) for cell in rows[max(rows)][:1]):
        raise ValueError(f"Line {max(rows)} of {path} is a row of totals, not a sample. Remove it.")
    columns = {}
    for index, name in enumerate(names):
        values = [row[index] if index < len(row) else "" for row in rows.values()]
        counts = any(values == [str(first + i) for i in range(len(values))] for first in (0, 1))
        if not name and (counts or not any(values)):  # Row numbers, or the trace of a stray separator.
            continue
        if not name or name in columns:
            raise ValueError(f"Column {index + 1} of {path} needs a name of its own; it has {name!r}.")
        columns[name] = values
    return pd.DataFrame(columns, index=list(rows), dtype=object)


def _rows(lines: list[str], start: int, separator: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    width, line = lines[start].count(separator), start + 1
    unclosed = "opens a quote that swallows the rows below it. Close or remove the quote."
    try:
        for row in reader:
            if any("\n" in cell and cell.partition("\n")[2].count(separator) >= width for cell in row):
                raise ValueError(f"Line {line} of {path} {unclosed}")
            yield line, [" ".join(cell.split()) for cell in row]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"Line {line} of {path} {unclosed} ({error})") from error


def _decimal_mark(cells: pd.DataFrame) -> str:
    """A comma where some number proves it and none has a point. 1,234 alone proves nothing."""
    values = pd.Series(cells.to_numpy().ravel())
    commas = values[values.str.contains(",", regex=False)]
    proven = commas.str.fullmatch(r"[-+]?(?:\d+,(?:\d{1,2}|\d{4,})|0,\d+)").any()
    return "," if proven and not values.str.fullmatch(r"[-+]?\d*\.\d+").any() else "."


def _header(lines: list[str], target: str, path: Path) -> tuple[int, str]:
    """The header is the first line that names the target, which also settles the separator."""
    for start, line in enumerate(lines[:MAX_TITLE_LINES]):
        for separator in SEPARATORS:
            names = [
                name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            ]
            if plain_name(target) in map(plain_name, names) and sum(map(bool, names)) > 1:
                return start, separator
    first = next((line.strip()[:300] for line in lines if line.strip()), "")
    raise ValueError(
        f"No header of {path} has the column {target!r}; the file starts with {first!r}. Give `target` as "
        "the header spells it, and separate columns with commas, semicolons, tabs or bars."
    )


def _column(cells: pd.Series, path: Path, decimal: str, categorical: bool) -> pd.Series:
    cells = cells.mask(cells.str.lower().isin(GAPS))
    if categorical:
        return cells
    values = cells.mask(cells.str.lower().isin(NUMBER_GAPS)).dropna().str.replace("\u2212", "-")
    mark = re.escape(decimal)
    plain = values.str.fullmatch(rf"[-+]?(?:\d+{mark}?\d*|{mark}\d+)(?:[eE][-+]?\d+)?").astype(bool)
    if plain.all():
        return values.str.replace(decimal, ".").map(float).astype(float).reindex(cells.index)
    if values.str.fullmatch(NUMBER_LIKE).mean() < 0.5:
        return cells
    line = plain.idxmin()
    other = "." if decimal == "," else ","
    fix = f"If {other!r} is the decimal mark, give decimal={other!r}. " if other in values[line] else ""
    raise ValueError(
        f"Line {line} of {path} has {values[line]!r} in the column {cells.name!r}, which otherwise looks "
        f"like numbers. {fix}Write plain numbers with no units or thousands marks and leave gaps empty, or "
        "list the column under `categorical` or `drop`."
    )
