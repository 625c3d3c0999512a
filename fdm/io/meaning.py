"""What a file declares about its values, by the CF conventions, whatever its container."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fdm.io.array import Array
from fdm.io.lazy import Converted
from fdm.space.axis import Axis

FILLS = ("_FillValue", "missing_value", "FillValue", "fill_value", "nodata")
PACKING = ("scale_factor", "add_offset", "_Unsigned")
DESCRIBING = ("long_name", "standard_name", "axis", "positive", "calendar")
POINTING = ("coordinates", "bounds", "climatology", "grid_mapping", "cell_measures")


@dataclass
class Stored:
    """A variable as its container holds it. `fills` are the container's own marks for a gap.

    `undone` is the packing that a library has already taken off the values. `check` refuses a
    variable that is not whole.
    """

    values: Any
    dimensions: tuple[str, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)
    fills: tuple = ()
    is_coordinate: bool = False
    undone: dict[str, Any] = field(default_factory=dict)
    check: Callable[[], None] | None = None

    def text(self, name: str) -> str:
        value = next(iter(np.ravel(self.attrs.get(name, ""))), "")
        return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()

    def numbers(self, *names: str) -> np.ndarray:
        found = [np.ravel(self.attrs[name]) for name in names if name in self.attrs]
        found = [one if one.dtype.kind in "iuf" else one.astype(float) for one in found]
        return np.concatenate(found) if found else np.empty(0, int)

    def decoded(self) -> Any:
        if self.values.dtype.kind not in "iuf" or not (self.attrs or self.fills):
            return self.values
        return Converted(
            self.values, self._decode, self._decode(np.zeros(1, self.values.dtype)).dtype
        )

    def _decode(self, raw: np.ndarray) -> np.ndarray:
        """xarray unpacks. It knows neither default fill values nor valid ranges."""
        values, packing = raw, {k: np.ravel(self.attrs[k])[0] for k in PACKING if k in self.attrs}
        if packing:
            import xarray

            packing |= {"_Unsigned": self.text("_Unsigned")} if "_Unsigned" in packing else {}
            flat = xarray.Dataset({"v": ("cell", raw.ravel(), packing)})
            values = xarray.decode_cf(flat, decode_times=False)["v"].values.reshape(raw.shape)
        if self.undone:
            raw = (values - self.undone.get("add_offset", 0)) / self.undone.get("scale_factor", 1)
            raw = raw.round()
        fills = np.r_[self.numbers(*FILLS), self.fills]
        with np.errstate(over="ignore"):  # a float32 file's fill value may be given in float64
            missing = np.isin(raw, fills.astype(raw.dtype) if raw.dtype.kind == "f" else fills)
        limits = [
            (self.numbers("valid_min", "valid_range")[:1], np.less),
            (self.numbers("valid_range", "valid_max")[-1:], np.greater),
        ]
        for limit, beyond in limits:
            if len(limit):
                missing |= beyond(*self._comparable(raw, values, limit))
        return np.where(missing, np.float32("nan"), values) if missing.any() else values

    def _comparable(self, raw: np.ndarray, values: np.ndarray, limit: np.ndarray) -> tuple:
        """A limit of whole numbers is in the stored units, and any other in the unpacked ones."""
        if limit.dtype.kind == "f" and (raw.dtype.kind != "f" or self.undone):
            raw = values
        elif self.text("_Unsigned") == "true" and raw.dtype.kind == "i":
            return tuple(one.astype(f"u{raw.itemsize}") for one in (raw, limit))
        return raw, limit.astype(raw.dtype) if raw.dtype.kind == "f" else limit


def data_names(variables: dict[str, Stored]) -> list[str]:
    """The arrays that are neither coordinates, nor single numbers, nor text."""
    helping = {word for one in variables.values() for k in POINTING for word in one.text(k).split()}
    names = [
        name
        for name, one in variables.items()
        if one.values.shape
        and one.values.dtype.kind not in "SU"
        and not one.is_coordinate
        and posixpath.basename(name) not in (*helping, *one.dimensions)
    ]
    return [name for name in names if np.prod(variables[name].values.shape) > 1] or names


def labelled(variables: dict[str, Stored], name: str, path: Path) -> Array:
    if (one := variables[name]).check:
        one.check()
    sizes = zip(one.dimensions, one.values.shape, strict=False)
    axes = [_axis(variables, name, dimension, size) for dimension, size in sizes]
    return Array(one.decoded(), path, name, one.text("units"), axes, _describing(one))


def _describing(one: Stored) -> dict[str, str]:
    return {key: one.text(key) for key in DESCRIBING if one.text(key)}


def _axis(variables: dict[str, Stored], owner: str, dimension: str, size: int) -> Axis:
    """Its coordinate has its name, or is named by the variable, in this group or one above."""
    groups = ["/".join(owner.split("/")[:depth]) for depth in range(owner.count("/"), -1, -1)]
    for name in dimension, *variables[owner].text("coordinates").split():
        for group in groups:
            one = variables.get(posixpath.join(group, name))
            if one and one.dimensions == (dimension,) and one.values.shape == (size,):
                return as_axis(one, dimension)
    return Axis(size=size, name=dimension)


def as_axis(one: Stored, name: str) -> Axis:
    values = one.decoded()[slice(None),]
    axis = Axis(size=len(values), name=name, units=one.text("units"), attrs=_describing(one))
    if values.dtype.kind not in "iuf":
        labels = [k.decode(errors="replace") if isinstance(k, bytes) else str(k) for k in values]
        return replace(axis, labels=labels)
    if not np.isfinite(values).all():
        return axis
    axis = replace(axis, coordinates=values.astype(float).tolist())
    steps = abs(np.diff(axis.known))
    whole_circle = axis.is_longitude and len(steps) and np.allclose(steps * axis.size, 360, 1e-3)
    return replace(axis, basis="fourier") if whole_circle else axis
