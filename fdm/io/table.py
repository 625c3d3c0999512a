"""A CSV file as a spreadsheet saves it, parsed by pandas. What is ambiguous is refused."""

import csv
import io
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes

from fdm.errors import FdmError, require
from fdm.io.array import IN_MEMORY

SEPARATORS = ";\t,| "  # in order of preference: beside a semicolon, a comma is a decimal mark
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "cp1252", "latin_1"]
SAMPLE = 2000  # lines that show the separator, the titles and the decimal mark
COMMENT = ("# ", "#\t")
GAPS = r"|[-–—]+|na|n/a|nan|null|none|#n/a|#nv"  # noqa: RUF001
GROUPING = r"[\s'’]"  # noqa: RUF001


@dataclass
class Table:
    """`cells` has the header's names, and the lines' numbers as its index."""

    path: Path
    cells: pd.DataFrame
    named: bool
    decimal: str = "."

    def parsed(self) -> tuple[np.ndarray, np.ndarray]:
        """The numbers, and where there is a word instead."""
        values, words = np.empty(self.cells.shape), np.zeros(self.cells.shape, bool)
        plain = np.array([kind.kind in "biuf" for kind in self.cells.dtypes])
        values[:, plain] = self.cells.loc[:, plain].to_numpy(float, na_value=np.nan)
        if not plain.all():
            found = numbers(self.cells.loc[:, ~plain].to_numpy(object), self.decimal)
            values[:, ~plain], words[:, ~plain] = found
        return values, words

    def require_numbers(self, words: np.ndarray, columns: list[int]) -> None:
        for row, k in np.argwhere(words[:, columns])[:1]:
            raise FdmError(
                f"line {self.cells.index[row]} of {self.path} has "
                f"{self.cells.iat[row, columns[k]]!r} in column {columns[k] + 1}, which is not a "
                f"number with the decimal mark {self.decimal!r}"
            )


def numbers(cells: np.ndarray, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """Cells as they are shown: 1,234.5 or (12) or 5% or $3. And which of them are words."""
    codes, distinct = pd.factorize(cells.ravel())
    text = pd.Series([*map(str, distinct), ""], dtype=object).str.strip()
    bare = text.str.replace(r"\s*[$€£¥%]\s*", "", regex=True).str.replace("\u2212", "-")
    bare = bare.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    mark = rf"(?:{GROUPING}|[{',' if decimal == '.' else '.'}])"
    grouped = bare.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+([{decimal}]\d*)?")
    bare = bare.mask(grouped, bare[grouped].str.replace(mark, "", regex=True))
    if decimal == ",":
        bare = bare.str.translate(str.maketrans(",.", ".?"))
    values = pd.to_numeric(bare, errors="coerce").to_numpy(float)
    values = values / np.where(text.str.endswith("%"), 100, 1)
    words = np.isnan(values) & ~text.str.fullmatch(GAPS, case=False).to_numpy(bool)
    return values[codes].reshape(cells.shape), words[codes].reshape(cells.shape)


def read_table(
    source: Path | pd.DataFrame, header: bool | None, decimal: str | None, gaps: bool = False
) -> Table:
    """None leaves a choice to the file. With `gaps`, empty cells at the edges are not padding."""
    if isinstance(source, pd.DataFrame):
        cells = source.reset_index() if any(source.index.names) else source
        named = not isinstance(source.columns, pd.RangeIndex)
        cells = cells.set_axis([*map(str, cells.columns)], axis=1).set_axis(
            range(1, len(cells) + 1)
        )
        return Table(IN_MEMORY, cells, named)
    text = str(
        from_bytes(source.read_bytes(), cp_isolation=ENCODINGS, threshold=100).best() or ""
    ).rstrip("\x1a")
    # A line break within quotes is part of a cell, and so of its line.
    text = re.sub(r'"(?<![^,;\t|\n]")[^"]*"', lambda cell: " ".join(cell[0].splitlines()), text)
    padding = " " if gaps else SEPARATORS + '"'
    lines = {
        number: line.strip(" ")
        for number, line in enumerate(text.splitlines(), start=1)
        if line.strip(padding) and not line.startswith("sep=")
    }
    require(lines and "\0" not in text, f"{source} holds no values as text")
    plain = [line for line in lines.values() if not line.startswith(COMMENT)] or [""]
    separator = _separator(plain)
    # np.savetxt writes its header as a comment, and a well may be called # 1.
    full = plain[-1].count(separator) if separator != " " else 0
    lines = {
        k: one
        for k, one in lines.items()
        if not one.startswith(COMMENT) or 0 < full == one.count(separator)
    }
    require(lines, f"{source} holds no values")
    places, body = list(lines), list(lines.values())
    rows = [*csv.reader(body[:SAMPLE], delimiter=separator, skipinitialspace=True)]
    width = int(np.median([len(row) for row in rows[len(rows) // 2 :]]) + 0.5)
    start = next((k for k, row in enumerate(rows[:-1]) if not _is_title(row, width)), len(rows) - 1)
    first, rows = rows[start], rows[start:]
    first[0] = first[0].removeprefix("# ")
    if len(first) == width - 1 and all(cell[:1].isalpha() for cell in first):
        # R writes no corner cell. Or else the other lines end in a separator.
        first.insert(0 if any(row[-1] for row in rows[1:]) else width, "")
    decimal = decimal or _decimal(source, rows[1:] or rows, separator)
    if header is None:
        header = _has_header(source, [row for row in rows[:50] if len(row) == width], decimal)
    start += header
    require(body[start:], f"{source} has a header and no values")
    places, body = places[start:], body[start:]
    for place, line in zip(places, body, strict=True):  # pandas would pad a short one
        if line.count(separator) != width - 1 or '"' in line or separator == " ":
            count = len(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
            require(
                count == width,
                f"line {place} of {source} has {count} values and other lines have {width}; "
                "rows must be equally long",
            )
    cells = pd.read_csv(
        io.StringIO("\n".join(body)),
        sep=separator,
        header=None,
        decimal=decimal,
        skipinitialspace=True,
        low_memory=False,
    )
    names = [name.strip() for name in [*first, *[""] * width][:width]]
    cells.columns = names if header else [""] * width
    cells.index = places[: len(cells)]
    used = np.flatnonzero(cells.notna().any().to_numpy() | (cells.columns != ""))
    require(len(used) or gaps, f"{source} holds no values")
    return Table(source, cells if gaps else cells.iloc[:, used[0] : used[-1] + 1], header, decimal)


def _separator(lines: list[str]) -> str:
    """The first that splits most of the lines, outside their quotes."""
    bare = [re.sub(r'"[^"]*"', "", line) for line in lines[:SAMPLE][-50:]]
    return next(
        (one for one in SEPARATORS if 2 * sum(one in line for line in bare) > len(bare)), ","
    )


def _is_title(row: list[str], width: int) -> bool:
    short = sum(map(bool, row)) < min(max(2, width - 2), width) or len(row) > width
    numeric = [bool(re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", cell.strip())) for cell in row]
    return short and bool(row[0]) and not numeric[0] and sum(numeric) <= len(row) / 2


def _decimal(path: Path, rows: list[list[str]], separator: str) -> str:
    """1,5 and 0,543 and 1.234,5 show a decimal comma. 2,543 may be a number of thousands."""
    cells = "\n".join(itertools.chain(*rows[: 1 + 20000 // len(rows[0])]))
    shapes = set(re.sub(r"(?<=\d)\d|(?<=[.,])\d", "0", re.sub("[1-9]", "1", cells)).split("\n"))
    shapes = {re.sub(rf"[-+\u2212()$€£¥%]|[eE][-+]?\d+$|{GROUPING}", "", one) for one in shapes}
    shown, doubtful = set(), set()
    for mark, other in ".,", ",.":
        for shape in shapes:
            if re.fullmatch(rf"1\d{{0,2}}[{mark}]\d{{3}}", shape):
                doubtful.add(mark)
            elif re.fullmatch(
                rf"\d*[{mark}]\d+|1\d{{0,2}}([{other}]\d{{3}})+([{mark}]\d+|[{other}]\d{{3}})",
                shape,
            ):
                shown.add(mark)
    usual = "," if separator == ";" else "."
    if len(shown) == 1:
        return shown.pop()
    require(not shown, f"{path} has both commas and points as decimal marks; use one mark")
    # Thousands beside smaller whole numbers, in one column.
    mixed = (
        any(map(str.isdigit, one)) and any(mark in "".join(one) for mark in doubtful)
        for one in zip(*rows, strict=False)
    )
    bare = any(mixed)
    require(
        not doubtful or (doubtful == {usual} and not bare),
        f"the numbers of {path}, such as 2{min(doubtful, default='')}543, could be thousands or "
        "decimals; set `decimal` to the decimal mark, . or ,",
    )
    return usual if doubtful or separator == ";" else "."


def _has_header(path: Path, rows: list[list[str]], decimal: str) -> bool:
    if len(rows) < 2:
        return False
    values, words = numbers(np.array(rows, object), decimal)
    above_numbers = words[0, words[1:].mean(0) < 0.5]
    if above_numbers.any() and (above_numbers.mean() > 0.5 or above_numbers[0]):
        return True
    if (
        words[0, 0]
        and re.sub(r"\d", "", rows[0][0]).lower() in ("id", "name", "station", "date", "time")
        and monotone(values[0, 1:])
    ):
        return True
    if rows[0][0] == "" and monotone(values[0, 1:]):
        return True
    if looks_like_labels(values[0, 1:], values[1:, 1:]):
        raise ask(path, "row", "header")
    return False


def ask(path: Path, what: str, option: str) -> FdmError:
    return FdmError(
        f"the first {what} of {path} could be labels or data; set `{option}` to true if it is "
        "labels, or to false"
    )


def monotone(line: np.ndarray) -> bool:
    return len(line) > 1 and bool(np.all(np.diff(line) > 0) or np.all(np.diff(line) < 0))


def looks_like_labels(line: np.ndarray, others: np.ndarray) -> bool:
    """Evenly spaced, or the only one in order, or the only one of whole numbers."""
    if len(line) < 3 or not others.size or not np.isfinite(line).all():
        return False
    even = monotone(line) and np.allclose(np.diff(line), line[1] - line[0], rtol=1e-2)
    alone = len(line) >= 8 and monotone(line) and np.mean([*map(monotone, others)]) < 0.1
    codes = len(set(line)) == len(line) and np.all(line % 1 == 0) and np.mean(others % 1 == 0) < 0.5
    return bool(even or alone or codes)
