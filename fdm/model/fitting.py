"""Everything that a model takes from its training split before training."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from scipy.ndimage import uniform_filter
from torch import Tensor

from fdm.diffusion.basis import Basis, corner, resize
from fdm.diffusion.mixture import fit_mixture
from fdm.diffusion.process import Process
from fdm.errors import require
from fdm.model.settings import Settings
from fdm.resources import require_memory
from fdm.sampling.noise import seeded
from fdm.space.layout import MAX_AXIS, Layout, Stack, spread_out
from fdm.space.linear import apply_stencil, fit_stencil, stencil_radius
from fdm.space.space import normalize
from fdm.space.statistics import Statistics

MAX_VALUES = 2**24  # statistics use a subset of about this size
MIN_EXAMPLES, MAX_EXAMPLES = 256, 16384
MAX_RANK = 64
EXAMPLES_PER_FACTOR = 8  # so that the factors span no training example
BAND_LADDER = ((1024, 0.999), (4096, 0.99), (16384, 0.0))  # above this size, keep this share


def examples_needed(size: int) -> int:
    return min(max(MAX_VALUES // size, MIN_EXAMPLES), MAX_EXAMPLES)


def choose_band(variance: Tensor, kinds: tuple[str, ...]) -> list[int]:
    """Trim the outer slab with the least variance for as long as BAND_LADDER allows."""
    total, band = float(variance.sum()), list(variance.shape[1:])
    kept = variance.sum(0).double()
    while True:
        slabs = {axis: kept.select(axis, -1) for axis, size in enumerate(band) if size > 4}
        axis = min(slabs, key=lambda axis: float(slabs[axis].mean()), default=0)
        smaller = kept.narrow(axis, 0, band[axis] - 1)
        share = float(smaller.sum()) / total
        if not any(kept.numel() > size and share >= least for size, least in BAND_LADDER):
            break
        kept, band[axis] = smaller, band[axis] - 1
    return [  # a sine needs its cosine
        min(size | 1, full) if kind == "fourier" else size
        for size, full, kind in zip(band, variance.shape[1:], kinds, strict=True)
    ]


def _chunks(stack: Stack, indices: np.ndarray, size: int) -> Iterator[Tensor]:
    for part in np.array_split(indices, min(len(indices), math.ceil(len(indices) * size / 2**20))):
        yield torch.from_numpy(stack[part]).double()


def _moments(stack: Stack, indices: np.ndarray, size: int) -> tuple[Tensor, Tensor]:
    """Each channel's mean, and the mean square about it at each cell."""
    first = torch.from_numpy(stack[indices[:1]]).double()[0]
    axes = tuple(range(1, first.ndim))
    anchor = first[corner([1] * len(axes))]  # makes a constant channel's variance exactly 0
    shifted = sum((chunk - anchor).sum(0) for chunk in _chunks(stack, indices, size))
    offset = anchor + torch.as_tensor(shifted).mean(axes, keepdim=True) / len(indices)
    square = sum((chunk - offset).square().sum(0) for chunk in _chunks(stack, indices, size))
    return offset, torch.as_tensor(square) / len(indices)


def _channel_scale(square: Tensor) -> Tensor:
    return square.mean(tuple(range(1, square.ndim)), keepdim=True).sqrt()


def principal_factors(x: Tensor, rank: int) -> Tensor:
    """(rank, feature) rows L with L^T L close to the covariance of the centred rows of x."""
    with seeded(0):
        _, values, vectors = torch.svd_lowrank(x, min(rank + 8, *x.shape), niter=4)
    return (vectors * values).T[:rank] / math.sqrt(len(x))


def fit_statistics(
    settings: Settings,
    layout: Layout,
    fields: Stack,
    conditions: Stack | None = None,
    scale: float | None = None,
) -> Statistics:
    """Units, spectrum, band, linear estimate and start. `scale` fixes the units instead."""
    basis, grid = Basis(layout.kinds), layout.grid
    modes = list(settings.modes or grid)
    for name, sizes, low, high in [
        ("band", settings.band or grid, [1] * len(grid), grid),
        ("modes", modes, grid, [MAX_AXIS] * len(grid)),
    ]:
        require(
            len(sizes) == len(grid) and np.all(np.clip(sizes, low, high) == sizes),
            f"`{name}` is {list(sizes)}; it must lie between {list(low)} and {list(high)}",
        )
    indices = spread_out(len(fields), examples_needed(layout.size))
    need = 16 * len(indices) * layout.size + 64 * layout.channels * math.prod(modes)
    require_memory(need, f"a model on the grid {list(grid)}", "cut patches with `patch`")

    def coefficients(stack: Stack, offset: Tensor, scale: Tensor) -> Tensor:
        chunks = _chunks(stack, indices, layout.size)
        return torch.cat([basis.analyze(normalize(one, offset, scale), grid) for one in chunks])

    offset, square = _moments(fields, indices, layout.size)
    found = {"offset": offset, "scale": _channel_scale(square)}
    if scale is not None:
        found = {"offset": torch.zeros_like(offset), "scale": torch.full_like(offset, scale)}
    x = coefficients(fields, found["offset"], found["scale"])
    variance = x.var(0)
    require(variance.sum() > 0, "all training examples are equal, so there is nothing to learn")
    band = list(settings.band or choose_band(variance, layout.kinds))
    found["band_share"] = variance[corner(band)].sum() / variance.sum()

    if conditions is not None:
        # A gain for each cell: migrated images, for one, fade a hundredfold with depth.
        offset, square = _moments(conditions, indices, layout.size)
        smooth = torch.from_numpy(uniform_filter(square, 5, axes=range(1, square.ndim)))
        gain = torch.maximum(smooth.clamp(min=0).sqrt(), 1e-3 * _channel_scale(square))
        found |= {"condition_offset": offset, "condition_scale": gain}
        if settings.linear:
            given = coefficients(conditions, offset, gain)
            radius = stencil_radius(len(x), given.shape[1], len(grid))
            found["stencil"] = fit_stencil(x - x.mean(0), given - given.mean(0), radius)
            x -= apply_stencil(found["stencil"], given)

    mean = x.mean(0) if settings.center else torch.zeros_like(x[0])
    x -= mean
    require(hasattr(settings.covariance, "spectrum"), "`covariance` needs a method spectrum")
    c = settings.covariance.spectrum(basis, x.square().mean(0), band, modes).float()
    require(
        c.shape == (layout.channels, *modes)
        and c.sqrt().isfinite().all()
        and c[corner(band)].all(),
        f"`covariance` must give {(layout.channels, *modes)} variances, all positive on the band",
    )
    y = x[corner(band)] / c[corner(band)].sqrt()
    found |= {"mean": resize(mean, modes), "c": c, "data_variance": y.var(0, correction=0)}
    found["data_mean"] = y.mean(0)

    centred = (y - y.mean(0)).flatten(1)
    rank = max(1, min(MAX_RANK, len(y) // EXAMPLES_PER_FACTOR, centred.shape[1]))
    root = c[corner(band)].sqrt().flatten()
    factors = principal_factors(centred * root, rank) / root * (len(y) >= EXAMPLES_PER_FACTOR)
    found["factors"] = factors.view(-1, *y.shape[1:])
    if conditions is None:
        process = Process(c[corner(band)], gamma=settings.gamma, schedule=settings.schedule)
        lasting = centred * root * process.scales(process.tau_max)[0].flatten()
        lasting /= lasting.std()
        start = fit_mixture(y, lasting @ principal_factors(lasting, 8).T)
        found |= {f"start_{name}": value for name, value in vars(start).items()}
    return Statistics(**{name: value.contiguous() for name, value in found.items()})
