"""Fit a mixture of Gaussians with leading correlations, for data that falls into kinds.

A small network learns slowly which whole shapes occur, and how often. This tells it from the start.
"""

import warnings
from collections.abc import Sequence

import scipy
import torch
from torch import Tensor

from fdm.diffusion.basis import corner
from fdm.diffusion.correlations import EXAMPLES_PER_FACTOR, LEAST_REST, Gaussians, is_shared
from fdm.diffusion.instant import Instant
from fdm.diffusion.process import Process

MAX_CLUSTERS, MAX_RANK = 48, 12
USUAL, FEWEST = 96, 64  # members of a cluster, whose mean must not give one of them away
HELD_OUT, CLOCKS = 512, 6
WORTH = 0.9  # of one Gaussian's loss, on examples that neither was fitted to


def _labels(features: Tensor, count: int) -> Tensor:
    """k-means. The smallest cluster is shared out among the others until none is too small."""
    with warnings.catch_warnings(action="ignore"):  # an empty cluster goes below
        centres = torch.from_numpy(
            scipy.cluster.vq.kmeans2(features.numpy(), count, 20, minit="points", rng=0)[0]
        )
    while True:
        labels = torch.cdist(features, centres).argmin(1)
        sizes = labels.bincount(minlength=len(centres))
        if sizes.min() >= FEWEST or len(centres) == 1:
            return labels
        centres = centres[torch.arange(len(centres)) != sizes.argmin()]


def _fitted(y: Tensor, c: Tensor, low: tuple, count: int, rank: int) -> dict[str, Tensor]:
    """Clusters are found halfway between white modes and the data's own colour."""
    labels = _labels((y[low] * (c[low] / c.max()) ** 0.25).flatten(1), count)
    sizes = labels.bincount().view(-1, *[1] * c.ndim)
    centres = y.new_zeros(len(sizes), *c.shape).index_add_(0, labels, y) / sizes
    within = (y - centres[labels]).square().sum(0) / (len(y) - len(sizes)) + LEAST_REST**2
    between, mean = (y.var(0) - within).clamp(min=0), y.mean(0)
    rest, unit = within.clone(), within[low].sqrt() * (c.max() / c[low]) ** 0.125
    factors = y.new_zeros(len(sizes), rank, unit.numel())
    for k, target in enumerate(factors):
        rows = ((y[low][labels == k] - centres[k][low]) / unit).flatten(1)
        _, values, vectors = torch.linalg.svd(rows / len(rows) ** 0.5, full_matrices=False)
        kept = min(rank, len(rows) // EXAMPLES_PER_FACTOR, len(values) // 2)
        found = (values[:kept, None] ** 2 - values[kept:].square().mean()).sqrt() * vectors[:kept]
        target[:kept] = found * is_shared(found, rows) * unit.flatten()
        rest[low] -= len(rows) / len(y) * target.square().sum(0).view_as(unit)
    rest[low] /= (1 - min(rank * len(sizes) / len(y), 1 / EXAMPLES_PER_FACTOR)) ** 2  # if unseen
    return {
        "shares": sizes.flatten() / len(y),
        "centres": mean + (centres - mean) * between / (between + within / sizes),  # less its noise
        "correlations": factors.view(-1, *unit.shape),
        "rest": rest.clamp(min=LEAST_REST),
    }


def fit_clusters(y: Tensor, process: Process, band: Sequence[int]) -> dict[str, Tensor]:
    """The arguments of `Gaussians`, with factors on `band`; none unless they beat one Gaussian."""
    low, count = corner(band), min(MAX_CLUSTERS, len(y) // USUAL)
    c, (fitted, held_out) = process.c[low], y[low].tensor_split([-min(HELD_OUT, len(y) // 4)])
    eps = torch.randn(held_out.shape, generator=torch.Generator().manual_seed(0))
    part, ends = Process(c, gamma=process.gamma, schedule=process.schedule), process.forgets(band)

    def loss(count: int, rank: int) -> float:
        gaussians, total = Gaussians(**_fitted(fitted, c, low, count, rank)), 0.0
        for share in torch.linspace(0, 1, CLOCKS):
            z, target = (now := Instant(part, min(ends, 0.1) ** share[None])).bridge(held_out, eps)
            total += float(now.loss(gaussians(z, now)[0] - target).mean())
        return total

    if not loss(count, MAX_RANK) < WORTH * loss(1, max(1, c.numel() // 2)):
        return {}
    return _fitted(y, process.c, low, count, MAX_RANK)
