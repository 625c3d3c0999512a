"""Test examples from another file or array."""

import warnings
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
from fdm.io.scan import require_no_mark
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


def require_no_marks(split: Split) -> None:
    for rows in split.fields, split.conditions:
        if isinstance(rows, Rows):
            for array in rows.arrays:
                require_no_mark(array, rows.layout.channel_axis if len(rows.arrays) == 1 else None)


def require_unseen(test: Split, used: list[Split], strictly: bool = True) -> None:
    """Short logs of a few categories repeat by chance, and as often among the `used` examples."""
    known = [fingerprints(one.fields) for one in used if isinstance(one.fields, Rows)]
    if not (known and isinstance(test.fields, Rows)):
        return
    ours, theirs = fingerprints(test.fields), np.concatenate(known)
    counts = np.unique(theirs[theirs != 0], return_counts=True)[1]
    count, chance = (
        int(np.isin(ours[ours != 0], theirs).sum()),
        counts[counts > 1].sum() / len(theirs),
    )
    text = (
        f"{count:,} of the {len(test):,} examples of {test.fields.arrays[0].path} were trained on, "
        "so they test nothing"
    )
    explained = count <= 1.5 * chance * len(test) + 3 * bool(chance) and count < len(test)
    require(not count or explained or not strictly, f"{text}; give other examples")
    if count:
        warnings.warn(text, stacklevel=2)
