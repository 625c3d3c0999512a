"""What a file declares holds in every container, and large files are read in bounded pieces."""

import gc
import tempfile
import tracemalloc

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.io
import xarray as xr
import zarr
from helpers import smooth_fields

import fdm
from fdm.data import Arrays, Fields
from fdm.io import unpack
from fdm.io.readers import Input
from fdm.io.units import conversion

RAW = np.random.default_rng(0).integers(-100, 100, (6, 5, 7)).astype("i2")
FIELDS = smooth_fields(20, (6, 8))
TIME = pd.date_range("2020-01-01", periods=20)
LABELLED = xr.DataArray(
    FIELDS,
    {"time": TIME, "lat": 50.0 + np.arange(6), "lon": np.arange(8.0)},
    ("time", "lat", "lon"),
    name="t",
    attrs={"units": "K"},
)


def stored(kind, folder, values, attrs):
    """With each container's own library, in a group."""
    path, attrs = folder / f"x.{kind.removesuffix('3')}", dict(attrs)
    if kind == "h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("g/v", data=values).attrs.update(attrs)
    elif kind.startswith("zarr"):
        plain = {name: np.asarray(one).tolist() for name, one in attrs.items()}
        group = zarr.open_group(path, mode="w", zarr_format=3 if kind == "zarr3" else 2)
        group.create_array("g/v", data=values, attributes=plain)
    else:
        with netCDF4.Dataset(path := folder / "x.nc", "w") as file:
            names = [file.createDimension(*one).name for one in zip("abc", RAW.shape, strict=True)]
            fill = attrs.pop("_FillValue", None)
            variable = file.createGroup("g").createVariable(
                "v", values.dtype, names, fill_value=fill
            )
            variable.set_auto_maskandscale(False)
            variable.setncatts(attrs)
            variable[:] = values
    return xr.load_dataset(path, group="g")["v"] if kind == "opened" else path


@pytest.mark.parametrize("kind", ["nc", "h5", "zarr", "zarr3", "opened"])
@pytest.mark.parametrize(
    ("values", "attrs", "expected"),
    [
        (RAW, {"_FillValue": RAW[0, 0, 0]}, np.where(RAW[0, 0, 0] == RAW, np.nan, RAW)),
        (RAW, {"valid_min": np.int16(-50)}, np.where(RAW < -50, np.nan, RAW)),
        (
            RAW,
            {"scale_factor": 0.5, "add_offset": 300.0, "valid_range": np.int16([-20, 30])},
            np.where((RAW < -20) | (RAW > 30), np.nan, 300 + RAW / 2),
        ),
        (
            RAW,
            {"scale_factor": 0.5, "add_offset": 300.0, "valid_range": np.float32([290, 320])},
            np.where((RAW < -20) | (RAW > 40), np.nan, 300 + RAW / 2),
        ),
        (
            np.where(RAW > 80, -9999.9, RAW).astype("f4"),
            {"missing_value": np.float32(-9999.9)},
            np.where(RAW > 80, np.nan, RAW),
        ),
        (RAW.astype("i1"), {"_Unsigned": "true"}, RAW % 256),
    ],
)
def test_declared_meaning(kind, values, attrs, expected, tmp_path):
    np.testing.assert_array_equal(Input(stored(kind, tmp_path, values, attrs)).values(), expected)


@pytest.mark.parametrize("kind", ["nc", "opened"])
@pytest.mark.parametrize("code", ["f4", "f8", "i2"])
def test_default_fill_values(kind, code, tmp_path):
    values = np.where(RAW > 80, netCDF4.default_fillvals[code], RAW.astype(float)).astype(code)
    found = Input(stored(kind, tmp_path, values, {"scale_factor": 2.0})).values()
    np.testing.assert_array_equal(found, np.where(RAW > 80, np.nan, 2 * RAW))


def test_masks_links_and_unwritten_cells(tmp_path):
    expected = np.where(RAW > 80, np.nan, RAW)
    for masked in (whole := np.ma.masked_greater(RAW, 80)), [*whole]:
        np.testing.assert_array_equal(Input(masked).values(), expected)
    with h5py.File(tmp_path / "a.h5", "w") as a, h5py.File(tmp_path / "b.h5", "w") as b:
        a.create_dataset("v", RAW.shape, "f4", fillvalue=-1e30)[RAW <= 80] = RAW[RAW <= 80]
        b["far"], b["near"] = h5py.ExternalLink("a.h5", "v"), h5py.SoftLink("/far")
        b["lost"], b["loop"] = h5py.SoftLink("/nowhere"), h5py.SoftLink("/")
    for key in "far", "near":
        np.testing.assert_array_equal(Input(tmp_path / "b.h5", key).values(), expected)


def test_the_refusal_says_which_cells_of_a_condition_are_missing():
    fields = LABELLED.copy()
    fields[:, 2, 3] = fields[4, 5, :2] = np.nan
    with pytest.raises(fdm.FdmError, match="lacks 2 values, the first in the cell lat 55, lon 0"):
        Arrays(LABELLED, fields).open()


def everything(data):
    return data.examples.train.fields.arrays[0][...]


def matlab_73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("t", data=FIELDS.T).attrs["MATLAB_class"] = np.bytes_("single")
        file.create_dataset("dt", data=[[0.1]]).attrs["MATLAB_class"] = np.bytes_("double")


def yearly(path):
    """The later file has the earlier name, other units and another arrangement."""
    later = (LABELLED[9:, ::-1] - 273.15).assign_attrs(units="degC").astype(float)
    later.transpose("lon", "time", "lat").to_netcdf(path.with_name("a_1.nc"))
    LABELLED[:9].to_netcdf(path.with_name("a_2.nc"))


SAVED = {
    "x.zarr": lambda path: LABELLED.to_zarr(path, zarr_format=2),
    "y.zarr": lambda path: LABELLED.to_zarr(path, zarr_format=3, consolidated=False),
    "z.zarr": lambda path: zarr.save_array(path, FIELDS),
    "x.mat": lambda path: scipy.io.savemat(path, {"run": {"t": FIELDS, "dt": 0.1, "by": "me"}}),
    "y.mat": matlab_73,
    "last.nc": lambda path: LABELLED.transpose("lat", "lon", "time").to_netcdf(path),
    "renamed.h5": lambda path: LABELLED.transpose("lat", "lon", "time").to_netcdf(path),
    "gzip.nc": lambda path: LABELLED.to_netcdf(
        path, encoding={"t": {"zlib": True, "chunksizes": (20, 2, 3)}}
    ),
    "classic.nc": lambda path: LABELLED.to_netcdf(path, format="NETCDF3_64BIT"),
    "a_*.nc": yearly,
    "b_*.nc": lambda path: [LABELLED[k].to_netcdf(path.parent / f"b_{k}.nc") for k in range(20)],
}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", SAVED)
def test_every_container_gives_the_same_examples(name, large, tmp_path, monkeypatch):
    if large:
        monkeypatch.setattr(unpack, "EAGER_BYTES", 0)
        monkeypatch.setattr(unpack, "BLOCK", 200)
    SAVED[name](tmp_path / name)
    data = Fields(path=tmp_path / name)
    found = everything(data)[:, :: -1 if name == "a_*.nc" else 1]
    if name == "a_*.nc":  # the first name sets the units and the arrangement
        found = everything(data).swapaxes(1, 2)[:, ::-1] + 273.15
    np.testing.assert_allclose(found, FIELDS, atol=1e-4 if name == "a_*.nc" else 0)


def test_the_axis_of_examples_can_be_given_and_is_asked_for():
    np.testing.assert_array_equal(everything(Arrays(FIELDS.T, example_axis=-1)), FIELDS.mT)
    both = xr.DataArray(FIELDS.swapaxes(0, 1), dims=("time", "member", "x"))
    with pytest.raises(fdm.FdmError, match="time or member; set `example_axis`"):
        Arrays(both).open()
    np.testing.assert_array_equal(everything(Arrays(both, example_axis="member")), FIELDS)


@pytest.mark.parametrize("model", ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
def test_truncated_netcdf(model, tmp_path):
    LABELLED.to_netcdf(path := tmp_path / "x.nc", format=model, engine="netcdf4")
    path.write_bytes(path.read_bytes()[: -2000 if "DATA" in model else -40])
    with pytest.raises(fdm.FdmError, match="truncated"):
        Fields(path=path).open()


def test_a_zarr_store_that_lacks_a_chunk(tmp_path):
    zarr.create_array(path := tmp_path / "x.zarr", data=FIELDS, chunks=(5, 6, 8), zarr_format=2)
    (path / "2.0.0").unlink()
    with pytest.raises(fdm.FdmError, match=r"1 of the 4 chunks.*`sparse=true`"):
        Fields(path=path).open()
    assert not everything(Fields(path=path, sparse=True))[10:15].any()


def test_a_large_file_is_unpacked_in_pieces_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(unpack, "EAGER_BYTES", 0)
    monkeypatch.setattr(unpack, "BLOCK", 2**16)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    (killed := scratch / f"{unpack.PREFIX}killed").mkdir(parents=True)
    (killed / "arrays.h5").touch()
    with h5py.File(tmp_path / "x.h5", "w") as file:
        values = np.arange(2**20, dtype="f4").reshape(1024, 32, 32)
        file.create_dataset("u", data=values, chunks=(256, 8, 8), compression="gzip")
    tracemalloc.start()
    first, second = (unpack.unpacked(Input(tmp_path / "x.h5").open()) for _ in range(2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 4 and len([*scratch.iterdir()]) == 2
    np.testing.assert_array_equal(first[0].rows(np.array([700, 3])), values[[700, 3]])
    del first, second
    gc.collect()
    assert not [*scratch.iterdir()]


@pytest.mark.parametrize(
    ("found", "wanted", "value", "expected"),
    [
        ("degC", "K", 10, 283.15),
        ("degrees Celsius", "K", 10, 283.15),
        ("°F", "C", 212, 100),
        ("knots", "m s-1", 3600, 1852),
        ("km/h", "m s**-1", 36, 10),
        ("mb", "Pa", 850, 85000),
        ("kg m-2 s-1", "g/m2/hour", 1, 3.6e6),
        ("%", "1", 50, 0.5),
        ("1e-3", "1", 35, 0.035),
        ("psu", "psu", 35, 35),
        ("days since 2000-01-02", "hours since 2000-01-01", 1, 48),
    ],
)
def test_units(found, wanted, value, expected):
    factor, offset = conversion(found, wanted, "x")
    assert factor * value + offset == pytest.approx(expected)


@pytest.mark.parametrize(("found", "wanted"), [("mm", "kg m-2"), ("psu", "K"), ("Mm(", "mm")])
def test_units_that_do_not_convert(found, wanted):
    with pytest.raises(fdm.FdmError, match="cannot be converted"):
        conversion(found, wanted, "x")
