import h5py
import numpy as np
import pandas as pd
import pytest
import segyio
import xarray as xr
from helpers import fit, fit_arguments, smooth_fields, succeed
from hypothesis import given
from hypothesis import strategies as st

import fdm
from fdm.data.fields import Fields
from fdm.data.patches import split_patches
from fdm.data.sections import Section
from fdm.io import unpack
from fdm.io.array import Array
from fdm.io.output import Output
from fdm.io.readers import Input, Reading
from fdm.io.writers import write
from fdm.space.axis import Axis
from fdm.space.layout import Layout

WHOLE = np.random.default_rng(0).integers(-100, 100, (9, 14)).astype(float)
CURVES = WHOLE + 0.25


def read(path, gaps=False, **options):
    return Input(path, how=Reading(**options)).values(gaps)


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("kind", [">f8", ">i2", "i1", "f2"])
def test_array_files_read_like_a_clean_one(kind, lazy, tmp_path, monkeypatch):
    monkeypatch.setattr(unpack, "EAGER_BYTES", 0 if lazy else 2**24)
    values = np.asfortranarray(WHOLE.astype(kind))
    with (tmp_path / "x.NPY").open("wb") as file:
        np.save(file, values)
    np.savez(tmp_path / "x.npz", values)
    with h5py.File(tmp_path / "x.H5", "w") as file:
        file["group/x"] = values
    for name in "x.NPY", "x.npz", "x.H5":
        np.testing.assert_array_equal(
            unpack.unpacked(Input(tmp_path / name).open())[0].rows(np.array([5, 2, 2])),
            WHOLE[[5, 2, 2]],
        )


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_packed_netcdf(kind, tmp_path):
    packing = {"dtype": "int16", "scale_factor": 0.25, "add_offset": 10, "_FillValue": -9999}
    xr.Dataset({"u": (("time", "x"), CURVES)}).to_netcdf(
        tmp_path / "x.nc", format=kind, encoding={"u": packing}
    )
    np.testing.assert_array_equal(read(tmp_path / "x.nc"), CURVES)


@pytest.mark.parametrize("endian", ["big", "little"])
@pytest.mark.parametrize("code", [1, 2, 3, 5, 6, 8, 9, 10, 11, 12, 16])
def test_segy_without_a_geometry(code, endian, tmp_path):
    spec = segyio.spec()
    spec.format, spec.endian, spec.samples, spec.tracecount = code, endian, range(9), 14
    with segyio.create(tmp_path / "x.SGY", spec) as file:
        for number, trace in enumerate(abs(WHOLE).T):
            file.trace[number] = trace.astype(file.dtype)
    np.testing.assert_array_equal(read(tmp_path / "x.SGY"), abs(WHOLE))


@given(
    st.booleans(),
    st.booleans(),
    st.sampled_from([",.", ";,", ";.", "\t."]),
    st.sampled_from(["", "Daily means, 2020\n"]),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_csv_as_users_save_it(tmp_path_factory, header, index, marks, title, mark, ending):
    frame = pd.DataFrame(CURVES, [f"station {k}" for k in range(9)], [f"day{k}" for k in range(14)])
    text = title + frame.to_csv(
        header=header, index=index, sep=marks[0], decimal=marks[1], lineterminator="\n"
    )
    path = tmp_path_factory.mktemp("csv") / "x.CSV"
    path.write_bytes((mark + text.replace("\n", ending)).encode())
    np.testing.assert_array_equal(read(path), CURVES)


def test_numeric_labels_are_asked_about(tmp_path):
    for option, labels in ("header", {"index": False}), ("index_column", {"header": False}):
        pd.DataFrame(CURVES).to_csv(tmp_path / "x.csv", **labels)
        with pytest.raises(fdm.FdmError, match=f"`{option}`"):
            read(tmp_path / "x.csv")
        np.testing.assert_array_equal(read(tmp_path / "x.csv", **{option: True}), CURVES)


def truncated(save):
    def make(path):
        save(path)
        path.write_bytes(path.read_bytes()[:-300])

    return make


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        (
            "x.npy",
            lambda p: np.save(p, np.where(WHOLE[3, 4] == WHOLE, np.inf, WHOLE)),
            "infinite",
        ),
        ("x.npy", lambda p: p.touch(), "is empty"),
        ("x.npy", truncated(lambda p: np.save(p, WHOLE)), "truncated"),
        ("x.npz", truncated(lambda p: np.savez(p, WHOLE)), "truncated"),
        (
            "x.nc",
            truncated(lambda p: xr.DataArray(WHOLE).to_netcdf(p, format="NETCDF3_CLASSIC")),
            "truncated",
        ),
        ("x.npy", lambda p: np.save(p, np.array([{}, {}])), "pickled"),
        ("x.npy", lambda p: np.save(p, WHOLE[:1]), "1 example"),
        ("x.npy", lambda p: np.save(p, np.ones((9, 3, 16, 16))), "--data.channel_axis"),
        ("x.npz", lambda p: np.savez(p, a=WHOLE, b=WHOLE), "from: a, b"),
        ("x.csv", lambda p: np.savetxt(p, [*CURVES, CURVES.sum(0)], delimiter=","), "last row"),
        ("x.csv", lambda p: p.write_text("1.5,7,3\n4,2\n9,1,5\n2,8,1\n"), "line 2"),
    ],
)
def test_bad_files_are_named_before_training(name, make, message, tmp_path, refused):
    make(tmp_path / name)
    line = refused(*fit_arguments(tmp_path / "run", tmp_path / name))
    assert message in line and name in line
    assert not (tmp_path / "run").exists()


@given(st.integers(20, 50), st.integers(60, 120), st.integers(4, 12), st.integers(0, 10))
def test_patches_never_overlap_across_splits_and_skip_dead_traces(height, width, size, dead):
    cells = 1.0 + np.arange(height * width).reshape(height, width)
    cells[:, width - dead :] = cells[:, 7] = 0
    parts = split_patches([Section(Array(cells, "x.npy"), ())], [size, size])
    used = [set(part[np.arange(len(part))].ravel()) for part in parts]
    assert all(used) and sum(map(len, used)) == len(set.union(*used) - {0})


def test_statistics_come_from_the_training_split_alone(tmp_path):
    fields = smooth_fields(40, (9,))
    np.save(tmp_path / "x.npy", fields)
    train = Fields(path=tmp_path / "x.npy").examples.train.fields.indices
    fields[np.setdiff1d(np.arange(40), train)] += 1000
    np.save(tmp_path / "x.npy", fields)
    offset = fdm.load(fit(tmp_path / "run", tmp_path / "x.npy")).space.offset
    assert float(offset) == pytest.approx(fields[train].mean(), abs=1e-5)


def test_netcdf_keeps_names_units_and_coordinates_on_a_finer_grid(tmp_path):
    arrays = {
        name: (("time", "depth", "lon"), smooth_fields(30, (6, 8), k), {"units": units})
        for k, (name, units) in enumerate([("u", "m/s"), ("t", "<b>$K")])
    }
    coordinates = {
        "depth": ("depth", 5.0 + 10 * np.arange(6), {"units": "m"}),
        "lon": 45.0 * np.arange(8),
    }
    xr.Dataset(arrays, coordinates).to_netcdf(tmp_path / "x.nc")
    run = fit(tmp_path / "run", tmp_path / "x.nc", "--data.key=[u,t]")
    assert fdm.load(run).layout.kinds == ("cosine", "fourier")
    for name in "out.nc", "out.h5", "out.npy":
        succeed(
            "sample", run, "--num=5", "--batch_size=2", "--grid", 18, 24, "--out", tmp_path / name
        )
    coarse = fdm.load(run).sample(5)
    with xr.open_dataset(tmp_path / "out.nc") as found, h5py.File(tmp_path / "out.h5") as file:
        assert found.u.dims == ("sample", "depth", "lon") and (
            found.u.units,
            found.depth.units,
        ) == ("m/s", "m")
        at_training_cells = found.t.sel(
            depth=coordinates["depth"][1], lon=coordinates["lon"], method="nearest", tolerance=1e-6
        )
        np.testing.assert_allclose(at_training_cells, coarse[:, 1], atol=1e-4)
        np.testing.assert_array_equal(file["t"], found.t)
        np.testing.assert_array_equal(np.load(tmp_path / "out.npy")[:, 0], found.u)
    succeed("evaluate", run, "--num=16")
    page = (run / "evaluation/report.html").read_text()
    assert (
        page.count("data:image/png") == 3
        and "<b>" not in page
        and "http" not in page.replace("base64", " ").split("<figure>")[0]
    )


@pytest.mark.parametrize("suffix", [".npy", ".h5", ".nc", ".csv"])
def test_a_failed_write_leaves_the_old_file(suffix, tmp_path):
    path, layout = tmp_path / f"x{suffix}", Layout(axes=[Axis(size=14)], dtype="float64")
    write(path, np.split(CURVES / 7, [4]), Output([Axis(size=9, name="sample")], layout, (14,)))

    def failing():
        yield CURVES[:4]
        raise fdm.FdmError("stopped")

    with pytest.raises(fdm.FdmError):
        write(path, failing(), Output([Axis(size=9, name="sample")], layout, (14,)))
    np.testing.assert_allclose(read(path), CURVES / 7, rtol=1e-14)
    assert list(tmp_path.iterdir()) == [path]


def test_a_large_offset_is_no_mean_row_and_blank_cells_can_be_gaps(tmp_path):
    np.savetxt(tmp_path / "x.csv", 101325 + CURVES / 10, delimiter=",")
    np.testing.assert_allclose(read(tmp_path / "x.csv"), 101325 + CURVES / 10)
    (tmp_path / "y.csv").write_text("1.5,-2,,\n0.5,7,,\n,,,\n")
    expected = [[1.5, -2, np.nan, np.nan], [0.5, 7, np.nan, np.nan], [np.nan] * 4]
    np.testing.assert_array_equal(read(tmp_path / "y.csv", gaps=True), expected)
