"""Independent samplers of the boosted posterior: guided chains, and the slides' Langevin."""

import math

import torch
from torch import Tensor

from fdm.diffusion.process import Process, Steering
from fdm.posterior.tilt import Lookahead, Tilt
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import langevin

TAPER = 0.02  # a mode with less than this share of signal keeps the Gaussian fit's covariance


def guided(tilt: Tilt, steering: Steering) -> Steering:
    """The steering of the process that ends on the boosted posterior.

    It is exact for a Gaussian prior. For others, one backward pass replaces the Gaussian fit's
    covariance by the denoiser's own along the direction that matters, as in Rozet et al., "Learning
    diffusion priors from observations by expectation maximization". The fit absorbs the rest.
    """
    variance = tilt.process.variance.flatten()

    def force(z: Tensor, tau: float) -> Tensor:
        ahead = Lookahead(tilt, tau)
        u, sig = ahead.u, ahead.sig
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            prior = steering(z, tau)
            denoised = ahead.denoised(z, prior)
        residual = ahead.residual(z, denoised)
        signal = u**2 * variance / (u**2 * variance + sig**2)
        trust = signal / (signal + TAPER)
        v = ahead.solve(residual)
        g = ahead.back(v)
        y = ahead.pull * g
        # Tweedie: the covariance is sig^2 / u times the denoiser's Jacobian.
        own = torch.autograd.grad(denoised, z, y)[0].flatten(1)
        change = trust * (sig**2 / u * own - ahead.spread(y))
        fitted, extra = (v * residual).sum(1, True), (y * change).sum(1, True)
        # A line search, held back where the network's Jacobian is no covariance.
        length = (fitted / (fitted + extra).clamp(min=fitted / 4)).nan_to_num(0)
        moved = residual + tilt.measurement(tilt.extend(ahead.pull * change))
        rest = ahead.back(ahead.solve(residual - length * moved))
        total = length * change + ahead.gain(length * g + rest)
        return prior.detach() + (total / sig).view_as(z).to(z)

    return force


def tilted_langevin(
    process: Process,
    tilt: Tilt,
    steering: Steering,
    z: Tensor,
    steps: int,
    noise: Noise,
    step: float,
) -> Tensor:
    """Langevin on the boosted posterior, from prior states `z` at its clock.

    The measurement enters by Crank-Nicolson, so a small noise level does not limit the step.
    """
    measurement, excess = tilt.measurement, tilt.excess(tilt.tau)
    grow = (1 + excess).sqrt()

    def residual(z: Tensor) -> Tensor:
        return measurement.values - measurement(tilt.extend(grow * z.flatten(1)))

    def back(v: Tensor) -> Tensor:
        return (grow * measurement.transpose(v)[:, : tilt.size]).view_as(z).to(z)

    jitter = noise.normal(measurement.values.shape) * math.sqrt(1 - tilt.tau / tilt.tau_star)
    z = z + back(measurement.solver(torch.ones_like(measurement.blank))(residual(z) - jitter))
    h = 2 * math.tanh(step / 2) / (1 + math.tanh(step / 2)) ** 2
    solve = measurement.solver(tilt.extend(h / 2 * grow**2 - excess, 1))
    for _ in range(steps):
        moved = langevin(process, steering, z, tilt.tau, 1, noise, step)
        z = moved + h * back(solve(residual((z + moved) / 2)))
    return z
