"""Masks, gaps, bounds, categories and labels."""

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import QUICK, fit, gaussian_misfit, noise, smooth_fields, succeed
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fdm
from fdm.diffusion.basis import Basis
from fdm.diffusion.correlations import fit_correlations
from fdm.space.gaps import conditioned
from fdm.space.marginal import Marginal, fit_marginal

NORMAL = np.random.default_rng(0).standard_normal((4000, 25))
SMOOTH = smooth_fields(400, (16, 16))[:, 8:, 8:].astype(float)
KINDS = {
    "log-normal": np.exp(NORMAL),
    "rain": np.maximum(np.exp(NORMAL) - 2, 0),
    "fraction": np.clip(0.5 + 0.4 * NORMAL, 0, 1),
    "facies": np.array([2.0, 5, 70])[np.digitize(NORMAL, [-0.5, 1])],
}


def marginal(x):
    return Marginal(**fit_marginal(x, "x", None, None))


@given(st.sampled_from([*KINDS]), st.floats(-30, 30))
def test_values_come_back_and_no_score_leaves_the_bounds(kind, score):
    x, one = torch.tensor(KINDS[kind][:50]), marginal(KINDS[kind])
    torch.testing.assert_close(one.decode(one.encode(x)), x)
    value = float(one.decode(torch.tensor(score).double()))
    allowed = {"log-normal": value > 0, "rain": value >= 0, "fraction": 0 <= value <= 1}
    assert allowed.get(kind, value in (2, 5, 70))


def test_a_log_normal_has_its_logarithm_as_scores_and_a_gaussian_none():
    x = torch.linspace(-3, 3, 50).double()
    assert (marginal(KINDS["log-normal"]).encode(x.exp()) - x).abs().max() < 0.1
    boundary = (280 + NORMAL) * (np.arange(25) > 0)
    assert not any(fit_marginal(one, "x", None, None) for one in (NORMAL, boundary))
    assert fit_marginal(KINDS["rain"], "x", [], None) is None
    with pytest.raises(fdm.FdmError, match="outside its `bounds`"):
        fit_marginal(NORMAL, "x", [0, None], None)


@pytest.mark.parametrize(("value", "error"), [(3.0, 0.01), (1.0, 0.5), (-0.1, 0.3)])
def test_a_measurement_of_a_log_normal_moves_its_score_as_bayes_does(value, error):
    z = np.linspace(-6, 6, 200001)
    weights = stats.norm.pdf(z) * stats.norm.pdf(value, np.exp(z), error)
    mean = np.average(z, weights=weights)
    deviation = np.average((z - mean) ** 2, weights=weights) ** 0.5
    score, noise = marginal(KINDS["log-normal"]).measured(
        *torch.tensor([[value], [error]]).double()
    )
    assert float(score / (1 + noise**2)) == pytest.approx(mean, abs=0.03)
    assert float(noise / (1 + noise**2).sqrt()) == pytest.approx(deviation, rel=0.1)


def test_gaps_are_drawn_from_the_exact_conditional():
    basis, variance = Basis(("cosine",)), (1 + torch.arange(12.0)) ** -3
    functions = basis.synthesize(torch.eye(12)).double()
    prior = functions.T * variance @ functions
    x, known = torch.linspace(-1, 2, 12) ** 2, (torch.arange(12) - 5).abs() > 2
    gain = prior[~known][:, known] @ prior[known][:, known].inverse()
    exact = gain @ x[known].double(), prior[~known][:, ~known] - gain @ prior[known][:, ~known]
    drawn = basis.synthesize(variance.sqrt() * noise(2000).normal((1, 12)).float())
    right, wrong = (
        conditioned(basis, drawn, x.expand_as(drawn), known.expand_as(drawn), one[None])
        for one in (variance, variance**0.5)
    )
    torch.testing.assert_close(right[:, 0, known], x[known].expand(2000, -1))
    assert (
        gaussian_misfit(right[..., ~known], *exact)
        < 4.5
        < gaussian_misfit(wrong[..., ~known], *exact)
    )


def test_correlations_are_kept_only_if_real_and_span_no_example():
    white = noise(160).normal([300]).float()
    assert fit_correlations(white) is None
    y = 0.5 * white + noise(160, 1).normal([5]).float() @ noise(5, 2).normal([300]).float() / 5**0.5
    factors, rest = fit_correlations(y)
    assert float(rest.mean()) == pytest.approx(0.25, rel=0.1)
    outside = y - y @ torch.linalg.pinv(factors) @ factors
    assert outside.norm(dim=1).min() > 0.6 * 0.5 * 300**0.5


def test_a_far_bound_leaves_the_tail_alone():
    one = Marginal(**fit_marginal(290 + NORMAL, "x", [0, None], None))
    assert float(one.decode(torch.tensor(-4.5).double())) == pytest.approx(285.5, abs=0.3)


def test_no_copy_outlier_or_lone_label_can_be_read_from_the_statistics():
    white = np.random.default_rng(1).standard_normal((200, 64))
    for fields, known in (
        (white[:20].repeat(10, 0), white[:20]),
        (white * (1 + 9 * (np.arange(200) < 5))[:, None], white[:5]),
    ):
        model = fdm.fit(fields, missing=[], split="random", **QUICK)
        span = model.space.basis.synthesize(model.statistics.factors * model.space.c.sqrt())[:, 0]
        explained = known @ np.linalg.pinv(span.numpy(), rcond=1e-5) @ span.numpy()
        assert (np.linalg.norm(explained, axis=1) / np.linalg.norm(known, axis=1)).max() < 0.9
    labels = np.where(
        np.arange(200) == model.data.examples.train.fields.indices[0], 4, np.arange(200) % 4
    )
    fits = [
        fdm.fit(white + shift * (labels == 4)[:, None], condition=labels, **QUICK)
        for shift in (0, 3)
    ]
    torch.testing.assert_close(*((one.space.mean, one.space.regression) for one in fits))


def test_land_is_missing_on_every_grid_and_counts_in_no_average(tmp_path):
    land = np.add.outer(np.arange(8), np.arange(8)) < 5
    fields = np.where(land, np.nan, 280 + SMOOTH)
    model = fdm.fit(fields, **QUICK, run=tmp_path / "run", preview={"num": 4})
    fine = model.sample(8, grid=(16, 24))
    assert (np.isnan(fine) == land.repeat(2, 0).repeat(3, 1)).all()
    assert np.nanmax(abs(np.diff(fine))) < 1.5 * np.nanmax(abs(np.diff(fields)))
    for operator in np.nanmean, fdm.Downsample(8):
        members = model.sample(4, observed=281.0, noise=0.01, operator=operator, steps=16)
        np.testing.assert_allclose(np.nanmean(members, (1, 2)), 281, atol=0.05)
    with pytest.warns(UserWarning, match="15 observed values are outside the domain"):
        member = model.sample(observed=np.nan_to_num(fields[0]), noise=0.01, steps=16)[0]
    np.testing.assert_allclose(member, fields[0], atol=0.06)
    report = fdm.evaluate(model, num=100, out=tmp_path / "report")
    assert report["fdm"]["sliced_wasserstein"] < 2 * report["floor"]["sliced_wasserstein"]
    seen = np.arange(64).reshape(8, 8) % 5 == 0
    report = fdm.evaluate(
        model, noise=0.1, mask=seen, cases=8, num=8, steps=16, out=tmp_path / "posterior"
    )
    assert report["crps"] < report["prior"]["crps"] / 2


def test_examples_that_all_have_gaps_give_the_whole_spread():
    """Filling the gaps smoothly would make the samples smoother than the data."""
    hidden = smooth_fields(400, (8, 8), 1)
    hidden = hidden > np.quantile(hidden, 0.6, (1, 2), keepdims=True)
    samples = fdm.fit(np.where(hidden, np.nan, SMOOTH), **QUICK).sample(300)
    roughness = [np.diff(one, 2).std() for one in (samples, SMOOTH)]
    assert roughness[0] == pytest.approx(roughness[1], rel=0.1)


def test_wells_are_honoured_and_only_categories_come_out():
    facies = np.array([2.0, 5, 70])[np.digitize(SMOOTH, [-0.3, 0.5])]
    model = fdm.fit(facies, **QUICK)
    assert set(np.unique(model.sample(8, grid=(19, 23)))) == {2, 5, 70}
    wells = np.where(np.arange(8) % 4 == 1, facies[3], np.nan)
    members = model.sample(8, observed=wells, noise=0.5, steps=24)
    assert (members[..., 1::4] == wells[:, 1::4]).all() and members[..., 7].std(0).any()
    assert len(np.unique(fdm.fit(facies, categories=False, bounds=[], **QUICK).sample())) == 64


def test_positive_fields_through_points_and_through_a_mean():
    model = fdm.fit(np.exp(1.5 * SMOOTH), **QUICK)
    points = fdm.Points([[2.5 / 8, 4.5 / 8]])
    found = model.sample(64, observed=[4.0], noise=0.1, operator=points)
    assert found.min() > 0 and gaussian_misfit(found[:, 2, 4:5], [4.0], [[0.01]]) < 4.5
    found = model.sample(8, observed=3.0, noise=0.05, operator=fdm.Downsample(8), steps=24)
    np.testing.assert_allclose(found.mean((1, 2)), 3, atol=0.25)


def test_a_fading_profile_keeps_its_small_end():
    fields = np.exp(-np.linspace(0, 12, 24)) * smooth_fields(600, (48,))[:, 24:]
    model, plain = (fdm.fit(fields, gain=gain, **QUICK) for gain in (None, False))
    ratios = [one.sample(300).std(0) / fields.std(0) for one in (model, plain)]
    assert abs(ratios[0] - 1).max() < 0.2 and ratios[1].max() > 5
    fine = model.sample(4, grid=(72,))
    np.testing.assert_allclose(fine[:, 1::3], model.sample(4), rtol=1e-3, atol=1e-9)
    found = model.sample(
        4, observed=[1e-5], noise=1e-7, operator=fdm.Points([69.5 / 72]), grid=(72,)
    )
    np.testing.assert_allclose(found[:, 69], 1e-5, atol=5e-7)


def test_numbers_and_labels_as_conditions(tmp_path, refused):
    rng, shapes = np.random.default_rng(0), np.cos(np.outer([1, 3, 2], np.linspace(0, 3, 20)))
    number, label = rng.uniform(100, 200, 300), rng.integers(3, size=300)
    fields = 0.1 * smooth_fields(300, (20,)) + shapes[label] + number[:, None] / 100
    words = np.array(["calm", "wet", "dry"])[label]
    data = {
        "u": (("n", "x"), fields),
        "re": ("n", number),
        "k": ("n", 5 + label),
        "day": ("n", words),
    }
    xr.Dataset(data).to_netcdf(path := tmp_path / "x.nc")
    out = "--out", tmp_path / "y.npy", "--num=32"
    for key, condition in (
        ("[re,k]", "[150,6]"),
        ("[re,day]", "{day: wet, re: 150}"),
        ("[day,re]", "[wet,150]"),
        ("k", 6),
        ("day", "wet"),
    ):
        run = fit(tmp_path / key, path, "--data.key=u", f"--data.condition_key={key}")
        succeed("sample", run, "--condition", condition, *out)
        np.testing.assert_allclose(np.load(out[1]).mean(0), shapes[1] + 1.5, atol=0.2)
    assert "training had calm, dry, wet" in refused("sample", run, "--condition=hail", *out)
    succeed("evaluate", run, "--num=8", "--cases=4")
    table = np.c_[number, 5 + label]
    with pytest.raises(fdm.FdmError, match="2 numbers or a profile"):
        fdm.fit(fields, condition=table, **QUICK)
    model = fdm.fit(fields, condition=table, condition_channel_axis=1, **QUICK)
    with pytest.warns(UserWarning, match="is 400, and training had 100"):
        assert model.sample(32, condition=[400, 5]).mean() == pytest.approx(
            4 + shapes[0].mean(), abs=0.1
        )
    with pytest.raises(fdm.FdmError, match="is 8, and training had 5, 6, 7"):
        model.sample(condition=[150, 8])
