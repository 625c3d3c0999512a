"""Read a CSV file with one curve in each row."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd

from fdm.errors import FdmError, require
from fdm.space.layout import Axis

SEPARATORS = ";\t, "  # in order of preference: beside a semicolon, a comma is a decimal mark
MISSING = ["", "na", "n/a", "nan", "null", "#n/a"]


def read_table(
    path: Path, header: bool | None, index_column: bool | None, gaps: bool
) -> tuple[np.ndarray, Axis]:
    """The values, and the axis that a numeric header labels. None leaves a choice to the file.

    With `gaps`, rows and last columns of empty cells are missing values and not padding.
    """
    # Labels are not kept, so a letter in another encoding does no harm.
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    require("\0" not in text, f"{path} is not UTF-8 text; save it as CSV in UTF-8")
    numbers, rows = _rows(path, text, gaps)
    cells = pd.Series([cell for row in rows for cell in row]).str.strip()
    shape = len(rows), len(rows[0])
    values = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").to_numpy(float)
    words = (np.isnan(values) & ~cells.str.lower().isin(MISSING).to_numpy()).reshape(shape)
    values, blank_corner = values.reshape(shape), cells[0] == ""
    # "1,234" in a file that also has decimal points is a thousands mark, not a decimal comma.
    marks = [cells[np.isfinite(values).ravel()].str.contains(m, regex=False).any() for m in ",."]
    require(not all(marks), f"{path} has both commas and points in its numbers; use one mark")

    def ask(what: str, name: str) -> FdmError:
        return FdmError(
            f"the first {what} of {path} could be labels or data; set `{name}` to true if "
            "it is labels, or to false"
        )

    if header is None:
        header = bool(words[0, 1:].mean() > 0.5 if shape[1] > 1 else words[0, 0])
        header |= shape[0] > 1 and bool(words[0, 0]) and not words[1:, 0].any()
        header |= shape[0] > 1 and blank_corner and _counts(values[0, 1:], values[1:, 1:], True)
        if not header and _counts(values[0, 1:], values[1:, 1:]):
            raise ask("row", "header")
    body = slice(int(header), None)
    require(len(values[body]), f"{path} has a header and no values")
    if index_column is None:
        index_column = shape[1] > 1 and (words[body, 0].mean() > 0.5 or (header and blank_corner))
        if not index_column and _counts(values[body, 0], values[body, 1:].T):
            raise ask("column", "index_column")
    columns = slice(int(index_column), None)
    for row, column in np.add(np.argwhere(words[body, columns])[:1], [header, index_column]):
        raise FdmError(
            f"line {numbers[row]} of {path} has {rows[row][column]!r} in column {column + 1}, "
            "which is not a number"
        )
    kept = values[body, columns]
    for name, lines, summaries in ("row", kept, (np.sum, np.mean)), ("column", kept.T, (np.sum,)):
        for summary in summaries if min(kept.shape) > 3 and np.ptp(lines[-1]) > 0 else ():
            require(
                not np.all(abs(summary(lines[:-1], 0) - lines[-1]) < 0.01 * lines[:-1].std(0)),
                f"the last {name} of {path} is the {summary.__name__} of the others; remove it",
            )
    labels = values[0, columns]
    coordinates = labels.tolist() if header and _monotone(labels) else None
    return kept, Axis(size=len(labels), coordinates=coordinates)


def _rows(path: Path, text: str, gaps: bool) -> tuple[list[int], list[list[str]]]:
    """Line numbers and cells of the table, without titles, comments and blank lines."""
    lines = {
        number: line.strip(" ")
        for number, line in enumerate(text.split("\n"), start=1)
        if line.strip(" " if gaps else SEPARATORS + '"') and not line.startswith(("# ", "#\t"))
    }
    require(lines, f"{path} holds no values")
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    try:
        separator = sniffer.sniff(lines[max(lines)][-4096:].replace('"', ""), SEPARATORS).delimiter
    except csv.Error:  # a single column
        separator = ","
    try:
        reader = csv.reader(lines.values(), delimiter=separator, skipinitialspace=True)
        table = [(list(lines)[reader.line_num - 1], row) for row in reader]
    except csv.Error as error:
        raise FdmError(f"cannot read {path}: {error}") from error
    width = int(np.median([len(row) for _, row in table[len(table) // 2 :]]) + 0.5)

    def is_title(row: list[str]) -> bool:
        numeric = pd.to_numeric(pd.Series(row).str.replace(",", "."), errors="coerce").notna()
        short = sum(map(bool, row)) < min(max(2, width - 2), width) or len(row) > width
        return short and bool(row[0]) and not numeric[0] and numeric.sum() <= len(row) / 2

    while len(table) > 1 and is_title(table[0][1]):
        table.pop(0)
    if not gaps and width > 1 and all(row[-1] == "" for _, row in table[1:] or table):
        table = [(number, row[:-1] if row[-1] == "" else row) for number, row in table]
        width -= 1
    first = table[0][1]
    if len(first) == width - 1 and all(cell[:1].isalpha() for cell in first):
        first.insert(0, "")  # R writes no corner cell
    for number, row in table:
        require(
            len(row) == width,
            f"line {number} of {path} has {len(row)} values and other lines have {width}; "
            "rows must be equally long",
        )
    return [number for number, _ in table], [row for _, row in table]


def _monotone(line: np.ndarray) -> bool:
    return len(line) > 1 and bool(np.all(np.diff(line) > 0) or np.all(np.diff(line) < 0))


def _counts(line: np.ndarray, others: np.ndarray, lenient: bool = False) -> bool:
    """Whether a row of numbers looks like labels beside the `others`."""
    if lenient:
        return _monotone(line)
    if len(line) < 3 or not others.size or not np.isfinite(line).all():
        return False
    even = _monotone(line) and np.allclose(np.diff(line), line[1] - line[0], rtol=1e-2)
    alone = len(line) >= 8 and _monotone(line) and np.mean([*map(_monotone, others)]) < 0.1
    codes = len(set(line)) == len(line) and np.all(line % 1 == 0) and np.mean(others % 1 == 0) < 0.5
    return bool(even or alone or codes)
