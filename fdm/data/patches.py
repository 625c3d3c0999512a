"""Cut examples from large sections or volumes, in regions that do not overlap."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fdm.data.sources import Choice, axis_number, example_axis, examples_first
from fdm.errors import FdmError, require
from fdm.io.align import as_volume, converted, oriented
from fdm.io.array import CHUNK, Array
from fdm.io.readers import SEGY, Input
from fdm.io.unpack import unpacked
from fdm.space.axis import OFFSET, Axis

HELD_OUT = 0.15  # the share for validation, and again for testing
MAX_PATCHES = 2**20


@dataclass
class Section:
    """One section or volume: the part of `array` that the `leading` indices select."""

    array: Array
    leading: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[len(self.leading) :]

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return self.array[self.leading + index]

    @cached_property
    def live(self) -> np.ndarray:
        """Which traces are alive. A trace runs along the first axis; a dead one is all zero."""
        live = np.zeros(self.shape[1:], bool)
        step = max(1, CHUNK // live.size)
        for start in range(0, self.shape[0], step):
            live |= self[slice(start, start + step),].any(0)
        return live


@dataclass
class Patches:
    """A stack of patches. Each row of `corners` is a section's number and a patch's first cell."""

    sections: list[Section]
    patch: tuple[int, ...]
    corners: np.ndarray

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        cut = [
            self.sections[number][tuple(map(slice, corner, np.add(corner, self.patch)))]
            for number, *corner in self.corners[indices]
        ]
        return np.stack(cut)[:, None]

    def axes(self) -> list[Axis]:
        """The section's axes, with coordinates that count from the patch's corner."""
        axes = []
        for axis, size in zip(
            self.sections[0].array.axes[-len(self.patch) :], self.patch, strict=True
        ):
            if size < axis.size:
                axis = Axis(
                    size=size,
                    name=axis.name and axis.name + OFFSET,
                    units=axis.units.partition(" since ")[0],
                    coordinates=axis.coordinates and (axis.known[:size] - axis.known[0]).tolist(),
                    attrs={k: v for k, v in axis.attrs.items() if k in ("axis", "positive")},
                )
            axes.append(axis)
        return axes


def open_sections(
    source: Input, patch: list[int], along: Choice = None
) -> tuple[list[Section], list[str]]:
    """The sections that patches fit into, and notes on what is left out.

    Axes before the patch's count sections.
    """
    require(
        1 <= len(patch) <= 3 and min(patch) >= 2,
        f"`patch` is {patch}; give 1 to 3 sizes of at least 2, such as [64,64]",
    )
    arrays = source.open()
    if len(patch) == 3 and arrays[0].path.suffix.lower() in SEGY:
        files = itertools.groupby(arrays, lambda line: line.path)
        arrays = [as_volume([*lines]) for _, lines in files]
    for k, array in enumerate(arrays):
        extra = len(array.shape) - len(patch)
        require(extra >= 0, f"{array} has shape {array.shape}, too few axes for {patch}")
        if extra:
            last = along is not None or (array.axes[0].role and array.axes[-1].role == "T")
            chosen = example_axis(array) if along is None and last else along or 0
            array = examples_first(array, axis_number(array, chosen, "example_axis"))
        arrays[k] = converted(
            oriented(array, arrays[0].axes[-len(patch) :]) if k else array, arrays[0].units
        )
    sections = []
    for array in unpacked(arrays):
        require(array.scan.low < array.scan.high or len(arrays) > 1, f"{array} is constant")
        sections += [Section(array, index) for index in np.ndindex(array.shape[: -len(patch)])]
    fitting = [one for one in sections if np.all(np.greater_equal(one.shape, patch))]
    require(
        fitting,
        f"the patch {patch} does not fit into {sections[0].array}, whose sections have shape "
        f"{sections[0].shape}; lower `patch`",
    )
    notes = []
    if small := len(sections) - len(fitting):
        notes.append(
            f"{small:,} of {len(sections):,} sections are smaller than the patch, and left out"
        )
    if dead := sum(int((~one.live).sum()) for one in fitting):
        notes.append(f"{dead:,} traces are dead or all zero; patches that hold one are left out")
    return fitting, notes


def split_patches(sections: list[Section], patch: list[int]) -> list[Patches]:
    """Training, validation and test patches. Only training patches overlap each other.

    Every section is cut across at the same places, so parallel lines hold out the same ground.
    Sections too small for that are shared out whole.
    """
    shapes = np.array([section.shape for section in sections])
    live = [section.live for section in sections]
    extent = shapes.max(0)
    if len(patch) > 1:  # dead traces at the end must not use up the test region
        extent[-1] = max(np.nonzero(alive)[-1].max(initial=0) + 1 for alive in live)
    spacing = (shapes.prod(1).sum() / MAX_PATCHES) ** (1 / len(patch))
    dense = [max(size // 16, math.ceil(spacing)) for size in patch]

    def cut(numbers: np.ndarray, axis: int, low: int, high: int, stride: list[int]) -> Patches:
        corners = [np.empty((0, len(patch) + 1), int)]
        for number in numbers:
            ranges = [(0, size) for size in shapes[number]]
            ranges[axis] = (low, min(high, shapes[number][axis]))
            starts = [
                np.arange(first, last - size + 1, step)
                for (first, last), size, step in zip(ranges, patch, stride, strict=True)
            ]
            found = np.stack(np.meshgrid([number], *starts, indexing="ij"), -1)
            found = found.reshape(-1, len(patch) + 1)
            if len(patch) > 1:
                windows = sliding_window_view(live[number], patch[1:])
                whole = np.asarray(windows.all(tuple(range(1 - len(patch), 0))))
                found = found[whole[tuple(found[:, 2:].T)]]
            else:
                found = found[: len(found) * bool(live[number])]
            corners.append(found)
        return Patches(sections, tuple(patch), np.concatenate(corners))

    everything = np.arange(len(sections))
    plans = []
    for axis in reversed(range(len(patch))):
        end, width = extent[axis], max(patch[axis], int(HELD_OUT * extent[axis]))
        edges = [0, end - 2 * width, end - width, end]
        plans.append([(everything, axis, edges[k], edges[k + 1]) for k in range(3)])
    count = max(1, int(HELD_OUT * len(sections)))
    groups = np.split(everything, [max(0, len(sections) - 2 * count), len(sections) - count])
    plans.insert(1, [(group, 0, 0, extent[0]) for group in groups])
    for plan in plans:
        if plan[0][3] < patch[plan[0][1]]:
            continue
        parts = [
            cut(*region, step) for region, step in zip(plan, (dense, patch, patch), strict=True)
        ]
        if len(parts[0]) >= 2 and all(len(part) for part in parts):
            return parts
    raise FdmError(
        f"{sections[0].array} has no room for separate training, validation and test patches of "
        f"{patch} without dead traces; choose a smaller patch"
    )
