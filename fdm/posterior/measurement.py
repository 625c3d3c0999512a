"""A whitened measurement b = B x + N(0, I), and solves with I + B K B^T."""

from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor

from fdm.posterior.operators import Map, adjoint

DENSE_VALUES = 1024  # up to this many values, B is stored and systems are factorised
DENSE_ENTRIES = 2**24
LEADING = 1024  # modes that the preconditioner of larger systems treats exactly
CHUNK = 2**21
TOLERANCE, MAX_ITERATIONS = 1e-3, 500


class Measurement:
    """`forward` maps (n, size) to rows `like` the values, in float64."""

    def __init__(self, forward: Map, size: int, like: Tensor) -> None:
        self.forward, self.count, self.blank = forward, len(like), like.new_zeros(size)
        self.rows = max(1, CHUNK // max(size, self.count))
        self._adjoint = lru_cache(maxsize=1)(partial(adjoint, forward, self.blank))
        self.matrix: Tensor | None = None
        if self.count <= 16 or (self.count <= DENSE_VALUES and self.count * size <= DENSE_ENTRIES):
            self.matrix = self.transpose(torch.eye(self.count).to(like))
            self._adjoint.cache_clear()

    def __call__(self, x: Tensor) -> Tensor:
        if self.matrix is not None:
            return x @ self.matrix.T
        return torch.cat([self.forward(part) for part in x.split(self.rows)])

    def transpose(self, v: Tensor) -> Tensor:
        if self.matrix is not None:
            return v @ self.matrix
        return torch.cat([self._adjoint(len(part))(part) for part in v.split(self.rows)])

    def probes(self, count: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randn(count, self.count, generator=generator).to(self.blank)

    def largest_eigenvalue(self, diagonal: Tensor) -> float:
        """Of B diag(diagonal) B^T, by power iteration unless it is small."""
        if self.matrix is not None and self.count <= 64:
            return float(torch.linalg.eigvalsh(self.covariance(diagonal))[-1]) - 1
        v = self.probes(1)
        for _ in range(30):
            v = self(diagonal * self.transpose(v / v.norm().clamp(min=1e-300)))
        return float(v.norm())

    def covariance(self, diagonal: Tensor, factors: Tensor | None = None) -> Tensor:
        """I + B K B^T as a matrix, with K = diag(diagonal) + factors^T factors."""
        assert self.matrix is not None
        total = (self.matrix * diagonal) @ self.matrix.T
        total.diagonal().add_(1)
        return total if factors is None else total + (seen := self(factors)).T @ seen

    def solver(self, diagonal: Tensor, factors: Tensor | None = None) -> Map:
        """r to (I + B K B^T)^-1 r."""
        if self.matrix is not None:
            root = torch.linalg.cholesky(self.covariance(diagonal, factors))
            return lambda r: torch.cholesky_solve(r.T, root).T
        low = self.blank[None] if factors is None else factors

        def system(v: Tensor) -> Tensor:
            g = self.transpose(v)
            return v + self(diagonal * g + g @ low.T @ low)

        strength, top, gram = self._leading
        rest = (strength * (diagonal + low.square().sum(0))).index_fill(0, top, 0)
        level = 1 + rest.max() / 2
        own, shared = diagonal[top], low[:, top]

        def block(g: Tensor) -> Tensor:
            return own * g + g @ shared.T @ shared

        core = block(gram)
        core.diagonal().add_(level)
        factorised = torch.linalg.lu_factor(core.T)

        def precondition(r: Tensor) -> Tensor:
            x = self.blank.new_zeros(len(r), len(self.blank))
            x[:, top] = torch.linalg.lu_solve(*factorised, block(self.transpose(r)[:, top]).T).T
            return (r - self(x)) / level

        return lambda r: conjugate_gradients(system, precondition, r)

    @cached_property
    def _leading(self) -> tuple[Tensor, Tensor, Tensor]:
        """An estimate of diag(B^T B), the modes where it is largest, and B^T B among them."""
        strength = self.transpose(self.probes(16)).square().mean(0)
        top = strength.topk(min(LEADING, len(strength))).indices
        gram = []
        for part in top.split(self.rows):
            units = self.blank.new_zeros(len(part), len(strength)).scatter_(1, part[:, None], 1)
            gram.append(self.transpose(self(units))[:, top])
        return strength, top, torch.cat(gram)


def conjugate_gradients(system: Map, precondition: Map, right: Tensor) -> Tensor:
    """Solve each row on its own, so that no row depends on the others in its batch."""
    solution, residual = torch.zeros_like(right), right.clone()
    direction, previous = torch.zeros_like(right), right.new_ones(len(right), 1)
    # The right side is in units of the noise, and a residual must also be small beside that.
    goal = TOLERANCE * right.norm(dim=1).clamp(max=30 * right.shape[1] ** 0.5)
    for _ in range(MAX_ITERATIONS):
        active = (residual.norm(dim=1) > goal).nonzero()[:, 0]
        if not len(active):
            break
        r = residual[active]
        s = precondition(r)
        product = (r * s).sum(1, keepdim=True)
        p = s + product / previous[active] * direction[active]
        image = system(p)
        length = product / (p * image).sum(1, keepdim=True)
        solution[active] += length * p
        residual[active], direction[active], previous[active] = r - length * image, p, product
    return solution
