"""More training examples, from files that hold the same domain on coarser grids."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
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

TWIN = 0.5  # of the squared distance to the third nearest coarse example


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


def twins(coarse: Rows, held_out: Stack) -> np.ndarray:
    """Coarse examples that are held-out ones on another grid."""

    def flat(fields: np.ndarray) -> torch.Tensor:
        return (
            nearest(torch.from_numpy(fields).double(), coarse.layout.grid).nan_to_num().flatten(2)
        )

    def parts(stack: Stack) -> list[np.ndarray]:
        return np.array_split(np.arange(len(stack)), 1 + len(stack) // 64)

    theirs = torch.cat([flat(held_out[part]) for part in parts(held_out)])
    unit = theirs.std((0, 2), keepdim=True).clamp(min=1e-300)
    theirs = (theirs / unit).flatten(1)
    gaps = [torch.cdist(theirs, (flat(coarse[part]) / unit).flatten(1)) for part in parts(coarse)]
    squares = torch.cat(gaps, 1).square()
    third = squares.topk(min(3, len(coarse)), largest=False).values[:, -1:]
    return (squares <= TWIN * third).any(0).nonzero()[:, 0].numpy()


def with_coarse(examples: Examples, source: Input, example_axis: Choice, marks: bool) -> Examples:
    require(not examples.condition_layout, "coarse examples take no condition; leave one out")
    found, notes = read_coarse(source, examples.layout, example_axis), []
    for rows in found:
        if marks:
            require_no_marks(Split(rows))
        gaps = gaps_of(rows)
        require(not (gaps and gaps.share), f"{rows.arrays[0]} has gaps that move; fill them first")
        alike = [
            twins(rows, one.fields) for one in (examples.validation, examples.test) if len(one)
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
