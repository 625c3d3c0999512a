"""The one place where a user's units, mask and bounds become whitened coefficients, and back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fdm.diffusion.basis import Basis, along_axes, corner, resize
from fdm.space import numbers, trends
from fdm.space.gaps import smooth_fill
from fdm.space.layout import Layout
from fdm.space.linear import apply_stencil
from fdm.space.marginal import Marginal
from fdm.space.statistics import Statistics

CACHED = 2**17  # values that a CPU works on several times faster than on a large batch


def normalize(fields: Tensor, offset: Tensor, scale: Tensor) -> Tensor:
    """In float64, so that a large offset costs no digits. A constant channel has scale 0."""
    return torch.where(scale > 0, (fields.double() - offset) / scale, 0).float()


def by_channel(marginals: Sequence[Marginal | None], method: str, fields: Tensor) -> Tensor:
    if not any(marginals):
        return fields
    pairs = zip(marginals, fields.double().unbind(1), strict=True)
    return torch.stack([getattr(one, method)(x) if one else x for one, x in pairs], 1)


def _linear_weights(size: int, fractions: Tensor) -> Tensor:
    """(point, cell): interpolation between the cells' centres, continued past the outer ones."""
    place = fractions.double() * size - 0.5
    left = place.floor().clamp(0, max(0, size - 2))
    share, cells = (place - left)[:, None] * (size > 1), torch.arange(size)
    return (cells == left[:, None]) * (1 - share) + (cells == left[:, None] + 1) * share


@dataclass(frozen=True)
class Given:
    """What a condition contributes: the mean's coefficients, and the network's extra inputs."""

    mean: Tensor
    context: Tensor | None = None


class Space(nn.Module):
    """scores = offset + scale * synthesis(mean + sqrt(c) z).

    A field is its scores, through the marginal of each channel that has one, and NaN outside the
    domain. `unit` is each channel's deviation in the user's units.
    """

    offset: Tensor
    scale: Tensor
    unit: Tensor
    mean: Tensor
    c: Tensor
    domain: Tensor | None
    condition_offset: Tensor
    condition_scale: Tensor
    stencil: Tensor
    regression: Tensor | None

    def __init__(self, layout: Layout, statistics: Statistics) -> None:
        super().__init__()
        self.basis, self.axes, self.columns = Basis(layout.kinds), layout.axes, statistics.columns
        self.modes = tuple(statistics.c.shape[1:])
        self.band = tuple(statistics.data_variance.shape[1:])
        for name in Space.__annotations__:
            self.register_buffer(name, getattr(statistics, name), persistent=False)
        self.unit = self.scale if self.unit is None else self.unit
        self.marginals = [Marginal(**one) if one else None for one in statistics.marginals or ()]
        self.moved = nn.ModuleList(filter(None, self.marginals))  # with the model, to its device
        self.gaps, self.trends = bool(statistics.gaps), statistics.trends or []
        self.cases = statistics.cases

    @property
    def context_channels(self) -> int:
        told = bool(self.cases) + sum(one["table"].shape[1] for one in self.trends)
        if self.condition_offset is None:
            return told
        own = numbers.feature_count(self.columns) if self.columns else len(self.condition_offset)
        return told + own + (0 if self.stencil is None and self.regression is None else len(self.c))

    def given(self, conditions: Tensor | None) -> Given:
        return self.told(self.conditioned(conditions))

    def told(
        self, given: Given, corners: Tensor | None = None, turn: Tensor | None = None
    ) -> Given:
        """With constant channels: the trend at patches' `corners`, and how examples were varied."""
        count = len(next(one for one in (corners, turn, given.mean) if one is not None))
        found = [self.c.new_zeros(count, 1) if turn is None else turn[:, None]] * bool(self.cases)
        if self.trends:
            unknown = self.c.new_full((count, len(self.band)), torch.nan)
            found.append(trends.features(self.trends, unknown if corners is None else corners))
        if not found:
            return given
        told = resize(torch.cat(found, 1).view(count, -1, *[1] * len(self.band)), self.band)
        if given.context is not None:
            told = torch.cat([given.context, told.expand(len(given.context), *told.shape[1:])], 1)
        return Given(given.mean, told)

    def conditioned(self, conditions: Tensor | None) -> Given:
        if conditions is None:
            return Given(self.mean[None])
        if self.columns:
            features = numbers.features(self.columns, conditions)
            normalized = features.view(*features.shape, *[1] * len(self.modes))
        else:
            normalized = normalize(conditions, self.condition_offset, self.condition_scale)
        coefficients = self.basis.analyze(normalized, self.modes)
        if self.regression is not None:
            estimate = torch.tensordot(features, self.regression, 1)
        elif self.stencil is not None:
            estimate = apply_stencil(self.stencil, resize(coefficients, self.stencil.shape[3:]))
        else:
            return Given(self.mean[None], coefficients[corner(self.band)])
        mean = self.mean + resize(estimate, self.modes)
        return Given(mean, torch.cat([coefficients, mean], 1)[corner(self.band)])

    def normalized(self, condition: Tensor) -> np.ndarray:
        """A condition with the gain that the network sees it at."""
        moved = condition.to(self.c.device)
        return normalize(moved, self.condition_offset, self.condition_scale).cpu().numpy()

    def standard(self, fields: Tensor) -> Tensor:
        """Normalised scores, continued smoothly where a field has no value."""
        x = normalize(by_channel(self.marginals, "encode", fields), self.offset, self.scale)
        return smooth_fill(x, self.known(fields)) if self.gaps or self.domain is not None else x

    def known(self, fields: Tensor) -> Tensor:
        return fields.isfinite() if self.domain is None else fields.isfinite() & self.domain

    def encode(self, fields: Tensor) -> Tensor:
        parts = fields.split(max(1, CACHED // fields[0].numel()) if fields.is_cpu else len(fields))
        return torch.cat([self.basis.analyze(self.standard(one), self.modes) for one in parts])

    def whiten(self, coefficients: Tensor, given: Given) -> Tensor:
        """To the whitened state on the band."""
        return (coefficients - given.mean)[corner(self.band)] / self.c[corner(self.band)].sqrt()

    def _fractions(self, grid: Sequence[int] | None) -> list[Tensor]:
        if grid is None:
            return [(torch.arange(size).double() + 0.5) / size for size in self.modes]
        return [torch.from_numpy(one.fractions(n)) for one, n in zip(self.axes, grid, strict=True)]

    def scores(self, z: Tensor, given: Given, grid: Sequence[int] | None = None) -> Tensor:
        """From whitened coefficients of all modes, in float64.

        Without a `grid`, on the cells from which the basis gets all modes back.
        """
        x = given.mean + self.c.sqrt() * z
        ends = [(float(one[0]), float(one[-1])) for one in self._fractions(grid)]
        fields = self.basis.synthesize(x, grid, ends).double()
        return torch.addcmul(*self.gain(grid), fields)

    def gain(self, grid: Sequence[int] | None) -> tuple[Tensor, Tensor]:
        """The offset and the scale on a grid. The scale is interpolated in its logarithm."""
        if self.scale[0].numel() == 1:
            return self.offset, self.scale
        pairs = zip(self.scale.shape[1:], self._fractions(grid), strict=True)
        weights = [_linear_weights(*pair).to(self.scale) for pair in pairs]
        logs = along_axes(self.scale.clamp(min=1e-300).log(), weights)
        return along_axes(self.offset, weights), logs.exp()

    def at(self, fields: Tensor, points: Tensor) -> Tensor:
        """Fields at `points` (point, axis), as fractions of the domain: (n, channel, point)."""
        if self.scale[0].numel() == 1:
            return self.basis.evaluate(self.basis.analyze(fields), points)
        offset, scale = (one.to(fields) for one in self.gain(fields.shape[2:]))
        values = self.basis.evaluate(self.basis.analyze((fields - offset) / scale), points)
        both = torch.stack([self.offset, self.scale.clamp(min=1e-300).log()]).to(fields)[..., None]
        for size, fractions in reversed([*zip(self.scale.shape[1:], points.T, strict=True)]):
            both = (both * _linear_weights(size, fractions).to(fields).T).sum(-2)
        return both[0] + both[1].exp() * values

    def inside(self, grid: Sequence[int] | None) -> Tensor | None:
        """(channel, *grid): whether the nearest training cell is in the domain."""
        if (mask := self.domain) is not None:
            for axis, fractions in enumerate(self._fractions(grid), start=1):
                cells = (fractions * mask.shape[axis]).long().clamp(max=mask.shape[axis] - 1)
                mask = mask.index_select(axis, cells.to(mask.device))
        return mask

    def decode(self, z: Tensor, given: Given, grid: Sequence[int] | None = None) -> Tensor:
        """To fields in the user's units."""
        fields = by_channel(self.marginals, "decode", self.scores(z, given, grid))
        inside = self.inside(grid)
        return fields if inside is None else fields.masked_fill(~inside, torch.nan)
