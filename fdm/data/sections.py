"""The large sections or volumes that patches are cut from."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fdm.data.sources import Choice, axis_number, example_axis, precision
from fdm.errors import require
from fdm.io.align import align, converted, oriented
from fdm.io.array import Array
from fdm.io.conform import as_volume
from fdm.io.readers import SEGY, Input
from fdm.io.scan import CHUNK
from fdm.io.unpack import unpacked
from fdm.space.axis import OFFSET, Axis
from fdm.space.layout import MAX_AXIS, Layout

EACH_KEY = "key"
STRETCH, PRIME = 16, np.uint64(0x100000001B3)  # the cells and the factor of a hash


@dataclass
class Section:
    """The part of `array` that the `leading` indices select, and the channels `beside` it.

    `given` is its condition, which has the same cells, or one on some axes.
    """

    array: Array
    leading: tuple[int, ...]
    beside: tuple["Section", ...] = ()
    given: "Section | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[len(self.leading) :]

    def cut(self, corner: Sequence[int] | np.ndarray, size: Sequence[int]) -> np.ndarray:
        """(channel, *size)."""
        first = np.where(np.greater(self.shape, 1), corner, 0)
        cells = tuple(map(slice, first, first + size))
        return np.stack([one.array[one.leading + cells] for one in (self, *self.beside)])

    def slabs(self) -> Iterator[np.ndarray]:
        """All of it, in parts along its first axis."""
        rest = self.shape[1:]
        for start in range(0, self.shape[0], step := max(1, CHUNK // math.prod(rest))):
            yield self.cut([start, *[0] * len(rest)], [step, *rest])

    @cached_property
    def zeros(self) -> np.ndarray:
        """How many each trace has. A trace runs along the first axis."""
        return np.asarray(sum((part == 0).all(0).sum(0) for part in self.slabs()))

    def finite(self) -> np.ndarray | None:
        """The cells that have a value in every channel, unless all do."""
        if not any(one.array.scan.missing for one in (self, *self.beside)):
            return None
        return np.concatenate([np.isfinite(part).all(0) for part in self.slabs()])

    def marks(self) -> np.ndarray:
        """A hash of each trace, or of each stretch of a series. Those of few values have none."""
        rows: Iterable = itertools.chain.from_iterable(part[0] for part in self.slabs())
        if len(self.shape) == 1:
            series = self.cut([0], self.shape)[0]
            rows = sliding_window_view(series, min(STRETCH, len(series))).T
        marks, changes, before = np.zeros(1, np.uint64), np.zeros(1), 0
        for row in rows:
            bits = np.nan_to_num(row).astype("f4").view("u4")
            marks, changes, before = marks * PRIME + bits, changes + (bits != before), bits
        return marks[changes > min(STRETCH, self.shape[0]) // 2]

    def start(self, layout: Layout) -> list[int]:
        """Its first cell, counted from that of the first section."""
        found = []
        theirs = self.array.axes[len(self.leading) :]
        for axis, ours, origin in zip(theirs, layout.axes, layout.origins or (), strict=True):
            placed = origin is not None and axis.coordinates and axis.units == ours.units
            found.append(
                round((axis.known[0] - origin) / np.diff(axis.known).mean()) if placed else 0
            )
        return found


@dataclass
class Sections:
    """The sections of a file or of many, and the layout of a patch of them."""

    sections: list[Section]
    arrays: list[Array]
    layout: Layout


def _opened(source: Input, count: int, like: Layout | None) -> list[Array]:
    arrays = source.open([name for name, _ in like.variables] if like else ())
    if count == 3 and arrays[0].path.suffix.lower() in SEGY:
        files = itertools.groupby(arrays, lambda line: line.path)
        return [as_volume([*lines], count) for _, lines in files]
    return arrays


def open_sections(
    source: Input,
    patch: list[int],
    examples: Choice = None,
    channels: Choice = None,
    like: Layout | None = None,
) -> Sections:
    """Axes before the patch's count sections, and so do files and keys.

    They take the units, the order and the direction of `like`, or else of the first.
    """
    require(
        1 <= len(patch) <= 3 and min(patch) >= 2 and max(patch) <= MAX_AXIS,
        f"`patch` is {patch}; give 1 to 3 sizes from 2 to {MAX_AXIS}, such as [64,64]",
    )
    count = len(patch)
    arrays = _opened(source, count, like)
    groups, place = [arrays], 1 if channels == EACH_KEY else 0
    if channels == EACH_KEY:
        groups, channels = _by_name(arrays), None
    axes, labels = like and like.axes, like and like.channel_labels
    for number, group in enumerate(groups):
        units = like.variables[number][1] if like else group[0].units
        for k, array in enumerate(group):
            array, own = _arranged(array, count, examples, channels)
            array = converted(oriented(array, axes) if axes else array, units)
            if own:
                labels = labels or array.axes[-count - 1]
                array = align(array, [*array.axes[: -count - 1], labels, *array.axes[-count:]])
                require(array.shape[-count - 1] == labels.size, f"{array} has other channels")
            axes, place = axes or array.axes[-count:], place or own
            group[k] = _beside(array, groups[0][k], count) if number else array
    return _gathered([unpacked(group) for group in groups], patch, bool(channels), place)


def with_conditions(
    fields: Sections, source: Input, examples: Choice, channels: Choice, like: Layout | None
) -> Sections:
    """Give each section its condition: a field on its cells, or numbers. Each key is a channel."""
    count, firsts = len(fields.layout.axes), {id(one.array): one.array for one in fields.sections}
    groups, place = _by_name(_opened(source, count, like)), 0
    for number, group in enumerate(groups):
        require(
            len(group) == len(firsts),
            f"the fields are {len(firsts)} arrays, and the condition {group[0]} is {len(group)}",
        )
        units = like.variables[number][1] if like else group[0].units
        for k, (array, first) in enumerate(zip(group, firsts.values(), strict=True)):
            leading = first.axes[: -count - bool(fields.layout.channel_labels)]
            own = [axis_number(array, channels, "condition_channel_axis")] if channels else []
            rest = [axis for axis in range(len(array.shape)) if axis not in own]
            if len(rest) == len(leading):  # numbers, for each section
                array, place = array.arranged([*rest, *own, *[None] * count]), len(own)
            elif len(rest) >= count:
                array, place = _arranged(array, count, examples, channels)
            wanted = [*leading, *(group[k].axes[axis] for axis in own)]
            group[k] = _beside(converted(array, units), first, count, wanted)
    patch = np.minimum(fields.layout.grid, groups[0][0].shape[-count:]).tolist()
    found = _gathered([*map(unpacked, groups)], patch, bool(channels), place or len(groups) > 1)
    for section, given in zip(fields.sections, found.sections, strict=True):
        section.given = given
    return found


def _by_name(arrays: list[Array]) -> list[list[Array]]:
    names = dict.fromkeys(one.name for one in arrays)
    return [[one for one in arrays if one.name == name] for name in names]


def _arranged(array: Array, count: int, examples: Choice, channels: Choice) -> tuple[Array, int]:
    """As (..., [channel,] *grid) with `count` axes of grid, and the layout's `channel_axis`."""
    own = [axis_number(array, channels, "channel_axis")] if channels else []
    order = [k for k in range(len(array.shape)) if k not in own]
    require(len(order) >= count, f"{array} has shape {array.shape}, too few axes for the patch")
    if len(order) > count:
        if examples is None and array.axes[0].role and array.axes[order[-1]].role == "T":
            examples = example_axis(array, *own)
        first = order[0] if examples is None else axis_number(array, examples, "example_axis")
        require(first not in own, "`example_axis` and `channel_axis` name the same axis")
        order = [first, *(k for k in order if k != first)]
    grid = order[len(order) - count :]
    place = 1 + sum(k < own[0] for k in grid) if own else 0
    return array.arranged([*order[: len(order) - count], *own, *grid]), place


def _beside(array: Array, first: Array, count: int, leading: list[Axis] | None = None) -> Array:
    """On the cells of `first`. A condition has `leading` axes, and may lack any axis."""
    axes = [*(first.axes[:-count] if leading is None else leading), *first.axes[-count:]]
    found, partly = align(array, axes, partly=leading is not None), leading is not None
    require(
        len(found.shape) == len(axes)
        and all(
            n == one.size or (partly and n == 1) for n, one in zip(found.shape, axes, strict=True)
        ),
        f"{first} has shape {first.shape} and {array} has {array.shape}; with `patch` they need "
        "the same cells",
    )
    axes[-count:] = found.axes[-count:]
    picks = [np.arange(one.size) % size for one, size in zip(axes, found.shape, strict=True)]
    return found.arranged(range(len(axes)), picks, axes)


def _gathered(groups: list[list[Array]], patch: list[int], within: bool, place: int) -> Sections:
    """A group of arrays for each variable. If channels lie `within` them, there is only one."""
    require(not within or len(groups) == 1, "each key makes one channel, so name no channel axis")
    require(len({*map(len, groups)}) == 1, f"some files lack a key that {groups[0][0].path} has")
    first, count, sections = groups[0][0], len(patch) + within, []
    for arrays in zip(*groups, strict=True):
        channels = [(k,) for k in range(arrays[0].shape[-count])] if within else [()]
        for index in np.ndindex(arrays[0].shape[:-count]):
            head, *rest = (Section(one, index + k) for one in arrays for k in channels)
            sections.append(replace(head, beside=tuple(rest)))
    names = [group[0].name * (len(group) == 1 or len(groups) > 1) for group in groups]
    axes, everything = first.axes[-len(patch) :], [*itertools.chain(*groups)]
    layout = Layout(
        axes=[*map(_patch_axis, axes, patch)],
        channels=1 + len(sections[0].beside),
        channel_axis=int(place) or None,
        channel_labels=first.axes[-count] if within else None,
        variables=[[k or "samples", one[0].units] for k, one in zip(names, groups, strict=True)],
        attrs={k: one[0].attrs for k, one in zip(names, groups, strict=True) if k},
        dtype=precision(everything),
        picture="seismic" if first.path.suffix.lower() in SEGY else "",
        origins=[float(one.known[0]) if one.coordinates else None for one in axes],
    )
    return Sections(sections, everything, layout)


def _patch_axis(axis: Axis, size: int) -> Axis:
    """With coordinates that count from the patch's corner."""
    if size == axis.size:
        return axis
    known = axis.coordinates and axis.size > size
    return Axis(
        size=size,
        name=axis.name and axis.name + OFFSET,
        units=axis.units.partition(" since ")[0],
        coordinates=(axis.known[:size] - axis.known[0]).tolist() if known else None,
        attrs={k: v for k, v in axis.attrs.items() if k in ("axis", "positive")},
    )
