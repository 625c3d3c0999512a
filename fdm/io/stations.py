"""A table of measurements: a position, a value and perhaps an error and a time in each row."""

import itertools
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fdm.errors import FdmError, require
from fdm.io.align import match
from fdm.io.array import IN_MEMORY
from fdm.io.columns import Columns
from fdm.io.meaning import Stored, as_axis
from fdm.io.readers import TABLE, Input
from fdm.io.table import read_table
from fdm.io.units import conversion
from fdm.space.axis import Axis
from fdm.space.layout import Layout

VALUE = r"values?|val|obs|observed|observations?|measured|measurements?"
ERROR = r"err|errors?|sigma|sd|std(ev|dev|err)?|noise|unc|uncertainty"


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
        as_is: Ignore any units in the header.
    """

    table: Any
    position: str | list[str] | None = None
    value: str | list[str] | None = None
    error: str | list[str] | None = None
    time: str | list[str] | None = None
    units: str | None = None
    decimal: str | None = None
    as_is: bool = False

    def read(self, layout: Layout, noise: Any) -> tuple[Axis | None, list[Case]]:
        """One case for each time, and the axis of those if there is a column of times."""
        source = (
            self.table if isinstance(self.table, pd.DataFrame) else Path(self.table).expanduser()
        )
        if isinstance(source, Path):
            require(source.is_file(), f"there is no file {source}")
            require(source.suffix.lower() in TABLE, f"stations are a CSV file, and {source} is not")
        columns = Columns(read_table(source, True, self.decimal), self.as_is)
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

    def _chosen(self, columns: Columns, names: list[str], aliases: list[str]) -> list[tuple]:
        """The column of each variable's values and that of its errors, or None."""
        if self.value is not None or len(names) == 1:
            patterns = "|".join(re.escape(one.lower()) for one in names + aliases), VALUE
            found = columns.take(self.value) or columns.find(*patterns)
        else:
            found = [(columns.find(re.escape(name.lower())) or [None])[0] for name in names]
        shared = columns.take(self.error) or columns.find(rf"(({VALUE})[ _])?({ERROR})")
        if not found:
            found = [
                k
                for k in columns.other_numbers()
                if not re.search(rf"[ _]({ERROR})$", columns.axes[k].name.lower())
            ]
            for k in found if len(found) == 1 else ():
                warnings.warn(
                    f"the column {columns.axes[k].name} is taken for {names[0]}", stacklevel=2
                )
        for kind, fits in (
            ("value", len(found) == len(names) and set(found) != {None}),
            ("error", len(shared) in (0, 1, len(names))),
        ):
            require(
                fits,
                f"it is not clear which of the columns of {columns.table.path} "
                f"({', '.join(columns.table.cells.columns)}) hold the {kind}s; name "
                f"{len(names)}, as in `station_columns='{{{kind}: NAME}}'`",
            )
        pairs = []
        for name, value, error in zip(names, found, itertools.cycle(shared or [None])):
            if value is None:
                warnings.warn(f"{columns.table.path} has no column {name}", stacklevel=2)
            elif self.error is None:
                own = re.escape(columns.axes[value].name.lower())
                error = (columns.find(rf"{own}[ _]({ERROR})|({ERROR})[ _]{own}") or [error])[0]
            pairs.append((value, error))
        return pairs

    def _values(self, columns: Columns, layout: Layout, noise: Any) -> np.ndarray:
        """The values and their errors, each (row, channel)."""
        require(
            np.ndim(noise) == 0 and not isinstance(noise, Input),
            "with stations, `noise` is one number",
        )
        names, units = map(list, zip(*layout.variables, strict=True))
        levels = layout.channel_labels if layout.channels > len(names) else None
        channels = (
            columns.cells_of(levels) if levels and isinstance(self.value, str | None) else None
        )
        if layout.channels > len(names) and channels is None:
            names, units = (
                [*map(layout.channel_name, range(layout.channels))],
                units * layout.channels,
            )
        found = np.full((2, len(columns.numbers), len(names)), np.nan)
        aliases = [*layout.attrs.get(names[0], {}).values()]
        for k, (value, error) in enumerate(self._chosen(columns, names, aliases)):
            if value is None:
                continue
            theirs = self.units or columns.axes[value].units
            factor, offset = conversion(theirs, units[k], f"the column {columns.axes[value].name}")
            found[0, :, k] = factor * columns[value] + offset
            found[1, :, k] = np.nan if noise is None else factor * float(noise)
            if error is not None:
                scale = conversion(columns.axes[error].units or theirs, units[k], "the error")[0]
                np.copyto(found[1, :, k], scale * columns[error], where=~np.isnan(columns[error]))
        for row, _ in np.argwhere(np.isfinite(found[0]) & ~(found[1] > 0))[:1]:
            raise FdmError(
                f"line {columns.table.cells.index[row]} of {columns.table.path} has a value and no "
                "positive error; for errors that are blank, give `noise`"
            )
        return found if channels is None else np.where(channels, found, np.nan)


def names_axes(table: pd.DataFrame, layout: Layout) -> bool:
    return None not in match(Columns(read_table(table, None, None)).axes, layout.axes)


def read_points(source: Any, layout: Layout) -> np.ndarray:
    """(point, axis). Columns are taken in their order only if none has the name of an axis."""
    labelled = getattr(source, "ndim", 0) == 2 and hasattr(source, "to_pandas")
    given = Input.of(source.to_pandas().rename_axis(None) if labelled else source)
    path = given.paths()[0]
    if isinstance(given.source, pd.DataFrame) or path.suffix.lower() in TABLE:
        table = given.source if path is IN_MEMORY else path
        columns = Columns(read_table(table, given.how.header, given.how.decimal))
        if not given.how.as_is and set(match(columns.axes, layout.axes)) != {None}:
            return columns.positions(layout)
        how = replace(given.how, columns=given.how.columns or "*")
        return replace(given, how=how).values()
    return given.values()


def _time_axis(times: pd.Index) -> Axis:
    if times.dtype.kind != "M":
        return as_axis(Stored(times.to_numpy()), "time")
    attrs = {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian"}
    return as_axis(
        Stored((times - pd.Timestamp(0)).total_seconds().to_numpy(), attrs=attrs), "time"
    )
