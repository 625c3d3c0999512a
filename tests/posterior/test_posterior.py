import math

import numpy as np
import pytest
import torch
from helpers import gaussian_misfit, make_mixture, make_process, noise, tensor
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from fdm.errors import FdmError
from fdm.posterior import guidance, solve
from fdm.posterior import measurement as measurement_module
from fdm.posterior.general import GeneralPosterior, Simulations
from fdm.posterior.linear import LinearPosterior
from fdm.posterior.measurement import Measurement
from fdm.posterior.paths import Source, with_tail
from fdm.posterior.refit import Stage, fit_values, polish
from fdm.posterior.secant import fit_by_differences
from fdm.posterior.tilt import (
    Tilt,
    borne_out,
    denoise,
    is_log_concave,
    mixture_susceptibility,
    tilted_langevin,
    transport,
)
from fdm.sampling.integrators import integrate
from fdm.space.ridge import fit_ridge


def measure(matrix, values):
    return Measurement(lambda x: x @ matrix.T, matrix.shape[1], values)


def conditioned(mean, covariance, matrix, values):
    gain = (
        covariance @ matrix.T @ (torch.eye(len(matrix)) + matrix @ covariance @ matrix.T).inverse()
    )
    return mean + gain @ (values - matrix @ mean), covariance - gain @ matrix @ covariance


def source_of(prior, c, gamma, clock=16.0):
    """A mixture with its exact steering, and its moments as a model would have them."""
    centre = prior.weights @ prior.means[:, 0]
    scatter = prior.weights.sqrt()[:, None] * (prior.means[:, 0] - centre)
    variance = scatter.square().sum(0) + prior.weights @ prior.variances[:, 0]
    process = make_process(c, gamma, clock, mean=centre[None], variance=variance[None]).float()
    start = prior.noised(process, clock)

    def begin(noise):
        return start.draw(noise.uniform(), noise.normal(process.c.shape))

    return Source(process, prior.steering(process), begin, scatter[:, None])


def general(source, forward, differentiable=True, method="auto"):
    made = Simulations(source, forward)
    return GeneralPosterior(source, forward, differentiable, made, made.values, method=method)


def test_the_closed_form_solves_the_ode_of_the_slides():
    matrix, values = noise(2).normal([3]), tensor([0.7, -1.1])
    tilt = Tilt(make_process([1.0] * 3, 0), torch.zeros(1, 1, 3), measure(matrix, values), 0.8)
    assert tilt.tau_star == pytest.approx(math.log1p(1 / float(matrix.svd().S[0]) ** 2), rel=1e-5)

    def slope(time, state):
        q, b = state[:9].reshape(3, 3), state[9:]
        return np.r_[(2 * (np.eye(3) + q) @ q).ravel(), (np.eye(3) + 2 * q) @ b]

    first = np.r_[(matrix.T @ matrix).flatten(), matrix.T @ values]
    last = solve_ivp(slope, (0, tilt.tau / 2), first, rtol=1e-11, atol=1e-12).y[:, -1]
    ahead, units = tilt.lookahead(tilt.tau), torch.eye(3).double()
    seen = ahead.predicted(units, 0 * units).T
    np.testing.assert_allclose((ahead.solve(seen.T) @ seen).flatten(), last[:9], rtol=1e-7)
    np.testing.assert_allclose((ahead.solve(values[None]) @ seen)[0], last[9:], rtol=1e-7)


def gaussian_problem(sigma, gamma=0.7):
    """Four modes on the band and two above it; a mask keeps three of six cells."""
    c = tensor([1.0, 0.5, 0.2, 0.1, 0.05, 0.05])
    mean, variance = tensor([0.5, -0.3, 0, 0.2, 0, 0]), tensor([1.5, 0.6, 1, 0.8, 1, 1])
    prior = make_mixture([1.0], [mean[:4].tolist()], [variance[:4].tolist()])
    matrix = (torch.linalg.qr(noise(6).normal([6])).Q * c.sqrt())[[0, 2, 5]] / sigma
    values = tensor([0.9, -0.4, 0.3]) / sigma
    exact = conditioned(mean, variance.diag(), matrix, values)
    return source_of(prior, c[:4].tolist(), gamma, 14.0), measure(matrix, values), values, exact


@pytest.mark.parametrize("sigma", [0.02, 1.0])
@pytest.mark.parametrize("method", ["auto", "chains"])
def test_the_exact_posterior_of_a_gaussian_prior(method, sigma):
    source, measurement, values, exact = gaussian_problem(sigma)
    x, _ = LinearPosterior(source, measurement, method=method).draw(values, 0, range(1024))
    assert gaussian_misfit(x, *exact) < 4.5


def test_chance_correlations_of_few_examples_do_not_shift_the_mean(monkeypatch):
    c = (1 + torch.arange(24.0).double()) ** -2
    source = source_of(make_mixture([1.0], [[0.0] * 24], [[1.0] * 24]), c.tolist(), 1.0)
    source.factors = noise(6).normal([1, 24]) / 3
    matrix = noise(18, 1).normal([24]) * c.sqrt() / 0.05
    values = matrix @ noise(1, 2).normal([24])[0]
    exact = conditioned(0 * c, torch.eye(24).double(), matrix, values)

    def misfit():
        posterior = LinearPosterior(source, measure(matrix, values), method="chains")
        return gaussian_misfit(posterior.draw(values, 0, range(400))[0], *exact)

    monkeypatch.setattr(measurement_module, "DENSE_VALUES", 0)  # as with many values
    assert misfit() < 4.5
    monkeypatch.setattr("fdm.posterior.tilt.TRUST", [1.0])
    assert misfit() > 6


def test_correlations_that_the_prior_has_are_kept():
    factors, process = torch.full((1, 1, 24), 0.99), make_process([1.0] * 24, 1).float()
    samples = noise(256).normal([1, 1]) * factors + 0.02**0.5 * noise(256, 1).normal([1, 24])
    assert borne_out(process, factors, samples).equal(factors)


@pytest.mark.parametrize("differentiable", [True, False])
def test_the_general_sampler_finds_it_too_with_the_modes_above_the_band(differentiable):
    source, measurement, values, exact = gaussian_problem(0.2)
    whole = with_tail(source, torch.tensor([0.05, 0.05]))
    posterior = general(whole, lambda x: measurement(x.flatten(1).double()), differentiable)
    x, other = (posterior.draw(one, 0, range(400))[0] for one in (values, 0.7 * values))
    assert posterior.chains_work and gaussian_misfit(x, *exact) < 4.5 < gaussian_misfit(
        other, *exact
    )


def test_langevin_and_transport_are_right_and_the_flow_is_not():
    prior, measurement, values, (mean, covariance) = gaussian_problem(0.7, gamma=0.2)
    process, steering = prior.process, prior.steering
    tilt, source = Tilt(process, torch.zeros(1, 1, 4), measurement, 0.9), noise(6000)
    z = tilted_langevin(process, tilt, steering, values, source.normal((1, 4)), 300, source, 0.04)
    clocks = tilt.clocks(64)[1]
    right = tilt.draw_tail(transport(process, steering, z, clocks, source), values, source)
    wrong = tilt.draw_tail(
        integrate(process, steering, z, [*clocks, 0], source, "flow"), values, source
    )
    assert gaussian_misfit(right, mean, covariance) < 4.5 < gaussian_misfit(wrong, mean, covariance)


def parted(count):
    """Two modes that part in unseen coefficients. The seen ones tell them apart only weakly."""
    c = (1 + torch.arange(12.0).double()) ** -2
    means = torch.zeros(2, 12).double()
    means[:, 0], means[:, 1] = tensor([12, -12]), tensor([0.6, -0.6])
    prior = make_mixture([0.8, 0.2], means.tolist(), [[1.0] * 12] * 2)
    matrix = noise(count).normal([12]) * c.sqrt() * (torch.arange(12) > 0)
    values = matrix @ (noise(1, 1).normal([12])[0].index_fill(0, torch.tensor(1), -2.5))
    values = values + noise(count, 2).normal([])
    residual = values - means @ matrix.T
    energy = (residual @ (torch.eye(count) + matrix @ matrix.T).inverse() * residual).sum(1) / 2
    exact = float((prior.weights.log() - energy).softmax(0)[0])
    return source_of(prior, c.tolist(), 1), measure(matrix, values), values, exact


@pytest.mark.parametrize("count", [17, 100, 500])
def test_the_weights_of_separate_modes(count, monkeypatch):
    monkeypatch.setattr("fdm.posterior.lookahead.SHARES", (1.0, 0.1, 0.001))  # for speed
    source, measurement, values, exact = parted(count)
    x, _ = LinearPosterior(source, measurement, 12).draw(values, 0, range(1024))
    assert 0.1 < exact < 0.6 and abs(float((x[:, 0] > 0).double().mean()) - exact) < 0.05


def test_langevin_misses_those_weights():
    source, measurement, values, exact = parted(17)
    x, _ = LinearPosterior(source, measurement, 32, "langevin").draw(values, 0, range(768))
    assert abs(float((x[:, 0] > 0).double().mean()) - exact) > 0.15


@pytest.mark.parametrize("differentiable", [True, False])
def test_measured_squares_keep_both_signs_in_their_shares(differentiable):
    source = source_of(make_mixture([1.0], [[0.5, 0.0]], [[1.0, 1.0]]), [1.0, 0.3], 1)
    posterior = general(source, lambda x: x[:, 0, :1].double() ** 2 / 0.1, differentiable)
    line = torch.linspace(-4, 4, 4001).double()
    exact = (-((line - 0.5) ** 2 + (line**2 / 0.1 - 15) ** 2) / 2).softmax(0)[line > 0].sum()
    x, misfits = posterior.draw(tensor([15.0]), 0, range(768))
    assert abs((x[:, 0] > 0).double().mean() - exact) < 0.05 and 0.6 < misfits.mean() < 1.5


def test_chains_that_fail_on_simulated_cases_give_way_to_the_refit():
    """A ripple hides the slope from the gradient, as cycles do in a waveform."""
    source = source_of(make_mixture([1.0], [[0.0] * 3], [[1.0] * 3]), [1.0, 0.5, 0.3], 1)
    smooth, rough = (
        general(source, lambda x, size=size: (10 * x + size * (40 * x).sin())[:, 0].double())
        for size in (0.01, 2)
    )
    assert smooth.chains_work and not rough.chains_work
    x, _ = rough.draw(tensor([10.0, -5.0, 0.0]), 0, range(32))
    assert (x.mean(0) - tensor([1, -0.5, 0])).abs().max() < 0.15


def test_a_member_that_diverges_is_drawn_again_or_is_an_error(monkeypatch):
    source, measurement, values, _ = gaussian_problem(0.1)

    def breaking(most):
        def guided(process, steering, ahead, values, clocks):
            right = guidance.guided(process, steering, ahead, values, clocks)
            return right if len(clocks) > most else lambda z, tau: right(z, tau) + 20

        return guided

    monkeypatch.setattr(solve, "guided", breaking(64))
    assert (
        LinearPosterior(source, measurement, method="chains").draw(values, 0, range(8))[1].mean()
        < 3
    )
    monkeypatch.setattr(solve, "guided", breaking(1000))
    with pytest.raises(FdmError, match="diverged for 8 of 8"):
        LinearPosterior(source, measurement, method="chains").draw(values, 0, range(8))


@given(st.integers(0, 100))
def test_the_fit_reaches_the_least_squares_solution_of_each_row(seed):
    matrix, values = 3 * noise(4, seed).normal([6]), noise(3, seed + 1).normal([4])
    start, stage = torch.zeros(3, 6).double(), Stage(0, tensor(0.5))
    found = fit_values(lambda x: x @ matrix.T, start, values, stage, 40)
    exact = values @ matrix @ (4 * torch.eye(6) + matrix.T @ matrix).inverse()
    torch.testing.assert_close(found, exact, atol=1e-4, rtol=0)


@pytest.mark.parametrize("count", [3, 40])
def test_the_ridge_estimates_of_its_examples_are_those_without_them(count, monkeypatch):
    monkeypatch.setattr("fdm.space.ridge.RIDGES", tensor([0.1]))
    values, x = noise(12).normal([count]), noise(12, 1).normal([2])
    rest, target = values[1:] - values[1:].mean(0), x[1:] - x[1:].mean(0)
    weights = torch.linalg.solve(rest.T @ rest + 1.2 * torch.eye(count), rest.T @ target)
    ridge, left_out = fit_ridge(values, x)
    exact = x[1:].mean(0) + (values[0] - values[1:].mean(0)) @ weights
    torch.testing.assert_close(left_out[0], exact, atol=1e-6, rtol=0)
    assert (ridge(values[:1])[0] - exact).norm() > 0.05


def test_four_thousand_values():
    c = (1 + torch.arange(12.0).double()) ** -2
    source = noise(4000)
    matrix = source.normal([12]) * c.sqrt() / 0.5
    values = matrix @ noise(1, 1).normal([12])[0] + source.normal([])
    prior = source_of(make_mixture([1.0], [[0.0] * 12], [[1.0] * 12]), c.tolist(), 1, 14.0)
    posterior = LinearPosterior(prior, measure(matrix, values))
    precision = torch.eye(12) + matrix.T @ matrix
    exact = precision.inverse() @ matrix.T @ values, precision.inverse()
    assert gaussian_misfit(posterior.draw(values, 0, range(112))[0], *exact) < 4.5


@given(st.integers(0, 100))
def test_conjugate_gradients_agree_with_the_dense_solve(seed):
    matrix = noise(40, seed).normal([60]) * torch.logspace(1, -1, 60)
    diagonal, factors, right = (
        noise(60, seed).uniform(),
        noise(2, 1).normal([60]),
        noise(3, 2).normal([40]),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measurement_module, "DENSE_VALUES", 0)
        patch.setattr(measurement_module, "LEADING", 8)
        found = measure(matrix, right[0]).solver(diagonal, factors)(right)
    system = torch.eye(40) + matrix @ (diagonal.diag() + factors.T @ factors) @ matrix.T
    assert (found @ system - right).norm() < 1e-3 * right.norm()


def test_denoising_is_exact():
    process, prior = make_process([1.0, 1.0], 0), make_mixture([1.0], [[1.0, 0.0]], [[0.5, 2.0]])
    y = tensor([[2.0, -1.0]])
    exact = conditioned(
        tensor([1.0, 0]), tensor([0.5, 2]).diag(), torch.eye(2).double() / 0.8, y[0] / 0.8
    )
    right, wrong = (
        denoise(process, prior.steering(process), y, s, 48, noise(8000)) for s in (0.8, 0.64)
    )
    assert gaussian_misfit(right, *exact) < 4 < gaussian_misfit(wrong, *exact)


@given(st.floats(0.1, 3), st.floats(0.2, 1.5), st.floats(0.2, 5), st.floats(0.05, 0.99))
def test_the_log_concavity_condition_is_sharp_for_two_components(radius, width, largest, ratio):
    """Components at +-radius on the weakly measured axis. The curvature is lowest between them."""
    grow, smallest = 1 + 1 / largest, ratio * largest
    variance, centre = (width**2 + grow - 1) / grow, radius / math.sqrt(grow)
    z = torch.zeros((), dtype=torch.float64)

    def energy(z):
        parts = torch.stack([-((z - m) ** 2) / (2 * variance) for m in (centre, -centre)])
        return smallest * grow * z**2 / (2 * (1 - smallest * (grow - 1))) - parts.logsumexp(0)

    curvature = float(torch.autograd.functional.hessian(energy, z))
    assert is_log_concave(mixture_susceptibility(radius, width, largest), smallest, largest) == (
        curvature > 0
    )


def test_differences_fit_where_a_wrong_gradient_cannot():
    matrix, wrong = 30 * noise(2).normal((12, 40))
    wrong = 0.3 * matrix + wrong

    def forward(x):
        return (x @ matrix.T).detach() + (x - x.detach()) @ wrong.T

    x, values, reach = noise(6, 1).normal([40]), torch.zeros(12).double(), torch.full([40], 10.0)
    assert forward(fit_by_differences(forward, x, values, reach)).square().mean() < 3
    assert forward(polish(forward, x, values, reach)).square().mean() > 100
