import math

import numpy as np
import pytest
import torch
from helpers import make_mixture, make_process, noise, tensor
from hypothesis import given
from hypothesis import strategies as st
from scipy import fft, integrate, stats

from fdm.data.mixture import Mixture
from fdm.diffusion.basis import KINDS, Basis, centres
from fdm.diffusion.covariance import Covariance
from fdm.diffusion.instant import Instant
from fdm.diffusion.process import Process
from fdm.diffusion.schedule import Schedule

axes = st.lists(st.tuples(st.sampled_from(KINDS), st.integers(1, 9)), min_size=1, max_size=3)
MIXTURE = make_mixture([0.3, 0.7], [[2.0, -1.0], [-1.0, 0.5]], [[0.3, 1.5], [0.8, 0.1]])


@given(axes)
def test_transforms_lose_nothing_and_do_not_depend_on_the_grid(spec):
    kinds, grid = zip(*spec, strict=True)
    basis, x = Basis(kinds), noise(2).normal((2, *grid))
    coefficients = basis.analyze(x)
    torch.testing.assert_close(basis.synthesize(coefficients), x)
    fine = basis.synthesize(coefficients, [3 * size + 2 for size in grid])
    torch.testing.assert_close(basis.analyze(fine, grid), coefficients)
    torch.testing.assert_close(
        fine.square().flatten(2).mean(2), coefficients.square().flatten(2).sum(2)
    )
    points = torch.stack(torch.meshgrid(*map(centres, grid), indexing="ij"), -1).flatten(0, -2)
    torch.testing.assert_close(basis.evaluate(coefficients, points), x.flatten(2))


def test_cosine_coefficients_are_the_dct_times_the_root_of_the_cell_volume():
    x = noise(1).normal((7, 10))[0]
    expected = fft.dctn(x.numpy(), norm="ortho") / math.sqrt(70)
    np.testing.assert_allclose(Basis(("cosine", "cosine")).analyze(x), expected, atol=1e-12)


def test_the_mixture_has_the_corrected_constants_of_the_paper():
    data = Mixture()
    np.testing.assert_allclose(
        [data.c[0], data.c[-1], data.c.sum()], [1.2482e-4, 3.2056e-8, 3.9084e-3], rtol=1e-4
    )
    np.testing.assert_allclose(data.centre[:3], [9.26621, 0, -0.603304], atol=1e-5)
    assert float((data.centre / data.c.sqrt()).norm()) == pytest.approx(831.53, abs=0.01)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_empirical_tail_is_trace_class_and_white_noise_has_none(count):
    basis, power = Basis(("cosine",) * count), torch.ones(1, *[4] * count)
    traces = [
        Covariance().spectrum(basis, power, [4] * count, [n] * count).sum() for n in (16, 32, 64)
    ]
    assert 0 < traces[2] - traces[1] < 0.6 * (traces[1] - traces[0])
    white = Covariance(kind="white").spectrum(basis, power, [4] * count, [16] * count)
    assert float(white.sum()) == pytest.approx(1)


def test_clocks_are_integrals_of_beta():
    assert Schedule().end == pytest.approx(integrate.quad(lambda s: 0.1 + 19.9 * s, 0, 1)[0])
    assert Schedule(T=0.2).end == pytest.approx(0.418)
    assert Schedule(T=0.2, beta=16.02).end == pytest.approx(3.602)
    assert Schedule(kind="constant", T=0.2).end == pytest.approx(2)
    alpha_bar = (math.cos(0.508 / 1.008 * math.pi / 2) / math.cos(0.008 / 1.008 * math.pi / 2)) ** 2
    assert float(Schedule(kind="cosine").clock(tensor(0.5))) == pytest.approx(-math.log(alpha_bar))


@given(st.floats(0, 1), st.floats(0.01, 3))
def test_steering_is_the_gradient_of_log_h(gamma, tau):
    process = make_process([1.0, 0.2], gamma)
    u = torch.exp(-(tensor([1.0, 0.2]) ** -gamma) * tau / 2)
    z = noise(5).normal((1, 2)).requires_grad_()
    deviations = (u**2 * MIXTURE.variances[:, 0] + 1 - u**2).sqrt()
    parts = torch.distributions.Normal(u * MIXTURE.means[:, 0], deviations).log_prob(z).sum(2)
    log_h = (parts + MIXTURE.weights.log()).logsumexp(1) + z.square().sum((1, 2)) / 2
    (gradient,) = torch.autograd.grad(log_h.sum(), z)
    torch.testing.assert_close(u / (1 - u**2).sqrt() * MIXTURE.steering(process)(z, tau), gradient)


@pytest.mark.parametrize(("z", "tau"), [(0.3, 0.05), (-1.2, 0.7), (2.0, 4.0)])
def test_steering_against_quadrature(z, tau):
    u, sig = math.exp(-tau / 2), math.sqrt(1 - math.exp(-tau))

    def joint(y):
        prior = 0.3 * stats.norm.pdf(y, 2, 0.5) + 0.7 * stats.norm.pdf(y, -1, 1.5)
        return prior * stats.norm.pdf(z, u * y, sig)

    top = integrate.quad(
        lambda y: (sig * y - u * (z - u * y) / sig) * joint(y), -15, 15, points=[z]
    )
    expected = top[0] / integrate.quad(joint, -15, 15, points=[z])[0]
    steering = make_mixture([0.3, 0.7], [[2.0], [-1.0]], [[0.25], [2.25]]).steering(
        make_process([1.0])
    )
    assert float(steering(tensor([[[z]]]), tau)) == pytest.approx(expected, abs=1e-6)


@given(st.floats(0, 1), st.floats(0.01, 2), st.floats(0.01, 2))
def test_bridge_against_gaussian_conditioning(gamma, near, gap):
    process, far = make_process([1.0, 0.3], gamma), near + gap
    times = np.array([near, far, 0])
    k = np.exp(-(0.3**-gamma) * abs(times[:, None] - times) / 2)  # the stationary OU kernel
    one, zero = torch.ones(1, 2).double(), torch.zeros(1, 2).double()
    assert float(process.bridge(one, near, zero)[0, 1]) == pytest.approx(k[0, 2])
    assert float(process.bridge(zero, near, one)[0, 1]) ** 2 == pytest.approx(1 - k[0, 2] ** 2)


def test_the_exact_steering_minimises_the_loss():
    process, source = make_process([1.0, 0.2]), noise(100000)
    y, eps = MIXTURE.draw(source.uniform(), source.normal((1, 2))), source.normal((1, 2))
    for tau in 0.1, 1.0:
        z, exact = process.bridge(y, tau, eps), MIXTURE.steering(process)
        clocks = torch.full((len(y),), tau).double()
        target = (now := Instant(process, clocks)).bridge(y, eps)[1]
        best = now.loss(exact(z, tau) - target)
        for wrong in (
            0.9 * exact(z, tau),
            1.1 * exact(z, tau),
            exact(z, 1.5 * tau),
            exact(z, tau) + 0.1,
        ):
            excess = now.loss(wrong - target) - best
            assert excess.mean() > 4 * excess.std() / len(y) ** 0.5


def test_a_smooth_channel_emerges_within_the_trained_clocks():
    k = 1 + torch.arange(32.0)
    c = torch.stack([k**-2, k**-6])
    common, own = (Process(c, gamma=1, schedule=Schedule(), pace=pace) for pace in (None, c))
    assert common.unknown(common.tau_min).max() < 0.3 and own.unknown(own.tau_min).max() > 0.9
