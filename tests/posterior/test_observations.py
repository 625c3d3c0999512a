import json
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from helpers import QUICK, fit, gaussian_misfit, noise, smooth_fields, succeed
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import pdist

import fdm
from fdm.posterior.forward import bind, examine
from fdm.posterior.operators import adjoint
from fdm.space.axis import Axis
from fdm.space.layout import Layout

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
        (lambda x: np.gradient(np.asarray(x), axis=0), lambda x: np.gradient(x, axis=0)),
    ],
)
def test_operator_contract(operator, expected):
    x = noise(3).normal((2, 12, 18))
    forward = examine(bind(operator, LAYOUT, x[0]), x[0], x[1])
    values = forward(x)
    np.testing.assert_allclose(values[1], expected(LAYOUT.to_file(x)[1].numpy()), atol=1e-7)
    v = noise(3, 1).normal(values.shape[1:])
    torch.testing.assert_close((values * v).sum(), (x * adjoint(forward, x[0], len(v))(v)).sum())
    assert forward.linear


def test_an_adjoint_outlives_calls_that_rewrite_the_operators_constants():
    weights, v = torch.zeros(3), torch.tensor([[1.0, 2, 3]])

    def forward(x):
        return weights.fill_(2) * x

    transpose = adjoint(forward, weights, 1)
    for _ in range(2):
        forward(v)
        assert transpose(v).equal(2 * v)


def test_points_use_the_coordinates_of_the_file():
    layout = Layout(axes=[Axis(size=16, coordinates=np.linspace(75, 0, 16).tolist())])
    field = torch.cos(3 * torch.pi * (torch.arange(16).double() + 0.5) / 16)
    found = bind(fdm.Points([31.3]), layout, field[None])(field[None, None])
    assert float(found) == pytest.approx(np.cos(3 * np.pi * (77.5 - 31.3) / 80))


@pytest.mark.parametrize(
    ("function", "linear", "differentiable"),
    [
        (lambda x: x + 1, True, True),
        (lambda x: x.detach().numpy() * 2, True, True),
        (torch.abs, False, True),  # it is linear where the fields lie, and nowhere else
        (torch.log, False, True),
        (lambda x: x.add_(1).square(), False, True),
        (lambda x: x.float().square().sum(), False, True),
        (np.log, False, False),
        (lambda x: (x > 10).double(), False, False),
        (lambda x: x * x.detach(), False, False),
        (torch.round, False, False),
    ],
)
def test_what_a_function_is(function, linear, differentiable):
    x, y = fields = 10 + noise(2).normal((2, 12, 18))
    before = fields.clone()
    found = examine(bind(function, LAYOUT, x), x, y)
    assert (found.linear, found.differentiable) == (linear, differentiable)
    assert torch.equal(fields, before)


def test_a_solver_that_fails_on_some_fields_is_named(run, tmp_path, monkeypatch, refused):
    (tmp_path / "mine.py").write_text(
        "import numpy as np\n"
        "def gaps(x): return np.array([x[0, 0] ** 2 if x.max() < 2.5 else np.nan])\n"
        "def stops(x):\n    assert x.max() < 2.5, 'no convergence'\n    return x[0, :1] ** 2\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    np.save(tmp_path / "y.npy", [0.1])
    command = [
        "sample",
        run,
        "--observed",
        tmp_path / "y.npy",
        "--noise=1",
        "--out",
        tmp_path / "x.npy",
    ]
    assert "gaps returned NaN" in refused(*command, "--operator=mine.gaps")
    assert "stops failed: no convergence" in refused(*command, "--operator=mine.stops")
    assert not (tmp_path / "x.npy").exists()


@pytest.fixture(scope="module")
def gaussian():
    """An untrained model is a Gaussian whose moments are known."""
    model = fdm.fit(smooth_fields(500, (6,)), **QUICK | {"max_steps": 1, "learning_rate": 1e-9})
    model.statistics.factors.zero_()  # it has not learned the data's correlations
    units = torch.cat([torch.zeros(1, 1, 6), torch.eye(6)[:, None]])
    fields = model.space.decode(units, model.given(None), (6,))[:, 0].numpy()
    return model, fields[0], (fields[1:] - fields[0]).T @ (fields[1:] - fields[0])


def test_two_kinds_of_observation_and_correlated_noise(gaussian, tmp_path):
    (model, mean, prior), matrix = gaussian, np.r_[np.eye(6)[:2], np.ones((1, 6)) / 6]
    errors, values = 0.05 * np.array([[1, 0.9, 0], [0.9, 1, 0], [0, 0, 0.2]]), [0.3, -0.2, 0.5]
    gain = prior @ matrix.T @ np.linalg.inv(matrix @ prior @ matrix.T + errors)
    exact = mean + gain @ (values - matrix @ mean), prior - gain @ matrix @ prior
    whole, cells = 0.05 * (0.9 + 0.1 * np.eye(6)), np.ma.masked_equal([*values[:2], 9, 9, 9, 9], 9)
    both = {"observed": [cells, values[2]], "operator": [None, np.mean]}
    right, wrong = (
        model.sample(300, noise=[one, 0.1], **both) for one in (fdm.Correlated(whole), 0.05**0.5)
    )
    assert gaussian_misfit(right, *exact) < 4.5 < gaussian_misfit(wrong, *exact)

    model.save(tmp_path / "model")
    for name, array in ("a", cells.filled(np.nan)), ("b", values[2:]), ("c", whole):
        np.save(tmp_path / f"{name}.npy", array)
    first = [f"--observed={tmp_path}/a.npy", f"--noise_covariance={tmp_path}/c.npy"]
    second = f"--also+={{observed: {tmp_path}/b.npy, noise: 0.1, downsample: 6}}"
    succeed("sample", tmp_path / "model", *first, second, "--out", tmp_path / "x.npy")
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), right[:64], atol=1e-3)


def test_what_is_measured_is_reused_until_the_operator_changes(gaussian):
    model, calls, gain = gaussian[0], [], 1

    def solver(x):
        calls.append(None)
        return gain * np.tanh(np.asarray(x)[::2])

    def cost(values, noise=0.1):
        calls.clear()
        found = model.sample(2, observed=values, noise=noise, operator=solver, method="chains")
        np.testing.assert_allclose(gain * np.tanh(found[:, ::2])[:, 0], values[0], atol=0.4)
        return len(calls)

    first = cost([0.2, 0.3, 0.1])
    assert max(cost([-0.3, 0.0, 0.2]), cost([0.1, np.nan, 0.0], 0.08)) < first / 10
    gain = -1
    assert cost([0.4, 0.3, 0.1]) > first / 2


def test_a_posterior_inside_inference_mode(gaussian, tmp_path):
    options = {"observed": np.zeros(6), "noise": 0.3, "steps": 8}
    gaussian[0].save(tmp_path / "model")
    with torch.inference_mode():
        inside = fdm.load(tmp_path / "model").sample(2, **options)
    np.testing.assert_allclose(inside, gaussian[0].sample(2, **options), atol=1e-5)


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


def test_particles_do_not_depend_on_the_number_of_members(gaussian):
    options = {
        "observed": [0.3, -0.2],
        "noise": 0.05,
        "operator": fdm.Points([0.3, 0.7]),
        "steps": 12,
    }
    model = gaussian[0]
    few, more = model.sample(3, batch_size=2, **options), model.sample(18, **options)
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
    assert max(scores["crps"], scores["gaussian"]["crps"]) < 0.3 * scores["prior"]["crps"]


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


def test_seeds_share_no_members_and_operators_no_cache():
    model = fdm.fit(smooth_fields(200, (5, 5)), **QUICK)
    weak = {"observed": [1.0], "noise": 50, "operator": lambda x: x[0, :1] ** 2, "steps": 16}
    members = np.concatenate([model.sample(16, seed=seed, **weak) for seed in range(4)])
    nearest = [pdist(one.reshape(64, -1)).min() for one in (members, model.sample(64))]
    assert nearest[0] > nearest[1] / 2
    for top in 3.0, 9.0:  # which agree on any usual field
        found = model.sample(4, observed=[4.0], noise=0.1, operator=partial(corner, top), steps=16)
    assert abs(found[:, -1, -1] - 4).max() < 0.5


def corner(top, x):
    return x[-1, -1:].clamp(max=top)
