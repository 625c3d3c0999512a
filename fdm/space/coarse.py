"""Examples on coarser grids of the same domain. They stand in wherever fine modes do not count."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fdm.diffusion.basis import Basis, block_means, corner
from fdm.errors import require

BIAS = 0.1  # deviations


def nearest(fields: Tensor, grid: Sequence[int]) -> Tensor:
    return torch.nn.functional.interpolate(fields, tuple(grid), mode="nearest-exact")


def coarse_coefficients(
    basis: Basis, standard: Callable[[Tensor], Tensor], fields: Tensor, grid: Sequence[int]
) -> Tensor:
    """As many as the fields have cells. `standard` gives normalised scores on the fine `grid`."""
    return basis.analyze(nearest(standard(nearest(fields, grid)), fields.shape[2:]))


def require_alike(standard: Callable[[Tensor], Tensor], fine: Tensor, coarse: Tensor) -> None:
    """The score of a mean is not the mean of the scores, so bounded data needs point values.

    Examples differ in level, so their mean scores are compared at the same mean value.
    """

    def levels(x: Tensor) -> list[Tensor]:
        scores = standard(nearest(x, fine.shape[2:]))
        return [one.flatten(2).nanmean(2).double() for one in (x, scores)]

    found = [levels(x) for x in (fine, block_means(fine, coarse.shape[2:]), coarse)]
    value, score = (one - one.mean(0) for one in found[0])
    slope = ((value * score).sum(0) / value.square().sum(0)).nan_to_num()
    points, means, given = ((score - slope * value).mean(0) for value, score in found)
    nearer = (given - means).abs() < (given - points).abs()
    require(
        not (nearer & ((means - points).abs() > BIAS)).any(),
        f"the examples on the grid {list(coarse.shape[2:])} look like means over cells, which "
        "would distort the data's bounds or categories; give point values, or set `bounds=[]`",
    )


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
