"""The labelled array that every reader returns."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fdm.errors import FdmError, first_line, require
from fdm.io.lazy import Arranged, is_direct
from fdm.io.scan import Scan, scan
from fdm.space.axis import Axis
from fdm.space.layout import Layout

IN_MEMORY = Path("the array")  # stands for the file in messages


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the many ways in which libraries reject a file into one line that names it."""
    try:
        yield
    except (FdmError, MemoryError):
        raise
    except Exception as error:  # each parser and each codec has errors of its own
        reason = first_line(error)
        if "pickle" in reason or "Python objects" in reason:
            reason = "it holds pickled objects or is not an array file; save plain numbers"
        else:
            reason = f"is it truncated or of another format? ({reason})"
        raise FdmError(f"cannot read {path}: {reason}") from error


@dataclass
class Array:
    """Values in memory or on disk, NaN where they are missing, with their file's labels.

    `as_is` says that its cells are to be matched by position. `notes` say what was left out.
    """

    values: Any
    path: Path
    name: str = ""
    units: str = ""
    axes: list[Axis] = field(default_factory=list)
    attrs: dict[str, str] = field(default_factory=dict)
    as_is: bool = False
    notes: tuple[str, ...] = ()
    scalars: tuple[Axis, ...] = ()  # coordinates of one value, such as the level that was selected
    places: np.ndarray | None = None  # (trace, 2): where a seismic line lies

    def __post_init__(self) -> None:
        require(
            self.values.dtype.kind in "biuf",
            f"{self} holds {self.values.dtype} values; save real numbers",
        )
        require(self.shape and math.prod(self.shape), f"{self} is empty: shape {self.shape}")
        self.axes = self.axes or [Axis(size=size) for size in self.shape]

    def __str__(self) -> str:
        return f"{self.path}" + (f" ({self.name})" if self.name else "")

    def __getitem__(self, index: Any) -> np.ndarray:
        """Whole numbers and slices for the first axes, or ... for everything. In float64."""
        index = () if index is ... else index if isinstance(index, tuple) else (index,)
        slices = [k if isinstance(k, slice) else slice(k, k + 1) for k in index]
        with reading(self.path):
            block = self.values[*slices, *[slice(None)] * (len(self.shape) - len(index))]
        dropped = tuple(axis for axis, k in enumerate(index) if not isinstance(k, slice))
        return np.array(block.squeeze(dropped), dtype=np.float64, order="C")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        if is_direct(self.values):
            with reading(self.path):
                return np.array(self.values[indices], dtype=np.float64, order="C")
        distinct, places = np.unique(indices, return_inverse=True)
        runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
        return np.concatenate([self[int(run[0]) : int(run[-1]) + 1] for run in runs])[places]

    def arranged(
        self,
        order: Sequence[int | None],
        picks: Sequence[np.ndarray] | None = None,
        axes: list[Axis] | None = None,
    ) -> "Array":
        """A view with other axes: see `Arranged`."""
        axes = axes or [Axis(size=1) if axis is None else self.axes[axis] for axis in order]
        picks = picks or [np.arange(axis.size) for axis in axes]
        same = list(order) == [*range(len(self.shape))] and all(
            np.array_equal(cells, np.arange(size))
            for cells, size in zip(picks, self.shape, strict=True)
        )
        return replace(
            self, values=self.values if same else Arranged(self.values, order, picks), axes=axes
        )

    @cached_property
    def scan(self) -> Scan:
        return scan(self)

    def require_whole(self, why: str) -> None:
        """Cells that no example has are allowed: they lie outside the domain."""
        seen, count = self.scan.seen, self.shape[0]
        for first in np.argwhere((seen > 0) & (seen < count))[:1].tolist():
            place = ", ".join(
                f"{axis.name} {axis.coordinates[k]:g}"
                for axis, k in zip(self.axes[1:], first, strict=True)
                if axis.coordinates and axis.name
            )
            raise FdmError(
                f"{self} lacks {int((count - seen)[seen > 0].sum()):,} values, the first in the "
                f"cell {place or first}; {why}"
            )


@dataclass
class Rows:
    """Some examples of one array, or of several that each make one channel."""

    arrays: list[Array]
    layout: Layout
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def valued(self) -> np.ndarray:
        """Which examples have any value."""
        return np.any([~np.isnan(one.scan.lows) for one in self.arrays], 0)[self.indices]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        rows = np.stack([array.rows(self.indices[indices]) for array in self.arrays], 1)
        return self.layout.from_file(rows.reshape(len(rows), *self.layout.shape()))
