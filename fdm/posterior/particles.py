"""Choose between separate modes by weighing the prior's own paths.

Guidance cannot move weight between modes, so its chains start where the modes have parted. Until
then a pool follows the prior, weighted by the look-ahead h: sequential Monte Carlo with

    w <- w h(z_k) / h(z_k-1),      resampled when the effective size 1 / sum(w^2) has halved.

Each resampling thins the ancestors, so the pool stops early.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor

from fdm.posterior.lookahead import Lookahead
from fdm.posterior.paths import Paths, Source, denoised
from fdm.sampling.integrators import Multistep
from fdm.sampling.noise import Noise

PER_MEMBER = 16  # particles
SHARED = (
    8  # clocks for which all seeds and cases use the same paths; later ones would make them alike
)
GAP = 3.5  # between separate modes, in typical distances between neighbouring paths


@dataclass(frozen=True)
class Effort:
    """A pool stops before a clock that cuts its effective size by more than `sudden`.

    It also stops once those cuts multiply to `total`.
    """

    sudden: float
    total: float
    size: int = 1  # times the number of paths


# Where the prior is of one piece, more particles only make the members alike.
LIGHT, PARTED, THOROUGH = Effort(4, 8), Effort(16, 1000), Effort(32, math.inf, 4)


def is_parted(paths: Paths) -> bool:
    """Whether the prior has separate modes: a gap among its samples' leading components."""
    x = (paths.ends * paths.process.c.sqrt()).flatten(1).double()
    left, values, _ = torch.linalg.svd(x - x.mean(0), full_matrices=False)
    merges = scipy.cluster.hierarchy.linkage((left * values)[:, :8].cpu().numpy(), "single")
    sizes = np.r_[np.ones(len(x)), merges[:, 3]][merges[:, :2].astype(int)].min(1)
    return bool(merges[sizes >= 4, 2].max(initial=0) > GAP * np.median(merges[:, 2]))


@dataclass
class Pool:
    """Weighted states at one clock."""

    tau: float
    states: Tensor
    weights: Tensor

    def choose(self, count: int, noise: Noise) -> Tensor:
        """Systematic resampling, in random order."""
        uniform = noise.uniform()
        places = (torch.arange(count, device=uniform.device) + uniform[-1]) / count
        chosen = torch.searchsorted(self.weights.cumsum(0), places).clamp(max=len(self.weights) - 1)
        return chosen[uniform[:count].argsort()]


def weigh(
    source: Source,
    ahead: Callable[[float], Lookahead],
    values: Tensor,
    clocks: list[float],
    noise: Noise,
    effort: Effort,
    known: Callable[[float], Tensor] | None = None,
) -> Pool:
    """Run a pool over the paths' clocks as far as `clocks` goes, and weigh it at those.

    With `known`, the predicted values of the source's paths, the pool starts as those paths and
    costs nothing at first.
    """
    process, paths, size = source.process, source.paths, len(noise)
    stepper, spent = Multistep(process), 1.0
    z = paths.states[0] if known else source.begin(noise)
    pool = Pool(paths.clocks[0], z, torch.full((size,), 1 / size).to(values))
    before = torch.zeros_like(pool.weights)  # log h at the last resampling
    for k, tau in enumerate(paths.clocks):
        force = paths.forces[k] if known else source.steering(z, tau)
        if tau in clocks:
            look = ahead(tau)
            predicted = known(tau) if known else look.predicted(z, denoised(process, z, force, tau))
            log_h = -((values - predicted) * look.solve(values - predicted)).sum(1) / 2
            weights = (log_h - before).softmax(0)
            loss = float(size * weights.square().sum())
            if not loss < effort.sudden:
                break
            pool = Pool(tau, z, weights)
            if tau == clocks[-1] or spent * loss > effort.total:
                break
            if loss > 2:
                chosen, known, spent = pool.choose(size, noise), None, spent * loss
                z, force, before = z[chosen], force[chosen], log_h[chosen]
                stepper.select(chosen)
        z = stepper.step(z, force, tau, paths.clocks[k + 1], noise)
        known = known if k < SHARED else None
        z = paths.states[k + 1] if known else z
    return pool
