"""Everything that a model takes from its training split before training."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from fdm.diffusion.basis import Basis, corner
from fdm.errors import require
from fdm.model.bands import STAGE, choose_band
from fdm.model.cells import channel_scale, fit_cells, moments
from fdm.model.laws import fit_spectrum, fit_structure
from fdm.model.settings import Settings
from fdm.resources import require_memory
from fdm.sampling.noise import seeded
from fdm.space import numbers
from fdm.space.coarse import coarse_coefficients, require_alike, with_borrowed_detail
from fdm.space.familiar import fit_familiar
from fdm.space.gaps import Gaps, conditioned, smooth_fill
from fdm.space.layout import MAX_AXIS, Layout, Stack, spread_out
from fdm.space.linear import apply_stencil, fit_stencil, stencil_radius
from fdm.space.marginal import Marginal
from fdm.space.space import by_channel, normalize
from fdm.space.statistics import Statistics
from fdm.space.trends import fit_trends

MAX_VALUES = 2**24  # statistics use a subset of about this size
MIN_EXAMPLES, MAX_EXAMPLES = 256, 16384
# What a solve leaves unsolved is taken for detail, and the next round would keep it.
GAUSSIAN_ROUNDS, GAUSSIAN_ITERATIONS = 10, 64
FEW_CASES = 64  # independent ones in a series
PRIOR_EXAMPLES = 2.0  # the ridge of a regression on numbers and labels


def examples_needed(size: int) -> int:
    return min(max(MAX_VALUES // size, MIN_EXAMPLES), MAX_EXAMPLES)


def _without_rare_labels(indices: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The mean of a label with few members would give them away."""
    common = np.ones(len(table), bool)
    for column in table.T:
        if "labels" in numbers.describe_column(column, "", None):
            _, label, counts = np.unique(column, return_inverse=True, return_counts=True)
            common &= counts[label] >= numbers.MIN_MEMBERS
    return indices[common] if 2 * common.sum() > len(table) else indices


def _gathered(stack: Stack, indices: np.ndarray, size: int) -> Tensor:
    parts = np.array_split(indices, min(len(indices), math.ceil(len(indices) * size / 2**20)))
    whole = torch.empty(len(indices), *stack[indices[:1]].shape[1:], dtype=torch.float64)
    for target, part in zip(whole.split([*map(len, parts)]), parts, strict=True):
        target.copy_(torch.from_numpy(stack[part]))
    return whole


def _distinct(values: Tensor) -> np.ndarray:
    marks = [hash(one.numpy().tobytes()) for one in values]
    return np.sort(np.unique(marks, return_index=True)[1])


def _with_gaps_drawn(basis: Basis, x: Tensor, known: Tensor) -> Tensor:
    """Expectation-maximisation for a Gaussian with independent modes. x starts smoothly filled."""
    few = spread_out(len(x), max(MIN_EXAMPLES, MAX_VALUES // 16 // x[0].numel()))

    def drawn(x: Tensor, known: Tensor, like: Tensor) -> Tensor:
        coefficients = basis.analyze(like)
        mean, variance = coefficients.mean(0), coefficients.var(0)
        for part, seen in zip(x.split(64), known.split(64), strict=True):
            free = basis.synthesize(mean + variance.sqrt() * torch.randn_like(part))
            part.copy_(conditioned(basis, free, part, seen, variance, GAUSSIAN_ITERATIONS))
        return x

    with seeded(0):
        some = x[few]
        for _ in range(GAUSSIAN_ROUNDS):
            some = drawn(some, known[few], some)
        return drawn(x, known, some)


def _fit_condition(
    settings: Settings, basis: Basis, x: Tensor, given: Tensor, layout: Layout | None
) -> dict[str, Any]:
    """Its statistics. The best linear estimate is taken off x."""
    # A gain for each cell: migrated images, for one, fade a hundredfold with depth.
    offset, square = moments(given)
    inside, least, square = square.isfinite(), 1e-3 * channel_scale(square), square.nan_to_num()
    smooth = torch.from_numpy(scipy.ndimage.uniform_filter(square, 5, axes=range(1, square.ndim)))
    gain = torch.maximum(smooth.clamp(min=0).sqrt(), least) * inside
    found: dict[str, Any] = {"condition_offset": offset, "condition_scale": gain}
    if layout and max(layout.grid) == 1:
        names = [layout.channel_name(k) for k in range(layout.channels)]
        found["columns"] = [
            numbers.describe_column(column.numpy(), name, layout.labels(name))
            for column, name in zip(given.flatten(1).T, names, strict=True)
        ]
        if settings.linear:
            features = numbers.features(found["columns"], given)
            centred = features - features.mean(0)
            gram = centred.T @ centred + PRIOR_EXAMPLES * torch.eye(features.shape[1])
            found["regression"] = torch.tensordot(torch.linalg.solve(gram, centred.T), x, 1)
            x -= torch.tensordot(features, found["regression"], 1)
        return found
    given = normalize(given, offset, gain)
    found["familiar"] = fit_familiar(basis, given)
    if settings.linear:
        given = basis.analyze(given, x.shape[2:])
        radius = stencil_radius(len(x), given.shape[1], x.ndim - 2)
        found["stencil"] = fit_stencil(x - x.mean(0), given - given.mean(0), radius)
        x -= apply_stencil(found["stencil"], given)
    return found


def _may_cascade(settings: Settings, layout: Layout, found: dict) -> bool:
    """Drawing the gaps of each batch would run the finest stage on whole fields."""
    require(not (settings.cascade and "gaps" in found), "a `cascade` needs examples without gaps")
    require(not (settings.cascade and settings.drift), "a `cascade` takes no `drift`")
    usual = settings.network == Settings().network and "gaps" not in found and not settings.drift
    large = math.prod(settings.band or layout.grid) > STAGE
    return large and (usual if settings.cascade is None else settings.cascade)


def fit_statistics(
    settings: Settings,
    layout: Layout,
    fields: Stack,
    conditions: Stack | None = None,
    scale: float | None = None,
    condition_layout: Layout | None = None,
    gaps: Gaps | None = None,
    corners: np.ndarray | None = None,
    memory: int = 0,
    coarse: Sequence[Stack] = (),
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
    dear = 4 if gaps and gaps.share else 1  # each example then takes a solve
    indices = spread_out(len(fields), examples_needed(dear * layout.size))
    if conditions is not None and condition_layout and max(condition_layout.grid) == 1:
        indices = _without_rare_labels(indices, conditions[indices].reshape(len(indices), -1))
    need = 24 * len(indices) * layout.size + 64 * layout.channels * math.prod(modes)
    require_memory(need, f"a model on the grid {list(grid)}", "cut patches with `patch`")

    values = _gathered(fields, indices, layout.size)
    if scale is None:
        found = fit_cells(settings, layout, values, gaps and gaps.domain)
    else:
        unit = values.new_ones(layout.channels, *[1] * len(grid))
        found = {"offset": 0 * unit, "scale": scale * unit}
    distinct, some = _distinct(values), values[spread_out(len(values), 64)]
    marginals = [Marginal(**one) if one else None for one in found.get("marginals", ())]

    def standard(fields: Tensor) -> Tensor:
        x = normalize(by_channel(marginals, "encode", fields), found["offset"], found["scale"])
        return smooth_fill(x, fields.isfinite()) if gaps or not fields.isfinite().all() else x

    known, x = values.isfinite(), torch.cat([*map(standard, values.split(256))])
    del values
    require(gaps or known.all(), "the examples have missing values; pass them to fdm.data.Arrays")
    if gaps and gaps.share:
        found["gaps"], x = gaps.share, _with_gaps_drawn(basis, x, known)
    told = not isinstance(settings.network, torch.nn.Module)  # whose inputs are fixed
    if told and len(fields) < FEW_CASES * memory and not any(marginals):  # whose shares must stay
        found["cases"] = len(fields) / memory
    if told and corners is not None:
        found["trends"] = fit_trends(x, corners[indices])
    x = basis.analyze(x)
    require(x.var(0).sum() > 0, "all training examples are equal, so there is nothing to learn")
    for stack in coarse:
        more = _gathered(stack, spread_out(len(stack), examples_needed(layout.size)), layout.size)
        distinct = np.r_[distinct, len(x) + _distinct(more)]
        if any(marginals):
            require_alike(standard, some, more[spread_out(len(more), 256)])
        more = torch.cat(
            [coarse_coefficients(basis, standard, one, grid) for one in more.split(64)]
        )
        x = torch.cat([x, with_borrowed_detail(more, x)])
    variance, staged = x.var(0), _may_cascade(settings, layout, found)
    band = list(settings.band or choose_band(basis, x, staged))

    if conditions is not None:
        given = _gathered(conditions, indices, layout.size)
        found |= _fit_condition(settings, basis, x, given, condition_layout)

    y, spectrum = fit_spectrum(settings, basis, x, band, modes, staged)
    held = corner(y.shape[2:])
    found |= spectrum | {"band_share": variance[held].sum() / variance.sum()}
    y, c = y[distinct], found["c"][held]  # copies must not count as many
    found |= fit_structure(
        settings,
        layout,
        y,
        c,
        found.get("stages"),
        start=conditions is None,
        patches=corners is not None,
    )
    found |= {name: one.contiguous() for name, one in found.items() if isinstance(one, Tensor)}
    return Statistics(**found)
