"""The columns of a table of measurements, found by their names."""

import re

import numpy as np
import pandas as pd

from fdm.errors import require
from fdm.io.align import match
from fdm.io.table import Table
from fdm.io.units import conversion
from fdm.space.axis import Axis
from fdm.space.layout import Layout

NAME = r"(station|site|well)?[ _]?(name|id)?"
NOT_VALUES = rf"{NAME}|.*[ _]id|index|wmo|(elev(ation)?|alt(itude)?)([ _]m)?|flag|qc|quality"
DATE = ("year", "month", "day", "hour", "minute", "second")
TIME = r"((obs|observation|valid)[ _]?)?(date|time|date[ _]?time|timestamp)([ _]utc)?"
# `station_lat`, `lat_deg`, `t (K)` and `t_degC`
HEAD = r"(?i:(?:station|site)[ _](?=l[aon]|[xy]))?(.*?)\s*(?:[(\[](.*)[)\]]|_(deg[CFK]?|K))?"


class Columns:
    """A table's columns, each of which can be claimed once. `lat (deg)` has a name and units."""

    def __init__(self, table: Table, as_is: bool = False) -> None:
        self.table, self.free = table, list(range(table.cells.shape[1]))
        self.numbers, self.words = table.parsed()
        heads = [re.fullmatch(HEAD, one, re.S) for one in table.cells.columns]
        self.axes = [
            Axis(
                size=1, name=head[1], units="" if as_is else head[2] or head[3] or self._percent(k)
            )
            for k, head in enumerate(heads)
            if head
        ]

    def _percent(self, column: int) -> str:
        """85% has been read as 0.85."""
        cells = self.table.cells.iloc[:, column]
        return "1" * bool(
            cells.dtype.kind not in "biuf" and cells.astype(str).str.endswith("%").any()
        )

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

    def cells_of(self, axis: Axis) -> np.ndarray | None:
        """(row, cell): which cell each row names, if a column has this axis's name."""
        (column,) = self._claim(match(self.axes, [axis]))
        if column is None or not (axis.coordinates or axis.labels):
            return None
        if axis.labels:
            found = self.table.cells.iloc[:, column].to_numpy(str)[:, None] == axis.labels
        else:
            found = np.isclose(self._position(column, axis)[:, None], axis.known)
        require(
            found.any(1).all(),
            f"line {self.table.cells.index[found.any(1).argmin()]} of {self.table.path} has a "
            f"{axis.name} that is none of {axis.labels or axis.coordinates}",
        )
        return found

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
        timed = self.find(TIME) if names is None else []
        found = timed + found if names is None else self.take(names)
        if not found:
            return None
        cells = self.table.cells.iloc[:, found]
        if not timed and all(parts.get(part) for part in DATE[:3]):
            return pd.to_datetime(cells.rename(columns=str.lower), errors="coerce")
        if len(found) == 1:
            return _dates(cells.iloc[:, 0])
        joined = cells.iloc[:, 0].astype(str).str.cat(cells.iloc[:, 1:].astype(str), " ")
        return _dates(joined.mask(cells.isna().any(axis=1)))


def _dates(cells: pd.Series) -> pd.Series:
    """Only ISO dates are read as dates. 01/03/2019 is one of two days, so it stays a label."""
    if cells.dtype.kind in "iuf":
        return cells
    dates = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True).dt.tz_localize(None)
    return dates if dates.count() == cells.count() else cells
