import math

import numpy as np
import pytest
import torch
from helpers import gaussian_misfit, make_mixture, make_process, noise, tensor

from fdm.diffusion.mixture import MIN_MEMBERS, fit_mixture
from fdm.errors import FdmError
from fdm.sampling import noise as noises
from fdm.sampling.integrators import integrate, power_grid
from fdm.sampling.sampler import Sampler, langevin


def draw(process, steering, fitted, sampler, noise):
    return sampler.draw(process, steering, fitted, noise)


class Impulses:
    """Row k gets 1 at draw k and 0 otherwise, which reveals a linear sampler's exact variance."""

    def __init__(self, rows):
        self.rows, self.count = rows, 1

    def reserve(self, count, shape):
        pass

    def normal(self, shape):
        self.count += 1
        return (torch.arange(self.rows) == self.count).double().view(-1, 1, 1).expand(-1, *shape)


def weak_error(integrator, steps, process, steering_factor=1.0):
    data, first, last = make_mixture([1.0], [[1.0, -0.5]], [[0.3, 2.0]]), 3.0, 0.02
    before, after = data.noised(process, first), data.noised(process, last)
    z = before.means.repeat(steps + 2, 1, 1)
    z[1] += before.variances[0].sqrt()
    exact = data.steering(process)
    clocks = power_grid(process, first, last, steps)
    z = integrate(
        process,
        lambda z, tau: steering_factor * exact(z, tau),
        z,
        clocks,
        Impulses(len(z)),
        integrator,
    )
    return float(
        (z[0] - after.means).norm() + ((z - z[0]).square().sum(0) - after.variances).norm()
    )


@pytest.mark.parametrize("wide", [1.0, 100.0])
@pytest.mark.parametrize(
    ("integrator", "order"), [("euler", 1), ("exponential", 1), ("multistep", 2), ("flow", 2)]
)
def test_order_of_convergence(integrator, order, wide):
    process = make_process([1.0, 0.25], variance=tensor([[wide, wide]]))

    def measured(factor):
        return math.log2(
            weak_error(integrator, 128, process, factor)
            / weak_error(integrator, 256, process, factor)
        )

    assert measured(1.0) == pytest.approx(order, abs=0.2)
    assert measured(0.8) < 0.5


@pytest.mark.parametrize("integrator", ["multistep", "flow", "exponential", "euler"])
def test_the_stationary_law_at_gamma_one_survives_all_but_euler(integrator):
    process = make_process([1.0, 1e-2, 1e-5], gamma=1)
    z = draw(process, lambda z, tau: 0 * z, None, Sampler(integrator=integrator), noise(20000))
    assert (gaussian_misfit(z, torch.zeros(3), torch.eye(3)) < 4) == (integrator != "euler")


def test_langevin_reaches_the_noised_data():
    process, data = make_process([1.0, 0.5]), make_mixture([1.0], [[2.0, -1.0]], [[0.7, 1.4]])
    source, target = noise(3000), data.noised(process, 0.5)
    start = source.normal((1, 2))
    z = langevin(process, data.steering(process), start, 0.5, 100, source)
    law = target.means.flatten(), target.variances.flatten().diag()
    assert gaussian_misfit(z, *law) < 4 < gaussian_misfit(start, *law)


def test_a_short_clock_needs_the_fitted_start():
    data, source = (
        make_mixture([0.1, 0.9], [[800.0, 50], [-800.0, -50]], [[1.0, 1]] * 2),
        noise(5000),
    )
    y = data.draw(source.uniform(), source.normal((1, 2)))
    process = make_process([1.0, 0.5], 0, 0.418, mean=y.mean(0), variance=y.var(0))
    fitted = fit_mixture(y, y.flatten(1))
    assert fitted.weights.min() * len(y) >= MIN_MEMBERS

    def weight(start):
        z = draw(process, data.steering(process), fitted, Sampler(start=start), noise(5000, 1))
        return float((z[:, 0, 0] > 0).double().mean())

    assert abs(weight("fitted") - 0.1) < 4 * np.sqrt(2 * 0.09 / 5000)
    assert weight("reference") > 0.4


def test_a_state_that_is_not_finite_gives_no_result():
    with pytest.raises(FdmError, match="non-finite"):
        draw(make_process([1.0]), lambda z, tau: z / 0, None, Sampler(), noise(2))


def test_data_on_a_circle_is_reached_by_stopping_short():
    """Section 6.1: no density exists at clock 0, and the last step lands on the set."""
    angles = torch.linspace(0, 2 * math.pi, 721).double()[:-1]
    ring = make_mixture(
        [1.0] * 720,
        (2**0.5 * torch.stack([angles.cos(), angles.sin()], 1)).tolist(),
        [[0.0, 0.0]] * 720,
    )
    gaps = []
    for tau_min in 0.3, 1e-3:
        process = make_process([1.0, 1.0], tau_min=tau_min)
        z = draw(process, ring.steering(process), None, Sampler(), noise(1000))[:, 0]
        gaps.append(float((z.norm(dim=1) - 2**0.5).square().mean().sqrt()))
    assert gaps[1] < 0.02 < gaps[0]
    assert gaussian_misfit(z, torch.zeros(2), torch.eye(2)) < 4


@pytest.mark.parametrize(("steps", "integrator"), [(8, "flow"), (32, "multistep")])
def test_the_default_integrator_follows_the_step_count(steps, integrator):
    process = make_process([1.0, 0.5])
    steering = make_mixture([1.0], [[2.0, -1.0]], [[0.7, 1.4]]).steering(process)
    found = [
        draw(process, steering, None, Sampler(steps=steps, integrator=name), noise(3))
        for name in (None, integrator)
    ]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("room", [1, 50, 10**6])
def test_noise_that_is_drawn_ahead_is_the_same_noise(room, monkeypatch):
    monkeypatch.setattr(noises, "AHEAD", room)
    plain, ahead = (noises.Noise([[k] for k in range(11)], rows=2) for _ in range(2))
    ahead.reserve(5, [1])
    for _ in range(6):
        assert torch.equal(plain.normal([1]), ahead.normal([1]))
    assert torch.equal(plain.uniform(), ahead.uniform())
