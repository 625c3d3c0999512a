import math

import numpy as np
import pytest
import torch
from helpers import gaussian_misfit, make_mixture, make_process, noise, tensor
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from fdm.posterior import measurement as measurement_module
from fdm.posterior import particles
from fdm.posterior.chains import tilted_langevin
from fdm.posterior.measurement import Measurement
from fdm.posterior.solve import Posterior
from fdm.posterior.tilt import (
    Lookahead,
    Tilt,
    denoise,
    is_log_concave,
    mixture_susceptibility,
    transport,
)
from fdm.sampling.integrators import integrate
from fdm.sampling.sampler import Sampler


def measure(matrix, values):
    return Measurement(lambda x: x @ matrix.T, matrix.shape[1], values)


def conditioned(mean, covariance, matrix, values):
    gain = (
        covariance @ matrix.T @ (torch.eye(len(matrix)) + matrix @ covariance @ matrix.T).inverse()
    )
    return mean + gain @ (values - matrix @ mean), covariance - gain @ matrix @ covariance


def draw_many(posterior, count):
    size = particles.GROUP if posterior.method == "particles" else count
    return torch.cat([posterior.draw(0, range(k, k + size)) for k in range(0, count, size)])


def test_the_closed_form_solves_the_ode_of_the_slides():
    matrix, values = noise(2).normal([3]), tensor([0.7, -1.1])
    tilt = Tilt(make_process([1.0] * 3, 0), torch.zeros(1, 1, 3), measure(matrix, values), 0.8)
    assert tilt.tau_star == pytest.approx(math.log1p(1 / float(matrix.svd().S[0]) ** 2), rel=1e-5)

    def slope(time, state):
        q, b = state[:9].reshape(3, 3), state[9:]
        return np.r_[(2 * (np.eye(3) + q) @ q).ravel(), (np.eye(3) + 2 * q) @ b]

    first = np.r_[(matrix.T @ matrix).flatten(), matrix.T @ values]
    last = solve_ivp(slope, (0, tilt.tau / 2), first, rtol=1e-11, atol=1e-12).y[:, -1]
    ahead = Lookahead(tilt, tilt.tau)
    seen = matrix * ahead.keep
    np.testing.assert_allclose((ahead.solve(seen.T) @ seen).flatten(), last[:9], rtol=1e-7)
    np.testing.assert_allclose((ahead.solve(values[None]) @ seen)[0], last[9:], rtol=1e-7)


def gaussian_problem(sigma, gamma=0.7):
    """Four modes on the band and two above it; a mask keeps three of six cells."""
    c = tensor([1.0, 0.5, 0.2, 0.1, 0.05, 0.05])
    mean, variance = tensor([0.5, -0.3, 0, 0.2, 0, 0]), tensor([1.5, 0.6, 1, 0.8, 1, 1])
    process = make_process(
        c[:4].tolist(), gamma, 14.0, mean=mean[None, :4], variance=variance[None, :4]
    )
    prior = make_mixture([1.0], [mean[:4].tolist()], [variance[:4].tolist()])
    matrix = (torch.linalg.qr(noise(6).normal([6])).Q * c.sqrt())[[0, 2, 5]] / sigma
    values = tensor([0.9, -0.4, 0.3]) / sigma
    return (
        process,
        prior.steering(process),
        measure(matrix, values),
        conditioned(mean, variance.diag(), matrix, values),
    )


@pytest.mark.parametrize("sigma", [0.02, 1.0])
@pytest.mark.parametrize("method", ["particles", "chains"])
def test_the_exact_posterior_of_a_gaussian_prior(method, sigma):
    process, steering, measurement, exact = gaussian_problem(sigma)
    posterior = Posterior(
        process, steering, None, torch.zeros(1, 1, 4), measurement, Sampler(steps=64), method
    )
    assert gaussian_misfit(draw_many(posterior, 2048), *exact) < 4.5


def test_langevin_and_transport_are_right_and_the_flow_is_not():
    process, steering, measurement, (mean, covariance) = gaussian_problem(0.7, gamma=0.2)
    tilt, source = Tilt(process, torch.zeros(1, 1, 4), measurement, 0.9), noise(6000)
    z = tilted_langevin(process, tilt, steering, source.normal((1, 4)), 300, source, 0.04)
    clocks = tilt.clocks(64)[1]
    right = tilt.draw_tail(transport(process, steering, z, clocks, source), source)
    wrong = tilt.draw_tail(integrate(process, steering, z, [*clocks, 0], source, "flow"), source)
    assert gaussian_misfit(right, mean, covariance) < 4.5 < gaussian_misfit(wrong, mean, covariance)


def two_components(method):
    prior = make_mixture([0.8, 0.2], [[6.0, 0.4], [-6.0, -0.4]], [[1.0, 1.0]] * 2)
    process = make_process(
        [1.0, 1.0], 0, 16.0, mean=tensor([[3.6, 0.24]]), variance=tensor([[24.04, 1.1024]])
    )
    measurement = measure(tensor([[0.0, 5.0]]), tensor([-7.5]))
    parts = process, prior.steering(process), None, tensor([[[4.8, 0.32]]]), measurement
    return Posterior(*parts, Sampler(steps=64), method)


def test_the_exact_weights_of_a_mixture_where_langevin_is_stuck():
    odds = 4 * math.exp(-((-7.5 - 2) ** 2 - (-7.5 + 2) ** 2) / (2 * 26))
    exact, error = odds / (1 + odds), 4 * math.sqrt(2 * 0.25 / 2048)
    found = {
        m: float((draw_many(two_components(m), 2048)[:, 0] > 0).double().mean())
        for m in ("auto", "langevin")
    }
    assert abs(found["auto"] - exact) < error < abs(found["langevin"] - exact)


def test_collapse_is_recognised():
    states, even = noise(2 * 256).normal([5]).view(2, 256, 5), torch.zeros(2, 256).double()
    assert particles.kinship(states, even) < particles.KINSHIP
    assert particles.kinship(states[:, :1] + 0.1 * states, even) > particles.COLLAPSE
    assert (
        particles.kinship(states, -50.0 * torch.arange(256).expand(2, -1).double())
        > particles.COLLAPSE
    )


def test_a_collapsed_group_is_replaced_by_chains(monkeypatch):
    monkeypatch.setattr(particles, "kinship", lambda *_: 1.0)
    monkeypatch.setattr(particles, "ISLANDS", (2,))
    found = [two_components(method).draw(0, range(5)) for method in ("particles", "chains")]
    torch.testing.assert_close(*found)


def test_four_thousand_values():
    c = (1 + torch.arange(12.0).double()) ** -2
    process, source = make_process(c.tolist(), 1, 14.0), noise(4000)
    matrix = source.normal([12]) * c.sqrt() / 0.5
    values = matrix @ noise(1, 1).normal([12])[0] + source.normal([])
    posterior = Posterior(
        process,
        lambda z, tau: 0 * z,
        None,
        torch.zeros(1, 1, 12),
        measure(matrix, values),
        Sampler(steps=64),
    )
    precision = torch.eye(12) + matrix.T @ matrix
    exact = precision.inverse() @ matrix.T @ values, precision.inverse()
    assert gaussian_misfit(posterior.draw(0, range(200)), *exact) < 4.5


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
