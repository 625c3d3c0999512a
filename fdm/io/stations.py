"""A table of measurements: a position, a value and perhaps an error and a time in each row."""

import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fdm.errors import require
from fdm.io.align import match
from fdm.io.array import IN_MEMORY
from fdm.io.meaning import Stored, as_axis
from fdm.io.readers import TABLE, Input
from fdm.io.table import Table, read_table
from fdm.io.units import conversion
from fdm.space.axis import Axis
from fdm.space.layout import Layout

VALUE = r"values?|val|obs|observed|observations?|measured|measurements?"
ERROR = r"err|errors?|sigma|std|sd|stdev|noise|uncertainty"
NAME = r"(station|site|well)?[ _]?(name|id)?"
DATE = ("year", "month", "day", "hour", "minute", "second")
NOT_VALUES = rf"{NAME}|.*[ _]id|index|elev(ation)?|alt(itude)?|flag|qc|quality"


class Case(NamedTuple):
    """(station, axis) in the model's coordinates, and (station, variable) in its units."""

    positions: np.ndarray
    values: np.ndarray
    errors: np.ndarray


@dataclass(frozen=True)
class Stations:
    """A CSV file or a DataFrame. Its columns are found by name; the arguments name them instead.

    Args:
        position: One column for each of the model's axes.
        value: One for each of its variables.
        error: Their standard deviations. Where there is none, `noise` holds.
        time: The column or columns that give one ensemble for each of their values, or [].
        units: Those of the values, errors and `noise`, unless the header has them: t (degC).
        decimal: The file's decimal mark.
    """

    table: Any
    position: str | list[str] | None = None
    value: str | list[str] | None = None
    error: str | list[str] | None = None
    time: str | list[str] | None = None
    units: str | None = None
    decimal: str | None = None

    def read(self, layout: Layout, noise: Any) -> tuple[Axis | None, list[Case]]:
        """One case for each time, and the axis of those if there is a column of times."""
        source = (
            self.table if isinstance(self.table, pd.DataFrame) else Path(self.table).expanduser()
        )
        require(not isinstance(source, Path) or source.is_file(), f"there is no file {source}")
        columns = Columns(read_table(source, True, self.decimal))
        path, positions = columns.table.path, columns.positions(layout, self.position)
        times = columns.times(self.time)
        values, errors = self._values(columns, layout, noise)
        seen = np.isfinite(values).any(1)
        places = np.stack(
            [axis.locate(x) for axis, x in zip(layout.axes, positions.T, strict=True)]
        )
        outside = seen & np.isnan(places).any(0)
        if outside.any():
            names = list(dict.fromkeys(columns.names()[outside]))
            edges = ", ".join("{} {:g} to {:g}".format(one.name, *one.edges) for one in layout.axes)
            text = (
                f"{', '.join(names[:10])}{f' and {len(names) - 10:,} more' * (len(names) > 10)} "
                f"of {path}: outside the domain ({edges.strip()}) or without a position"
            )
            require((seen & ~outside).any(), text)
            warnings.warn(f"{text}, so left out", stacklevel=2)
        require((rows := np.flatnonzero(seen & ~outside)).size, f"{path} holds no values")
        if times is None:
            require(
                self.time == [] or 2 * len(np.unique(positions[rows], axis=0)) > len(rows),
                f"the stations of {path} repeat; name the column of times, as in "
                "`station_columns='{time: NAME}'`, or set that to [] to use all rows at once",
            )
            return None, [Case(positions[rows], values[rows], errors[rows])]
        require(times.iloc[rows].notna().all(), f"a row of {path} has a value and no time")
        codes, distinct = pd.factorize(times.iloc[rows], sort=times.dtype.kind in "Miuf")
        if empty := times.nunique() - len(distinct):
            warnings.warn(
                f"{empty:,} times of {path} have no value, and are left out", stacklevel=2
            )
        groups = np.split(rows[codes.argsort(kind="stable")], np.bincount(codes).cumsum()[:-1])
        return _time_axis(distinct), [Case(positions[k], values[k], errors[k]) for k in groups]

    def _values(
        self, columns: "Columns", layout: Layout, noise: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        variables = layout.variables * (layout.channels // len(layout.variables))
        if self.value is not None or len(variables) == 1:
            known = [variables[0][0], *layout.attrs.get(variables[0][0], {}).values()]
            patterns = "|".join(re.escape(one.lower()) for one in known), VALUE
            found = columns.take(self.value) or columns.find(*patterns)
        else:
            found = [(columns.find(re.escape(name.lower())) or [None])[0] for name, _ in variables]
        if self.error is not None:
            wrong = columns.take(self.error)
        elif len(variables) == 1:
            wrong = columns.find(ERROR, rf".*[ _]({ERROR})|({ERROR})[ _].*")
        else:
            own = [rf"{re.escape(name.lower())}[ _]({ERROR})" for name, _ in variables]
            shared = columns.find(ERROR) or [None]
            wrong = [(columns.find(pattern) or shared)[0] for pattern in own]
        found = found or columns.other_numbers()
        for kind, chosen in ("value", found), ("error", wrong or found):
            require(
                len(chosen) == len(variables) and (kind == "error" or set(chosen) != {None}),
                f"it is not clear which of the columns of {columns.table.path} "
                f"({', '.join(columns.table.cells.columns)}) hold the {kind}s; name "
                f"{len(variables)}, as in `station_columns='{{{kind}: NAME}}'`",
            )
        require(
            np.ndim(noise) == 0 and not hasattr(noise, "source"),
            "with stations, `noise` is one number",
        )
        values, errors = np.full((2, len(columns.numbers), len(variables)), np.nan)
        for k, ((_, units), value) in enumerate(zip(variables, found, strict=True)):
            if value is None:
                continue
            theirs = self.units or columns.axes[value].units
            factor, offset = conversion(theirs, units, f"the column {columns.axes[value].name}")
            values[:, k] = factor * columns[value] + offset
            errors[:, k] = np.nan if noise is None else abs(factor) * noise
            if wrong and (error := wrong[k]) is not None:
                scale = conversion(columns.axes[error].units or theirs, units, "the error")[0]
                errors[:, k] = np.where(
                    np.isnan(columns[error]), errors[:, k], abs(scale) * columns[error]
                )
        for row, _ in np.argwhere(np.isfinite(values) & ~(errors > 0))[:1]:
            require(
                False,
                f"line {columns.table.cells.index[row]} of {columns.table.path} has a value and no "
                "positive error; give `noise`, which holds for the rows whose error is blank",
            )
        return values, errors


class Columns:
    """A table's columns, each of which can be claimed once. `lat (deg)` has a name and units."""

    def __init__(self, table: Table) -> None:
        self.table, self.free = table, list(range(table.cells.shape[1]))
        self.numbers, self.words = table.parsed()
        heads = [
            re.fullmatch(r"(.*?)\s*(?:[(\[](.*)[)\]])?", one, re.S) for one in table.cells.columns
        ]
        self.axes = [Axis(size=1, name=head[1], units=head[2] or "") for head in heads if head]

    def __getitem__(self, column: int) -> np.ndarray:
        self.table.require_numbers(self.words, [column])
        return self.numbers[:, column]

    def _claim(self, columns: list) -> list:
        self.free = [k for k in self.free if k not in columns]
        return columns

    def take(self, names: str | list[str] | None) -> list:
        places = {one.name: k for k, one in enumerate(self.axes)}
        places |= {name: k for k, name in enumerate(self.table.cells.columns)}
        wanted = [names] if isinstance(names, str) else names or []
        for name in wanted:
            require(
                name in places,
                f"{self.table.path} has no column {name!r}; it has {', '.join(places)}",
            )
        return self._claim([places[name] for name in wanted])

    def find(self, *patterns: str) -> list:
        """The free columns that the first fitting pattern names."""
        for pattern in patterns:
            if found := [k for k in self.free if re.fullmatch(pattern, self.axes[k].name.lower())]:
                return self._claim(found)
        return []

    def other_numbers(self) -> list:
        numeric = [k for k in self.free if np.isfinite(self.numbers[:, k]).any()]
        return [k for k in numeric if not re.fullmatch(NOT_VALUES, self.axes[k].name.lower())]

    def names(self) -> np.ndarray:
        named = [
            k
            for k in self.free
            if self.axes[k].name and re.fullmatch(NAME, self.axes[k].name.lower())
        ]
        if named:
            return self.table.cells.iloc[:, named[0]].to_numpy(str)
        return np.array([f"line {number}" for number in self.table.cells.index])

    def positions(self, layout: Layout, names: str | list[str] | None = None) -> np.ndarray:
        found = self._claim(match(self.axes, layout.axes)) if names is None else self.take(names)
        require(
            len(found) == len(layout.axes) and None not in found,
            f"it is not clear which of the columns of {self.table.path} "
            f"({', '.join(self.table.cells.columns)}) give the model's {len(layout.axes)} axes "
            f"{' '.join(axis.name for axis in layout.axes)}; name them in that order, as in "
            "`station_columns='{position: [NAME, NAME]}'`",
        )
        return np.stack(
            [self._position(k, axis) for k, axis in zip(found, layout.axes, strict=True)], 1
        )

    def _position(self, column: int, ours: Axis) -> np.ndarray:
        cells, theirs = self.table.cells.iloc[:, column], self.axes[column]
        if " since " in ours.units and self.words[:, column].any():
            dates = _dates(cells)
            require(dates.dtype.kind == "M", f"write the column {theirs.name} as 2019-03-31 12:00")
            import cftime

            return cftime.date2num(
                dates.dt.to_pydatetime().tolist(),
                ours.units,
                ours.attrs.get("calendar", "standard"),
            )
        values = self[column]
        if re.fullmatch(r"(?i)(°|deg\w*)[ _]?(w|west|s|south)", theirs.units):
            return -values
        degrees = theirs.is_latitude or theirs.is_longitude
        factor, offset = conversion(
            theirs.units or "degree" * degrees, ours.units, f"the column {theirs.name}"
        )
        return factor * values + offset

    def times(self, names: str | list[str] | None) -> pd.Series | None:
        parts = {} if names is not None else {part: self.find(part) for part in DATE}
        found = [k for one in parts.values() for k in one]
        timed = [
            k
            for k in self.free
            if self.axes[k].role == "T" or re.match(r"(date|time)[ _]", self.axes[k].name.lower())
        ]
        found = self._claim(timed + found) if names is None else self.take(names)
        if not found:
            return None
        cells = self.table.cells.iloc[:, found]
        if not timed and all(parts.get(part) for part in DATE[:3]):
            return pd.to_datetime(cells.rename(columns=str.lower), errors="coerce")
        if len(found) == 1:
            return _dates(cells.iloc[:, 0])
        joined = cells.iloc[:, 0].astype(str).str.cat(cells.iloc[:, 1:].astype(str), " ")
        return _dates(joined.mask(cells.isna().any(axis=1)))


def names_axes(table: pd.DataFrame, layout: Layout) -> bool:
    return None not in match(Columns(read_table(table, None, None)).axes, layout.axes)


def read_points(source: Any, layout: Layout) -> np.ndarray:
    """(point, axis). Columns are taken in their order only if none has the name of an axis."""
    given = Input.of(source)
    path = given.paths()[0]
    if isinstance(given.source, pd.DataFrame) or path.suffix.lower() in TABLE:
        table = given.source if path is IN_MEMORY else path
        columns = Columns(read_table(table, given.how.header, given.how.decimal))
        if not given.how.as_is and set(match(columns.axes, layout.axes)) != {None}:
            return columns.positions(layout)
        how = replace(given.how, columns=given.how.columns or "*")
        return replace(given, how=how).values()
    return given.values()


def _dates(cells: pd.Series) -> pd.Series:
    """Only ISO dates are read as dates. 01/03/2019 is one of two days, so it stays a label."""
    if cells.dtype.kind in "iuf":
        return cells
    dates = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True).dt.tz_localize(None)
    return dates if dates.count() == cells.count() else cells


def _time_axis(times: pd.Index) -> Axis:
    if times.dtype.kind != "M":
        return as_axis(Stored(times.to_numpy()), "time")
    attrs = {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian"}
    return as_axis(
        Stored((times - pd.Timestamp(0)).total_seconds().to_numpy(), attrs=attrs), "time"
    )
