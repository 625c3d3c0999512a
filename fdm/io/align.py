"""Bring a labelled array into line with the axes and the units that a model knows."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from fdm.errors import FdmError, require
from fdm.io.array import Array
from fdm.io.lazy import Converted
from fdm.io.units import conversion
from fdm.space.axis import OFFSET, Axis

NEAR = 0.2  # of a cell: rounded coordinates are the same, and a staggered grid is not
EXAMPLES = "example"  # the name under which two axes of examples are matched
AS_IS = "; to take its cells by position, set `as_is=true`"
SIGNS: tuple[Callable[[Axis], str], ...] = (
    lambda axis: axis.stem,
    lambda axis: axis.attrs.get("standard_name", ""),
    lambda axis: axis.role,
)


def align(
    array: Array,
    axes: Sequence[Axis],
    units: str = "",
    *,
    sizes: Sequence[Sequence[int]] | None = (),
    gaps: bool = False,
    partly: bool = False,
) -> Array:
    """A view of `array` in `units` with `axes`, after one more axis if it is a stack of cases.

    Axes are matched by name, then by CF attributes, and only then by position. Cells are matched
    by their coordinates.

    Args:
        sizes: The grids of this domain that it may lie on, if not that of `axes`. None allows any.
        gaps: Cells that it does not cover are NaN.
        partly: An axis that it lacks has one cell.
    """
    for k in match([*array.axes, *array.scalars], axes) if not array.as_is else ():
        if k is not None and k >= (count := len(array.axes)):  # one level, say, of several
            rest = array.scalars[: k - count] + array.scalars[k - count + 1 :]
            wider = array.arranged(
                [*range(count), None], axes=[*array.axes, array.scalars[k - count]]
            )
            return align(
                replace(wider, scalars=rest), axes, units, sizes=sizes, gaps=gaps, partly=partly
            )
    theirs, (order, stack) = labels_of(array), axis_order(array, axes, partly)
    picks, found = [], []
    for k, (axis, source) in enumerate(zip(axes, order, strict=True)):
        grids = None if sizes is None else [grid[k] for grid in sizes]
        cells, placed = np.zeros(1, int), axis if axis.size == 1 else Axis(size=1)
        if source is not None:
            cells, placed = _cells(array, theirs[source], axis, grids, gaps)
        picks.append(cells)
        found.append(placed)
    if stack is not None:
        order, found = [stack, *order], [array.axes[stack], *found]
        picks.insert(0, np.arange(array.shape[stack]))
    return converted(array.arranged(order, picks, found), units)


def oriented(array: Array, axes: Sequence[Axis]) -> Array:
    """With the last axes in the order and the direction of `axes`, whatever ground they cover."""
    order = match(array.axes, axes)
    if array.as_is or None in order:
        return array
    order = [k for k in range(len(array.axes)) if k not in order] + order
    theirs = [array.axes[k or 0] for k in order]
    picks = [np.arange(axis.size) for axis in theirs]
    for k, ours in enumerate(axes, start=len(order) - len(axes)):
        other = theirs[k]
        if not (ours.coordinates and other.coordinates and min(ours.size, other.size) > 1):
            continue
        step, own = (float(np.diff(one.known).mean()) for one in (ours, other))
        require(
            other.units != ours.units or np.isclose(abs(own), abs(step), rtol=0.02),
            f"the cells of {array} are {abs(own):g} apart along {ours.name}, and the others' "
            f"{abs(step):g}{AS_IS}",
        )
        picks[k] = picks[k][::-1] if own * step < 0 else picks[k]
    return array.arranged(order, picks, [*map(Axis.taken, theirs, picks)])


def _scaled(factor: float, offset: float, values: np.ndarray) -> np.ndarray:
    return factor * values.astype(float) + offset


def converted(array: Array, units: str) -> Array:
    change = conversion("" if array.as_is else array.units, units, array)
    if change == (1, 0):
        return array
    dtype = np.result_type(array.values.dtype, np.float32)
    return replace(
        array, values=Converted(array.values, partial(_scaled, *change), dtype), units=units
    )


def match(theirs: Sequence[Axis], ours: Sequence[Axis]) -> list[int | None]:
    """For each of ours, which of theirs says that it is the same axis."""
    found: list[int | None] = [None] * len(ours)
    for sign, (k, axis) in itertools.product(SIGNS, enumerate(ours)):
        same = [j for j, one in enumerate(theirs) if j not in found and sign(one) == sign(axis)]
        if found[k] is None and sign(axis) and len(same) == 1:
            found[k] = same[0]
    return found


def labels_of(array: Array) -> list[Axis]:
    return [Axis(size=size) for size in array.shape] if array.as_is else array.axes


def axis_order(
    array: Array, ours: Sequence[Axis], partly: bool = False
) -> tuple[list[int | None], int | None]:
    """Their axis for each of ours, and the one that counts cases."""
    order = match(theirs := labels_of(array), ours)
    spare = [j for j, axis in enumerate(theirs) if j not in order and axis.size > 1]
    needed = [k for k, axis in enumerate(ours) if order[k] is None and axis.size > 1]
    if len(spare) < len(needed) and len(theirs) == len(ours):  # a grid with a single cell
        spare, needed = [j for j in range(len(theirs)) if j not in order], _places(order)
    mismatch = f"{array} has {_listed(theirs)}, and this model has {_listed(ours)}"
    require(len(spare) <= len(needed) + 1 and (partly or len(spare) >= len(needed)), mismatch)
    stack = None
    if len(spare) > len(needed):
        stack = next((j for j in spare if theirs[j].role in ("N", "T")), spare[0])
        spare.remove(stack)
    needed = needed[len(needed) - len(spare) :]
    if len(spare) > 1 and all(
        one.stem for one in (*(theirs[j] for j in spare), *(ours[k] for k in needed))
    ):
        fitting = [
            list(tried)
            for tried in itertools.permutations(spare)
            if all(_alike(theirs[j], ours[k]) for j, k in zip(tried, needed, strict=True))
        ]
        require(len(fitting) == 1, f"{mismatch}, so it is not clear which is which{AS_IS}")
        spare = fitting[0]
    for j, k in zip(spare, needed, strict=True):
        require(len({theirs[j].role, ours[k].role} - {""}) < 2, mismatch + AS_IS)
        order[k] = j
    if stack is None and len(theirs) > len(ours):  # a stack of one
        stack = next((j for j in range(len(theirs)) if j not in order), None)
    return order, stack


def _places(order: list[int | None]) -> list[int]:
    return [k for k, source in enumerate(order) if source is None]


def _listed(axes: Sequence[Axis]) -> str:
    if any(axis.name for axis in axes):
        return f"the axes ({', '.join(f'{one.name} {one.size}'.strip() for one in axes)})"
    return f"shape {tuple(axis.size for axis in axes)}"


def _alike(theirs: Axis, ours: Axis) -> bool:
    if theirs.size != ours.size or not (theirs.coordinates and ours.coordinates):
        return theirs.size == ours.size
    return np.allclose(sorted(theirs.coordinates), sorted(ours.coordinates))


def coordinates_in(theirs: Axis, ours: Axis, what: object) -> np.ndarray:
    """Their coordinates in our units."""
    calendars = [one.attrs.get("calendar", "standard").lower() for one in (theirs, ours)]
    kinds = {
        "standard" if "gregorian" in one else one.replace("365_day", "noleap") for one in calendars
    }
    require(
        len(kinds) == 1 or " since " not in ours.units,
        f"{what} has the calendar {calendars[0]}, and not {calendars[1]}{AS_IS}",
    )
    factor, offset = conversion(theirs.units, ours.units, f"{theirs.name} of {what}", calendars[0])
    if {theirs.attrs.get("positive", "").lower(), ours.attrs.get("positive", "").lower()} == {
        "up",
        "down",
    }:
        factor = -factor
    return factor * theirs.known + offset


def _cells(
    array: Array, theirs: Axis, ours: Axis, sizes: list[int] | None, gaps: bool
) -> tuple[np.ndarray, Axis]:
    """Their cell for each cell of the result, or -1; and the result's axis."""
    if theirs.labels and ours.labels and theirs.labels != ours.labels:
        named = {label: k for k, label in enumerate(theirs.labels)}
        cells = np.array([named.get(label, -1) for label in ours.labels])
        require(
            (cells.max() if gaps else cells.min()) >= 0,
            f"{theirs.name} is {theirs.labels} in {array}, and {ours.labels} in training{AS_IS}",
        )
        return cells, ours
    if not (theirs.coordinates and ours.coordinates):
        if (
            theirs.stem
            and ours.coordinates
            and ours.role in ("X", "Y")
            and not ours.name.endswith(OFFSET)
        ):
            warnings.warn(
                f"{theirs.name} of {array} has no coordinates, so its order is taken on trust",
                stacklevel=2,
            )
        return np.arange(theirs.size), ours.resized(theirs.size) if ours.name else theirs
    places = coordinates_in(theirs, ours, array)
    if ours.name.endswith(OFFSET):
        places = places - (places.min() if ours.known[-1] > 0 else places.max())
    if np.array_equal(places, ours.known):
        return np.arange(theirs.size), ours
    for size in dict.fromkeys(sizes or [ours.size]):
        cells, between = _nearest(places, ours.resized(size), ours.period)
        if not between and (cells.max() if gaps else cells.min()) >= 0:
            break
    else:
        if theirs.size != ours.size and (sizes is None or theirs.size in sizes):
            fractions, size = ours.locate(places), theirs.size
            cells = np.argsort(fractions)
            if np.all(abs(fractions[cells] - ours.fractions(size)) < 0.51 / min(size, ours.size)):
                return cells, theirs.taken(cells)
        (cells, _), size = _nearest(places, ours, ours.period), ours.size
        if cells.min() < 0:
            grid = (
                ". For another grid of this domain set `grid`, and for block means `downsample`"
                * bool(sizes)
            )
            raise FdmError(
                f"{theirs.name} has {_range(theirs)} in {array}, and {_range(ours)} in "
                f"training{AS_IS}{grid}"
            )
    if theirs.name != EXAMPLES and (unused := theirs.size - len(set(cells) - {-1})):
        warnings.warn(
            f"{unused:,} of the {theirs.size:,} {theirs.name} cells of {array} are not on the "
            "model's grid, and are left out",
            stacklevel=2,
        )
    return cells, ours.resized(size)


def _range(axis: Axis) -> str:
    first, last = np.take(axis.coordinates or [], [0, -1])
    return f"{axis.size:,} cells from {first:.8g} to {last:.8g} {axis.units}".strip()


def _nearest(places: np.ndarray, ours: Axis, period: float | None) -> tuple[np.ndarray, bool]:
    """The place at each of our cells or -1, and whether any other lies between our cells."""
    known, turns = ours.known, [0.0]
    if period:
        places, turns = known.min() + (places - known.min()) % period, [0.0, -period, period]
    distinct = np.unique(known)
    steps = np.diff(distinct) if len(distinct) > 1 else 1e-5 * (1 + abs(distinct))
    reach = np.interp(
        known,
        distinct,
        NEAR * np.minimum(np.r_[steps[0], steps], np.r_[steps, steps[-1]])[: len(distinct)],
    )
    tried, first = np.unique(np.add.outer(turns, places), return_index=True)
    cells = pd.Index(tried).get_indexer(known, "nearest", tolerance=reach)
    gap = abs(places - distinct[pd.Index(distinct).get_indexer(places, "nearest")])
    between = (
        (known.min() < places)
        & (places < known.max())
        & (gap > np.interp(places, np.sort(known), reach[known.argsort()]))
    )
    return np.where(cells < 0, -1, first[cells] % len(places)), bool(between.any())
