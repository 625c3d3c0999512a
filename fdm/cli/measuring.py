"""Measurements as the command line gives them: files of values, and an operator by option."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fdm.classes import import_named
from fdm.errors import require
from fdm.io.readers import Input, Reading
from fdm.io.stations import Stations
from fdm.model.observation import Correlated
from fdm.posterior.operators import Blur, Downsample, Matrix, Operator, Points


def read_noise(
    noise: float | Path | None, covariance: Path | None, how: Reading, key: str | None = None
) -> Any:
    """A number stays as it is, and a file holds one for each value or for each pair of them."""
    if covariance:
        require(noise is None, "give either --noise or --noise_covariance")
        return Correlated(Input(covariance, how=how).values())
    return Input(noise, key, how, "noise_key") if isinstance(noise, Path) else noise


@dataclass(kw_only=True)
class Measured:
    """One kind of measurement, by the names of the command's options."""

    observed: Path | None = None
    key: str | list[str] | None = None
    stations: Path | None = None
    station_columns: dict[str, str | list[str]] | None = None
    units: str | None = None
    mask: Path | None = None
    noise: float | Path | None = None
    noise_key: str | None = None
    noise_covariance: Path | None = None
    blur: float | list[float] | None = None
    downsample: int | list[int] | None = None
    points: Path | None = None
    matrix: Path | None = None
    operator: str | None = None

    def read(self, how: Reading) -> dict[str, Any]:
        observed: Any = self.observed and Input(self.observed, self.key, how, units=self.units)
        if self.stations:
            require(not observed, "give --observed or --stations, and not both")
            columns: dict[str, Any] = self.station_columns or {}
            require(
                set(columns) <= {"position", "value", "error", "time"},
                f"--station_columns takes position, value, error and time, and not {[*columns]}",
            )
            observed = Stations(
                self.stations, **columns, units=self.units, decimal=how.decimal, as_is=how.as_is
            )
        choices = self.blur, self.downsample, self.points, self.matrix, self.operator
        return {
            "observed": observed,
            "mask": self.mask and Input(self.mask, how=how),
            "noise": read_noise(self.noise, self.noise_covariance, how, self.noise_key),
            "operator": choose_operator(*choices, how),
        }


def read_all(kinds: list[Measured], how: Reading, without: str) -> dict[str, Any]:
    """Python's arguments for them: lists, if there are several."""
    found = [one.read(how) for one in kinds]
    require(not any(one[without] for one in found), f"this command takes no {without}")
    merged = {name: [one[name] for one in found] for name in found[0] if name != without}
    return merged if len(kinds) > 1 else {name: one for name, (one,) in merged.items()}


def choose_operator(
    blur: float | list[float] | None,
    downsample: int | list[int] | None,
    points: Path | None,
    matrix: Path | None,
    function: str | None,
    how: Reading,
) -> Operator | None:
    given = [value for value in (blur, downsample, points, matrix, function) if value is not None]
    require(
        len(given) <= 1, "give only one of --blur, --downsample, --points, --matrix and --operator"
    )
    if blur is not None:
        return Blur(blur)
    if downsample is not None:
        return Downsample(downsample)
    if points:
        return Points(Input(points, how=how))
    if matrix:
        return Matrix(Input(matrix, how=how).values())
    return import_named(function, None) if function else None
