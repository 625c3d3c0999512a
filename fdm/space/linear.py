"""The best linear (Wiener) estimate of a field from its condition.

A stationary filter is diagonal in the basis. A gain that varies slowly in space, such as
illumination that fades with depth, couples neighbouring modes. So each mode is regressed on the
condition's modes in a cross around it.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

MAX_RADIUS = 8
EXAMPLES_PER_WEIGHT = 16
RIDGES = (1e-4, 1e-2, 0.1, 1.0, 10.0, 1e6)


def stencil_radius(examples: int, channels: int, axes: int) -> int:
    weights = examples / EXAMPLES_PER_WEIGHT / channels
    return int(min(MAX_RADIUS, max(0, (weights - 1) / (2 * axes))))


def _neighbours(x: Tensor, radius: int) -> Iterator[Tensor]:
    """Views of (batch, channel, *modes), shifted by up to `radius` along one axis at a time."""
    yield x
    for axis in range(2, x.ndim):
        padded = torch.nn.functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [radius, radius])
        for start in range(2 * radius + 1):
            if start != radius:
                yield padded.narrow(axis, start, x.shape[axis])


def apply_stencil(weights: Tensor, condition: Tensor) -> Tensor:
    """`weights` is (neighbour, channel, condition channel, *modes)."""
    radius = (len(weights) - 1) // (2 * (condition.ndim - 2))
    total = condition.new_zeros(len(condition), *weights.shape[1:])
    for weight, shifted in zip(weights, _neighbours(condition, radius), strict=True):
        total.addcmul_(weight, shifted[:, None])
    return total.sum(2)


def fit_stencil(target: Tensor, condition: Tensor, radius: int) -> Tensor:
    """Ridge regression of centred coefficients; generalised cross-validation picks each ridge."""
    count, _, *modes = target.shape
    views = list(_neighbours(condition, radius))
    features = len(views) * condition.shape[1]
    rows = max(1, 2**22 // (count * features * math.prod(modes[1:])))
    solved = []
    for start in range(0, modes[0], rows):
        x = torch.cat([view[:, :, start : start + rows] for view in views], 1)
        x = x.flatten(2).permute(2, 0, 1).double()
        y = target[:, :, start : start + rows].flatten(2).permute(2, 0, 1).double()
        norm = x.norm(dim=1, keepdim=True)
        norm = norm.clamp(min=1e-5 * math.sqrt(count))  # rounding error is no signal
        x = x / norm
        values, vectors = torch.linalg.eigh(x.mT @ x)
        values = values.clamp(min=0)[..., None]
        projected = vectors.mT @ (x.mT @ y)
        shrink = 1 / (values + torch.tensor(RIDGES).view(-1, 1, 1, 1))
        explained = (projected**2 * shrink * (2 - values * shrink)).sum(2)
        freedom = (1 - (values * shrink).sum(2) / count).clamp(min=1e-3)
        best = ((y.square().sum(1) - explained) / freedom**2).argmin(0)
        chosen = 1 / (values + torch.tensor(RIDGES)[best][:, None])
        solved.append(vectors @ (projected * chosen) / norm.mT)
    weights = torch.cat(solved).unflatten(1, (len(views), -1))  # mode, neighbour, input, output
    return weights.permute(1, 3, 2, 0).unflatten(-1, modes).float().contiguous()
