"""More training examples, from files that hold the same domain on coarser grids."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy
import torch

from fdm.data.base import Examples
from fdm.data.batches import Split
from fdm.data.held_out import require_no_marks
from fdm.data.layouts import gaps_of
from fdm.data.sources import Choice, describe, stacks
from fdm.errors import require
from fdm.io.array import Rows
from fdm.io.conform import conform
from fdm.io.readers import Input
from fdm.io.unpack import unpacked
from fdm.space.axis import Axis
from fdm.space.coarse import nearest
from fdm.space.layout import Layout, Stack

TWIN = 0.5  # of the squared distance to the third nearest coarse example that is no neighbour


def read_coarse(source: Input, layout: Layout, example_axis: Choice) -> list[Rows]:
    """One stack for each grid, finest first."""
    by_grid = defaultdict(list)
    for array in source.open([name for name, _ in layout.variables]):
        by_grid[stacks([array], example_axis)[0][0].shape[1:]].append(array)
    found = []
    for arrays in by_grid.values():
        arrays = unpacked(conform(stacks(arrays, example_axis)[0], layout, None))
        shape = list(arrays[0].shape[1:])
        if len(arrays) == 1 and layout.channel_axis:
            channels = shape.pop(layout.channel_axis - 1)
            require(channels == layout.channels, f"{arrays[0]} has {channels} channels")
        require(
            tuple(shape) != layout.grid and all(np.less_equal(shape, layout.grid)),
            f"{arrays[0]} has the grid {shape}, which is not coarser than {list(layout.grid)}; "
            "give the finest examples as `path`",
        )
        own = replace(layout, axes=[*map(Axis.resized, layout.axes, shape)])
        rows = Rows(arrays, own, np.arange(arrays[0].shape[0]))
        found.append(replace(rows, indices=np.flatnonzero(rows.valued())))
    return sorted(found, key=lambda rows: -rows.layout.size)


def twins(coarse: Rows, held_out: Stack, memory: int) -> np.ndarray:
    """Coarse examples that are held-out ones on another grid, and their neighbours in a series."""

    def flat(stack: Stack) -> Iterator[torch.Tensor]:
        for part in np.array_split(np.arange(len(stack)), 1 + len(stack) // 64):
            yield nearest(torch.from_numpy(stack[part]).double(), coarse.layout.grid).flatten(2)

    theirs = torch.cat([*flat(held_out)])
    shared = (theirs[0] + next(flat(coarse))[0]).isfinite()  # two grids differ along a coast
    mean = theirs.nanmean((0, 2), keepdim=True)
    unit = (theirs - mean).square().nanmean((0, 2), keepdim=True).sqrt()

    def scaled(x: torch.Tensor) -> torch.Tensor:
        return ((x - mean) / unit).nan_to_num(0, 0, 0)[:, shared]

    squares = torch.cat([torch.cdist(scaled(theirs), scaled(x)) for x in flat(coarse)], 1).square()
    other = squares.kthvalue(min(3 + 2 * memory, len(coarse)), keepdim=True).values
    found = (squares <= TWIN * other).any(0).numpy()
    return np.flatnonzero(scipy.ndimage.maximum_filter1d(found, 2 * memory + 1, mode="constant"))


def with_coarse(examples: Examples, source: Input, example_axis: Choice, marks: bool) -> Examples:
    require(not examples.condition_layout, "coarse examples take no condition; leave one out")
    found, notes = read_coarse(source, examples.layout, example_axis), []
    for rows in found:
        if marks:
            require_no_marks(Split(rows))
        gaps = gaps_of(rows)
        require(not (gaps and gaps.share), f"{rows.arrays[0]} has gaps that move; fill them first")
        require(
            examples.gaps or not gaps, f"{rows.arrays[0]} lacks cells that the fine examples have"
        )
        alike = [
            twins(rows, one.fields, examples.memory)
            for one in (examples.validation, examples.test)
            if len(one)
        ]
        rows.indices = np.delete(rows.indices, same := np.unique(np.concatenate(alike)))
        notes += [*describe(rows.arrays), f"{len(rows):,} coarse examples train too"]
        notes[-1] += f"; {len(same):,} like held-out ones are left out" * bool(len(same))
    checksums = [array.scan.checksum for rows in found for array in rows.arrays]
    return replace(
        examples,
        train=replace(examples.train, coarse=[rows for rows in found if len(rows)]),
        identity=examples.identity | {"coarse": checksums},
        notes=examples.notes + notes,
    )
