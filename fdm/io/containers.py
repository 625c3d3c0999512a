"""The variables in each kind of container, as they are stored. Each is read by its own library."""

import base64
import math
import struct
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fdm.errors import require
from fdm.io.lazy import Arranged, Chunked, Mapped, Slices
from fdm.io.meaning import PACKING, Stored
from fdm.resources import require_memory

Variables = dict[str, Stored]


def npy(path: Path) -> Variables:
    mapped = np.lib.format.open_memmap(path, mode="r")
    if not mapped.ndim:
        return {"": Stored(np.array([mapped]))}
    order = "C" if mapped.flags.c_contiguous else "F"
    return {"": Stored(Mapped(path, mapped.dtype, mapped.shape, mapped.offset, order))}  # type: ignore[arg-type]


def _npz_member(path: Path, name: str, size: int, index: Slices) -> np.ndarray:
    require_memory(size, f"{path} ({name})", "save it as .npy or HDF5")
    with np.load(path) as file:
        return file[name][index]


def npz(path: Path) -> Variables:
    """A member can only be read whole, so it is one chunk."""
    found = {}
    with zipfile.ZipFile(path) as archive:
        for item in archive.infolist():
            with archive.open(item) as member:
                short = np.lib.format.read_magic(member) == (1, 0)
                formats = np.lib.format
                read = formats.read_array_header_1_0 if short else formats.read_array_header_2_0
                (shape, _, dtype), name = read(member), item.filename.removesuffix(".npy")
            whole = partial(_npz_member, path, name, item.file_size)
            found[name] = Stored(Chunked(whole, dtype, shape, shape))
    return found


def _hdf5_block(path: Path, name: str, index: Slices) -> np.ndarray:
    with h5py.File(path, "r") as file:
        return file[name][index]


def _hdf5_values(path: Path, name: str, item: h5py.Dataset) -> Mapped | Chunked:
    offset = item.id.get_offset() if item.id.get_storage_size() else None
    if offset is not None and item.dtype.kind in "iuf" and not item.file.userblock_size:
        return Mapped(Path(item.file.filename), item.dtype, item.shape, offset)
    quick = bool(
        item.chunks
        and item.chunks[0] == 1
        and not item.compression
        and item.size > 2**14 * len(item)
    )
    return Chunked(partial(_hdf5_block, path, name), item.dtype, item.shape, item.chunks, quick)


def _datasets(group: h5py.Group, above: tuple = ()) -> Iterator[tuple[str, h5py.Dataset]]:
    """h5py's own walk passes over soft and external links."""
    for name in sorted(group):
        item = group.get(name)  # None for a link that leads nowhere
        if isinstance(item, h5py.Dataset) and item.shape:
            yield name, item
        elif isinstance(item, h5py.Group) and item not in (*above, group) and name[0] != "#":
            yield from ((f"{name}/{inner}", one) for inner, one in _datasets(item, (*above, group)))


def hdf5(path: Path) -> Variables:
    """Dimension scales are coordinates. MATLAB 7.3 writes HDF5 with the axes reversed."""
    found = {}
    with h5py.File(path, "r") as file:
        for name, item in _datasets(file):
            attrs = {key: item.attrs[key] for key in item.attrs if not key.endswith("_LIST")}
            values: Any = _hdf5_values(path, name, item)
            if kind := attrs.pop("MATLAB_class", None):
                if kind != b"char" and "MATLAB_empty" not in attrs and item.dtype.kind != "O":
                    picks = [np.arange(size) for size in item.shape[::-1]]
                    found[name] = Stored(Arranged(values, range(item.ndim)[::-1], picks))
                continue
            if b"not a netCDF variable" in np.bytes_(attrs.get("NAME", b"")):
                continue
            names = [one[0].name if len(one) else one.label for one in item.dims]
            names = [name] if item.is_scale else names
            # Zero is what HDF5 fills with when nobody chose.
            fills = (item.fillvalue,) if item.dtype.kind in "iuf" and item.fillvalue else ()
            dimensions = tuple(one.rpartition("/")[2] for one in names)
            found[name] = Stored(values, dimensions, attrs, fills, item.is_scale)
    return found


def matlab(path: Path) -> Variables:
    from scipy.io import loadmat

    if h5py.is_hdf5(path):
        return hdf5(path)
    require_memory(4 * path.stat().st_size, str(path), "save it with -v7.3")

    def walk(name: str, item: Any) -> Iterator[tuple[str, Stored]]:
        if isinstance(item, np.ndarray) and item.dtype.names and item.size == 1:  # a struct
            for key in item.dtype.names:
                yield from walk(f"{name}/{key}", item[key].item())
        elif isinstance(item, np.ndarray) and item.size and item.dtype.kind in "biufc":
            yield name, Stored(item)

    variables = [(name, item) for name, item in loadmat(path).items() if name[0] != "_"]
    return dict(pair for variable in variables for pair in walk(*variable))


def _netcdf_block(path: Path, name: str, index: Slices) -> np.ndarray:
    import netCDF4

    with netCDF4.Dataset(path) as file:
        file[name].set_auto_maskandscale(False)
        file[name].set_auto_chartostring(False)
        return file[name][index]


def default_fill(dtype: np.dtype, attrs: dict) -> tuple:
    """What NetCDF leaves in a cell that was never written. Bytes have none."""
    import netCDF4

    plain = dtype.kind in "iuf" and dtype.itemsize > 1 and "_FillValue" not in attrs
    return (netCDF4.default_fillvals.get(dtype.str[1:], np.nan),) if plain else ()


def netcdf(path: Path) -> Variables:
    import netCDF4

    def walk(group: Any, prefix: str) -> Iterator[tuple[str, Stored]]:
        for name, item in group.variables.items():
            dtype = np.dtype(item.dtype if isinstance(item.datatype, np.dtype) else str)
            chunks = item.chunking()
            read = partial(_netcdf_block, path, prefix + name)
            values: Any = Chunked(
                read, dtype, item.shape, tuple(chunks) if isinstance(chunks, list) else None
            )
            if item.ndim <= 1 and (name in item.dimensions or item.size < 2**16):
                item.set_auto_maskandscale(False)
                values = np.asarray(item[...])
            attrs = {key: item.getncattr(key) for key in item.ncattrs()}
            yield prefix + name, Stored(values, item.dimensions, attrs, default_fill(dtype, attrs))
        for name, inner in group.groups.items():
            yield from walk(inner, f"{prefix}{name}/")

    with netCDF4.Dataset(path) as file:
        found, model = dict(walk(file, "")), file.data_model
    if model.startswith("NETCDF3"):
        _require_whole(path, model, found)
        return found
    with h5py.File(path, "r") as file:  # a contiguous variable needs no library to be read
        for name, one in found.items():
            item = file.get(name)
            if isinstance(item, h5py.Dataset) and item.ndim > 1 and item.shape == one.values.shape:
                values = _hdf5_values(path, name, item)
                one.values = values if isinstance(values, Mapped) else one.values
    return found


def _require_whole(path: Path, model: str, found: Variables) -> None:
    """netCDF4 reads the missing end of a classic file as zeros. scipy refuses it, up to CDF-2."""
    from scipy.io import netcdf_file

    size = sum(math.prod(one.values.shape) * one.values.dtype.itemsize for one in found.values())
    require(size < path.stat().st_size, f"cannot read {path}: it is truncated")
    if model != "NETCDF3_64BIT_DATA":
        netcdf_file(path, mmap=True).close()


def _zarr_block(item: Any, index: Slices) -> np.ndarray:
    return item[index]


def zarr(path: Path, sparse: bool) -> Variables:
    import zarr

    root: Any = zarr.open(path, mode="r")
    members = [("", root)] if isinstance(root, zarr.Array) else root.members(max_depth=None)
    found = {}
    for name, item in sorted(members, key=lambda pair: pair[0]):
        if not isinstance(item, zarr.Array):
            continue
        attrs: dict[str, Any] = dict(item.attrs)
        if isinstance(attrs.get("_FillValue"), str) and item.dtype.kind == "f":  # xarray's spelling
            (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(attrs["_FillValue"]))
        names = attrs.get("_ARRAY_DIMENSIONS") or getattr(item.metadata, "dimension_names", None)
        # Zero is Zarr's own default, but in format 2 xarray stores _FillValue here.
        fill = item.fill_value if item.dtype.kind in "iuf" else None
        marks = fill is not None and bool(fill != 0 or "_ARRAY_DIMENSIONS" in attrs)
        absent = partial(_require_chunks, path, name, item) if not (marks or sparse) else None
        values = Chunked(partial(_zarr_block, item), item.dtype, item.shape, item.chunks)
        dimensions = tuple(one or "" for one in names or ())
        found[name] = Stored(values, dimensions, attrs, (fill,) * marks, check=absent)
    return found


def _require_chunks(path: Path, name: str, item: Any) -> None:
    """Zarr reads an absent chunk as zeros, and by default does not store a chunk of zeros."""
    absent = item.nchunks - item.nchunks_initialized
    require(
        absent <= 0,
        f"{absent:,} of the {item.nchunks:,} chunks of {path / name} are absent, so it may be "
        "truncated; if they are zeros, set `sparse=true`",
    )


def _xarray_block(variable: Any, index: Slices) -> np.ndarray:
    return variable[index].values


def of_xarray(source: Any) -> Variables:
    """A DataArray or a Dataset. One that xarray has not loaded stays on its disk."""
    import xarray

    def stored(variable: Any, coordinate: bool) -> Stored:
        if coordinate and variable.dtype.kind in "mMO":  # dates become numbers with units
            variable = xarray.conventions.encode_cf_variable(variable.to_base_variable())
        encoding, values = variable.encoding, None
        if not coordinate and ("source" in encoding or "chunks" in encoding or variable.chunks):
            known = variable.chunksizes and {k: v[0] for k, v in variable.chunksizes.items()}
            chunks = known or encoding.get("preferred_chunks")
            sizes = chunks and tuple(chunks.get(name, 1) for name in variable.dims)
            values = Chunked(
                partial(_xarray_block, variable), variable.dtype, variable.shape, sizes
            )
        on_disk = np.dtype(encoding.get("dtype", variable.dtype))
        netcdf = on_disk.kind == "f" or "source" in encoding
        undone = {k: encoding[k] for k in PACKING[:2] if k in encoding and on_disk.kind in "iu"}
        fills = default_fill(on_disk, {k: v for k, v in encoding.items() if v is not None}) * netcdf
        scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)
        attrs = {"coordinates": " ".join(map(str, source.coords)), **variable.attrs}
        return Stored(
            values or variable.values,
            tuple(map(str, variable.dims)),
            attrs,
            tuple(fill * scale + offset if not undone else fill for fill in fills),
            coordinate,
            undone,
        )

    arrays = source.data_vars if hasattr(source, "data_vars") else {source.name or "": source}
    found = {str(name): stored(one.variable, True) for name, one in source.coords.items()}
    return found | {str(name): stored(one.variable, False) for name, one in arrays.items()}
