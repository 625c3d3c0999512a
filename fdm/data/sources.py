"""From a user's arrays to stacks of examples: which axis counts them, and what the others are."""

import itertools
from dataclasses import replace

import numpy as np

from fdm.errors import require
from fdm.io.align import EXAMPLES, align, coordinates_in, match
from fdm.io.array import Array
from fdm.io.lazy import Joined
from fdm.space.axis import Axis
from fdm.space.layout import Layout

Choice = int | str | None
EACH_FILE = "file"
SHORT = 12  # an axis of at most this size may hold channels


def axis_number(array: Array, choice: int | str, option: str) -> int:
    names = [axis.name for axis in array.axes]
    known = choice in names if isinstance(choice, str) else -len(names) <= choice < len(names)
    require(
        known,
        f"`{option}` is {choice}, and {array} has shape {array.shape} {' '.join(names)}".strip(),
    )
    return names.index(choice) if isinstance(choice, str) else choice % len(names)


def example_axis(array: Array, channels: int | None = None) -> int:
    """The first, unless its name puts it in space and another's says samples, or else time."""
    roles = [axis.role * (axis.size > 1 and k != channels) for k, axis in enumerate(array.axes)]
    if roles[0] != "N" and "N" in roles:
        first, other = array.axes[0].name, array.axes[roles.index("N")].name
        require(
            roles[0] != "T",
            f"the examples of {array} could lie along {first} or {other}; set `example_axis`",
        )
        return roles.index("N")
    if "T" in roles and (array.axes[0].role in ("X", "Y", "Z") or array.shape[0] == 1):
        return roles.index("T")
    others = [
        k for k, role in enumerate(roles) if not role and array.shape[k] > 1 and k != channels
    ]
    if roles[0] in ("X", "Y") and {"X", "Y"} <= set(roles) and len(others) == 1:
        return others[0]  # and not across a map
    require(
        roles[0] or len(roles) < 3 or " since " not in array.axes[-1].units or any(roles[:-1]),
        f"the examples of {array} could lie along its first axis or {array.axes[-1].name}; set "
        "`example_axis`",
    )
    return 0


def examples_first(array: Array, number: int | None) -> Array:
    """None makes the whole array one example."""
    order = [number, *(k for k in range(len(array.shape)) if k != number)]
    times = [axis for axis in array.scalars if axis.role == "T" and number is None]
    return array.arranged(order, axes=[times[0], *array.axes] if times else None)


def stacks(
    arrays: list[Array], choice: Choice, channels: Choice = None
) -> tuple[list[Array], int | None]:
    """For each variable, its examples in all files. Also the axis that they were taken along."""
    by_name: dict[str, list[Array]] = {}
    for array in arrays:
        by_name.setdefault(array.name, []).append(array)
    files = next(iter(by_name.values()))
    first, number = files[0], None
    if choice is not None and choice != EACH_FILE:
        number = axis_number(first, choice, "example_axis")
    elif choice is None and not (len(files) > 1 and _is_one_example(files)):
        number = example_axis(
            first, axis_number(first, channels, "channel_axis") if channels else None
        )

    def along(array: Array) -> int | None:
        if number is None:
            return None
        (same,) = match(array.axes, [first.axes[number]])
        lacks = first.axes[number].stem and len(array.shape) < len(first.shape)
        return same if same is not None or lacks else min(number, len(array.shape) - 1)

    found = [
        _joined([examples_first(one, along(one)) for one in parts]) for parts in by_name.values()
    ]
    return [found[0], *(paired(one, found[0], found[0].axes[1:]) for one in found[1:])], number


def _is_one_example(files: list[Array]) -> bool:
    first = files[0]
    if all(axis.role in ("X", "Y", "Z") for axis in first.axes) or len(first.shape) == 1:
        return True
    require(
        len(first.shape) > 2
        or first.axes[0].role
        or first.notes
        or first.axes[1].labels
        or any(one.shape != first.shape for one in files),
        f"each file like {first} could be one image or {first.shape[0]} curves; set "
        f"`example_axis={EACH_FILE}` or `example_axis=0`",
    )
    return False


def _joined(parts: list[Array]) -> Array:
    """In the first file's axes and units, and in the order of their times."""
    first = parts[0]
    if len(parts) == 1:
        return first
    parts = [align(one, [one.axes[0], *first.axes[1:]], first.units) for one in parts]
    for one in parts:
        require(
            one.shape[1:] == first.shape[1:],
            f"{first} has shape {first.shape} and {one} has {one.shape}",
        )
    axis = replace(
        first.axes[0], size=sum(one.shape[0] for one in parts), coordinates=None, labels=None
    )
    if first.axes[0].role == "T" and all(one.axes[0].coordinates for one in parts):
        times = [coordinates_in(one.axes[0], first.axes[0], one) for one in parts]
        order = np.argsort([one[0] for one in times], kind="stable")
        parts = [parts[k] for k in order]
        axis = replace(axis, coordinates=np.concatenate([times[k] for k in order]).tolist())
    return replace(
        first,
        values=Joined([one.values for one in parts]),
        axes=[axis, *first.axes[1:]],
        path=first.path.with_name(f"{first.path.name} and {len(parts) - 1:,} more"),
        notes=tuple(dict.fromkeys(itertools.chain(*(one.notes for one in parts)))),
    )


def paired(array: Array, other: Array, axes: list[Axis], **options: bool | None) -> Array:
    """`array` with the examples of `other` in their order, and then `axes`."""
    ours, theirs = other.axes[0], array.axes[0]
    renamed = replace(array, axes=[replace(theirs, name=EXAMPLES), *array.axes[1:]])
    comparable = theirs.stem == ours.stem or theirs.role == ours.role
    first = replace(ours, name=EXAMPLES) if comparable else Axis(size=ours.size, name=EXAMPLES)
    found = align(renamed, [first, *axes], **options)  # type: ignore[arg-type]
    require(
        found.shape[0] == ours.size and len(found.shape) == len(axes) + 1,
        f"{other} has {ours.size:,} examples of shape {other.shape[1:]}, and {array} has "
        f"{theirs.size:,} of shape {array.shape[1:]}; pairs need equal counts",
    )
    extra = theirs.size - ours.size
    note = (f"{array}: left out {extra:,} examples that {other} does not have",) * (extra > 0)
    return replace(found, axes=[ours, *found.axes[1:]], notes=found.notes + note)


def precision(arrays: list[Array]) -> str:
    """Samples are float32 unless the data has more digits than that."""
    wide = any(
        array.values.dtype.itemsize > (4 if array.values.dtype.kind == "f" else 2)
        for array in arrays
    )
    return "float64" if wide else "float32"


def describe(arrays: list[Array]) -> list[str]:
    notes = list(dict.fromkeys(note for one in arrays for note in one.notes))[:8]
    if len(arrays) > 4:
        low, high = min(one.scan.low for one in arrays), max(one.scan.high for one in arrays)
        return [f"{len(arrays)} arrays of {arrays[0].path}: values {low:.6g} to {high:.6g}", *notes]
    return [
        f"{one}: shape {one.shape}{''.join(f' {axis.name}' for axis in one.axes if axis.stem)}, "
        f"values {one.scan.low:.6g} to {one.scan.high:.6g} {one.units}"
        for one in arrays
    ] + notes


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
