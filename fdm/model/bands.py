"""Which modes the networks learn, and in which stages."""

import math

import numpy as np
import scipy
import torch
from torch import Tensor

from fdm.diffusion.basis import Basis, corner
from fdm.diffusion.process import EMERGED, FAINT
from fdm.diffusion.steering import working_size

STAGE = 4096  # cells that one network takes whole, if a cascade can take the rest
LADDER = ((1024, 0.999), (STAGE, 0.99), (16384, 0.0))  # above this size, keep this share
WHOLE = ((STAGE, 1 - 1e-6), (2**18, 0.0))
LOCAL = 2.0  # between the deviations of the tail's busy cells and its quiet ones
FLATNESS = 4.0  # a Gaussian's is 3
LATEST = 1.0  # the first stage must last until this clock, or it sees no structure emerge
SHORTEST = 2.0  # the factor of the clock that a stage must span
NEIGHBOURS, FIRST_SMOOTHED = 5, 16


def trimmed(variance: Tensor, kinds: tuple[str, ...], ladder: tuple = LADDER) -> list[int]:
    """Trim the outer slab with the least variance for as long as the `ladder` allows."""
    kept, band = variance.sum(0).double(), list(variance.shape[1:])
    total = float(kept.sum())
    while True:
        slabs = {axis: kept.select(axis, -1) for axis, size in enumerate(band) if size > 4}
        if not slabs:
            break
        axis = min(slabs, key=lambda axis: float(slabs[axis].mean()))
        smaller = kept.narrow(axis, 0, band[axis] - 1)
        share = float(smaller.sum()) / total
        if not any(kept.numel() > size and share >= least for size, least in ladder):
            break
        kept, band[axis] = smaller, band[axis] - 1
    return [  # a sine needs its cosine
        min(size | 1, full) if kind == "fourier" else size
        for size, full, kind in zip(band, variance.shape[1:], kinds, strict=True)
    ]


def choose_band(basis: Basis, x: Tensor, staged: bool) -> list[int]:
    """From coefficients (example, channel, *modes). A Gaussian must suit what is left out."""
    variance = x.var(0)
    band = trimmed(variance, basis.kinds)
    tail = x[:256] - x.mean(0)
    tail[corner(band)] = 0
    power = basis.synthesize(tail).square_()
    low, high = np.quantile(power.mean(0).numpy(), [0.25, 0.9])
    axes = (0, *range(2, x.ndim))
    if staged and (power.square().mean(axes) > FLATNESS * power.mean(axes) ** 2).any():
        return trimmed(variance, basis.kinds, WHOLE)
    # Independent modes above the band would spread a coast's detail over the sea.
    return trimmed(variance, basis.kinds, LADDER[1:]) if high > LOCAL**2 * low else band


def choose_stages(c: Tensor, kinds: tuple[str, ...], gamma: float) -> list[list[int]]:
    """The bands below that of `c`, coarsest first; none if its modes emerge too much alike."""

    def forgotten(band: list[int]) -> float:
        others = c / c.max()
        others[corner(band)] = 0
        return FAINT * float(others.max()) ** gamma

    def halved(band: list[int], axis: int) -> list[int]:
        size = working_size(band[axis]) // 2 - (kinds[axis] == "fourier")
        return [*band[:axis], size, *band[axis + 1 :]]

    bands, halvings = [list(c.shape[1:])], 0
    while math.prod(map(working_size, bands[-1])) > STAGE:
        longer = [axis for axis, size in enumerate(bands[-1]) if size > 8]
        bands.append(min((halved(bands[-1], axis) for axis in longer), key=forgotten))
        halvings += 1
    if not halvings or forgotten(bands[-1]) > LATEST:
        return []
    found = [bands[-1]]
    for band in reversed(bands[len(kinds) : -1 : len(kinds)]):
        found += [band] * (SHORTEST * forgotten(band) < forgotten(found[-1]))
    return found


def last_clock(c: Tensor, gamma: float) -> float:
    """Where the typical mode has emerged, however smooth the data."""
    return EMERGED * float(c.amax(0).median() / c.max()) ** gamma


def smoothed(power: Tensor) -> Tensor:
    """The noise of a measured spectrum would scatter each sharp feature over the whole domain."""
    for axis in range(1, power.ndim):
        even = torch.from_numpy(
            scipy.ndimage.convolve1d(power, np.full(NEIGHBOURS, 1 / NEIGHBOURS), axis)
        )
        fine = torch.arange(power.shape[axis]) >= FIRST_SMOOTHED
        power = torch.where(fine.view(-1, *[1] * (power.ndim - 1 - axis)), even, power)
    return power
