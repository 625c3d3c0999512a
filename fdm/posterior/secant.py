"""Make members fit a black box whose regressed gradient is too rough to follow.

Gauss-Newton on |b - G(x + reach xi)|^2 + |xi|^2, in a few directions. The gradient only proposes
the directions. What they do to the values is measured.
"""

import torch
from torch import Tensor

from fdm.posterior.operators import Map
from fdm.posterior.refit import enough_misfit

ROUNDS, DIRECTIONS, STEPS = 2, 64, 6  # directions and steps in each round
PROBE = 0.1  # of a unit direction, for a finite difference


def fit_by_differences(forward: Map, x: Tensor, values: Tensor, reach: Tensor) -> Tensor:
    """x is (member, mode). `reach` is how far each mode may move."""
    values = values.expand(len(x), -1)
    x, r = x.clone(), values - forward(x)
    for _ in range(ROUNDS):
        if len(rows := (r.square().mean(1) > enough_misfit(r.shape[1])).nonzero()[:, 0]):
            x[rows], r[rows] = _round(forward, x[rows], values[rows], reach)
    return x


def _least_squares(images: Tensor, r: Tensor, a: Tensor | float = 0.0) -> Tensor:
    """The s that minimises |r - s images|^2 + |a + s|^2."""
    gram = images @ images.mT + torch.eye(images.shape[1]).to(images)
    return torch.linalg.solve(gram, (images * r[:, None]).sum(2) - a)


def _combined(a: Tensor, rows: Tensor) -> Tensor:
    return (a[:, None] @ rows)[:, 0]


def _directions(forward: Map, x: Tensor, values: Tensor, reach: Tensor) -> tuple[Tensor, ...]:
    """The residual, orthonormal directions and their images. Each aims at what the others leave."""
    with torch.enable_grad():
        xi = torch.zeros_like(x, requires_grad=True)
        y = forward(x + reach * xi)
    left = r = values - y.detach()
    directions, images = x[:, None][:, :0], r[:, None][:, :0]
    for _ in range(min(DIRECTIONS, r.shape[1])):
        if not len(rows := (left.square().mean(1) > 1).nonzero()[:, 0]):
            break
        (g,), d, image = torch.autograd.grad(y, xi, left, retain_graph=True), 0 * x, 0 * r
        g = g - _combined((directions * g[:, None]).sum(2), directions)
        d[rows] = torch.nn.functional.normalize(g[rows])
        image[rows] = (forward((x + PROBE * reach * d)[rows]) - y.detach()[rows]) / PROBE
        directions = torch.cat([directions, d[:, None]], 1)
        images = torch.cat([images, image[:, None]], 1)
        left = r - _combined(_least_squares(images, r), images)
    return r, directions, images


def _round(forward: Map, x: Tensor, values: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    """A step that does not help is refused. Each one corrects the images, by Broyden's update."""
    r, directions, images = _directions(forward, x, values, reach)
    a, trust = r.new_zeros(images.shape[:2]), r.new_ones(len(r), 1)
    for _ in range(STEPS):
        step = trust * _least_squares(images, r, a)
        tried = values - forward(x + reach * _combined(a + step, directions))
        surprise = (r - tried - _combined(step, images)) / step.square().sum(1, True).clamp(1e-30)
        images = images + step[..., None] * surprise[:, None]
        gain = r.square().sum(1) + a.square().sum(1) - tried.square().sum(1)
        better = (gain > (a + step).square().sum(1))[:, None]
        a, r = torch.where(better, a + step, a), torch.where(better, tried, r)
        trust = torch.where(better, (2 * trust).clamp(max=1), trust / 2)
    return x + reach * _combined(a, directions), r
