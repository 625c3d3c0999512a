"""Cut examples from large sections or volumes, in regions that do not overlap."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fdm.data.sources import Choice, axis_number, example_axis, examples_first
from fdm.data.splits import HELD_OUT
from fdm.errors import FdmError, require
from fdm.io.align import converted, oriented
from fdm.io.array import Array
from fdm.io.conform import as_volume
from fdm.io.readers import SEGY, Input
from fdm.io.scan import CHUNK
from fdm.io.unpack import unpacked
from fdm.space.axis import OFFSET, Axis

MAX_PATCHES = 2**20
LEAST_KNOWN = 0.3  # of a patch with gaps
CROSSING = 0.2  # the sine of the angle between two lines that are not parallel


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
    def zeros(self) -> np.ndarray:
        """How many each trace has. A trace runs along the first axis."""
        step = max(1, CHUNK // math.prod(self.shape[1:]))
        parts = (self[slice(start, start + step),] for start in range(0, self.shape[0], step))
        return np.asarray(sum((part == 0).sum(0) for part in parts))

    def known(self, corners: np.ndarray, patch: list[int], dead: np.ndarray) -> np.ndarray:
        """The share of each patch's cells that have a value, from a table of running sums."""
        if self.array.scan.missing:
            cells = np.isfinite(self[()]) & ~dead
        elif len(patch) > 1:
            cells, corners, patch = ~dead, corners[:, 1:], patch[1:]
        else:
            return np.full(len(corners), float(not dead))
        sums = np.pad(cells, (1, 0)).astype(np.int32)
        for axis in range(sums.ndim):
            sums.cumsum(axis, out=sums)
        ends = np.array([*np.ndindex(*[2] * sums.ndim)])
        terms = [(-1) ** (end == 0).sum() * sums[*(corners + end * patch).T] for end in ends]
        return np.sum(terms, 0) / math.prod(patch)


@dataclass
class Patches:
    """A stack of patches. Each row of `corners` is a section's number and a patch's first cell."""

    sections: list[Section]
    patch: tuple[int, ...]
    corners: np.ndarray
    missing: float = 0.0  # the share of their cells
    dead: list[np.ndarray] | None = None  # each section's traces that are gaps
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        cut = [
            self.sections[number][tuple(map(slice, corner, np.add(corner, self.patch)))]
            for number, *corner in self.corners[indices]
        ]
        for one, (number, _, *corner) in zip(cut, self.corners[indices], strict=True):
            if self.dead:
                one[:, self.dead[number][*map(slice, corner, np.add(corner, self.patch[1:]))]] = (
                    np.nan
                )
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
    return fitting, notes


def dead_traces(sections: list[Section], always: bool) -> list[np.ndarray]:
    """Those that are all zero, unless zero is an ordinary value of the data, as it is of rain."""
    dead = [one.zeros == one.shape[0] for one in sections]
    elsewhere = sum(int(one.zeros[~gone].sum()) for one, gone in zip(sections, dead, strict=True))
    signed = any(
        one.array.scan.low < -0.1 * one.array.scan.high or one.array.places is not None
        for one in sections
    )
    ordinary = not signed and elsewhere > 0.01 * sum(math.prod(one.shape) for one in sections)
    return [one & (always or not ordinary) for one in dead]


def grounds(sections: list[Section]) -> list[np.ndarray] | None:
    """For lines that cross: each trace's split, by its place along the survey's longest side."""
    places = [one.array.places for one in sections if one.array.places is not None]
    if len(places) < len(sections) or len(sections[0].shape) != 2:
        return None
    ways = np.array([one[-1] - one[0] for one in places], float)
    ways /= np.linalg.norm(ways, axis=1, keepdims=True).clip(1e-9)
    if abs(ways @ ways[0, ::-1].dot([[1, 0], [0, -1]])).max() < CROSSING:
        return None
    whole = np.concatenate(places).astype(float)
    side = np.linalg.eigh(np.cov(whole.T))[1][:, -1]
    side *= np.sign(side[abs(side).argmax()])
    edges = np.quantile(whole @ side, [1 - 2 * HELD_OUT, 1 - HELD_OUT])
    return [np.digitize(one @ side, edges) for one in places]


def split_patches(
    sections: list[Section], patch: list[int], released: bool = False, whole: bool = False
) -> list[Patches]:
    """Training, validation and test patches. Only training patches overlap each other.

    Every section is cut across at the same places, so parallel lines hold out the same ground.
    Sections too small for that are shared out whole. Patches with gaps are used if they are the
    most, unless all must be `whole`. With `released` it splits as format 2 did.
    """
    shapes, dead = np.array([one.shape for one in sections]), dead_traces(sections, released)
    extent, ground = shapes.max(0), None if released else grounds(sections)
    if len(patch) > 1:  # dead traces at the end must not use up the test region
        extent[-1] = max(np.nonzero(~one)[-1].max(initial=0) + 1 for one in dead)
    spacing = (shapes.prod(1).sum() / MAX_PATCHES) ** (1 / len(patch))
    dense = [max(size // 16, math.ceil(spacing)) for size in patch]

    def cut(
        part: int, numbers: np.ndarray, axis: int, low: int, high: int
    ) -> tuple[np.ndarray, ...]:
        """The corners, and the share of each patch that is known."""
        corners, shares = [np.empty((0, len(patch) + 1), int)], [np.empty(0)]
        for number in numbers:
            ranges = [(0, size) for size in shapes[number]]
            ranges[axis] = (low, min(high, shapes[number][axis]))
            starts = [
                np.arange(first, last - size + 1, step)
                for (first, last), size, step in zip(
                    ranges, patch, patch if part else dense, strict=True
                )
            ]
            found = np.stack(np.meshgrid([number], *starts, indexing="ij"), -1)
            found = found.reshape(-1, len(patch) + 1)
            if ground:
                found = found[
                    sliding_window_view(ground[number] == part, patch[1])[found[:, 2]].all(1)
                ]
            corners.append(found)
            shares.append(sections[number].known(found[:, 1:], patch, dead[number]))
        return np.concatenate(corners), np.concatenate(shares)

    everything = np.arange(len(sections))
    plans = []
    for axis in reversed(range(len(patch))):
        end, width = extent[axis], max(patch[axis], int(HELD_OUT * extent[axis]))
        edges = [0, end - 2 * width, end - width, end]
        plans.append([(everything, axis, edges[k], edges[k + 1]) for k in range(3)])
    count = max(1, int(HELD_OUT * len(sections)))
    groups = np.split(everything, [max(0, len(sections) - 2 * count), len(sections) - count])
    plans.insert(1, [(group, 0, 0, extent[0]) for group in groups])
    for plan in [[(everything, 0, 0, extent[0])] * 3] if ground else plans:
        if plan[0][3] < patch[plan[0][1]]:
            continue
        parts = [cut(part, *region) for part, region in enumerate(plan)]
        complete, usable = ((parts[0][1] >= least).sum() for least in (1, LEAST_KNOWN))
        for least in [1] if released or whole else [1, LEAST_KNOWN][int(2 * complete < usable) :]:
            kept = [corners[shares >= least] for corners, shares in parts]
            if len(kept[0]) >= 2 and all(map(len, kept)):
                shares = parts[0][1]
                missing = max(float(1 - shares[shares >= least].mean()), 1e-6 * (least < 1))
                lost = f"{(shares < least).mean():.0%} of the patches have dead traces or gaps"
                notes = (f"{lost}, and are left out",) * bool((shares < least).any())
                gaps = dead if least < 1 and len(patch) > 1 else None
                return [Patches(sections, tuple(patch), one, missing, gaps, notes) for one in kept]
    raise FdmError(
        f"{sections[0].array} has no room for separate training, validation and test patches of "
        f"{patch} without dead traces or gaps; choose a smaller patch"
    )
