"""Distances between two sets of vectors, one vector in each row."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

DIRECTIONS = 256
PERMUTATIONS = 499


def project(x: Tensor, seed: int = 0) -> Tensor:
    """(row, direction): the rows along random unit directions, the same ones for a given width."""
    generator, total, norms = torch.Generator().manual_seed(seed), x.new_zeros(()), x.new_zeros(())
    for part in x.split(2**14, 1):
        directions = torch.randn(part.shape[1], DIRECTIONS, generator=generator).to(part)
        total, norms = total + part @ directions, norms + directions.square().sum(0)
    return total / norms.sqrt()


def wasserstein(a: Tensor, b: Tensor) -> float:
    """The root mean square over columns of the exact order-2 distance, for any two counts."""
    edges = torch.cat(
        [torch.arange(len(a) + 1) * len(b), torch.arange(len(b) + 1) * len(a)]
    ).unique()
    a, b = (torch.from_numpy(np.sort(x.numpy(force=True), 0)) for x in (a, b))  # torch's is slower
    gaps = a[edges[:-1] // len(b)] - b[edges[:-1] // len(a)]
    return float((edges.diff() * gaps.square().mean(1)).sum() / edges[-1]) ** 0.5


def sliced_wasserstein(a: Tensor, b: Tensor, seed: int = 0) -> float:
    return wasserstein(project(a, seed), project(b, seed))


def energy_terms(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's term of the unbiased energy distance. The two means add up to the distance.

    To first order the distance's error is that of the means of these independent terms.
    """
    cross = torch.cdist(a, b)
    inner = [torch.cdist(x, x).sum(1) / (len(x) - 1) for x in (a, b)]
    terms = 2 * (cross.mean(1) - inner[0]), 2 * (cross.mean(0) - inner[1])
    halves = [cross.mean() - one.mean() for one in inner]
    return terms[0] - halves[0], terms[1] - halves[1]


def energy_test(a: Tensor, b: Tensor) -> float:
    """The permutation p-value of the hypothesis that both sets have one law (Szekely and Rizzo)."""
    pooled, generator = torch.cat([a, b]), torch.Generator().manual_seed(0)
    signs = torch.cat([a.new_full((len(a),), 1 / len(a)), a.new_full((len(b),), -1 / len(b))])
    shuffles = [signs[torch.randperm(len(signs), generator=generator)] for _ in range(PERMUTATIONS)]
    weights = torch.stack([signs, *shuffles])
    statistics = -(weights @ torch.cdist(pooled, pooled) * weights).sum(1)
    return float((statistics >= statistics[0]).double().mean())


def nearest(queries: Tensor, chunks: Iterable[Tensor]) -> Tensor:
    """Each query's distance to the nearest row of any chunk."""
    best = queries.new_full((len(queries),), torch.inf)
    for chunk in chunks:
        best = torch.minimum(best, torch.cdist(queries, chunk).amin(1))
    return best
