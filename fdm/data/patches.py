"""Cut examples from large sections or volumes, in regions that do not overlap."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fdm.data.batches import Split
from fdm.data.sections import Section
from fdm.data.splits import HELD_OUT
from fdm.errors import FdmError, require
from fdm.space.layout import Layout

MAX_PATCHES = 2**20
LEAST_KNOWN = 0.3  # of a patch with gaps
CROSSED = 0.05  # of a test line's traces, which it may share with lines that cross it
CROSSING = 0.2  # the sine of the angle between two lines that are not parallel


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
        found = []
        for number, *corner in self.corners[indices]:
            found.append(self.sections[number].cut(corner, self.patch))
            if self.dead:
                traces = map(slice, corner[1:], np.add(corner, self.patch)[1:])
                found[-1][:, :, self.dead[number][*traces]] = np.nan
        return np.stack(found)

    def split(self, layout: Layout) -> Split:
        given = [one.given for one in self.sections if one.given]
        starts = np.array([[0, *one.start(layout)] for one in self.sections])
        conditions = replace(self, sections=given, dead=None) if given else None
        return Split(self, conditions, self.corners + starts[self.corners[:, 0]])


def _share(cells: np.ndarray, corners: np.ndarray, patch: list[int]) -> np.ndarray:
    """The mean of `cells` in each patch, from a table of running sums. An axis may have one."""
    corners, size = corners * np.greater(cells.shape, 1), np.minimum(patch, cells.shape)
    sums = np.pad(cells, (1, 0)).astype(np.int32)
    for axis in range(sums.ndim):
        sums.cumsum(axis, out=sums)
    ends = np.array([*np.ndindex(*[2] * sums.ndim)])
    terms = [(-1) ** (end == 0).sum() * sums[*(corners + end * size).T] for end in ends]
    return np.sum(terms, 0) / size.prod()


def _known(section: Section, corners: np.ndarray, patch: list[int], dead: np.ndarray) -> np.ndarray:
    """The share of each patch's cells that have a value, and 0 if its condition has a gap."""
    cells, given = section.finite(), section.given.finite() if section.given else None
    share = _share(~dead[None] if cells is None else cells & ~dead, corners, patch)
    return share if given is None else share * (_share(given, corners, patch) == 1)


def _corners(number: int, low: list[int], high: list[int], step: list[int]) -> np.ndarray:
    starts = map(np.arange, low, np.add(high, 1), step)
    return np.stack(np.meshgrid([number], *starts, indexing="ij"), -1).reshape(-1, len(low) + 1)


def fitting(sections: list[Section], patch: list[int]) -> tuple[list[Section], list[str]]:
    """The sections that a patch fits into, and a note on the others."""
    found = [one for one in sections if np.all(np.greater_equal(one.shape, patch))]
    require(
        found,
        f"the patch {patch} does not fit into {sections[0].array}, whose sections have shape "
        f"{sections[0].shape}; lower `patch`",
    )
    scans = [one.array.scan for one in found]
    require(any(one.low < one.high for one in scans), f"{found[0].array} is constant")
    small = len(sections) - len(found)
    note = f"{small:,} of {len(sections):,} sections are smaller than the patch, and left out"
    return found, [note] * bool(small)


def tiles(sections: list[Section], patch: list[int], gaps: bool) -> Patches:
    """All patches side by side, for a test. They may have `gaps`, as training's had."""
    dead, kept = dead_traces(sections, False), []
    for number, section in enumerate(sections):
        found = _corners(number, [0] * len(patch), [*np.subtract(section.shape, patch)], patch)
        shares = _known(section, found[:, 1:], patch, dead[number])
        kept.append(found[shares >= (LEAST_KNOWN if gaps else 1)])
    require(sum(map(len, kept)), f"{sections[0].array} has no patch without dead traces or gaps")
    return Patches(sections, tuple(patch), np.concatenate(kept), dead=dead if gaps else None)


def require_other_ground(test: list[Section], used: list[Section]) -> None:
    ours, theirs = (np.concatenate([one.marks() for one in part]) for part in (test, used))
    count = np.isin(ours, theirs).sum()
    require(
        count <= CROSSED * len(ours),
        f"{count:,} of the {len(ours):,} traces of {test[0].array} were trained on, so they test "
        "nothing; give other sections",
    )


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


def grounds(sections: list[Section], held_out: int) -> list[np.ndarray] | None:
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
    edges = np.quantile(whole @ side, 1 - HELD_OUT * np.arange(held_out, 0, -1))
    return [np.digitize(one @ side, edges) for one in places]


def split_patches(
    sections: list[Section],
    patch: list[int],
    *,
    released: bool = False,
    whole: bool = False,
    test: bool = True,
) -> list[Patches]:
    """Training, validation and test patches. Only training patches overlap each other.

    Every section is cut across at the same places, so parallel lines hold out the same ground.
    Sections too small for that are shared out whole. Patches with gaps are used if they are the
    most, unless all must be `whole`. With `released` it splits as format 2 did. Without a `test`
    share, the validation patches take its place.
    """
    shapes, dead = np.array([one.shape for one in sections]), dead_traces(sections, released)
    extent, ground = shapes.max(0), None if released else grounds(sections, 1 + test)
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
            first, last = [0] * len(patch), shapes[number].copy()
            first[axis], last[axis] = low, min(high, last[axis])
            found = _corners(number, first, last - patch, patch if part else dense)
            if ground:
                found = found[
                    sliding_window_view(ground[number] == part, patch[1])[found[:, 2]].all(1)
                ]
            corners.append(found)
            shares.append(_known(sections[number], found[:, 1:], patch, dead[number]))
        return np.concatenate(corners), np.concatenate(shares)

    everything = np.arange(len(sections))
    plans = []
    # Depth is cut across last, or the deep part would never be trained on.
    deep = [not released and one.role == "Z" for one in sections[0].array.axes[-len(patch) :]]
    for axis in sorted(reversed(range(len(patch))), key=deep.__getitem__):
        end, width = extent[axis], max(patch[axis], int(HELD_OUT * extent[axis]))
        edges = [0, *[end - 2 * width] * test, end - width, end]
        plans.append([(everything, axis, *pair) for pair in itertools.pairwise(edges)])
    count = max(1, int(HELD_OUT * len(sections)))
    groups = np.split(everything, [*[max(0, len(sections) - 2 * count)] * test, -count])
    plans.insert(1, [(group, 0, 0, extent[0]) for group in groups])
    for plan in [[(everything, 0, 0, extent[0])] * (2 + test)] if ground else plans:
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
