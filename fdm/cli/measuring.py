"""Measurements as the command line gives them: files of values, and an operator by option."""

import importlib
import sys
from pathlib import Path
from typing import Any

import numpy as np

from fdm.errors import FdmError, first_line, require
from fdm.io.readers import read_values
from fdm.posterior.operators import Blur, Downsample, Matrix, Operator, Points
from fdm.space.layout import Layout


def read_noise(
    noise: float | Path | None, like: Layout, **labels: Any
) -> float | np.ndarray | None:
    """A number stays as it is, and a file holds one for each value."""
    return read_values(noise, like=like, **labels)[...] if isinstance(noise, Path) else noise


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
    if function is None:
        return None
    module, _, name = function.rpartition(".")
    sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise FdmError(
            f"cannot import --operator {function} ({first_line(error)}); name it as "
            "module.function, in this folder or on PYTHONPATH"
        ) from error
