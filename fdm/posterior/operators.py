"""The built-in linear maps from a field to measured values. Adjoints come from autograd."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fdm.diffusion.basis import Basis, along_axes, wavenumbers
from fdm.errors import require
from fdm.io.stations import read_points
from fdm.space.axis import Axis
from fdm.space.layout import Layout

Map = Callable[[Tensor], Tensor]


def _for_each_axis(value: float | Sequence[float], layout: Layout, name: str) -> np.ndarray:
    values = np.array(value, float).ravel()
    count = len(layout.axes)
    require(len(values) in (1, count), f"{name} is {value}; give one number or {count}")
    return np.resize(values, count)


@dataclass
class Blur:
    """A Gaussian blur, `width` training cells in standard deviation. Edges mirror or wrap."""

    width: float | Sequence[float]

    def bind(self, layout: Layout, grid: Sequence[int]) -> Map:
        widths = _for_each_axis(self.width, layout, "the blur's width")
        require(np.all((widths >= 0) & (widths < math.inf)), "a blur's width cannot be negative")
        matrices = []
        for axis, size, width in zip(layout.axes, grid, widths, strict=True):
            basis, k = Basis((axis.basis,)), wavenumbers(axis.basis, size)
            response = torch.exp(-((math.pi * k * width / axis.size) ** 2) / 2)
            matrices.append(basis.synthesize(response * basis.analyze(torch.eye(size).double())).T)
        return lambda x: layout.to_file(along_axes(x, [matrix.to(x) for matrix in matrices]))


@dataclass
class Downsample:
    """The mean over blocks of `factor` cells."""

    factor: int | Sequence[int]

    def coarse(self, layout: Layout, grid: Sequence[int]) -> tuple[int, ...]:
        factors = _for_each_axis(self.factor, layout, "the downsampling factor").clip(1)
        return tuple(max(1, int(size // step)) for size, step in zip(grid, factors, strict=True))

    def bind(self, layout: Layout, grid: Sequence[int]) -> Map:
        factors = _for_each_axis(self.factor, layout, "the downsampling factor")
        require(
            np.all((factors >= 1) & (factors % 1 == 0)) and not np.any(np.mod(grid, factors)),
            f"the downsampling factor {self.factor} must divide the grid {list(grid)}",
        )
        matrices = [
            torch.eye(size // step).double().repeat_interleave(step, 1) / step
            for size, step in zip(grid, map(int, factors), strict=True)
        ]
        return lambda x: layout.to_file(along_axes(x, [matrix.to(x) for matrix in matrices]))


@dataclass
class Points:
    """Values at `positions` (point, axis): (point,), or (point, channel) for several channels.

    Positions are in the training file's coordinates. An axis without any runs from 0 to 1. The
    columns of a table are matched to the axes by their names.
    """

    positions: Any

    def located(self, layout: Layout) -> np.ndarray:
        """As fractions of the domain."""
        positions, count = read_points(self.positions, layout), len(layout.axes)
        if count == 1 and positions.size == max(positions.shape, default=1):
            positions = positions.reshape(-1, 1)
        require(
            positions.ndim == 2 and positions.shape[1] == count,
            f"the points have shape {positions.shape}; this model needs (points, {count})",
        )
        unit = [_to_unit(*pair) for pair in zip(layout.axes, positions.T, strict=True)]
        return np.stack(unit, 1)

    def bind(self, layout: Layout, grid: Sequence[int]) -> Map:
        points, basis = torch.from_numpy(self.located(layout)), Basis(layout.kinds)
        return lambda x: basis.evaluate(basis.analyze(x), points).mT.squeeze(2)


def _to_unit(axis: Axis, positions: np.ndarray) -> np.ndarray:
    fractions, (low, high) = axis.locate(positions), axis.edges
    require(
        not (outside := np.isnan(fractions)).any(),
        f"the point at {positions[outside.argmax()]:g} lies outside the domain, which runs from "
        f"{low:g} to {high:g} {axis.units}".strip(),
    )
    return fractions


@dataclass
class Matrix:
    """A dense (value, cell) matrix on the field, flattened in the training file's axis order."""

    matrix: ArrayLike

    def bind(self, layout: Layout, grid: Sequence[int]) -> Map:
        matrix = torch.from_numpy(np.array(self.matrix, float))
        cells = math.prod(layout.shape(tuple(grid)))
        require(
            matrix.ndim == 2 and matrix.shape[1] == cells,
            f"the matrix has shape {tuple(matrix.shape)}; this model needs (values, {cells})",
        )
        require(matrix.isfinite().all(), "the matrix has values that are not finite")
        return lambda x: layout.to_file(x).flatten(1) @ matrix.to(x).T


BuiltIn = Blur | Downsample | Points | Matrix
Operator = BuiltIn | Callable
"""A function gets one float64 field in the training file's units and axis order.

A tensor may be on any of the model's devices, so move constants with `.to(field)`.
"""


def supported(operator: object, layout: Layout, known: Tensor) -> np.ndarray | None:
    """Which values rest on a `known` cell (channel, *grid). A point may lie beside one."""
    if isinstance(operator, Blur | None):
        return layout.to_file(known[None])[0].numpy()
    if isinstance(operator, Downsample):
        return operator.bind(layout, known.shape[1:])(known[None].double())[0].numpy() > 0
    if isinstance(operator, Points):
        near = scipy.ndimage.maximum_filter(known.numpy(), 3, axes=range(1, known.ndim))
        cells = (operator.located(layout) * known.shape[1:]).astype(int)
        found = near[:, *cells.clip(max=np.subtract(known.shape[1:], 1)).T].T
        return found[:, 0] if len(known) == 1 else found
    return None


def adjoint(forward: Map, like: Tensor, rows: int) -> Map:
    """The transpose of `forward`, for so many rows at a time. `like` is one input."""
    # With hooks the graph outlives a later call that writes the same constants in place.
    with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        image = forward(blank := like.new_zeros(rows, *like.shape, requires_grad=True))
    return lambda values: torch.autograd.grad(image, blank, values, retain_graph=True)[0]
