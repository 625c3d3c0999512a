"""A domain larger than the model's own: as the user names it, or as large as their arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from fdm.errors import FdmError, require
from fdm.io.align import axis_order, coordinates_in, labels_of
from fdm.io.array import Array
from fdm.io.conform import as_volume
from fdm.io.output import Like
from fdm.io.readers import SEGY, Input
from fdm.io.stations import Stations, names_axes
from fdm.model.prior import Prior
from fdm.space.axis import OFFSET, Axis
from fdm.space.layout import Layout

SAME_STEP = 0.02
FADES = 4.0  # along an axis, as a migrated image does with depth


@dataclass(frozen=True)
class Extent:
    """`origin` is its first cell, counted from that of the sections that were trained on."""

    layout: Layout
    condition_layout: Layout | None
    origin: list[float]


def fading(scale: Tensor, axis: int) -> float:
    """1 if a gain (channel, *grid) falls along the axis, -1 if it rises, and 0 if hardly."""
    logs = scale.log().nan_to_num(neginf=math.nan).movedim(axis + 1, 0).flatten(1).nanmean(1)
    return float((logs[0] - logs[-1]).sign()) if logs.max() - logs.min() > math.log(FADES) else 0


def grid_axes(source: Any, layout: Layout) -> tuple[Array, list[int | None]]:
    """The first array of a file or an object, and which of its axes is each of the grid's."""
    names = [name for name, _ in layout.variables]
    arrays = Input.of(source).open(names, gaps=True)
    array = (
        as_volume(arrays, len(layout.axes)) if len(arrays) > 1 and not arrays[0].name else arrays[0]
    )
    axes, apart = list(layout.axes), len(layout.variables) > 1 and array.name in names
    channel = None if apart or (len(arrays) > 1 and array.name) else layout.channel_axis
    if channel := channel if len(array.shape) > len(axes) else None:
        axes.insert(channel - 1, layout.channel_labels or Axis(size=layout.channels))
    order = axis_order(array, axes, partly=True)[0]
    return array, [one for k, one in enumerate(order, start=1) if k != channel]


def _theirs(source: Any, layout: Layout) -> list[Axis] | None:
    """None for what lies on no grid. Reading it in earnest will say why."""
    try:
        array, order = grid_axes(source, layout)
    except FdmError:
        return None
    return [Axis(size=1) if k is None else labels_of(array)[k] for k in order]


def _widened(ours: Axis, theirs: Axis, origin: float | None) -> tuple[Axis, float]:
    """Their axis in our direction, and its first cell. Where it has no labels, ours go on."""
    cut = ours.name.endswith(OFFSET)
    if theirs.size == ours.size and not cut:
        return ours, 0
    require(
        ours.basis != "fourier",
        f"this model is periodic along {ours.name or 'an axis'}, so it has {ours.size} cells there",
    )
    step = float(np.diff(ours.known).mean()) if ours.coordinates and ours.size > 1 else None
    if not theirs.coordinates:
        cells = (ours.known[0] + step * np.arange(theirs.size)).tolist() if step else None
        return replace(ours, size=theirs.size, coordinates=cells, labels=None), 0
    if not step or theirs.size == 1:
        return theirs, 0
    dated = " since " in theirs.units + ours.units  # and its epoch is not training's
    spans = (replace(one, units=one.units.partition(" since ")[0]) for one in (theirs, ours))
    places = coordinates_in(next(spans), next(spans), "the array")
    steps = np.diff(places) / step
    require(
        np.allclose(abs(steps), 1, atol=10 * SAME_STEP) and abs(abs(steps.mean()) - 1) < SAME_STEP,
        f"the cells along {theirs.name} are {abs(steps.mean() * step):g} apart, and not "
        f"{abs(step):g} {ours.units}; resample them, or for a finer grid of one patch set `grid`",
    )
    cells = np.arange(theirs.size)[:: int(np.sign(steps[0]))]
    return theirs.taken(cells), math.nan if dated else 0 if origin is None else (
        places[cells[0]] - origin
    ) / step


def extent_of(
    model: Prior, asked: Sequence[int] | None, observed: Any, condition: Any, found: bool
) -> Extent | None:
    """The domain that is `asked` for. With `found`, an array larger than the model's sets it."""
    layout, given = model.layout, model.condition_layout
    sizes = None if asked is None else layout.check_grid(asked, "extent")
    if not (sizes or found):
        return None
    table = isinstance(observed, pd.DataFrame) and names_axes(observed, layout)
    gridded = not (observed is None or table or isinstance(observed, Stations))
    require(
        gridded or observed is None or not sizes, "`stations` work on one patch, not an `extent`"
    )
    sources = [(observed, layout)] * gridded
    if given and condition is not None and max(given.grid) > 1:
        sources.append((condition, given.named_as(layout)))
    seen, larger = [], False
    for source, like in sources:
        if theirs := _theirs(source, like):
            seen.append(theirs)
            shape = [one.size for one in theirs]
            larger |= bool(np.any(shape > np.maximum(like.grid, layout.grid)))
    if not sizes:
        if not larger:
            return None
        longest = np.max([[one.size for one in theirs] for theirs in seen], 0)
        sizes = tuple(np.where(longest > 1, longest, layout.grid).tolist())
    require(model.space.domain is None, "this model has a mask, which fixes its extent")
    require(
        not given
        or all(one in (1, size) for one, size in zip(given.grid, layout.grid, strict=True)),
        "a larger extent needs a model whose condition has the cells of its fields",
    )
    for k, (size, own) in enumerate(zip(sizes, layout.grid, strict=True)):
        require(
            size == own or not fading(model.space.scale, k),
            f"this model's fields fade along {layout.axes[k].stem or f'axis {k}'}, so it has {own} "
            "cells there; train on shorter patches",
        )
    axes, origin = list[Axis](), list[float]()
    for k, size in enumerate(sizes):
        lengths = {one[k].size for one in seen} - {1}
        require(
            lengths <= {size},
            f"the arrays have {sorted(lengths)} cells along {layout.axes[k].stem or f'axis {k}'}, "
            f"and the `extent` has {size}; give the whole shape, with NaN where nothing is known",
        )
        labelled = (one[k] for one in seen if one[k].coordinates and one[k].size == size)
        begins = layout.origins[k] if layout.origins else None
        axis, first = _widened(layout.axes[k], next(labelled, Axis(size=size)), begins)
        axes, origin = [*axes, axis], [*origin, first]
    if given:
        pairs = zip(given.axes, axes, strict=True)
        given = replace(given, axes=[own if own.size == 1 else axis for own, axis in pairs])
    return Extent(replace(layout, axes=axes), given, origin)


def headers_of(sources: list[Any], layout: Layout, shape: tuple[int, ...]) -> Like | None:
    """The first SEG-Y file among the sources whose traces are those of ([case,] *grid)."""
    for source in map(Input.of, sources):
        if isinstance(source.source, str | Path) and Path(source.source).suffix.lower() in SEGY:
            try:
                array, order = grid_axes(source, layout)
            except FdmError:  # an operator's values, such as shot records
                continue
            known = [k for k in order if k is not None]
            if math.prod(array.shape) == math.prod(shape) and len(known) == len(order):
                down, *across = np.argsort(known).tolist()
                return Like(source.paths()[0], [*across, down])
    return None
