"""Write an ensemble batch by batch. The file appears only when it is whole."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fdm.errors import require
from fdm.io.files import replacing
from fdm.io.readers import HDF5, NETCDF
from fdm.resources import require_disk
from fdm.space.layout import Axis, Layout

SUFFIXES = (".npy", *HDF5, *NETCDF, ".csv", ".png")


def write(
    path: Path,
    batches: Iterable[np.ndarray],
    leading: tuple[int, ...],
    grid: tuple[int, ...],
    layout: Layout,
) -> None:
    """`batches` are stacks in the file's axis order that together fill the `leading` axes."""
    suffix, shape = path.suffix.lower(), layout.shape(grid)
    require(suffix in SUFFIXES, f"the name {path} must end in one of {', '.join(SUFFIXES)}")
    require(
        suffix != ".csv" or max(shape) == math.prod(shape),
        f"CSV holds one curve in a row, and these samples have shape {shape}; write .npy",
    )
    with replacing(path) as temporary:
        require_disk(math.prod((*leading, *shape)) * np.dtype(layout.dtype).itemsize, path)
        if suffix in NETCDF:
            _netcdf(temporary, batches, leading, grid, layout)
        elif suffix in HDF5:
            _hdf5(temporary, batches, leading, grid, layout)
        else:
            with temporary.open("wb") as file:
                if suffix == ".npy":
                    kind = {"descr": np.dtype(layout.dtype).str, "fortran_order": False}
                    np.lib.format.write_array_header_1_0(file, {**kind, "shape": leading + shape})
                digits = "%.17g" if layout.dtype == "float64" else "%.9g"
                for batch in batches:
                    if suffix == ".npy":
                        file.write(batch.tobytes())
                    else:
                        np.savetxt(file, batch.reshape(len(batch), -1), digits, ",")


def _axes(layout: Layout, grid: tuple[int, ...]) -> list[tuple[Axis, int]]:
    """The axes of one variable. Channels that came from several keys become several variables."""
    axes = list(zip(layout.axes, grid, strict=True))
    if layout.channel_axis and len(layout.variables) == 1:
        labels = layout.channel_labels or Axis(size=layout.channels)
        axes.insert(layout.channel_axis - 1, (labels, layout.channels))
    return axes


def _fill(targets: list, batches: Iterable[np.ndarray], leading: tuple[int, ...]) -> None:
    done = 0
    for batch in batches:
        while len(batch):  # a batch may run from one condition into the next
            *case, member = map(int, np.unravel_index(done, leading))
            part, batch = np.split(batch, [leading[-1] - member])
            for channel, target in enumerate(targets):
                place = (*case, slice(member, member + len(part)))
                target[place] = part[:, channel] if len(targets) > 1 else part
            done += len(part)


def _hdf5(
    path: Path, batches: Iterable, leading: tuple[int, ...], grid: tuple[int, ...], layout: Layout
) -> None:
    shape = (*leading, *(size for _, size in _axes(layout, grid)))
    # Through a Python file, a full disk is an OSError.
    with path.open("wb+") as raw, h5py.File(raw, "w") as file:
        targets = [file.create_dataset(name, shape, layout.dtype) for name, _ in layout.variables]
        for target, (_, units) in zip(targets, layout.variables, strict=True):
            target.attrs.update({"units": units} if units else {})
        _fill(targets, batches, leading)


def _netcdf(
    path: Path, batches: Iterable, leading: tuple[int, ...], grid: tuple[int, ...], layout: Layout
) -> None:
    import netCDF4

    used: set[str] = set()

    def unique(name: str) -> str:
        name = name.replace("/", "_")
        while name in used:
            name += "_"
        used.add(name)
        return name

    with netCDF4.Dataset(path, "w") as file:

        def create(name: str, kind: str, dimensions: list[str], units: str) -> Any:
            variable = file.createVariable(name, kind, dimensions, fill_value=False)
            variable.setncatts({"units": units} if units else {})
            return variable

        names, dimensions = [unique(name) for name, _ in layout.variables], []
        for number, (axis, size) in enumerate(_axes(layout, grid)):
            dimensions.append(name := unique(axis.name or f"axis_{number + 1}"))
            file.createDimension(name, size)
            if axis.coordinates is not None:
                create(name, "float64", [name], axis.units)[:] = axis.positions(size)
        for name, size in zip(("sample", "condition"), reversed(leading), strict=False):
            dimensions.insert(0, file.createDimension(unique(name), size).name)
        pairs = zip(names, layout.variables, strict=True)
        _fill(
            [create(name, layout.dtype, dimensions, units) for name, (_, units) in pairs],
            batches,
            leading,
        )
