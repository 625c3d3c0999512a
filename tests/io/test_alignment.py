"""Labels decide where a value belongs, and never its position in the file."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers import QUICK, fit, smooth_fields, succeed, write_segy
from hypothesis import given
from hypothesis import strategies as st

import fdm
from fdm.data import Arrays, Fields
from fdm.data.held_out import open_like
from fdm.io.align import align
from fdm.io.readers import Input, Reading
from fdm.model.measured import observations

LAT, LON = np.linspace(90, -90, 7), np.arange(8) * 45.0
GLOBE = xr.DataArray(
    280 + smooth_fields(120, (7, 8)).astype(float),
    {
        "time": pd.date_range("2020-01-01", periods=120),
        "latitude": ("latitude", LAT, {"units": "degrees_north"}),
        "longitude": ("longitude", LON, {"units": "degrees_east", "long_name": "Longitude"}),
    },
    ("time", "latitude", "longitude"),
    name="t",
    attrs={"units": "K", "long_name": "Temperature"},
)
ONE = GLOBE[0]


@pytest.fixture(scope="module")
def model():
    return fdm.fit(GLOBE, **QUICK)


@st.composite
def disguises(draw):
    """Another order of axes and of cells, other names, longitudes and units."""
    order = draw(st.permutations(["time", "latitude", "longitude"]))
    cells = {"latitude": draw(st.permutations(range(7))), "longitude": np.arange(8)}
    cells["longitude"] = np.roll(cells["longitude"], draw(st.integers(0, 7)))
    cells["longitude"] = cells["longitude"][:: draw(st.sampled_from([1, -1]))]
    names = draw(st.sampled_from([("latitude", "longitude"), ("lat", "lon"), ("j", "i")]))
    start, celsius = draw(st.sampled_from([0, -180, 360])), draw(st.booleans())

    def disguised(array):
        array = array.transpose(*(one for one in order if one in array.dims)).isel(cells)
        moved = array.longitude.copy(data=start + (array.longitude.values - start) % 360)
        array = array.assign_coords(longitude=moved.variable)
        if celsius and array.attrs.get("units") == "K":
            array = (array - 273.15).assign_attrs(units="degC")
        return array.rename({a: b for a, b in zip(ONE.dims, names, strict=True) if a != b})

    return disguised


def seen(model, observed, noise=1.0, operator=None, grid=(7, 8)):
    ((one,),) = observations(model.layout, grid, observed, noise, operator)[1]
    return one.errors.places.numpy(), one.values.numpy()


@given(disguises())
def test_any_permutation_flip_or_roll_gives_the_same(model, disguised):
    noise = ONE.copy(data=np.arange(1, 57.0).reshape(7, 8)).drop_attrs(deep=False)
    expected = (ONE / noise).values.ravel()
    for errors in disguised(noise), disguised(noise).values:
        np.testing.assert_allclose(seen(model, disguised(ONE), errors)[1], expected)
    covariance = fdm.Correlated(np.diag(disguised(noise).values.ravel() ** 2))
    np.testing.assert_allclose(seen(model, disguised(ONE), covariance)[1], expected)
    plain = GLOBE.drop_attrs(deep=False)
    pairs = Arrays(GLOBE, disguised(plain[::-1])).examples
    np.testing.assert_array_equal(*pairs.train[np.arange(9), True, 0][:2])
    test = open_like(model.layout, None, Input(disguised(GLOBE)), Input(None))
    np.testing.assert_allclose(test.fields[np.arange(120)][:, 0], GLOBE)


def test_the_whole_way_to_samples(model):
    other = (ONE[::-1].T - 273.15).assign_attrs(units="degC")
    drawn = [model.sample(2, observed=one, noise=0.1, steps=8) for one in (ONE.values, other)]
    np.testing.assert_allclose(*drawn, atol=1e-3)
    assert abs(model.sample(2, observed=ONE.values[::-1], noise=1, steps=8) - drawn[0]).max() > 0.5
    paired = fdm.fit(GLOBE, condition=GLOBE, **QUICK)
    found = paired.sample(2, condition=GLOBE[:3, ::-1].T, labelled=True)
    np.testing.assert_allclose(found, paired.sample(2, condition=GLOBE.values[:3]))
    np.testing.assert_array_equal(found.time, GLOBE.time[:3])


def test_a_subregion_a_coarser_and_a_finer_grid(model):
    part = ONE[1:3, [7, 0]].assign_coords(longitude=[-45.0, 0.0])
    places, values = seen(model, part)
    assert places.tolist() == [8, 15, 16, 23]
    np.testing.assert_allclose(values, ONE.values.ravel()[places])
    coarse = ONE.coarsen(longitude=2).mean()
    found = seen(model, coarse[::-1, ::-1], operator=fdm.Downsample([1, 2]))[1]
    np.testing.assert_allclose(found, coarse.values.ravel())
    fine = model.sample(1, grid=(13, 16), labelled=True)[0]
    np.testing.assert_allclose(seen(model, fine[::-1], grid=(13, 16))[1], fine.values.ravel())
    with pytest.warns(UserWarning, match="2 of the 7 latitude cells"):
        inner = Input(ONE[1:-1]).open()[0]
        np.testing.assert_array_equal(
            align(Input(ONE).open()[0], inner.axes, gaps=True)[...], ONE[1:-1]
        )


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (ONE.assign_coords(longitude=LON + 22.5), "longitude has 8 cells from 22.5"),
        (ONE.assign_attrs(units="m"), "cannot be converted to K"),
        (xr.DataArray(ONE.values[:, :7], dims=("p", "q")), "which is which"),
        (xr.DataArray(ONE.values, dims=("time", "lon")), "this model has the axes"),
    ],
)
def test_what_cannot_be_decided_costs_one_option(model, other, message):
    with pytest.raises(fdm.FdmError, match=f"{message}.*`as_is=true`"):
        seen(model, other)
    found = seen(model, Input(other, how=Reading(as_is=True)))[1]
    np.testing.assert_array_equal(found, other.values.ravel())


def test_variables_line_up_and_a_condition_may_lack_any_axis():
    other = GLOBE.rename(latitude="lat").transpose("longitude", "time", "lat")[:, :, ::-1]
    data = xr.Dataset({"t": GLOBE, "u": other, "zonal": GLOBE.mean("longitude")})
    examples = Arrays(data, key=["t", "u"], condition_key="zonal").examples
    fields, conditions, *_ = examples.train[np.arange(5), True, 0]
    np.testing.assert_array_equal(fields[:, 0], fields[:, 1])
    np.testing.assert_allclose(conditions, fields[:, :1].mean(3, keepdims=True))
    ((one,),) = observations(examples.layout, (7, 8), data[["u"]].isel(time=0), 1, None)[1]
    assert one.errors.places.tolist() == [*range(56, 112)]


def test_uneven_levels_poles_and_a_jump_keep_their_meaning():
    """A finer grid's coordinates are where its values lie: points there measure the same."""
    coordinates = {
        "level": ("level", [1000.0, 850, 500, 200, 50, 10], {"units": "hPa"}),
        "lat": LAT,
        "lon": np.arange(-8, 8, 2.0) % 360,
    }
    fields = xr.DataArray(smooth_fields(30, (6, 7, 8)), coordinates, ("time", *coordinates))
    model = fdm.fit(fields, **QUICK)
    fine = model.sample(1, grid=(18, 21, 16), labelled=True)[0]
    np.testing.assert_allclose([fine.level[[0, -1]], fine.lat[[0, -1]]], [[1000, 10], [90, -90]])
    np.testing.assert_allclose(fine.lon, np.arange(-8.5, 7) % 360)
    table = fine.to_dataframe("value").reset_index()[::97]
    measure = fdm.Points(table[["lon", "level", "lat"]]).bind(model.layout, (6, 7, 8))
    found = measure(torch.from_numpy(model.sample(1)[:, None]))
    np.testing.assert_allclose(found[0], table["value"], atol=1e-4)


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_written_files_open_aligned_with_the_training_file(suffix, tmp_path):
    days = (
        "time",
        54000 + 30.0 * np.arange(7),
        {"units": "days since 1850-1-1", "calendar": "360_day"},
    )
    fields = (
        GLOBE.rename(time="member", latitude="time").assign_coords(time=days).drop_vars("member")
    )
    fields.to_netcdf(tmp_path / "x.nc")
    run, out = fit(tmp_path / "run", tmp_path / "x.nc"), tmp_path / f"out{suffix}"
    for _ in range(2):
        succeed("sample", run, "--num=5", "--batch_size=2", "--out", out)
    found, source = xr.load_dataset(out)["t"], xr.load_dataarray(tmp_path / "x.nc")
    xr.align(found, source, join="exact")
    assert (found.attrs, found.longitude.attrs) == (source.attrs, source.longitude.attrs)
    xr.testing.assert_allclose(found, fdm.load(run).sample(5, labelled=True), atol=1e-4)


def test_no_store_is_replaced_but_one_of_ours(model, tmp_path):
    GLOBE.to_zarr(tmp_path / "theirs.zarr", zarr_format=2)
    fdm.write(tmp_path / "added.zarr", model, model.stream(1))
    GLOBE.rename("mine").to_zarr(tmp_path / "added.zarr", mode="a")
    for name in "theirs.zarr", "added.zarr":
        with pytest.raises(fdm.FdmError, match="will not replace"):
            fdm.write(tmp_path / name, model, model.stream(1))
    with pytest.raises(fdm.FdmError, match="change the input"):
        fdm.write(
            tmp_path / "theirs.zarr/t/x.npy", model, model.stream(1), [tmp_path / "theirs.zarr"]
        )


@pytest.mark.parametrize("spilled", [False, True])
def test_summaries_are_those_of_the_members(model, spilled, monkeypatch):
    if spilled:
        monkeypatch.setattr(fdm.model.ensemble, "IN_MEMORY", 100)
        monkeypatch.setattr(fdm.model.ensemble, "CHUNK", 30)
    options = {"observed": GLOBE[:2, :3], "noise": 1, "batch_size": 7, "steps": 8}
    options["method"] = "chains"
    members = model.sample(9, **options)
    found = model.sample(9, summary=["std", "q25", "mean", "max"], **options)
    lower = np.quantile(members, 0.25, 1, method="weibull")
    expected = np.stack([members.std(1, ddof=1), lower, members.mean(1), members.max(1)], 1)
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_maps_are_north_up(model):
    from fdm.plotting.figures import plane

    for fields in GLOBE, GLOBE[:, ::-1, ::-1], GLOBE.transpose("time", "longitude", "latitude"):
        np.testing.assert_array_equal(plane(fields.values[0], Arrays(fields).examples.layout), ONE)


def test_stations_as_users_have_them(tmp_path, refused):
    GLOBE[:, 1:5, :6].to_netcdf(tmp_path / "x.nc")
    run, path = fit(tmp_path / "run", tmp_path / "x.nc"), tmp_path / "stations.csv"
    path.write_text(
        "Station;Elevation;Lon;temperature (°C);sigma;Date;Lat\n"
        "Éire;12;45;7,5;0,01;2020-06-02;30\n"
        "Far;40;300;9;0,01;2020-06-01;30\n"
        "Éire;12;45;6;;2020-06-01;30\n"
        "Cape;3;-180;;0,01;2020-06-01;0\n"
        "Cape;3;-180;5,5;0,01;2020-06-02;0\n",
        "cp1252",
    )
    arguments = "sample", run, "--stations", path, "--num=4", "--summary", "mean", "std"
    with pytest.warns(UserWarning, match="Far of .*outside"):
        assert "line 4" in refused(*arguments, "--out", tmp_path / "y.nc")
        for name in "y.nc", "y.png":
            succeed(*arguments, "--noise=0.02", "--out", tmp_path / name)
    mean = xr.load_dataarray(tmp_path / "y.nc").sel(summary="mean") - 273.15
    assert [str(one)[:10] for one in mean.time.values] == ["2020-06-01", "2020-06-02"]
    np.testing.assert_allclose(mean.sel(latitude=30, longitude=45), [6, 7.5], atol=0.05)
    assert mean.sel(latitude=0, longitude=180)[1] == pytest.approx(5.5, abs=0.05)


def test_stations_in_python(model):
    table = pd.DataFrame({"v": [281, 279.0], "lon": [45, 90], "wind": [3, 4], "lat": [30, 0]})
    with pytest.raises(fdm.FdmError, match="hold the values"):
        model.sample(stations=table, noise=0.1)
    expected = model.sample(
        observed=[281, 279], operator=fdm.Points([[30, 45], [0, 90]]), noise=0.1
    )
    for arguments in (
        {"stations": fdm.Stations(table, value="v")},
        {"observed": table.drop(columns="wind")},
    ):
        np.testing.assert_array_equal(model.sample(**arguments, noise=0.1), expected)
    with pytest.raises(fdm.FdmError, match="repeat"):
        model.sample(stations=pd.concat([table.drop(columns="wind")] * 3), noise=0.1)


COUNT = np.arange(60)
LINE, TRACE = np.divmod(COUNT, 20)


@pytest.mark.parametrize(
    ("headers", "lengths"),
    [
        ({189: LINE, 193: TRACE}, [20] * 3),
        ({193: LINE, 189: 2 * TRACE}, [20] * 3),
        ({189: LINE, 193: np.where(LINE % 2, 19 - TRACE, TRACE)}, [20] * 3),
        ({1: COUNT, 9: 100 + LINE, 21: 500 + TRACE}, [20] * 3),
        ({189: LINE, 193: TRACE // 10}, [20] * 3),
        ({189: 1 + 0 * LINE, 193: TRACE}, [20] * 3),
        ({189: COUNT, 9: LINE, 21: TRACE}, [20] * 3),
        ({189: 100 * LINE, 193: COUNT}, [20] * 3),
        ({17: LINE, 13: TRACE}, [20] * 3),
        ({181: 900 * LINE + 125 * TRACE, 185: 70 * TRACE - 300 * LINE}, [20] * 3),
        ({189: 7 + COUNT // 5, 193: COUNT}, [60]),
        ({9: 7 + COUNT // 5, 21: COUNT}, [60]),
        ({189: COUNT // 7, 193: COUNT // 3}, [60]),
    ],
)
def test_lines_are_found(headers, lengths, tmp_path):
    path = write_segy(tmp_path / "x.sgy", np.ones((60, 5)), headers)
    assert [line.shape[1] for line in Input(path).open()] == lengths


def test_lines_are_asked_for(tmp_path):
    headers = {9: LINE, 21: TRACE, 17: COUNT // 6, 13: COUNT % 6}
    path = write_segy(tmp_path / "x.sgy", np.ones((60, 5)), headers)
    with pytest.raises(fdm.FdmError, match=r"`line_bytes` to one of .*\[9, 21\]"):
        Input(path).open()
    for chosen, count in ([21, 9], 3), ([], 1):
        assert len(Input(path, how=Reading(line_bytes=chosen)).open()) == count


def test_dead_traces_are_missing_and_sections_are_oriented(tmp_path):
    traces = 1 + smooth_fields(1, (90, 12))[0]
    codes = np.where(np.arange(90) == 3, 2, 1)
    traces[5] = 0
    examples = Fields(
        path=write_segy(tmp_path / "x.sgy", traces, {29: codes}), patch=[8, 8]
    ).examples
    assert examples.train.fields.corners[:, 2].min() == 6 and "dead traces" in str(examples.notes)
    part = write_segy(tmp_path / "y.sgy", traces[:8, :8], {29: codes})
    ((one,),) = observations(examples.layout, (8, 8), part, 1, None)[1]
    np.testing.assert_array_equal(one.values, traces[[0, 1, 2, 4, 6, 7], :8].T.ravel())
    layout = Arrays(
        xr.DataArray(np.ones((9, 8, 8)), dims=("n", "horizontal", "depth"))
    ).examples.layout
    ((one,),) = observations(layout, (8, 8), part, 1, None)[1]
    np.testing.assert_array_equal(one.values, traces[[0, 1, 2, 4, 6, 7], :8].ravel())
