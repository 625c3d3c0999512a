"""The tilt of Bruna and Han, "Posterior sampling with denoising oracles via tilted transport".

For b = B x + N(0, I) the boosted posterior at clock tau is the prior's marginal times
N(b; B z / u, I - B S B^T), with S = 1/u^2 - 1. The prior's SDE carries it to the posterior. Modes
above the band follow the band's in x. They are Gaussian and are folded into the covariance.
"""

import copy
import math
from collections.abc import Sequence

import scipy
import torch
from torch import Tensor

from fdm.diffusion.process import FORGOTTEN, Process, Steering
from fdm.posterior.lookahead import Lookahead, best_share, low_rank
from fdm.posterior.measurement import Measurement
from fdm.posterior.operators import Map
from fdm.posterior.paths import land
from fdm.sampling.integrators import POWER, integrate, power_grid, roots
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import langevin

MAX_RATIO = 4.0  # between successive clocks; measured directions are stiff
TRUST = (1.0, 0.9, 0.75, 0.5, 0.3, 0.15, 0.05, 0.0)  # shares of the factors' covariance


def _rest(variance: Tensor, factors: Tensor) -> Tensor:
    return torch.maximum(variance - factors.square().sum(0), 1e-3 * variance)


def borne_out(process: Process, factors: Tensor, samples: Tensor) -> Tensor:
    """The data's factors, scaled down as far as that makes the prior's own `samples` more likely.

    Few examples show chance correlations. Precise values would act on those, and shift the mean.
    """
    variance, x = process.variance.flatten().double(), (samples - process.mean).flatten(1).double()

    def surprise(share: float) -> Tensor:
        shared = share**0.5 * factors.flatten(1).to(x)
        solve, log_determinant = low_rank(_rest(variance, shared), shared)
        return (x * solve(x)).sum(1).mean() + log_determinant

    return min(TRUST, key=surprise) ** 0.5 * factors


class Tilt:
    """The boosted posterior at `fraction` of tau*.

    `factors` (rank, channel, *band) are the prior's leading principal directions, whitened.
    """

    def __init__(
        self, process: Process, factors: Tensor, measurement: Measurement, fraction: float = 0.5
    ) -> None:
        self.process, self.measurement = copy.deepcopy(process).double(), measurement
        self.factors, self.size = factors.flatten(1).to(measurement.blank), process.c.numel()
        self.rest = _rest(self.process.variance.flatten(), self.factors)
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
        return math.exp(
            scipy.optimize.brentq(margin, math.log(cap) - high - 1, math.log(cap), xtol=1e-6)
        )

    def clocks(self, steps: int) -> tuple[list[float], list[float]]:
        """Steps to the tilt's clock and from there on: `steps` in all, or more for stability."""
        process, end = self.process, min(self.process.tau_min, self.tau)
        first, middle, last = roots(process, process.tau_max, self.tau, end)
        after = min(round((steps - 1) * (middle - last) / (first - last)), max(0, steps - 2))
        stable = math.ceil((first / middle - 1) / (MAX_RATIO ** (1 / POWER) - 1))
        before = power_grid(process, process.tau_max, self.tau, max(stable, steps - 1 - after))
        return before, power_grid(process, self.tau, end, after)

    def draw_tail(self, band: Tensor, values: Tensor, noise: Noise) -> Tensor:
        """Complete samples of the band with the other modes, given those and the measurement."""
        x = self.extend(band.flatten(1).double())
        if x.shape[1] == self.size:
            return x
        measurement, tail = self.measurement, self.extend(x.new_zeros(self.size), 1)
        x = x + tail * noise.normal(x.shape[1:])
        residual = values - measurement(x) - noise.normal(values.shape)
        return x + tail * measurement.transpose(measurement.solver(tail)(residual))

    def fitted(self, tau: float) -> tuple[Tensor, Tensor]:
        """The covariance of x given z under the Gaussian fit: diag(own) + shared^T shared."""
        excess, factors = self.excess(tau), self.factors
        inner = torch.eye(len(factors)).to(factors) + (factors / (self.rest + excess)) @ factors.T
        unseen, root = excess / (self.rest + excess), torch.linalg.cholesky(inner)
        return self.rest * unseen, torch.linalg.solve_triangular(
            root, factors * unseen, upper=False
        )

    def share(self, tau: float, errors: Tensor) -> float:
        """How much of the Gaussian fit's covariance the measured `errors` = x - xhat bear out."""
        (own, shared), identity = self.fitted(tau), torch.eye(self.measurement.count).to(errors)
        fit = self.measurement.covariance(self.extend(own), self.extend(shared))

        def covariance(seen: Tensor, share: float) -> tuple[Map, Tensor]:
            root = torch.linalg.cholesky(fit.lerp(identity + seen.T @ seen / len(seen), 1 - share))
            return lambda r: torch.cholesky_solve(r.T, root).T, 2 * root.diagonal().log().sum()

        return best_share(self.measurement(self.extend(errors)), covariance)

    def lookahead(self, tau: float, errors: Tensor | None = None, share: float = 1.0) -> Lookahead:
        """The law of b given an earlier state, on the way to the boosted posterior.

        Given z and x, the state at the tilt's clock over its u has mean keep z + pull x. With D the
        covariance of x given z, and S that of the tilt's clock,

            predicted = B (keep z + pull xhat)        V = B (pull D pull - (1 - pull) S) B^T

        D is `share` of the Gaussian fit's, and the rest that of the `errors`. At the tilt's clock
        pull = 0, and this is the tilt itself with no approximation.
        """
        sig = self.process.scales(tau)[1].flatten()
        rho, spread = (scale.flatten() for scale in self.process.scales(tau - self.tau))
        final, pull = self.excess(self.tau), (spread / sig) ** 2
        keep, (own, shared) = rho * final / (1 + final).sqrt() / sig**2, self.fitted(tau)
        factors = share**0.5 * shared
        if errors is not None and share < 1:
            factors = torch.cat([factors, ((1 - share) / len(errors)) ** 0.5 * errors])
        diagonal = share * pull**2 * own - (1 - pull) * final

        def predicted(z: Tensor, xhat: Tensor) -> Tensor:
            return self.measurement(self.extend(keep * z.flatten(1) + pull * xhat.flatten(1)))

        solve = self.measurement.solver(self.extend(diagonal, 1), self.extend(pull * factors))
        return Lookahead(predicted, solve)


def transport(
    process: Process, steering: Steering, z: Tensor, clocks: Sequence[float], noise: Noise
) -> Tensor:
    """The prior's SDE to the data. The last step is random too: a flow would lose the tilt."""
    z = integrate(process, steering, z, clocks, noise)
    return land(process, z, steering(z, clocks[-1]), clocks[-1], noise)


def tilted_langevin(
    process: Process,
    tilt: Tilt,
    steering: Steering,
    values: Tensor,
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
        return values - measurement(tilt.extend(grow * z.flatten(1)))

    def back(v: Tensor) -> Tensor:
        return (grow * measurement.transpose(v)[:, : tilt.size]).view_as(z).to(z)

    jitter = noise.normal(values.shape) * math.sqrt(1 - tilt.tau / tilt.tau_star)
    z = z + back(measurement.solver(torch.ones_like(measurement.blank))(residual(z) - jitter))
    h = 2 * math.tanh(step / 2) / (1 + math.tanh(step / 2)) ** 2
    solve = measurement.solver(tilt.extend(h / 2 * grow**2 - excess, 1))
    for _ in range(steps):
        moved = langevin(process, steering, z, tilt.tau, 1, noise, step)
        z = moved + h * back(solve(residual((z + moved) / 2)))
    return z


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
