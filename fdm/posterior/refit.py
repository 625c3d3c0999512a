"""Fit and noise again: for forward models too rough for guidance, and to refine members.

It only ever takes steps that lower its objective, so it cannot diverge.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fdm.posterior.operators import Map
from fdm.posterior.paths import CLOCKS, Source, denoised
from fdm.sampling.integrators import power_grid
from fdm.sampling.noise import Noise

ITERATIONS, POLISH = 5, 16  # at each clock, and at the end
REFINED = (14, 17, 20, 23, 26)  # of the paths' clocks


@dataclass(frozen=True)
class Stage:
    """`reach` is the size of x - xhat at this clock.

    `solve` weighs the residual, so that values which depend on finer detail count only later.
    """

    tau: float
    reach: Tensor
    solve: Map = torch.positive


def enough_misfit(count: int) -> float:
    """The mean square of `count` residuals that an exact member exceeds about once in 10,000."""
    return 1 + 4 * math.sqrt(2 / count) + 4 / count


def polish(forward: Map, x: Tensor, values: Tensor, reach: Tensor) -> Tensor:
    """Move a little those members that miss the values by more than an exact one would."""
    enough = enough_misfit(values.shape[-1])
    if ((before := values - forward(x)).square().mean(1) <= enough).all():
        return x
    moved = fit_values(forward, x, values, Stage(0, reach), POLISH, enough)
    # The last step may fit the noise too. Go back along the move to where the misfit is 1.
    shares = torch.linspace(1, 0, 33).to(before)[:, None, None]
    misfits = before.lerp(values - forward(moved), shares).square().mean(2)
    share = shares.flatten()[(misfits - 1).abs().argmin(0)]
    return x.lerp(moved, share.view(-1, *[1] * (x.ndim - 1)).to(x))


def fit_values(
    forward: Map, x: Tensor, values: Tensor, stage: Stage, iterations: int, enough: float = 0.0
) -> Tensor:
    """x + reach xi, for the xi that lowers r . solve(r) + |xi|^2, with r = b - G(x + reach xi).

    Each row is its own problem, and stops at a mean squared misfit of `enough`.
    """

    def objective(xi: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.enable_grad():
            xi = xi.requires_grad_()
            found = forward(x[rows] + stage.reach * xi.view(-1, *x.shape[1:]).to(x))
            r = values.expand(len(x), -1)[rows] - found
            total = ((r * stage.solve(r)).sum(1, True) + xi.square().sum(1, True)) / 2
            (gradient,) = torch.autograd.grad(total.sum(), xi)
        return total.detach(), gradient, r.detach().square().mean(1) <= enough

    start = x.new_zeros(len(x), x[0].numel(), dtype=torch.float64)
    return x + stage.reach * minimize(objective, start, iterations).view_as(x).to(x)


def minimize(objective: Callable, xi: Tensor, iterations: int) -> Tensor:
    """L-BFGS on each row, with one evaluation a step. torch's own takes one problem at a time.

    A step that does not lower the objective is refused, but still teaches the curvature.
    """
    rows = torch.arange(len(xi), device=xi.device)
    value, gradient, done = objective(xi.clone(), rows)
    scale = (0.6 * value / gradient.square().sum(1, True)).nan_to_num(0).clamp(max=1)
    trust, pairs = torch.ones_like(value), list[tuple[Tensor, Tensor, Tensor]]()
    for _ in range(iterations):
        if done.all():
            break
        step, rows = -trust * _two_loops(gradient, pairs, scale), (~done).nonzero()[:, 0]
        tried, slope, fits = value.clone(), gradient.clone(), done.clone()
        tried[rows], slope[rows], fits[rows] = objective((xi + step)[rows], rows)
        change, better = slope - gradient, tried < value
        curvature = (step * change).sum(1, True)
        pairs.append((step, change, torch.where(curvature > 0, 1 / curvature, 0)))
        scale = torch.where(curvature > 0, curvature / change.square().sum(1, True), scale)
        xi, gradient = torch.where(better, xi + step, xi), torch.where(better, slope, gradient)
        value, done = torch.minimum(tried, value), done | (fits & better[:, 0])
        trust = torch.where(better, (2 * trust).clamp(max=1), trust / 3)
    return xi


def _two_loops(
    gradient: Tensor, pairs: list[tuple[Tensor, Tensor, Tensor]], scale: Tensor
) -> Tensor:
    direction, shares = gradient, []
    for step, change, inverse in reversed(pairs):
        shares.append(inverse * (step * direction).sum(1, True))
        direction = direction - shares[-1] * change
    direction = scale * direction
    for (step, change, inverse), share in zip(pairs, reversed(shares), strict=True):
        direction = direction + step * (share - inverse * (change * direction).sum(1, True))
    return direction


def refit(
    source: Source,
    forward: Map,
    x: Tensor,
    values: Tensor,
    stages: Sequence[Stage],
    noise: Noise,
) -> Tensor:
    """At each clock: noise x, draw it again from the prior, and fit it to perturbed values.

    The fit may move x by about as much as that noise had hidden, which makes it an approximate
    draw of x given z and b (Zhang et al., "Improving diffusion inverse problem solving with
    decoupled noise annealing").
    """
    process = source.process
    for stage in stages:
        z = process.bridge(x, stage.tau, noise.normal(x.shape[1:]))
        x = denoised(process, z, source.steering(z, stage.tau), stage.tau)
        x = x + stage.reach * noise.normal(x.shape[1:])
        x = fit_values(forward, x, values + noise.normal(values.shape[-1:]), stage, ITERATIONS)
    return x


def refine(source: Source, forward: Map, x: Tensor, values: Tensor, noise: Noise) -> Tensor:
    """Make members that are nearly right fit the values, at low clocks only."""
    process = source.process
    clocks = power_grid(process, process.tau_max, process.tau_min, CLOCKS - 1)
    stages = [Stage(clocks[k], process.unknown(clocks[k])) for k in REFINED]
    x = refit(source, forward, x, values, stages, noise)
    return polish(forward, x, values, stages[-1].reach)
