"""A model of patches on a whole domain, against stationary Gaussians with exact answers."""

import tempfile
import warnings

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import QUICK
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from scipy.signal import lfilter

import fdm
from fdm.data import Arrays, Fields
from fdm.model import wide
from fdm.sampling import windows
from fdm.sampling.windows import Windows

RHO = 0.7
GAUSSIAN = QUICK | {"max_steps": 1, "learning_rate": 1e-9}  # the network stays at zero


def series(*shape, seed=0, rho=RHO):
    """Unit variance, and a correlation of RHO between neighbours on the last axis."""
    white = np.random.default_rng(seed).standard_normal((*shape[:-1], shape[-1] + 500))
    return lfilter([np.sqrt(1 - rho**2)], [1, -rho], white)[..., 500:]


def texture(*shape, seed=0):
    x = gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 1, axes=(-2, -1))
    return x / x.std()


@pytest.fixture(scope="module")
def chain():
    return fdm.fit(300 + 5 * series(100_000), patch=[24], **GAUSSIAN)


@given(st.lists(st.tuples(st.integers(2, 9), st.integers(0, 20)), min_size=1, max_size=3))
def test_windows_give_back_the_field_that_they_were_cropped_from(sizes):
    patch, extent = [size for size, _ in sizes], [*map(sum, sizes)]
    field, blended = torch.randn(2, 3, *extent), torch.zeros(2, 3, *extent)
    for part in Windows.batches(2, extent, patch, 50):
        cells = [slice(one[-1], one[-1] + n) for one, n in zip(part.corners, patch, strict=True)]
        assert torch.equal(part.crop(field)[-1], field[part.members[-1], :, *cells])
        part.blend(part.crop(field), blended)
    assert torch.allclose(blended, field, atol=1e-5)


def worst_errors(x):
    """Of the variance and of the neighbours' mean squared difference, at any cell, in errors."""
    x = x[:, 4:-4]  # a Gaussian with independent cosines is too wide at its ends
    steps = np.mean(np.diff(x) ** 2, 0) / (2 - 2 * RHO)
    return [abs(one - 1).max() / np.sqrt(2 / len(x)) for one in (np.mean(x**2, 0), steps)]


def test_a_long_sample_has_the_covariance_everywhere_and_tiles_do_not(chain, monkeypatch):
    x = (chain.sample(500, extent=[100]) - 300) / 5
    assert x.shape == (500, 100) and max(worst_errors(x)) < 4.5
    for lag in 1, 3, 30:
        assert np.mean(x[:, lag:] * x[:, :-lag]) == pytest.approx(RHO**lag, abs=0.08)
    monkeypatch.setattr(windows, "OVERLAP", 0)
    assert worst_errors((chain.sample(500, extent=[96]) - 300) / 5)[1] > 20


def test_what_varies_more_slowly_than_a_patch_keeps_its_size(monkeypatch):
    model = fdm.fit(series(200_000, rho=0.99), patch=[16], **GAUSSIAN)

    def covariances():
        x = model.sample(100, extent=[300], steps=24)
        return [np.mean(x**2), np.mean(x[:, 48:] * x[:, :-48])]

    assert covariances() == pytest.approx([1, 0.99**48], abs=0.25)
    monkeypatch.setattr(wide, "EMERGED", np.inf)
    assert covariances()[1] < 0.2


def test_a_member_depends_on_neither_the_batch_nor_the_grid(chain):
    x = chain.sample(3, extent=[70], seed=1)
    assert np.allclose(x, chain.sample(4, extent=[70], seed=1, batch_size=1)[:3], atol=1e-3)
    assert np.allclose(x, chain.sample(3, extent=[70], grid=[210], seed=1)[:, 1::3], atol=1e-3)
    assert chain.sample(2, extent=[5]).shape == (2, 5)


@pytest.mark.parametrize("share, noise", [(0.7, 0.1), (0.08, 0.01)])
def test_a_whole_posterior_is_the_exact_one(chain, share, noise):
    rng, cells = np.random.default_rng(1), np.arange(150)
    seen, prior = rng.random(150) < share, RHO ** abs(cells - cells[:, None])
    values = series(150, seed=2) + noise * rng.standard_normal(150)
    gain = prior[:, seen] @ np.linalg.inv(prior[seen][:, seen] + noise**2 * np.eye(seen.sum()))
    mean, deviation = gain @ values[seen], np.sqrt(np.diag(prior - gain @ prior[seen]))
    ensemble = chain.stream(200, observed=np.where(seen, 300 + 5 * values, np.nan), noise=5 * noise)
    scores = ((ensemble.gather() - 300) / 5 - mean) / deviation
    assert np.sqrt(np.mean(scores.mean(0) ** 2)) < 0.2  # 0.07 is the Monte Carlo error
    for part in seen, ~seen:
        assert scores[:, part].std(0).mean() == pytest.approx(1, abs=0.12)
    assert ensemble.observation.misfit == pytest.approx(1, abs=0.15)


def test_wells_of_categories_are_honoured_on_a_whole_domain():
    image = np.where(texture(120, 120) > 0.5, 7.0, 2.0)
    model = fdm.fit(image, patch=[12, 12], **GAUSSIAN)
    wells = np.full((30, 40), np.nan)
    wells[:, ::13] = image[:30, :40:13]
    x = model.sample(3, observed=wells, noise=0.01)
    assert {*x.ravel()} == {2, 7} and np.all(x[:, :, ::13] == wells[:, ::13])


def test_the_model_knows_its_depth_and_only_where_it_matters():
    depth, x = np.arange(64)[:, None], texture(64, 600)
    assert not fdm.fit(x, patch=[8, 8], **GAUSSIAN).space.trends
    x = xr.DataArray(x + depth / 8, {"depth": 100 + 2.0 * depth[:, 0]}, ["depth", "x"])
    model = fdm.fit(x, patch=[8, 8], **QUICK | {"max_steps": 150, "batch_size": 32})
    profile = model.sample(4, extent=[64, 40], steps=12).mean((0, 2))
    assert np.abs(profile - depth[:, 0] / 8).mean() < 0.6  # a blind one is 2 off
    deep = (x[40:, :20] * np.nan).copy()
    deep[0, 0] = 5
    found = model.sample(4, observed=deep[::-1].T, noise=1, steps=12, labelled=True)
    assert np.array_equal(found.depth, deep.depth) and abs(found.mean() - 6.5) < 0.8


def test_patches_take_channels_conditions_and_a_test_file(tmp_path):
    def data(seed):
        given, rest = texture(2, 3, 50, 90, seed=seed)
        fields = {"a": 2 * given + 0.1 * rest, "b": 10 - given, "given": given}
        xr.Dataset({k: (["time", "y", "x"], v) for k, v in fields.items()}).to_netcdf(
            path := tmp_path / f"{seed}.nc"
        )
        return path

    options = GAUSSIAN | {"key": ["a", "b"], "channel_axis": "key", "condition_key": "given"}
    model = fdm.fit(data(0), patch=[10, 10], test_path=data(1), **options)
    examples, other = model.data.examples, xr.load_dataset(tmp_path / "1.nc")
    assert len(examples.test) == 3 * 5 * 9 and examples.train.corners[:, 2].max() > 60
    assert np.array_equal(examples.test.fields[np.arange(1)][0, 1], other.b[0, :10, :10])
    found = model.sample(2, condition=other.given[:2].transpose("x", "time", "y"), labelled=True)
    assert found.a.shape == (2, 2, 50, 90)
    for name, error in ("a", 0.2), ("b", 0.1):
        assert np.std(found[name].values - other[name].values[:2, None]) < error
    other.isel(x=slice(20, 70)).to_netcdf(tmp_path / "part.nc")
    with pytest.raises(fdm.FdmError, match=r"150 of the 150 traces .* were trained on"):
        fdm.fit(tmp_path / "1.nc", patch=[10, 10], test_path=tmp_path / "part.nc", **options)


def test_a_channel_axis_and_a_number_for_each_section():
    level = np.linspace(1, 2, 12)
    x = np.stack([0.1 * texture(12, 30, 60) + level[:, None, None], texture(12, 30, 60)], -1)
    model = fdm.fit(x, condition=level, patch=[6, 6], channel_axis=-1, **GAUSSIAN)
    found = model.sample(2, condition=1.8, extent=[20, 15])
    assert found.shape == (2, 20, 15, 2) and found[..., 0].mean() == pytest.approx(1.8, abs=0.05)


def test_sections_are_matched_by_their_labels_and_not_by_position():
    """A second file has its channels the other way round and starts deeper. One map serves all."""
    x, hills = texture(2, 2, 30, 60) + np.array([0, 50])[:, None, None], texture(30, 60, seed=1)
    cells = {"part": ["u", "v"], "depth": 2.0 * np.arange(30)}
    first = xr.DataArray(x[0], cells, ["part", "depth", "x"], "w")
    second = first.copy(data=x[1])[::-1].assign_coords(depth=first.depth + 200)
    with tempfile.TemporaryDirectory() as folder:
        first.to_netcdf(f"{folder}/1.nc"), second.to_netcdf(f"{folder}/2.nc")
        train = Fields(path=f"{folder}/*.nc", patch=[6, 6], channel_axis="part").examples.train
        assert train.fields[np.arange(len(train))][:, 1].min() > 40
    assert {*train.corners[:, 1]} == {*range(25), *range(100, 125)}
    train = Arrays(texture(3, 30, 60), hills, patch=[6, 6]).examples.train
    row, column = train.corners[-1, 1:]
    assert np.array_equal(train.conditions[np.array([-1])][0, 0], hills[row:, column:][:6, :6])


def test_a_section_shows_its_own_fading_and_water_on_top_does_no_harm():
    x, depth = texture(400, 16, 12), np.arange(48)[:, None]
    model = fdm.fit(x, condition=x * np.exp(-depth[:16] / 4), **GAUSSIAN)
    whole = texture(48, 200, seed=1)
    for truth in whole, whole * (depth > 15):
        image = truth * np.exp(-(depth if truth[0].any() else depth.clip(16) - 16) / 8)
        with warnings.catch_warnings(action="ignore"):
            found = model.sample(1, condition=image, extent=image.shape, steps=6)[0]
        assert np.corrcoef(found.ravel(), truth.ravel())[0, 1] > 0.9
        assert 1 < found[20:].std() < 8  # it fades half as fast, so it starts out louder


def test_a_strange_condition_is_named_in_the_result():
    given = texture(400, 12, 12)
    model = fdm.fit(given + texture(400, 12, 12, seed=1), condition=given, **GAUSSIAN)
    assert not model.stream(1, condition=texture(40, 12, 12, seed=2)).output.warning
    with pytest.warns(UserWarning, match="unlike any in training"):
        rough = np.random.default_rng(0).standard_normal((12, 12))
        assert "unlike" in model.sample(1, condition=rough, labelled=True).attrs["warning"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"extent": [10**11]}, "GB of memory"),
        ({"extent": [50, 50]}, "the extent .* is impossible"),
        ({"extent": [50], "observed": np.ones(40), "noise": 1}, "whole shape"),
        ({"extent": [50], "observed": np.ones(50), "noise": 1, "operator": fdm.Blur(1)}, "cells"),
    ],
)
def test_what_an_extent_cannot_do_is_refused(chain, options, message):
    with pytest.raises(fdm.FdmError, match=message):
        chain.sample(1, **options)
