"""One axis of a user's array: what it is, and where its cells lie."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from fdm.errors import require

OFFSET = "_offset"  # ends the name of a patch's axis, whose coordinates count from its corner
# The CF conventions' four kinds of axis, and N for one that counts examples.
ROLES = {
    "X": r"x|r?lons?|lo?ng|(grid_)?longitude|easting|west_east|projection_x_coordinate"
    r"|trace|horizontal",
    "Y": r"y|r?lats?|(grid_)?latitude|northing|south_north|projection_y_coordinate",
    "Z": r"z|p?lev(el)?s?|(air_)?pressure(_level)?|isobaric\w*|depth|height|altitude|bottom_top",
    "T": r"t|(valid_|date)?times?|dates?|timestamp|time_counter",
    "N": r"(sample|example|member|reali[sz]ation|case|run|simulation)s?(_id)?"
    r"|ens(emble)?|batch|number",
}


@dataclass(frozen=True, kw_only=True)
class Axis:
    """Cells have `coordinates`, or `labels` that are text, or neither. `attrs` are CF's."""

    size: int
    basis: str = "cosine"
    name: str = ""
    units: str = ""
    coordinates: list[float] | None = None
    labels: list[str] | None = None
    attrs: dict[str, str] = field(default_factory=dict)

    @property
    def stem(self) -> str:
        """The name, unless it is one that a library makes up from the position."""
        name = self.name.lower().removesuffix(OFFSET)
        return "" if re.fullmatch(r"(phony_)?(dim|axis)_\d+", name) else name

    def _in_degrees(self, direction: str, names: str) -> bool:
        named = re.fullmatch(names, self.attrs.get("standard_name") or self.stem)
        declared = re.fullmatch(rf"deg(rees?)?[ _]?{direction}", self.units.lower())
        return bool(
            declared or (named and re.fullmatch(r"|(decimal )?deg\w*|dd|°", self.units.lower()))
        )

    @property
    def is_longitude(self) -> bool:
        return self._in_degrees("e(ast)?", "lons?|lo?ng|longitude")

    @property
    def is_latitude(self) -> bool:
        return self._in_degrees("n(orth)?", "lats?|latitude")

    @property
    def role(self) -> str:
        """A key of ROLES, or "" if the axis does not say."""
        signs = (
            self.is_longitude,
            self.is_latitude,
            "positive" in self.attrs,
            " since " in self.units,
        )
        names = self.attrs.get("standard_name", ""), self.stem
        found = [role for role in ROLES if role == self.attrs.get("axis", "").upper()]
        found += [role for role, sign in zip("XYZT", signs, strict=True) if sign]
        found += [role for name in names for role in ROLES if re.fullmatch(ROLES[role], name)]
        return found[0] if found else ""

    @property
    def title(self) -> str:
        return self.name + (f" ({self.units})" if self.units else "")

    @property
    def known(self) -> np.ndarray:
        """The coordinates, with no jump at 180 or 360 degrees. Without any, from 0 to 1."""
        if self.coordinates is None:
            return centres(self.size)
        values = np.asarray(self.coordinates, float)
        return np.unwrap(values, period=360) if self.is_longitude else values

    @property
    def is_ordered(self) -> bool:
        return bool(np.all(np.diff(self.known) > 0) or np.all(np.diff(self.known) < 0))

    @property
    def period(self) -> float | None:
        if self.is_longitude and self.coordinates:
            return 360.0
        return abs(float(np.ptp(self._knots()[1]))) if self.basis == "fourier" else None

    def _knots(self) -> tuple[np.ndarray, np.ndarray]:
        """Fractions of the domain and their coordinates. It ends half a cell past the centres."""
        known = self.known
        steps = np.diff(known) if self.size > 1 else np.ones(1)
        require(
            self.is_ordered,
            f"the coordinates of {self.name} are not in order, so there is nothing between its "
            "cells; sort them before training",
        )
        edges = known[0] - steps[0] / 2, known[-1] + steps[-1] / 2
        return np.r_[0, centres(self.size), 1], np.r_[edges[0], known, edges[1]]

    @property
    def edges(self) -> tuple[float, float]:
        low, high = sorted(self._knots()[1][[0, -1]])
        return low, high

    def locate(self, positions: np.ndarray) -> np.ndarray:
        """Coordinates to fractions of the domain, and NaN outside it."""
        (fractions, knots), (low, high) = self._knots(), self.edges
        margin, order = 1e-9 * (high - low), np.argsort(knots)
        if self.period:
            positions = low - margin + (positions - low + margin) % self.period
        inside = (low - margin <= positions) & (positions <= high + margin)
        return np.where(inside, np.interp(positions, knots[order], fractions[order]), np.nan)

    def fractions(self, size: int) -> np.ndarray:
        """Where a grid of `size` points lies in the domain: at the centres of equal cells.

        A finer grid would pass the outer coordinates. It stops at a pole, and at the ends of
        uneven coordinates such as pressure levels, which cannot be continued.
        """
        first, last = centres(size)[[0, -1]]
        if size <= self.size or self.size < 3 or not self.coordinates or self.basis == "fourier":
            return centres(size)
        limits, steps = np.array([-np.inf, np.inf]), np.diff(self.known)
        if not np.allclose(steps, steps.mean(), rtol=0.05):
            limits = self.known[[0, -1]]
        elif self.is_latitude and not self.name.endswith(OFFSET):
            limits = np.array([-90.0, 90.0])
        low, high = np.sort(self.locate(np.clip(limits, *self.edges)))
        if low <= first and last <= high:
            return centres(size)
        return np.linspace(max(first, low), min(last, high), size)

    def positions(self, size: int) -> np.ndarray:
        """The coordinates of that grid, with no jump."""
        if size == self.size or (self.size == 1 and self.coordinates):
            return np.resize(self.known, size)
        return np.interp(self.fractions(size), *self._knots())

    def resized(self, size: int) -> "Axis":
        """The same domain on another grid. Longitudes that jumped jump at the same meridian."""
        if size == self.size:
            return self
        if self.coordinates is None:
            return replace(self, size=size, labels=None)
        positions = self.positions(size)
        if not np.allclose(self.known, self.coordinates):
            start = -180 if min(self.coordinates) < 0 else 0
            positions = start + (positions - start) % 360
        return replace(self, size=size, coordinates=positions.tolist())

    def taken(self, cells: np.ndarray) -> "Axis":
        return replace(
            self,
            size=len(cells),
            coordinates=self.coordinates and np.take(self.coordinates, cells).tolist(),
            labels=self.labels and np.take(self.labels, cells).tolist(),
        )


def centres(size: int) -> np.ndarray:
    return (np.arange(size) + 0.5) / size
