"""From what a user has measured, as it is labelled, to observations on the model's grid."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from fdm.errors import FdmError, require
from fdm.io.align import align, converted, match
from fdm.io.array import IN_MEMORY, Array
from fdm.io.conform import conform
from fdm.io.readers import Input, stacked
from fdm.io.stations import Stations, names_axes
from fdm.model.observation import Correlated, Observation, numbers, several
from fdm.posterior.operators import Blur, Downsample, Points, supported
from fdm.space.axis import Axis
from fdm.space.layout import Layout, squeezed

Inside = Callable[[tuple[int, ...]], Tensor | None]


@dataclass
class Placing:
    """Puts values where an operator gives them. `grid` is the grid that was asked for."""

    layout: Layout
    grid: tuple[int, ...]
    operator: Any
    cases: Axis | None = None

    def open(self, source: Any) -> list[Array]:
        return Input.of(source).open([name for name, _ in self.layout.variables], gaps=True)

    def __call__(self, arrays: list[Array]) -> tuple[Axis | None, np.ndarray]:
        """The axis of cases if they are a stack, and the values."""
        layout, grids = self.layout, [self.layout.grid, self.grid]
        if isinstance(self.operator, Downsample):
            grids = [self.operator.coarse(layout, grid) for grid in grids]
        elif isinstance(self.operator, Points):
            units = layout.variables[0][1] * (len(layout.variables) == 1)
            return None, stacked([converted(one, units) for one in arrays])
        elif not isinstance(self.operator, Blur | None):
            # Its units are its own, and its values lie on the model's axes only if they say so.
            order, shape = match(arrays[0].axes, layout.axes), arrays[0].shape
            kept = {number: k for number, k in enumerate(order) if k is not None}
            alone = len(arrays) == 1 and len(squeezed(shape)) <= len(kept)
            if arrays[0].as_is or not kept or (None in order and not alone):
                return None, stacked(arrays)
            arrays = [replace(one, units="") for one in arrays]
            grids = [
                *(tuple(grid[k] for k in kept) for grid in grids),
                tuple(shape[k] for k in kept.values()),
            ]
            layout = Layout(axes=[layout.axes[k] for k in kept]) if alone else layout
        if len(arrays) == 1 and not any(one.stem or one.coordinates for one in arrays[0].axes):
            for shape in map(layout.shape, grids):
                if squeezed(shape) == squeezed(arrays[0].shape):
                    arrays = [replace(arrays[0], values=arrays[0][...].reshape(shape), axes=[])]
        arrays = conform(arrays, layout, grids, gaps=True)
        many = len(arrays[0].shape) > len(layout.shape()) - (len(arrays) > 1)
        if many and self.cases:  # the noise of each time belongs to that time's values
            arrays = [align(one, [self.cases, *one.axes[1:]]) for one in arrays]
        values = arrays[0][...]
        if len(arrays) > 1:
            values = np.stack([one[...] for one in arrays], (layout.channel_axis or 1) - 1 + many)
        if many and len(values) == 1:
            return None, values[0]
        return arrays[0].axes[0] if many else None, values

    def like(self, arrays: list[Array], values: Any) -> list[Array]:
        """`values` with the labels of `arrays`."""
        whole = np.broadcast_to(values, (len(arrays), *arrays[0].shape))
        return [replace(one, values=part) for one, part in zip(arrays, whole, strict=True)]

    def deviations(self, arrays: list[Array]) -> np.ndarray:
        """A difference of 1 degC is 1 K."""
        with warnings.catch_warnings(action="ignore"):  # the values have had them
            return self(arrays)[1] - self(self.like(arrays, 0.0))[1]

    def noise(self, noise: Any, observed: list[Array]) -> np.ndarray:
        """Noise without labels of its own has those of the observed values."""
        if isinstance(noise, int | float):
            return self.deviations(self.like(observed, noise))
        arrays, shape = self.open(noise), (len(observed), *observed[0].shape)
        require(
            observed[0].path is IN_MEMORY
            or (arrays[0].path, arrays[0].name) != (observed[0].path, observed[0].name),
            f"the noise and the values are both {observed[0]}; choose the noise with `noise_key`",
        )
        arrays = [replace(one, units=one.units or observed[0].units) for one in arrays]
        if not any(axis.stem for axis in arrays[0].axes):
            values = stacked(arrays)
            for kept in shape, (shape[0], 1, *shape[2:]), (1,):
                if squeezed(values.shape) == squeezed(kept):
                    own = [replace(one, units=arrays[0].units) for one in observed]
                    labelled = own if len(own) == 1 else observed
                    return self.deviations(self.like(labelled, values.reshape(kept)))
        return self.deviations(arrays)

    def covariance(self, noise: Correlated, observed: list[Array], seen: np.ndarray) -> Correlated:
        """Between the values that are seen, in their new order and units."""
        covariance = numbers(noise.covariance)
        count = len(observed) * int(np.prod(observed[0].shape))
        require(
            covariance.shape == (count, count),
            f"the noise's covariance has shape {covariance.shape}, for {count} values",
        )
        index = 1.0 + np.arange(count).reshape(len(observed), *observed[0].shape)
        places = self.deviations(self.like([replace(one, units="") for one in observed], index))
        places, scale = places[seen].astype(int) - 1, self.noise(1, observed)[seen]
        return Correlated(covariance[np.ix_(places, places)] * np.outer(scale, scale))


def _of_one_kind(
    layout: Layout, grid: tuple[int, ...], inside: Inside, observed: Any, noise: Any, operator: Any
) -> tuple[Axis | None, list[Observation]]:
    def within(values: np.ndarray, operator: Any) -> np.ndarray:
        for sizes in dict.fromkeys([layout.grid, grid]):
            mask = inside(sizes)
            seen = None if mask is None else supported(operator, layout, mask.cpu())
            if (
                seen is not None
                and values.size % seen.size == 0
                and squeezed(values.shape)[::-1][: len(squeezed(seen.shape))]
                == squeezed(seen.shape)[::-1]
            ):
                outside = ~np.resize(seen, values.shape) & np.isfinite(values)
                if count := outside.sum():
                    text = f"{count:,} observed values are outside the domain, and left out"
                    warnings.warn(text, stacklevel=2)
                return np.where(outside, np.nan, values)
        return values

    if isinstance(observed, pd.DataFrame) and names_axes(observed, layout):
        observed = Stations(observed)
    if isinstance(observed, Stations):
        require(operator is None, "stations measure the field at their positions; give no operator")
        times, cases = observed.read(layout, noise)
        pairs = [(one, Points(one.positions)) for one in cases]
        return times, [Observation(within(one.values, at), one.errors, at) for one, at in pairs]
    require(observed is not None, "each operator needs its `observed` values")
    require(noise is not None, "give `noise`, the observed values' standard deviation")
    placing = Placing(layout, grid, operator)
    axis, values = placing(arrays := placing.open(observed))
    values = within(values, operator)
    if isinstance(noise, Correlated):
        require(axis is None, "with correlated noise, give one case and not a stack")
        return None, [
            Observation(values, placing.covariance(noise, arrays, np.isfinite(values)), operator)
        ]
    noise = replace(placing, cases=axis).noise(noise, arrays)
    if axis is None:
        return None, [Observation(values, noise, operator)]
    for case in np.flatnonzero(np.isnan(values).reshape(len(values), -1).all(1))[:1]:
        raise FdmError(
            f"nothing is observed in {axis.name or 'case'} {case}; leave it out of the stack"
        )
    noises = noise if noise.ndim == values.ndim else [noise] * len(values)
    require(
        len(noises) == len(values), f"there are {len(values)} cases, and noise for {len(noises)}"
    )
    return axis, [Observation(*pair, operator) for pair in zip(values, noises, strict=True)]


def observations(
    layout: Layout,
    grid: tuple[int, ...],
    observed: Any,
    noise: Any,
    operator: Any,
    inside: Inside = lambda grid: None,
) -> tuple[Axis | None, list[list[Observation]]]:
    """The axis of cases if there are several, and each case's observations of every kind."""
    kinds = [
        _of_one_kind(layout, grid, inside, **one)
        for one in several(operator, observed=observed, noise=noise)
    ]
    axes = [axis for axis, _ in kinds if axis]
    require(
        all(
            (one.size, one.coordinates, one.labels)
            == (axes[0].size, axes[0].coordinates, axes[0].labels)
            for one in axes
        ),
        "the kinds of measurement have different times; give each the same, or only one",
    )
    count = axes[0].size if axes else 1
    cases = [[found[k if axis else 0] for axis, found in kinds] for k in range(count)]
    return (axes[0] if axes else None), cases
