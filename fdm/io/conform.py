"""Align a file's arrays with all the variables of a layout."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fdm.errors import require
from fdm.io.align import align
from fdm.io.array import Array
from fdm.space.axis import Axis
from fdm.space.layout import WORDS, Layout


def conform(
    arrays: list[Array],
    layout: Layout,
    grids: Sequence[Sequence[int]] | None = (),
    gaps: bool = False,
) -> list[Array]:
    """One aligned array for each of the layout's variables, or one that holds all channels.

    `grids` are others that they may lie on, or None for any. With `gaps`, a variable that is not
    given is all NaN.
    """
    names, units = zip(*layout.variables, strict=True)
    require(
        len({(array.name, array.path) for array in arrays})
        == len({array.name for array in arrays}),
        f"{arrays[0].path} is one of several files with the same array; give one file here",
    )
    if len(arrays) > 1 and not arrays[0].name:  # the lines of a SEG-Y file
        arrays = [as_volume(arrays, len(layout.axes))]
    axes = layout.variable_axes()
    sizes = [[axis.size for axis in layout.variable_axes(tuple(grid))] for grid in grids or ()]
    given = {array.name: array for array in arrays}
    if len(names) > 1 and set(given) <= set(names) and (gaps or len(given) == len(names)):
        blank = replace(arrays[0], values=np.broadcast_to(np.nan, arrays[0].shape), units="")
        arrays = [given.get(name, blank) for name in names]
    elif len(names) > 1 and len(arrays) == 1:
        require(
            arrays[0].as_is or not any(map(layout.labels, names)),
            f"{arrays[0]} must hold {', '.join(names)} by name, since some are text",
        )
        axes = [Axis(size=len(names), name="variable", labels=list(names)), *axes]
        sizes, units = [[len(names), *one] for one in sizes], (units[0] * (len(set(units)) == 1),)
    elif len(names) == 1 and len(arrays) > 1:
        axes, sizes, units = layout.axes, [*map(list, grids or ())], units * len(arrays)
    require(
        len(arrays) in (1, layout.channels),
        f"{arrays[0].path} gives {len(arrays)} arrays, for {layout.channels} channels",
    )
    if len(arrays) == len(names):
        arrays = [
            _in_words(one, layout.labels(name)) for one, name in zip(arrays, names, strict=True)
        ]
    found = [
        align(array, axes, unit, sizes=None if grids is None else sizes, gaps=gaps)
        for array, unit in zip(arrays, units, strict=True)
    ]
    shapes = {array.shape for array in found}
    require(len(shapes) == 1, f"the arrays of {arrays[0].path} differ in shape: {sorted(shapes)}")
    return found


def _in_words(array: Array, known: list[str] | None) -> Array:
    """Text, as the numbers that training gave to its values."""
    words = json.loads(array.attrs.get(WORDS, "null"))
    if not words and (not known or array.as_is):
        return array
    require(
        words and known and set(words) <= set(known),
        f"the condition is {', '.join(words or ['numbers'])}, and training had "
        f"{', '.join(known or ['numbers'])}",
    )
    codes = np.array([(known or []).index(word) for word in words])
    return replace(array, values=codes[array[...].astype(int)])


def as_volume(lines: list[Array], count: int) -> Array:
    """(time, line, trace). On a grid of `count` 3 axes, line is the inline however it is sorted."""
    first = lines[0]
    require(
        len({line.shape for line in lines}) == 1,
        f"the lines of {first.path} differ in length, so they form no volume; pad them with dead "
        "traces, or give one line",
    )
    across = count == 3 and first.axes[1].attrs.get("long_name") == "inline"
    names = ["trace", "line"] if across else ["line", "trace"]
    sizes = zip((len(lines), first.shape[1]), names, strict=True)
    axes = [first.axes[0], *(Axis(size=size, name=name) for size, name in sizes)]
    return replace(first, values=np.stack([line.values for line in lines], 1), axes=axes)
