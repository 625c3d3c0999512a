"""The labels of an ensemble, as xarray and the CF conventions want them."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fdm.space.axis import Axis
from fdm.space.layout import Layout

SOURCE = {"source": "fdm", "Conventions": "CF-1.8"}


class Like(NamedTuple):
    """A SEG-Y file whose headers fit, and the grid's axes from its slowest to its samples."""

    path: Path
    order: list[int]


@dataclass(frozen=True)
class Output:
    """Fields on `grid` after the `leading` axes: perhaps one of cases, and one of members."""

    leading: list[Axis]
    layout: Layout
    grid: tuple[int, ...]
    like: Like | None = None
    warning: str = ""  # stays with the variables

    @property
    def shape(self) -> tuple[int, ...]:
        return (*(axis.size for axis in self.leading), *self.layout.shape(self.grid))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.layout.dtype).itemsize

    @cached_property
    def _names(self) -> list[str]:
        """Of the variables and the axes, from the last. All differ, and NetCDF takes them."""
        axes = self.layout.variable_axes(self.grid)
        wanted = [name for name, _ in self.layout.variables]
        wanted += [axis.name or f"axis_{k + 1}" for k, axis in enumerate(axes)]
        found: list[str] = []
        for name in wanted + [axis.name for axis in self.leading]:
            name = re.sub(r"^\W|[/\\\x00-\x1f\x7f]|\s$", "_", name)[:200]
            while name in found:
                name += "_"
            found.append(name)
        return found

    @property
    def axes(self) -> dict[str, Axis]:
        """Those of each variable, by their names."""
        names, count = self._names[len(self.layout.variables) :], len(self.leading)
        axes = [*self.leading, *self.layout.variable_axes(self.grid)]
        return dict(zip([*names[-count:], *names[:-count]], axes, strict=True))

    @property
    def variables(self) -> dict[str, dict[str, str]]:
        """Each one's attributes. A name that had to change stays as the long name."""
        return {
            legal: ({"long_name": name} if legal != name else {})
            | self.layout.attrs.get(name, {})
            | {key: text for key, text in (("units", units), ("warning", self.warning)) if text}
            for legal, (name, units) in zip(self._names, self.layout.variables, strict=False)
        }

    def coordinates(self) -> Any:
        """A Dataset of nothing else."""
        import xarray

        found = {}
        for name, axis in self.axes.items():
            if values := axis.coordinates or axis.labels:
                attrs = axis.attrs | ({"units": axis.units} if axis.units else {})
                cells = np.array(values, float if axis.coordinates else object)
                found[name] = xarray.Variable(name, cells, attrs, {"_FillValue": None})
        return xarray.Dataset(coords=found, attrs=SOURCE)

    def split(self, values: np.ndarray, axis: int) -> list[np.ndarray]:
        """Into the variables, whose channels lie along `axis`."""
        return [*np.moveaxis(values, axis, 0)] if len(self.layout.variables) > 1 else [values]

    def labelled(self, values: np.ndarray) -> Any:
        """A DataArray, or a Dataset of several variables."""
        import xarray

        found = xarray.decode_cf(self.coordinates(), decode_timedelta=False)
        parts = self.split(values, len(self.leading))
        for (name, attrs), part in zip(self.variables.items(), parts, strict=True):
            found[name] = list(self.axes), part, attrs
        return found if len(parts) > 1 else found[self._names[0]]


def by_case(batches: Iterable[np.ndarray], members: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """A batch may run from one case into the next. Each part has its case and its first member."""
    done = 0
    for batch in batches:
        while len(batch):
            case, member = divmod(done, members)
            part, batch = np.split(batch, [members - member])
            yield case, member, part
            done += len(part)
