"""Readers and writers beside the bare libraries, and training from a compressed file."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pandas as pd
import scipy.io
import segyio
import xarray as xr

import fdm
from benchmarks.timing import command, seconds
from fdm.io import writers
from fdm.io.output import Output
from fdm.io.readers import Input
from fdm.io.unpack import unpacked
from fdm.space.axis import Axis
from fdm.space.layout import Layout

DIMENSIONS = "time", "y", "x"


def fields(count: int, size: int = 32) -> np.ndarray:
    normal = np.random.default_rng(count).standard_normal((count, size, size), np.float32)
    return normal.cumsum(1).cumsum(2) / size


def _hdf5(path: Path, x: np.ndarray | None = None, **options: str) -> object:
    with h5py.File(path, "r" if x is None else "w") as file:
        return file["u"][...] if x is None else file.create_dataset("u", data=x, **options)


def _segy(path: Path) -> np.ndarray:
    with segyio.open(path, ignore_geometry=True) as file:
        return file.trace.raw[:]


def _labelled(x: np.ndarray) -> xr.DataArray:
    return xr.DataArray(x, dims=DIMENSIONS, name="u")


FORMATS: dict[str, tuple[Callable, Callable]] = {  # how the bare library writes and reads
    "x.npy": (np.save, np.load),
    "x.npz": (np.savez, lambda path: np.load(path)["arr_0"]),
    "x.h5": (_hdf5, _hdf5),
    "gzip.h5": (partial(_hdf5, compression="gzip"), _hdf5),
    "x.nc": (lambda path, x: _labelled(x).to_netcdf(path), xr.load_dataarray),
    "x.zarr": (
        lambda path, x: _labelled(x).to_zarr(path, mode="w", zarr_format=2),
        xr.load_dataset,
    ),
    "x.mat": (lambda path, x: scipy.io.savemat(path, {"u": x}), scipy.io.loadmat),
    "x.csv": (
        lambda path, x: np.savetxt(path, x[: len(x) // 8].reshape(-1, 32), "%.9g", ","),
        partial(pd.read_csv, header=None),
    ),
    "x.sgy": (lambda path, x: segyio.tools.from_array2D(str(path), x.reshape(len(x), -1)), _segy),
}


def _read(path: Path) -> None:
    for array in unpacked(Input(path).open()):
        np.array(array.values[(slice(None),) * len(array.shape)], copy=None)


def _write(path: Path, x: np.ndarray) -> None:
    x = x[: len(x) // 8].reshape(-1, 32) if path.suffix == ".csv" else x
    layout = Layout(axes=[Axis(size=size) for size in x.shape[1:]])
    output = Output([Axis(size=len(x), name="sample")], layout, layout.grid)
    writers.write(path, np.array_split(x, -(-len(x) // 64)), output)


def files() -> None:
    """Milliseconds to read and to write 0.4 and 60 MB: fdm's, and the bare library's."""
    for x in fields(100), fields(15000):
        for name, (save, load) in FORMATS.items():
            with tempfile.TemporaryDirectory() as folder:
                path, ours = Path(folder, name), Path(folder, "fdm" + name)
                theirs = seconds(partial(save, path, x))
                row = [seconds(partial(work, path)) for work in (_read, load)]
                if name[0] == "x" and path.suffix in writers.WRITERS:
                    row += [seconds(partial(_write, ours, x)), theirs]
            print(f"| {name} | {len(x):,} |", " | ".join(f"{1e3 * one:.3g}" for one in row), "|")


def lazy(gigabytes: tuple[float, ...] = (1, 10), steps: int = 200) -> None:
    """A fit from a compressed file against one from .npy, and its peak memory as the file grows."""
    with tempfile.TemporaryDirectory() as name:
        folder, x = Path(name), fields(50000)
        np.save(folder / "x.npy", x)
        _hdf5(folder / "x.h5", x, compression="gzip")
        _labelled(x).to_netcdf(folder / "x.nc", encoding={"u": {"zlib": True}})
        _labelled(x).to_zarr(folder / "x.zarr", zarr_format=2)
        fdm.fit(x[:100], max_steps=2)
        for path in sorted(folder.iterdir()):
            began = time.perf_counter()
            fdm.fit(path, max_steps=steps, enable_progress_bar=False)
            print(f"| {path.name} | {steps} steps in {time.perf_counter() - began:.1f} s |")
    block = fields(1000, 64)
    for size in gigabytes:
        count = round(size * 1e9 / block.nbytes)
        for suffix in ".nc", ".zarr":
            with tempfile.TemporaryDirectory() as name:
                _repeated(path := Path(name, "x" + suffix), block, count)
                options = f"--data.path={path}", f"--trainer.default_root_dir={name}/run"
                options += "--trainer.max_steps=5", "--preview.num=0"
                taken, peak = command("fit", "--config=configs/fields.yaml", *options)
            print(f"| {size} GB{suffix} | {peak:.2f} GB | {taken:.0f} s |", flush=True)


def _repeated(path: Path, block: np.ndarray, count: int) -> None:
    import zarr

    shape, chunks = (count * len(block), *block.shape[1:]), (250, 32, 32)
    with netCDF4.Dataset(path.with_suffix(".nc"), "w") as file:
        names = [file.createDimension(*one).name for one in zip(DIMENSIONS, shape, strict=True)]
        target = file.createVariable("u", "f4", names, chunksizes=chunks)
        if path.suffix == ".zarr":
            target = zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4")
        for k in range(count):
            target[k * len(block) : (k + 1) * len(block)] = block
