"""Samples and posteriors on a larger extent, in the user's units."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor

from fdm.diffusion.basis import corner
from fdm.errors import require
from fdm.model.extent import Extent, fading
from fdm.model.inversion import Members, case_seed
from fdm.model.observation import Observation
from fdm.model.prior import Prior
from fdm.model.wide import Wide
from fdm.posterior.cells import Cells
from fdm.sampling.sampler import Sampler
from fdm.space.layout import squeezed
from fdm.space.space import by_channel, normalize

LONGER = 1.25  # times the patch
IMPLAUSIBLE = 6.0  # deviations of the data, in the root mean square of the observed values


def _over(x: Tensor, extent: Extent, patch: Sequence[int]) -> Tensor:
    """An offset or a scale (channel, *patch), averaged along the axes that the extent changes."""
    changed = [k + 1 for k, size in enumerate(extent.layout.grid) if size != patch[k]]
    return x.mean(changed, keepdim=True) if changed else x


def _padded(x: Tensor, patch: Sequence[int], **how: object) -> Tensor:
    """At least one window long on each axis."""
    more = [(0, max(0, least - size)) for least, size in zip(patch, x.shape[2:], strict=True)]
    return torch.from_numpy(np.pad(x.numpy(), [(0, 0), (0, 0), *more], **how))  # type: ignore[call-overload]


def _evened(x: Tensor, scale: Tensor, axis: int) -> None:
    """Take out the fading that x shows along an axis. Its first patch stays as loud as it was."""
    size, falls, turned = scale.shape[axis + 1], int(fading(scale, axis)), x.movedim(axis + 2, 1)
    power = turned.square().flatten(2).mean(2).numpy()[:, ::falls]
    logs = np.log(np.maximum(power, 1e-8 * power.max(1, keepdims=True) + 1e-30)) / 2
    # It never rises, so that water or a mute on top stays quiet.
    logs = np.maximum.accumulate(scipy.ndimage.gaussian_filter1d(logs, size / 8)[:, ::-1], 1)[
        :, ::-1
    ]
    known = scale.movedim(axis + 1, 0).flatten(1).mean(1)
    lift = np.exp(logs[:, :size].mean(1, keepdims=True) - logs)[:, ::falls].copy()
    lift *= float(known.mean() / known.log().mean().exp())
    turned *= torch.from_numpy(lift).view(*lift.shape, *[1] * (x.ndim - 2))


def normalized_conditions(model: Prior, conditions: Tensor) -> Tensor:
    """With training's gain at the edges, and that of its middle between them.

    Where that gain fades along an axis that is now far longer, they show their own fading.
    """
    offset, scale = model.space.condition_offset.cpu(), model.space.condition_scale.cpu()
    gain, longer = scale, list[int]()
    for axis, (size, length) in enumerate(zip(scale.shape[1:], conditions.shape[2:], strict=True)):
        cells = torch.arange(length)
        if not fading(scale, axis):
            late = (cells + size - length).clamp(min=size // 2)
            gain = gain.index_select(axis + 1, torch.where(cells < size // 2, cells, late))
        elif length <= LONGER * size:
            gain = gain.index_select(axis + 1, cells.clamp(max=size - 1))
        else:
            gain, longer = gain.mean(axis + 1, keepdim=True), [*longer, axis]
    x = normalize(conditions, offset, gain)
    for axis in longer:
        _evened(x, scale, axis)
    return _padded(x, scale.shape[1:], mode="symmetric")


def draw_whole(
    model: Prior,
    keys: Sequence[Sequence[int]],
    sampler: Sampler,
    extent: Extent,
    conditions: Tensor | None,
    cells: Cells | None = None,
) -> Tensor:
    """Scores on the extent's cells, one for each key of the noise."""
    space, sizes, patch = model.space, extent.layout.grid, model.layout.grid
    if conditions is not None and not space.columns:
        conditions = normalized_conditions(model, conditions)
    wide = Wide(
        model=model,
        sampler=sampler,
        extent=tuple(map(max, sizes, patch)),
        origin=space.c.new_tensor(extent.origin),
        conditions=None if conditions is None else conditions.to(model.device),
        cells=cells,
    )
    x = wide.draw(keys)[corner(sizes)]
    return _over(space.offset, extent, patch) + _over(space.scale, extent, patch) * x


def decoded(model: Prior, scores: Tensor, extent: Extent, grid: Sequence[int]) -> Tensor:
    space = model.space
    if tuple(grid) != scores.shape[2:]:
        places = [axis.fractions(size) for axis, size in zip(extent.layout.axes, grid, strict=True)]
        ends = [(float(one[0]), float(one[-1])) for one in places]
        scores = space.basis.synthesize(space.basis.analyze(scores), grid, ends)
    for part in scores.flatten(2).split(2**18, 2) if any(space.marginals) else ():
        part.copy_(by_channel(space.marginals, "decode", part))
    return scores


@dataclass(kw_only=True)
class WholeInversion(Members):
    """Members that fit values at the cells of an extent."""

    extent: Extent

    def __post_init__(self) -> None:
        require(
            all(len(case) == 1 and case[0].operator is None for case in self.cases)
            and self.cases[0][0].is_pointwise
            and self.method == "auto",
            "on a larger extent the values are those of cells, with NaN between them, and their "
            "noise is independent; give no `operator`, `stations` or `method`",
        )
        shape, wanted = self.cases[0][0].errors.shape, self.extent.layout.shape()
        require(
            squeezed(shape) == squeezed(wanted),
            f"the observed values have shape {shape}, and the `extent` has {wanted}",
        )
        self._cells(self.model, self.cases[0][0])  # which measures the surprise

    def _fields(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """Its values and their noise as (1, channel, *extent), and NaN where it has none."""
        layout, errors = self.extent.layout, observation.errors
        both = torch.full((2, layout.size), torch.nan).double()
        both[:, errors.places] = torch.stack([observation.values * errors.root, errors.root])
        values, noise = layout.from_file(both.view(2, *layout.shape())).split(1)
        return values, noise

    def _cells(self, model: Prior, observation: Observation) -> Cells:
        space, layout, patch = model.space, self.extent.layout, model.layout.grid
        if any(space.marginals):
            numbers = torch.arange(layout.channels).view(1, -1, *[1] * len(patch))
            channels = layout.to_file(numbers.expand(1, -1, *layout.grid)).flatten()
            observation = observation.as_scores(space.marginals, channels)
        offset, scale = (
            _over(one.cpu(), self.extent, patch) for one in (space.offset, space.scale)
        )
        values, noise = self._fields(observation)
        x, precision = normalize(values, offset, scale), (scale / noise).square().float()
        self.surprise = max(self.surprise, float(x.square().nanmean().sqrt()))
        return Cells(*(_padded(one.nan_to_num(), patch).to(model.device) for one in (x, precision)))

    def draw(
        self, model: Prior, seed: int, case: int, members: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        (observation,), extent = self.cases[case], self.extent
        keys = [(case_seed(seed, case), 0, member, 2) for member in members]
        cells = self._cells(model, observation)
        scores = draw_whole(model, keys, self.sampler, extent, self.conditions, cells)
        fields = extent.layout.to_file(decoded(model, scores.clone(), extent, extent.layout.grid))
        misses = observation.values - observation.errors.whiten(fields.cpu())
        return decoded(model, scores, extent, self.grid), misses.square().mean(1)

    def implausible(self) -> str | None:
        size = f"its values are {self.surprise:.3g} deviations from the data's mean"
        return size if self.surprise > IMPLAUSIBLE else None
