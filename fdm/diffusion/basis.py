"""Orthonormal bases of L2 on the unit cube, and maps between coefficients and any grid.

Coefficients are integrals against the basis, so they do not depend on the grid. Grids are
cell-centred. Each axis is transformed by one small matrix product.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from fdm.errors import require

KINDS = ("cosine", "sine", "fourier")

Ends = tuple[float, float]


def wavenumbers(kind: str, modes: int) -> Tensor:
    """Half-periods of each function on [0, 1]. Fourier is ordered 1, sin, cos, sin, cos, ..."""
    index = torch.arange(modes, dtype=torch.float64)
    if kind == "fourier":
        return 2 * torch.ceil(index / 2)
    return index + 1 if kind == "sine" else index


def functions(kind: str, modes: int, points: Tensor) -> Tensor:
    """The first `modes` functions at `points`: (point, mode), in float64."""
    k = wavenumbers(kind, modes)
    angle = math.pi * points.double().cpu()[:, None] * k
    odd = torch.arange(modes) % 2 == 1 if kind == "fourier" else torch.tensor(kind == "sine")
    return torch.where(k == 0, 1.0, math.sqrt(2) * torch.where(odd, angle.sin(), angle.cos()))


def centres(size: int) -> Tensor:
    return (torch.arange(size, dtype=torch.float64) + 0.5) / size


@lru_cache(maxsize=64)
def _matrix(
    kind: str,
    modes: int,
    size: int,
    ends: Ends | None,
    analysis: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    with torch.inference_mode(False):
        points = centres(size)
        if ends not in (None, (float(points[0]), float(points[-1]))):
            points = torch.linspace(*ends, size, dtype=torch.float64)  # type: ignore[misc]
        values = functions(kind, modes, points)
        if analysis:
            # The highest sine that a grid resolves has discrete norm 2, not 1. Modes past it alias.
            values = (values / values.square().sum(0)).T
            values[size:] = 0
        return values.to(device, dtype).contiguous()


def along_axes(x: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Apply one matrix to each of the last axes of `x`."""
    x = x @ matrices[-1].T
    for back, matrix in enumerate(reversed(matrices[:-1]), start=1):
        x = (matrix @ x.flatten(-back)).unflatten(-1, x.shape[-back:])
    return x


def corner(shape: Sequence[int]) -> tuple:
    """The index of the lowest `shape` modes."""
    return (..., *map(slice, shape))


def resize(coefficients: Tensor, modes: Sequence[int]) -> Tensor:
    """Drop high modes, or add them as zeros."""
    sizes = zip(reversed(modes), reversed(coefficients.shape), strict=False)
    return torch.nn.functional.pad(coefficients, [n for new, old in sizes for n in (0, new - old)])


def block_means(x: Tensor, grid: Sequence[int]) -> Tensor:
    """(n, channel, *cells) averaged onto another grid."""
    return getattr(torch.nn.functional, f"adaptive_avg_pool{len(grid)}d")(x, grid)


@dataclass(frozen=True)
class Basis:
    """A tensor product of one kind of function for each axis."""

    kinds: tuple[str, ...]

    def __post_init__(self) -> None:
        require(set(self.kinds) <= set(KINDS), f"the basis {self.kinds} is not among {KINDS}")

    def analyze(self, fields: Tensor, modes: Sequence[int] | None = None) -> Tensor:
        """(..., *grid) to (..., *modes). By default as many modes as cells, which loses nothing."""
        grid = fields.shape[-len(self.kinds) :]
        return self._transform(fields, modes or grid, grid, None, analysis=True)

    def synthesize(
        self,
        coefficients: Tensor,
        grid: Sequence[int] | None = None,
        ends: Sequence[Ends] | None = None,
    ) -> Tensor:
        """(..., *modes) to the series' values on (..., *grid).

        `ends` are each axis's first and last point, if those are not the centres of its cells.
        """
        modes = coefficients.shape[-len(self.kinds) :]
        return self._transform(coefficients, modes, grid or modes, ends, analysis=False)

    def evaluate(self, coefficients: Tensor, points: Tensor) -> Tensor:
        """(..., *modes) to the series' values at `points` (point, axis): (..., point)."""
        modes = coefficients.shape[-len(self.kinds) :]
        tables = [
            functions(kind, size, axis).to(coefficients).T
            for kind, size, axis in zip(self.kinds, modes, points.T, strict=True)
        ]
        values = coefficients @ tables.pop()
        while tables:
            values = (values * tables.pop()).sum(-2)
        return values

    def wavenumber(self, modes: Sequence[int]) -> Tensor:
        """|k| of each mode, in half-periods across the domain."""
        axes = [wavenumbers(kind, size) for kind, size in zip(self.kinds, modes, strict=True)]
        return torch.stack(torch.meshgrid(*axes, indexing="ij")).norm(dim=0)

    def _transform(
        self,
        x: Tensor,
        modes: Sequence[int],
        grid: Sequence[int],
        ends: Sequence[Ends | None] | None,
        analysis: bool,
    ) -> Tensor:
        axes = zip(self.kinds, modes, grid, ends or [None] * len(grid), strict=True)
        return along_axes(x, [_matrix(*axis, analysis, x.dtype, x.device) for axis in axes])
