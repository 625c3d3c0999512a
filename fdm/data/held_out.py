"""Test examples from another file or array."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fdm.data.batches import Split
from fdm.data.sources import Choice, paired, stacks
from fdm.data.splits import fingerprints
from fdm.errors import require
from fdm.io.array import Array, Rows
from fdm.io.conform import conform
from fdm.io.readers import Input
from fdm.io.unpack import unpacked
from fdm.space.layout import Layout, squeezed


def open_like(
    layout: Layout,
    condition_layout: Layout | None,
    fields: Input,
    condition: Input,
    example_axis: Choice = None,
) -> Split:
    """More examples of a known layout. Their conditions may be in the same file."""

    def aligned(source: Input, like: Layout) -> list[Array]:
        arrays = source.open([name for name, _ in like.variables])
        if example_axis is not None or len(source.paths()) > 1:
            arrays = stacks(arrays, example_axis)[0]
        arrays = conform(arrays, like)
        shape = like.shape() if len(arrays) == 1 else like.grid
        require(
            squeezed(arrays[0].shape[1:]) == squeezed(shape),
            f"{arrays[0]} has shape {arrays[0].shape}, and training's examples had {shape}",
        )
        return arrays

    def rows(arrays: list[Array], like: Layout) -> Rows:
        arrays = unpacked([paired(one, first[0], one.axes[1:]) for one in arrays])
        return Rows(arrays, like, np.arange(arrays[0].shape[0]))

    found = Split(rows(first := aligned(fields, layout), layout))
    if condition_layout is None:
        require(
            condition.source is None, "this model was not trained on pairs; leave out `condition`"
        )
        return found
    if condition.source is None:
        named = isinstance(fields.source, str | Path) or hasattr(fields.source, "data_vars")
        in_same = named and (condition.key or condition_layout.variables[0][0] != "samples")
        require(in_same, "held-out fields need their `condition`")
        condition = replace(condition, source=fields.source)
    found.conditions = rows(aligned(condition, condition_layout), condition_layout)
    for array in found.conditions.arrays:
        array.require_whole("a condition must be whole")
    return found


def require_unseen(test: Split, train: Split) -> None:
    if isinstance(test.fields, Rows) and isinstance(train.fields, Rows):
        ours, theirs = fingerprints(test.fields), fingerprints(train.fields)
        count = int(np.isin(ours[ours != 0], theirs).sum())
        require(
            not count,
            f"{count:,} of the {len(test):,} examples of {test.fields.arrays[0].path} were trained "
            "on, so they test nothing; give other examples",
        )
