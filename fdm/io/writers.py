"""Write an ensemble batch by batch. The file appears only when it is whole."""

import itertools
import json
import math
from collections.abc import Iterable
from pathlib import Path

import h5py
import numpy as np

from fdm.errors import require
from fdm.io import segy_writer
from fdm.io.files import replacing
from fdm.io.output import SOURCE, Output, by_case
from fdm.io.readers import HDF5, NETCDF, SEGY
from fdm.io.scan import CHUNK
from fdm.resources import require_disk

Batches = Iterable[np.ndarray]


def write(path: Path, batches: Batches, output: Output) -> None:
    """`batches` are stacks in the file's axis order that together fill the leading axes."""
    suffix, shape = path.suffix.lower(), output.layout.shape(output.grid)
    if suffix in SEGY:
        return segy_writer.write(path, batches, output)
    endings = ", ".join([*WRITERS, *SEGY])
    require(suffix in WRITERS, f"the name {path} must end in one of {endings} or .png")
    require(
        suffix != ".csv" or max(shape) == math.prod(shape),
        f"CSV holds one curve in a row, and these samples have shape {shape}; write .npy",
    )
    require(
        suffix != ".zarr" or not path.exists() or _is_our_store(path),
        f"fdm did not write all of {path} and will not replace it; move it, or write elsewhere",
    )
    with replacing(path, folder=suffix == ".zarr") as temporary:
        require_disk(output.bytes, path)
        WRITERS[suffix](temporary, batches, output)


def _fill(targets: list, batches: Batches, output: Output) -> None:
    for case, member, part in by_case(batches, output.leading[-1].size):
        place = (*[case] * (len(output.leading) - 1), slice(member, member + len(part)))
        for target, values in zip(targets, output.split(part, 1), strict=True):
            target[place] = values


def _npy(path: Path, batches: Batches, output: Output) -> None:
    kind = {"descr": np.dtype(output.layout.dtype).str, "fortran_order": False}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {**kind, "shape": output.shape})
        for batch in batches:
            file.write(np.ascontiguousarray(batch).data)


def _csv(path: Path, batches: Batches, output: Output) -> None:
    digits = "%.17g" if output.layout.dtype == "float64" else "%.9g"
    with path.open("wb") as file:
        for batch in batches:
            np.savetxt(file, batch.reshape(len(batch), -1), digits, ",")


def _hdf5(path: Path, batches: Batches, output: Output) -> None:
    layout, shape = output.layout, [axis.size for axis in output.axes.values()]
    # Through a Python file, a full disk is an OSError.
    with path.open("wb+") as raw, h5py.File(raw, "w") as file:
        targets = [file.create_dataset(name, shape, layout.dtype) for name, _ in layout.variables]
        for target, attrs in zip(targets, output.variables.values(), strict=True):
            target.attrs.update(attrs)
            for dimension, (name, axis) in zip(target.dims, output.axes.items(), strict=True):
                dimension.label = name
                if cells := axis.coordinates or axis.labels:
                    if name not in file:
                        file.create_dataset(name, data=cells).make_scale(name)
                        file[name].attrs.update(
                            axis.attrs | ({"units": axis.units} if axis.units else {})
                        )
                    dimension.attach_scale(file[name])
        _fill(targets, batches, output)


def _netcdf(path: Path, batches: Batches, output: Output) -> None:
    import netCDF4

    output.coordinates().to_netcdf(path, engine="netcdf4")
    with netCDF4.Dataset(path, "a") as file:
        for name, axis in output.axes.items():
            if name not in file.dimensions:
                file.createDimension(name, axis.size)
        targets = []
        for name, attrs in output.variables.items():
            kind = output.layout.dtype
            targets.append(file.createVariable(name, kind, [*output.axes], fill_value=False))
            targets[-1].setncatts(attrs)
        _fill(targets, batches, output)


def _zarr(path: Path, batches: Batches, output: Output) -> None:
    """Format 2, which every reader takes. A chunk is one batch of members."""
    import zarr

    output.coordinates().to_zarr(path, mode="w", zarr_format=2, consolidated=False)
    group, count = zarr.open_group(path, mode="r+"), len(output.leading)
    shape = [axis.size for axis in output.axes.values()]
    first = next(batches := iter(batches))  # a chunk that two batches share is written twice
    members = min(shape[count - 1], len(first), max(1, CHUNK // math.prod(shape[count:])))
    targets = [
        group.create_array(
            name,
            shape=shape,
            dtype=output.layout.dtype,
            chunks=(*[1] * (count - 1), members, *shape[count:]),
            fill_value=np.nan,
            attributes={**attrs, "_ARRAY_DIMENSIONS": [*output.axes]},
        )
        for name, attrs in output.variables.items()
    ]
    _fill(targets, itertools.chain([first], batches), output)
    group.attrs["fdm_members"] = sorted(one.name for one in path.iterdir() if one.is_dir())
    zarr.consolidate_metadata(path)


def _is_our_store(path: Path) -> bool:
    """Replacing a folder deletes all in it, so it must hold only what fdm put there."""
    attrs = json.loads((path / ".zattrs").read_bytes()) if (path / ".zattrs").is_file() else {}
    names = attrs.get("source") == SOURCE["source"] and attrs.get("fdm_members")
    return bool(names) and names == sorted(one.name for one in path.iterdir() if one.name[0] != ".")


WRITERS = {
    ".npy": _npy,
    **dict.fromkeys(HDF5, _hdf5),
    **dict.fromkeys(NETCDF, _netcdf),
    ".zarr": _zarr,
    ".csv": _csv,
}
