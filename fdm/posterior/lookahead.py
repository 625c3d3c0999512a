"""The law of the values given a noisy state, as a Gaussian: b | z ~ N(predicted(z), I + V)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from fdm.posterior.operators import Map

SHARES = (1.0, 0.6, 0.3, 0.1, 0.03, 0.01, 0.001)  # of a structured covariance in a measured one
EVIDENCE = 2.0  # standard errors by which a smaller share must fit better than the whole

Fit = TypeVar("Fit")


@dataclass(frozen=True)
class Lookahead:
    predicted: Callable[[Tensor, Tensor], Tensor]  # of z and xhat; autograd can follow it
    solve: Map  # r to (I + V)^-1 r


def best_share(errors: Tensor, covariance: Callable[[Tensor, float], tuple[Map, Tensor]]) -> float:
    """The share under which errors that were held out, plus unit noise, are most likely.

    `covariance(errors, share)` gives the solver of I + V and its log determinant.
    """
    fitted, held_out = errors.tensor_split([3 * len(errors) // 4])
    generator = torch.Generator().manual_seed(0)
    held_out = held_out + torch.randn(held_out.shape, generator=generator).to(errors)

    def surprises(shares: Iterable[float]) -> Iterable[Tensor]:
        for solve, log_determinant in (covariance(fitted, share) for share in shares):
            yield (held_out * solve(held_out)).sum(1) + log_determinant

    whole, *others = surprises(SHARES)
    # Medians, because a few large errors would otherwise widen the covariance for all.
    gains = torch.stack([whole - other for other in others])
    best = int(gains.median(1).values.argmax())
    return SHARES[1 + best] if gains[best].sign().sum() > EVIDENCE * len(whole) ** 0.5 else 1.0


def shrunk(errors: Tensor, share: float) -> tuple[Map, Tensor]:
    """V = share diag(S) + (1 - share) S for the errors' scatter S."""
    diagonal = 1 + share * errors.square().mean(0)
    return low_rank(diagonal, errors * ((1 - share) / len(errors)) ** 0.5)


def low_rank(diagonal: Tensor, factors: Tensor) -> tuple[Map, Tensor]:
    """The solver and log determinant of diag(diagonal) + factors^T factors, after Woodbury."""
    scaled = factors / diagonal
    root = torch.linalg.cholesky(torch.eye(len(factors)).to(factors) + scaled @ factors.T)

    def solve(r: Tensor) -> Tensor:
        return r / diagonal - torch.cholesky_solve(scaled @ r.T, root).T @ scaled

    return solve, diagonal.log().sum() + 2 * root.diagonal().log().sum()


def measured(forward: Map, errors: Tensor) -> Lookahead:
    """Mean G(xhat) + m and covariance V, where m and V are those of `errors` = G(x) - G(xhat).

    It needs no linearity, and includes the network's own error.
    """
    mean = errors.mean(0)
    solve = shrunk(errors - mean, best_share(errors - mean, shrunk))[0]
    return Lookahead(lambda z, xhat: forward(xhat) + mean, solve)
