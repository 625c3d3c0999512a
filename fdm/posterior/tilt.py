"""The tilt of Bruna and Han, "Posterior sampling with denoising oracles via tilted transport".

For b = B x + N(0, I) the boosted posterior at clock tau is the prior's marginal times
N(b; B z / u, I - B S B^T), with S = 1/u^2 - 1. The prior's SDE carries it to the posterior. Modes
above the band follow the band's in x. They are Gaussian and are folded into the covariance.
"""

import copy
import math
from collections.abc import Sequence
from functools import cached_property

import torch
from scipy.optimize import brentq
from torch import Tensor

from fdm.diffusion.process import FORGOTTEN, Process, Steering
from fdm.posterior.measurement import Measurement
from fdm.posterior.operators import Map
from fdm.sampling.integrators import POWER, integrate, power_grid, roots
from fdm.sampling.noise import Noise

MAX_RATIO = 1.8  # between successive clocks; measured directions are stiff, and blow up beyond it


class Tilt:
    """The boosted posterior at `fraction` of tau*.

    `factors` (rank, channel, *band) are the prior's leading principal directions, whitened.
    """

    def __init__(
        self, process: Process, factors: Tensor, measurement: Measurement, fraction: float = 0.5
    ) -> None:
        self.process, self.measurement = copy.deepcopy(process).double(), measurement
        self.factors, self.size = factors.flatten(1).to(measurement.values), process.c.numel()
        variance = self.process.variance.flatten()
        self.rest = torch.maximum(variance - self.factors.square().sum(0), 1e-3 * variance)
        self.tau_star = self._critical_clock()
        self.tau = fraction * self.tau_star

    def excess(self, tau: float) -> Tensor:
        """S: the variance of z / u about the data."""
        return torch.expm1(self.process.elapsed(tau)).flatten()

    def extend(self, band: Tensor, tail: float = 0.0) -> Tensor:
        """Append the modes above the band."""
        missing = len(self.measurement.blank) - self.size
        return torch.nn.functional.pad(band, (0, missing), value=tail) if missing else band

    def _critical_clock(self) -> float:
        """Where I - B S B^T turns singular. Leaving the tail out errs on the safe side."""

        def margin(log_tau: float) -> float:
            excess = self.extend(self.excess(math.exp(log_tau)))
            return math.log(max(self.measurement.largest_eigenvalue(excess), 1e-300))

        cap = min(self.process.tau_max, FORGOTTEN / 2 / float(self.process.lam.max()))
        high = margin(math.log(cap))
        if high <= 0:
            return cap
        # S is convex in tau, which brackets the root.
        return math.exp(brentq(margin, math.log(cap) - high - 1, math.log(cap), xtol=1e-6))

    def clocks(self, steps: int) -> tuple[list[float], list[float]]:
        """Steps to the tilt's clock and from there on: `steps` in all, or more for stability."""
        process, end = self.process, min(self.process.tau_min, self.tau)
        first, middle, last = roots(process, process.tau_max, self.tau, end)
        after = min(round((steps - 1) * (middle - last) / (first - last)), max(0, steps - 2))
        stable = math.ceil((first / middle - 1) / (MAX_RATIO ** (1 / POWER) - 1))
        before = power_grid(process, process.tau_max, self.tau, max(stable, steps - 1 - after))
        return before, power_grid(process, self.tau, end, after)

    def draw_tail(self, band: Tensor, noise: Noise) -> Tensor:
        """Complete samples of the band with the other modes, given those and the measurement."""
        x = self.extend(band.flatten(1).double())
        if x.shape[1] == self.size:
            return x
        measurement, tail = self.measurement, self.extend(x.new_zeros(self.size), 1)
        x = x + tail * noise.normal(x.shape[1:])
        residual = measurement.values - measurement(x) - noise.normal(measurement.values.shape)
        return x + tail * measurement.transpose(measurement.solver(tail)(residual))


class Lookahead:
    """The law of b given the state at an earlier clock, if the data given that state is Gaussian.

    Its mean comes from the steering. Its covariance D comes from a Gaussian fit to the prior:
    diag(own) + shared^T shared. At the tilt's clock it is the tilt itself, with no approximation.
    """

    def __init__(self, tilt: Tilt, tau: float) -> None:
        self.tilt, self.measurement = tilt, tilt.measurement
        self.u, self.sig = (scale.flatten() for scale in tilt.process.scales(tau))
        rho, spread = (scale.flatten() for scale in tilt.process.scales(tau - tilt.tau))
        self.final = tilt.excess(tilt.tau)
        # The mean of z / u at the tilt's clock is keep * z + pull * data.
        self.pull = (spread / self.sig) ** 2
        self.keep = rho * self.final / (1 + self.final).sqrt() / self.sig**2
        excess, factors = tilt.excess(tau), tilt.factors
        inner = torch.eye(len(factors)).to(factors) + (factors / (tilt.rest + excess)) @ factors.T
        unseen = excess / (tilt.rest + excess)
        self.own = tilt.rest * unseen
        root = torch.linalg.cholesky(inner)
        self.shared = torch.linalg.solve_triangular(root, factors * unseen, upper=False)
        diagonal = self.pull**2 * self.own - (1 - self.pull) * self.final
        self.parts = tilt.extend(diagonal, 1), tilt.extend(self.shared * self.pull)

    @cached_property
    def solve(self) -> Map:
        return self.measurement.solver(*self.parts)

    def denoised(self, z: Tensor, force: Tensor) -> Tensor:
        return self.u * z.flatten(1) + self.sig * force.flatten(1)

    def residual(self, z: Tensor, denoised: Tensor) -> Tensor:
        expected = self.keep * z.flatten(1) + self.pull * denoised
        return self.measurement.values - self.measurement(self.tilt.extend(expected))

    def back(self, v: Tensor) -> Tensor:
        """B^T v on the band."""
        return self.measurement.transpose(v)[:, : self.tilt.size]

    def spread(self, y: Tensor) -> Tensor:
        """D y."""
        return self.own * y + y @ self.shared.T @ self.shared

    def gain(self, g: Tensor) -> Tensor:
        """What g = B^T v adds to the denoised state."""
        return self.final * g + self.spread(self.pull * g)


def transport(
    process: Process, steering: Steering, z: Tensor, clocks: Sequence[float], noise: Noise
) -> Tensor:
    """The prior's SDE to the data. The last step is random too: a flow would lose the tilt."""
    z = integrate(process, steering, z, clocks, noise)
    u, sig = process.scales(clocks[-1])
    spread = sig * torch.sqrt(process.variance / (u**2 * process.variance + sig**2))
    return u * z + sig * steering(z, clocks[-1]) + spread * noise.normal(z.shape[1:])


def denoise(
    process: Process, steering: Steering, y: Tensor, sigma: float, steps: int, noise: Noise
) -> Tensor:
    """The exact posterior of y = x + sigma N(0, C), whitened, at gamma = 0.

    At tau* = log(1 + sigma^2) the boosted posterior is the single point u y.
    """
    tau = math.log1p(sigma**2)
    clocks = power_grid(process, tau, min(process.tau_min, tau), steps - 1)
    z = (math.exp(-tau / 2) * y).expand(len(noise), *process.c.shape)
    return transport(process, steering, z, clocks, noise)


def is_log_concave(susceptibility: float, smallest: float, largest: float) -> bool:
    """The sufficient condition chi < kappa / ((kappa - 1) |Q|) for the boosted posterior at tau*.

    `smallest` and `largest` are eigenvalues of Q = B^T B, and kappa is their ratio.
    """
    return susceptibility * (largest - smallest) < 1


def mixture_susceptibility(radius: float, width: float, tilt: float) -> float:
    """A bound on chi for components N(m, width^2 I) with |m| <= radius, under a tilt of |Q|.

    The tilt shrinks each component's variance and each centre by 1 + |Q| width^2.
    """
    shrink = 1 + tilt * width**2
    return width**2 / shrink + (radius / shrink) ** 2
