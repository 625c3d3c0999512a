"""How a user's file arranges one example. Inside fdm it is always (channel, *grid)."""

import json
import math
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import numpy as np
from torch import Tensor

from fdm.errors import require
from fdm.space.axis import OFFSET, Axis

MAX_AXIS = 4096  # transforms are dense matrices, one per axis
WORDS = "labels"  # the attribute of a variable that was text: its distinct values, as JSON

Values = TypeVar("Values", np.ndarray, Tensor)


class Stack(Protocol):
    """Examples that are read on demand: integer indices give (example, channel, *grid)."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


def spread_out(total: int, count: int) -> np.ndarray:
    """At most `count` sorted indices below `total`, the same on every call."""
    return np.sort(np.random.default_rng(0).choice(total, min(count, total), replace=False))


def squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _move(stack: Values, source: int, target: int) -> Values:
    if isinstance(stack, Tensor):
        return stack.movedim(source, target)
    return np.moveaxis(stack, source, target)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The grid, the channels and their labels.

    `channel_axis` counts the axes of a stack of examples, so 1 means channels first; None means
    that the file has no such axis. `variables` holds a name and a unit for each array that was
    read, and `attrs` the other attributes that describe it, by its name. `picture` is a hint for
    figures: "mask" (ink below 0), "seismic" or "". A patch has `origins`: the coordinates at which
    the sections that it was cut from begin.
    """

    axes: list[Axis]
    channels: int = 1
    channel_axis: int | None = None
    channel_labels: Axis | None = None
    variables: list[list[str]] = field(default_factory=lambda: [["samples", ""]])
    attrs: dict[str, dict[str, str]] = field(default_factory=dict)
    dtype: str = "float32"
    picture: str = ""
    depth_axis: int = 0
    origins: list[float | None] | None = None

    @classmethod
    def from_dict(cls, plain: dict) -> "Layout":
        axes, labels = [Axis(**axis) for axis in plain["axes"]], plain["channel_labels"]
        return cls(**{**plain, "axes": axes, "channel_labels": labels and Axis(**labels)})

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def size(self) -> int:
        return self.channels * math.prod(self.grid)

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(axis.basis for axis in self.axes)

    def channel_name(self, channel: int) -> str:
        if len(self.variables) == self.channels:
            return self.variables[channel][0]
        labels = self.channel_labels and self.channel_labels.labels
        return labels[channel] if labels else f"channel {channel}"

    def areas(self) -> np.ndarray:
        """Each cell's share of the ground, with a mean of 1. They shrink towards a pole."""
        found = np.ones(self.grid)
        for k, axis in enumerate(self.axes):
            if axis.is_latitude and axis.coordinates and axis.size > 1 and OFFSET not in axis.name:
                edges = np.r_[axis.known[0], (axis.known[1:] + axis.known[:-1]) / 2, axis.known[-1]]
                edges[[0, -1]] = 2 * edges[[0, -1]] - edges[[1, -2]]
                bands = abs(np.diff(np.sin(np.radians(edges.clip(-90, 90)))))
                found *= bands.reshape(-1, *[1] * (len(self.axes) - 1 - k))
        return found / found.mean()

    def labels(self, name: str) -> list[str] | None:
        """The words that a variable's numbers stand for."""
        words = self.attrs.get(name, {}).get(WORDS)
        return json.loads(words) if words else None

    def shape(self, grid: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """The shape of one example in the file's order."""
        shape = list(grid or self.grid)
        if self.channel_axis is not None:
            shape.insert(self.channel_axis - 1, self.channels)
        return tuple(shape)

    def from_file(self, stack: Values) -> Values:
        if self.channel_axis is None:
            return stack[:, None]
        return _move(stack, self.channel_axis, 1)

    def to_file(self, stack: Values) -> Values:
        if self.channel_axis is None:
            return stack[:, 0]
        return _move(stack, 1, self.channel_axis)

    def variable_axes(self, grid: tuple[int, ...] | None = None) -> list[Axis]:
        """The axes of one variable, in the file's order. Several variables have no channel axis."""
        axes = [axis.resized(size) for axis, size in zip(self.axes, grid or self.grid, strict=True)]
        if self.channel_axis and len(self.variables) == 1:
            axes.insert(self.channel_axis - 1, self.channel_labels or Axis(size=self.channels))
        return axes

    def named_as(self, fields: "Layout") -> "Layout":
        """A condition's axis that has no name is the field's."""
        pairs = zip(self.axes, fields.axes, strict=True)
        axes = [
            own if own.name else replace(own, name=of.name * (own.size > 1)) for own, of in pairs
        ]
        return replace(self, axes=axes)

    def check_grid(self, grid: Any, what: str = "grid") -> tuple[int, ...]:
        if grid is None:
            return self.grid
        grid = np.ravel(grid).tolist()
        require(
            len(grid) == len(self.axes) and all(size >= 1 and size % 1 == 0 for size in grid),
            f"the {what} {grid} is impossible: give one positive size for each of this "
            f"model's {len(self.axes)} axes, such as {' '.join(map(str, self.grid))}",
        )
        return tuple(int(size) for size in grid)
