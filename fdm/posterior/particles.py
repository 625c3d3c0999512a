"""Sequential Monte Carlo along the forced process, ending on the boosted posterior.

It runs on independent islands. Their evidence weighs them, and their disagreement shows collapse.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fdm.diffusion.process import Process, Steering
from fdm.posterior.tilt import Lookahead, Tilt
from fdm.sampling.integrators import Drift
from fdm.sampling.noise import Noise

MAX_VALUES = 16  # weights degenerate exponentially with the number of measured values
GROUP = 128  # members that share one set of islands
ISLAND = 256
ISLANDS = (2, 4, 8, 16)
KINSHIP = 0.02  # the correlation between two members at which no further island is added
COLLAPSE = 0.2  # and the correlation above which the group is given up


@dataclass
class Stage:
    """One step's matrices. `reach` says how the step's noise moves the expected measurement."""

    tau: float
    ahead: Lookahead
    spread: Tensor
    root: Tensor
    reach: Tensor
    precision: Tensor
    total_precision: Tensor


def stages(tilt: Tilt, clocks: Sequence[float]) -> list[Stage]:
    found, rows = [], torch.eye(len(tilt.measurement.values)).to(tilt.factors)
    for before, tau in itertools.pairwise([clocks[0], *clocks]):
        ahead, spread = Lookahead(tilt, tau), tilt.process.scales(before - tau)[1].flatten()
        covariance = tilt.measurement.covariance(*ahead.parts)
        reach = spread * ahead.u / ahead.sig**2 * ahead.gain(ahead.back(rows))
        inverses = covariance.inverse(), (covariance + reach @ reach.T).inverse()
        del ahead.parts, ahead.shared  # 64 fields for each step, which no particle needs
        found.append(Stage(tau, ahead, spread, torch.linalg.cholesky(covariance), reach, *inverses))
    return found


def _energy(residual: Tensor, precision: Tensor) -> Tensor:
    return (residual @ precision * residual).sum(1) / 2


def _systematic(weights: Tensor, count: int, offset: Tensor) -> Tensor:
    places = (torch.arange(count, device=weights.device) + offset) / count
    return torch.searchsorted(weights.cumsum(0), places).clamp(max=len(weights) - 1)


def island(
    process: Process, plan: list[Stage], steering: Steering, z: Tensor, noise: Noise
) -> tuple[Tensor, Tensor]:
    """Particles at the tilt's clock, and log weights that include the island's evidence."""
    drift, log_weights = Drift(process), z.new_zeros(len(z), dtype=torch.float64)
    for stage, following in itertools.pairwise(plan):
        force = steering(z, stage.tau)
        denoised = stage.ahead.denoised(z, force)
        mean = drift(z, force, stage.tau, following.tau, flow=False)
        residual = following.ahead.residual(mean, denoised)
        log_weights -= _energy(residual, following.total_precision)
        weights, offset = log_weights.softmax(0), noise.uniform()[0]
        if 1 / weights.square().sum() < len(z) / 2:
            chosen = _systematic(weights, len(z), offset)
            assert drift.previous
            drift.previous = stage.tau, drift.previous[1][chosen]
            mean, residual = mean[chosen], residual[chosen]
            log_weights[:] = log_weights.logsumexp(0) - torch.tensor(len(z)).log()
        # The step's noise, drawn given the measurement.
        xi = noise.normal(z.shape[1:]).flatten(1).double()
        error = noise.normal(residual.shape[1:]).double() @ following.root.T
        reach = following.reach
        xi.addmm_((residual - xi @ reach.T - error) @ following.total_precision, reach)
        z = mean + (following.spread * xi).view_as(z).to(z)
        # The next step's look-ahead replaces this one's. The last is the tilt itself, and stays.
        if following is not plan[-1]:
            log_weights += _energy(residual - xi @ reach.T, following.precision)
    return z, log_weights


def kinship(states: Tensor, log_weights: Tensor) -> float:
    """The correlation of two members, from (island, particle, feature) and (island, particle).

    Particles of one island are alike in so far as they lie closer together than those of two.
    """
    weights, shares = log_weights.softmax(1)[..., None], log_weights.logsumexp(1).softmax(0)
    means = (weights * states).sum(1)
    within = (weights * (states - means[:, None]) ** 2).sum((1, 2))
    pairs = shares[:, None] * shares * (1 - torch.eye(len(shares)).to(shares)) + 1e-300
    pairs.fill_diagonal_(0)
    apart = (pairs * torch.cdist(means, means) ** 2).sum() / pairs.sum() / 2
    return float(shares.square().sum() * apart / (apart + shares @ within))


def group(
    process: Process,
    plan: list[Stage],
    steering: Steering,
    begin: Callable[[Noise], Tensor],
    key: Sequence[int],
) -> Tensor | None:
    """GROUP members at the tilt's clock, or None if the particles collapse however many run."""
    runs: list[tuple[Tensor, Tensor]] = []
    for count in ISLANDS:
        for number in range(len(runs), count):
            noise = Noise([(*key, number, 1)], rows=ISLAND, device=process.c.device)
            runs.append(island(process, plan, steering, begin(noise), noise))
        states, log_weights = (torch.stack(part) for part in zip(*runs, strict=True))
        alike = kinship((states * process.c.sqrt()).flatten(2).double(), log_weights)
        if alike < KINSHIP:
            break
    if not alike < COLLAPSE:
        return None
    uniform = noise.uniform()
    chosen = _systematic(log_weights.flatten().softmax(0), GROUP, uniform[-1])
    return states.flatten(0, 1)[chosen[uniform[:GROUP].argsort()]]
