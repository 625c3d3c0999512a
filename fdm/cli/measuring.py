"""Measurements as the command line gives them: files of values, and an operator by option."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fdm.errors import FdmError, first_line, require
from fdm.io.readers import read_values
from fdm.model.observation import Correlated
from fdm.posterior.operators import Blur, Downsample, Matrix, Operator, Points
from fdm.space.layout import Layout


def read_noise(
    noise: float | Path | None, covariance: Path | None, like: Layout | None = None, **labels: Any
) -> Any:
    """A number stays as it is, and a file holds one for each value or for each pair of them."""
    if covariance:
        require(noise is None, "give either --noise or --noise_covariance")
        return Correlated(read_values(covariance, **labels)[...])
    return read_values(noise, like=like, **labels)[...] if isinstance(noise, Path) else noise


@dataclass(kw_only=True)
class Measured:
    """One kind of measurement, by the names of the command's options."""

    observed: Path | None = None
    key: str | list[str] | None = None
    mask: Path | None = None
    noise: float | Path | None = None
    noise_covariance: Path | None = None
    blur: float | list[float] | None = None
    downsample: int | list[int] | None = None
    points: Path | None = None
    matrix: Path | None = None
    operator: str | None = None

    def read(self, like: Layout, **labels: Any) -> dict[str, Any]:
        files = {"observed": (self.observed, self.key), "mask": (self.mask, None)}
        choices = self.blur, self.downsample, self.points, self.matrix, self.operator
        return {
            "noise": read_noise(self.noise, self.noise_covariance, like, **labels),
            "operator": choose_operator(*choices, **labels),
        } | {
            name: read_values(path, key, like, gaps=True, **labels)[...] if path else None
            for name, (path, key) in files.items()
        }


def read_all(kinds: list[Measured], like: Layout, without: str, **labels: Any) -> dict[str, Any]:
    """Python's arguments for them: lists, if there are several."""
    require(not any(getattr(one, without) for one in kinds), f"this command takes no {without}")
    found = [one.read(like, **labels) for one in kinds]
    merged = {name: [one[name] for one in found] for name in found[0] if name != without}
    return merged if len(kinds) > 1 else {name: one for name, (one,) in merged.items()}


def choose_operator(
    blur: float | list[float] | None,
    downsample: int | list[int] | None,
    points: Path | None,
    matrix: Path | None,
    function: str | None,
    **labels: Any,
) -> Operator | None:
    given = [value for value in (blur, downsample, points, matrix, function) if value is not None]
    require(
        len(given) <= 1, "give only one of --blur, --downsample, --points, --matrix and --operator"
    )
    if blur is not None:
        return Blur(blur)
    if downsample is not None:
        return Downsample(downsample)
    if file := points or matrix:
        return (Points if points else Matrix)(read_values(file, None, **labels)[...])
    return import_function(function) if function else None


def import_function(function: str) -> Callable:
    module, _, name = function.rpartition(".")
    sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise FdmError(
            f"cannot import --operator {function} ({first_line(error)}); name it as "
            "module.function, in this folder or on PYTHONPATH"
        ) from error
