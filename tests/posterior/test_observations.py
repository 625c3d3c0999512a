import json
import warnings

import numpy as np
import pytest
import torch
from helpers import fit, noise, succeed
from scipy.ndimage import gaussian_filter

import fdm
from fdm.posterior.operators import adjoint, bind, require_linear
from fdm.space.layout import Axis, Layout

LAYOUT = Layout(axes=[Axis(size=12), Axis(size=18, basis="fourier")], channels=2, channel_axis=3)
MATRIX = np.random.default_rng(0).standard_normal((5, 12 * 18 * 2))
CENTRES = [[2.5 / 12, 3.5 / 18], [11.5 / 12, 1 + 0.5 / 18]]


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (None, lambda x: x),
        (
            fdm.Blur(2),
            lambda x: gaussian_filter(x, (2, 2, 0), mode=("reflect", "wrap", "wrap"), truncate=8),
        ),
        (fdm.Downsample([2, 3]), lambda x: x.reshape(6, 2, 6, 3, 2).mean((1, 3))),
        (fdm.Points(CENTRES), lambda x: x[[2, 11], [3, 0]]),
        (fdm.Matrix(MATRIX), lambda x: MATRIX @ x.ravel()),
        (lambda x: x.cumsum(0)[-1], lambda x: x.sum(0)),
    ],
)
def test_operator_contract(operator, expected):
    forward, x = bind(operator, LAYOUT, LAYOUT.grid), noise(3).normal((2, 12, 18))
    values = forward(x)
    np.testing.assert_allclose(values[1], expected(LAYOUT.to_file(x)[1].numpy()), atol=1e-7)
    v = noise(3, 1).normal(values.shape[1:])
    torch.testing.assert_close((values * v).sum(), (x * adjoint(forward, x[0], v)).sum())
    require_linear(forward, x[0], torch.ones(()))


def test_points_use_the_coordinates_of_the_file():
    layout = Layout(axes=[Axis(size=16, coordinates=np.linspace(75, 0, 16).tolist())])
    field = torch.cos(3 * torch.pi * (torch.arange(16).double() + 0.5) / 16)
    found = bind(fdm.Points([31.3]), layout, (16,))(field[None, None])
    assert float(found) == pytest.approx(np.cos(3 * np.pi * (77.5 - 31.3) / 80))


@pytest.mark.parametrize(
    "function", [torch.abs, lambda x: x + 1, lambda x: x**3, lambda x: x.detach().numpy()]
)
def test_a_function_that_is_not_linear_is_refused(run, function):
    with pytest.raises(fdm.FdmError, match="operator"):
        fdm.load(run).sample(observed=np.zeros((13, 18)), noise=0.1, operator=function)


def half_observed(fields_file):
    observed = np.load(fields_file)[0].astype(float) + 0.05 * np.random.default_rng(
        0
    ).standard_normal((13, 18))
    observed[7:] = np.nan
    return observed


def test_the_posterior_does_not_depend_on_units_or_batches(run, fields_file, tmp_path):
    np.save(tmp_path / "scaled.npy", 1000 * np.load(fields_file).astype(float) + 3000)
    scaled = fdm.load(
        fit(tmp_path / "run", tmp_path / "scaled.npy", "--model.band=[9,12]", steps=20)
    )
    observed, model = half_observed(fields_file), fdm.load(run)
    plain = model.sample(4, observed=observed, noise=0.05)
    other = scaled.sample(
        3, observed=1000 * observed + 3000, noise=np.full((13, 18), 50), batch_size=2
    )
    np.testing.assert_allclose((other - 3000) / 1000, plain[:3], atol=5e-3)
    assert 0.8 < np.sqrt(np.nanmean((plain - observed) ** 2)) / 0.05 < 1.2
    assert plain[:, 10:].std(0).mean() > 3 * plain[:, :6].std(0).mean()


def test_particles_do_not_depend_on_the_number_of_members(run):
    options = {
        "observed": [0.3, -0.2],
        "noise": 0.05,
        "operator": fdm.Points([[0.3, 0.4], [0.7, 0.9]]),
        "steps": 12,
    }
    few, more = fdm.load(run).sample(3, batch_size=2, **options), fdm.load(run).sample(9, **options)
    np.testing.assert_allclose(few, more[:3], atol=1e-4)


def test_the_command_reports_misfit_and_implausible_values(run, fields_file, tmp_path, capsys):
    for factor in 1, 30:
        np.save(tmp_path / "y.npy", factor * half_observed(fields_file))
        (tmp_path / "how.yaml").write_text(f"observed: {tmp_path / 'y.npy'}\nnoise: 0.05\n")
        with warnings.catch_warnings(record=True, action="always") as said:
            succeed(
                "sample",
                run,
                "--config",
                tmp_path / "how.yaml",
                "--num=4",
                "--out",
                tmp_path / "x.npy",
            )
        assert "Misfit" in capsys.readouterr().out
        assert any("implausible" in str(one.message) for one in said) == (factor > 1)


def test_evaluate_through_an_operator(run, tmp_path):
    succeed(
        "evaluate",
        run,
        "--blur",
        1,
        "--noise=0.05",
        "--cases=6",
        "--num=12",
        "--steps=32",
        "--out",
        tmp_path,
    )
    scores = json.loads((tmp_path / "metrics.json").read_text())
    assert 0.8 < scores["misfit"] < 1.2
    assert 0.8 < scores["coverage_90"] < 0.97


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (np.zeros((13, 18)), ["--noise=0"], "positive"),
        (np.zeros((13, 18)), ["--noise=-1"], "positive"),
        (np.zeros((13, 18)), [], "--noise"),
        (np.full((13, 18), np.nan), ["--noise=1"], "nothing is observed"),
        (np.zeros((18, 13)), ["--noise=1"], "shape (18, 13)"),
        (np.zeros((13, 18)), ["--noise=1", "--downsample=2"], "must divide"),
    ],
)
def test_bad_observations(run, tmp_path, refused, values, options, message):
    np.save(tmp_path / "y.npy", values)
    assert message in refused(
        "sample", run, "--observed", tmp_path / "y.npy", *options, "--out", tmp_path / "x.npy"
    )
    assert not (tmp_path / "x.npy").exists()


@pytest.mark.parametrize("sigma", [0.01, 1e-4])
def test_few_steps_and_precise_values_stay_stable(run, sigma):
    model = fdm.load(run)
    observed = model.sample(seed=9)[0] + sigma * np.random.default_rng(0).standard_normal((13, 18))
    observed[7:] = np.nan
    ensemble = model.stream(4, observed=observed, noise=sigma, steps=8)
    ensemble.gather()
    assert 0.8 < ensemble.observation.misfit < 1.25
