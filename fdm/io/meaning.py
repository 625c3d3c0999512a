"""What a file declares about its values, by the CF conventions, whatever its container."""

import json
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fdm.errors import require
from fdm.io.array import Array
from fdm.io.lazy import Converted
from fdm.space.axis import Axis
from fdm.space.layout import WORDS

FILLS = ("_FillValue", "missing_value", "CodeMissingValue", "FILLVAL", "nodata")
ON_A_MAP = ("lat", "latitude", "lon", "longitude")
RANGES = ("valid_min", "valid_range", "valid_max")
NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
DATE_PARTS = ("year", "month", "day", "hour", "dayofyr")
PACKING = ("scale_factor", "add_offset", "_Unsigned")
DESCRIBING = ("long_name", "standard_name", "axis", "positive", "calendar")
POINTING = ("coordinates", "bounds", "climatology", "grid_mapping", "cell_measures")


def _letters(name: object) -> str:
    return str(name).lower().replace("_", "")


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
    wanted: bool = False  # as an array, whatever else it is

    def __post_init__(self) -> None:
        """HDF5 products write ScaleFactor or Units."""
        known = {_letters(name): name for name in (*FILLS, *RANGES, *PACKING, *DESCRIBING, "units")}
        known["unit"] = "units"
        self.attrs = {known.get(_letters(k), k): v for k, v in self.attrs.items()} | self.attrs

    def text(self, name: str) -> str:
        value = next(iter(np.ravel(self.attrs.get(name, ""))), "")
        return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()

    def numbers(self, *names: str) -> np.ndarray:
        """Some files write them as text."""
        found = [np.empty(0, int)]
        for name in filter(self.attrs.__contains__, names):
            values, words = np.ravel(self.attrs[name]), re.findall(NUMBER, self.text(name))
            found.append(values if values.dtype.kind in "iuf" else np.array(words, float))
        return np.concatenate([one for one in found if one.size] or found)

    def without_range(self) -> "Stored":
        return replace(
            self,
            attrs={k: v for k, v in self.attrs.items() if _letters(k) not in map(_letters, RANGES)},
        )

    def decoded(self) -> Any:
        if self.values.dtype.kind not in "iuf" or not (self.attrs or self.fills):
            return self.values
        return Converted(
            self.values, self._decode, self._decode(np.zeros(1, self.values.dtype)).dtype
        )

    def _decode(self, raw: np.ndarray) -> np.ndarray:
        """xarray unpacks. It knows neither default fill values nor valid ranges."""
        values, packing = raw, {k: x for k in PACKING[:2] for x in self.numbers(k)[:1]}
        packing |= {"_Unsigned": "true"} if self.text("_Unsigned") == "true" else {}
        if packing:
            import xarray

            flat = xarray.Dataset({"v": ("cell", raw.ravel(), packing)})
            values = xarray.decode_cf(flat, decode_times=False)["v"].values.reshape(raw.shape)
        if self.undone:
            raw = (values - self.undone.get("add_offset", 0)) / self.undone.get("scale_factor", 1)
            raw = raw.round()
        fills = np.r_[self.numbers(*FILLS), self.fills]
        with np.errstate(over="ignore"):  # a float32 file's fill value may be given in float64
            missing = np.isin(raw, fills.astype(raw.dtype) if raw.dtype.kind == "f" else fills)
        if "_Unsigned" in packing and raw.dtype.kind == "i":
            missing |= np.isin(raw.astype(f"u{raw.itemsize}"), fills)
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
        and not (posixpath.basename(name) in ON_A_MAP and len(one.values.shape) == 1)
    ]
    names = [name for name in names if np.prod(variables[name].values.shape) > 1] or names
    return [name for name, one in variables.items() if one.wanted or name in names] or [*variables][
        : len(variables) == 1
    ]


def labelled(variables: dict[str, Stored], name: str, path: Path, ranges: bool) -> Array:
    """Text becomes numbers that count its distinct values."""
    if (one := variables[name]).check:
        one.check()
    one = one if ranges else one.without_range()
    sizes = zip(one.dimensions, one.values.shape, strict=False)
    axes = [_axis(variables, name, dimension, size) for dimension, size in sizes]
    axes = axes if any(one.dimensions) else _beside(variables, name)
    single = {k: variables[k] for k in one.text("coordinates").split() if k in variables}
    scalars = tuple(
        as_axis(replace(other, values=np.reshape(other.values[()], 1)), k)
        for k, other in single.items()
        if other.values.shape == ()
    )
    values, attrs = one.decoded(), _describing(one)
    if values.dtype.kind in "SUT" or (values.dtype.kind == "O" and one.wanted):
        text = np.asarray(values[(slice(None),) * len(values.shape)].tolist(), str)
        words, values = np.unique(text, return_inverse=True)
        attrs[WORDS] = json.dumps(words.tolist())
    limits = one.numbers(*RANGES)
    note = (
        f"{path} ({name}): values outside its valid range {limits} are missing; see `valid_range`"
    )
    return Array(
        values,
        path,
        name,
        one.text("units"),
        axes,
        attrs,
        notes=(note,) * bool(len(limits)),
        scalars=scalars,
    )


def date_part(time: Stored, part: str) -> Stored:
    import cftime

    require(part in DATE_PARTS, f"a date has no {part!r}, but {', '.join(DATE_PARTS)}")
    calendar = time.text("calendar") or "standard"
    dates = cftime.num2date(time.values[slice(None),], time.text("units"), calendar)
    return Stored(np.array([getattr(one, part) for one in dates]), time.dimensions, wanted=True)


def _describing(one: Stored) -> dict[str, str]:
    return {key: one.text(key) for key in DESCRIBING if one.text(key)}


def _axis(variables: dict[str, Stored], owner: str, dimension: str, size: int) -> Axis:
    """Its coordinate has its name, or is named by the variable, in this group or one above."""
    groups = ["/".join(owner.split("/")[:depth]) for depth in range(owner.count("/"), -1, -1)]
    for name in dimension, *variables[owner].text("coordinates").split(), *ON_A_MAP:
        for group in groups:
            one = variables.get(posixpath.join(group, name))
            if one and one.dimensions == (dimension,) and one.values.shape == (size,):
                return as_axis(one, dimension)
    return Axis(size=size, name=dimension)


def _beside(variables: dict[str, Stored], owner: str) -> list[Axis]:
    """A container without dimensions may hold a latitude and a longitude of the right lengths."""
    axes = [Axis(size=size) for size in variables[owner].values.shape]
    for name in reversed(ON_A_MAP) if len(axes) > 1 else ():
        one = variables.get(posixpath.join(posixpath.dirname(owner), name))
        free = [
            k
            for k, axis in enumerate(axes)
            if one and not axis.name and one.values.shape == (axis.size,)
        ]
        if one and free:
            axes[free[-1]] = as_axis(one, name)
    return axes


def as_axis(one: Stored, name: str) -> Axis:
    values = one.without_range().decoded()[slice(None),]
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
