"""Open the arrays of a user's file. Each format is read by its usual library."""

import fnmatch
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch

from fdm.errors import FdmError, first_line, require
from fdm.io.table import read_table
from fdm.resources import require_memory
from fdm.space.layout import Axis, Layout

HDF5 = (".h5", ".hdf5", ".hdf")
NETCDF = (".nc", ".nc4", ".cdf")
SEGY = (".sgy", ".segy")
TABLE = (".csv", ".tsv")
EAGER_BYTES = 2**24  # smaller arrays are held in memory
CHUNK = 2**21  # values read at a time

IN_MEMORY = Path("the array")  # stands for the file in messages

Keys = str | list[str] | None


class Scan(NamedTuple):
    low: float
    high: float
    checksum: int


@dataclass
class Array:
    """An array in memory or on disk, with whatever labels its file had."""

    values: Any
    path: Path
    name: str = ""
    units: str = ""
    axes: list[Axis] = field(default_factory=list)

    def __post_init__(self) -> None:
        require(
            self.values.dtype.kind in "biuf",
            f"{self} holds {self.values.dtype} values; save real numbers",
        )
        require(self.shape and math.prod(self.shape), f"{self} is empty: shape {self.shape}")
        self.axes = self.axes or [Axis(size=size) for size in self.shape]
        if math.prod(self.shape) * self.values.dtype.itemsize <= EAGER_BYTES:
            with reading(self.path):
                self.values = self.values[...]

    def __str__(self) -> str:
        return f"{self.path}" + (f" ({self.name})" if self.name else "")

    def __getitem__(self, index: Any) -> np.ndarray:
        with reading(self.path):
            return np.array(self.values[index], dtype=np.float64, order="C")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        if isinstance(self.values, _LazyHdf5):  # h5py wants sorted indices without repeats
            return np.stack([self[int(index)] for index in indices])
        return self[indices]

    @cached_property
    def scan(self) -> Scan:
        """Read every value once, and refuse any that is not finite."""
        step = max(1, CHUNK // math.prod(self.shape[1:]))
        count, first, low, high, checksum = 0, None, math.inf, -math.inf, 0
        for start in range(0, self.shape[0], step):
            values = self[start : start + step]
            bad = ~np.isfinite(values)
            if first is None and bad.any():
                row, *rest = np.unravel_index(bad.argmax(), bad.shape)
                first = [start + int(row), *map(int, rest)]
            count += int(bad.sum())
            low, high = min(low, values.min()), max(high, values.max())
            checksum = zlib.crc32(values.data, checksum)
        require(
            count == 0,
            f"{self} has {count:,} missing or non-finite value{'s' * (count > 1)}, the first at "
            f"index {first}; fill them in or leave those examples out",
        )
        return Scan(float(low), float(high), checksum)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the many ways in which libraries reject a file into one line that names it."""
    try:
        yield
    except FdmError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        reason = first_line(error)
        if "pickle" in reason or "Python objects" in reason:
            reason = "it holds pickled objects or is not an array file; save plain numbers"
        else:
            reason = f"is it truncated or of another format? ({reason})"
        raise FdmError(f"cannot read {path}: {reason}") from error


def open_arrays(
    source: Any,
    keys: Keys = None,
    *,
    header: bool | None = None,
    index_column: bool | None = None,
    gaps: bool = False,
    preferred: Sequence[str] = (),
    option: str = "key",
) -> list[Array]:
    """The arrays that `keys` names (with wildcards), or else the `preferred` ones, or the only one.

    A SEG-Y file gives one array for each of its lines. `option` is the name that messages
    give to `keys`. An array, a tensor, a DataArray or a Dataset is read like a file of it.
    """
    path = Path(source) if isinstance(source, str | os.PathLike) else IN_MEMORY

    def choose(names: list[str]) -> list[str]:
        known = keys is None and preferred and set(preferred) <= set(names)
        return list(preferred) if known else _choose(path, names, keys, option)

    if path is IN_MEMORY:
        if hasattr(source, "data_vars"):
            return _dataset(source, path, choose)
        return [_in_memory(source)]
    require(path.is_file(), f"there is no file {path}")
    require(path.stat().st_size, f"{path} is empty")
    suffix = path.suffix.lower()
    with reading(path):
        if suffix == ".npz":
            return _npz(path, choose)
        if suffix in HDF5:
            return _hdf5(path, choose)
        if suffix in NETCDF:
            return _netcdf(path, choose)
        require(keys is None, f"{path} has no named arrays; leave out `{option}`")
        if suffix == ".npy":
            return [Array(_LazyNpy(path), path)]
        if suffix in SEGY:
            return _segy(path)
        if suffix in TABLE:
            values, axis = read_table(path, header, index_column, gaps)
            return [Array(values, path, axes=[Axis(size=len(values)), axis])]
    known = ", ".join((".npy", ".npz", *HDF5, *NETCDF, *TABLE, *SEGY))
    raise FdmError(f"cannot tell the format of {path}; its name must end in one of {known}")


def _choose(path: Path, names: list[str], keys: Keys, option: str) -> list[str]:
    require(names, f"{path} holds no arrays")
    listing = f"choose with `{option}` from: {', '.join(names)}"
    if keys is None:
        require(len(names) == 1, f"{path} holds several arrays; {listing}")
        return names
    chosen = []
    for key in [keys] if isinstance(keys, str) else keys:
        key = key.lstrip("/")
        found = [key] if key in names else fnmatch.filter(names, key)
        require(found, f"{path} has no array {key!r}; {listing}")
        chosen += found
    return list(dict.fromkeys(chosen))


class _LazyNpy:
    """Maps the file anew for each read, so that pages once read do not stay in the process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        mapped = np.lib.format.open_memmap(path, mode="r")
        self.shape, self.dtype = mapped.shape, mapped.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.array(np.lib.format.open_memmap(self.path, mode="r")[index])


class _LazyHdf5:
    """Opens the file once in each process: HDF5 handles survive neither a fork nor pickling."""

    def __init__(self, path: Path, dataset: h5py.Dataset) -> None:
        self.path, self.name = path, dataset.name
        self.shape, self.dtype = dataset.shape, dataset.dtype
        self.opened: dict[int, h5py.Dataset] = {}

    def __getstate__(self) -> dict:
        return {**self.__dict__, "opened": {}}

    def __getitem__(self, index: Any) -> np.ndarray:
        if os.getpid() not in self.opened:
            self.opened[os.getpid()] = h5py.File(self.path, "r")[self.name]
        return self.opened[os.getpid()][index]


def _npz(path: Path, choose: Callable) -> list[Array]:
    with zipfile.ZipFile(path) as archive:
        sizes = {item.filename.removesuffix(".npy"): item.file_size for item in archive.infolist()}
    names = choose(list(sizes))
    require_memory(sum(sizes[name] for name in names), str(path), "save it as .npy or HDF5")
    with np.load(path) as file:
        return [Array(np.asarray(file[name]), path, name) for name in names]


def _hdf5(path: Path, choose: Callable) -> list[Array]:
    with h5py.File(path, "r") as file:
        everything: list[str] = []
        file.visit(everything.append)
        datasets = {name: file[name] for name in everything}
        names = [
            name
            for name, item in datasets.items()
            if isinstance(item, h5py.Dataset) and item.shape and not item.is_scale
        ]
        arrays = []
        for name in choose(names):
            units = datasets[name].attrs.get("units", "")
            units = units.decode() if isinstance(units, bytes) else str(units)
            arrays.append(Array(_LazyHdf5(path, datasets[name]), path, name, units))
        return arrays


def _netcdf(path: Path, choose: Callable) -> list[Array]:
    import xarray

    with path.open("rb") as file:
        classic = file.read(4) in (b"CDF\x01", b"CDF\x02")
    # netCDF4 reads the missing end of a truncated classic file as zeros; scipy refuses it.
    with xarray.open_dataset(
        path, engine="scipy" if classic else "netcdf4", decode_times=False, decode_coords="all"
    ) as dataset:
        return _dataset(dataset, path, choose)


def _dataset(dataset: Any, path: Path, choose: Callable) -> list[Array]:
    names = [str(name) for name, item in dataset.data_vars.items() if item.ndim]
    return [_labelled(dataset[name], path) for name in choose(names)]


def _labelled(item: Any, path: Path) -> Array:
    require_memory(item.nbytes, f"{path} ({item.name})", "save it as .npy or HDF5")
    axes = [_netcdf_axis(item[dimension], dimension in item.coords) for dimension in item.dims]
    return Array(item.values, path, str(item.name or ""), str(item.attrs.get("units", "")), axes)


def _in_memory(values: Any) -> Array:
    if hasattr(values, "coords"):
        return _labelled(values, IN_MEMORY)
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if np.ma.isMaskedArray(values):
        values = np.where(values.mask, np.float32("nan"), values.data)
    try:
        return Array(np.atleast_1d(np.asarray(values)), IN_MEMORY)
    except FdmError:
        raise
    except ValueError as error:
        raise FdmError(f"the examples form no array: {first_line(error)}") from error


def _netcdf_axis(coordinate: Any, labelled: bool) -> Axis:
    name, units, size = (
        str(coordinate.name),
        str(coordinate.attrs.get("units", "")),
        coordinate.size,
    )
    if not labelled or coordinate.dtype.kind not in "iuf":
        return Axis(size=size, name=name)
    values = coordinate.values.astype(float)
    longitude = name.lower() in ("lon", "longitude") or "east" in units.lower()
    whole_circle = size > 1 and np.allclose(abs(np.diff(values)) * size, 360, rtol=1e-3)
    basis = "fourier" if longitude and whole_circle else "cosine"
    return Axis(size=size, basis=basis, name=name, units=units, coordinates=values.tolist())


def _segy(path: Path) -> list[Array]:
    import segyio

    require_memory(4 * path.stat().st_size, str(path), "save the lines as .npy or HDF5")
    with path.open("rb") as raw:
        code = raw.read(3226)[3224:]
    # The sample format is a small number, so its first byte is zero in a big-endian file.
    endian = "big" if code[:1] == b"\0" else "little"
    require(
        int.from_bytes(code, endian) in (1, 2, 3, 5, 6, 8, 9, 10, 11, 12, 16),  # type: ignore[arg-type]
        f"cannot read {path}: it is truncated, or its SEG-Y sample format is not supported",
    )
    try:
        file = segyio.open(path, ignore_geometry=True, endian=endian)
    except IndexError as error:
        raise FdmError(f"{path} holds no traces") from error
    with file:
        traces = file.trace.raw[:]
        step = segyio.tools.dt(file) / 1000
        fields = (segyio.TraceField.INLINE_3D, segyio.TraceField.CROSSLINE_3D)
        changes = [np.flatnonzero(np.diff(file.attributes(key)[:])) + 1 for key in fields]
    # A line ends where the slower of the two numbers changes, unless it changes all the time.
    ends = min(changes, key=len)
    lines = np.split(traces, ends if len(ends) < len(traces) / 3 else [])
    times = (step * np.arange(traces.shape[1])).tolist()
    time = Axis(size=len(times), name="time", units="ms", coordinates=times)
    return [Array(line.T, path, axes=[time, Axis(size=len(line), name="trace")]) for line in lines]


def read_values(
    source: Any, key: Keys = None, like: Layout | None = None, **options: Any
) -> Array | np.ndarray:
    """One array stays lazy. Several are stacked. `like` gives the default keys and the axes."""
    names = [name for name, _ in like.variables] if like else []
    arrays = open_arrays(source, key, preferred=names, **options)
    if like:
        like.check_axes(arrays[0].axes, arrays[0].path)
    if len(arrays) == 1:
        return arrays[0]
    shapes = {array.shape for array in arrays}
    require(len(shapes) == 1, f"the arrays of {arrays[0].path} differ in shape: {sorted(shapes)}")
    values = np.stack([array[...] for array in arrays])
    return values.swapaxes(0, 1) if like and values.ndim > len(like.shape()) else values
