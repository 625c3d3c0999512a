"""Give missing cells values, since a basis needs all of them. Fields are (n, channel, *grid)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fdm.diffusion.basis import Basis

SWEEPS = 4  # of Jacobi's method at each resolution
ITERATIONS = 16  # of conjugate gradients


class Gaps(NamedTuple):
    """`domain` (channel, *grid) is where any example has a value. They lack this `share` of it."""

    domain: np.ndarray | None
    share: float


def _pooled(x: Tensor, *arguments: object, **options: object) -> Tensor:
    return getattr(functional, f"avg_pool{x.ndim - 2}d")(x, *arguments, **options)


def smooth_fill(x: Tensor, known: Tensor) -> Tensor:
    """Continue the `known` cells nearly harmonically, from coarse to fine."""
    x, grid = torch.where(known, x, 0), x.shape[2:]
    if max(grid) == 1:
        return x
    halves = [min(2, size) for size in grid]
    total, weight = (_pooled(one, halves, ceil_mode=True) for one in (x, known.expand_as(x).to(x)))
    coarse = smooth_fill(total / weight.clamp(min=1e-6), weight > 0)
    mode = ("linear", "bilinear", "trilinear")[len(grid) - 1]
    guess = functional.interpolate(coarse, grid, mode=mode)
    for _ in range(SWEEPS):
        padded = functional.pad(torch.where(known, x, guess), [1, 1] * len(grid), "replicate")
        guess = _pooled(padded, 3, 1)
    return torch.where(known, x, guess)


def filled(x: Tensor) -> Tensor:
    """With its NaNs, if it has any, filled smoothly."""
    return x if (known := x.isfinite()).all() else smooth_fill(x, known)


def conditioned(
    basis: Basis,
    drawn: Tensor,
    x: Tensor,
    known: Tensor,
    variance: Tensor,
    iterations: int = ITERATIONS,
) -> Tensor:
    """A draw from a Gaussian with this `variance` in each mode, to one that has x's known cells.

    The correction d is x - drawn where that is known. Elsewhere it minimises d . d / variance.
    """
    gaps = ~known
    variance = variance.clamp(
        min=1e-7 * variance.amax(tuple(range(1 - x.ndim + 1, 0)), True) + 1e-30
    )
    variance = variance / variance.max()

    def filtered(v: Tensor, factor: Tensor) -> Tensor:
        return gaps * basis.synthesize(basis.analyze(v) * factor)

    change = smooth_fill(x - drawn, known)
    system, precondition = (partial(filtered, factor=one) for one in (1 / variance, variance))
    return drawn + change + conjugate_gradients(system, precondition, -system(change), iterations)


def conjugate_gradients(system: Callable, precondition: Callable, r: Tensor, count: int) -> Tensor:
    """Solve for each field and channel, in `count` iterations, so that no device waits."""

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(tuple(range(2, r.ndim)), keepdim=True)

    x, p, before = torch.zeros_like(r), torch.zeros_like(r), r.new_ones(())
    for _ in range(count):
        product = dot(r, s := precondition(r))
        p, before = torch.addcmul(s, (product / before).nan_to_num(0, 0, 0), p), product
        length = (product / dot(p, image := system(p))).nan_to_num(0, 0, 0)
        x, r = torch.addcmul(x, length, p), torch.addcmul(r, length, image, value=-1)
    return x
