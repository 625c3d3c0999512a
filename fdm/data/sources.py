"""From a user's arrays to stacks of examples: which axis counts them, and what the others are."""

import itertools
from dataclasses import replace

import numpy as np

from fdm.errors import require
from fdm.io.align import EXAMPLES, align, coordinates_in, match
from fdm.io.array import Array
from fdm.io.lazy import Joined
from fdm.space.axis import Axis

Choice = int | str | None
EACH_FILE = "file"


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
            f"{first} has shape {first.shape} and {one} has {one.shape}; files on coarser grids "
            "go in `coarse_path`",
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
