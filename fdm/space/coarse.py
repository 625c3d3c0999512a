"""Examples on coarser grids of the same domain. They stand in wherever fine modes do not count."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fdm.diffusion.basis import Basis, corner


def nearest(fields: Tensor, grid: Sequence[int]) -> Tensor:
    return torch.nn.functional.interpolate(fields, tuple(grid), mode="nearest-exact")


def coarse_coefficients(
    basis: Basis, standard: Callable[[Tensor], Tensor], fields: Tensor, grid: Sequence[int]
) -> Tensor:
    """As many as the fields have cells. `standard` gives normalised scores on the fine `grid`."""
    return basis.analyze(nearest(standard(nearest(fields, grid)), fields.shape[2:]))


def with_borrowed_detail(coarse: Tensor, fine: Tensor) -> Tensor:
    """Coefficients for statistics. A grid's upper half is aliased or damped, so it goes too."""
    mean, trusted = fine.mean(0), corner([(size + 1) // 2 for size in coarse.shape[2:]])
    found = (fine - mean)[torch.arange(len(coarse)) % len(fine)]
    signs = torch.randint(
        2, found.shape, generator=torch.Generator().manual_seed(0), dtype=fine.dtype
    )
    found = mean + found * (2 * signs - 1)  # so that no example is there twice
    found[trusted] = coarse[trusted]
    return found
