"""A Gaussian with the data's leading correlations, for a network that has few examples.

Its covariance is S = diag(rest) + L^T L. With a = (u S u + sig^2)^-1 (z - u mean), by Woodbury,

    xhat = mean + S u a        F = sig (xhat - u a)
"""

import torch
from torch import Tensor

from fdm.diffusion.process import Process

MAX_RANK, EXAMPLES_PER_FACTOR = 64, 8  # so that the factors span no training example
MAX_EXAMPLES = 1024  # more teach the network better than this would
FOLDS = 8
WORTH = 0.3  # of the variance that a random subspace would leave, on unseen examples
LEAST_REST = 0.02


def correlated_steering(
    process: Process, factors: Tensor, rest: Tensor, z: Tensor, tau: Tensor
) -> tuple[Tensor, Tensor]:
    """F and xhat. `tau` holds one clock for each example, or one for all."""
    u, sig = (scale.flatten(1) for scale in process.scales(tau))
    low, own, mean = factors.flatten(1), rest.flatten(), process.mean.flatten()
    total = u**2 * own + sig**2
    a = (z.flatten(1) - u * mean) / total
    inner = (low * (u**2 / total)[:, None]) @ low.T + torch.eye(len(low), device=z.device)
    seen = (u * a) @ low.T
    right = seen.T[None] if len(inner) == 1 else seen[..., None]
    shared = torch.linalg.solve_ex(inner, right)[0].mT.reshape(seen.shape) @ low
    a = a - u * shared / total
    estimate = mean + own * u * a + shared
    return (sig * (estimate - u * a)).view_as(z), estimate.view_as(z)


def is_shared(factors: Tensor, rows: Tensor) -> Tensor:
    """(factor, 1): false for one that is mostly a single example, as an outlier's is."""
    power = (factors @ rows.T).square()
    return power.amax(1, True) < 0.5 * power.sum(1, True)


def fit_correlations(y: Tensor) -> tuple[Tensor, Tensor] | None:
    """L and rest from centred (example, mode), unless they would explain too little.

    `rest` is what the factors leave of examples that they were not fitted to. Those are blocks, so
    that neighbours in a series do not vouch for each other.
    """
    rank = min(MAX_RANK, len(y) // EXAMPLES_PER_FACTOR, y.shape[1] // 4)
    if rank < 2 or len(y) > MAX_EXAMPLES:
        return None
    gram, left = (y @ y.T).double(), []

    def directions(rows: Tensor) -> tuple[Tensor, Tensor]:
        values, vectors = torch.linalg.eigh(gram[rows][:, rows])
        roots = values[-rank:].clamp(min=1e-6 * float(values[-1])).sqrt().to(y)
        return vectors[:, -rank:].T.to(y) @ y[rows] / roots[:, None], roots / len(rows) ** 0.5

    everything = torch.arange(len(y))
    for block in everything.tensor_split(FOLDS):
        found = directions(everything[~torch.isin(everything, block)])[0]
        left.append(y[block] - y[block] @ found.T @ found)
    rest, variance = torch.cat(left).square().mean(0), y.square().mean(0)
    if rest.sum() >= (1 - WORTH) * (1 - rank / y.shape[1]) * variance.sum():
        return None
    found, sizes = directions(everything)
    return sizes[:, None] * found * is_shared(found, y), rest.clamp(min=LEAST_REST)
