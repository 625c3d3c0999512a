"""Open the arrays that a user names: in a file, in many files, or in memory."""

import fnmatch
import glob
import itertools
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from fdm.errors import FdmError, first_line, require
from fdm.io import containers
from fdm.io.array import IN_MEMORY, Array, reading
from fdm.io.curves import curves
from fdm.io.lazy import Converted
from fdm.io.meaning import Stored, data_names, date_part, labelled
from fdm.io.segy import read_lines
from fdm.io.table import read_table

HDF5 = (".h5", ".hdf5", ".hdf", ".he5")
NETCDF = (".nc", ".nc4", ".cdf", ".netcdf")
SEGY = (".sgy", ".segy")
TABLE = (".csv", ".tsv", ".txt")
CONTAINERS = {
    ".npy": containers.npy,
    ".npz": containers.npz,
    ".mat": containers.matlab,
    **dict.fromkeys(HDF5, containers.hdf5),
    **dict.fromkeys(NETCDF, containers.netcdf),
}

Keys = str | list[str] | None
Columns = str | list[str | int] | None


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Answers to what a file leaves open.

    Args:
        header: Whether the first row of a CSV file is labels.
        index_column: Whether its first column is.
        columns: Its columns of values: names, wildcards, numbers from 1, or a range FIRST:LAST.
        decimal: Its decimal mark.
        line_bytes: The header bytes of a SEG-Y file's inline and crossline, or [] for one line.
        missing: Values that mark a gap, such as -999, or [] if every value is real.
        valid_range: Whether values outside a file's valid range are missing.
        sparse: The absent chunks of a Zarr store are zeros.
        as_is: Match cells by position, whatever the axes and the units say.
    """

    header: bool | None = None
    index_column: bool | None = None
    columns: Columns = None
    decimal: Literal[".", ","] | None = None
    line_bytes: list[int] | None = None
    missing: float | list[float] | None = None
    valid_range: bool | None = None
    sparse: bool = False
    as_is: bool = False


@dataclass(frozen=True)
class Input:
    """A file or an object, and how to read it. `option` is the name that messages give to `key`.

    `units` replace those that it declares.
    """

    source: Any
    key: Keys = None
    how: Reading = Reading()
    option: str = "key"
    units: str | None = None

    @classmethod
    def of(cls, source: Any) -> "Input":
        return source if isinstance(source, Input) else cls(source)

    def open(self, preferred: Sequence[str] = (), gaps: bool = False) -> list[Array]:
        """The arrays that `key` names (with wildcards), or else the `preferred`, or the only one.

        A wildcard in the path gives those of each file in turn, and a SEG-Y file its lines. With
        `gaps`, a table's blank cells and dead traces are missing values.
        """
        files = {path: self._variables(path) for path in self.paths()}
        self._add_named(files)
        held = [data_names(one) for one in files.values() if isinstance(one, dict)]
        names = self._choose(
            [*dict.fromkeys(name for one in held for name in one)], preferred, gaps
        )
        arrays = []
        for path, variables in files.items():
            with reading(path):
                if variables is None:
                    arrays += self._unnamed(path, gaps)
                    continue
                found = [
                    labelled(variables, name, path, self.how.valid_range is not False)
                    for name in names
                    if name in variables
                ]
            require(found, f"{path} holds none of {', '.join(names) or 'the arrays'}")
            arrays += found
        if len(marks := np.ravel([] if self.how.missing is None else self.how.missing)):
            blank = partial(_blanked, marks)
            arrays = [
                replace(one, values=Converted(one.values, blank, one.values.dtype))
                for one in arrays
            ]
        return [replace(one, as_is=self.how.as_is, units=self.units or one.units) for one in arrays]

    def values(self, gaps: bool = False) -> np.ndarray:
        """As they are stored. Several arrays are stacked."""
        if np.isscalar(self.source) and not isinstance(self.source, str):
            return np.array(self.source, float)
        return stacked(self.open(gaps=gaps))

    def paths(self) -> list[Path]:
        """u_9.nc comes before u_10.nc."""
        if isinstance(self.source, list | tuple) and all(
            isinstance(one, os.PathLike) or (isinstance(one, str) and Path(one).suffix)
            for one in self.source or [0]
        ):
            return [path for one in self.source for path in Input(one).paths()]
        if not isinstance(self.source, str | os.PathLike):
            return [IN_MEMORY]
        path = Path(self.source).expanduser()
        found = [str(path)] if path.exists() else glob.glob(str(path))
        require(found, f"there is no file {path}")
        found.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
        return [*map(Path, found)]

    def _add_named(self, files: dict) -> None:
        """A coordinate or text is read if `key` names it, and so is `time.month`."""
        keys = [self.key] if isinstance(self.key, str) else self.key or []
        for variables, key in itertools.product(filter(None, files.values()), keys):
            name, _, part = key.rpartition(".")
            if key in variables:
                variables[key] = replace(variables[key], wanted=True)
            elif name in variables and " since " in variables[name].text("units"):
                variables[key] = date_part(variables[name], part)

    def _variables(self, path: Path) -> containers.Variables | None:
        """None for a table or SEG-Y, which have no named arrays."""
        if path is IN_MEMORY:
            if isinstance(self.source, pd.DataFrame):
                return None
            if isinstance(self.source, pd.Series) and self.source.index.name:
                return containers.of_xarray(self.source.to_xarray())
            if hasattr(self.source, "coords") and getattr(self.source, "ndim", None) != 0:
                return containers.of_xarray(self.source)
            return {"": Stored(_plain(self.source))}
        suffix = path.suffix.lower()
        require(path.is_dir() or path.stat().st_size, f"{path} is empty")
        with reading(path):
            if path.is_dir():
                require(
                    any((path / name).exists() for name in (".zgroup", ".zarray", "zarr.json")),
                    f"{path} is a folder and no Zarr store; name its files, as in {path}/*.nc",
                )
                if not any((path.parent / name).exists() for name in (".zgroup", "zarr.json")):
                    return containers.zarr(path, self.how.sparse)
                whole = containers.zarr(path.parent, self.how.sparse)  # which has its coordinates
                inside = [name for name in whole if name.partition("/")[0] == path.name]
                return {
                    k: replace(one, is_coordinate=one.is_coordinate or k not in inside)
                    for k, one in whole.items()
                }
            if suffix in CONTAINERS:
                return CONTAINERS[suffix](path)
        require(
            suffix in TABLE + SEGY,
            f"cannot tell the format of {path}; its name must end in one of "
            + ", ".join((*CONTAINERS, ".zarr", *TABLE, *SEGY)),
        )
        return None

    def _unnamed(self, path: Path, gaps: bool) -> list[Array]:
        how = self.how
        require(self.key is None, f"{path} has no named arrays; leave out `{self.option}`")
        if path.suffix.lower() in SEGY:
            return read_lines(path, how.line_bytes, gaps)
        table = read_table(
            self.source if path is IN_MEMORY else path, how.header, how.decimal, gaps
        )
        return [curves(table, how.index_column, how.columns, gaps)]

    def _choose(self, names: list[str], preferred: Sequence[str], partly: bool) -> list[str]:
        where = self.source if isinstance(self.source, str | os.PathLike) else IN_MEMORY
        if not any(names):
            require(self.key is None, f"{where} has no named arrays; leave out `{self.option}`")
            return [""]
        listing = f"choose with `{self.option}` from: {', '.join(names)}"
        if self.key is None:
            known = [name for name in preferred if name in names]
            if known and (partly or len(known) == len(preferred)):
                if len(known) < min(len(preferred), len(names)):
                    warnings.warn(
                        f"of {', '.join(names)} in {where}, only {', '.join(known)} is used",
                        stacklevel=2,
                    )
                return known
            require(len(names) == 1, f"{where} holds several arrays; {listing}")
            return names
        chosen = []
        for key in [self.key] if isinstance(self.key, str) else self.key:
            key = key.lstrip("/")
            found = [key] if key in names else fnmatch.filter(names, key)
            require(found, f"{where} has no array {key!r}; {listing}")
            chosen += found
        return list(dict.fromkeys(chosen))


def _blanked(marks: np.ndarray, values: np.ndarray) -> np.ndarray:
    marked = np.isclose(values[..., None], marks, rtol=1e-7, atol=0).any(-1)
    return np.where(marked, np.float32("nan"), values)


def stacked(arrays: list[Array]) -> np.ndarray:
    shapes = {array.shape for array in arrays}
    require(len(shapes) == 1, f"the arrays of {arrays[0].path} differ in shape: {sorted(shapes)}")
    return np.stack([array[...] for array in arrays]) if len(arrays) > 1 else arrays[0][...]


def _plain(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        listed = isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values))
        values = np.ma.array(values) if listed else values
        if np.ma.isMaskedArray(values):
            values = np.where(values.mask, np.float32("nan"), values.data)
        return np.atleast_1d(np.asarray(values))
    except ValueError as error:
        raise FdmError(f"the examples form no array: {first_line(error)}") from error
