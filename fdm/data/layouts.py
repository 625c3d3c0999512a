"""What the axes after the examples are: channels, a grid, and a condition's share of it."""

from dataclasses import replace

import numpy as np

from fdm.data.sources import EACH_FILE, Choice, axis_number, paired, precision, stacks
from fdm.errors import require
from fdm.io.align import match
from fdm.io.array import Array, Rows
from fdm.io.readers import Input
from fdm.space.gaps import Gaps
from fdm.space.layout import MAX_AXIS, Layout

SHORT = 12  # an axis of at most this size may hold channels


def read_fields(
    source: Input, examples: Choice, channels: Choice, periodic: list[int | str] | None
) -> tuple[list[Array], Layout]:
    stored = source.open()
    arrays, along = stacks(stored, examples, channels)
    layout = layout_of(arrays, _moved(stored[0], along, channels, "channel_axis"), "channel_axis")
    require(
        1 <= len(layout.axes) <= 3 and max(layout.grid) <= MAX_AXIS,
        f"{arrays[0]} has shape {arrays[0].shape}; after the axis that counts examples, fdm "
        f"needs 1 to 3 axes of at most {MAX_AXIS} cells, or `patch`",
    )
    if periodic is None:
        return arrays, layout
    require(np.ndim(periodic), "`periodic` must be a list of axes, such as [1]")
    own = layout.channel_axis if len(arrays) == 1 else None
    numbers = [axis for axis in range(1, len(arrays[0].shape)) if axis != own]
    chosen = {_moved(stored[0], along, axis, "periodic", none=False) for axis in periodic}
    require(
        chosen <= set(numbers),
        f"`periodic` is {periodic}, and not all of those are axes of the grid in {stored[0]}; "
        "the axis of examples counts too",
    )
    pairs = zip(layout.axes, numbers, strict=True)
    axes = [replace(axis, basis="fourier" if k in chosen else "cosine") for axis, k in pairs]
    return arrays, replace(layout, axes=axes)


def read_conditions(
    source: Input, fields: Array, target: Layout, examples: Choice, channels: Choice
) -> tuple[list[Array], Layout]:
    """Their examples lie along the axis of the fields' name, or else as `examples` counts."""
    stored = source.open()
    if fields.axes[0].name in [axis.name for axis in stored[0].axes if axis.stem]:
        examples = fields.axes[0].name
    elif len(stored[0].shape) == 1 or (isinstance(examples, str) and examples != EACH_FILE):
        examples = None
    arrays, along = stacks(stored, examples, channels)
    channel_axis = _moved(stored[0], along, channels, "condition_channel_axis")
    return conditions_of(arrays, fields, target, channel_axis)


def _moved(
    stored: Array, along: int | None, choice: Choice, option: str, none: bool = True
) -> int | None:
    """An axis of `stored` by number, once the examples come first. With `none`, 0 is no axis."""
    if choice is None or (none and choice == 0):
        return choice  # type: ignore[return-value]
    number = axis_number(stored, choice, option)
    return 0 if number == along else number + (along is None or number < along)


def layout_of(arrays: list[Array], channel_axis: int | None, option: str) -> Layout:
    """`channel_axis` 0 means that there is none, and None that the shape must show it."""
    first, shape = arrays[0], arrays[0].shape
    for other in arrays:
        require(other.shape == shape, f"{first} has shape {shape} and {other} has {other.shape}")
    layout = Layout(
        axes=first.axes[1:],
        variables=[[array.name or "samples", array.units] for array in arrays],
        attrs={array.name or "samples": array.attrs for array in arrays if array.attrs},
        dtype=precision(arrays),
    )
    if len(arrays) > 1:
        require(not channel_axis, f"each key makes one channel, so leave out `{option}`")
        return replace(layout, channels=len(arrays), channel_axis=1)
    if channel_axis is None and len(shape) > 2:
        short = [
            axis
            for axis, size in enumerate(shape)
            if axis
            and (size <= 4 or (size <= SHORT and 4 * size <= sorted(shape[1:])[1]))
            and (size == 1 or first.axes[axis].role not in ("X", "Y"))
        ]
        ones = [axis for axis in short if shape[axis] == 1]
        require(
            short == ones and (ones or len(shape) < 5),
            f"axis {min(set(short) - set(ones), default=1)} of {first}, shape {shape}, could hold "
            f"channels or be part of the grid; set `{option}` to their axis, or to 0 for none",
        )
        channel_axis = ones[0] if ones else 0
    axis = axis_number(first, channel_axis or 0, option)
    return replace(
        layout,
        axes=[one for index, one in enumerate(first.axes) if index not in (0, axis)],
        channels=shape[axis] if axis else 1,
        channel_axis=axis or None,
        channel_labels=first.axes[axis] if axis else None,
    )


def conditions_of(
    arrays: list[Array], fields: Array, target: Layout, channel_axis: int | None
) -> tuple[list[Array], Layout]:
    """A condition has the target's axes or some of them, and is constant along the others.

    Axes without names are taken for the target's last ones.
    """
    first, option = arrays[0], "condition_channel_axis"
    matched = [] if first.as_is else match(first.axes[1:], target.axes)
    spare = [k + 1 for k in range(len(first.shape) - 1) if k not in matched]
    if (
        channel_axis is None
        and len(first.shape) == 2
        and 1 not in [k + 1 for k in matched if k is not None]
    ):
        table, size = first.axes[1].labels, first.shape[1]
        require(
            table or not 1 < size <= SHORT or size == target.grid[-1] or len(arrays) > 1,
            f"the condition {first} could be {size} numbers or a profile along the last axis; set "
            f"`{option}` to 1 for numbers, or to 0 for a profile",
        )
        channel_axis = int(bool(table) and size != target.grid[-1])
    elif channel_axis is None and len(first.shape) - 1 <= len(target.axes):
        channel_axis = 0
    elif channel_axis is None:
        channel_axis = spare[0] if len(spare) == 1 else target.channel_axis
    if channel_axis and len(arrays) == 1 and not first.axes[channel_axis].stem:
        axes = [
            replace(one, name="channel") if k == channel_axis else one
            for k, one in enumerate(first.axes)
        ]
        arrays = [replace(first, axes=axes, as_is=False)]
    own = layout_of(arrays, channel_axis, option)
    missing = len(target.axes) - len(own.axes)
    require(missing >= 0, f"the condition {first} has more axes than the target")
    place = own.channel_axis and own.channel_axis + missing * (own.channel_axis > 1)
    axes = replace(own, axes=target.axes, channel_axis=place).variable_axes()
    arrays = [paired(one, fields, axes, sizes=None, partly=True) for one in arrays]
    return arrays, layout_of(arrays, place if len(arrays) == 1 and place else 0, option)


def gaps_of(rows: Rows) -> Gaps | None:
    if not any(array.scan.missing for array in rows.arrays):
        return None
    for array in rows.arrays:
        require(
            array.scan.seen.any(),
            f"{array} has no value that is not missing. {' '.join(array.notes)}",
        )
    seen = np.stack([array.scan.seen for array in rows.arrays]).reshape(1, *rows.layout.shape())
    seen = rows.layout.from_file(seen)[0]
    count = rows.valued().sum()
    return Gaps(None if seen.all() else seen > 0, float(1 - seen[seen > 0].mean() / count))
