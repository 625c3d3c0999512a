"""Gaussians with the data's leading correlations, whose exact steering the network corrects.

Each has the covariance S = diag(rest) + L^T L. With a = (u S u + sig^2)^-1 (z - u mean), which
Woodbury's identity gives, and averaged with the probability of each Gaussian given z,

    xhat = mean + S u a        F = sig (xhat - u a)
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fdm.diffusion.basis import corner, resize
from fdm.diffusion.instant import Instant

MAX_RANK, EXAMPLES_PER_FACTOR = 64, 8  # so that the factors span no training example
FOLDS = 8
WORTH = 0.3  # of the variance that a random subspace would leave, on unseen examples
LEAST_REST = 0.02
NEGLIGIBLE = 1e-12  # a probability; smaller numbers only slow the CPU down


class Gaussians(nn.Module):
    """`centres` are (Gaussian, channel, *band). Each has as many rows L of `correlations`, which
    may cover the lowest modes only."""

    shares: Tensor
    centres: Tensor
    factors: Tensor
    rest: Tensor

    def __init__(self, shares: Tensor, centres: Tensor, correlations: Tensor, rest: Tensor) -> None:
        super().__init__()
        self.low = correlations.shape[1:]
        factors = correlations.reshape(len(shares), -1, self.low.numel())
        buffers = {"shares": shares, "centres": centres, "factors": factors, "rest": rest}
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)

    def draw(self, uniform: Tensor, normal: Callable[[Sequence[int]], Tensor]) -> Tensor:
        chosen = torch.bucketize(uniform.to(self.shares), self.shares.cumsum(0)[:-1])
        shared = (normal([1, self.factors.shape[1]]) @ self.factors[chosen]).view(-1, *self.low)
        own = self.rest.sqrt() * normal(self.rest.shape)
        return self.centres[chosen] + own + resize(shared, self.rest.shape)

    def forward(self, z: Tensor, now: Instant) -> tuple[Tensor, Tensor]:
        """F and xhat."""
        total = torch.addcmul(now.noise, now.signal, self.rest)
        pull, precision, factors = now.u / total, now.signal / total, self.factors
        evidence, low = pull * z, corner(self.low)
        own, centres = precision[low].flatten(1), self.centres.flatten(1)
        count, rank = factors.shape[:2]
        if len(own) > rank:  # the cheaper order of the same products
            inner = (factors[:, None] * factors[:, :, None]).flatten(0, 2) @ own.T
            inner = inner.view(count, -1, len(own)).mT
        else:
            inner = (factors[:, None] * own[:, None]).flatten(1, 2) @ factors.mT
        inner = inner.reshape(count, -1, rank, rank) + torch.eye(rank, device=z.device)
        root = torch.linalg.cholesky_ex(inner)[0]  # (Gaussian, clock, rank, rank)
        seen = evidence[low].flatten(1) @ factors.mT  # (Gaussian, example, rank)
        seen = seen - own @ (factors * self.centres[low].flatten(1)[:, None]).mT
        right = seen.mT[:, None] if len(own) == 1 else seen[..., None]
        hidden = torch.cholesky_solve(right, root).mT.reshape(seen.shape)
        volume = root.diagonal(dim1=2, dim2=3).log().sum(2)
        logits = evidence.flatten(1) @ centres.T - precision.flatten(1) @ centres.T.square() / 2
        p = (logits + ((hidden * seen).sum(2) / 2 - volume).T + self.shares.log()).softmax(1)
        p = torch.where(p > NEGLIGIBLE, p, 0)
        shared = (p.T[..., None] * hidden).transpose(0, 1).flatten(1) @ factors.flatten(0, 1)
        mean = (p @ centres).view_as(z) + resize(shared.view(-1, *self.low), z.shape[2:])
        ua = torch.addcmul(evidence, precision, mean, value=-1)
        estimate = torch.addcmul(mean, self.rest, ua)
        return now.sig * (estimate - ua), estimate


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
    if rank < 2:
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
