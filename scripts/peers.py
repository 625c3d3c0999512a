"""Published samplers on fdm's steerings, for the benchmarks. Needs the `benchmark` extra."""

import itertools
from collections.abc import Callable, Sequence

import torch
from azula.denoise import Denoiser, DiracPosterior
from azula.guidance.mmps import MMPSDenoiser
from azula.linalg.covariance import IsotropicCovariance
from azula.sample import DDPMSampler
from torch import Tensor

from fdm.diffusion.process import Process, Steering
from fdm.sampling.integrators import POWER, Extrapolating, roots
from fdm.sampling.noise import Noise


class Counted:
    """A steering that counts its passes over one state, forward and backward."""

    def __init__(self, steering: Steering) -> None:
        self.steering, self.passes = steering, 0

    def __call__(self, z: Tensor, tau: float) -> Tensor:
        force = self.steering(z, tau)
        self.count(force)
        if force.requires_grad:
            force.register_hook(self.count)
        return force

    def count(self, states: Tensor) -> None:
        self.passes += len(states)


class AzulaDenoiser(Denoiser):
    """azula's time from 0 to 1 runs along fdm's own step grid, to give it the same advantage."""

    def __init__(self, process: Process, steering: Steering) -> None:
        super().__init__()
        self.process, self.steering = process, steering

    def clock(self, t: Tensor) -> float:
        low, high = roots(self.process, self.process.tau_min, self.process.tau_max)
        return float(
            self.process.unstretch(POWER * (low + t.double().view(1) * (high - low)).log())
        )

    def schedule(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return self.process.scales(self.clock(t))

    def forward(self, x_t: Tensor, t: Tensor) -> DiracPosterior:
        u, sig = self.schedule(t)
        z = x_t.view(len(x_t), *u.shape)
        return DiracPosterior((u * z + sig * self.steering(z, self.clock(t))).view_as(x_t))


def dps(
    process: Process,
    steering: Steering,
    residual: Callable[[Tensor], Tensor],
    clocks: Sequence[float],
    noise: Noise,
    weight: float,
    scaled: bool = False,
) -> Tensor:
    """Chung et al., "Diffusion posterior sampling for general noisy inverse problems".

    azula's version takes one norm over the whole batch, which couples the members. `scaled`
    multiplies each mode's step by the variance of its noise, which can suit gamma > 0.
    """
    z, drift = noise.normal(process.c.shape), Extrapolating(process)
    for tau0, tau1 in itertools.pairwise(clocks):
        (u, sig), spread = process.scales(tau0), process.scales(tau0 - tau1)[1]
        with torch.enable_grad():
            force = steering(z.requires_grad_(), tau0)
            (gradient,) = torch.autograd.grad(residual(u * z + sig * force).norm(dim=1).sum(), z)
        z = drift(z.detach(), force.detach(), tau0, tau1, flow=tau1 == 0)
        z -= weight * gradient * (spread**2 if scaled else 1)
        z += (tau1 > 0) * spread * noise.normal(z.shape[1:])
    return z


def mmps(
    process: Process,
    steering: Steering,
    forward: Callable[[Tensor], Tensor],
    values: Tensor,
    count: int,
    steps: int,
    iterations: int,
    solver: str = "gmres",
) -> Tensor:
    """azula's, after Rozet et al., "Learning diffusion priors from observations by expectation
    maximization". The noise is 1."""
    denoiser, unit = AzulaDenoiser(process, steering), IsotropicCovariance(torch.tensor(1.0))
    guided = MMPSDenoiser(
        denoiser, values.float(), lambda x: forward(x).float(), unit, solver, iterations
    )
    z = DDPMSampler(guided, steps=steps, silent=True)(torch.randn(count, *process.c.shape))
    return guided(z, torch.zeros(())).mean


def ensemble_kalman(
    z: Tensor, forward: Callable[[Tensor], Tensor], values: Tensor, iterations: int
) -> Tensor:
    """Iglesias, Law and Stuart, "Ensemble Kalman methods for inverse problems", with perturbed
    values and the noise inflated so that the iterations add up to one update."""
    for _ in range(iterations):
        y, x = forward(z), z.flatten(1).double()
        dy, dx = ((one - one.mean(0)) / (len(z) - 1) ** 0.5 for one in (y, x))
        misses = values - y + iterations**0.5 * torch.randn_like(y)
        gain = torch.linalg.solve(dy.T @ dy + iterations * torch.eye(len(values)), dy.T @ dx)
        z = z + (misses @ gain).view_as(z).to(z)
    return z
