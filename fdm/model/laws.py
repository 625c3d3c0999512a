"""The Gaussians that a model fits to its coefficients: the reference, and what goes beyond it."""

import math
from typing import Any

import torch
from torch import Tensor

from fdm.diffusion.basis import Basis, corner, resize
from fdm.diffusion.clusters import fit_clusters
from fdm.diffusion.correlations import EXAMPLES_PER_FACTOR, MAX_RANK, fit_correlations, is_shared
from fdm.diffusion.covariance import Covariance
from fdm.diffusion.mixture import fit_mixture
from fdm.diffusion.process import Process
from fdm.errors import require
from fdm.model.bands import choose_band, choose_stages, last_clock, smoothed, trimmed
from fdm.model.settings import Settings
from fdm.sampling.noise import seeded
from fdm.space.layout import Layout

FEW_EXAMPLES = 1024  # more teach the network their correlations, and may show clusters
LEADING = 192  # modes whose correlations a cluster has
OUTLIER = 2.5  # times the size of the ninth of ten examples


def principal_factors(x: Tensor, rank: int) -> Tensor:
    """(rank, feature) rows L with L^T L close to the covariance of the centred rows of x."""
    with seeded(0):
        _, values, vectors = torch.svd_lowrank(x, min(rank + 8, *x.shape), niter=4)
    return (vectors * values).T[:rank] / math.sqrt(len(x))


def _spectrum(
    settings: Settings, basis: Basis, power: Tensor, band: list[int], modes: list[int]
) -> Tensor:
    require(hasattr(settings.covariance, "spectrum"), "`covariance` needs a method spectrum")
    c, shape = settings.covariance.spectrum(basis, power, band, modes).float(), (len(power), *modes)
    require(
        c.shape == shape and c.sqrt().isfinite().all() and c[corner(band)].all(),
        f"`covariance` must give {shape} variances, all positive on the band",
    )
    return c


def _fit_gaussians(
    settings: Settings, layout: Layout, y: Tensor, c: Tensor, whole: bool
) -> dict[str, Tensor]:
    """What the first network corrects, if that is more than independent modes."""
    y = y[corner(c.shape[1:])]
    if len(y) > FEW_EXAMPLES:
        if not whole:  # a patch may lie anywhere, and clusters then do slightly worse than none
            return {}
        process = Process(c, gamma=settings.gamma, schedule=settings.schedule)
        return fit_clusters(y, process, trimmed(c, layout.kinds, ((LEADING // len(c), 0.0),)))
    if fit := fit_correlations((y - y.mean(0)).flatten(1)):
        return {"correlations": fit[0].view(-1, *c.shape), "rest": fit[1].view_as(c)}
    return {}


def fit_spectrum(
    settings: Settings, basis: Basis, x: Tensor, band: list[int], modes: list[int], staged: bool
) -> tuple[Tensor, dict[str, Any]]:
    """The whitened examples, and their statistics. If no stages suit them, the band may shrink."""
    mean = x.mean(0) if settings.center else torch.zeros_like(x[0])
    x -= mean
    power = x.square().mean(0)
    c = _spectrum(settings, basis, smoothed(power) if staged else power, band, modes)
    stages = choose_stages(c[corner(band)], basis.kinds, settings.gamma) if staged else []
    if staged and not stages:
        band = list(settings.band or choose_band(basis, x, False))
        c = _spectrum(settings, basis, power, band, modes)
    y = x[corner(band)] / c[corner(band)].sqrt()
    found: dict[str, Any] = {
        "mean": resize(mean, modes),
        "c": c,
        "data_variance": y.var(0, correction=0),
    }
    found["data_mean"] = y.mean(0)
    if stages:
        spread = smoothed(x.var(0, correction=0))[corner(band)] / c[corner(band)]
        found |= {"stages": stages, "data_variance": spread}
        found["tau_min"] = last_clock(c[corner(band)], settings.gamma)
    return y, found


def fit_structure(
    settings: Settings,
    layout: Layout,
    y: Tensor,
    c: Tensor,
    stages: list | None,
    *,
    start: bool,
    patches: bool,
) -> dict[str, Tensor]:
    """From distinct whitened examples: correlations or clusters, leading factors, and a `start`."""
    found: dict[str, Tensor] = {}
    sizes = (y - y.mean(0)).flatten(1).norm(dim=1)
    usual = y[sizes <= OUTLIER * sizes.quantile(0.9)]  # a few outliers would be the factors
    centred = (y - y.mean(0)).flatten(1)
    if settings.covariance == Covariance() and settings.center:
        first = c[corner(stages[0])] if stages else c
        found |= _fit_gaussians(settings, layout, usual, first, start and not patches)
    usual = (usual - usual.mean(0)).flatten(1)
    rank = max(1, min(MAX_RANK, len(usual) // EXAMPLES_PER_FACTOR, centred.shape[1]))
    root = c.sqrt().flatten()
    factors = principal_factors(usual * root, rank) / root * (len(y) >= EXAMPLES_PER_FACTOR)
    factors = factors * is_shared(factors * root, usual * root)
    found["factors"] = factors.view(-1, *y.shape[1:])
    if start:
        process = Process(c, gamma=settings.gamma, schedule=settings.schedule)
        lasting = centred * root * process.scales(process.tau_max)[0].flatten()
        lasting /= lasting.std()
        mixture = fit_mixture(y, lasting @ principal_factors(lasting, 8).T)
        found |= {f"start_{name}": value for name, value in vars(mixture).items()}
    return found
