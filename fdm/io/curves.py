"""A table with one curve in each row: which of its columns are the curve."""

import fnmatch
import re
from collections import Counter

import numpy as np

from fdm.errors import FdmError, require
from fdm.io.array import Array
from fdm.io.table import Table, ask, looks_like_labels, monotone, numbers
from fdm.space.axis import Axis

MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
FOOTERS = r"(?i)total|sum|mean|average|median|st(d|d?dev|d dev)|min(imum)?|max(imum)?|count"
LABELS = r"(year|yr|month|day|doy|hour|index|no|nr|station|total|annual|mean|average|sum|\w*_id|id)"


def curves(
    table: Table, index_column: bool | None, columns: str | list | None, gaps: bool
) -> Array:
    path, names = table.path, list(table.cells.columns)
    values, words = table.parsed()
    labels = words.sum(0) > np.isfinite(values).sum(0)
    labels |= np.isnan(values).all(0) & table.named & (not gaps)
    labels[0] |= bool(index_column or (index_column is None and table.named and not names[0]))
    labels[0] &= len(names) > 1 and (index_column is not False)
    if columns is not None:
        kept = chosen(table, columns, labels)
    else:
        kept = np.flatnonzero(~labels).tolist()
        require(kept, f"{path} has no column of numbers")
        if (
            index_column is None
            and not labels[0]
            and looks_like_labels(values[:, 0], values[:, 1:].T)
        ):
            raise ask(path, "column", "index_column")
        _require_one_kind(table, values, kept, index_column is False)
    table.require_numbers(words, kept)
    first, values = values[:, 0], values[:, kept]
    last = str(table.cells.iat[-1, 0]).strip()
    require(not re.fullmatch(FOOTERS, last), f"the last row of {path} is the {last}; remove it")
    for name, lines, summaries in (
        ("row", values, (np.sum, np.mean)),
        ("column", values.T, (np.sum,)),
    ):
        for summary in summaries if min(values.shape) > 3 and np.ptp(lines[-1]) > 0 else ():
            require(
                not np.all(abs(summary(lines[:-1], 0) - lines[-1]) < 0.01 * lines[:-1].std(0)),
                f"the last {name} of {path} is the {summary.__name__} of the others; remove it",
            )
    heads = [names[k] for k in kept]
    positions = numbers(np.array(heads, object), table.decimal)[0]
    axis = Axis(size=len(kept), coordinates=positions.tolist() if monotone(positions) else None)
    if table.named and not axis.coordinates:
        axis = Axis(size=len(kept), labels=heads)
    rows = Axis(size=len(values))
    if (
        0 not in kept
        and monotone(first)
        and not np.array_equal(first - first[0] % 2, range(len(first)))
    ):
        rows = Axis(size=len(values), name=names[0], coordinates=first.tolist())  # not just a count
    others = [name or f"column {k + 1}" for k, name in enumerate(names) if k not in kept]
    notes = (f"{path}: left out {', '.join(others[:8])}{', ...' * (len(others) > 8)}",) * bool(
        others
    )
    return Array(values, path, axes=[rows, axis], notes=notes)


def chosen(table: Table, columns: str | list, labels: np.ndarray) -> list[int]:
    """A wildcard passes over the columns of `labels`."""
    names, found = list(table.cells.columns), []

    def place(name: str) -> int:
        counted = name.isdigit() and 1 <= int(name) <= len(names)
        require(
            name in names or counted,
            f"{table.path} has no column {name!r} among its {len(names)}: {' '.join(names[:40])}",
        )
        return names.index(name) if name in names else int(name) - 1

    for item in map(str, columns if isinstance(columns, list | tuple) else [columns]):
        matched = [k for k, name in enumerate(names) if fnmatch.fnmatchcase(name, item)]
        if item not in names and (matched := [k for k in matched if not labels[k]]):
            found += matched
        elif item not in names and item.count(":") == 1:
            first, last = map(place, item.split(":"))
            found += range(first, last + 1)
        else:
            found.append(place(item))
    return found


def _require_one_kind(
    table: Table, values: np.ndarray, kept: list[int], first_is_data: bool
) -> None:
    """Refuse columns that are named or filled unlike the rest, as a year or a latitude is."""
    names = [table.cells.columns[k] for k in kept]
    patterns = [re.sub(rf"(?i)[-+]?[\d.,]+|^({MONTHS})[a-z]*$", "0", name) for name in names]
    pattern, count = Counter(patterns).most_common(1)[0]
    if table.named and count >= max(3, len(kept) / 2):
        odd = np.array(patterns) != pattern
    else:
        odd = np.array([bool(re.fullmatch(LABELS, name.lower())) for name in names])
        integers = (values == values.round())[:, kept]
        if len(values) >= 8 and integers.mean() < 0.5 and (whole := integers.all(0)).any():
            outer = np.logical_and.accumulate(whole) | np.logical_and.accumulate(whole[::-1])[::-1]
            odd |= outer & bool(
                np.ptp(values[:, kept], axis=0)[outer].any()
            )  # not a fixed boundary
    odd[0] &= not (first_is_data and kept[0] == 0)
    if odd.any() and not odd.all():
        titles = [name or str(k + 1) for k, name in zip(kept, names, strict=True)]
        first, last = np.flatnonzero(~odd)[[0, -1]]
        ends = [titles[k] if ":" not in titles[k] else str(kept[k] + 1) for k in (first, last)]
        raise FdmError(
            f"the columns {', '.join(np.compress(odd, titles)[:8])} of {table.path} could be "
            f"labels or data; set `columns='{':'.join(ends)}'` for the others, or "
            "`columns='*'` for all",
        )
